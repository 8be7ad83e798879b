"""How SB3's spaces and the arguments of its ``add`` map to a replay's fields."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape

from ..arrays import Array, as_numpy
from ..policy.settings import LIMIT_NAMES
from ..storage.schema import NEXT, Field, Schema
from .spaces import Space

Observations = Array | dict[str, Array]

END_FIELDS = "dones", "timeouts"
_TIMEOUT = "TimeLimit.truncated"


def _field_of(space: Space) -> Field:
    if isinstance(space, spaces.Dict):
        raise ValueError("Nested Dict observations are not supported, here or by SB3. Flatten them.")
    shape, span = tuple(map(int, get_obs_shape(space))), 0.0
    if isinstance(space, spaces.Box) and space.low.size:
        span = float(space.high.max()) - float(space.low.min()) or math.inf
    return Field(shape, np.dtype(space.dtype), span=span)


class Signature:
    """Turns one step of ``n_envs`` envs into a replay's. ``keys`` are those of a Dict space."""

    def __init__(self, observation_space: Space, action_space: Space, n_envs: int) -> None:
        self.observation_space, self.action_space, self.n_envs = observation_space, action_space, n_envs
        self.keys = list(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else None
        self.names = ["obs"] if self.keys is None else [f"obs[{key!r}]" for key in self.keys]
        self.next_names = [NEXT + name for name in self.names]
        entries = self._by_key(observation_space, "observation_space")
        self.fields: dict[str, Field] = {}
        for name, entry in zip(self.names, entries, strict=True):
            self.fields[name] = self.fields[NEXT + name] = _field_of(entry)
        self._discrete = {
            name for name, entry in zip(self.names, entries, strict=True) if isinstance(entry, spaces.Discrete)
        }
        self._shapes = {name: (n_envs, *field.shape) for name, field in self.fields.items()}
        self._ndim = len(self._shapes[self.names[0]]) if self.names else 0
        self._action_shape, self._no_timeouts = (
            (n_envs, int(get_action_dim(action_space))),
            np.zeros(n_envs, np.float32),
        )
        self.fields["actions"] = Field(
            self._action_shape[1:], np.dtype(ReplayBuffer._maybe_cast_dtype(action_space.dtype))
        )
        self.fields.update(dict.fromkeys(("rewards", *END_FIELDS), Field((), np.dtype(np.float32))))

    @property
    def schema(self) -> Schema:
        return Schema(self.fields, END_FIELDS)

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """With limits on loss by the names of fields, in place of the keys of the space."""
        options = dict(given)
        for option in LIMIT_NAMES:
            if isinstance(limits := options.get(option), Mapping):
                keys: list[Any] = self.keys or [None]
                # A saved file has either the fields' names, or the keys as text.
                names = dict(zip([*self.names, *map(str, keys), *keys], 3 * self.names, strict=True))
                options[option] = {names.get(key, repr(key)): value for key, value in limits.items()}
        return options

    def step(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> dict[str, Any]:
        """:param infos: None to take no end of an episode for a time limit."""
        if type(action) is not np.ndarray:
            action = as_numpy(action)
        if action.shape != self._action_shape:
            if action.size != math.prod(self._action_shape):
                raise ValueError(f"action has shape {action.shape}, but {self._action_shape} was expected.")
            action = action.reshape(self._action_shape)
        timeouts = self._no_timeouts if infos is None else self._timeouts(infos)
        if self.keys is None:
            if getattr(obs, "ndim", 0) != self._ndim or getattr(next_obs, "ndim", 0) != self._ndim:
                obs, next_obs = self._shaped("obs", obs), self._shaped("next_obs", next_obs)
            return {
                "obs": obs,
                "next_obs": next_obs,
                "actions": action,
                "rewards": reward,
                "dones": done,
                "timeouts": timeouts,
            }
        step = {"actions": action, "rewards": reward, "dones": done, "timeouts": timeouts}
        values = self._by_key(obs, "obs") + self._by_key(next_obs, "next_obs")
        for name, each in zip(self.names + self.next_names, values, strict=True):
            step[name] = self._shaped(name, each)
        return step

    def _timeouts(self, infos: Sequence[dict[str, Any]]) -> Any:
        if type(infos) is not list and isinstance(infos, Mapping):
            raise ValueError(
                "infos is one dict, as gymnasium's vector envs give it, but SB3's add takes a list with a dict for "
                f"each env: [{{{_TIMEOUT!r}: flag}} for flag in truncated & ~terminated]."
            )
        if len(infos) != self.n_envs and len(infos) != 1:
            raise ValueError(f"infos has {len(infos)} entries, but one for each of {self.n_envs} envs was expected.")
        for info in infos if any(infos) else ():
            if info.get(_TIMEOUT):
                return [bool(each.get(_TIMEOUT)) for each in infos]
        return self._no_timeouts

    def observations(self, batch: Mapping[str, Any], following: bool) -> Any:
        """The observations, or the next ones, among a batch's fields."""
        names = self.next_names if following else self.names
        if self.keys is None:
            return batch[names[0]]
        return {key: batch[name] for key, name in zip(self.keys, names, strict=True)}

    def _by_key(self, value: Any, name: str) -> list[Any]:
        if self.keys is None:
            return [value]
        try:
            return [value[key] for key in self.keys]
        except (LookupError, TypeError) as error:
            raise ValueError(f"{name} must be a dict with the keys {self.keys}: {error!r}.") from error

    def _shaped(self, name: str, values: Any) -> Array:
        array, wanted = values if type(values) is np.ndarray else as_numpy(values), self._shapes[name]
        if array.shape == wanted:
            return array
        is_discrete = name.removeprefix(NEXT) in self._discrete and array.size == self.n_envs
        if not (is_discrete or (self.n_envs == 1 and array.shape == wanted[1:])):
            raise ValueError(f"{name} has shape {array.shape}, but (n_envs, ...) = {wanted} was expected.")
        return array.reshape(wanted)
