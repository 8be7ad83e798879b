"""An exact codec for vectors of which many entries stay the same. It is read almost as fast as plain frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..arrays import Array
from ..kernels import tracks
from . import sparse_kernels as sparse
from .base import Decoder, State, Track, Writer, require


@dataclass(frozen=True)
class Sparse(Decoder):
    """Laid out as ``coding.sparse`` says."""

    kind = "sparse"
    frame_bytes: int
    word_bytes: int

    @classmethod
    def choices(cls, frame_bytes: int) -> list[Self]:
        sizes = [size for size in sparse.WORD_SIZES if frame_bytes % size == 0]
        return [cls(frame_bytes, size) for size in sizes if frame_bytes <= size * sparse.MAX_WORDS]

    def rate(self, frames: Array) -> float:
        """The bytes a frame that it would take for groups like these frames."""
        words = frames.view(f"u{self.word_bytes}")
        n_differing = np.count_nonzero(words[1:] != words[0]) / (len(words) - 1) if len(words) > 1 else words.size
        other_bytes = -(-words.shape[1] // 8) + self.word_bytes * n_differing
        first_bytes = tracks.GROUP_BYTES + sparse.COUNTS_BYTES + self.frame_bytes
        return float(first_bytes + (sparse.GROUP_FRAMES - 1) * other_bytes) / sparse.GROUP_FRAMES

    def read(self, requests: Array, segment_tracks: Sequence[Track], out: Array) -> None:
        require(sparse.read_sparse(requests, out, self.word_bytes), "sparse codes are invalid")

    def writer(self, n_streams: int) -> Writer:
        return _SparseWriter(self, n_streams)

    def state(self) -> State:
        return {"word_bytes": self.word_bytes}

    @classmethod
    def from_state(cls, shape: tuple[int, ...], dtype: np.dtype[np.generic], state: State) -> Self:
        self = cls(math.prod(shape) * dtype.itemsize, int(state["word_bytes"]))
        require(self in cls.choices(self.frame_bytes), "a frame is not a whole number of words")
        return self


class _SparseWriter(Writer):
    def __init__(self, codec: Sparse, n_streams: int) -> None:
        super().__init__(n_streams)
        self._word_bytes = codec.word_bytes

    def append(self, frames: Array, streams: Array) -> bool:
        done, grew = 0, False
        while (done := sparse.append_sparse(self.tracks, frames, streams, done, self._word_bytes)) < len(streams):
            self._grow(2 * frames.shape[1])
            grew = True
        return grew
