"""Labelled frames of random play, collected as in the AtariARI protocol."""

from dataclasses import dataclass
from typing import Any

import ale_py
import cv2
import gymnasium
import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common import atari_wrappers
from tqdm import tqdm

from compressed_replay.atari import game_name, make_env
from probes.cache import Arrays, Cache
from probes.labels import GAMES, LabelWrapper, Variable, variables_of

Frames = NDArray[np.uint8]

SCREEN_SHAPE = (210, 160)
LONGEST_DROPPED_EPISODE = 64
# The steps are shared among separate plays, so that games with long lives too have episodes to split 70 / 10 / 20.
N_PLAYS = 10


@dataclass(frozen=True)
class Recording:
    """Frames in the order of play.

    :param frames: uint8, (n, height, width).
    :param labels: uint8, (n, len(variables)).
    :param episodes: the episode of each frame, (n,).
    """

    game: str
    variables: list[Variable]
    frames: Frames
    labels: NDArray[np.uint8]
    episodes: NDArray[np.int64]


def record(
    game: str, steps: int = 50_000, shape: tuple[int, int] = SCREEN_SHAPE, seed: int = 0, cache: Cache | None = None
) -> Recording:
    """Play ``steps`` random steps, and keep the episodes of more than 64 frames, in grey.

    :param shape: (height, width). At (84, 84) the frames are those that SB3's Atari wrappers give an agent.
    :param cache: keeps each play as it ends, at the screen's size, so that all shapes share one collection.
    """
    game = game_name(game, GAMES)
    fewest_steps = N_PLAYS * (LONGEST_DROPPED_EPISODE + 1)
    if steps < fewest_steps:
        raise ValueError(
            f"steps must be at least {fewest_steps}, but is {steps}: they are shared among {N_PLAYS} plays, "
            f"and episodes of {LONGEST_DROPPED_EPISODE} frames or fewer are dropped."
        )
    if seed < 0:
        raise ValueError(f"seed must not be negative, but is {seed}.")
    cache = cache or Cache(None)
    frames = np.empty((steps, *shape), np.uint8)
    labels = []
    lengths: list[int] = []
    n_frames = 0
    for index in tqdm(range(N_PLAYS), f"{game}: collecting", unit="play", leave=False, disable=None):
        play = _cached_play(cache, game, (steps + index) // N_PLAYS, seed * N_PLAYS + index)
        long_enough = play["lengths"] > LONGEST_DROPPED_EPISODE
        kept = np.flatnonzero(np.repeat(long_enough, play["lengths"]))
        for row in kept:
            frames[n_frames] = cv2.resize(play["frames"][row], shape[::-1], interpolation=cv2.INTER_AREA)
            n_frames += 1
        labels.append(play["labels"][kept])
        lengths.extend(play["lengths"][long_enough])
    episodes = np.repeat(np.arange(len(lengths)), np.array(lengths, np.int64))
    return Recording(game, variables_of(game), frames[:n_frames], np.concatenate(labels), episodes)


def protocol_env(game: str) -> LabelWrapper:
    """The game in 210x160 RGB with labels: four frames a step, the last two pooled, and an episode a life."""
    env: gymnasium.Env[Any, Any] = atari_wrappers.NoopResetEnv(make_env(game))
    env = atari_wrappers.EpisodicLifeEnv(atari_wrappers.MaxAndSkipEnv(env))
    if "FIRE" in env.get_wrapper_attr("get_action_meanings")():
        env = atari_wrappers.FireResetEnv(env)
    return LabelWrapper(env)


def random_action(env: gymnasium.Env[Any, Any], rng: np.random.Generator) -> int:
    """Any action but NOOP."""
    assert isinstance(env.action_space, gymnasium.spaces.Discrete)
    return int(rng.integers(1, env.action_space.n))


def _cached_play(cache: Cache, game: str, steps: int, seed: int) -> Arrays:
    addresses = [variable.address for variable in variables_of(game)]
    return cache.fetch("play", [game, steps, seed, addresses, ale_py.__version__], lambda: _play(game, steps, seed))


def _play(game: str, steps: int, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    frames = np.empty((steps, *SCREEN_SHAPE), np.uint8)
    labels, lengths = [], [0]
    with protocol_env(game) as env:
        screen, info = env.reset(seed=seed)
        for step in range(steps):
            frames[step] = cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY)
            labels.append(list(info["labels"].values()))
            lengths[-1] += 1
            screen, _, terminated, truncated, info = env.step(random_action(env, rng))
            if terminated or truncated:
                screen, info = env.reset()
                lengths.append(0)
    return {"frames": frames, "labels": np.array(labels, np.uint8), "lengths": np.array(lengths)}
