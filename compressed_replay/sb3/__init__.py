"""Stable-Baselines3's interfaces: buffers, their views, a prioritised DQN and a callback."""
