"""Atari environments as DQN expects them. Needs the ``atari`` extra."""

import re
from collections.abc import Iterable
from typing import Any

import ale_py
import gymnasium
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecTransposeImage

gymnasium.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def game_name(typed: str, known: Iterable[str] | None = None) -> str:
    """The ALE's name for a game typed as ``ms_pacman``, ``ALE/MsPacman-v5`` or ``MsPacmanNoFrameskip-v4``.

    :param known: the names to choose among; by default every game of the ALE.
    """
    if known is None:
        known = (spec.name for spec in gymnasium.registry.values() if spec.namespace == "ALE")
    names = {name.lower(): name for name in known}
    bare = re.sub(r"^ale/|(noframeskip|deterministic)?-v\d+$|[^a-z0-9]", "", typed.strip().lower())
    if bare not in names:
        raise ValueError(f"Unknown game {typed!r}. Known games: {', '.join(sorted(names.values()))}.")
    return names[bare]


def make_env(game: str, **options: Any) -> gymnasium.Env[Any, Any]:
    """The bare game: 210x160 RGB, one frame a step, no sticky actions, unless ``options`` say otherwise."""
    return gymnasium.make(f"ALE/{game_name(game)}-v5", **{"frameskip": 1, "repeat_action_probability": 0.0, **options})


def make_vec_env(game: str, n_envs: int = 1, seed: int = 0, frame_stack: int = 4, **options: Any) -> VecEnv:
    """The game under SB3's Atari wrappers, giving stacks of shape (``frame_stack``, 84, 84).

    :param options: as for ``make_env``.
    """
    envs = make_atari_env(lambda: make_env(game, **options), n_envs=n_envs, seed=seed)
    return VecTransposeImage(VecFrameStack(envs, frame_stack))
