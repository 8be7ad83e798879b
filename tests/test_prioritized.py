"""Prioritised replay against a naive twin. Each transition carries its own key, as its reward and in its frames."""

import gc
import pickle
import re
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from compressed_replay import CompressedReplayBuffer, DamagedError, PrioritizedDQN, PrioritizedReplayBuffer
from compressed_replay.storage import files
from compressed_replay.storage.clip import CodedClip

from .streams import ACTIONS, ATARI, assert_identical, atari, fill, synthetic

VECTOR = spaces.Box(-np.inf, np.inf, (8,), np.float32)


def make(size, n_envs=1, **options):
    return PrioritizedReplayBuffer(size, VECTOR, ACTIONS, "cpu", n_envs, **{"alpha": 1, "epsilon": 0, **options})


def add(buffer, first_key, n_steps):
    """Return the next key."""
    keys = first_key + np.arange(n_steps * buffer.n_envs).reshape(n_steps, -1)
    for row in keys:
        obs = np.repeat(row[:, None], 8, axis=1).astype(np.float32)
        buffer.add(obs, obs + 0.5, row % 18, row, np.zeros(len(row)), [{}])
    return first_key + keys.size


def filled(size, n_steps, **options):
    buffer = make(size, **options)
    add(buffer, 0, n_steps)
    return buffer


class Naive:
    """A dict of priorities, which asks the buffer's views which keys are left."""

    def __init__(self):
        self.priorities, self.highest = {}, 1.0

    def follow(self, buffer):
        live = np.asarray(buffer.rewards)[: buffer.size()].ravel().astype(int).tolist()
        self.priorities = {key: self.priorities.get(key, self.highest) for key in live}

    def update(self, keys, priorities):
        for key, priority in zip(keys, priorities, strict=True):
            if key in self.priorities:
                self.priorities[key], self.highest = priority, max(self.highest, priority)

    def sample(self, buffer, lots, beta):
        # The total is divided up segment by segment, and only that order is taken from the store.
        table, n_envs = buffer.replay._manager.store.reader().table, buffer.n_envs
        order = [(first + i) * n_envs + env for env, first, count in table[:, :3].tolist() for i in range(count)]
        keys = np.array([key for key in order if key in self.priorities])
        assert len(keys) == len(self.priorities)
        masses = np.array([self.priorities[key] for key in keys.tolist()])
        chosen = np.searchsorted(masses.cumsum(), (np.arange(len(lots)) + lots) / len(lots) * masses.sum(), "right")
        weights = (len(keys) * masses[chosen] / masses.sum()) ** -beta
        return keys[chosen], weights / weights.max()


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, {}),
        (100, {}),
        (1500, {}),
        (400, {"eviction": "reservoir"}),
        (10**6, {"max_bytes": 50_000}),
        (10**6, {"max_bytes": 50_000, "eviction": "reservoir"}),
        (10**6, {"max_bytes": 50_000, "eviction": "balanced"}),
    ],
)
def test_sampler_matches_a_naive_one(size, options, n_envs, tmp_path):
    rng = np.random.default_rng([size, n_envs])
    buffer, naive, next_key, pending, n_gone = make(size, n_envs, **options), Naive(), 0, [], 0
    for turn in range(250):
        operation = rng.choice(["add", "sample", "update", "save", "pickle"], p=[0.4, 0.27, 0.27, 0.03, 0.03])
        if turn == 170:
            buffer.reset()
            naive = Naive()
        elif operation == "add":
            next_key = add(buffer, next_key, rng.choice([1, 4, 30, 150]))
        elif operation == "save":
            buffer.save(tmp_path / "buffer")
            buffer = PrioritizedReplayBuffer.load(tmp_path / "buffer")
        elif operation == "pickle":
            buffer = pickle.loads(pickle.dumps(buffer))
        elif operation == "update" and pending:
            keys = pending[rng.integers(len(pending))]
            priorities = rng.integers(1, 2 + turn, len(keys)) / 4  # Codes hold these exactly.
            n_gone += sum(key not in naive.priorities for key in keys.tolist())
            buffer.update_priorities(keys, priorities)
            naive.update(keys.tolist(), priorities.tolist())
        elif naive.priorities:
            np.random.seed(turn)
            batch = buffer.sample(64, beta=0.7)
            keys, weights = naive.sample(buffer, np.random.RandomState(turn).random(64), 0.7)
            for found in (
                batch.keys,
                batch.rewards[:, 0],
                batch.observations[:, 0],
                batch.next_observations[:, 0] - 0.5,
            ):
                assert found.tolist() == keys.tolist()
            np.testing.assert_allclose(batch.weights[:, 0], weights, rtol=1e-6)
            pending = [*pending[-5:], batch.keys]
        naive.follow(buffer)
    assert n_gone


