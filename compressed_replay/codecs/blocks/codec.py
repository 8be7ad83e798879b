"""The block codec. It learns nothing, so a track needs nothing but itself."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from ...arrays import Array, State
from ...checks import require
from ...kernels import threads
from ..base import Codec, DeviceDecoder, Writer
from ..layout import Layout
from . import decoder, encoder, syntax
from .canvas import PLAIN_ROWS, Grid, blank_canvas, corners_of, grid_of

_TRIAL_FRAMES = 8
_THREAD_BYTES = 32 << 10  # Of frames to encode that are worth waking a thread for.


@dataclass(frozen=True)
class Blocks(Codec):
    """:param decorrelated: whether a cell's channels are coded less one of them, which suits most colour."""

    kind = "blocks"
    leeway = 2.0
    thread_bytes = 512 << 10
    decodes_on_gpu = True
    layout: Layout
    decorrelated: bool

    @property
    def frame_bytes(self) -> int:  # type: ignore[override]
        return self.layout.frame_bytes

    @cached_property
    def grid(self) -> Grid:
        grid = grid_of(self.layout)
        assert grid is not None
        return grid

    @cached_property
    def _corners(self) -> Array:
        return corners_of(self.grid)

    @property
    def channel_bits(self) -> int:
        return 16 if self.layout.dtype.itemsize == 2 else 8

    @cached_property
    def tables(self) -> syntax.Tables:
        n_channels = 32 // self.channel_bits if self.grid.order == PLAIN_ROWS else 3
        return syntax.tables_of(self.channel_bits, n_channels, self.decorrelated)

    def new_canvas(self) -> Array:
        return blank_canvas(self.grid, self.layout.dtype)

    def read(self, requests: Array, out: Array) -> None:
        arguments = self.new_canvas(), self.grid, self._corners, self.tables, decoder.new_scratch()
        require(decoder.read_blocks(requests, out, *arguments), "block codes are invalid")

    def device_decoder(self) -> DeviceDecoder:
        from .cuda import BlockDecoder

        return BlockDecoder(self.grid, self.tables, self.channel_bits)

    @classmethod
    def choices(cls, layout: Layout) -> list[Self]:
        return [cls(layout, decorrelated) for decorrelated in (True, False)] if grid_of(layout) else []

    def rate(self, frames: Array) -> float:
        writer, trial = self.writer(1), frames[-_TRIAL_FRAMES:]
        writer.append(trial, np.zeros(len(trial), np.int64))
        return float(writer.coded_bytes()[0]) / len(trial)

    def writer(self, n_streams: int) -> _BlockWriter:
        return _BlockWriter(self, n_streams)

    @property
    def wire_number(self) -> int:
        return 4 if self.decorrelated else 5

    def state(self) -> State:
        return {"decorrelated": self.decorrelated}

    @classmethod
    def from_state(cls, layout: Layout, state: State) -> Self:
        require(grid_of(layout), "its frames are not images that blocks could hold")
        return cls(layout, bool(state["decorrelated"]))


class _BlockWriter(Writer):
    def __init__(self, codec: Blocks, n_streams: int) -> None:
        super().__init__(n_streams)
        self._codec = codec
        self._last_frames = np.zeros((n_streams, codec.frame_bytes), np.uint8)
        self._work_left = np.zeros(n_streams, np.int64)

    def _write(self, frames: Array, streams: Array, start: int) -> int:
        """Each thread takes the frames of its own streams, so this makes room by itself."""
        worthwhile = min(len(streams) * frames.shape[1] // _THREAD_BYTES, len(self.tracks))
        n_threads = threads.count(worthwhile, self.max_threads)
        waiting = [np.flatnonzero(streams % n_threads == part) for part in range(n_threads)]
        while True:
            outcomes = threads.run([partial(self._append, frames, streams, chosen) for chosen in waiting], n_threads)
            waiting = [chosen[count:] for chosen, (count, _) in zip(waiting, outcomes, strict=True)]
            if not any(map(len, waiting)):
                return len(streams)
            self._make_room(max(size for _, size in outcomes))

    def _append(self, frames: Array, streams: Array, chosen: Array) -> tuple[int, int]:
        codec, (parts, known) = self._codec, encoder.scratch_for(self._codec.grid)
        arguments = self._last_frames, self._work_left, codec.new_canvas(), codec.grid, codec.tables, parts, known
        return encoder.append_blocks(self.tracks, frames, streams, chosen, *arguments)

    def memory(self) -> list[Array]:
        return [self._last_frames, self._work_left]

    def prolong_groups(self) -> None:
        self._work_left[:] = 1 << 40

    @property
    def nbytes(self) -> int:
        return self.tracks.nbytes + self._last_frames.nbytes + self._work_left.nbytes
