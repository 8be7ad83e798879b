import copy
import pickle
import pickletools
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from compressed_replay import CompressedReplayBuffer, Replay
from compressed_replay.codecs.blocks.codec import Blocks
from compressed_replay.codecs.chunks import Chunks
from compressed_replay.codecs.sparse import Sparse
from compressed_replay.storage import tensors

from .streams import ACTIONS, ATARI, assert_identical, assert_same, atari, fill, scene, twins


def through_file(buffer, folder):
    buffer.save(folder / "new" / "buffer")
    return CompressedReplayBuffer.load(folder / "new" / "buffer", "cpu")


@pytest.mark.parametrize(
    "reload", [through_file, lambda b, _: pickle.loads(pickle.dumps(b)), lambda b, _: copy.deepcopy(b)]
)
@pytest.mark.parametrize("n_before", [0, 1, 450])
def test_a_loaded_buffer_goes_on_identically(reload, n_before, tmp_path):
    ours, stock = twins(700, n_envs=2, n_steps=3, gamma=0.5)
    stream = list(atari("MsPacman", 700, 2))
    fill(stream[:n_before], ours, stock)
    loaded = reload(ours, tmp_path)
    assert_same(loaded, stock)
    fill(stream[n_before:], ours, loaded, stock)
    assert_same(loaded, stock)
    assert loaded.stats() == ours.stats()


def steps_for_every_codec(count):
    """Of two streams, of which one pauses now and then."""
    rng, pong = np.random.default_rng(0), atari("MsPacman", count, 2)
    scenes, vectors = scene((18, 21, 3), np.uint8, 2 * count), np.zeros((count + 1, 2, 100))
    vectors[:, :, :9] = rng.random((count + 1, 2, 9))
    patterns = rng.integers(256, size=(4, 2, 20, 20), dtype=np.uint8)
    for t, (obs, _, _, reward, done, _) in enumerate(pong):
        step = {"stack": obs, "scene": scenes[[t, count + t]], "x": vectors[t], "next_x": vectors[t + 1]}
        step |= {"reward": reward, "rolled": np.roll(patterns[t // 200 % 4].reshape(2, -1), t, 1).reshape(2, 20, 20)}
        chosen = np.array([True, t % 9 != 4])
        yield {name: values[chosen] for name, values in step.items()}, done[chosen], chosen


def use_every_codec(replay):
    """From the next of those steps on. Left alone, it would take thousands of steps to reach them all."""
    _, scenes, vectors, patterns = replay._manager.appender.choosers
    scenes.retire(Blocks(scenes.layout, decorrelated=True))
    vectors.retire(Sparse(vectors.layout.frame_bytes, 8))
    patterns.retire(Chunks(patterns.layout.frame_bytes, differenced=True))


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 900, "alpha": 0.5},
        {"max_bytes": "2MB", "eviction": "reservoir"},
        {"max_error": {"scene": 20}, "aqm": {"force": True, "levels": 1, "words": 4}},
    ],
    ids=str,
)
def test_saving_changes_nothing_and_a_chain_of_loaded_twins_ends_in_the_same_state(options, tmp_path):
    untouched, saved, twin = (Replay(n_streams=2, **options) for _ in range(3))
    for t, arguments in enumerate(steps_for_every_codec(250 if "aqm" in options else 550)):
        for replay in untouched, saved, twin:
            replay.add(*arguments)
            if t == 100:
                use_every_codec(replay)
        if t < 3 or t % 53 == 0:
            saved.save(tmp_path / "saved")
            copy.deepcopy(saved)
            twin.save(tmp_path / "twin")
            twin = Replay.load(tmp_path / "twin") if t % 2 else pickle.loads(pickle.dumps(twin))
    expected = untouched.stats(), untouched.sample(300)
    for replay in saved, twin:
        assert replay.stats() == expected[0]
        assert_identical(replay.sample(300), expected[1])


