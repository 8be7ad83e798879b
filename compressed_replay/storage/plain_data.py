"""Users' own values as saved state, so that they need no pickle."""

import ast
import base64
import json
from collections import OrderedDict
from typing import Any

import numpy as np

from ..arrays import Array, is_tensor

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}


def dtype_state(dtype: np.dtype[Any]) -> str:
    return repr(np.lib.format.dtype_to_descr(dtype))


def dtype_from(state: str) -> np.dtype[Any]:
    try:
        dtype = np.lib.format.descr_to_dtype(ast.literal_eval(state))
    except SyntaxError as error:
        raise ValueError(f"{state!r:.50} is not a dtype") from error
    if dtype.hasobject:
        raise ValueError("objects cannot be saved")
    return dtype


def state_of(value: Any) -> Any:
    """:raise TypeError: unless it is made of numbers, text, arrays, tensors, lists, tuples, sets and dicts."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in _CONTAINERS.values():
        return [type(value).__name__, [state_of(item) for item in value]]
    if type(value) in _MAPPINGS.values():
        return [type(value).__name__, [state_of(item) for item in value.items()]]
    if is_tensor(value) and not value.requires_grad:
        return ["tensor", state_of(value.numpy(force=True))]
    if isinstance(value, np.generic):
        return ["scalar", state_of(np.asarray(value))]
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return ["array", [dtype_state(value.dtype), value.shape, np.frombuffer(value.tobytes(), np.uint8)]]
    raise TypeError(f"a {type(value).__name__} is not plain data")


def state_of_named(what: str, value: Any, advice: str = "") -> Any:
    try:
        return state_of(value)
    except TypeError as error:
        raise TypeError(f"Cannot save {what}: {error}. Remove it{advice}.") from error


def value_from(state: Any) -> Any:
    if not isinstance(state, list):
        return state
    kind, content = state
    if kind == "array":
        dtype, shape, data = content
        return np.frombuffer(data, dtype_from(dtype)).reshape(shape).copy()
    if kind == "scalar":
        return value_from(content)[()]
    if kind == "tensor":
        import torch

        return torch.from_numpy(value_from(content))
    return (_CONTAINERS | _MAPPINGS)[kind](map(value_from, content))


def packed(state: Any) -> Array:
    """A value's state as the bytes of JSON, for one with too many parts for a file's header."""
    text = json.dumps(state, default=lambda array: {"base64": base64.b64encode(array).decode()})
    return np.frombuffer(text.encode(), np.uint8)


def unpacked(data: Array) -> Any:
    """The value whose state was packed."""
    return value_from(json.loads(data.tobytes(), object_hook=lambda node: base64.b64decode(node["base64"])))
