"""Plain rounding: each value as a whole number of steps, kept by an exact codec. It needs no model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..arrays import Array, State
from ..checks import require
from ..kernels import tracks
from ..kernels.jit import lean_kernel
from .base import Codec, DeviceDecoder, Track
from .blocks.codec import Blocks
from .chunks import Chunks
from .images import MAX_VALUE, Geometry
from .layout import Layout

_INNER_CODECS: list[type[Codec]] = [Blocks, Chunks]


@dataclass(frozen=True)
class Rounded(Codec):
    """No value moves by more than half a ``step``, which is in the units of the geometry's images."""

    kind = "rounded"
    exact = False
    thread_bytes = 512 << 10
    geometry: Geometry
    step: int
    inner: Codec

    @classmethod
    def candidates(cls, geometry: Geometry, step: int) -> list[Self]:
        layout = _inner_layout(geometry)
        return [cls(geometry, step, inner) for codec in _INNER_CODECS for inner in codec.choices(layout)]

    @property
    def frame_bytes(self) -> int:  # type: ignore[override]
        return math.prod(self.geometry.shape) * self.geometry.dtype.itemsize

    def _counts(self, frames: Array) -> Array:
        """Frames as the inner codec keeps them."""
        images = self.geometry.images(frames)
        counts = (images.astype(self.geometry.signed_dtype) + self.step // 2) // self.step
        return counts.astype(images.dtype).reshape(len(frames), -1).view(np.uint8)

    def _frames(self, counts: Array) -> Array:
        if self.geometry.dtype == np.uint8:
            _multiply(counts.reshape(1, -1), np.zeros(1, np.int64), self.step)
            return counts
        return self.geometry.frames(counts.view(np.int32) * self.step)

    def rounded(self, frames: Array) -> Array:
        """What uint8 (n, frame bytes) would be read as."""
        return self._frames(self._counts(frames))

    def encode(self, frames: Array) -> Array:
        writer = self.inner.writer(1)
        writer.append(self._counts(frames), np.zeros(len(frames), np.int64))
        return writer.finish()

    def read(self, requests: Array, out: Array) -> None:
        slots = requests[:, tracks.SLOT].copy()
        if self.geometry.dtype == np.uint8:
            self.inner.read(requests, out)
            _multiply(out.reshape(len(out), -1), slots, self.step)
            return
        own, counts = requests.copy(), np.empty((len(slots), out.shape[1], self.inner.frame_bytes), np.uint8)
        own[:, tracks.SLOT] = np.arange(len(own))
        self.inner.read(own, counts)
        out[slots] = self._frames(counts).reshape(len(slots), *out.shape[1:])

    @property
    def decodes_on_gpu(self) -> bool:  # type: ignore[override]
        return self.inner.decodes_on_gpu and self.geometry.dtype == np.uint8

    def device_decoder(self) -> DeviceDecoder:
        return _DeviceDecoder(self.inner.device_decoder(), self.step)

    def frames_by_level(self, track: Track) -> Sequence[int]:
        return ()

    def state(self) -> State:
        return {"unit": self.geometry.unit, "step": self.step, "kind": self.inner.kind, "inner": self.inner.state()}

    @classmethod
    def from_state(cls, layout: Layout, state: State) -> Self:
        geometry, step = Geometry(layout.frame_shape, layout.dtype, float(state["unit"])), int(state["step"])
        require(0 < step <= (511 if layout.dtype == np.uint8 else MAX_VALUE), "a step of rounding is impossible")
        inner = {codec.kind: codec for codec in _INNER_CODECS}[state["kind"]]
        return cls(geometry, step, inner.from_state(_inner_layout(geometry), state["inner"]))


def _inner_layout(geometry: Geometry) -> Layout:
    return Layout(geometry.shape, np.dtype(geometry.image_dtype))


@dataclass(frozen=True)
class _DeviceDecoder:
    inner: DeviceDecoder
    step: int

    def stage(self, requests: Array, parcel: Any, faults: Any) -> tuple[Callable[[], Any], Array]:
        counts, rows = self.inner.stage(requests, parcel, faults)
        return lambda: counts().short().mul_(self.step).clamp_(max=255).byte(), rows


@lean_kernel
def _multiply(counts: Array, rows: Array, step: int) -> None:
    for row in rows:
        own, narrow_step = counts[row], np.uint16(step)
        for i in range(len(own)):
            own[i] = min(np.uint16(own[i] * narrow_step), np.uint16(255))
