"""The README's example."""

from stable_baselines3 import DQN

from compressed_replay import CompressedReplayBuffer
from compressed_replay.atari import make_vec_env

env = make_vec_env("Pong")  # Or any env of your own.
model = DQN("CnnPolicy", env, buffer_size=1_000_000, replay_buffer_class=CompressedReplayBuffer)
model.learn(2_000)
print(model.replay_buffer.stats())
