"""Recorded random play, replayed as the arguments that SB3 gives to ``add``."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from compressed_replay.atari import make_vec_env
from compressed_replay.coding.memory import Array

Transition = tuple[Array, Array, Array, Array, Array, list[dict[str, Any]]]

DEPTH = 4
CACHE = Path(os.environ.get("COMPRESSED_REPLAY_RECORDINGS", "runs/recordings"))


@dataclass
class Recording:
    """``frames`` has each episode's first frame, then one for each of its steps."""

    frames: Array
    actions: Array
    rewards: Array
    dones: Array

    @property
    def spaces(self) -> tuple[spaces.Box, spaces.Discrete[Any]]:
        shape = (DEPTH, *self.frames.shape[1:])
        return spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(int(self.actions.max()) + 1)

    def transitions(self, n_steps: int, n_envs: int = 1) -> Iterator[Transition]:
        """Steps of envs that play different parts of the recording, laid out in memory as SB3's are."""
        steps = np.arange(n_envs) * (len(self.actions) // n_envs)
        frame_of = np.arange(len(self.dones)) + np.cumsum(self.dones) - self.dones
        empty = np.zeros((n_envs, *self.frames.shape[1:], DEPTH), np.uint8)
        stacks = _pushed(empty, self.frames[frame_of[steps]])
        for _ in range(n_steps):
            following, dones = _pushed(stacks, self.frames[frame_of[steps] + 1]), self.dones[steps]
            obs, next_obs = stacks.transpose(0, 3, 1, 2), following.transpose(0, 3, 1, 2)
            yield obs, next_obs, self.actions[steps], self.rewards[steps], dones, [{}] * n_envs
            stacks, steps = following, (steps + 1) % len(self.actions)
            if dones.any():
                stacks = np.where(dones[:, None, None, None], _pushed(empty, self.frames[frame_of[steps]]), stacks)


def _pushed(stacks: Array, frames: Array) -> Array:
    # A pixel's four frames are one little-endian uint32, oldest in the lowest byte.
    return (stacks.view("<u4") >> 8 | frames[..., None].astype("<u4") << 24).view(np.uint8)


def play(game: str, n_steps: int, seed: int = 0) -> Recording:
    """Play at random under SB3's Atari wrappers."""
    env = make_vec_env(game, seed=seed)
    actions = np.random.default_rng(seed).integers(int(env.action_space.n), size=n_steps)  # type: ignore[attr-defined]
    frames = np.empty((2 * n_steps + 1, 84, 84), np.uint8)  # Pages that stay unused cost nothing.
    rewards, dones = np.zeros(n_steps, np.float32), np.zeros(n_steps, bool)
    frames[0], count = np.asarray(env.reset())[0, -1], 1
    for step in range(n_steps):
        obs, (rewards[step],), (dones[step],), (info,) = env.step(actions[step, None])
        for stack in [info["terminal_observation"], *obs] if dones[step] else obs:
            frames[count], count = stack[-1], count + 1
    env.close()
    return Recording(frames[:count], actions, rewards, dones)


def recorded(game: str, n_steps: int) -> Recording:
    """``play``, cached on disk."""
    folder = CACHE / f"{game}-{n_steps}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        for name, array in vars(play(game, n_steps)).items():
            np.save(partial / name, array)
        partial.rename(folder)
    return Recording(**{file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in folder.glob("*.npy")})
