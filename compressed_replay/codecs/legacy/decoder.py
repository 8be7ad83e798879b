"""The codec of the neural levels up to release 0.3.0. It only reads, so that files of then still open."""

import math
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...arrays import Array, State
from ...checks import checked, require
from ...kernels import prefix, tracks
from ..base import Codec, Track
from ..images import Geometry
from ..layout import Layout
from . import patches
from .patch_decoder import read_patches


@dataclass(eq=False)
class PatchDecoder(Codec):
    """:param grids: as in ``patches.py``. A track's codes start with its number of frames at each level."""

    kind = "patches"
    exact = False
    geometry: Geometry
    background: Array
    table: Array
    grids: Array
    ranking: Array
    code_tables: Array

    def __post_init__(self) -> None:
        self.frame_bytes = math.prod(self.geometry.shape) * self.geometry.dtype.itemsize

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
        arrays = self.background, self.table, self.grids, self.ranking, self.code_tables
        require(read_patches(requests, out, *arrays), "patch codes are invalid")

    def words(self, level: int) -> Array:
        """A level's part of the table, (codebooks, words, pixels)."""
        height, width, start, n_books, _ = self.grids[level].tolist()
        shape = n_books, self.ranking.shape[2], len(self.background) * height * width
        return self.table[start : start + math.prod(shape)].reshape(shape)

    def frames_by_level(self, track: Track) -> Sequence[int]:
        return struct.unpack_from(f"<{len(self.grids)}I", track, tracks.HEADER_BYTES)

    def sizes(self) -> Counter[str]:
        own = [self.background, self.table, self.grids, self.ranking, self.code_tables]
        return Counter(model=sum(array.nbytes for array in own))

    def state(self) -> State:
        return {
            "unit": self.geometry.unit,
            "table": self.table,
            **{name: getattr(self, name) for name in ("background", "grids", "ranking", "code_tables")},
        }

    @classmethod
    def from_state(cls, layout: Layout, state: State) -> Self:
        geometry = Geometry(layout.frame_shape, layout.dtype, float(state["unit"]))
        grids = checked(state["grids"], np.int64, None, 5)
        self = cls(
            geometry,
            checked(state["background"], geometry.image_dtype, *geometry.image_shape),
            checked(state["table"], geometry.signed_dtype, None),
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
