"""The hindsight buffer against SB3's ``HerReplayBuffer``, and the sharing of goals that it is built on."""

import copy
import pickle
from collections import OrderedDict
from fractions import Fraction

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

from compressed_replay import CompressedHerReplayBuffer, Field, Replay

from .streams import assert_identical, assert_same, assert_same_batch, assert_sound, fill

IMAGE = spaces.Box(0, 255, (3, 32, 32), np.uint8)
SPACE = spaces.Dict(dict.fromkeys(["achieved_goal", "desired_goal", "front", "wrist"], IMAGE))
ACTIONS = spaces.Box(-1, 1, (2,))


class Judge:
    """What a buffer uses of an env. Its rewards depend on all three arguments."""

    def env_method(self, name, achieved, desired, infos, indices):
        assert (name, indices) == ("compute_reward", [0])
        distances = np.abs(achieved.astype(int) - desired).sum(axis=(1, 2, 3))
        return [np.array([info.get("bonus", 0) for info in infos]) - distances]


def noise(n_steps, n_envs=1, achieved=("front", "wrist", None), end_chance=0.15, seed=0):
    """Images that no codec can shrink. In each episode the achieved goal is one of the cameras, or its own."""
    rng = np.random.default_rng(seed)

    def image():
        return rng.integers(256, size=IMAGE.shape, dtype=np.uint8)

    def observe(goal, camera):
        obs = {"front": image(), "wrist": image(), "desired_goal": goal}
        return obs | {"achieved_goal": obs[camera] if camera and rng.random() > 0.05 * (None in achieved) else image()}

    episodes = [(image(), rng.choice(achieved)) for _ in range(n_envs)]
    now = [observe(*episode) for episode in episodes]
    for _ in range(n_steps):
        following, done = [observe(*episode) for episode in episodes], rng.random(n_envs) < end_chance
        infos = [{"TimeLimit.truncated": end and rng.random() < 0.5, "bonus": rng.normal()} for end in done]
        obs, next_obs = ({key: np.stack([each[key] for each in side]) for key in SPACE} for side in (now, following))
        yield obs, next_obs, rng.normal(size=(n_envs, 2)), rng.normal(size=n_envs), done, infos
        for env in np.flatnonzero(done):
            episodes[env] = image(), rng.choice(achieved)
            following[env] = observe(*episodes[env])
        now = following


def twins(size, **options):
    return [
        cls(size, SPACE, ACTIONS, Judge(), "cpu", **options) for cls in (CompressedHerReplayBuffer, HerReplayBuffer)
    ]


def assert_same_episodes(ours, stock):
    assert_same(ours, stock)
    for name in ("ep_start", "ep_length", "_current_ep_start"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(stock, name))


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize(("n_envs", "copy_info_dict", "n_sampled_goal"), [(1, False, 4), (3, True, 2), (2, True, 0)])
def test_batches_equal_sb3s_as_the_ring_wraps(strategy, n_envs, copy_info_dict, n_sampled_goal):
    options = {"goal_selection_strategy": strategy, "copy_info_dict": copy_info_dict, "n_sampled_goal": n_sampled_goal}
    ours, stock = twins(41 * n_envs, n_envs=n_envs, **options)
    for step, transition in enumerate(noise(130, n_envs)):
        fill([transition], ours, stock)
        if step % 7 == 0 and stock.ep_length.any():
            assert_same_batch(ours, stock, seed=step)
    assert_same_episodes(ours, stock)
    assert_sound(ours.replay)


def test_episodes_longer_than_the_buffer_act_as_in_sb3():
    ours, stock = twins(6)
    for transition in noise(100):
        fill([transition], ours, stock)
        np.testing.assert_array_equal(ours.ep_length, stock.ep_length)


