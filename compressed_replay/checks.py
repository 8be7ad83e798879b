"""Checks of what users pass, and of what comes from files and networks."""

import difflib
import numbers
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import safetensors
import zstandard

from .arrays import Array


def whole_number(name: str, value: Any, least: int = 1, most: int = 1 << 48) -> int:
    """``value`` as an int. A float such as ``1e6`` will do if it is whole."""
    real = type(value) is int or (isinstance(value, numbers.Real) and not isinstance(value, bool))
    if not (real and least <= value <= most and value == int(value)):
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def real_number(name: str, value: Any, least: float, most: float) -> float:
    real = type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))
    if not (real and least <= float(value) <= most):
        raise ValueError(f"{name} must be a number from {least} to {most}, not {value!r}.")
    return float(value)


def refuse_unknown(given: Iterable[str], known: Iterable[str], what: str = "option") -> None:
    known = list(known)
    for name in given:
        if name not in known:
            hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(str(name), known, n=1))
            raise TypeError(f"Unknown {what} {name!r}.{hint} The {what}s are: {', '.join(known)}.")


class DamagedError(ValueError):
    """Saved or received data is not what this library wrote."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise DamagedError(f"The data is damaged: {what}.")


@contextmanager
def parsing(*passed: type[Exception]) -> Iterator[None]:
    """Report as damage whatever malformed data makes a parser raise, but for the ``passed`` errors."""
    passed = (DamagedError, *passed)
    try:
        yield
    except passed:
        raise
    except (
        *(LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError, RecursionError),
        *(struct.error, zstandard.ZstdError, safetensors.SafetensorError),
    ) as error:
        raise DamagedError(f"The data is damaged: {error!r:.200}.") from error


def checked(array: Array, dtype: Any, *shape: int | None, copy: bool = True) -> Array:
    """An array from outside, or its private copy, if it has this dtype and shape. ``None`` is any length."""
    fits = isinstance(array, np.ndarray) and array.dtype == dtype and array.ndim == len(shape)
    fits = fits and all(wanted in (None, length) for wanted, length in zip(shape, array.shape, strict=True))
    require(fits, f"an array is not {np.dtype(dtype)} of shape {shape}")
    return array.copy() if copy else array


def wrapped(indices: Array, length: int, axis: int = 0) -> Array:
    """Indices as numpy takes them, as int64, with the negative ones counted from the end."""
    if indices.dtype.kind not in "iu" and indices.size:
        raise IndexError(f"Indices must be integers, not {indices.dtype}.")
    positions = indices.astype(np.int64, order="C")
    unsigned = positions.reshape(-1).view(np.uint64)  # Negative ones are then huge.
    if len(unsigned) == 0 or unsigned.item(unsigned.argmax()) < length:  # That takes a third of max()'s time.
        return positions
    if (outside := (positions < -length) | (positions >= length)).any():
        raise IndexError(f"Index {positions[outside][0]} is out of bounds for axis {axis} with size {length}.")
    return np.where(positions < 0, positions + length, positions)
