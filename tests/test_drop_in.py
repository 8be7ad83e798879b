"""Whatever a user does to SB3's buffer has the same effect on ours, or raises. Only public names are used."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from compressed_replay import CompressedReplayBuffer, PrioritizedDQN, PrioritizedReplayBuffer

from .streams import ACTIONS, ARRAYS, assert_identical, assert_same, assert_same_batch, fill, synthetic, twins

SPACE = spaces.Box(0, 255, (2, 20, 20), np.uint8)
SMALL = {"buffer_size": 200, "learning_starts": 40, "batch_size": 8, "seed": 0, "device": "cpu"}
OURS = {"replay_buffer_class": CompressedReplayBuffer}
SHARED_NEXT = {"optimize_memory_usage": True, "handle_timeout_termination": False}

pytestmark = pytest.mark.filterwarnings("ignore:`n_steps=")  # Pytest removes the library's own filter.


def steps(count, n_envs=2):
    return synthetic((1, 20, 20), 2, 0, count, n_envs)


def filled(count=70, **options):
    both = twins(100, SPACE, n_envs=2, **options)
    fill(steps(count), *both)
    return both


def dqn(kind=DQN, **options):
    return kind("MlpPolicy", make_vec_env("CartPole-v1", 2), **SMALL, **options)


def weights(model, n_steps=400):
    return model.learn(n_steps).policy.state_dict()


# Settings.


@pytest.mark.parametrize(
    "options",
    [
        {"n_steps": 3},
        {"replay_buffer_kwargs": {"n_steps": 3}},
        {"n_steps": 3, "replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.9}},
    ],
)
def test_n_steps_and_gamma_are_the_models(options):
    expected, model = weights(dqn(gamma=0.9, n_steps=3)), dqn(gamma=0.9, **OURS, **options)
    assert_identical(weights(model), expected)
    assert model.replay_buffer.sample(200).discounts.min() == pytest.approx(0.729)


def test_a_subclass_and_a_loaded_model_get_them_too(tmp_path):
    class Mine(CompressedReplayBuffer):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)

    SAC("MlpPolicy", "Pendulum-v1", gamma=0.5, n_steps=4, replay_buffer_class=Mine).save(tmp_path / "model")
    buffer = SAC.load(tmp_path / "model").replay_buffer
    assert (buffer.n_steps, buffer.gamma) == (4, 0.5)


@pytest.mark.parametrize("kind", [DQN, PrioritizedDQN])
@pytest.mark.parametrize("given", [{"n_steps": 2}, {"n_steps": 1}, {"n_steps": 3, "gamma": 0.99}])
def test_values_that_contradict_the_models_are_refused(kind, given):
    with pytest.raises(ValueError, match="but the model has"):
        dqn(kind, gamma=0.9, n_steps=3, replay_buffer_class=PrioritizedReplayBuffer, replay_buffer_kwargs=given)


def test_a_saved_model_with_a_contradiction_opens_and_trains_once_that_is_mended(tmp_path):
    dqn(**OURS, replay_buffer_kwargs={"n_steps": 3, "gamma": 0.99}).save(tmp_path / "model")
    model = DQN.load(tmp_path / "model", make_vec_env("CartPole-v1", 2), gamma=0.9)
    with pytest.raises(ValueError, match=r"gamma=0\.99, but the model has gamma=0\.9"):
        model.learn(100)
    model.replay_buffer.gamma = 0.9
    assert model.learn(100).replay_buffer.sample(200).discounts.min() == pytest.approx(0.729)


@pytest.mark.parametrize("kind", [DQN, PrioritizedDQN])
def test_a_copy_of_a_plain_buffer_gets_the_n_steps_of_the_model_that_trains_from_it(kind):
    model = dqn(kind, gamma=0.9, n_steps=3)
    model.replay_buffer = PrioritizedReplayBuffer.from_stock(dqn().learn(100).replay_buffer)
    assert model.learn(100).replay_buffer.sample(200).discounts.min() == pytest.approx(0.729)


def test_optimize_memory_usage_gives_the_same_weights():
    options = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    assert_identical(weights(dqn(**OURS, **options)), weights(dqn(**options)))


def test_optimize_memory_usage_gives_the_same_batches_and_converts():
    ours, stock = twins(100, SPACE, n_envs=2, **SHARED_NEXT)
    for step, transition in enumerate(steps(130)):
        fill([transition], ours, stock)
        assert_same_batch(ours, stock, seed=step)
    assert_same_batch(ours.to_stock(), stock, 500)
    assert_same_batch(CompressedReplayBuffer.from_stock(stock), stock, 500)


def test_beta_is_the_default_of_sample_and_is_saved():
    buffer = PrioritizedReplayBuffer.from_stock(filled()[1], alpha=1, epsilon=0)
    buffer.update_priorities(np.arange(50), np.full(50, 4))
    assert buffer.sample(64).weights.min() == pytest.approx(0.25**0.4)
    buffer.beta = 1.0
    assert pickle.loads(pickle.dumps(buffer)).sample(64).weights.min() == 0.25
    assert buffer.sample(64, beta=0).weights.min() == 1
    with pytest.raises(ValueError, match="beta"):
        buffer.beta = 2


def test_a_prioritised_buffer_refuses_to_ignore_get_samples():
    class Mine(PrioritizedReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            return super()._get_samples(batch_inds[::2], env)

    with pytest.raises(TypeError, match="Override sample"):
        Mine.from_stock(filled()[1]).sample(4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("buffer_size", 2000),
        ("n_envs", 4),
        ("max_bytes", "1MB"),
        ("max_error", 8),
        ("eviction", "balanced"),
        ("n_steps", 0),
    ],
)
def test_what_cannot_change_is_refused(name, value):
    ours, stock = filled()
    with pytest.raises((AttributeError, ValueError), match=name):
        setattr(ours, name, value)
    assert_same(ours, stock)


@pytest.mark.parametrize("size", [40, 300])
def test_resizing_and_changing_n_steps_as_the_manual_says(size):
    ours = CompressedReplayBuffer.from_stock(filled()[0], buffer_size=size)
    ours.n_steps, ours.gamma = 3, 0.5
    stock = twins(size, SPACE, n_envs=2, n_steps=3, gamma=0.5)[1]
    fill(list(steps(70))[20:], stock)
    assert_same(ours, stock)


def test_a_copy_of_a_buffer_with_gaps_sums_no_rewards_across_them():
    source = CompressedReplayBuffer(60, spaces.Box(0, 999, (1,)), ACTIONS, "cpu", eviction="reservoir")
    fill((([[step]], [[step + 1]], [0], [1], [0], [{}]) for step in range(500)), source)
    batch = CompressedReplayBuffer.from_stock(source, n_steps=4, gamma=1).sample(500)
    assert_identical(batch.next_observations - batch.observations, batch.rewards)


def test_a_time_limit_flag_may_be_an_array():
    ours, stock = twins(10, SPACE)
    fill(((*step[:5], [{"TimeLimit.truncated": np.ones(1)}]) for step in steps(5, 1)), ours, stock)
    assert_same(ours, stock)


# Edits.

WORKING = [
    "b.rewards[:200] *= 0.5",
    "r = b.rewards[:5]; r *= 2; r += r",
    "b.rewards[:5].fill(7)",
    "x = b.rewards[3:9]; np.clip(x, -0.5, 0.5, out=x)",
    "np.clip(b.rewards, -0.5, 0.5, out=b.rewards)",
    "np.negative(b.dones, out=b.rewards[:])",
    "for row in b.rewards: row += 1",
    "for row in b.rewards[:4]: row += 1",
    "b.rewards[:9][2:4][1] += 1",
    "r = b.rewards[:5]; b.rewards[0] = 9; r *= 2",
    "np.add.at(b.rewards, [1, 1], 3)",
    "r = b.rewards[[1, 2]]; r *= 2",
    "r = b.rewards[:5].copy(); r *= 2; r[0] = 1; r.fill(3)",
    "r = np.array(b.rewards); r *= 2",
    "r = b.rewards[:5] * 2; r += 1",
    "r = copy.copy(b.rewards); b.rewards[:] = 3; b.rewards[:] = r",
    "r = copy.deepcopy(b.rewards); b.rewards += 3; b.rewards = r",
    "r = pickle.loads(pickle.dumps(b.rewards[:3])); r += 1",
    "r = b.rewards; b.rewards *= 2; r[0] = 5",
    "o = b.observations[3].copy(); o[...] = 0",
]
WORKING_OR_REFUSED = [
    "b.rewards.reshape(-1)[:3] = 4",
    "b.rewards[:5].reshape(-1)[:3] = 4",
    "b.rewards[:5].T[0] = 4",
    "b.rewards.flat[3] = 4",
    "b.rewards[:5].ravel().fill(4)",
    "b.rewards[:9].sort(axis=0)",
    "b.rewards.sort(axis=0)",
    "np.asarray(b.rewards)[0] = 4",
    "np.copyto(b.rewards[:5], 4)",
    "np.put(b.rewards[:5], [0], 4)",
    "np.putmask(b.rewards[:5], np.ones((5, 2), bool), 4)",
    "np.add.at(b.rewards[:5].reshape(-1), [0], 4)",
    "np.cumsum(b.rewards[:9], axis=0, out=b.rewards[:9])",
    "np.modf(b.rewards[:5] + 0.5, out=(b.rewards[:5], b.dones[:5]))",
    "r = b.rewards; b.rewards = r * 2; b.rewards = r",
    "b.observations[3][...] = 0",
    "o = b.observations[3]; o //= 2",
    "b.next_observations[:2].fill(0)",
    "b.observations.fill(0)",
    "b.observations //= 2",
]


@pytest.mark.parametrize("edit", WORKING + WORKING_OR_REFUSED)
def test_an_edit_acts_as_on_sb3s_buffer_or_raises(edit):
    ours, stock = filled()
    exec(edit, globals(), {"b": stock})
    try:
        exec(edit, globals(), {"b": ours})
    except ValueError, TypeError, RuntimeError:
        assert edit in WORKING_OR_REFUSED
    else:
        assert_same(ours, stock)


def test_rows_that_add_has_not_reached_take_nothing_but_zeros():
    ours, stock = filled(10)
    for edit in ["b.rewards[10] = 1", "b.rewards += 1", "b.actions[5:20] = 3"]:
        with pytest.raises(IndexError, match="Row 10 holds no transition"):
            exec(edit, {"b": ours})
    for buffer in (ours, stock):
        buffer.rewards *= 2
        buffer.dones[:] = 0
    assert_same(ours, stock)


def test_the_dict_of_observations_cannot_be_edited():
    buffer = CompressedReplayBuffer(5, spaces.Dict(key=SPACE), ACTIONS)
    for edit in ["b.observations['key'] = 0", "b.next_observations.update(key=0)", "del b.observations['key']"]:
        with pytest.raises(TypeError, match="cannot be overwritten"):
            exec(edit, {"b": buffer})
    assert type(copy.deepcopy(buffer.observations)["key"]) is np.ndarray


def test_a_view_from_before_an_eviction_writes_to_no_other_transition():
    buffer = CompressedReplayBuffer(40, SPACE, ACTIONS, "cpu", 2, eviction="reservoir")
    fill(steps(20), buffer)
    rewards = buffer.rewards[:5]
    fill(steps(20), buffer)
    with pytest.raises(RuntimeError, match="Take a new one"):
        rewards *= 2


# Subclasses and files.


class WithExtra(CompressedReplayBuffer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.extra = np.zeros((self.buffer_size, self.n_envs), np.float16)
        self.notes = {("a", 1): [np.float32(2), None, "text"], "$array": {3}, "tensor": torch.arange(3)}

    def add(self, obs, next_obs, action, *rest):
        self.extra[self.pos] = action
        super().add(obs, next_obs, action, *rest)


def test_save_keeps_a_subclasss_attributes_or_refuses(tmp_path):
    buffer = WithExtra(100, SPACE, ACTIONS, "cpu", 2)
    fill(steps(70), buffer)
    buffer.save(tmp_path / "saved")
    buffer.callback = print
    with pytest.raises(TypeError, match="attribute 'callback'"):
        buffer.save(tmp_path / "saved")
    loaded = WithExtra.load(tmp_path / "saved")
    assert repr(loaded.notes) == repr(buffer.notes)
    fill(steps(5), loaded)
    assert_identical(loaded.extra, loaded.actions[..., 0].astype(np.float16))


def test_a_subclass_cannot_index_by_pos_where_rows_move():
    buffer = WithExtra(100, SPACE, ACTIONS, "cpu", 2, max_bytes="1MB")
    with pytest.raises(RuntimeError, match="cannot be indexed by pos"):
        fill(steps(1), buffer)


def test_load_keeps_the_device_unless_told_otherwise(tmp_path, monkeypatch):
    filled()[0].save(tmp_path / "saved")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert CompressedReplayBuffer.load(tmp_path / "saved").device.type == "cpu"
    assert CompressedReplayBuffer.load(tmp_path / "saved", "auto").device.type == "cuda"


def test_a_buffer_moves_to_the_device_of_the_model_that_trains_from_it():
    model = dqn(**OURS).learn(30)
    model.replay_buffer = CompressedReplayBuffer.from_stock(model.replay_buffer, device="meta")
    assert model.learn(100).replay_buffer.device.type == "cpu"


def test_keys_that_are_not_text_are_saved(tmp_path):
    space = spaces.Dict([(("camera", (0, 1)), SPACE), (7, SPACE), ("7", SPACE)])
    ours = CompressedReplayBuffer(20, space, ACTIONS, "cpu", 2, max_error={("camera", (0, 1)): 1, 7: 2})
    stock = twins(20, space, n_envs=2)[1]
    fill(((dict.fromkeys(space, a), dict.fromkeys(space, b), *rest) for a, b, *rest in steps(5)), ours, stock)
    ours.save(tmp_path / "saved")
    loaded = CompressedReplayBuffer.load(tmp_path / "saved")
    assert loaded.replay.settings.max_error == {"obs[('camera', (0, 1))]": 1, "obs[7]": 2}
    for name in ARRAYS:
        assert_identical(getattr(loaded, name), getattr(stock, name))
    assert isinstance(loaded, ReplayBuffer)
