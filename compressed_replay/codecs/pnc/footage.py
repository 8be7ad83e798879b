"""The frames that a codec is fitted to, and batches of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...coding.memory import Array
from .grid import Grid

CLIP_FRAMES = 36  # Training takes clips to be about this long.
_MAX_SAMPLES = 256
_BACKGROUND_FRAMES = 255


class Changes(NamedTuple):
    """Patches that differ from the frame before in their clip, as differences from the background."""

    cells: Array
    patches: Array  # int16 (2, n, pixels): after the change, and before it.
    durations: Array  # For how many frames each then stays.


class Footage:
    """:param runs: of consecutive frames, uint8 (n, frame bytes)."""

    def __init__(self, grid: Grid, runs: Sequence[Array], background: Array | None) -> None:
        self.grid, self.frames = grid, np.concatenate(runs)
        self.run_lengths = np.array([len(run) for run in runs])
        self.shown: Array = np.asarray(self.frames.any(axis=1))
        self.background = self._median() if background is None else background
        self._clips = [
            clip
            for run in np.split(np.arange(len(self.frames)), self.run_lengths.cumsum()[:-1])
            for clip in np.array_split(run, max(round(len(run) / CLIP_FRAMES), 1))
        ]
        # The background comes last, so that -1 stands for it.
        self.patches = grid.patches(np.concatenate([self.frames, self.background[None]]))
        self._changes = np.concatenate([self._changes_in(clip[self.shown[clip]]) for clip in self._clips])
        if not len(self._changes):
            self._changes = np.array([[-1, -1, 0, 1]])

    def _median(self) -> Array:
        shown = np.flatnonzero(self.shown)
        if not len(shown):
            return self.frames[0].copy()
        some = self.frames[shown[:: -(-len(shown) // _BACKGROUND_FRAMES)]]
        return np.sort(some, axis=0, kind="stable")[len(some) // 2].copy()

    def changed(self, frames: Array) -> Array:
        """Which cells differ from the frame before, or at first from the background: (..., frames, cells)."""
        words = self.patches.view(np.int64)[np.insert(frames, 0, -1, axis=-1)]
        return (words[..., 1:, :, :] != words[..., :-1, :, :]).any(axis=-1)

    def _changes_in(self, frames: Array) -> Array:
        """Rows of (frame, frame before, cell, duration)."""
        cells, times = np.nonzero(self.changed(frames).T)
        ends = np.where(np.diff(cells, append=-1) == 0, np.roll(times, -1), len(frames))
        return np.stack([frames[times], np.append(-1, frames)[times], cells, ends - times], axis=1).astype(np.int32)

    def residuals(self, frames: Array, cells: Array) -> Array:
        return np.subtract(self.patches[frames, cells], self.patches[-1, cells], dtype=np.int16)

    def draw_changes(self, count: int, rng: np.random.Generator) -> Changes:
        rows = self._changes[rng.integers(len(self._changes), size=count)].T
        return Changes(rows[2].astype(np.int64), self.residuals(rows[:2], rows[2]), rows[3])

    def window_starts(self, length: int) -> Array:
        """The frames from which ``length`` frames lie in one run."""
        ends = np.repeat(self.run_lengths.cumsum(), self.run_lengths)
        return np.flatnonzero(np.arange(len(ends)) + length <= ends)

    def samples(self) -> Iterator[Array]:
        """Clips from all over the footage."""
        return (self.frames[clip] for clip in self._clips[:: -(-len(self._clips) // _MAX_SAMPLES)])
