"""Seeded runs end with the same weights as with SB3's buffers."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from compressed_replay import BufferStatsCallback, CompressedReplayBuffer, atari

from .streams import assert_identical, assert_same

SMALL = {"buffer_size": 120, "learning_starts": 40, "batch_size": 8, "train_freq": 8, "seed": 0, "device": "cpu"}


def assert_learns_alike(algorithm, policy, make_env, n_steps=1, **options):
    def train(**buffer_options):
        model = algorithm(policy, make_env(), **SMALL, **options, **buffer_options)
        return model.learn(150).learn(100)  # The second call joins two episodes with no done between.

    stock = train(n_steps=n_steps)
    ours = train(replay_buffer_class=CompressedReplayBuffer, n_steps=n_steps)
    assert_identical(ours.policy.state_dict(), stock.policy.state_dict())
    assert_same(ours.replay_buffer, stock.replay_buffer)


@pytest.mark.parametrize(("algorithm", "n_envs", "n_steps"), [(DQN, 1, 1), (QRDQN, 2, 3)])
def test_atari(algorithm, n_envs, n_steps):
    assert_learns_alike(algorithm, "CnnPolicy", lambda: atari.make_vec_env("Breakout", n_envs), n_steps)


@pytest.mark.parametrize(("algorithm", "n_steps"), [(SAC, 1), (TD3, 4), (DDPG, 1), (TQC, 2)])
def test_normalised_vectors_with_time_limits(algorithm, n_steps):
    def make_env():
        return VecNormalize(make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 17}))

    assert_learns_alike(algorithm, "MlpPolicy", make_env, n_steps, policy_kwargs={"net_arch": [8]})


def test_normalised_image_stacks():
    def make_env():
        return VecNormalize(atari.make_vec_env("Breakout"))

    assert_learns_alike(DQN, "CnnPolicy", make_env, policy_kwargs={"normalize_images": False})


def test_stacked_dict():
    def with_vector():
        env = FakeImageEnv(screen_height=40, screen_width=40, discrete=False)
        env.observation_space.seed(0)
        space = spaces.Dict(image=env.observation_space, vector=spaces.Box(0, 255, (3,)))
        return gymnasium.wrappers.TransformObservation(
            env, lambda o: {"image": o, "vector": np.float32(o[0, :3, 0])}, space
        )

    assert_learns_alike(SAC, "MultiInputPolicy", lambda: VecFrameStack(make_vec_env(with_vector), 2))


def test_optimize_memory_usage_honours_the_truncation():
    model = DQN(
        "MlpPolicy", "CartPole-v1", replay_buffer_class=CompressedReplayBuffer, optimize_memory_usage=True, seed=0
    )
    buffer = model.learn(4).replay_buffer
    assert not buffer.dones[:4].any()
    with pytest.warns(UserWarning, match="truncated"):
        model.learn(4)
    assert buffer.dones[:4, 0].tolist() == [0, 0, 0, 1]


def test_checkpoints_and_logging(tmp_path):
    model = DQN(
        "CnnPolicy", atari.make_vec_env("Pong"), replay_buffer_class=CompressedReplayBuffer, learning_starts=999
    )
    model.set_logger(configure(None, []))
    model.learn(200, [CheckpointCallback(100, tmp_path, save_replay_buffer=True), BufferStatsCallback(50)])
    assert model.logger.name_to_value["replay/transitions"] == 200
    assert model.logger.name_to_value["replay/frames_at_level_0"] > 200
    assert (tmp_path / "rl_model_replay_buffer_200_steps.pkl").stat().st_size < 100_000

    model.save_replay_buffer(tmp_path / "buffer")
    loaded = DQN.load(tmp_path / "rl_model_200_steps")
    assert isinstance(loaded.replay_buffer, CompressedReplayBuffer)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert_identical(loaded.replay_buffer.observations[:200], model.replay_buffer.observations[:200])
