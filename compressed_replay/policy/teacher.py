"""A field's model: when it is made, what it learns from, and when it is given up."""

import math
from typing import Any

import numpy as np

from ..arrays import Array, State
from ..checks import require
from ..codecs.aqm.config import Config, Criterion
from ..codecs.aqm.sizes import size_for
from ..codecs.aqm.trainer import Trainer
from ..codecs.images import MAX_VALUE, Geometry, planes_of
from ..codecs.layout import Layout
from ..codecs.patches import PatchGrid
from ..storage.pages import Pages, Source
from . import samples
from .recodings import rounding_step

_STEPS_AN_UPDATE = 16  # At the full pace. Frames of many patches get fewer.
_PATCHES_AN_UPDATE = 10_000
_MOST_WARM_UP_UPDATES = 2048
_FIRST_FRAMES = 16  # That the units and the first price are judged by.
_RESTING_SLOWDOWN = 16
_OBJECT_BYTES = 12 << 10  # The Python objects around a model's arrays, rounded up.
_BUDGET_SHARE, _MOST_BUDGET_SHARE = 1 / 3, 1 / 2  # For the model; where even the smallest takes more, there is none.
_FRAMES_SHARE = 1 / 32  # Of the plain frames of a full store.
_REST = 3  # A model that was given up is tried again after so many times the steps so far.


class Teacher:
    """:param budget: the part of the store's that is this field's, or infinity."""

    def __init__(
        self, number: int, config: Config, criterion: Criterion, capacity: int, budget: float, rng: np.random.Generator
    ) -> None:
        self._number, self._config, self._criterion, self._rng = number, config, criterion, rng
        self._capacity, self._budget = capacity, budget
        self.layout: Layout | None = None
        self.geometry: Geometry | None = None
        self.trainer: Trainer | None = None
        self._n_steps = 0  # About how many it has seen.
        self._wakes_at = 0  # When it makes a model again, if it has none.

    @property
    def is_ready(self) -> bool:
        """Whether frames need not wait for the model any longer."""
        return self.trainer.is_ready if self.trainer else self.layout is not None

    @property
    def slowdown(self) -> int:
        if self.trainer:
            return self.trainer.slowdown
        return _RESTING_SLOWDOWN if self.layout else 1

    @property
    def steps_to_update(self) -> int:
        n_patches = math.prod(self.trainer.grid.shape[:2]) if self.trainer else 1
        return self.slowdown * min(max(_PATCHES_AN_UPDATE // n_patches, 2), _STEPS_AN_UPDATE)

    @property
    def nbytes(self) -> int:
        return self.trainer.nbytes + _OBJECT_BYTES if self.trainer else 0

    def give_up(self) -> None:
        self.trainer, self._wakes_at = None, (1 + _REST) * self._n_steps

    def warm_up(self, pages: Pages, layout: Layout, device: Any) -> None:
        """Train on stored frames of this layout until the model is ready."""
        for _ in range(_MOST_WARM_UP_UPDATES if pages and planes_of(layout.frame_shape) else 0):
            if self.layout == layout and self.is_ready:
                return
            source = samples.any_source(pages, self._number, self._rng)
            if source[0].layout == layout:
                self.learn(source, pages, device)

    def learn(self, new: Source, pages: Pages, device: Any) -> None:
        """One update, on frames of a track and on frames replayed from closed pages."""
        layout, self._n_steps = new[0].layout, self._n_steps + self.steps_to_update
        if not planes_of(layout.frame_shape):
            return
        if layout != self.layout or (self.trainer is None and self._n_steps >= self._wakes_at):
            self._start(layout, samples.any_frames(new, _FIRST_FRAMES, self._rng), device)
        if (trainer := self.trainer) is None:
            return
        older = samples.any_source(pages, self._number, self._rng) if self._config.self_replay and pages else new
        batches = [
            trainer.grid.geometry.images(samples.any_frames(source, trainer.batch_frames, self._rng))
            for source in (new, older if older[0].layout == layout else new)
        ]
        trainer.learn(batches[0], batches[1], device or "cpu")

    def _start(self, layout: Layout, frames: Array, device: Any) -> None:
        geometry, gain = _geometry_for(layout, self._criterion, frames)
        # A bit is best priced at about the square of a bound, and under a distortion at twice that.
        step = rounding_step(geometry, self._criterion, frames)
        price = max(step / 2, 1) ** 2 * (2 if self._criterion.distortion else 1)
        conv = self._config.decoder == "conv" if self._config.decoder else getattr(device, "type", None) == "cuda"
        trainer = self._new_trainer(geometry, conv, gain, price)
        self.layout, self.trainer = None, None  # So that a Ctrl-C leaves no model of one layout under another.
        self.geometry, self._wakes_at = geometry, (1 + _REST) * self._n_steps
        self.layout, self.trainer = layout, trainer

    def _new_trainer(self, geometry: Geometry, conv: bool, gain: int, price: float) -> Trainer | None:
        config, grid = self._config, PatchGrid(geometry, self._config.patch)
        if config.levels == 0:
            return None
        frames_bytes = self._capacity * math.prod(geometry.shape) * geometry.dtype.itemsize
        size = size_for(config, grid, conv, min(_BUDGET_SHARE * self._budget, _FRAMES_SHARE * frames_bytes))
        if size.most_bytes(grid, config.levels, conv) > _MOST_BUDGET_SHARE * self._budget:
            return None
        return Trainer(config, grid, size, conv, gain, price, self._rng)

    def state(self) -> State:
        unit, trainer = self.geometry and self.geometry.unit, self.trainer and self.trainer.state()
        return {"unit": unit, "trainer": trainer, "steps": [self._n_steps, self._wakes_at]}

    def restore(self, state: State, layout: Layout | None) -> None:
        self._n_steps, self._wakes_at = map(int, state["steps"])
        if layout is None:
            return
        self.layout, self.geometry = layout, Geometry(layout.frame_shape, layout.dtype, float(state["unit"]))
        if saved := state["trainer"]:
            self.trainer = self._new_trainer(self.geometry, bool(saved["conv"]), int(saved["gain"]), 1.0)
            require(self.trainer, "its model does not fit its options")
            assert self.trainer
            self.trainer.restore(saved)


def _geometry_for(layout: Layout, criterion: Criterion, frames: Array) -> tuple[Geometry, int]:
    """How to turn frames like these into images, and the gain at which their values span about 256 in a network."""
    if layout.dtype == np.uint8:
        return Geometry(layout.frame_shape, layout.dtype, 1.0), 1
    values = frames.view(layout.dtype).astype(np.float64)
    values = values[np.isfinite(values)]
    spread, unit = float(np.ptp(np.percentile(values, [1, 99]))) if values.size else 0.0, 1.0
    if layout.dtype.kind == "f":
        unit = (spread or 1.0) / 4096 if criterion.distortion else criterion.limit / 32
    gain = 2 ** round(math.log2(min(max(spread / unit, 256), MAX_VALUE) / 256))
    return Geometry(layout.frame_shape, layout.dtype, unit), gain
