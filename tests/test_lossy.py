"""The neural levels: their guarantee, their parts, and their options."""

import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

from compressed_replay import CompressedReplayBuffer, Replay, StreamMemory
from compressed_replay.cli.projection import LEAST_STEPS, Projector
from compressed_replay.codecs.images import Geometry
from compressed_replay.codecs.rounded import Rounded
from compressed_replay.policy import settings

from .streams import ACTIONS, ATARI, assert_identical, assert_same_batch, atari, fill, recording, synthetic, twins

FORCE = {"force": True}


def lossy_twins(size, space=ATARI, n_envs=1, **options):
    return CompressedReplayBuffer(size, space, ACTIONS, "cpu", n_envs, **options), twins(size, space, n_envs=n_envs)[1]


def errors(ours, stock):
    pairs = [(ours.observations, stock.observations), (ours.next_observations, stock.next_observations)]
    return np.stack([np.abs(view[:].astype(np.float32) - array) for view, array in pairs])


def neural_share(buffer):
    counts = buffer.stats()["frames_by_level"]
    return sum(counts[1:]) / sum(counts)


def worst_pixel(originals, reconstructions):
    return np.abs(originals.astype(int) - reconstructions).reshape(len(originals), -1).max(axis=1)


def test_the_default_builds_no_network():
    buffer, _ = lossy_twins(100, max_error=0)
    fill(atari("Pong", 200), buffer)
    assert buffer.stats()["model_bytes"] == 0
    assert len(buffer.stats()["frames_by_level"]) == 1


@pytest.mark.parametrize(
    ("bound", "aqm"),
    [(32, {"decoder": "conv"}), (3, {"codebooks": 2, "words": 40}), (60, {"levels": 3, "adaptive": False})],
)
def test_bound_holds_through_training_a_change_of_game_and_a_reload(bound, aqm):
    ours, stock = lossy_twins(1500, n_envs=2, max_error=bound, aqm=FORCE | aqm)
    for game in ("MsPacman", "Enduro"):
        fill(atari(game, 700, 2), ours, stock)
        assert errors(ours, stock).max() <= bound
        ours = pickle.loads(pickle.dumps(ours))
    assert errors(ours, stock).max() > bound / 2
    assert neural_share(ours) > 0.8
    for name in ("actions", "rewards", "dones", "timeouts"):
        assert_identical(getattr(ours, name), getattr(stock, name))


@pytest.mark.parametrize(
    ("frame_shape", "depth", "axis", "dtype", "content"),
    [
        ((3, 33, 47), 2, 0, np.uint8, "sprites"),
        ((21, 30, 3), 3, 2, np.uint8, "sprites"),
        ((1, 17, 19), 1, 0, np.uint8, "noise"),
        ((20, 20), 2, 1, np.int16, "sprites"),
        ((1, 20, 20), 1, 0, np.uint16, "noise"),
    ],
)
def test_bound_holds_for_any_shape(frame_shape, depth, axis, dtype, content):
    stream = list(synthetic(frame_shape, depth, axis, 200, dtype=dtype, content=content))
    ours, stock = lossy_twins(200, spaces.Box(0, 255, stream[0][0].shape[1:], dtype), max_error=7, aqm=FORCE)
    fill(stream, ours, stock)
    ours.flush()
    assert neural_share(ours) > 0.8
    assert errors(ours, stock).max() <= 7


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_float_images_keep_their_units_and_their_gaps(dtype):
    depth = (recording("MsPacman").frames[:400, 20:60, 20:60] / 25.5 + np.linspace(0, 3, 40)).astype(dtype)
    depth[::3, 5, 5:9] = np.inf, -np.inf, np.nan, 0
    depth[-1, 0, 0] = np.finfo(dtype).max  # Its segment may have to stay exact.
    memory = StreamMemory((40, 40), dtype, max_error=0.25, aqm=FORCE)
    memory.add(depth, np.arange(400))
    memory.flush()
    assert neural_share(memory) > 0.5
    np.testing.assert_allclose(memory[:][0].astype(float), depth.astype(float), rtol=0, atol=0.25)


def test_only_named_images_of_a_dict_lose_anything():
    image = spaces.Box(0, 255, (2, 30, 30), np.uint8)
    space = spaces.Dict(camera=image, mask=image, joints=spaces.Box(0, 255, (1800,), np.uint8))
    for max_error, exact in [(20, ["joints"]), ({"camera": 20}, ["mask", "joints"])]:
        ours, stock = lossy_twins(200, space, max_error=max_error, aqm=FORCE)
        for *pair, action, reward, done, infos in synthetic((1, 30, 30), 2, 0, 200):
            pair = [{"camera": each, "mask": each, "joints": each.reshape(1, -1)} for each in pair]
            fill([(*pair, action, reward, done, infos)], ours, stock)
        ours.flush()
        assert [key for key in space if (ours.observations[key] == stock.observations[key]).all()] == exact


