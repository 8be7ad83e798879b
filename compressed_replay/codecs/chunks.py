"""Exact codecs for frames on which tiles do not pay: zstd on short chunks, or no coding at all."""

import math
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import zstandard

from ..arrays import Array
from ..kernels import tracks
from .base import Decoder, State, Track, Writer, n_frames, parsing, require, trimmed
from .chunk_kernels import CHUNK_FRAMES, deal_chunks, list_chunks, tail_starts

_CACHED_BYTES = 256 << 10  # Of frames that are decompressed before any is dealt out.
_MAX_WINDOW_BYTES = 2 << 20  # The most that level 3 asks for.


class _Contexts(threading.local):
    """Making one takes longer than a small chunk does, and none may serve two threads."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES)


_contexts = _Contexts()


@dataclass(frozen=True)
class Plain(Decoder):
    """Frames as they are."""

    kind = "plain"
    frame_bytes: int

    def read(self, requests: Array, segment_tracks: Sequence[Track], out: Array) -> None:
        require(tracks.read_raw(requests, out), "a frame lies outside its track")

    def writer(self, n_streams: int) -> Writer:
        return _PlainWriter(n_streams)

    def state(self) -> State:
        return {}

    @classmethod
    def from_state(cls, shape: tuple[int, ...], dtype: np.dtype[np.generic], state: State) -> Self:
        return cls(math.prod(shape) * dtype.itemsize)


class _PlainWriter(Writer):
    def append(self, frames: Array, streams: Array) -> bool:
        done, grew = 0, False
        while (done := tracks.append_raw(self.tracks, frames, streams, done)) < len(streams):
            self._grow(frames.shape[1])
            grew = True
        return grew


@dataclass(frozen=True)
class Chunks(Decoder):
    """zstd on a few frames at a time, laid out as ``coding.chunks`` says."""

    kind = "chunks"
    frame_bytes: int
    differenced: bool

    def compress(self, frames: Array) -> bytes:
        if self.differenced:  # Wrapping is intended: the decoder adds modulo 256 too.
            frames = np.concatenate([frames[:1], frames[1:] - frames[:-1]])
        return _contexts.compressor.compress(frames.data)

    def read(self, requests: Array, segment_tracks: Sequence[Track], out: Array) -> None:
        chunks, sound = list_chunks(requests, out.shape[1], self.frame_bytes)
        require(sound, "a frame lies outside its track")
        n_at_once = min(_CACHED_BYTES // (CHUNK_FRAMES * self.frame_bytes), len(chunks)) or 1
        contents = np.empty((n_at_once, CHUNK_FRAMES, self.frame_bytes), np.uint8)
        room, reader = contents.data.cast("B"), _contexts.decompressor.stream_reader
        with parsing():
            for first in range(0, len(chunks), n_at_once):
                some = chunks[first : first + n_at_once]
                for i, (segment, _, count, start, end, _, _) in enumerate(some.tolist()):
                    if (size := count * self.frame_bytes) != end - start:
                        codes, at = memoryview(segment_tracks[segment])[start:end], i * CHUNK_FRAMES * self.frame_bytes
                        require(reader(codes).readinto(room[at : at + size]) == size, "a chunk is too short")
                deal_chunks(some, contents, self.differenced, requests, out)

    def writer(self, n_streams: int) -> Writer:
        return _ChunkWriter(self, n_streams)

    def state(self) -> State:
        return {"differenced": self.differenced}

    @classmethod
    def from_state(cls, shape: tuple[int, ...], dtype: np.dtype[np.generic], state: State) -> Self:
        return cls(math.prod(shape) * dtype.itemsize, bool(state["differenced"]))


def _n_groups(track: Track) -> int:
    return struct.unpack_from("<q", track, tracks.N_GROUPS)[0]


class _ChunkWriter(_PlainWriter):
    def __init__(self, codec: Chunks, n_streams: int) -> None:
        super().__init__(n_streams)
        self._codec = codec

    def append(self, frames: Array, streams: Array) -> bool:
        grew = False
        for start in range(0, len(streams), CHUNK_FRAMES):  # In steps, so that few frames wait uncompressed.
            batch = streams[start : start + CHUNK_FRAMES]
            grew |= super().append(frames[start:], batch)
            for stream in set(batch.tolist()):
                grew |= self._compress_tail(self.tracks[stream], CHUNK_FRAMES)
        return grew

    def coded_bytes(self) -> Array:
        return tail_starts(self.tracks)

    def finish(self, stream: int) -> bytes:
        track = tracks.resized(self.tracks[stream, None], self.tracks.shape[1] + tracks.GROUP_BYTES)[0]
        self._compress_tail(track, 1)
        return trimmed(track)

    def _compress_tail(self, track: Array, at_least: int) -> bool:
        group = _n_groups(track)
        count = min(n_frames(track) - group * CHUNK_FRAMES, CHUNK_FRAMES)
        if count >= at_least:
            start = int(tail_starts(track[None])[0])
            plain = track[start : start + count * self._codec.frame_bytes]
            codes = np.frombuffer(bytearray(self._codec.compress(plain.reshape(count, -1))), np.uint8)
            tracks.replace_tail(track, group * CHUNK_FRAMES, start, len(plain), min(plain, codes, key=len))
        return count >= at_least
