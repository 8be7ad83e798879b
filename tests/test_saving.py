import copy
import json
import os
import pickle
import pickletools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from compressed_replay import CompressedReplayBuffer, DamagedError
from compressed_replay.store import files

from .streams import ACTIONS, ATARI, assert_identical, assert_same, atari, fill, synthetic, twins


@pytest.fixture
def saved(tmp_path):
    ours, _ = twins(200)
    fill(atari("Pong", 300), ours)
    ours.save(tmp_path / "buffer")
    return tmp_path / "buffer"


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


@pytest.mark.parametrize("keep", [0, 5, 100, 0.5, -1])
def test_cut_file(saved, keep):
    data = saved.read_bytes()
    saved.write_bytes(data[: int(keep * len(data)) if isinstance(keep, float) else keep])
    with pytest.raises(DamagedError, match="cut short"):
        CompressedReplayBuffer.load(saved)


def test_any_flipped_bit_is_noticed(saved):
    data, rng = saved.read_bytes(), np.random.default_rng(0)
    for at in [*rng.integers(len(data), size=30), *rng.integers(1500, size=60)]:
        saved.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(ValueError, match=r"damaged|not a saved replay buffer|newer"):
            CompressedReplayBuffer.load(saved)


def test_newer_file(saved):
    packed = files.read(saved)
    packed["metadata"]["version"] = "99"
    files.write(saved, packed)
    with pytest.raises(ValueError, match="format 99, newer"):
        CompressedReplayBuffer.load(saved)


def test_nonsense_with_a_good_checksum_stays_within_memory(tmp_path):
    """Bounds checks are on, so a kernel that trusted a file would raise IndexError here."""
    ours, _ = twins(300)
    fill(atari("Pong", 150), ours)
    fill(((a & 1, b & 1, *rest) for a, b, *rest in synthetic((1, 84, 84), 4, 0, 150, content="noise")), ours)
    fill(atari("Pong", 100), ours)
    state, rng, refused = ours.__getstate__(), np.random.default_rng(0), 0
    for _ in range(300):
        arrays = dict(state["arrays"])
        name = rng.choice(list(arrays))
        arrays[name] = arrays[name].copy()
        flat = arrays[name].reshape(-1).view(np.uint8)
        flat[rng.integers(min(len(flat), rng.choice([64, 4096, 1 << 30])), size=4)] = rng.integers(256, size=4)
        metadata = state["metadata"] | {"sha256": files._checksum(state["metadata"]["header"], arrays)}
        loaded = CompressedReplayBuffer.__new__(CompressedReplayBuffer)
        try:
            loaded.__setstate__(state | {"arrays": arrays, "metadata": metadata})
            loaded.sample(64)
            fill(atari("MsPacman", 3), loaded)
        except DamagedError:
            refused += 1
    assert refused > 30


def test_failed_save_keeps_the_old_file(saved, monkeypatch):
    before = saved.read_bytes()

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        twins(5)[0].save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_header_is_json(saved):
    assert json.loads(files.read(saved)["metadata"]["header"])["arguments"]["buffer_size"] == 200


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
