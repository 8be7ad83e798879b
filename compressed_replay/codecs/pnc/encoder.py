"""The half of a progressive codec that a sender needs. It runs no torch."""

import zlib
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from ...arrays import Array, State
from ...checks import DamagedError, checked, parsing, require
from ...kernels import rans
from . import clip_encoder, clips
from .network import Network, from_8_bits, to_8_bits
from .words import Words

_PRIOR_COUNTS = 16  # How many symbols' worth of its neighbours' statistics a table starts with.


class ProgressiveEncoder:
    """Immutable, so threads can share one. Build it with ``from_state``."""

    def __init__(self, state: State) -> None:
        with parsing():
            self.words = Words.from_state(state["words"])
            self.grid = self.words.grid
            logs = checked(state["tables"], np.uint8, None, clips.N_TABLES, rans.N_SYMBOLS)
            sound = 1 <= len(logs) <= clips.MAX_CHANNELS and logs.max() <= rans.MAX_LOG_WEIGHT
            require(sound, "the entropy tables are impossible")
            *weights, biases = (from_8_bits(matrix) for matrix in state["matrices"])
            self.n_features: int = weights[-1].shape[1]
            floats = {"weights": weights, "biases": biases.ravel()}
            self.network = Network.from_state(floats, self.grid.n_pixels, self.n_features)
            has_words = len(self.words.table[0]) > self.grid.n_cells
            require(self.n_features and has_words <= len(logs) - self.n_features <= 1, "the channels do not add up")
            self._matrices = [
                {name: matrix[name].copy() for name in ("multiples", "steps")} for matrix in state["matrices"]
            ]
        self._logs, self.tables = logs, rans.tables_of(logs)
        content = [self.words.table[0], logs, *(matrix["multiples"] for matrix in self._matrices)]
        self._tag = zlib.crc32(b"".join(array.tobytes() for array in content)) & 0xFFFF

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Build an encoder from ``ProgressiveCodec.encoder_state()``, which may come from anywhere."""
        return cls(state)

    @classmethod
    def tuned(cls, words: Words, network: Network, n_channels: int, samples: Iterable[tuple[Array, Words]]) -> Self:
        """An encoder with the network's weights in 8 bits, and tables that suit clips coded with given words."""
        shape = n_channels, clips.N_TABLES, rans.N_SYMBOLS
        matrices = [to_8_bits(matrix) for matrix in (*network.weights, network.biases[:, None])]
        plain = cls({"words": words.state(), "matrices": matrices, "tables": np.zeros(shape, np.uint8)})
        counts = np.zeros(shape)
        for sample in samples:
            counts += np.bincount(np.concatenate(plain.symbols(*sample)[1]), minlength=counts.size).reshape(shape)
        return cls({**plain.state(), "tables": rans.log_weights(_smoothed(counts))})

    @property
    def n_channels(self) -> int:
        return len(self.tables)

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.grid.frame_shape

    @property
    def nbytes(self) -> int:
        arrays = [self._logs, self.tables, self.grid.sources, self.grid.strips]
        arrays += [array for matrix in self._matrices for array in matrix.values()]
        return self.words.nbytes + self.network.nbytes + sum(array.nbytes for array in arrays)

    def state(self) -> State:
        return {"words": self.words.state(), "matrices": self._matrices, "tables": self._logs}

    def encode(self, clip: Any) -> bytes:
        """Code consecutive frames, uint8 (1 to 4,096, *frame_shape), the most important bytes first."""
        blank, channels = self.symbols(self.grid.flat(clip), self.words)
        streams = [clip_encoder.channel_of(entries, self.tables) for entries in channels]
        return b"".join([clip_encoder.header_of(self._tag, blank).data, *(stream.data for stream in streams)])

    def symbols(self, frames: Array, words: Words) -> tuple[Array, list[Array]]:
        """Which frames are all zero, and each channel's entries."""
        if not 1 <= len(frames) <= clips.MAX_FRAMES:
            raise ValueError(f"A clip has from 1 to {clips.MAX_FRAMES:,} frames, not {len(frames):,}.")
        arrays = words.background, self.grid.strips, words.table, self.network.layers
        blank = np.zeros(len(frames), np.bool_)
        levels = clip_encoder.analyse(frames, *arrays, self.n_channels, blank)
        cells = levels.view(np.int64)[..., 0]
        return blank, [clip_encoder.entries_of(cells, channel) for channel in range(self.n_channels)]

    def channel_ends(self, data: bytes) -> list[int]:
        """The offset at which each channel ends, for those that are whole in this prefix of a clip."""
        _, ends = outline(data, self.n_channels)
        if int.from_bytes(data[: clips.TAG_BYTES], "little") != self._tag:
            raise DamagedError("The clip was written by another codec, or is damaged.")
        require(len(ends) < self.n_channels or ends[-1] == len(data), "bytes follow a clip's last channel")
        return ends


def outline(data: bytes, n_channels: int = 0) -> tuple[int, list[int]]:
    """A clip's number of frames, and the ends of those of its first channels that are whole."""
    spans = np.zeros((n_channels, 2), np.int64)
    count, n_whole = clips.outline(as_array(data), spans)
    require(count, "a clip's header is cut or impossible")
    return count, spans[:n_whole, 1].tolist()


def as_array(data: bytes) -> Array:
    """A writable copy, so that kernels are compiled for one type of array."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"A coded clip is bytes, not {type(data).__name__}.")
    return np.frombuffer(bytearray(data), np.uint8)


def _smoothed(counts: Array) -> Array:
    """Let each table lean on its channel's other gap tables, or on those for the same class of level."""
    gaps, levels = np.split(counts, [clips.N_GAP_TABLES], axis=1)
    levels = levels.reshape(len(counts), clips.N_SITUATIONS, clips.N_CLASSES, -1)
    parts = []
    for part, floor in ((gaps, 1.0), (levels, 0.01)):
        pooled = part.sum(axis=1, keepdims=True) + floor
        leaning = part + _PRIOR_COUNTS * pooled / pooled.sum(axis=-1, keepdims=True)
        parts.append(leaning.reshape(len(counts), -1, rans.N_SYMBOLS))
    return np.concatenate(parts, axis=1)
