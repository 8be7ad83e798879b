"""The frames that a codec is fitted to, and batches of them."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...arrays import Array
from .clip_encoder import choose_words
from .grid import Grid
from .words import Words

CLIP_FRAMES = 36  # Training takes clips to be about this long.
_MAX_SAMPLES = 256
_BACKGROUND_FRAMES = 255
_N_FOLDS, _OWN_SHARE = 4, 0.8
_PART_CHANGES = 1 << 14


class Changes(NamedTuple):
    """Patches that differ from the frame before in their clip, less their words."""

    patches: Array  # (2, n, pixels): after the change, and before it.
    durations: Array  # For how many frames each then stays.


class Footage:
    """Frames, and what the words leave of them.

    :param runs: of consecutive frames, uint8 (n, frame bytes).
    :param words: those to begin with. By default none, on the median frame as the background.
    """

    def __init__(self, grid: Grid, runs: Sequence[Array], words: Words | None) -> None:
        self.grid, self.frames = grid, np.concatenate(runs)
        self.run_lengths = np.array([len(run) for run in runs])
        self.shown: Array = np.asarray(self.frames.any(axis=1))
        self._clips = [
            clip
            for run in np.split(np.arange(len(self.frames)), self.run_lengths.cumsum()[:-1])
            for clip in np.array_split(run, max(round(len(run) / CLIP_FRAMES), 1))
        ]
        self._folds = np.unique(np.arange(_N_FOLDS + 1) * len(self._clips) // _N_FOLDS).tolist()
        words = words or Words.none(grid, self._median())
        # The background comes last, so that -1 stands for it.
        self._patches = grid.patches(np.concatenate([self.frames, words.background[None]]))
        self._changes = np.concatenate([self._changes_in(clip[self.shown[clip]]) for clip in self._clips])
        self._use(words)

    def _median(self) -> Array:
        shown = np.flatnonzero(self.shown)
        if not len(shown):
            return self.frames[0].copy()
        some = self.frames[shown[:: -(-len(shown) // _BACKGROUND_FRAMES)]]
        return np.sort(some, axis=0, kind="stable")[len(some) // 2].copy()

    def changed(self, frames: Array) -> Array:
        """Which cells differ from the frame before, or at first from the background: (..., frames, cells)."""
        strips = self._patches.view(np.int64)[np.insert(frames, 0, -1, axis=-1)]
        return (strips[..., 1:, :, :] != strips[..., :-1, :, :]).any(axis=-1)

    def _changes_in(self, frames: Array) -> Array:
        """Rows of (frame, frame before, cell, duration)."""
        cells, times = np.nonzero(self.changed(frames).T)
        ends = np.where(np.diff(cells, append=-1) == 0, np.roll(times, -1), len(frames))
        return np.stack([frames[times], np.append(-1, frames)[times], cells, ends - times], axis=1).astype(np.int32)

    def fit_words(self, max_bytes: int, rng: np.random.Generator, stop: threading.Event) -> None:
        frames, _, cells, durations = self._changes[np.argsort(self._changes[:, 2], kind="stable")].T
        spans = itertools.pairwise(np.searchsorted(cells, np.arange(self.grid.n_cells + 1)))
        histories = ((self._patches[frames[a:b], cell], durations[a:b]) for cell, (a, b) in enumerate(spans))
        self._use(self.words.refitted(histories, max_bytes, rng, stop))

    def _use(self, words: Words) -> None:
        """Words fit the frames that they came from better than they will fit later ones. To train the network
        and the tables for later frames, each part of the footage does without the words that hardly any other uses.
        """
        self.words, self._chosen = words, choose_words(self._patches, words.table)
        parts = [np.concatenate(self._clips[a:b]) for a, b in itertools.pairwise(self._folds)]
        uses = np.stack([np.bincount(self._chosen[part].ravel(), minlength=len(words.table[0])) for part in parts])
        own = (uses > _OWN_SHARE * uses.sum(axis=0)) & (len(parts) > 1)
        self._fold_words = [words.without(dropped) for dropped in own]
        for part, others in zip(parts, self._fold_words, strict=True):
            self._chosen[part] = choose_words(self._patches[part], others.table)
        parts = np.array_split(self._changes, len(self._changes) // _PART_CHANGES + 1)
        left = [part[self.residuals(part.T[:2], part[:, 2]).any(axis=(0, 2))] for part in parts]
        # Training needs something to draw, even if the words leave nothing.
        self._left = np.concatenate([*left, np.array([[-1, -1, 0, 1]], np.int32)])

    def word_patches(self, frames: Array, cells: Array) -> Array:
        return self.words.table[0][self._chosen[frames, cells]]

    def residuals(self, frames: Array, cells: Array) -> Array:
        return np.subtract(self._patches[frames, cells], self.word_patches(frames, cells), dtype=np.int16)

    def draw_changes(self, count: int, rng: np.random.Generator) -> Changes:
        rows = self._left[rng.integers(len(self._left), size=count)].T
        return Changes(self.residuals(rows[:2], rows[2]), rows[3])

    def window_starts(self, length: int) -> Array:
        """The frames from which ``length`` frames lie in one run."""
        ends = np.repeat(self.run_lengths.cumsum(), self.run_lengths)
        return np.flatnonzero(np.arange(len(ends)) + length <= ends)

    def samples(self) -> Iterator[tuple[Array, Words]]:
        """Clips from all over the footage, each with the words to try it with."""
        for (first, end), words in zip(itertools.pairwise(self._folds), self._fold_words, strict=True):
            for clip in self._clips[first : end : -(-len(self._clips) // _MAX_SAMPLES)]:
                yield self.frames[clip], words
