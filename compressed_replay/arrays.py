"""The types that the whole package speaks in."""

import sys
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Spec = tuple[tuple[int, ...], np.dtype[Any]]  # A shape and a dtype.
State = dict[str, Any]  # A tree of dicts and lists whose leaves are arrays and JSON values.


def frozen(array: Array) -> Array:
    """A read-only view. In a state, it promises that these bytes never change, so a save may take its time."""
    view = array.view()
    view.flags.writeable = False
    return view


def is_tensor(value: Any) -> bool:
    """This does not import torch: whoever has a tensor has done that already."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_bfloat16(value: Any) -> bool:
    return is_tensor(value) and value.dtype == sys.modules["torch"].bfloat16


def as_numpy(value: Any) -> Array:
    """An array, or a tensor on any device, as an array. Numpy has no bfloat16, which float32 holds exactly."""
    if is_tensor(value):
        return (value.float() if is_bfloat16(value) else value).numpy(force=True)
    return np.asarray(value)