def noisy(n_steps):
    replay, rng = Replay(n_steps, alpha=1), np.random.default_rng(0)
    for _ in range(n_steps):
        replay.add({"state": rng.random((1, 2000)), "x": rng.random((1, 500)), "next_x": rng.random((1, 500))})
    replay.update(replay.ids(), x=rng.random((n_steps, 500)))  # Later writes are then made in place.
    return replay


def test_a_save_takes_little_memory(tmp_path):
    replay = noisy(1000)
    replay.save(tmp_path / "saved")
    tracemalloc.start()
    replay.save(tmp_path / "saved")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20 < replay.nbytes / 10


def test_other_threads_go_on_during_a_save_which_keeps_the_state_at_its_start(tmp_path, monkeypatch):
    replay, finish = noisy(200), tensors.FileWriter.finish
    step = {name: np.ones((1, *field.shape)) for name, field in replay.fields.items()}
    replay.add(step)
    ids, twin = replay.ids(), copy.deepcopy(replay)

    def change_all():
        replay.update(ids[::3], state=np.zeros((67, 2000)), x=np.zeros((67, 500)), priority=np.arange(67))
        for _ in range(60):
            replay.add(step)
        replay.update(ids, state=np.ones((200, 2000)))

    def finish_later(writer):
        thread = threading.Thread(target=change_all, daemon=True)
        thread.start()
        thread.join(60)
        assert not thread.is_alive()
        finish(writer)

    monkeypatch.setattr(tensors.FileWriter, "finish", finish_later)
    replay.save(tmp_path / "saved")
    assert replay.get(ids[60:])["state"].all()
    assert_identical(Replay.load(tmp_path / "saved").sample(400), twin.sample(400))


def test_spaces_survive(tmp_path):
    entries = [
        ("z", spaces.Box(np.float32([0, -np.inf]), np.float32([1, 2]))),
        ("a", spaces.Discrete(3, start=-1)),
        ("$array", spaces.MultiDiscrete([2, 3], np.int32)),
        ("c", spaces.MultiBinary([2, 2])),
        ("d", spaces.Box(0, 1, (2,), bool)),
    ]
    loaded = through_file(CompressedReplayBuffer(5, spaces.Dict(entries), spaces.MultiBinary(3)), tmp_path)
    assert list(loaded.observation_space.items()) == entries
    assert loaded.action_space == spaces.MultiBinary(3)


def test_pickle_is_small_and_names_only_the_public_class(saved):
    buffer = CompressedReplayBuffer.load(saved)
    buffer.note = "mine"
    data = pickle.dumps(buffer)
    assert len(data) < 2 * buffer.nbytes
    assert not [arg for _, arg, _ in pickletools.genops(data) if str(arg).startswith("compressed_replay.")]
    assert pickle.loads(data).note == "mine"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_pickle_made_beside_a_gpu_loads_without_one(saved):
    buffer = CompressedReplayBuffer.load(saved)
    buffer.device = "cuda:0"
    assert pickle.loads(pickle.dumps(buffer)).sample(2).rewards.device.type == "cpu"


@pytest.mark.parametrize("n_steps", [40, 130])
@pytest.mark.parametrize("options", [{}, {"n_steps": 3}])
def test_from_and_to_stock(n_steps, options):
    _, stock = twins(200, n_envs=2, **options)
    fill(atari("Pong", n_steps, 2), stock)
    ours = CompressedReplayBuffer.from_stock(stock)
    assert_same(ours, stock)
    assert type(ours.to_stock()) is type(stock)
    assert_same(ours.to_stock(), stock)


def test_from_stock_with_optimize_memory_usage():
    stock = ReplayBuffer(20, ATARI, ACTIONS, "cpu", optimize_memory_usage=True, handle_timeout_termination=False)
    fill(atari("Pong", 47), stock)
    ours, rows = CompressedReplayBuffer.from_stock(stock), np.delete(np.arange(20), stock.pos)
    assert_identical(ours._get_samples(rows)._asdict(), stock._get_samples(rows)._asdict())
    assert_identical(ours.observations[stock.pos], stock.observations[stock.pos + 1])
