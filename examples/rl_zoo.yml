# RL Zoo's DQN recipe for Atari, with the DQN paper's buffer of a million transitions in place of 100,000:
#
#   python -m rl_zoo3.train --algo dqn --env PongNoFrameskip-v4 --conf-file examples/rl_zoo.yml
atari:
  # RL Zoo evaluates these two as Python in its own module, which has not imported the package.
  replay_buffer_class: __import__("compressed_replay").CompressedReplayBuffer
  replay_buffer_kwargs: dict(max_bytes="1GB")
  buffer_size: 1000000

  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: !!float 1e7
  learning_rate: !!float 1e-4
  batch_size: 32
  learning_starts: 100000
  target_update_interval: 1000
  train_freq: 4
  gradient_steps: 1
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
