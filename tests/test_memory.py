import gc
import tracemalloc

import pytest

from compressed_replay import CompressedReplayBuffer

from .streams import ACTIONS, ATARI, atari, fill, recording, synthetic, twins


def filled(size, *streams, n_envs=1):
    buffer = CompressedReplayBuffer(size, ATARI, ACTIONS, "cpu", n_envs)
    for stream in streams:
        fill(stream, buffer)
    return buffer


def test_construction_allocates_next_to_nothing():
    assert filled(10**9).nbytes < 1000


@pytest.mark.parametrize("n_envs", [1, 8])
def test_nbytes_is_what_the_allocator_sees(n_envs):
    recording("MsPacman")
    filled(2000, atari("MsPacman", 3000 // n_envs, n_envs), n_envs=n_envs).sample(1)  # Loads the kernels.
    gc.collect()
    tracemalloc.start()
    buffer = filled(2000, atari("MsPacman", 3000 // n_envs, n_envs), n_envs=n_envs)
    buffer.sample(32)
    gc.collect()
    traced = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert traced == pytest.approx(buffer.nbytes, rel=0.06)


def test_stats_add_up():
    ours, stock = twins(3000)
    fill(atari("Pong"), ours, stock)
    stats = ours.stats()
    assert sum(value for name, value in stats.items() if name.endswith("_bytes")) == stats["nbytes"] == ours.nbytes
    assert stats["stock_nbytes"] == sum(getattr(array, "nbytes", 0) for array in vars(stock).values())
    assert stats["transitions"] == 3000 < stats["frames_by_level"][0] < 3300
    assert stats["ratio"] > 500


def test_memory_follows_what_is_stored_now():
    games = [atari(game) for game in ("Enduro", "MsPacman", "Enduro", "Pong", "Pong")]
    assert filled(2000, *games).nbytes < 1.3 * filled(2000, atari("Pong")).nbytes


def test_noise_costs_its_new_frames_and_little_more():
    buffer = filled(2000, synthetic((1, 84, 84), 4, 0, 2000, content="noise"))
    assert buffer.nbytes < 1.05 * buffer.stats()["frames_by_level"][0] * 84 * 84 + 2**20
