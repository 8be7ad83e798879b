"""Frames as they are, one after another."""

from dataclasses import dataclass
from typing import Self

from ..arrays import Array, State
from ..checks import require
from ..kernels import tracks
from ..kernels.jit import lean_kernel
from ..kernels.memory import copy_bytes, load64, store64
from .base import Codec, Writer
from .layout import Layout


@dataclass(frozen=True)
class Plain(Codec):
    kind = "plain"
    leeway = 1.087
    wire_number = 0
    frame_bytes: int

    def read(self, requests: Array, out: Array) -> None:
        require(copy_frames(requests, out, False), "a frame lies outside its track")

    @classmethod
    def choices(cls, layout: Layout) -> list[Self]:
        return [cls(layout.frame_bytes)]

    def rate(self, frames: Array) -> float:
        return self.frame_bytes

    def writer(self, n_streams: int) -> Writer:
        return PlainWriter(n_streams)

    def state(self) -> State:
        return {}

    @classmethod
    def from_state(cls, layout: Layout, state: State) -> Self:
        return cls(layout.frame_bytes)


class Unshared(Plain):
    """For tracks on which no two steps share a frame, so that any can be overwritten in place."""

    kind = "unshared"
    overwritable = True
    writable = False

    @classmethod
    def choices(cls, layout: Layout) -> list[Self]:
        return []  # New steps are never written to it.

    @staticmethod
    def overwrite(requests: Array, frames: Array) -> None:
        """The reverse of ``read``."""
        require(copy_frames(requests, frames, True), "a frame lies outside its track")


class PlainWriter(Writer):
    def _write(self, frames: Array, streams: Array, start: int) -> int:
        return _append_frames(self.tracks, frames, streams, start)


@lean_kernel
def _append_frames(all_tracks: Array, frames: Array, streams: Array, start: int) -> int:
    frame_bytes = frames.shape[1]
    for i in range(start, len(streams)):
        track = all_tracks[streams[i]]
        if tracks.room(track) < frame_bytes:
            return i
        copy_bytes(track, tracks.end_byte(track), frames, i * frame_bytes, frame_bytes)
        store64(track, tracks.END_BIT, load64(track, tracks.END_BIT) + 8 * frame_bytes)
        store64(track, tracks.N_FRAMES, load64(track, tracks.N_FRAMES) + 1)
    return len(streams)


@lean_kernel
def copy_frames(requests: Array, stacks: Array, to_tracks: bool) -> bool:
    """Copy between tracks and ``stacks``. Return whether all the frames lay within their tracks."""
    _, depth, frame_bytes = stacks.shape
    size = depth * frame_bytes
    for row in range(len(requests)):
        track = tracks.track_of(requests, row)
        start = tracks.HEADER_BYTES + requests[row, tracks.FIRST] * frame_bytes
        if start < tracks.HEADER_BYTES or start + size > tracks.end_byte(track):
            return False
        if to_tracks:
            copy_bytes(track, start, stacks, requests[row, tracks.SLOT] * size, size)
        else:
            copy_bytes(stacks, requests[row, tracks.SLOT] * size, track, start, size)
    return True
