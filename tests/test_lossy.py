"""The neural levels: their guarantee, their parts, and their options."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

from compressed_replay import CompressedReplayBuffer, Replay, StreamMemory
from compressed_replay.codecs.aqm.config import Config
from compressed_replay.codecs.aqm.model import Model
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
    ("bound", "aqm"), [(32, {}), (3, {"codebooks": 2, "words": 40}), (60, {"levels": 3, "adaptive": False})]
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
    memory = StreamMemory((84, 84), max_error=32, capacity=500)
    memory.add(recording("Pong").frames, np.zeros(len(recording("Pong").frames), int))
    assert memory.stats()["aqm_slowdown"] > 1
    slowdowns = []
    for frames in recording("Enduro").frames[:600].reshape(-1, 20, 84, 84):
        memory.add(frames, np.zeros(20, int))
        slowdowns.append(memory.stats()["aqm_slowdown"])
    assert min(slowdowns) == 1


@pytest.mark.parametrize("joint", [False, True])
def test_no_gradient_passes_between_levels_unless_joint(joint):
    patches = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    models = [Model(Config(levels=levels, words=8, joint=joint), 16, np.random.default_rng(0)) for levels in (1, 2)]
    for model in models:
        model.update(patches)
    alone, stacked = (model.state()["mean"] for model in models)
    assert np.allclose(alone, stacked[: len(alone)], atol=1e-9) != joint


def test_the_papers_rule_freezes_codebooks_and_measures_drift():
    ours, stock = lossy_twins(1500, max_mse=0.001, aqm=FORCE)
    fill(atari("MsPacman", 1500), ours, stock)
    ours.flush()
    mse = (errors(ours, stock) ** 2).mean(axis=(-1, -2)) / 127.5**2
    assert 0 < mse.max() < 0.0012  # The live decoder has moved a little.
    assert neural_share(ours) > 0.5
    model = ours.replay._manager.recoders[0].trainer._model
    before, drift = {name: np.copy(value) for name, value in model.state().items()}, ours.stats()["aqm_drift"]
    fill(atari("Enduro", 500), ours)
    assert np.array_equal(model.state()["words"], before["words"])
    assert not np.array_equal(model.state()["weights"], before["weights"])
    assert ours.stats()["aqm_drift"] != drift


def test_stored_frames_move_up_as_the_model_improves():
    frames = recording("MsPacman").frames
    memory = StreamMemory((84, 84), max_mse=0.003, aqm=FORCE | {"freeze": False})
    at_top = []
    for batch in itertools.islice(itertools.cycle(frames[:3000].reshape(-1, 500, 84, 84)), 16):
        memory.add(batch, np.zeros(500, int))
        counts = [page.formats[0].codec.frames_by_level(page.tracks[0]) for page in list(memory.replay.pages)[:5]]
        at_top.append([count[2] for count in counts if len(count) == 3])
    assert len(at_top[3]) == 5
    assert sum(at_top[-1]) > sum(at_top[3])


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
        ({"max_error": 1, "aqm": {"levels": 0}}, "levels"),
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
