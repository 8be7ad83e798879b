"""Checks of what users pass."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


def whole_number(name: str, value: Any, least: int = 1, most: int = 1 << 48) -> int:
    """``value`` as an int. A float such as ``1e6`` will do if it is whole."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and least <= value <= most and value == int(value)):
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def real_number(name: str, value: Any, least: float, most: float) -> float:
    if not (isinstance(value, numbers.Real) and not isinstance(value, bool) and least <= float(value) <= most):
        raise ValueError(f"{name} must be a number from {least} to {most}, not {value!r}.")
    return float(value)


def refuse_unknown(given: Iterable[str], known: Iterable[str], what: str = "option") -> None:
    known = list(known)
    for name in given:
        if name not in known:
            hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(str(name), known, n=1))
            raise TypeError(f"Unknown {what} {name!r}.{hint} The {what}s are: {', '.join(known)}.")