def test_levels_are_taken_only_where_they_save_bytes():
    for game, pays in [("Enduro", True), ("Pong", False)]:
        lossy, exact = (lossy_twins(100_000 if game == "Pong" else 3000, max_error=bound)[0] for bound in (32, 0))
        fill(atari(game), lossy, exact)
        assert (neural_share(lossy) > 0.5) == pays
        assert lossy.nbytes - lossy.stats()["model_bytes"] < (0.7 if pays else 1.1) * exact.nbytes


@pytest.mark.parametrize("options", [{"max_error": 32}, {"max_mse": 0.003}])
def test_a_loaded_buffer_resumes_training_identically(options, tmp_path):
    ours, _ = lossy_twins(2000, aqm=FORCE, **options)
    stream = list(atari("MsPacman", 2000))
    fill(stream[:1300], ours)
    ours.flush()
    ours.save(tmp_path / "buffer")
    loaded, updates = CompressedReplayBuffer.load(tmp_path / "buffer", "cpu"), ours.stats()["aqm_updates"]
    fill(stream[1300:], ours, loaded)
    assert loaded.stats() == ours.stats()
    assert ours.stats()["aqm_updates"] > updates
    assert_same_batch(loaded, ours, 200)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_training_ignores_the_callers_mode_and_generators(mode):
    plain, under_mode = (lossy_twins(400, max_error=32, aqm=FORCE)[0] for _ in range(2))
    fill(atari("Pong", 400), plain)
    torch_state, numpy_state = torch.get_rng_state(), pickle.dumps(np.random.get_state())
    with mode():
        fill(atari("Pong", 400), under_mode)
    assert torch.equal(torch_state, torch.get_rng_state())
    assert numpy_state == pickle.dumps(np.random.get_state())
    assert under_mode.stats() == plain.stats()


def test_training_slows_and_resumes_when_the_stream_changes():
    memory = StreamMemory((84, 84), max_error=32, capacity=500, aqm={"decoder": "table"})
    memory.add(recording("Pong").frames, np.zeros(len(recording("Pong").frames), int))
    assert memory.stats()["aqm_slowdown"] > 1
    slowdowns = []
    for frames in recording("Enduro").frames[:600].reshape(-1, 20, 84, 84):
        memory.add(frames, np.zeros(20, int))
        slowdowns.append(memory.stats()["aqm_slowdown"])
    assert min(slowdowns) == 1


@pytest.mark.parametrize("decoder", ["table", "conv"])
def test_max_mse_holds_for_every_frame_while_the_model_goes_on_learning(decoder):
    ours, stock = lossy_twins(1500, max_mse=0.0003, aqm=FORCE | {"decoder": decoder})
    fill(atari("MsPacman", 1100), ours, stock)
    ours.flush()
    before, updates = ours.observations[:1000].copy(), ours.stats()["aqm_updates"]
    fill(atari("Enduro", 400), ours, stock)
    ours.flush()
    assert neural_share(ours) == 1
    assert ours.stats()["aqm_updates"] > updates
    assert_identical(ours.observations[:1000], before)
    assert 0.0002 < (errors(ours, stock) ** 2).mean(axis=(-1, -2)).max() / 127.5**2 <= 0.0003


def test_a_drifting_decoder_freezes_its_words_and_measures_drift():
    frames = np.concatenate([recording(game).frames[:400, 20:60, 20:60] for game in ("MsPacman", "Enduro")])
    memory = StreamMemory((40, 40), max_mse=0.003, aqm={"drift": True})
    memory.add(frames[:400], np.arange(400))
    memory.flush()
    model, stats = memory.replay._manager.recoders[0].teacher.trainer.model, memory.stats()
    assert (neural_share(memory), stats["aqm_frozen_levels"]) == (1, 2)
    words, weights, before = model.levels[0].words.copy(), model.state()["weights"].copy(), memory[:400][0]
    memory.add(frames[400:], np.arange(400))
    assert np.array_equal(model.levels[0].words, words)
    assert not np.array_equal(model.state()["weights"], weights)
    assert not np.array_equal(memory[:400][0], before)
    assert memory.stats()["aqm_drift"] != stats["aqm_drift"]
    assert_identical(pickle.loads(pickle.dumps(memory))[:][0], memory[:][0])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
@pytest.mark.parametrize("options", [{"max_error": 3}, {"max_mse": 5 / 127.5**2}])
def test_rounding_alone_needs_no_model(dtype, options):
    images = np.random.default_rng(0).integers(256, size=(300, 17, 19, 3)).astype(dtype)
    if dtype != np.uint8 and "max_mse" in options:
        options = {"max_mse": 5}
    memory = StreamMemory(images.shape[1:], dtype, aqm={"levels": 0, "force": True}, **options)
    memory.add(images, np.arange(300))
    memory.flush()
    assert (memory.stats()["rounded_frames"], memory.stats()["model_bytes"]) == (300, 0)
    found = np.abs(pickle.loads(pickle.dumps(memory))[:][0].astype(float) - images)
    assert (
        2
        < (found.max() if "max_error" in options else (found**2).mean(axis=(1, 2, 3)).max())
        <= (3 if "max_error" in options else 5)
    )