def test_frequencies_follow_alpha_and_weights_undo_them():
    buffer, priorities = filled(50, 50, alpha=0.6, epsilon=0.01), np.random.default_rng(0).exponential(size=50)
    priorities[7] = 0
    buffer.update_priorities(np.arange(50), priorities)
    np.random.seed(0)
    batch, masses = buffer.sample(200_000, beta=1), (priorities + 0.01) ** 0.6
    np.testing.assert_allclose(np.bincount(batch.keys) / 200_000, masses / masses.sum(), rtol=0.006)
    weighted = np.bincount(batch.keys, batch.weights[:, 0])
    np.testing.assert_allclose(weighted, weighted.mean(), rtol=0.01)


def test_extreme_priorities_leave_no_trace():
    buffer = filled(2000, 2000)
    buffer.update_priorities(np.arange(2000), np.zeros(2000))
    buffer.update_priorities([5], [1e30])
    assert set(buffer.sample(100).keys) == {5}
    buffer.update_priorities([5], [0])
    assert buffer.sample(2000).keys.tolist() == list(range(2000))


@pytest.mark.parametrize("lot", [0, np.nextafter(1, 0)])
def test_the_ends_of_the_range_are_live_transitions(lot):
    buffer = filled(1100, 1250)
    buffer.update_priorities(np.arange(1250), np.random.default_rng(0).random(1250) + 0.1)
    keys = buffer.replay._priorities.draw(np.full(3, lot))[0]
    assert (keys[-1] == 1249) if lot else (keys[0] == 150)


def test_transitions_that_bypass_add_get_the_highest_priority():
    buffer, source = filled(100, 10), filled(100, 30)
    buffer.update_priorities(np.arange(10), [2] + [1] * 9)
    source.flush()
    (page,), reader = source.replay.pages, source.replay._manager.store.reader()
    records = reader.records(reader.locate(np.arange(30))[0])
    buffer.replay.add_clip(CodedClip(records, [(page.formats[0], page.tracks[0])]))
    assert np.bincount(buffer.sample(71).keys).tolist() == [2] + [1] * 9 + [2] * 30


