"""How SB3's spaces and the arguments of its ``add`` map to a store's fields and columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape

from ..arrays import Array
from ..storage.block import Pair
from ..storage.schema import Schema
from .spaces import Space

Observations = Array | dict[str, Array]

_TIMEOUT = "TimeLimit.truncated"


class Signature:
    """Checks one step of ``n_envs`` envs. ``keys`` are those of a Dict space, and ``entries`` its spaces."""

    def __init__(self, observation_space: Space, action_space: Space, n_envs: int) -> None:
        self.n_envs, self.action_dim = n_envs, int(get_action_dim(action_space))
        self.keys = list(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else None
        self.entries = self._by_field(observation_space, "observation_space")
        if any(isinstance(entry, spaces.Dict) for entry in self.entries):
            raise ValueError("Nested Dict observations are not supported, here or by SB3. Flatten them.")
        fields = [(tuple(map(int, get_obs_shape(entry))), np.dtype(entry.dtype)) for entry in self.entries]
        self._steps = [((n_envs, *shape), dtype) for shape, dtype in fields]
        self._action_shape, self._no_timeouts = (n_envs, self.action_dim), np.zeros(n_envs, np.float32)
        number = ((), np.dtype(np.float32))
        action = ((self.action_dim,), np.dtype(ReplayBuffer._maybe_cast_dtype(action_space.dtype)))
        self.schema = Schema(fields, {"actions": action, "rewards": number, "dones": number, "timeouts": number})

    def pairs(self, obs: Observations, next_obs: Observations) -> list[Pair]:
        if self.keys is None:
            return [(self._conformed(obs, 0, "obs"), self._conformed(next_obs, 0, "next_obs"))]
        both = zip(self._by_field(obs, "obs"), self._by_field(next_obs, "next_obs"), strict=True)
        return [(self._conformed(a, i, "obs"), self._conformed(b, i, "next_obs")) for i, (a, b) in enumerate(both)]

    def columns(
        self, action: Array, reward: Array, done: Array, infos: Sequence[dict[str, Any]] | None
    ) -> dict[str, Any]:
        """:param infos: None to take no end of an episode for a time limit."""
        action = np.asarray(action)
        if action.shape != self._action_shape:
            if action.size != self.n_envs * self.action_dim:
                raise ValueError(f"action has shape {action.shape}, but {self._action_shape} was expected.")
            action = action.reshape(self._action_shape)
        timeouts: Any = self._no_timeouts
        if infos is not None:
            if len(infos) != self.n_envs and len(infos) != 1:
                raise ValueError(
                    f"infos has {len(infos)} entries, but one for each of {self.n_envs} envs was expected."
                )
            for info in infos:
                if info.get(_TIMEOUT):
                    timeouts = [each.get(_TIMEOUT, False) for each in infos]
                    break
        return {"actions": action, "rewards": reward, "dones": done, "timeouts": timeouts}

    def observations(self, by_field: list[Any]) -> Any:
        return by_field[0] if self.keys is None else dict(zip(self.keys, by_field, strict=True))

    def _by_field(self, value: Any, name: str) -> list[Any]:
        if self.keys is None:
            return [value]
        try:
            return [value[key] for key in self.keys]
        except (LookupError, TypeError) as error:
            raise ValueError(f"{name} must be a dict with the keys {self.keys}: {error!r}.") from error

    def _conformed(self, values: Any, field: int, name: str) -> Array:
        wanted, dtype = self._steps[field]
        array = np.asarray(values, dtype)
        if array.shape == wanted:
            return array
        discrete = isinstance(self.entries[field], spaces.Discrete) and array.size == self.n_envs
        if not (discrete or (self.n_envs == 1 and array.shape == wanted[1:])):
            where = f"{name}[{self.keys[field]!r}]" if self.keys else name
            raise ValueError(f"{where} has shape {array.shape}, but (n_envs, ...) = {wanted} was expected.")
        return array.reshape(wanted)
