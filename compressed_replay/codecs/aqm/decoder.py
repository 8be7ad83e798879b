"""Tracks of patch codes: the tables that read them, and writing them."""

import math
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...arrays import Array, State
from ...checks import checked, require
from ...kernels import prefix, tracks
from ..base import Codec, Track, empty_tracks, finished_sizes
from ..layout import Layout
from . import patches
from .images import Geometry
from .patch_decoder import read_patches
from .patch_encoder import write_patches

_NO_PROPOSALS = np.zeros((0, 0, 0), np.int16)


@dataclass(eq=False)
class Table:
    """What every word paints (see ``patches.py``). Only a live one is ever replaced."""

    pixels: Array
    live: bool = False


@dataclass(frozen=True)
class Usage:
    """How often a track used each symbol and each word."""

    symbols: Array
    words: Array


@dataclass(eq=False)
class PatchDecoder(Codec):
    """Reads frames at the neural levels with integer tables: no network runs when sampling.

    :param grids: as in ``patches.py``. A level with no codebooks cannot be written.
    """

    kind = "patches"
    exact = False
    geometry: Geometry
    background: Array
    table: Table
    grids: Array
    ranking: Array
    code_tables: Array

    def __post_init__(self) -> None:
        self.frame_bytes = math.prod(self.geometry.shape) * self.geometry.dtype.itemsize

    @classmethod
    def untuned(cls, geometry: Geometry, background: Array, table: Table, grids: Array, n_words: int) -> Self:
        """With codes that favour no symbol."""
        ranking = np.tile(np.arange(n_words, dtype=np.int16), (len(grids), grids[:, patches.N_BOOKS].max(), 1))
        plain = prefix.learn_table(np.zeros(prefix.N_SYMBOLS, np.int32))
        return cls(geometry, background, table, grids, ranking, np.tile(plain, (patches.N_TABLES, 1)))

    def tuned(self, usage: Usage) -> Self:
        """A copy whose codes suit this usage."""
        ranking = np.argsort(-usage.words, axis=2, kind="stable").astype(np.int16)
        by_rank = np.take_along_axis(usage.words, ranking, axis=2).sum(axis=(0, 1))
        symbols = usage.symbols.copy()
        symbols[patches.WORD_TABLE, :32] = np.bincount(_plain_bits(len(by_rank)), by_rank + 0.25, minlength=32)
        return replace(self, ranking=ranking, code_tables=np.stack([prefix.learn_table(row) for row in symbols]))

    def read(self, requests: Array, out: Array) -> None:
        if self.background.dtype == np.uint8:
            self._read_images(requests, out)
            return
        local = requests.copy()
        local[:, tracks.SLOT] = np.arange(len(local))
        images = np.empty((len(local), out.shape[1], self.background.size), np.int32)
        self._read_images(local, images.view(np.uint8))
        out[requests[:, tracks.SLOT]] = self.geometry.frames(images).reshape(len(local), *out.shape[1:])

    def _read_images(self, requests: Array, out: Array) -> None:
        arrays = self.background, self.table.pixels, self.grids, self.ranking, self.code_tables
        require(read_patches(requests, out, *arrays), "patch codes are invalid")

    def write(self, images: Array, levels: Array, proposals: Array = _NO_PROPOSALS) -> tuple[Array, Usage]:
        """A track of images; see ``write_patches``."""
        codes = np.stack([prefix.codes_of(table) for table in self.code_tables])
        ranks = np.argsort(self.ranking, axis=2)
        plain_bits = _plain_bits(ranks.shape[2])
        word_bits = ((codes[patches.WORD_TABLE, plain_bits] & 255) + plain_bits)[ranks[levels[0]]]
        columns = self.words(levels[0]).transpose(0, 2, 1)[: 0 if len(proposals) else None]
        search = np.ascontiguousarray(columns, np.float32), word_bits.astype(np.float32)
        arrays = self.background, self.table.pixels, self.grids, ranks, codes
        size = images.size // 8 + (1 << 16)
        while True:
            room, usage = empty_tracks(1, size), Usage(np.zeros_like(codes), np.zeros(ranks.shape, np.int64))
            if write_patches(room[0], images, levels, proposals, *search, *arrays, usage.symbols, usage.words):
                sizes = finished_sizes(room)
                track = np.empty(sizes[0], np.uint8)
                tracks.copy_tracks(room, np.arange(1), sizes, track)
                return track, usage
            size *= 8

    def words(self, level: int) -> Array:
        """A level's part of the table, (codebooks, words, pixels)."""
        height, width, start, n_books, _ = self.grids[level].tolist()
        shape = n_books, self.ranking.shape[2], len(self.background) * height * width
        return self.table.pixels[start : start + math.prod(shape)].reshape(shape)

    def frames_by_level(self, track: Track) -> Sequence[int]:
        return struct.unpack_from(f"<{len(self.grids)}I", track, tracks.HEADER_BYTES)

    def sizes(self) -> Counter[str]:
        own = [self.background, self.grids, self.ranking, self.code_tables]
        table_bytes = 0 if self.table.live else self.table.pixels.nbytes  # The model counts a live one.
        return Counter(model=sum(array.nbytes for array in own) + table_bytes)

    def state(self) -> State:
        return {
            "unit": self.geometry.unit,
            "table": self.table.pixels,
            "live": self.table.live,
            **{name: getattr(self, name) for name in ("background", "grids", "ranking", "code_tables")},
        }

    @classmethod
    def from_state(cls, layout: Layout, state: State) -> Self:
        geometry = Geometry(layout.frame_shape, layout.dtype, float(state["unit"]))
        grids = checked(state["grids"], np.int64, None, 5)
        self = cls(
            geometry,
            checked(state["background"], geometry.image_dtype, *geometry.image_shape),
            Table(checked(state["table"], geometry.table_dtype, None), bool(state["live"])),
            grids,
            checked(state["ranking"], np.int16, len(grids), None, None),
            checked(state["code_tables"], np.uint16, patches.N_TABLES, prefix.TABLE_SIZE),
        )
        self.check()
        return self

    def check(self) -> None:
        """Check all that the kernels trust."""
        grids, (_, n_books, n_words) = self.grids, self.ranking.shape
        sides = grids[:, [patches.HEIGHT, patches.WIDTH]]
        sound = (
            1 < len(grids) <= patches.MAX_LEVELS + 1 and grids.min() >= 0 and sides.min() > 0 and sides.max() <= 2048
        )
        sound = sound and grids[:, patches.STEP].min() > 0 and 0 < grids[:, patches.N_BOOKS].max() == n_books
        sound = sound and n_words > 0 and (np.sort(self.ranking, axis=2) == np.arange(n_words)).all()
        require(sound, "a neural level's grid is impossible")
        for level in range(len(grids)):
            self.words(level)  # Raises unless the table is long enough.


def _plain_bits(n_values: int) -> Array:
    """For each value, the number of plain bits in its code, which is also its symbol."""
    return np.frexp(np.arange(1, n_values + 1))[1] - 1


def patch_decoder_of(codec: Codec) -> PatchDecoder | None:
    return codec if isinstance(codec, PatchDecoder) else None
