"""Plain rounding: each value as a whole number of steps, kept by an exact codec. It needs no model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..arrays import Array, State
from ..checks import require
from ..kernels import tracks
from ..kernels.jit import helper, kernel
from ..kernels.memory import copy_bytes, load8, store8
from .base import Codec, DeviceDecoder, Track
from .blocks.codec import Blocks
from .chunks import Chunks
from .images import MAX_VALUE, Geometry
from .layout import Layout

_INNER_CODECS: list[type[Codec]] = [Blocks, Chunks]


@dataclass(frozen=True)
class Rounded(Codec):
    """No value moves by more than half a ``step``, which is in the units of the geometry's images.

    :param interleaved: whether planes are kept pixel by pixel, which often suits zstd better.
    """

    kind = "rounded"
    exact = False
    thread_bytes = 512 << 10
    geometry: Geometry
    step: int
    inner: Codec
    interleaved: bool = False

    @classmethod
    def candidates(cls, geometry: Geometry, step: int) -> list[Self]:
        layout = _inner_layout(geometry)
        found = [cls(geometry, step, inner) for codec in _INNER_CODECS for inner in codec.choices(layout)]
        if geometry.axes[0] > 1 and geometry.dtype == np.uint8:
            found += [cls(geometry, step, inner, interleaved=True) for inner in Chunks.choices(layout)]
        return found

    @property
    def frame_bytes(self) -> int:  # type: ignore[override]
        return math.prod(self.geometry.shape) * self.geometry.dtype.itemsize

    def _counts(self, frames: Array) -> Array:
        """Images of the numbers of steps."""
        images = self.geometry.images(frames)
        return ((images.astype(self.geometry.signed_dtype) + self.step // 2) // self.step).astype(images.dtype)

    def rounded(self, frames: Array) -> Array:
        """What uint8 (n, frame bytes) would be read as."""
        images = self._counts(frames).astype(np.int32) * self.step
        return self.geometry.frames(images.clip(0, 255).astype(np.uint8) if self.geometry.dtype == np.uint8 else images)

    def encode(self, frames: Array) -> Array:
        writer, counts = self.inner.writer(1), self._counts(frames)
        if self.interleaved:
            counts = np.stack(list(counts.swapaxes(0, 1)), axis=-1)
        writer.append(counts.reshape(len(frames), -1).view(np.uint8), np.zeros(len(frames), np.int64))
        return writer.finish()

    def read(self, requests: Array, out: Array) -> None:
        slots = requests[:, tracks.SLOT].copy()
        if self.geometry.dtype == np.uint8:
            self.inner.read(requests, out)
            _multiply(out, slots, self.step, self.geometry.axes[0] if self.interleaved else 1)
            return
        own, counts = requests.copy(), np.empty((len(slots), out.shape[1], self.inner.frame_bytes), np.uint8)
        own[:, tracks.SLOT] = np.arange(len(own))
        self.inner.read(own, counts)
        out[slots] = self.geometry.frames(counts.view(np.int32) * self.step).reshape(len(slots), *out.shape[1:])

    @property
    def decodes_on_gpu(self) -> bool:  # type: ignore[override]
        return self.inner.decodes_on_gpu and self.geometry.dtype == np.uint8 and not self.interleaved

    def device_decoder(self) -> DeviceDecoder:
        return _DeviceDecoder(self.inner.device_decoder(), self.step)

    def frames_by_level(self, track: Track) -> Sequence[int]:
        return ()

    def state(self) -> State:
        inner = {"kind": self.inner.kind, "inner": self.inner.state(), "interleaved": self.interleaved}
        return {"unit": self.geometry.unit, "step": self.step, **inner}

    @classmethod
    def from_state(cls, layout: Layout, state: State) -> Self:
        geometry, step = Geometry(layout.frame_shape, layout.dtype, float(state["unit"])), int(state["step"])
        require(0 < step <= (511 if layout.dtype == np.uint8 else MAX_VALUE), "a step of rounding is impossible")
        inner = {codec.kind: codec for codec in _INNER_CODECS}[state["kind"]]
        return cls(
            geometry, step, inner.from_state(_inner_layout(geometry), state["inner"]), bool(state["interleaved"])
        )


def _inner_layout(geometry: Geometry) -> Layout:
    return Layout(geometry.shape, np.dtype(geometry.image_dtype))


@dataclass(frozen=True)
class _DeviceDecoder:
    inner: DeviceDecoder
    step: int

    def stage(self, requests: Array, parcel: Any, faults: Any) -> tuple[Callable[[], Any], Array]:
        counts, rows = self.inner.stage(requests, parcel, faults)
        return lambda: counts().short().mul_(self.step).clamp_(max=255).byte(), rows


@helper
def _spread(pixels: Array, frame: Array, n_planes: int, step: int) -> None:
    size = len(frame) // n_planes
    for i in range(size):
        for plane in range(n_planes):
            store8(frame, plane * size + i, min(np.uint16(load8(pixels, i * n_planes + plane) * step), np.uint16(255)))


@kernel
def _multiply(stacks: Array, slots: Array, step: int, n_planes: int) -> None:
    """Turn the counts of some stacks into pixels, and part so many interleaved planes."""
    pixels = np.empty(stacks.shape[2], np.uint8)
    for slot in slots:
        for frame in stacks[slot]:
            copy_bytes(pixels, 0, frame, 0, len(frame))
            # With a constant number of planes, the compiler makes vectors of the loop.
            if n_planes == 1:
                _spread(pixels, frame, 1, step)
            elif n_planes == 3:
                _spread(pixels, frame, 3, step)
            else:
                _spread(pixels, frame, n_planes, step)
