"""A network small enough to learn Atari games on one core."""

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

_GAIN = 4 / 255


class SmallCNN(BaseFeaturesExtractor):
    """Two convolutions and 256 normalised units, on stacks of pixels from 0 to 255 less a background.

    :param bfloat16: whether to multiply in half precision, which is faster on CPUs that have it.
    """

    background: torch.Tensor

    def __init__(self, observation_space: spaces.Box, bfloat16: bool = False) -> None:
        super().__init__(observation_space, features_dim=256)
        channels, height, width = observation_space.shape
        self._half = bfloat16
        self.register_buffer("background", torch.zeros(height, width))
        self.convolutions = nn.Sequential(
            nn.Conv2d(channels, 16, 8, 4), nn.ReLU(inplace=True), nn.Conv2d(16, 32, 4, 2), nn.ReLU(inplace=True)
        )
        self.linear = nn.Linear(self.convolutions(torch.zeros(1, channels, height, width)).numel(), 256)
        self.norm = nn.LayerNorm(256)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        inputs = torch.add(-_GAIN * self.background, observations, alpha=_GAIN)
        # Each precision gets the memory order in which the first layer's gradient is fast.
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self._half):
            maps = self.convolutions[:2](inputs if self._half else _channels_last(inputs))
            maps = self.convolutions[2:](_channels_last(maps))
            units = self.linear(maps.permute(0, 2, 3, 1).flatten(1))
        return self.norm(units.float()).relu()


def _channels_last(maps: torch.Tensor) -> torch.Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


def median_frame(env: VecEnv, n_steps: int = 500) -> torch.Tensor:
    """The median of the newest frames of random play."""
    rng, n_actions = np.random.default_rng(0), int(env.action_space.n)  # type: ignore[attr-defined]
    env.reset()
    frames = [np.asarray(env.step(rng.integers(n_actions, size=env.num_envs))[0])[:, -1] for _ in range(n_steps)]
    return torch.from_numpy(np.median(np.concatenate(frames), axis=0)).float()
