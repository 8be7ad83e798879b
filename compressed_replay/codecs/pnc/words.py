"""The first channel's words: for each cell, up to 63 patches that are often seen there.

A cell's level in that channel picks a word, and level 0 the background. The network codes what the word leaves.
"""

import threading
import zlib
from collections.abc import Iterable
from typing import Self

import numpy as np

from ...arrays import Array, State
from ...checks import checked, require
from ...kernels.rans import N_SYMBOLS
from .grid import Grid

_MAX_PATCHES, _MAX_CANDIDATES = 1024, 256  # Of one cell, when its words are chosen.
_OLD_WORD_FRAMES = 4  # A refit counts each earlier word as seen this often.


class Words:
    """:param counts: uint8 (cells,): how many words each cell has.
    :param changes: uint8 (words, pixels): each word less the background, modulo 256, cell after cell.
    """

    def __init__(self, grid: Grid, background: Array, counts: Array, changes: Array) -> None:
        self.grid, self.background, self._counts, self._changes = grid, background, counts, changes
        rest = grid.patches(background[None])[0]
        starts = np.append(0, np.cumsum(counts.astype(np.int64) + 1))
        patches = np.insert(changes, starts[:-1] - np.arange(grid.n_cells), 0, axis=0)
        patches += np.repeat(rest, np.diff(starts), axis=0)
        patches *= np.repeat(grid.sources >= 0, np.diff(starts), axis=0)
        self.table = patches, starts  # As in ``clips.py``.

    @classmethod
    def none(cls, grid: Grid, background: Array) -> Self:
        return cls(grid, background, np.zeros(grid.n_cells, np.uint8), np.zeros((0, grid.n_pixels), np.uint8))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.background, self._counts, self._changes, *self.table))

    def state(self) -> State:
        background = self.background.reshape(self.grid.frame_shape)
        return {"background": background, "counts": self._counts, "changes": self._changes}

    @classmethod
    def from_state(cls, state: State) -> Self:
        background = checked(state["background"], np.uint8, *state["background"].shape)
        grid = Grid(background.shape)
        counts = checked(state["counts"], np.uint8, grid.n_cells)
        require(counts.max() < N_SYMBOLS, "a cell has too many words")
        changes = checked(state["changes"], np.uint8, int(counts.sum()), grid.n_pixels)
        return cls(grid, background.reshape(-1), counts, changes)

    def without(self, dropped: Array) -> Self:
        """With the background in place of the words at some rows of the table. The others keep their levels."""
        kept = ~np.delete(dropped, self.table[1][:-1])
        return type(self)(self.grid, self.background, self._counts, self._changes * kept[:, None])

    def refitted(
        self, histories: Iterable[tuple[Array, Array]], max_bytes: int, rng: np.random.Generator, stop: threading.Event
    ) -> Self:
        """The words that remove the most error for their size, and that deflate to at most ``max_bytes``.

        :param histories: for each cell, the patches that it showed in turn, and for how many frames each.
        """
        patches, starts = self.table
        cells = []
        for cell, (shown, durations) in enumerate(histories):
            if stop.is_set():
                return self
            cells.append(_Cell(patches[starts[cell] : starts[cell + 1]], shown, durations, rng))
        owners = np.repeat(np.arange(len(cells)), [len(cell.worths) for cell in cells])
        owners = owners[np.argsort(-np.concatenate([cell.worths for cell in cells]), kind="stable")]

        def changes_of(n_words: int) -> tuple[Array, Array]:
            counts = np.bincount(owners[:n_words], minlength=len(cells)).astype(np.uint8)
            return counts, np.concatenate(
                [cell.changes(count) for cell, count in zip(cells, counts.tolist(), strict=True)]
            )

        fits, too_many = 0, len(owners) + 1
        while too_many - fits > max(fits // 64, 1):
            middle = (fits + too_many) // 2
            small = len(zlib.compress(changes_of(middle)[1].tobytes())) <= max_bytes
            fits, too_many = (middle, too_many) if small else (fits, middle)
        return type(self)(self.grid, self.background, *changes_of(fits))


class _Cell:
    """One cell's possible words, in the order in which a greedy search takes them.

    :param known: the cell's background, then its earlier words.
    """

    def __init__(self, known: Array, shown: Array, durations: Array, rng: np.random.Generator) -> None:
        patches = np.concatenate([known, shown])
        _, firsts, kinds = np.unique(patches.view(f"V{patches.shape[1]}")[:, 0], return_index=True, return_inverse=True)
        weights = np.bincount(kinds, np.append(np.full(len(known), _OLD_WORD_FRAMES), durations))
        # The largest of (weight / exponential noise) are a weighted sample without replacement.
        order = np.argsort(rng.standard_exponential(len(weights)) / weights)[:_MAX_PATCHES]
        residuals = np.subtract(patches[firsts[order]], known[0], dtype=np.float32)
        squares, candidates = np.square(residuals).sum(axis=1), residuals[:_MAX_CANDIDATES]
        # Errors are not squared: a model is misled by many small ones more than by a few large ones.
        distances = np.sqrt((squares[: len(candidates), None] - 2 * candidates @ residuals.T + squares).clip(0))
        self._rest = errors = np.sqrt(squares)
        sizes, chosen, worths = np.count_nonzero(candidates, axis=1) + 4, [], []
        weights = weights[order].astype(np.float32)
        for _ in range(N_SYMBOLS - 1):
            gains = np.maximum(errors - distances, 0) @ weights / sizes
            if gains.max() <= 0:
                break
            chosen.append(int(gains.argmax()))
            worths.append(gains.max())
            errors = np.minimum(errors, distances[chosen[-1]])
        self.worths = np.array(worths)
        self._changes, self._distances = patches[firsts[order[chosen]]] - known[0], distances[chosen]
        places = np.full(len(firsts), -1)
        places[order] = np.arange(len(order))
        self._history = places[kinds[len(known) :]]
        self._history = self._history[self._history >= 0]

    def changes(self, count: int) -> Array:
        """The best ``count`` words. Those that follow each other in time are neighbours, so that levels move little."""
        history = np.vstack([self._rest, self._distances[:count]]).argmin(axis=0)[self._history]
        links = np.bincount(history[:-1] * (count + 1) + history[1:], minlength=(count + 1) ** 2).reshape(count + 1, -1)
        links, chain = (links + links.T).astype(float), [0]
        for _ in range(count):
            links[:, chain[-1]] = -1
            chain.append(int(links[chain[-1]].argmax()))
        return self._changes[np.array(chain[1:], int) - 1]
