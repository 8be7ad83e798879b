"""The settings of the neural levels."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...arrays import Array

Distortion = Callable[[Array, Array], Array]

MAX_LEVELS = 4
MAX_PATCH = 32  # At the top level.
DECODERS = "conv", "table"


@dataclass(frozen=True)
class Config:
    """The entries of the ``aqm`` option; ``docs/lossy.md`` explains each. None leaves the choice to the library."""

    decoder: str | None = None
    levels: int = 2
    codebooks: int | None = None
    words: int | None = None
    patch: int = 4
    force: bool = False
    drift: bool = False
    freeze: bool = True
    joint: bool = False
    adaptive: bool = True
    self_replay: bool = True


@dataclass(frozen=True)
class Criterion:
    """When a frame is good enough: no pixel off by more than ``limit``, or a ``distortion`` of at most that."""

    limit: float
    distortion: Distortion | None = None

    def holds(self, originals: Array, others: Array) -> Array:
        """For each of some frames, in their own shape and dtype, whether the other one may stand for it."""
        if self.distortion:
            distortions = np.asarray(self.distortion(originals, others))
            if distortions.shape != (len(originals),):
                raise ValueError(
                    f"The distortion function gave shape {distortions.shape} for {len(originals)} frames. "
                    "It must give one number for each."
                )
            return distortions <= self.limit
        if originals.dtype == np.uint8:
            errors = np.maximum(originals, others) - np.minimum(originals, others)
            return errors.reshape(len(errors), -1).max(axis=1) <= self.limit
        with np.errstate(invalid="ignore"):
            near = np.abs(np.subtract(originals, others, dtype=np.float64)) <= self.limit
        return (near | _same(originals, others)).reshape(len(near), -1).all(axis=1)


def mean_squared_error(originals: Array, others: Array) -> Array:
    with np.errstate(invalid="ignore"):
        errors = np.subtract(originals, others, dtype=np.float64)
    if originals.dtype.kind == "f":
        errors[_same(originals, others)] = 0
    errors = errors.reshape(len(errors), -1)
    return np.vecdot(errors, errors) / math.prod(originals.shape[1:])


def _same(originals: Array, others: Array) -> Array:
    return (originals == others) | (np.isnan(originals) & np.isnan(others))