def test_each_goal_is_stored_once():
    ours, _ = twins(10_000, n_envs=2)
    fill(noise(1000, 2, achieved=("wrist",), end_chance=0.02), ours)
    ours.flush()
    stats = ours.stats()
    # Two cameras of noise cannot take less than two frames a step. SB3 keeps eight.
    assert 2 < sum(stats["frames_by_level"]) / 2000 < 2.15
    assert stats["codes_bytes"] < 2000 * 2.15 * 3072
    assert ours.nbytes == stats["nbytes"] == sum(size for name, size in stats.items() if name.endswith("_bytes"))


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("way", ["file", "pickle", "deepcopy"])
@pytest.mark.parametrize("n_steps", [25, 70])
def test_a_saved_buffer_goes_on(way, n_steps, tmp_path):
    ours, stock = twins(80, n_envs=2, copy_info_dict=True, goal_selection_strategy="episode", n_sampled_goal=3)
    transitions = list(noise(n_steps + 30, 2))
    transitions[n_steps - 1][-1][0]["terminal_observation"] = OrderedDict(front=np.arange(6.0).reshape(2, 3).T)
    fill(transitions[:n_steps], ours, stock)
    if way == "file":
        ours.save(tmp_path / "saved")
        ours = CompressedHerReplayBuffer.load(tmp_path / "saved")
    else:
        ours = copy.deepcopy(ours) if way == "deepcopy" else pickle.loads(pickle.dumps(ours))
    assert_identical(*(each.infos[each.pos - 1, 0]["terminal_observation"] for each in (ours, stock)))
    with pytest.raises(RuntimeError, match="set_env"):
        ours.sample(4)
    ours.set_env(Judge())
    for buffer in ours, stock:
        buffer.truncate_last_trajectory()
    assert_same_episodes(ours, stock)
    fill(transitions[n_steps:], ours, stock)
    assert_same_episodes(ours, stock)


def test_infos_that_are_not_plain_data_need_a_pickle(tmp_path):
    ours, _ = twins(50, copy_info_dict=True)
    fill(noise(20), ours)
    ours.infos[3, 0]["share"] = Fraction(1, 3)
    with pytest.raises(TypeError, match=r"'infos'.*use a pickle"):
        ours.save(tmp_path / "saved")
    assert pickle.loads(pickle.dumps(ours)).infos.tolist() == ours.infos.tolist()


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize(("algorithm", "images"), [(DQN, True), (SAC, False)])
def test_a_resumed_run_ends_with_sb3s_weights(algorithm, images, tmp_path):
    weights = []
    for buffer_class in CompressedHerReplayBuffer, HerReplayBuffer:
        env = make_vec_env(lambda: BitFlippingEnv(4, continuous=algorithm is SAC, image_obs_space=images), 2, seed=0)
        env = env if images else VecNormalize(env, norm_obs=False)
        options = {"buffer_size": 50, "learning_starts": 20, "batch_size": 16, "train_freq": 3, "seed": 0}
        options |= {"replay_buffer_class": buffer_class, "policy_kwargs": {"net_arch": [16]}}
        model = algorithm("MultiInputPolicy", env, **options).learn(60)
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")
        model = algorithm.load(tmp_path / "model", env)
        model.load_replay_buffer(tmp_path / "buffer")
        assert type(model.learn(40).replay_buffer) is buffer_class
        weights.append(model.policy.state_dict())
    assert_identical(*weights)


def test_a_refused_step_changes_nothing():
    ours, stock = twins(20, copy_info_dict=True)
    for obs, *rest in noise(50):
        with pytest.raises(ValueError, match="has shape"):
            ours.add(obs | {"front": obs["front"][:, :2]}, *rest)
        with pytest.raises(ValueError, match="a dict for each"):
            ours.add(obs, *rest[:-1], {})
        np.testing.assert_array_equal(ours.ep_length, stock.ep_length)
        fill([(obs, *rest)], ours, stock)
    assert_same_episodes(ours, stock)


