import copy
import pickle
import pickletools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from compressed_replay import CompressedReplayBuffer

from .streams import ACTIONS, ATARI, assert_identical, assert_same, atari, fill, twins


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
