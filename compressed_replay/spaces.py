"""Gymnasium spaces as plain data, so that a file needs no pickle."""

from typing import Any

import numpy as np
from gymnasium import spaces

from .codecs.base import State
from .coding.memory import Array

Space = spaces.Space[Any]


def space_state(space: Space) -> State:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "entries": [[key, space_state(entry)] for key, entry in space.items()]}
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


def space_from(state: State) -> Space:
    match state["type"]:
        case "Dict":
            return spaces.Dict([(key, space_from(entry)) for key, entry in state["entries"]])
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


def _compact(bound: Array) -> Array:
    return bound.reshape(-1)[:1] if bound.ndim and (bound == bound.reshape(-1)[:1]).all() else bound
