"""Recorded random play, replayed as the arguments that SB3 gives to ``add``."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import zstandard
from gymnasium import spaces, wrappers
from stable_baselines3.common import env_util
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from compressed_replay.arrays import Array
from compressed_replay.atari import make_env, make_vec_env
from compressed_replay.sb3.spaces import Space
from compressed_replay.storage.files import replacing

from .scenes import SCENES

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
        """Grey frames are stacked, as for DQN; colour frames and vectors are not."""
        return 4 if self.frames.ndim == 3 else 1

    @property
    def spaces(self) -> tuple[spaces.Box, Space]:
        frame, dtype = self.frames.shape[1:], self.frames.dtype
        shape = {1: frame, 2: (4, *frame), 3: (frame[-1], *frame[:2])}[len(frame)]
        low, high = (0, np.iinfo(dtype).max) if dtype.kind == "u" else (-np.inf, np.inf)
        observations = spaces.Box(low, high, shape, dtype)
        if self.actions.ndim > 1:
            return observations, spaces.Box(-1, 1, self.actions.shape[1:])
        return observations, spaces.Discrete(int(self.actions.max()) + 1)

    @property
    def frame_before(self) -> Array:
        """For each step, the position in ``frames`` of the frame that it starts from."""
        return np.arange(len(self.dones)) + np.cumsum(self.dones) - self.dones

    def save(self, path: Path) -> None:
        with replacing(path) as new, zstandard.open(new, "wb") as file:
            for array in (self.actions, self.rewards, self.dones, self.frames[0]):
                np.save(file, array)
            file.write(self.frames.data)

    @classmethod
    def load(cls, path: Path, n_steps: int) -> Recording:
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
        stacks, axes = _pushed(empty, self.frames[frame_of[steps]]), (0, 3, 1, 2) if self.frames.ndim > 2 else (0, 1)
        for _ in range(n_steps):
            following, dones = _pushed(stacks, self.frames[frame_of[steps] + 1]), self.dones[steps]
            obs, next_obs = stacks.transpose(axes), following.transpose(axes)
            yield obs, next_obs, self.actions[steps], self.rewards[steps], dones, [{}] * n_envs
            stacks, steps = following, (steps + 1) % len(self.actions)
            if dones.any():
                stacks = stacks.copy()
                stacks[dones] = _pushed(empty[dones], self.frames[frame_of[steps[dones]]])


def _pushed(stacks: Array, frames: Array) -> Array:
    if frames.ndim != 3:
        return frames
    # A pixel's four frames are one little-endian uint32, oldest in the lowest byte.
    return (stacks.view("<u4") >> 8 | frames[..., None].astype("<u4") << 24).view(np.uint8)


def _minigrid(name: str, pixels: bool) -> Any:
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    env = gymnasium.make(name)
    return ImgObsWrapper(RGBImgPartialObsWrapper(env)) if pixels else wrappers.FlattenObservation(ImgObsWrapper(env))


def _mujoco_pixels(name: str) -> Any:
    return wrappers.AddRenderObservation(gymnasium.make(name, render_mode="rgb_array", width=84, height=84))


_OTHER_ENVS: dict[str, Callable[[], Any]] = {
    "CarRacing": partial(gymnasium.make, "CarRacing-v3", continuous=False),
    "MiniGrid": partial(_minigrid, "MiniGrid-DoorKey-8x8-v0", pixels=True),
    "MiniGrid-symbols": partial(_minigrid, "MiniGrid-DoorKey-8x8-v0", pixels=False),
    "HalfCheetah-pixels": partial(_mujoco_pixels, "HalfCheetah-v5"),
    "HalfCheetah": partial(gymnasium.make, "HalfCheetah-v5"),
    "Humanoid": partial(gymnasium.make, "Humanoid-v5"),
    "LunarLander": partial(gymnasium.make, "LunarLander-v3"),
    "CartPole": partial(gymnasium.make, "CartPole-v1"),
    **SCENES,
}


def make(source: str) -> VecEnv:
    """:param source: one of ``_OTHER_ENVS``; a game under SB3's Atari wrappers, or ``GAME-sticky`` with sticky
    actions too; ``GAME-rgb``, at 210x160 in colour; or ``GAME-ram``, the console's 128 bytes.
    """
    game, _, variant = source.partition("-")
    if source not in _OTHER_ENVS and variant in ("", "sticky"):
        return make_vec_env(game, repeat_action_probability=0.25 if variant else 0.0)
    env = env_util.make_vec_env(
        _OTHER_ENVS.get(source) or partial(make_env, game, frameskip=4, obs_type=variant), seed=0
    )
    return VecTransposeImage(env) if is_image_space(env.observation_space) else env


def play(source: str, n_steps: int, policy: Policy | None = None) -> Recording:
    """Play at random, or by a policy with a random action in every twenty.

    :param source: as for ``make``. ``GAME-noisy`` adds uniform noise of up to 2, and ``GAME-static`` is noise alone.
    """
    env, rng = make(source.removesuffix("-noisy").removesuffix("-static")), np.random.default_rng(1)
    choices, chooser = env.action_space, np.random.default_rng(0)
    if isinstance(choices, spaces.Box):
        actions: Array = chooser.uniform(choices.low, choices.high, (n_steps, *choices.shape)).astype(np.float32)
    else:
        actions = chooser.integers(int(choices.n), size=n_steps)  # type: ignore[attr-defined]

    def newest(obs: Any) -> Array:
        frame = obs
        if obs.ndim == 3 and obs.dtype == np.uint8:  # SB3 has put its channels first.
            frame = obs[-1] if len(obs) == 4 else obs.transpose(1, 2, 0)
        if source.endswith("-static"):
            return rng.integers(256, size=frame.shape)
        return (frame + rng.integers(-2, 3, frame.shape)).clip(0, 255) if source.endswith("-noisy") else frame

    obs, explores = env.reset(), np.random.default_rng(2).random(n_steps) < EXPLORATION
    first = newest(np.asarray(obs)[0])
    frames = np.empty((n_steps + n_steps // 4 + 9, *first.shape), np.asarray(obs).dtype)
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


def cached(source: str, n_steps: int, player: tuple[str, Policy] | None = None) -> Path:
    """The file of ``play`` for at least ``n_steps``. A longer recording starts with the shorter ones.

    :param player: a name that no other policy has, and the policy.
    """
    title, policy = (f"{source}-by-{player[0]}", player[1]) if player else (source, None)
    lengths = [int(end) for path in CACHE.glob(f"{title}-*.zst") if (end := path.stem[len(title) + 1 :]).isdigit()]
    path = CACHE / f"{title}-{min((length for length in lengths if length >= n_steps), default=n_steps)}.zst"
    if not path.exists():
        play(source, n_steps, policy).save(path)
    return path


def recorded(source: str, n_steps: int, player: tuple[str, Policy] | None = None) -> Recording:
    return Recording.load(cached(source, n_steps, player), n_steps)