def test_reset_forgets_the_episodes():
    ours, stock = twins(30)
    fill(noise(47, seed=1), ours)
    ours.reset()
    with pytest.raises(RuntimeError, match="end of the first episode"):
        ours.sample(1)
    fill(noise(20), ours, stock)
    assert_same_episodes(ours, stock)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_bytes": "64MB"}, "neither max_bytes nor eviction"),
        ({"n_steps": 3}, "no n-step returns"),
        ({"optimize_memory_usage": True}, "optimize_memory_usage"),
        ({"goal_selection_strategy": "last"}, "one of future, final, episode"),
        ({"n_sampled_goal": -1}, "n_sampled_goal must be"),
        ({"n_sampled_goals": 1}, "Did you mean 'n_sampled_goal'"),
        ({"observation_space": IMAGE}, "Dict observation with the keys"),
    ],
)
def test_what_it_cannot_do_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CompressedHerReplayBuffer(50, **{"observation_space": SPACE, "action_space": ACTIONS, "env": None} | options)


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_a_models_n_steps_and_conversions_are_refused():
    with pytest.raises(ValueError, match="no n-step returns"):
        DQN("MultiInputPolicy", BitFlippingEnv(4), n_steps=3, replay_buffer_class=CompressedHerReplayBuffer)
    ours, stock = twins(10)
    for convert in ours.to_stock, lambda: CompressedHerReplayBuffer.from_stock(stock):
        with pytest.raises(TypeError, match="cannot be converted"):
            convert()


def test_a_goal_stays_exact_when_the_camera_that_it_equals_does_not():
    options = {"max_error": {"front": 60}, "aqm": {"levels": 1, "force": True}}
    ours, (_, stock) = CompressedHerReplayBuffer(200, SPACE, ACTIONS, None, "cpu", **options), twins(200)
    assert ours.replay.fields["obs['achieved_goal']"].repeats == ("obs['wrist']",)
    fill(noise(70, achieved=("front",)), ours, stock)
    ours.flush()
    assert ours.stats()["frames_by_level"][1] > 0
    assert_identical(ours.observations["achieved_goal"], stock.observations["achieved_goal"])


def repeating(repeats=("camera",), **options):
    field = Field((16, 16), np.float32)
    fields = dict.fromkeys(["camera", "next_camera", "next_goal"], field) | {"goal": field._replace(repeats=repeats)}
    return Replay(50, 2, fields=fields | {"reward": Field((), np.float32)}, **options)


@pytest.mark.parametrize("options", [{}, {"n_steps": 3}, {"next_from_successor": True}])
@pytest.mark.parametrize("names", [None, ["goal", "reward"], ["next_goal", "camera", "reward"]])
def test_a_field_that_repeats_reads_as_one_that_does_not(options, names):
    rng, replays = np.random.default_rng(0), [repeating(), repeating(None)]
    images = np.stack([np.full((16, 16), value, np.float32) for value in (0.0, -0.0, np.nan)])
    for _ in range(80):
        streams = np.flatnonzero(rng.random(2) < 0.8)
        step = {name: images[rng.integers(3, size=len(streams))] for name in replays[0].fields if name != "reward"}
        if rng.random() < 0.5:
            step |= {"goal": step["camera"], "next_goal": step["next_camera"]}
        for replay in replays:
            replay.add(step | {"reward": streams}, streams=streams)
    for ids in replays[0].ids(), *replays[0].ids()[-10:, None]:
        batches = [replay.get(ids, names, **options) for replay in replays]
        assert_identical(*(dict(sorted(batch.items())) for batch in batches))


def test_sharing_that_could_change_a_field_is_refused():
    with pytest.raises(ValueError, match="'goal' cannot repeat 'reward'"):
        repeating(["reward"])
    with pytest.raises(ValueError, match="more loss"):
        repeating(max_error={"camera": 1})
    replay = repeating()
    ids = replay.add({name: np.ones((2, *field.shape)) for name, field in replay.fields.items()})
    for name in "camera", "next_goal":
        with pytest.raises(ValueError, match="cannot be overwritten"):
            replay.update(ids, {name: np.zeros((2, 16, 16))})
