"""Exact codecs for frames on which tiles do not pay: zstd on short chunks, or no coding at all."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import zstandard

from ..coding import tracks
from ..coding.memory import Array
from .base import DamagedError, Decoder, State, Track, Writer, n_frames, require, trimmed

CHUNK_FRAMES = 8
_WORTH_COMPRESSING = 0.92  # Above this share of the plain size, plain frames win by their speed.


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
    """Each group is CHUNK_FRAMES frames under zstd, and its entry gives where its codes *end*.

    Frames after the last group, and a group that zstd could not shrink, are plain.
    """

    kind = "chunks"
    frame_bytes: int
    differenced: bool

    def compress(self, frames: Array) -> bytes:
        if self.differenced:  # Wrapping is intended: the decoder adds modulo 256 too.
            frames = np.concatenate([frames[:1], frames[1:] - frames[:-1]])
        return zstandard.ZstdCompressor(level=3, write_content_size=False).compress(frames.data)

    def read(self, requests: Array, segment_tracks: Sequence[Track], out: Array) -> None:
        depth, decompressor = out.shape[1], zstandard.ZstdDecompressor()
        chunks: dict[tuple[int, int], Array] = {}
        for segment, first, slot in requests[:, [tracks.SEGMENT, tracks.FIRST, tracks.SLOT]].tolist():
            track, earlier, chunks = segment_tracks[segment], chunks, {}
            require(0 <= first <= n_frames(track) - depth, "a frame lies outside its track")
            for group in range(first // CHUNK_FRAMES, (first + depth - 1) // CHUNK_FRAMES + 1):
                key, skip = (segment, group), first - group * CHUNK_FRAMES
                chunks[key] = earlier[key] if key in earlier else self._chunk(track, group, decompressor)
                frames = chunks[key][max(skip, 0) : skip + depth]
                out[slot, max(-skip, 0) :][: len(frames)] = frames

    def _chunk(self, track: Track, group: int, decompressor: zstandard.ZstdDecompressor) -> Array:
        count = min(CHUNK_FRAMES, n_frames(track) - group * CHUNK_FRAMES)
        n_groups, size = _n_groups(track), count * self.frame_bytes
        start = _group_end(track, min(group, n_groups) - 1) + max(group - n_groups, 0) * CHUNK_FRAMES * self.frame_bytes
        codes = memoryview(track)[start : _group_end(track, group) if group < n_groups else start + size]
        if len(codes) == size:
            return np.frombuffer(codes, np.uint8).reshape(count, -1)
        frames = np.empty((count, self.frame_bytes), np.uint8)
        try:
            require(decompressor.stream_reader(codes).readinto(frames) == size, "a chunk is too short")
        except zstandard.ZstdError as error:
            raise DamagedError(f"The data is damaged: {error}.") from error
        for i in range(1, count if self.differenced else 0):
            frames[i] += frames[i - 1]
        return frames

    def writer(self, n_streams: int) -> Writer:
        return _ChunkWriter(self, n_streams)

    def state(self) -> State:
        return {"differenced": self.differenced}

    @classmethod
    def from_state(cls, shape: tuple[int, ...], dtype: np.dtype[np.generic], state: State) -> Self:
        return cls(math.prod(shape) * dtype.itemsize, bool(state["differenced"]))


def _n_groups(track: Track) -> int:
    return struct.unpack_from("<q", track, tracks.N_GROUPS)[0]


def _group_end(track: Track, group: int) -> int:
    if group < 0:
        return tracks.HEADER_BYTES
    return struct.unpack_from("<I", track, len(track) - tracks.GROUP_BYTES * (group + 1) + 4)[0]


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
        return np.array([_group_end(track, _n_groups(track) - 1) for track in self.tracks])

    def finish(self, stream: int) -> bytes:
        track = tracks.resized(self.tracks[stream, None], self.tracks.shape[1] + tracks.GROUP_BYTES)[0]
        self._compress_tail(track, 1)
        return trimmed(track)

    def _compress_tail(self, track: Array, at_least: int) -> bool:
        group = _n_groups(track)
        count = min(n_frames(track) - group * CHUNK_FRAMES, CHUNK_FRAMES)
        if count >= at_least:
            start = _group_end(track, group - 1)
            plain = track[start : start + count * self._codec.frame_bytes]
            codes = np.frombuffer(bytearray(self._codec.compress(plain.reshape(count, -1))), np.uint8)
            tracks.replace_tail(track, group * CHUNK_FRAMES, start, len(plain), min(plain, codes, key=len))
        return count >= at_least


def best_fallback(frames: Array) -> tuple[Plain | Chunks, float]:
    """The codec of this module that suits a chunk of frames, and the bytes a frame it takes."""
    count, frame_bytes = frames.shape
    sizes = {codec: len(codec.compress(frames)) for codec in (Chunks(frame_bytes, False), Chunks(frame_bytes, True))}
    best = min(sizes, key=sizes.__getitem__)
    if sizes[best] > _WORTH_COMPRESSING * frames.size:
        return Plain(frame_bytes), frame_bytes
    return best, sizes[best] / count
