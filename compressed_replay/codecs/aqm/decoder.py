"""The codec of the neural levels: a frozen decoder, and the tables that its tracks are coded with."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...arrays import Array, State
from ...checks import require
from ...kernels import tracks
from ...kernels.jit import lean_kernel
from ...kernels.memory import copy_bytes
from ..base import Codec, DeviceDecoder, Track, n_frames
from ..images import Geometry
from ..layout import Layout
from ..patches import PatchGrid
from .config import MAX_LEVELS, MAX_PATCH
from .entropy import Codes, EntropyCoder
from .painter import Painter

_BYTES_AT_ONCE = 512 << 10  # Of frames. Their codes stay in the cache.
_OBJECT_BYTES = 4 << 10  # The Python objects around its arrays, rounded up.


@dataclass(eq=False)
class WordDecoder(Codec):
    """Only under the option ``drift`` is its painter ever replaced."""

    kind = "words"
    exact = False
    thread_bytes = 256 << 10
    painter: Painter
    coder: EntropyCoder

    def __post_init__(self) -> None:
        geometry = self.painter.grid.geometry
        self.frame_bytes = math.prod(geometry.shape) * geometry.dtype.itemsize

    @property
    def decodes_on_gpu(self) -> bool:  # type: ignore[override]
        return bool(self.painter.layers) and self.painter.grid.geometry.dtype == np.uint8

    def device_decoder(self) -> DeviceDecoder:
        from .cuda import NetworkDecoder

        return NetworkDecoder(self.coder, lambda: self.painter, self.frame_bytes)

    def read(self, requests: Array, out: Array) -> None:
        picks, slots = np.empty(out.shape[:2], np.int64), requests[:, tracks.SLOT].copy()
        wanted, at_once = tracks.split_requests(requests, picks), max(_BYTES_AT_ONCE // self.frame_bytes, 1)
        order = picks[slots].argsort(axis=None, kind="stable")
        sources, targets = (
            picks[slots].ravel()[order],
            (out.shape[1] * slots[:, None] + np.arange(out.shape[1])).ravel()[order],
        )
        for start in range(0, len(wanted), at_once):
            frames = self.painter.frames(self.coder.read(wanted[start : start + at_once]))
            own = slice(*sources.searchsorted([start, start + at_once]))
            _deal(np.ascontiguousarray(frames), sources[own] - start, out, targets[own])

    def track_of(self, codes: Codes) -> Array:
        groups, count = self.coder.write(codes), len(codes.heads)
        ends = tracks.HEADER_BYTES + np.cumsum([0, *map(len, groups)])
        entries = np.column_stack([self.coder.group * np.arange(len(groups)), ends[:-1]]).astype(np.uint32)[::-1]
        size = ends[-1] + tracks.PADDING_BYTES + entries.nbytes
        header, padding = np.array([size, count, len(groups), 8 * ends[-1]]), np.zeros(tracks.PADDING_BYTES, np.uint8)
        return np.concatenate([header.view(np.uint8), *groups, padding, entries.ravel().view(np.uint8)])

    def frames_by_level(self, track: Track) -> Sequence[int]:
        return [0] * self.painter.level + [n_frames(track)]

    def sizes(self) -> Counter[str]:
        # A table's painter keeps the background a second time, as an image.
        spare_bytes = 0 if self.painter.layers else self.painter.background.nbytes
        return Counter(model=self.painter.nbytes + self.coder.nbytes + spare_bytes + _OBJECT_BYTES)

    def state(self) -> State:
        grid = self.painter.grid
        return {"unit": grid.geometry.unit, "side": grid.side, **self.painter.state(), **self.coder.state()}

    @classmethod
    def from_state(cls, layout: Layout, state: State) -> Self:
        side, level = int(state["side"]), int(state["level"])
        require(0 < level <= MAX_LEVELS and 0 < side << level - 1 <= MAX_PATCH, "a neural level's grid is impossible")
        grid = PatchGrid(Geometry(layout.frame_shape, layout.dtype, float(state["unit"])), side)
        painter = Painter.from_state(grid, level, state)
        n_books, n_words, _ = painter.words.shape
        return cls(painter, EntropyCoder.from_state(grid, n_books, n_words, state))


@lean_kernel
def _deal(frames: Array, sources: Array, out: Array, targets: Array) -> None:
    size = frames.shape[1]
    for i in range(len(sources)):
        copy_bytes(out, targets[i] * size, frames, sources[i] * size, size)
