"""Binary search among integers that lie at even distances in memory."""

from typing import Any

from ..arrays import Array
from .jit import helper
from .memory import load16, load32, load64


def _search_with(load: Any) -> Any:
    @helper
    def last_at_most(data: Array, start: int, stride: int, count: int, value: int) -> int:
        """Which of ``count`` rising integers, from byte ``start`` on, is the last not over ``value``; else 0."""
        low = 0
        while count > 1:
            half = count >> 1
            low += half if load(data, start + stride * (low + half)) <= value else 0
            count -= half
        return low

    return last_at_most


last_at_most16, last_at_most32, last_at_most64 = map(_search_with, (load16, load32, load64))
