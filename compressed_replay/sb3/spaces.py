"""Gymnasium spaces as plain data, so that a file needs no pickle."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from ..arrays import Array, State
from ..storage.schema import check_size

Space = spaces.Space[Any]


def space_state(space: Space) -> State:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "entries": [[key, space_state(entry)] for key, entry in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "entries": [[key, space_state(entry)] for key, entry in enumerate(space)]}
    if isinstance(space, spaces.Text):
        return {"type": "Text", "lengths": [space.min_length, space.max_length], "charset": space.characters}
    if isinstance(space, spaces.Box):
        bounds = {"low": _compact(space.low), "high": _compact(space.high)}
        return {"type": "Box", "shape": list(space.shape), **bounds}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": np.dtype(space.dtype).name}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.array(space.n).tolist()}
    raise TypeError(f"Cannot save a {type(space).__name__} space.")


def with_spaces(arguments: State) -> State:
    """A buffer's saved arguments, which may come from anywhere, with its two spaces built."""
    names = ("observation_space", "action_space")
    for name in names:
        check_size(name, _bound_bytes(arguments[name]))
    return arguments | {name: _space_from(arguments[name]) for name in names}


def _bound_bytes(state: State) -> int:
    if state["type"] in ("Dict", "Tuple"):
        return sum(_bound_bytes(entry) for _, entry in state["entries"])
    return abs(math.prod(map(int, state["shape"]))) * state["low"].itemsize if state["type"] == "Box" else 0


def _space_from(state: State) -> Space:
    match state["type"]:
        case "Dict":
            return spaces.Dict([(_key_from(key), _space_from(entry)) for key, entry in state["entries"]])
        case "Tuple":
            return spaces.Tuple([_space_from(entry) for _, entry in state["entries"]])
        case "Text":
            return spaces.Text(state["lengths"][1], min_length=state["lengths"][0], charset=state["charset"])
        case "Box":
            low, high = (np.broadcast_to(state[bound], state["shape"]).copy() for bound in ("low", "high"))
            return spaces.Box(low, high, dtype=low.dtype.type)
        case "Discrete":  # Older releases of gymnasium take no dtype.
            options: State = {} if state["dtype"] == "int64" else {"dtype": np.dtype(state["dtype"])}
            return spaces.Discrete(state["n"], start=state["start"], **options)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(state["nvec"], state["nvec"].dtype, start=state["start"])
        case "MultiBinary":
            return spaces.MultiBinary(state["n"])
    raise ValueError(f"unknown space {state['type']!r}")


def _key_from(saved: Any) -> Any:
    """JSON turns tuples into lists."""
    return tuple(map(_key_from, saved)) if isinstance(saved, list) else saved


def _compact(bound: Array) -> Array:
    return bound.reshape(-1)[:1] if bound.ndim and (bound == bound.reshape(-1)[:1]).all() else bound
