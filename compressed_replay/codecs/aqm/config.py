"""The settings of the neural levels."""

from collections.abc import Callable
from dataclasses import dataclass

from ...arrays import Array

Distortion = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Config:
    """The entries of the ``aqm`` option; ``docs/lossy.md`` explains each."""

    levels: int = 2
    codebooks: int = 1
    words: int = 256
    patch: int = 4
    force: bool = False
    freeze: bool = True
    joint: bool = False
    adaptive: bool = True
    self_replay: bool = True


@dataclass(frozen=True)
class Criterion:
    """When a frame is good enough: no pixel off by more than ``limit``, or a ``distortion`` of at most that.

    :param live: whether stored codes are read by the decoder as it is now, as in the paper, and not as it was.
    """

    limit: float
    distortion: Distortion | None = None
    live: bool = False
