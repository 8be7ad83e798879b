"""Images as grids of patches, which is what the learned codecs see."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..arrays import Array
from .images import MAX_VALUE, Geometry


@dataclass(frozen=True)
class PatchGrid:
    """Patches are (..., rows, columns, values). A patch's values lie in the order that they have in the image.

    :param side: of a patch, in pixels.
    """

    geometry: Geometry
    side: int

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        planes, height, width, channels = self.geometry.axes
        return -(-height // self.side), -(-width // self.side), planes * channels * self.side**2

    @cached_property
    def pixel_values(self) -> Array:
        """(pixels of a patch, channels): where each lies among the patch's values."""
        planes, _, _, channels = self.geometry.axes
        values = np.arange(self.shape[2]).reshape(planes, self.side**2, channels)
        return np.ascontiguousarray(values.transpose(1, 0, 2)).reshape(self.side**2, -1)

    @cached_property
    def inside(self) -> Array:
        """Which values of the patches are not padding."""
        return self.cut(np.ones((1, *self.geometry.image_shape), np.uint8))[0].astype(bool)

    def cut(self, images: Array) -> Array:
        """The images' patches, padded with zeros."""
        (rows, columns, _), (planes, height, width) = self.shape, self.geometry.image_shape
        run = self.side * self.geometry.axes[3]
        padded = images
        if (height, width) != (rows * self.side, columns * run):
            padded = np.pad(images, ((0, 0), (0, 0), (0, rows * self.side - height), (0, columns * run - width)))
        # Each row of a patch moves as one element, which is several times faster.
        runs = np.ascontiguousarray(padded).view(f"V{run * images.itemsize}")
        moved = runs.reshape(len(images), planes, rows, self.side, columns).transpose(0, 2, 4, 1, 3).copy()
        return moved.view(images.dtype).reshape(len(images), *self.shape)

    def join(self, patches: Any, cropped: bool = True) -> Any:
        """The images of an array or a tensor of patches."""
        (rows, columns, _), (planes, height, width) = self.shape, self.geometry.image_shape
        split = patches.reshape(len(patches), rows, columns, planes, self.side, -1)
        images = split.swapaxes(1, 3).swapaxes(2, 3).swapaxes(3, 4).reshape(len(patches), planes, rows * self.side, -1)
        return images[:, :, :height, :width] if cropped else images


def difference(patches: Array, background: Array) -> Array:
    """What the words have to paint. Values that stand for infinity or NaN are left to the residual."""
    if patches.dtype == np.uint8:
        return np.subtract(patches, background, dtype=np.int16)
    return np.where(np.abs(patches) > MAX_VALUE, 0, patches - background)


def merged(patches: Array, level: int) -> Array:
    """Patches of level 1 as those of a level, each of which is a square of them, row by row."""
    across, (count, rows, columns, size) = 1 << level - 1, patches.shape
    if level == 1:
        return patches
    padded = np.pad(patches, ((0, 0), (0, -rows % across), (0, -columns % across), (0, 0)))
    rows, columns = padded.shape[1] // across, padded.shape[2] // across
    return padded.reshape(count, rows, across, columns, across, size).swapaxes(2, 3).reshape(count, rows, columns, -1)


def split(patches: Any, level: int, rows: int, columns: int) -> Any:
    """The reverse of ``merged``, for an array or a tensor, cut to so many rows and columns."""
    across, (count, own_rows, own_columns, _) = 1 << level - 1, patches.shape
    squares = patches.reshape(count, own_rows, own_columns, across, across, -1).swapaxes(2, 3)
    return squares.reshape(count, own_rows * across, own_columns * across, -1)[:, :rows, :columns]