@pytest.mark.parametrize("shape", [(3, 18, 21), (18, 21, 3), (2, 16, 16)])
def test_every_way_to_keep_rounded_frames_gives_the_nearest_step(shape):
    frames = np.random.default_rng(0).integers(256, size=(11, np.prod(shape)), dtype=np.uint8)
    for codec in Rounded.candidates(Geometry(shape, frames.dtype, 1.0), 19):
        assert_identical(codec.decode(codec.encode(frames)), (np.rint(frames / 19) * 19).clip(0, 255).astype(np.uint8))


def test_a_model_that_wins_nothing_is_freed_and_rounding_takes_over():
    images, memory = (
        np.random.default_rng(0).integers(256, size=(9000, 16, 16), dtype=np.uint8),
        StreamMemory((16, 16), max_error=8, aqm={"decoder": "table"}),
    )
    memory.add(images[:500], np.arange(500))
    assert memory.stats()["model_bytes"] > 100_000
    for _ in range(4):
        memory.add(images, np.arange(9000))
        if "aqm_updates" not in memory.stats():
            break
    assert memory.stats()["model_bytes"] == 0
    assert memory.stats()["rounded_frames"] > 0.9 * len(memory)


def test_the_model_follows_the_budget():
    images, sizes = recording("Enduro").frames[:40, :32, :32], []
    for budget in (60_000, 300_000, 3_000_000):
        memory = StreamMemory((32, 32), max_error=8, max_bytes=budget)
        memory.add(images, np.arange(40))
        sizes.append(memory.stats()["model_bytes"])
        assert sizes[-1] < budget / 3
    assert sizes[0] == 0 < sizes[1] < sizes[2] / 2


def test_the_default_decoder():
    buffer, memory = lossy_twins(50, max_error=8)[0], StreamMemory((84, 84), max_error=8)
    fill(atari("Pong", 20), buffer)
    memory.add(recording("Pong").frames[:20], np.arange(20))
    assert [each.replay._manager.recoders[0].teacher.trainer.model.conv for each in (buffer, memory)] == [False, True]


def test_estimate_advises_only_on_enough_steps():
    projector, stream = Projector(100_000, ATARI, ACTIONS, [32]), list(atari("Enduro", LEAST_STEPS))
    fill(stream[:600], projector)
    assert projector.projections()[2].nbytes is None
    fill(stream[600:], projector)
    _, exact, lossy = projector.projections()
    assert (lossy.nbytes < 0.7 * exact.nbytes, lossy.note) == (True, "")


def test_a_users_distortion_holds_and_is_not_imported_on_a_files_word(tmp_path, monkeypatch):
    path = f"{__name__}:worst_pixel"
    ours, stock = lossy_twins(600, distortion=path, max_distortion=90, aqm=FORCE)
    fill(atari("Pong", 600), ours, stock)
    ours.flush()
    assert neural_share(ours) > 0.3
    assert 0 < errors(ours, stock).max() <= 90

    ours.save(tmp_path / "buffer")
    pickled = pickle.dumps(ours)
    monkeypatch.setattr(settings, "_named_functions", set())
    for load in (lambda: pickle.loads(pickled), lambda: CompressedReplayBuffer.load(tmp_path / "buffer")):
        with pytest.raises(ValueError, match=r"^This file uses the distortion function"):
            load()
    assert_same_batch(CompressedReplayBuffer.load(tmp_path / "buffer", "cpu", distortion=path), ours)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": -1}, "max_error must be a number"),
        ({"max_error": "32"}, "max_error must be a number"),
        ({"max_error": 255}, "would erase"),
        ({"max_error": 1, "max_mse": 1}, "only one of"),
        ({"max_error": {"camera": 1}}, "'camera'"),
        ({"aqm": FORCE}, "no effect without"),
        ({"max_error": 1, "aqm": {"level": 1}}, "Did you mean 'levels'"),
        ({"max_error": 1, "aqm": {"levels": -1}}, "levels"),
        ({"max_error": 1, "aqm": {"decoder": "cnn"}}, "one of conv, table"),
        ({"max_error": 1, "aqm": {"drift": True}}, "cannot keep to max_error"),
        ({"distortion": "math:sqrt"}, "go together"),
        ({"distortion": "no.such:thing", "max_distortion": 1}, "Cannot import"),
        ({"distortion": worst_pixel, "max_distortion": 1}, "import path"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CompressedReplayBuffer(10, ATARI, ACTIONS, **options)


def test_pages_of_large_frames_stay_short_enough_to_recode_in_one_add():
    rng, replay = np.random.default_rng(0), Replay(max_error=8)
    for _ in range(120):
        replay.add({"image": rng.integers(256, size=(1, 480, 640), dtype=np.uint8)})
    assert max(page.n_steps for page in replay.pages) * 480 * 640 < 3e6
