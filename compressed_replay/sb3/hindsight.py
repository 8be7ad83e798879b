"""Hindsight replay (Andrychowicz et al., *Hindsight Experience Replay*, NeurIPS 2017), as SB3 does it."""

import copy
import functools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY

from ..arrays import Array, State, as_numpy
from ..checks import checked, real_number, require
from ..policy.settings import LIMIT_NAMES
from ..storage import plain_data
from ..storage.schema import NEXT, Field
from .buffer import CompressedReplayBuffer
from .spaces import Space, with_spaces

_GOALS = "achieved_goal", "desired_goal"
_LEAST_SHARED_BYTES = 64  # A smaller goal takes little more than the note of what it repeats.
_NO_CONVERSION = "A hindsight buffer cannot be converted to or from SB3's. Add its transitions to the other instead."


class CompressedHerReplayBuffer(CompressedReplayBuffer, HerReplayBuffer):  # type: ignore[misc, override]
    """Stands in for SB3's ``HerReplayBuffer``, takes its arguments, and returns the same batches.

    SB3's own code chooses the transitions and their new goals, from the arrays ``ep_start`` and ``ep_length``.

    :param options: ``threads``, and ``max_error`` and others that allow loss (``docs/lossy.md``).
    """

    __module__ = "compressed_replay"  # Pickles name the class by its public path.
    KIND = "hindsight replay buffer"

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: Space,
        env: VecEnv | None,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(observation_space, spaces.Dict) or not set(_GOALS) <= set(observation_space.spaces):
            raise ValueError(f"Hindsight needs a Dict observation with the keys {_GOALS}, not {observation_space}.")
        if optimize_memory_usage:
            raise ValueError("A hindsight buffer does not take optimize_memory_usage, here or in SB3. Leave it out.")
        super().__init__(
            buffer_size, observation_space, action_space, device, n_envs, False, handle_timeout_termination, **options
        )
        if not self.replay.settings.keeps_a_window:
            raise ValueError(
                "A hindsight buffer takes neither max_bytes nor eviction, since they drop parts of episodes, "
                "and with them the goals of the rest. Lower buffer_size instead."
            )
        self.env, self.copy_info_dict = env, bool(copy_info_dict)
        self.goal_selection_strategy = _strategy(goal_selection_strategy)
        self.n_sampled_goal = n_sampled_goal
        self.her_ratio = 1 - 1 / (real_number("n_sampled_goal", n_sampled_goal, 0, np.inf) + 1)
        self._forget_episodes()

    def _replay_options(self, options: dict[str, Any]) -> dict[str, Any]:
        self._check_options(options, CompressedHerReplayBuffer)
        return options

    def _goal_names(self) -> list[str]:
        """The fields of the achieved and the desired goal."""
        return [self._signature.names[(self._signature.keys or []).index(key)] for key in _GOALS]

    def _replay_fields(self, options: dict[str, Any]) -> dict[str, Field]:
        """A desired goal mostly repeats the step before, and an achieved goal often is an observation."""
        fields, (achieved, desired) = dict(self._signature.fields), self._goal_names()
        limits = [options[option] for option in LIMIT_NAMES if isinstance(options.get(option), Mapping)]
        sources = tuple(
            name
            for name in self._signature.names
            if name not in (achieved, desired)
            and fields[name] == fields[achieved]
            and all(limit.get(name, 0) == limit.get(achieved, 0) for limit in limits)
        )
        for name, repeats in (achieved, sources), (desired, ()):
            if fields[name].nbytes >= _LEAST_SHARED_BYTES:
                fields[name] = fields[name]._replace(repeats=repeats)
        return fields

    @property
    def n_steps(self) -> int:
        return self._n_steps

    @n_steps.setter
    def n_steps(self, n_steps: int) -> None:
        if n_steps != 1:
            raise ValueError(f"A hindsight buffer has no n-step returns, here or in SB3, but n_steps is {n_steps}.")
        self._n_steps = 1

    @functools.cached_property
    def infos(self) -> Array:  # type: ignore[override]
        """With ``copy_info_dict``, the dicts that ``add`` was given, as (rows, envs). It is made on first use."""
        return np.full((self.buffer_size, self.n_envs), {}, object)

    def _forget_episodes(self) -> None:
        # The system gives these memory only as their rows are written.
        shape, dtype = (self.buffer_size, self.n_envs), np.int32 if self.buffer_size < 1 << 30 else np.int64
        self.ep_start, self.ep_length = np.zeros(shape, dtype), np.zeros(shape, dtype)
        self._current_ep_start = np.zeros(self.n_envs, np.int64)
        vars(self).pop("infos", None)

    def reset(self) -> None:
        with self.replay.lock:
            self._forget_episodes()
            super().reset()

    def add(  # type: ignore[override]
        self,
        obs: dict[str, Array],
        next_obs: dict[str, Array],
        action: Array,
        reward: Array,
        done: Array,
        infos: list[dict[str, Any]],
    ) -> None:
        """Add one step of every env. The arrays are not kept, and may be reused."""
        if self.copy_info_dict and (isinstance(infos, Mapping) or len(infos) != self.n_envs):
            raise ValueError(f"With copy_info_dict, infos must be a list with a dict for each of {self.n_envs} envs.")
        with self.replay.lock:
            row, n_added = self.pos, self.replay.n_added
            try:
                super().add(obs, next_obs, action, reward, done, infos)
            finally:  # A step may be in the replay even though Ctrl-C cut the call short.
                if self.replay.n_added > n_added:
                    self._note_step(row, as_numpy(done), infos)

    def _note_step(self, row: int, done: Array, infos: list[dict[str, Any]]) -> None:
        for env in np.flatnonzero(self.ep_length[row]):  # An episode that has lost a step is no longer sampled.
            end = self.ep_start[row, env] + self.ep_length[row, env]
            self.ep_length[np.arange(row, end) % self.buffer_size, env] = 0
        self.ep_start[row] = self._current_ep_start
        if self.copy_info_dict:
            self.infos[row] = infos
        for env in np.flatnonzero(np.broadcast_to(done.reshape(-1), self.n_envs)) if done.any() else ():
            self._compute_episode_length(int(env))

    def truncate_last_trajectory(self) -> None:
        """End the episodes that are under way, as a time limit would."""
        with self.replay.lock:
            super().truncate_last_trajectory()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> DictReplayBufferSamples:  # type: ignore[override]
        """Draw transitions of whole episodes, and give a share of ``her_ratio`` new goals and rewards."""
        self._meet_model()
        if self.env is None:
            raise RuntimeError("This buffer has no env to compute rewards with. Call set_env(env) after loading it.")
        with self.replay.lock:
            return HerReplayBuffer.sample(self, batch_size, env)

    def _get_real_samples(self, batch_indices: Array, env_indices: Array, env: VecNormalize | None = None) -> Any:
        return self._samples(self._read(self._rows.ids(batch_indices, env_indices), env), env)

    def _get_virtual_samples(self, batch_indices: Array, env_indices: Array, env: VecNormalize | None = None) -> Any:
        assert self.env is not None
        # Goals and rewards are made on the host. The old desired goals need no decoding.
        achieved, desired = self._goal_names()
        old_goals = desired, NEXT + desired
        names = [name for name in self._signature.fields if name not in old_goals]
        batch = self.replay.get(self._rows.ids(batch_indices, env_indices), names, as_numpy=True)
        goals = self._sample_goals(batch_indices, env_indices)
        batch |= dict.fromkeys(old_goals, goals)
        infos: Any = [{} for _ in range(len(goals))]
        if self.copy_info_dict:
            infos = copy.deepcopy(self.infos[batch_indices, env_indices])
        (rewards,) = self.env.env_method("compute_reward", batch[NEXT + achieved], goals, infos, indices=[0])
        return self._samples(batch | {"rewards": rewards.astype(np.float32)}, env)

    @property
    def nbytes(self) -> int:
        """All the memory that it holds, but for ``infos``."""
        return self.replay.nbytes + 2 * self.ep_start[: self.size()].nbytes

    def stats(self) -> dict[str, Any]:
        with self.replay.lock:
            stats, nbytes = super().stats(), self.nbytes
        more = {"episodes_bytes": nbytes - stats["nbytes"], "ratio": stats["stock_nbytes"] / max(nbytes, 1)}
        return stats | more | {"nbytes": nbytes}

    def _arguments(self) -> State:
        return {
            **super()._arguments(),
            "n_sampled_goal": float(self.n_sampled_goal) if self.n_sampled_goal % 1 else int(self.n_sampled_goal),
            "goal_selection_strategy": self.goal_selection_strategy.name,
            "copy_info_dict": self.copy_info_dict,
        }

    def _state(self) -> State:
        size = self.size()
        state = super()._state() | {
            "her_ratio": float(self.her_ratio),
            "ep_start": self.ep_start[:size],
            "ep_length": self.ep_length[:size],
            "current_ep_start": self._current_ep_start,
        }
        if "infos" in vars(self):
            with suppress(TypeError):  # They then count as an added attribute, which only a pickle can keep.
                state["infos"] = plain_data.packed(plain_data.state_of(self.infos[:size].reshape(-1).tolist()))
        return state

    def _added_attributes(self, state: State) -> dict[str, Any]:
        attributes = super()._added_attributes(state)
        if "infos" in state:
            del attributes["infos"]
        return attributes

    @staticmethod
    def _empty(state: State) -> CompressedHerReplayBuffer:
        return CompressedHerReplayBuffer(env=None, **with_spaces(state["arguments"]), **state["options"])

    def _restore(self, state: State) -> None:
        super()._restore(state)
        size = self.size()
        self.her_ratio = real_number("her_ratio", state["her_ratio"], 0, 1)
        self.ep_start[:size] = checked(state["ep_start"], self.ep_start.dtype, size, self.n_envs)
        self.ep_length[:size] = checked(state["ep_length"], self.ep_length.dtype, size, self.n_envs)
        self._current_ep_start = checked(state["current_ep_start"], np.int64, self.n_envs)
        for rows in self.ep_start[:size], self.ep_length[:size], self._current_ep_start:
            require(((rows >= 0) & (rows <= size)).all(), "an episode lies outside the buffer")
        if "infos" in state:
            self.infos[:size] = np.fromiter(plain_data.unpacked(state["infos"]), object).reshape(size, self.n_envs)

    @classmethod
    def from_stock(cls, source: Any, **options: Any) -> NoReturn:
        raise TypeError(_NO_CONVERSION)

    def to_stock(self) -> NoReturn:
        raise TypeError(_NO_CONVERSION)


def _strategy(given: GoalSelectionStrategy | str) -> GoalSelectionStrategy:
    strategy = KEY_TO_GOAL_STRATEGY.get(given.lower()) if isinstance(given, str) else given
    if not isinstance(strategy, GoalSelectionStrategy):
        raise ValueError(f"goal_selection_strategy must be one of {', '.join(KEY_TO_GOAL_STRATEGY)}, not {given!r}.")
    return strategy
