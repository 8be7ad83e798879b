import itertools
import pickle
import re

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from compressed_replay import CompressedReplayBuffer
from compressed_replay.policy.settings import parse_size

from .streams import ACTIONS, ATARI, assert_identical, assert_same_batch, atari, fill, synthetic

POLICIES = ["fifo", "reservoir", "balanced"]
IDS = spaces.Discrete(10**9)


def numbered(stream):
    """The same transitions, each with its position in the stream as its action."""
    for step, (obs, next_obs, action, *rest) in enumerate(stream):
        yield obs, next_obs, step * len(action) + np.arange(len(action)), *rest


def counting(n_steps, n_envs):
    """Vectors that say their step and env, with reward 1 and no end."""
    for step in range(n_steps):
        obs = np.stack([np.full(n_envs, step), np.arange(n_envs)], axis=1).astype(np.float32)
        yield obs, obs + np.float32([1, 0]), np.zeros(n_envs), np.ones(n_envs), np.zeros(n_envs), [{}] * n_envs


def counter(size=10**6, n_envs=1, **options):
    return CompressedReplayBuffer(size, spaces.Box(0, 1e9, (2,)), ACTIONS, "cpu", n_envs, **options)


@pytest.mark.parametrize(
    ("eviction", "n_envs", "budget", "max_error"),
    [
        ("fifo", 1, 1_300_000, 0),
        ("reservoir", 2, 1_300_000, 0),
        ("balanced", 1, 1_300_000, 0),
        ("fifo", 1, 1_300_000, 16),
    ],
)
def test_budget_is_kept_and_used_after_every_add(eviction, n_envs, budget, max_error):
    buffer = CompressedReplayBuffer(
        10**6, ATARI, IDS, "cpu", n_envs, max_bytes=budget, eviction=eviction, max_error=max_error
    )
    stream = list(
        numbered(itertools.chain(*[atari(game, 3000 // n_envs, n_envs) for game in ("Enduro", "MsPacman", "Enduro")]))
    )
    least = budget
    for step, transition in enumerate(stream, 1):
        buffer.add(*transition)
        assert buffer.nbytes <= budget
        least = min(least, buffer.nbytes) if buffer.size() < step * n_envs else least
    assert 0.9 * budget <= least < budget

    ids = buffer.actions[:, 0, 0]
    assert buffer.observations.shape == (buffer.stats()["transitions"], 1, 4, 84, 84)
    assert (np.diff(ids) > 0).all()
    assert ids[-1] == len(stream) * n_envs - 1
    for side, view in enumerate((buffer.observations, buffer.next_observations)):
        originals = np.stack([stream[each // n_envs][side][each % n_envs] for each in ids[::7]])
        assert np.abs(view[::7, 0].astype(int) - originals).max() <= max_error


@pytest.mark.parametrize("options", [{}, {"max_error": 8}, {"n_envs": 3}])
def test_a_budget_too_small_names_the_least_and_that_one_works(options):
    with pytest.raises(ValueError, match="too small") as refusal:
        CompressedReplayBuffer(1000, ATARI, ACTIONS, max_bytes=1000, **options)
    least = int(re.search(r"least that will do is (\d+)", str(refusal.value))[1])
    with pytest.raises(ValueError, match="too small"):
        CompressedReplayBuffer(1000, ATARI, ACTIONS, max_bytes=least - 1, **options)
    buffer = CompressedReplayBuffer(1000, ATARI, ACTIONS, "cpu", max_bytes=least, **options)
    for transition in synthetic((1, 84, 84), 4, 0, 150, buffer.n_envs, content="noise"):
        buffer.add(*transition)
        assert buffer.nbytes <= least
        assert len(buffer.sample(2).rewards) == 2


@pytest.mark.parametrize("eviction", POLICIES)
def test_what_each_policy_keeps(eviction):
    buffer = counter(max_bytes="500kB", eviction=eviction)
    fill(counting(200_000, 1), buffer)
    steps = buffer.observations[:, 0, 0]
    quarters = np.histogram(steps, 4, (0, 200_000))[0] / len(steps)
    if eviction == "fifo":
        assert np.array_equal(steps, np.arange(200_000 - len(steps), 200_000))
    else:
        assert quarters == pytest.approx(0.25, abs=0.08 if eviction == "balanced" else 0.17)


def test_a_reservoir_is_uniform_over_seeds():
    """Each run keeps 32 pages, so a quarter's share of 40 runs has a standard deviation of 0.011."""
    kept = []
    for seed in range(40):
        buffer = counter(64, eviction="reservoir", seed=seed)
        fill(counting(800, 1), buffer)
        kept += buffer.observations[:-2, 0, 0].tolist()  # The newest page always stays.
    assert np.histogram(kept, 4, (0, 800))[0] / len(kept) == pytest.approx(0.25, abs=0.035)


@pytest.mark.parametrize("eviction", POLICIES)
def test_buffer_size_stays_an_upper_limit_and_sampling_uniform(eviction):
    buffer = counter(300, n_envs=3, max_bytes="1GB", eviction=eviction)
    for step, transition in enumerate(counting(500, 3), 1):
        buffer.add(*transition)
        assert min(3 * step, 290) <= buffer.size() <= 300
    np.random.seed(0)
    drawn, counts = np.unique(buffer.sample(60_000).observations, axis=0, return_counts=True)
    assert np.array_equal(drawn, buffer.observations[:, 0])
    assert counts.std() < 1.2 * counts.mean() ** 0.5


def test_n_step_returns_stop_at_gaps():
    buffer = counter(400, n_envs=2, eviction="reservoir", n_steps=9, gamma=1)
    fill(counting(1500, 2), buffer)
    kept = set(map(tuple, buffer.observations[:, 0].tolist()))
    batch = buffer._get_samples(np.arange(buffer.size()))
    for (step, env), following, total in zip(
        *(part.tolist() for part in (batch.observations, batch.next_observations, batch.rewards)), strict=True
    ):
        length = next((n for n in range(9) if (step + n, env) not in kept), 9)
        assert (following, total) == ([step + length, env], [length])
    assert len(batch.rewards.unique()) == 9


@pytest.mark.parametrize("eviction", POLICIES)
def test_a_loaded_buffer_evicts_identically(eviction):
    buffer = CompressedReplayBuffer(10**6, ATARI, ACTIONS, "cpu", max_bytes="400kB", eviction=eviction)
    fill(atari("Enduro", 1200), buffer)
    loaded = pickle.loads(pickle.dumps(buffer))
    fill(atari("MsPacman", 1000), buffer, loaded)
    assert loaded.stats() == buffer.stats()
    assert_same_batch(loaded, buffer)
    assert_same_batch(buffer.to_stock(), buffer)


def test_sb3_can_end_the_last_step_of_every_env():
    options = {"replay_buffer_class": CompressedReplayBuffer, "replay_buffer_kwargs": {"max_bytes": "1MB"}}
    model = DQN("MlpPolicy", make_vec_env("CartPole-v1", 2), optimize_memory_usage=True, seed=0, **options).learn(8)
    with pytest.warns(UserWarning, match="truncated"):
        model.learn(8)
    assert model.replay_buffer.dones[:8, 0].tolist() == [0] * 6 + [1] * 2


def test_sizes_as_people_type_them():
    typed = [
        "64MB",
        " 64 mb ",
        "64M",
        "64e6",
        "64,000,000",
        "64_000_000 bytes",
        "0.064 GB",
        "64000kB",
        64e6,
        np.int64(64e6),
    ]
    assert {parse_size(size) for size in typed} == {64_000_000}
    assert parse_size("1.5 GiB") == 3 * 2**29
    for size in ["", "MB", "1,5 GB", "-4MB", "64 cats", True, float("inf")]:
        with pytest.raises(ValueError, match="max_bytes"):
            parse_size(size)
    for size in ["0,500 GB", "1,250MB", "0,500"]:
        with pytest.raises(ValueError, match="ambiguous"):
            counter(max_bytes=size)
    with pytest.raises(ValueError, match="fifo, reservoir, balanced"):
        counter(eviction="oldest")


def test_until_it_is_reached_a_budget_changes_only_the_order_of_transitions():
    ring, listed = (
        CompressedReplayBuffer(2000, ATARI, IDS, "cpu", 4, n_steps=5, max_bytes=size) for size in (None, "20MB")
    )
    fill(numbered(atari("MsPacman", 400, 4)), ring, listed)
    for first in range(0, 400, 50):
        expected = ring._get_samples(np.arange(first, first + 50).repeat(4))
        assert_identical(listed._get_samples(expected.actions[:, 0].numpy())._asdict(), expected._asdict())
