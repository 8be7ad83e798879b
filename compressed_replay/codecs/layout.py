"""How an observation divides into frames, found by comparing bytes."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..arrays import Array, Spec, State
from ..checks import require

MAX_DEPTH = 32
_MAX_CHANNELS = 16


@dataclass(frozen=True)
class Layout:
    """An observation of ``shape`` is ``depth`` frames, oldest first, side by side along ``axis``.

    Any layout is right, since sharing is verified at each step. A poor one only costs bytes.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    axis: int = 0
    depth: int = 1

    @cached_property
    def outer(self) -> int:
        """The number of separate pieces of an observation that make up one frame."""
        return math.prod(self.shape[: self.axis])

    @cached_property
    def frame_shape(self) -> tuple[int, ...]:
        return tuple(length // self.depth if axis == self.axis else length for axis, length in enumerate(self.shape))

    @cached_property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) * self.dtype.itemsize

    @property
    def is_vector(self) -> bool:
        return max(self.frame_shape, default=1) == math.prod(self.frame_shape)

    @property
    def row_bytes(self) -> int:
        """The bytes of one row of pixels, with its channels if they come last."""
        lengths = [length for length in self.frame_shape if length > 1]
        n_axes = 2 if len(lengths) > 2 and lengths[-1] <= _MAX_CHANNELS else 1
        return min(math.prod(lengths[-n_axes:]) * self.dtype.itemsize, self.frame_bytes // 2)


def find_layout(before: Array, after: Array) -> Layout | None:
    """The deepest layout under which each of ``after`` is ``before`` moved on by one frame.

    :param before: observations, (n, *shape). Those that equal their ``after`` prove nothing and
        are passed over.
    """
    shape, dtype = before.shape[1:], before.dtype
    changed = [i for i in range(len(before)) if before[i].tobytes() != after[i].tobytes()][:4]
    candidates = [
        (depth, axis)
        for axis, length in enumerate(shape)
        for depth in range(2, min(length, MAX_DEPTH) + 1)
        if length % depth == 0
    ]
    for depth, axis in sorted(candidates, key=lambda candidate: -candidate[0]) if changed else []:
        shift, lead = shape[axis] // depth, (slice(None),) * axis
        pairs = ((before[i][(*lead, slice(shift, None))], after[i][(*lead, slice(-shift))]) for i in changed)
        if all(old.tobytes() == new.tobytes() for old, new in pairs):
            return Layout(shape, dtype, axis, depth)
    return None


def layout_state(layout: Layout) -> State:
    return {"axis": layout.axis, "depth": layout.depth}


def layout_from(state: State, spec: Spec) -> Layout:
    (shape, dtype), axis, depth = spec, int(state["axis"]), int(state["depth"])
    fits = (axis, depth) == (0, 1) or (0 <= axis < len(shape) and depth > 1 and shape[axis] % depth == 0)
    require(fits, "a stack's depth does not fit the observations")
    return Layout(shape, dtype, axis, depth)
