"""Vectors as the words in which they differ from a key frame. They are read almost as fast as plain frames.

A track's group is GROUP_FRAMES frames: a uint16 for each but the first, its number of differing
words; the first frame, plain; and for each other a bit for every word, then those whose bits are set.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..arrays import Array, State
from ..checks import require
from ..kernels import tracks
from ..kernels.jit import helper, lean_kernel
from ..kernels.memory import bit_length, copy_bytes, load8, load16, load32, load64, store8, store16, store32, store64
from .base import Codec, Writer, n_frames
from .layout import Layout

GROUP_FRAMES = 16
MAX_WORDS = (1 << 16) - 1
COUNTS_BYTES = 2 * (GROUP_FRAMES - 1)
WORD_SIZES = 8, 4, 1


@dataclass(frozen=True)
class Sparse(Codec):
    kind = "sparse"
    leeway = 1.25
    frame_bytes: int
    word_bytes: int

    @classmethod
    def choices(cls, layout: Layout) -> list[Self]:
        size = layout.frame_bytes
        word_sizes = [each for each in WORD_SIZES if size % each == 0 and size <= each * MAX_WORDS]
        return [cls(size, each) for each in word_sizes if layout.is_vector]

    def rate(self, frames: Array) -> float:
        words = frames.view(f"u{self.word_bytes}")
        n_differing = np.count_nonzero(words[1:] != words[0]) / (len(words) - 1) if len(words) > 1 else words.size
        other_bytes = -(-words.shape[1] // 8) + self.word_bytes * n_differing
        first_bytes = tracks.GROUP_BYTES + COUNTS_BYTES + self.frame_bytes
        return float(first_bytes + (GROUP_FRAMES - 1) * other_bytes) / GROUP_FRAMES

    def read(self, requests: Array, out: Array) -> None:
        require(read_sparse(requests, out, self.word_bytes), "sparse codes are invalid")

    def writer(self, n_streams: int) -> Writer:
        return _SparseWriter(self, n_streams)

    def state(self) -> State:
        return {"word_bytes": self.word_bytes}

    @classmethod
    def from_state(cls, layout: Layout, state: State) -> Self:
        self = cls(layout.frame_bytes, int(state["word_bytes"]))
        require(self in cls.choices(layout), "a frame is not a whole number of words")
        return self


class _SparseWriter(Writer):
    def __init__(self, codec: Sparse, n_streams: int) -> None:
        super().__init__(n_streams)
        self._codec = codec

    def _write(self, frames: Array, streams: Array, start: int) -> int:
        return append_sparse(self.tracks, frames, streams, start, self._codec.word_bytes)

    def check(self) -> None:
        """A new frame goes to the group of the last, whose bounds the decoder checks."""
        for track in self.tracks:
            if count := n_frames(track):
                self._codec.decode(track, count - 1)


@helper
def _load(data: Array, at: int, word_bytes: int) -> int:
    return load64(data, at) if word_bytes == 8 else load32(data, at) if word_bytes == 4 else load8(data, at)


@helper
def _store(data: Array, at: int, word_bytes: int, word: int) -> None:
    if word_bytes == 8:
        store64(data, at, word)
    elif word_bytes == 4:
        store32(data, at, word)
    else:
        store8(data, at, word)


@lean_kernel
def append_sparse(all_tracks: Array, frames: Array, streams: Array, start: int, word_bytes: int) -> int:
    """Append ``frames[i]`` to track ``streams[i]`` from ``start`` on. Return where room ran out."""
    frame_bytes = frames.shape[1]
    n_words = frame_bytes // word_bytes
    mask_bytes = n_words + 7 >> 3
    for i in range(start, len(streams)):
        track = all_tracks[streams[i]]
        if tracks.room(track) < COUNTS_BYTES + mask_bytes + frame_bytes:
            return i
        number, at = load64(track, tracks.N_FRAMES), tracks.end_byte(track)
        if number % GROUP_FRAMES == 0:
            tracks.add_group(track, number, at)
            copy_bytes(track, at + COUNTS_BYTES, frames, i * frame_bytes, frame_bytes)
            end = at + COUNTS_BYTES + frame_bytes
        else:
            group_at, end, bits = tracks.group_entry(track, number // GROUP_FRAMES)[1], at + mask_bytes, 0
            for j in range(n_words):
                word = _load(frames, i * frame_bytes + j * word_bytes, word_bytes)
                differs = word != _load(track, group_at + COUNTS_BYTES + j * word_bytes, word_bytes)
                bits = (bits if j & 7 else 0) | differs << (j & 7)
                store8(track, at + (j >> 3), bits)
                _store(track, end, word_bytes, word)
                end += differs * word_bytes
            store16(track, group_at + 2 * (number % GROUP_FRAMES - 1), (end - at - mask_bytes) // word_bytes)
        store64(track, tracks.END_BIT, 8 * end)
        store64(track, tracks.N_FRAMES, number + 1)
    return len(streams)


@helper
def _read_frame(track: Array, number: int, out: Array, out_at: int, word_bytes: int) -> bool:
    frame_bytes, end = out.shape[2], tracks.end_byte(track)
    n_words, group_at = frame_bytes // word_bytes, tracks.group_entry(track, number // GROUP_FRAMES)[1]
    mask_bytes, at = n_words + 7 >> 3, group_at + COUNTS_BYTES + frame_bytes
    if at > end:
        return False
    copy_bytes(out, out_at, track, at - frame_bytes, frame_bytes)
    if number % GROUP_FRAMES == 0:
        return True
    for earlier in range(number % GROUP_FRAMES - 1):
        at += mask_bytes + word_bytes * load16(track, group_at + 2 * earlier)
    word_at = at + mask_bytes
    if word_at > end:
        return False
    for first in range(0, n_words, 32):
        bits = load32(track, at + (first >> 3)) & (1 << min(n_words - first, 32)) - 1
        while bits:
            if word_at >= end:
                return False
            to = out_at + (first + bit_length(bits & -bits) - 1) * word_bytes
            _store(out, to, word_bytes, _load(track, word_at, word_bytes))
            bits, word_at = bits & bits - 1, word_at + word_bytes
    return True


@lean_kernel
def read_sparse(requests: Array, out: Array, word_bytes: int) -> bool:
    """Serve requests into ``out``, (slots, depth, frame bytes). Return whether the codes were sound."""
    _, depth, frame_bytes = out.shape
    for row in range(len(requests)):
        track = tracks.track_of(requests, row)
        n_copied = tracks.begin_request(requests, row, track, out)
        if n_copied < 0:
            return False
        for i in range(n_copied, depth):
            out_at = (requests[row, tracks.SLOT] * depth + i) * frame_bytes
            if not _read_frame(track, requests[row, tracks.FIRST] + i, out, out_at, word_bytes):
                return False
    return True