@pytest.mark.parametrize("n_steps", [1, 3])
def test_batches_are_those_of_the_stock_buffer(n_steps, monkeypatch):
    space = spaces.Box(0, 255, (4, 20, 20), np.uint8)
    stock = NStepReplayBuffer(120, space, ACTIONS, "cpu", 2, n_steps=3) if n_steps > 1 else None
    stock = stock or ReplayBuffer(120, space, ACTIONS, "cpu", 2)
    fill(synthetic((1, 20, 20), 4, 0, 150, n_envs=2), stock)
    batch = PrioritizedReplayBuffer.from_stock(stock, alpha=0.5).sample(120)
    assert len(set(batch.keys)) == 120
    monkeypatch.setattr(np.random, "randint", lambda *_, **__: batch.keys % 2)
    expected = stock._get_samples((batch.keys // 2 + stock.pos) % 60)._asdict()
    assert_identical({name: getattr(batch, name) for name in expected}, expected)


def test_priorities_outlive_lossy_recoding_of_dict_observations():
    space = spaces.Dict({"screen": ATARI, "step": spaces.Box(0, 1e6, (1,))})
    options = {"alpha": 1, "max_error": {"screen": 16}, "aqm": {"force": True, "levels": 1}}
    buffer = PrioritizedReplayBuffer(300, space, ACTIONS, "cpu", **options)
    originals = []
    for step, (obs, next_obs, *rest) in enumerate(atari("Pong", 400)):
        originals.append(obs[0])
        buffer.add({"screen": obs, "step": [[step]]}, {"screen": next_obs, "step": [[step + 1]]}, *rest)
        buffer.update_priorities([step], [step % 50 == 0])
    buffer.flush()
    assert buffer.stats()["frames_by_level"][1]
    batch = buffer.sample(6)
    assert batch.keys.tolist() == batch.observations["step"][:, 0].tolist() == list(range(100, 400, 50))
    assert np.abs(batch.observations["screen"].numpy().astype(int) - np.stack(originals[100::50])).max() <= 16


@pytest.mark.parametrize("n_envs", [1, 16])
@pytest.mark.parametrize("times_the_least", [1, 3])
def test_the_budget_holds_after_every_add(n_envs, times_the_least):
    with pytest.raises(ValueError, match="least") as refusal:
        make(10**6, n_envs, max_bytes=1)
    budget = times_the_least * int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    buffer = make(10**6, n_envs, max_bytes=budget)
    for step in range(3000 if n_envs == 1 else 600):
        add(buffer, step * n_envs, 1)
        if step % 97 == 0:
            buffer.update_priorities(buffer.sample(8).keys, np.ones(8))
        stats = buffer.stats()
        assert stats["nbytes"] <= budget
        assert 2 * stats["transitions"] < stats["priorities_bytes"]
    assert buffer.size() < (step + 1) * n_envs


def test_priorities_take_little_and_are_counted():
    assert make(10**9).nbytes < 2000
    filled(5, 5).update_priorities([0], [1])  # Loads the kernels.
    traced = []
    for kind in (CompressedReplayBuffer, CompressedReplayBuffer, PrioritizedReplayBuffer):
        tracemalloc.start()
        buffer = kind(10**9, VECTOR, ACTIONS, "cpu", 100)
        add(buffer, 0, 1024)
        buffer.flush()
        buffer.sample(1)
        gc.collect()
        traced.append((tracemalloc.get_traced_memory()[0], buffer.nbytes))
        tracemalloc.stop()
    stats, (more_traced, more_counted) = buffer.stats(), np.subtract(traced[2], traced[1])
    assert more_counted == pytest.approx(more_traced, rel=0.05)
    assert stats["priorities_bytes"] < more_counted < 2.3 * stats["transitions"]
    assert sum(value for name, value in stats.items() if name.endswith("_bytes")) == buffer.nbytes


def test_a_dropped_buffer_is_freed_at_once():
    gc.disable()
    try:
        store = weakref.ref(filled(10, 20).replay._manager.store)
    finally:
        gc.enable()
    assert store() is None


@pytest.mark.parametrize(
    ("keys", "priorities", "message"),
    [
        ([0, 1], [5, np.nan], r"priorities\[1\] is nan"),
        ([0, 1], [5, np.inf], r"priorities\[1\] is inf"),
        ([0, 1], [5, -0.5], "absolute"),
        ([0, 1], [5], "2 keys but 1 priorities"),
        ([0, 4], [5, 5], "not from this buffer"),
        ([0, -1], [5, 5], "not from this buffer"),
        ([0.5, 1], [5, 5], "not from this buffer"),
    ],
)
def test_a_bad_update_is_refused_whole(keys, priorities, message):
    buffer = filled(4, 4)
    with pytest.raises(ValueError, match=message):
        buffer.update_priorities(keys, priorities)
    assert buffer.sample(4).keys.tolist() == [0, 1, 2, 3]


def test_priorities_may_be_any_tensor():
    buffer = filled(2, 2)
    buffer.update_priorities([], [])
    buffer.update_priorities(torch.arange(2), torch.tensor([[3], [1]], dtype=torch.bfloat16, requires_grad=True))
    assert buffer.sample(4).keys.tolist() == [0, 0, 0, 1]


def test_other_mistakes_are_named():
    with pytest.raises(ValueError, match="empty"):
        make(10).sample(1)
    with pytest.raises(ValueError, match="beta"):
        filled(10, 1).sample(1, beta=2)
    with pytest.raises(ValueError, match="alpha"):
        make(10, alpha=-1)
    with pytest.raises(TypeError, match="Did you mean 'alpha'"):
        make(10, alhpa=1)


@pytest.mark.parametrize("codes", [[1, 1], [1, 0, 1], [1, 1, 0xFF00]])
def test_unsound_saved_priorities_are_refused(codes, tmp_path):
    state = filled(10, 3)._state()
    state["priorities"]["codes"] = np.array(codes, np.uint16)
    files.write(tmp_path / "buffer", files.pack(PrioritizedReplayBuffer.KIND, state))
    with pytest.raises(DamagedError):
        PrioritizedReplayBuffer.load(tmp_path / "buffer")


def test_a_dqn_update_is_weighted_and_sets_td_errors(monkeypatch):
    options = {"seed": 0, "learning_starts": 1000, "device": "cpu", "learning_rate": 1.0, "max_grad_norm": 1e9}
    options["policy_kwargs"] = {"optimizer_class": torch.optim.SGD}
    ours, stock = PrioritizedDQN("MlpPolicy", "CartPole-v1", **options), DQN("MlpPolicy", "CartPole-v1", **options)
    ours.learn(20)
    stock.set_logger(Logger(None, []))
    drawn, updates = ours.replay_buffer.sample(2), []
    with torch.no_grad():
        targets = drawn.rewards + 0.99 * (1 - drawn.dones) * stock.q_net_target(drawn.next_observations).amax(1, True)
        errors = stock.q_net(drawn.observations).gather(1, drawn.actions) - targets
    # Weights of 1/2 and 3/2 are as good as a plain batch with the second transition three times.
    weighted = drawn._replace(weights=torch.tensor([[0.5], [1.5]]))
    repeated = drawn._make(None if each is None else each[[0, 1, 1, 1]] for each in drawn)
    monkeypatch.setattr(ours.replay_buffer, "sample", lambda *_, **__: weighted)
    monkeypatch.setattr(ours.replay_buffer, "update_priorities", lambda *update: updates.append(update))
    monkeypatch.setattr(stock.replay_buffer, "sample", lambda *_, **__: repeated)
    ours.train(1)
    stock.train(1)
    torch.testing.assert_close(ours.q_net.state_dict(), stock.q_net.state_dict())
    assert updates[0][0] is drawn.keys
    torch.testing.assert_close(updates[0][1], errors.abs())


def test_dqn_anneals_beta_and_resumes(tmp_path):
    env = make_vec_env("CartPole-v1", 2, seed=0)
    with warnings.catch_warnings(action="error"):
        model = PrioritizedDQN(
            "MlpPolicy", env, n_steps=3, gamma=0.9, beta_initial=0.2, seed=0, replay_buffer_kwargs={"alpha": 0.5}
        )
    betas = []
    model.learn(400, callback=lambda *_: betas.append(model.beta) or True)
    np.testing.assert_allclose(betas, np.linspace(0.2, 1, 200, endpoint=False))
    assert model.replay_buffer.sample(64).weights.min() < 0.9
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")

    loaded = PrioritizedDQN.load(tmp_path / "model", env)
    buffer = loaded.replay_buffer
    assert (loaded.beta_initial, buffer.n_steps, buffer.gamma, buffer.alpha) == (0.2, 3, 0.9, 0.5)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert loaded.learn(40, reset_num_timesteps=False).replay_buffer.size() == 220


def test_dqn_refuses_a_uniform_buffer():
    with pytest.raises(TypeError, match="needs a PrioritizedReplayBuffer"):
        PrioritizedDQN("MlpPolicy", "CartPole-v1", replay_buffer_class=CompressedReplayBuffer)
