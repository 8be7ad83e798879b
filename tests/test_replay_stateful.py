"""Any order of calls to ``Replay``, beside a dict of every step that was ever added."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from compressed_replay import Replay

from .streams import assert_identical, assert_sound

REWRITABLE = ["reward", "state", "latent", "joints", "next_joints"]
OPTIONS = [{}, {}, {"eviction": "reservoir"}, {"max_bytes": 260_000}, {"max_bytes": 260_000, "eviction": "balanced"}]


class Machine(RuleBasedStateMachine):
    @initialize(
        capacity=st.sampled_from([4, 31, 400, None]),
        n_streams=st.integers(1, 4),
        options=st.sampled_from(OPTIONS),
        alpha=st.sampled_from([None, 1]),
    )
    def build(self, capacity, n_streams, options, alpha):
        self.replay = Replay(capacity, n_streams, alpha=alpha, epsilon=0, **options)
        self.n_streams, self.capacity, self.options = n_streams, capacity or 10**9, options
        self.rng = np.random.default_rng(0)
        self.steps, self.ends, self.successors, self.priorities = {}, {}, {}, {}  # By id, in the order of adding.
        self.newest, self.held, self.highest = {}, [], 1

    def next_step(self, stream):
        rng, last = self.rng, self.steps.get(self.newest.get(stream))
        frame = np.zeros((1, 16, 16), np.uint8)
        frame[0, rng.integers(16), rng.integers(16) :] = rng.integers(256)
        goes_on = last is not None and rng.random() < 0.9
        return {
            "stack": np.concatenate([last["stack"][1:] if goes_on else np.zeros((2, 16, 16), np.uint8), frame]),
            "joints": last["next_joints"] if goes_on else rng.random(3),
            "next_joints": rng.random(3),
            "reward": np.float32(rng.integers(2)),
            "state": np.zeros(20, np.float32),
            "latent": np.eye(16, dtype=np.float16) * rng.integers(2),
        }

    @rule(
        count=st.sampled_from([1, 3, 20, 90]),
        pace=st.sampled_from(["all", "some", "one"]),
        ending=st.sampled_from([0, 0.2]),
    )
    def add(self, count, pace, ending):
        for _ in range(count):
            streams = {"all": range(self.n_streams), "one": [self.n_streams - 1]}.get(pace)
            streams = list(streams or self.rng.permutation(self.n_streams)[: self.rng.integers(1, self.n_streams + 1)])
            steps, ends = [self.next_step(stream) for stream in streams], self.rng.random(len(streams)) < ending
            batch = {name: np.stack([step[name] for step in steps]) for name in steps[0]}
            ids = self.replay.add(batch, ends, None if pace == "all" else streams).tolist()
            for step_id, stream, step, end in zip(ids, streams, steps, ends, strict=True):
                assert step_id not in self.steps
                self.successors[self.newest.get(stream)] = self.newest[stream] = step_id
                self.steps[step_id], self.ends[step_id], self.priorities[step_id] = step, end, self.highest
            self.held = (self.held + ids)[-self.capacity :] if not self.options else self.held + ids
            assert self.replay.nbytes <= self.options.get("max_bytes", np.inf)

    def run_from(self, step_id, most, across_episodes=False):
        run, held = [step_id], set(self.held)
        while len(run) < most and (across_episodes or not self.ends[run[-1]]) and self.successors.get(run[-1]) in held:
            run.append(self.successors[run[-1]])
        return run

    def assert_steps(self, batch, ids):
        for name in self.steps[ids.flat[0]]:
            expected = np.stack([self.steps[each][name] for each in ids.flat])
            assert_identical(batch[name], expected.reshape(ids.shape + expected.shape[1:]))

    @precondition(lambda self: self.held)
    @rule(length=st.sampled_from([1, 2, 7, 30]), across_episodes=st.booleans())
    def sample(self, length, across_episodes):
        fitting = {
            each: run for each in self.held if len(run := self.run_from(each, length, across_episodes)) == length
        }
        if not fitting:
            with pytest.raises(ValueError, match="No sequence"):
                self.replay.sample(3, length, across_episodes=across_episodes)
            return
        batch = self.replay.sample(20, length, across_episodes=across_episodes, beta=1)
        assert batch["id"].tolist() == [fitting[start] for start in batch["id"][:, 0]]
        self.assert_steps(batch, batch["id"])
        if self.replay.alpha:
            priorities = np.array([self.priorities[start] for start in batch["id"][:, 0]])
            np.testing.assert_allclose(batch["weight"], priorities.min() / priorities, rtol=1e-6)

    @precondition(lambda self: self.held)
    @rule(n_steps=st.integers(1, 5))
    def sample_returns(self, n_steps):
        batch = self.replay.sample(8, n_steps=n_steps, gamma=0.5)
        for i, step_id in enumerate(batch["id"]):
            run = self.run_from(step_id, n_steps)
            assert batch["reward"][i] == sum(self.steps[each]["reward"] / 2**k for k, each in enumerate(run))
            assert (batch["discount"][i], batch["last_id"][i]) == (0.5 ** len(run), run[-1])
            assert_identical(batch["joints"][i], self.steps[step_id]["joints"])
            assert_identical(batch["next_joints"][i], self.steps[run[-1]]["next_joints"])

    @precondition(lambda self: self.steps)
    @rule(name=st.sampled_from([*REWRITABLE, "priority"]), count=st.sampled_from([1, 5, 200]))
    def update(self, name, count):
        ids = self.rng.choice(list(self.steps), count)
        if name == "priority" and self.replay.alpha:
            priorities = self.rng.integers(1, 9, count)
            self.replay.update(ids, priority=priorities)
            for step_id, priority in zip(ids, priorities, strict=True):
                if step_id in self.held:
                    self.priorities[step_id], self.highest = priority, max(self.highest, priority)
        elif name != "priority":
            like = self.steps[ids[0]][name]
            values = self.rng.integers(8, size=(count, *like.shape)).astype(like.dtype)
            self.replay.update(ids, **{name: values})
            for step_id, value in zip(ids, values, strict=True):
                self.steps[step_id][name] = value

    @rule(pickled=st.booleans())
    def save_and_load(self, pickled):
        with tempfile.TemporaryDirectory() as folder:
            self.replay.save(Path(folder, "saved"))
            loaded = pickle.loads(pickle.dumps(self.replay)) if pickled else Replay.load(Path(folder, "saved"))
        assert_identical(loaded.ids(), self.replay.ids())
        if len(loaded):
            assert_identical(loaded.sample(9), self.replay.sample(9))
        self.replay = loaded

    @precondition(lambda self: len(self.steps) > 100)
    @rule()
    def clear(self):
        self.replay.clear()
        self.held = []

    @invariant()
    def holds_what_was_added(self):
        ids = self.replay.ids()
        assert len(self.replay) == len(set(ids)) == len(ids) <= self.capacity
        if self.options:  # What is evicted is the replay's choice, but nothing comes back.
            assert set(ids) <= set(self.held) and bool(len(ids)) == bool(self.held)
            self.held = ids.tolist()
        assert sorted(ids) == sorted(self.held)
        if not self.held:
            return
        assert_sound(self.replay)
        self.assert_steps(self.replay.get(ids), ids)
        for gone in list(set(self.steps) - set(self.held))[-3:]:
            with pytest.raises(KeyError, match="evicted"):
                self.replay.get([gone])
        continued = {self.successors.get(each) for each in self.held if not self.ends[each]}
        episodes = [self.run_from(each, 10**9) for each in sorted(self.held) if each not in continued]
        assert [episode.tolist() for episode in self.replay.episodes()] == episodes


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=60, stateful_step_count=20)
