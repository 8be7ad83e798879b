"""How frames are cut into the cells of ``clips.py``."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from ...arrays import Array
from ..images import MAX_CHANNELS, MIN_SIDE, Geometry, planes_of
from ..patches import PatchGrid
from .clips import SIDE, STRIP_BYTES


class Grid:
    def __init__(self, frame_shape: tuple[int, ...]) -> None:
        planes = planes_of(frame_shape)
        if planes is None or min(frame_shape) < 1:
            raise ValueError(
                f"Frames of shape {frame_shape} are not images. Give an array of frames, (n, height, width), with "
                f"sides of {MIN_SIDE} or more and up to {MAX_CHANNELS} channels before or after them."
            )
        self.frame_shape, self.frame_bytes = frame_shape, math.prod(frame_shape)
        self.planes = planes
        self.n_cells = -(-planes[1] // SIDE) * -(-planes[2] // SIDE)
        self.n_pixels = planes[0] * planes[3] * SIDE * SIDE
        self._grid = PatchGrid(Geometry(frame_shape, np.dtype(np.uint8), 1), SIDE)

    def flat(self, frames: Any) -> Array:
        """A caller's frames as contiguous uint8 (n, frame bytes)."""
        array = np.asarray(frames)
        if array.dtype != np.uint8:
            raise TypeError(f"Frames must be uint8, with pixels from 0 to 255, not {array.dtype}.")
        if array.shape[1:] != self.frame_shape:
            raise ValueError(
                f"Expected an array of frames of shape {self.frame_shape}, not one of shape {array.shape}."
            )
        return np.require(array.reshape(len(array), self.frame_bytes), requirements=["C", "W"])

    def patches(self, frames: Array) -> Array:
        """(n, frame bytes) as (n, cells, pixels), with zeros past the edges."""
        images = frames.reshape(len(frames), *self._grid.geometry.image_shape)
        return self._grid.cut(images).reshape(len(frames), self.n_cells, self.n_pixels)

    @cached_property
    def sources(self) -> Array:
        """Where in a frame each pixel of each patch lies, or -1: (cells, pixels)."""
        return self.patches(np.arange(1, self.frame_bytes + 1, dtype=np.int32)[None])[0] - 1

    @cached_property
    def strips(self) -> Array:
        """As in ``clips.py``: int32 (cells, strips, 2)."""
        sources = self.sources.reshape(self.n_cells, -1, STRIP_BYTES)
        return np.stack([sources[..., 0], (sources >= 0).sum(axis=2)], axis=2).astype(np.int32)
