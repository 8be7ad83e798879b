"""Make an env from what a user types, wrapped as SB3 would, and play it at random."""

import difflib
import time
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

try:
    from .. import atari
except ImportError:
    atari = None  # type: ignore[assignment]


def make(typed: str, frame_stack: int | None, seed: int) -> tuple[VecEnv, str]:
    """One env, and a line that says which. An Atari game gets DQN's usual wrappers."""
    if game := _game(typed):
        env = atari.make_vec_env(game, seed=seed, frame_stack=frame_stack or 4)
        title = f"{game}, under SB3's Atari wrappers and without sticky actions"
    else:
        try:
            env, title = make_vec_env(lambda: gymnasium.make(typed), seed=seed), typed
        except (gymnasium.error.NameNotFound, gymnasium.error.NamespaceNotFound) as error:
            raise ValueError(_unknown(typed)) from error
        except TypeError as error:
            raise ValueError(f"Cannot make {typed} from its id alone: {error}") from error
        if frame_stack and frame_stack > 1:
            if not isinstance(env.observation_space, gymnasium.spaces.Box | gymnasium.spaces.Dict):
                raise ValueError(f"Cannot stack observations of {env.observation_space}. Leave --frame-stack out.")
            env = VecFrameStack(env, frame_stack)
        env = BaseAlgorithm._wrap_env(env)
    env.action_space.seed(seed)
    return env, title


def _game(typed: str) -> str | None:
    spec = gymnasium.registry.get(typed)
    if atari is None or (spec and not str(spec.entry_point).startswith("ale_py")):  # Blackjack-v1 is not the game.
        return None
    try:
        return atari.game_name(typed)
    except ValueError:
        return None


def _unknown(typed: str) -> str:
    specs = gymnasium.registry.values()
    ids = {spec.name.lower(): spec.id for spec in specs if spec.namespace is None}
    ids.update({spec.name.lower(): spec.name for spec in specs if spec.namespace == "ALE"})
    name = typed.rpartition("/")[2].partition("-v")[0].lower()
    hint = "".join(f" Did you mean {ids[near]}?" for near in difflib.get_close_matches(name, ids, n=1, cutoff=0.7))
    extra = "" if atari else ' Atari games need: pip install "compressed-replay[atari]".'
    return f"Unknown env {typed!r}.{hint} For one that a package registers, write package:Id-v0.{extra}"


def play(env: VecEnv, n_steps: int, seconds: float) -> Iterator[tuple[Any, ...]]:
    """The arguments of ``add`` for each step of one env, until either limit is reached."""
    obs, deadline = env.reset(), None
    for _ in range(n_steps):
        action = np.asarray(env.action_space.sample())[None]
        following, reward, done, infos = env.step(action)
        yield obs, infos[0]["terminal_observation"] if done[0] else following, action, reward, done, infos
        # Counted from the end of the first step, whose add may have had kernels to compile.
        obs, deadline = following, deadline or time.monotonic() + seconds
        if time.monotonic() > deadline:
            return
