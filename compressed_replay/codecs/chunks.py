"""zstd on short chunks of frames, for streams that no faster codec shrinks as well.

A track's group is CHUNK_FRAMES frames under zstd, and its entry gives where its codes *end*.
Frames after the last group, and a group that zstd could not shrink, are plain.
"""

import ctypes
import threading
from dataclasses import dataclass
from typing import Self

import numpy as np
import zstandard

from ..arrays import Array, State
from ..checks import parsing, require
from ..kernels import tracks
from ..kernels.jit import helper, kernel
from ..kernels.memory import bytes_at, copy_bytes, load64, store64
from .base import Codec, Writer, header_entries
from .layout import Layout
from .plain import PlainWriter

CHUNK_FRAMES = 8
# Columns of a list of chunks: its track, its first frame, its number of them, its bytes, and its requests.
ADDRESS, FIRST, COUNT, START, END, FIRST_ROW, END_ROW = range(7)
_CACHED_BYTES = 256 << 10  # Of frames that are decompressed before any is dealt out.
_MAX_WINDOW_BYTES = 2 << 20  # The most that level 3 asks for.


class _Contexts(threading.local):
    """Making one takes longer than a small chunk does, and none may serve two threads."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES)


_contexts = _Contexts()


@dataclass(frozen=True)
class Chunks(Codec):
    """:param differenced: whether each frame but a chunk's first is stored less the one before."""

    kind = "chunks"
    slow = True
    thread_bytes = 512 << 10
    frame_bytes: int
    differenced: bool

    def compress(self, frames: Array) -> bytes:
        if self.differenced:  # Wrapping is intended: the decoder adds modulo 256 too.
            frames = np.concatenate([frames[:1], frames[1:] - frames[:-1]])
        return _contexts.compressor.compress(frames.data)

    def read(self, requests: Array, out: Array) -> None:
        chunks = np.empty((len(requests) * (out.shape[1] // CHUNK_FRAMES + 2), END_ROW + 1), np.int64)
        n_chunks = _list_chunks(requests, out.shape[1], self.frame_bytes, chunks)
        require(n_chunks >= 0, "a frame lies outside its track")
        n_at_once = min(_CACHED_BYTES // (CHUNK_FRAMES * self.frame_bytes), n_chunks) or 1
        contents = np.empty((n_at_once, CHUNK_FRAMES, self.frame_bytes), np.uint8)
        room, reader = contents.data.cast("B"), _contexts.decompressor.stream_reader
        with parsing():
            for first in range(0, n_chunks, n_at_once):
                some = chunks[first : min(first + n_at_once, n_chunks)]
                for i, (address, _, count, start, end, _, _) in enumerate(some.tolist()):
                    if (size := count * self.frame_bytes) != end - start:
                        codes, at = ctypes.string_at(address + start, end - start), i * CHUNK_FRAMES * self.frame_bytes
                        require(reader(codes).readinto(room[at : at + size]) == size, "a chunk is too short")
                _deal_chunks(some, contents, self.differenced, requests, out)

    @classmethod
    def choices(cls, layout: Layout) -> list[Self]:
        return [cls(layout.frame_bytes, differenced) for differenced in (False, True)]

    def rate(self, frames: Array) -> float:
        chunk = frames[-CHUNK_FRAMES:]
        return len(self.compress(chunk)) / len(chunk)

    def writer(self, n_streams: int) -> Writer:
        return _ChunkWriter(self, n_streams)

    @property
    def wire_number(self) -> int:
        return 2 if self.differenced else 1

    def state(self) -> State:
        return {"differenced": self.differenced}

    @classmethod
    def from_state(cls, layout: Layout, state: State) -> Self:
        return cls(layout.frame_bytes, bool(state["differenced"]))


class _ChunkWriter(PlainWriter):
    def __init__(self, codec: Chunks, n_streams: int) -> None:
        super().__init__(n_streams)
        self._codec = codec

    def append(self, frames: Array, streams: Array) -> bool:
        grew, batch = False, max(CHUNK_FRAMES, len(self.tracks))
        for start in range(0, len(streams), batch):  # In steps, so that few frames wait uncompressed.
            grew |= super().append(frames[start:], streams[start : start + batch])
            while self._compress_tails(CHUNK_FRAMES):
                grew = True
        return grew

    def coded_bytes(self) -> Array:
        return _tail_starts(self.tracks)

    def finished_sizes(self) -> Array:
        while self._compress_tails(1):
            pass
        return super().finished_sizes()

    def _compress_tails(self, at_least: int) -> bool:
        """Make a group on each track where so many frames wait. Return whether there was one."""
        firsts = CHUNK_FRAMES * header_entries(self.tracks, tracks.N_GROUPS)
        counts = header_entries(self.tracks, tracks.N_FRAMES) - firsts
        ready = np.flatnonzero(counts >= at_least).tolist()
        starts, ends = (_tail_starts(self.tracks), self._used_bytes()) if ready else (firsts, firsts)
        for stream in ready:
            count = min(counts[stream], CHUNK_FRAMES)
            end = int(starts[stream]) + int(counts[stream]) * self._codec.frame_bytes
            require(end <= ends[stream], "an open track lacks frames")  # It may be from a file.
            plain = self.tracks[stream, starts[stream] :][: count * self._codec.frame_bytes]
            codes = min(
                plain, np.frombuffer(bytearray(self._codec.compress(plain.reshape(count, -1))), np.uint8), key=len
            )
            while not _replace_tail(self.tracks[stream], firsts[stream], starts[stream], len(plain), codes):
                self._make_room(0)
        return bool(ready)


@kernel
def _replace_tail(track: Array, first_frame: int, offset: int, n_bytes: int, codes: Array) -> bool:
    """Make a group of the ``n_bytes`` at ``offset``, with ``codes`` in their place. Return whether it had room."""
    if tracks.room(track) < len(codes) - n_bytes:
        return False
    rest = tracks.end_byte(track) - offset - n_bytes
    copy_bytes(track, offset, codes, 0, len(codes))
    copy_bytes(track, offset + len(codes), track, offset + n_bytes, rest)
    tracks.add_group(track, first_frame, offset + len(codes))
    store64(track, tracks.END_BIT, 8 * (offset + len(codes) + rest))
    return True


@helper
def _chunk_start(track: Array, group: int, frame_bytes: int) -> int:
    n_coded = min(group, load64(track, tracks.N_GROUPS))
    start = tracks.group_entry(track, n_coded - 1)[1] if n_coded else tracks.HEADER_BYTES
    return start + (group - n_coded) * CHUNK_FRAMES * frame_bytes


@kernel
def _tail_starts(all_tracks: Array) -> Array:
    """For each track, where the frames after its last group start."""
    starts = np.empty(len(all_tracks), np.int64)
    for i in range(len(starts)):
        starts[i] = _chunk_start(all_tracks[i], load64(all_tracks[i], tracks.N_GROUPS), 0)
    return starts


@kernel
def _list_chunks(requests: Array, depth: int, frame_bytes: int, chunks: Array) -> int:
    """List the chunks to read, once for neighbouring requests. Return how many, or -1 if one leaves its track."""
    count = 0
    for row in range(len(requests)):
        track, first = tracks.track_of(requests, row), requests[row, tracks.FIRST]
        n_frames = load64(track, tracks.N_FRAMES)
        if not 0 <= first <= n_frames - depth:
            return -1
        for group in range(first // CHUNK_FRAMES, (first + depth - 1) // CHUNK_FRAMES + 1):
            at = count - 1 - (chunks[count - 1, FIRST] // CHUNK_FRAMES - group) if count else -1
            shared = tracks.same_track(requests, row) and 0 <= at < count
            if not (shared and chunks[at, END_ROW] == row and chunks[at, FIRST] == group * CHUNK_FRAMES):
                at, count = count, count + 1
                size, start = (
                    min(CHUNK_FRAMES, n_frames - group * CHUNK_FRAMES),
                    _chunk_start(track, group, frame_bytes),
                )
                coded = group < load64(track, tracks.N_GROUPS)
                end = tracks.group_entry(track, group)[1] if coded else start + size * frame_bytes
                if not 0 <= start < end <= tracks.end_byte(track):
                    return -1
                chunks[at, ADDRESS], chunks[at, FIRST] = requests[row, tracks.ADDRESS], group * CHUNK_FRAMES
                chunks[at, COUNT], chunks[at, START], chunks[at, END], chunks[at, FIRST_ROW] = size, start, end, row
            chunks[at, END_ROW] = row + 1
    return count


@helper
def _add(target: Array, source: Array) -> None:
    for i in range(len(target)):
        target[i] += source[i]


@kernel
def _deal_chunks(chunks: Array, contents: Array, differenced: bool, requests: Array, out: Array) -> None:
    """Serve requests from ``contents``, (chunks, CHUNK_FRAMES, frame bytes), which has those that zstd held."""
    _, depth, frame_bytes = out.shape
    for i in range(len(chunks)):
        chunk, frames, n_ready = chunks[i], contents[i], 1
        plain = chunk[END] - chunk[START] == chunk[COUNT] * frame_bytes
        for row in range(chunk[FIRST_ROW], chunk[END_ROW]):
            first = requests[row, tracks.FIRST] - chunk[FIRST]
            start, stop = max(first, 0), min(first + depth, chunk[COUNT])
            at, size = (requests[row, tracks.SLOT] * depth + start - first) * frame_bytes, (stop - start) * frame_bytes
            if plain:
                track = bytes_at(chunk[ADDRESS], chunk[END])
                copy_bytes(out, at, track, chunk[START] + start * frame_bytes, size)
                continue
            while differenced and n_ready < stop:
                _add(frames[n_ready], frames[n_ready - 1])
                n_ready += 1
            copy_bytes(out, at, frames, start * frame_bytes, size)
