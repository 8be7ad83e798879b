"""Recorded random play, replayed as the arguments that SB3 gives to ``add``."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from gymnasium import spaces
from stable_baselines3.common import env_util
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from compressed_replay.atari import make_env, make_vec_env
from compressed_replay.coding.memory import Array
from probes.cache import replacing

Transition = tuple[Array, Array, Array, Array, Array, list[dict[str, Any]]]
Policy = Callable[[Array], int]  # From a batch of one observation to an action.

EXPLORATION = 0.05
CACHE = Path(os.environ.get("COMPRESSED_REPLAY_RECORDINGS", "runs/recordings"))


@dataclass
class Recording:
    """``frames`` has each episode's first frame, then one for each of its steps."""

    frames: Array
    actions: Array
    rewards: Array
    dones: Array

    @property
    def depth(self) -> int:
        """Grey frames are stacked, as for DQN; colour frames are not."""
        return 4 if self.frames.ndim == 3 else 1

    @property
    def spaces(self) -> tuple[spaces.Box, spaces.Discrete[Any]]:
        shape = (4 if self.depth > 1 else 3, *self.frames.shape[1:3])
        return spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(int(self.actions.max()) + 1)

    @property
    def frame_before(self) -> Array:
        """For each step, the position in ``frames`` of the frame that it starts from."""
        return np.arange(len(self.dones)) + np.cumsum(self.dones) - self.dones

    def save(self, path: Path) -> None:
        with replacing(path) as partial, zstandard.open(partial, "wb") as file:
            for array in (self.actions, self.rewards, self.dones, self.frames[0]):
                np.save(file, array)
            file.write(self.frames.data)

    @classmethod
    def load(cls, path: Path, n_steps: int) -> "Recording":
        """The first steps of a saved recording."""
        with zstandard.open(path, "rb") as file:
            actions, rewards, dones, first = (np.lib.format.read_array(file) for _ in range(4))
            frames = np.empty((1 + n_steps + dones[:n_steps].sum(), *first.shape), first.dtype)
            file.readinto(frames)
        return cls(frames, actions[:n_steps], rewards[:n_steps], dones[:n_steps])

    def transitions(self, n_steps: int, n_envs: int = 1) -> Iterator[Transition]:
        """Steps of envs that play different parts of the recording, laid out in memory as SB3's are."""
        steps = np.arange(n_envs) * (len(self.actions) // n_envs)
        frame_of = self.frame_before
        empty = np.zeros((n_envs, *self.frames.shape[1:3], 4), np.uint8)
        stacks = _pushed(empty, self.frames[frame_of[steps]])
        for _ in range(n_steps):
            following, dones = _pushed(stacks, self.frames[frame_of[steps] + 1]), self.dones[steps]
            obs, next_obs = stacks.transpose(0, 3, 1, 2), following.transpose(0, 3, 1, 2)
            yield obs, next_obs, self.actions[steps], self.rewards[steps], dones, [{}] * n_envs
            stacks, steps = following, (steps + 1) % len(self.actions)
            if dones.any():
                stacks = np.where(dones[:, None, None, None], _pushed(empty, self.frames[frame_of[steps]]), stacks)


def _pushed(stacks: Array, frames: Array) -> Array:
    if frames.ndim == 4:
        return frames
    # A pixel's four frames are one little-endian uint32, oldest in the lowest byte.
    return (stacks.view("<u4") >> 8 | frames[..., None].astype("<u4") << 24).view(np.uint8)


def _make(source: str) -> VecEnv:
    if source == "CarRacing":
        return VecTransposeImage(env_util.make_vec_env("CarRacing-v3", seed=0, env_kwargs={"continuous": False}))
    if source.endswith("-rgb"):
        return VecTransposeImage(env_util.make_vec_env(lambda: make_env(source[:-4], frameskip=4), seed=0))
    if source.endswith("-sticky"):
        return make_vec_env(source.removesuffix("-sticky"), repeat_action_probability=0.25)
    return make_vec_env(source)


def play(source: str, n_steps: int, policy: Policy | None = None) -> Recording:
    """Play at random, or by a policy with a random action in every twenty.

    :param source: ``CarRacing``; a game, under SB3's Atari wrappers; ``GAME-rgb``, at 210x160 in
        colour; or ``GAME-noisy``, wrapped and with uniform noise of up to 2 added.
    """
    env, rng = _make(source.removesuffix("-noisy")), np.random.default_rng(1)
    actions = np.random.default_rng(0).integers(int(env.action_space.n), size=n_steps)  # type: ignore[attr-defined]

    def newest(obs: Any) -> Array:
        frame = obs[-1] if len(obs) == 4 else obs.transpose(1, 2, 0)
        return (frame + rng.integers(-2, 3, frame.shape)).clip(0, 255) if source.endswith("-noisy") else frame

    obs, explores = env.reset(), np.random.default_rng(2).random(n_steps) < EXPLORATION
    first = newest(np.asarray(obs)[0])
    frames = np.empty((n_steps + n_steps // 4 + 9, *first.shape), np.uint8)
    rewards, dones = np.zeros(n_steps, np.float32), np.zeros(n_steps, bool)
    frames[0], count = first, 1
    for step in range(n_steps):
        if policy and not explores[step]:
            actions[step] = policy(np.asarray(obs))
        obs, (rewards[step],), (dones[step],), (info,) = env.step(actions[step, None])
        for each in [info["terminal_observation"], *obs] if dones[step] else obs:
            frames[count], count = newest(each), count + 1
    env.close()
    return Recording(frames[:count], actions, rewards, dones)


def recorded(source: str, n_steps: int, player: tuple[str, Policy] | None = None) -> Recording:
    """``play``, cached on disk under zstd. A longer recording starts with the shorter ones.

    :param player: a name that no other policy has, and the policy.
    """
    title, policy = (f"{source}-by-{player[0]}", player[1]) if player else (source, None)
    lengths = [int(end) for path in CACHE.glob(f"{title}-*.zst") if (end := path.stem[len(title) + 1 :]).isdigit()]
    path = CACHE / f"{title}-{min((length for length in lengths if length >= n_steps), default=n_steps)}.zst"
    if not path.exists():
        play(source, n_steps, policy).save(path)
    return Recording.load(path, n_steps)
