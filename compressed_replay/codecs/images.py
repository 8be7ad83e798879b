"""Frames as integer images, which is all that the lossy codecs see."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..arrays import Array

MIN_SIDE = 16
MAX_CHANNELS = 16
MAX_VALUE = 1 << 22
# What stands for infinity; twice it for NaN. No correction leaves a pixel far enough off to confuse them.
_SPECIAL = 4 * MAX_VALUE


def planes_of(shape: tuple[int, ...]) -> tuple[int, int, int, int] | None:
    """(planes, height, width, interleaved channels) of frames of this shape, or None if they are not images."""
    lengths = [length for length in shape if length > 1]
    channels = lengths.pop() if len(lengths) > 2 and lengths[-1] < MIN_SIDE else 1
    planes = math.prod(lengths[:-2])
    if len(lengths) < 2 or min(lengths[-2:]) < MIN_SIDE or planes * channels > MAX_CHANNELS:
        return None
    return planes, lengths[-2], lengths[-1], channels


def is_image(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Whether observations are images, or could be stacks of them."""
    frames = [shape, *(shape[:axis] + shape[axis + 1 :] for axis in range(len(shape)))]
    return dtype.kind in "uif" and any(map(planes_of, frames))


@dataclass(frozen=True)
class Geometry:
    """Converts between frames' bytes and images of (planes, height, width x channels).

    :param unit: what 1 in an image is worth in a frame. It is 1 unless frames are floats.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    unit: float

    @cached_property
    def axes(self) -> tuple[int, int, int, int]:
        """As ``planes_of`` gives them."""
        planes = planes_of(self.shape)
        if planes is None:
            raise ValueError(f"frames of shape {self.shape} are not images")
        return planes

    @cached_property
    def image_shape(self) -> tuple[int, int, int]:
        planes, height, width, channels = self.axes
        return planes, height, width * channels

    @property
    def image_dtype(self) -> type[np.generic]:
        return np.uint8 if self.dtype == np.uint8 else np.int32

    @property
    def signed_dtype(self) -> type[np.generic]:
        return np.int16 if self.dtype == np.uint8 else np.int32

    def values(self, frames: Array) -> Array:
        """A view of uint8 (n, frame bytes) in the frames' own shape and dtype."""
        return frames.view(self.dtype).reshape(len(frames), *self.shape)

    def images(self, frames: Array) -> Array:
        """Values beyond MAX_VALUE units are cut off, so whoever needs a bound must check it."""
        values = frames.view(self.dtype).reshape(len(frames), *self.image_shape)
        if self.dtype == np.uint8:
            return values
        with np.errstate(over="ignore", invalid="ignore"):
            images = np.rint(values / np.float64(self.unit)).clip(-MAX_VALUE, MAX_VALUE)
        special = ~np.isfinite(values)
        images[special] = np.nan_to_num(
            values[special].astype(float), nan=2 * _SPECIAL, posinf=_SPECIAL, neginf=-_SPECIAL
        )
        return images.astype(np.int32)

    def frames(self, images: Array) -> Array:
        """The inverse of ``images``: uint8, with the leading axis kept and the others flattened."""
        if self.dtype == np.uint8:
            values = images
        elif self.dtype.kind == "f":
            special = np.abs(images) > _SPECIAL // 2
            with np.errstate(over="ignore"):
                values = (images * self.unit).astype(self.dtype)
            values[special] = np.where(images[special] > 1.5 * _SPECIAL, np.nan, np.copysign(np.inf, images[special]))
        else:
            limits = np.iinfo(self.dtype)
            values = images.clip(max(limits.min, -MAX_VALUE), min(limits.max, MAX_VALUE)).astype(self.dtype)
        return values.reshape(len(images), -1).view(np.uint8)


def background_of(images: Array) -> Array:
    """The median of some of the images."""
    some = list(images[:: -(-len(images) // 15)])
    # Half a bubble sort on whole images is many times faster than numpy's sort of each pixel.
    for end in range(len(some) - 1, len(some) // 2 - 1, -1):
        for i in range(end):
            some[i], some[i + 1] = np.minimum(some[i], some[i + 1]), np.maximum(some[i], some[i + 1])
    return some[len(some) // 2].copy()
