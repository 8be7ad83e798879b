"""Any order of add, sample, write, evict, save, load and reset, beside SB3's buffer."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from stable_baselines3.common.buffers import ReplayBuffer

from compressed_replay import CompressedReplayBuffer

from .streams import (
    ARRAYS,
    assert_identical,
    assert_same,
    assert_same_batch,
    assert_sound,
    atari,
    fill,
    synthetic,
    twins,
)

SPACE, IDS = spaces.Box(0, 255, (4, 28, 28), np.uint8), spaces.Discrete(10**6)
MOST_STEPS, LONGEST_RUN = 25, 120


def stream_of(content, n_steps, n_envs, seed):
    if content in ("Pong", "Enduro"):
        return ((a[..., 14:42, 28:56], b[..., 14:42, 28:56], *rest) for a, b, *rest in atari(content, n_steps, n_envs))
    steps = synthetic((1, 28, 28), 4, 0, n_steps, n_envs, content=content.removeprefix("dim "), seed=seed)
    return ((a & 3, b & 3, *rest) for a, b, *rest in steps) if content.startswith("dim") else steps


class Machine(RuleBasedStateMachine):
    """In a ring, the stock buffer is a twin. Otherwise it keeps everything, and an action tells the row in it."""

    @initialize(
        size=st.sampled_from([1, 7, 100, 900]),
        n_envs=st.integers(1, 3),
        options=st.sampled_from(
            [
                *({}, {"n_steps": 3}, {"eviction": "reservoir"}),
                *({"max_bytes": 200_000, "eviction": policy} for policy in ("fifo", "balanced")),
            ]
        ),
    )
    def build(self, size, n_envs, options):
        self.size, self.n_envs, self.options, self.in_rows = size, n_envs, options, "eviction" not in options
        self.ours = CompressedReplayBuffer(size, SPACE, IDS, "cpu", n_envs, **options)
        self.start_oracle()

    def start_oracle(self):
        self.n_added = 0
        if self.in_rows:
            self.stock = twins(self.size, SPACE, IDS, n_envs=self.n_envs, **self.options)[1]
        else:
            self.stock = ReplayBuffer((MOST_STEPS * LONGEST_RUN + 1) * self.n_envs, SPACE, IDS, "cpu", self.n_envs)

    def originals(self, name, ids):
        return getattr(self.stock, name)[np.divmod(ids, self.n_envs)]

    @rule(
        content=st.sampled_from(["Pong", "Enduro", "sprites", "still", "noise", "dim noise"]),
        n_steps=st.sampled_from([1, 2, 17, LONGEST_RUN]),
        channels_last=st.booleans(),
        seed=st.integers(0, 9),
    )
    def add(self, content, n_steps, channels_last, seed):
        for *pair, _, reward, done, infos in stream_of(content, n_steps, self.n_envs, seed):
            pair = [
                np.moveaxis(np.moveaxis(each, 1, -1).copy(), -1, 1) if channels_last else each.copy() for each in pair
            ]
            fill([(*pair, self.n_added + np.arange(self.n_envs), reward, done, infos)], self.ours, self.stock)
            self.n_added += self.n_envs
            assert self.ours.nbytes <= self.options.get("max_bytes", np.inf)

    @precondition(lambda self: self.ours.size())
    @rule(batch_size=st.integers(1, 40), seed=st.integers(0, 9))
    def sample(self, batch_size, seed):
        if self.in_rows:
            assert_same_batch(self.ours, self.stock, batch_size, seed)
            return
        np.random.seed(seed)
        batch = self.ours.sample(batch_size)
        for name in ("observations", "next_observations"):
            assert_identical(getattr(batch, name), self.originals(name, batch.actions[:, 0].numpy()))

    @precondition(lambda self: self.ours.size())
    @rule(share=st.floats(0, 0.999), reward=st.integers(-3, 3))
    def write(self, share, reward):
        row = int(share * self.ours.size())
        self.stock.rewards[divmod(int(self.ours.actions[row, 0, 0]), self.n_envs) if not self.in_rows else (row, 0)] = (
            reward
        )
        self.ours.rewards[row, 0] = reward

    @rule(pickled=st.booleans())
    def save_and_load(self, pickled):
        with tempfile.TemporaryDirectory() as folder:
            self.ours.save(Path(folder, "saved"))
            loaded = CompressedReplayBuffer.load(Path(folder, "saved"), "cpu")
        assert loaded.stats() == self.ours.stats()
        self.ours = pickle.loads(pickle.dumps(loaded)) if pickled else loaded

    @rule()
    def flush(self):
        self.ours.flush()

    @precondition(lambda self: self.n_added > LONGEST_RUN)
    @rule()
    def reset(self):
        self.ours.reset()
        self.start_oracle()

    @invariant()
    def holds_what_was_added(self):
        if self.in_rows:
            assert_same(self.ours, self.stock)
            return
        ids = np.asarray(self.ours.actions)[:, 0, 0]
        assert (np.diff(ids) > 0).all() and len(ids) <= max(self.size, self.n_envs)
        assert len(ids) or not self.n_added
        for name in ARRAYS:
            assert_identical(np.asarray(getattr(self.ours, name))[:, 0], self.originals(name, ids))

    @invariant()
    def store_is_sound(self):
        assert_sound(self.ours.replay)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=50, stateful_step_count=MOST_STEPS)
