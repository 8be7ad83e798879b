"""What a probe sees of a frame: its pixels, or the output of an encoder."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from probes import kernels
from probes.cache import Arrays
from probes.recording import Recording

Rows = NDArray[np.int64]

BACKGROUND_FRAMES = 1001


class Features(NamedTuple):
    """A sparse matrix, laid out as in ``probes.kernels``: a row a frame, and a last column of ones for the bias."""

    starts: NDArray[np.int64]
    columns: NDArray[np.uint32]
    values: NDArray[np.float32]

    @classmethod
    def from_dense(cls, matrix: NDArray[np.float32]) -> Features:
        matrix = np.column_stack([matrix, np.ones(len(matrix))]).astype(np.float32)
        starts = np.concatenate([[0], np.count_nonzero(matrix, axis=1).cumsum()])
        return cls(starts, np.nonzero(matrix)[1].astype(np.uint32), matrix[matrix != 0])


class View(Protocol):
    """A way to turn frames into features."""

    @property
    def name(self) -> str:
        """What reports call it."""

    def key(self, recording: Recording) -> object:
        """What tells this view of these frames from others in a cache."""

    def fit(self, recording: Recording, rows: Rows) -> Arrays:
        """Whatever ``features`` needs to know of the training frames, and ``copies``: the inputs in each column."""

    def features(self, fitted: Arrays, recording: Recording, rows: Rows) -> Features:
        """The features of these rows' frames."""


@dataclass(frozen=True)
class Pixels:
    """Pixels in [0, 1], less the median training frame.

    Pixels that never change in training are dropped. Pixels that always change together would learn equal weights,
    so they share a column.
    """

    name: str = "pixels"

    def key(self, recording: Recording) -> object:
        return "pixels"

    def fit(self, recording: Recording, rows: Rows) -> Arrays:
        flat = recording.frames.reshape(len(recording.frames), -1)
        sample = flat[rows[np.linspace(0, len(rows) - 1, BACKGROUND_FRAMES).astype(int)]]
        background = np.sort(sample, axis=0, kind="stable")[BACKGROUND_FRAMES // 2].copy()
        salts = np.random.default_rng(0).integers(2**63, size=len(rows))
        hashes = kernels.hash_pixels(flat, rows, background, salts)
        changing = hashes != 0
        _, first_pixels, groups = np.unique(hashes[changing], return_index=True, return_inverse=True)
        pixel_columns = np.full(len(background), -1)
        # Columns in screen order keep a sprite's weights together in memory.
        pixel_columns[changing] = np.argsort(np.argsort(first_pixels))[groups]
        copies = np.append(np.bincount(pixel_columns[changing]), 1)
        return {"background": background, "pixel_columns": pixel_columns, "copies": copies}

    def features(self, fitted: Arrays, recording: Recording, rows: Rows) -> Features:
        flat = recording.frames.reshape(len(recording.frames), -1)
        return Features(*kernels.pool_pixels(flat, rows, fitted["background"], fitted["pixel_columns"]))
