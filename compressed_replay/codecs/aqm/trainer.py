"""Online training with self-replay (the paper's Algorithm 1), its pace, freezing and the drift measure."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch

from ...arrays import Array, State
from ...checks import checked, require
from .config import Config
from .decoder import Table
from .images import MAX_VALUE, Geometry, residuals
from .model import Model, nested_order

WINDOW = 32  # Updates between two looks at progress.
_MAX_SLOWDOWN = 32
_BATCH_PATCHES = 512  # Of level 1, from the new frames and as many from replayed ones.
_STILL_WEIGHT = 0.02  # Of a patch that did not change, against one that did.
_SMALL_ERROR = 1 / 32  # Of the scale. Below it the model is good enough, and changes are noise.
_PASS_RATE = 0.9
_WITNESS_BYTES = 8 << 10


def _private[Method: Callable[..., Any]](method: Method) -> Method:
    """Run torch as if the caller had set no mode: ``add`` may come under ``no_grad`` or ``inference_mode``."""

    @functools.wraps(method)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        with torch.inference_mode(False), torch.enable_grad(), torch._C._DisableAutocast():
            return method(*arguments, **options)

    return cast(Method, wrapper)


class Trainer:
    """Owns the model of one kind of frame.

    :param scale: the size of a large residual, in an image's units.
    :param live: whether stored codes depend on the model, which is what freezing and drift are about.
    """

    @_private
    def __init__(self, config: Config, geometry: Geometry, scale: float, live: bool, rng: np.random.Generator) -> None:
        self.config, self.geometry, self.scale, self._rng = config, geometry, scale, rng
        self.sides = [config.patch << level for level in range(config.levels)]
        self._model = Model(config, math.prod(geometry.patch_shape(config.patch)), rng)
        self.slowdown = 1  # It learns this many times less often than at first.
        self.n_plateaus = 0
        self.streaming_error = 0.0  # Level 1's mean squared error on new patches, before learning from them.
        self._best_error = 0.0
        self.pass_rates = [0.0] * config.levels
        self.live_table = Table(self.bake(), live=True) if live else None
        # A few patches and their words from when codes were first stored, to measure drift by.
        n_pixels = math.prod(geometry.patch_shape(self.sides[-1]))
        n_witnesses = max(_WITNESS_BYTES // (2 * n_pixels), 1) if live else 0
        self._witnesses = np.zeros((n_witnesses, n_pixels), np.float16)
        self._witness_words = np.full((n_witnesses * 4 ** (config.levels - 1), config.codebooks), -1, np.int16)

    @property
    def n_updates(self) -> int:
        return self._model.n_updates

    @property
    def frozen(self) -> list[bool]:
        return self._model.frozen

    @property
    def usable_levels(self) -> list[int]:
        """The levels at which frames may be stored yet."""
        waits = self.live_table is not None and self.config.freeze
        ready = self.frozen if waits else [self.n_updates >= 2 * WINDOW] * self.config.levels
        return [level + 1 for level in range(self.config.levels) if ready[level]]

    @property
    def nbytes(self) -> int:
        table_bytes = self.live_table.pixels.nbytes if self.live_table else 0
        return self._model.nbytes + table_bytes + self._witnesses.nbytes + self._witness_words.nbytes

    def _nested(self, patches: Array) -> Array:
        order = _order(self.geometry.patch_shape(self.sides[-1]), self.config.levels - 1)
        return np.multiply(patches[:, order], 1 / self.scale, dtype=np.float32).clip(-16, 16)

    def _pick(self, images: Array, background: Array) -> Array:
        """Top-level patches of consecutive images, mostly ones that changed: those are what codes are spent on."""
        cut = self.geometry.patches(residuals(images, background), self.sides[-1])
        cut = cut.reshape(len(images), -1, cut.shape[-1])
        changed = np.abs(cut[1:] - cut[:-1]).max(axis=2) > self.scale / 16 if len(cut) > 1 else np.ones(cut.shape[:2])
        weights = np.cumsum(changed.ravel() + _STILL_WEIGHT)
        count = max(_BATCH_PATCHES >> 2 * (self.config.levels - 1), 16)
        chosen = np.searchsorted(weights, self._rng.random(count) * weights[-1])
        return self._nested(cut[len(cut) > 1 :].reshape(-1, cut.shape[-1])[chosen])

    @_private
    def learn(self, new: tuple[Array, Array], replayed: tuple[Array, Array] | None, device: torch.device | str) -> None:
        """Update once on new images and replayed ones, each given with its background."""
        batches = [self._pick(*source) for source in (new, replayed) if source]
        self._model.to(device)
        error = float(self._model.update(np.concatenate(batches))[0, : len(batches[0])].mean())
        self.streaming_error += (error * self.scale**2 - self.streaming_error) / min(self.n_updates, WINDOW // 2)
        self._set_pace()
        if self.live_table:
            self.live_table.pixels = self.bake()
            if 1 in self.usable_levels and self._witness_words[0, 0] < 0:
                self._witnesses[:] = np.resize(batches[0], self._witnesses.shape)
                self._witness_words[:] = self._model.encode(self._witnesses.astype(np.float32))[0]

    def _set_pace(self) -> None:
        if self.slowdown > 1 and self.streaming_error > 1.5 * self._best_error:  # The stream has changed.
            self.slowdown, self._best_error = 1, 0.0
        elif self.n_updates % WINDOW == 0:
            small = self.streaming_error < (_SMALL_ERROR * self.scale) ** 2
            if self._best_error and (small or self.streaming_error > 0.97 * self._best_error):
                self.slowdown = min(2 * self.slowdown, _MAX_SLOWDOWN)
                self.n_plateaus += 1
            self._best_error = max(self.streaming_error, (_SMALL_ERROR * self.scale) ** 2)
        if self.live_table and self.config.freeze:
            # The paper freezes on the pass rate alone. On Atari the background passes before a word
            # is learned, so progress must also have stalled; a level that never passes is not waited for.
            for level, rate in enumerate(self.pass_rates):
                self.frozen[level] |= self.n_plateaus >= (1 if rate > _PASS_RATE else 3)

    def note_passes(self, level: int, share: float) -> None:
        self.pass_rates[level - 1] += (share - self.pass_rates[level - 1]) / 3

    @_private
    def bake(self, levels: list[int] | None = None) -> Array:
        """The flat integer table of these levels, or of all, with the zero word put first."""
        limit, parts = 255 if self.geometry.dtype == np.uint8 else MAX_VALUE // self.config.codebooks, []
        for level, nested in enumerate(self._model.tables(), 1):
            if levels is None or level in levels:
                table = np.zeros((len(nested), 1 + nested.shape[1], nested.shape[2]), self.geometry.table_dtype)
                order = _order(self.geometry.patch_shape(self.sides[level - 1]), level - 1)
                table[:, 1:, order] = np.rint(np.nan_to_num(nested * self.scale).clip(-limit, limit))
                parts.append(table.ravel())
        return np.concatenate(parts)

    @_private
    def encode(self, residual_images: Array) -> list[Array]:
        """For each level, each patch's words in the baked table: (images, rows, columns, codebooks).

        A patch that equals the background gets the zero word, and one that has not changed since the
        image before keeps its words; the encoder runs on the rest.
        """
        cut = self.geometry.patches(residual_images, self.sides[-1])
        flat = cut.reshape(-1, cut.shape[-1])
        fresh = np.ones(cut.shape[:3], bool)
        fresh[1:] = (cut[1:] != cut[:-1]).any(axis=3)
        busy = np.flatnonzero(fresh)
        busy = busy[flat[busy].any(axis=1)]
        latest = np.maximum.accumulate(np.where(fresh, np.arange(len(flat)).reshape(fresh.shape), 0))
        batch = max(4 * _BATCH_PATCHES >> 2 * (self.config.levels - 1), 1)
        found = [self._model.encode(self._nested(flat[busy[i : i + batch]])) for i in range(0, len(busy), batch)]
        grids = []
        for level, side in enumerate(self.sides):
            n_halvings, (n_images, rows, columns, _) = self.config.levels - 1 - level, cut.shape
            across = 1 << n_halvings
            words = np.zeros((len(flat), across * across, self.config.codebooks), np.int16)
            if found:
                chosen = np.concatenate([each[level] for each in found]).reshape(len(busy), *words.shape[1:])
                words[busy[:, None], _order((1, across, across), n_halvings)] = chosen + 1
            words = words[latest].reshape(n_images, rows, columns, across, across, -1).transpose(0, 1, 3, 2, 4, 5)
            _, height, width = self.geometry.image_shape
            n_rows, n_columns = -(-height // side), -(-width // self.geometry.patch_shape(side)[2])
            grids.append(words.reshape(n_images, rows * across, columns * across, -1)[:, :n_rows, :n_columns])
        return grids

    def drift(self) -> float | None:
        """The mean squared error of the first codes stored, read by the present decoder (the paper's 3.3.4)."""
        if self.live_table is None or self._witness_words[0, 0] < 0:
            return None
        n_books, n_pixels = self.config.codebooks, self._model.n_pixels
        table = self.live_table.pixels[: n_books * (self.config.words + 1) * n_pixels].reshape(n_books, -1, n_pixels)
        painted = table[np.arange(n_books), self._witness_words + 1].sum(axis=1)
        return float(np.square(painted - self._witnesses.reshape(-1, n_pixels).astype(float) * self.scale).mean())

    def state(self) -> State:
        return {
            "model": self._model.state(),
            "pace": [self.slowdown, self.n_plateaus, self.streaming_error, self._best_error],
            "pass_rates": self.pass_rates,
            "live_table": self.live_table and self.live_table.pixels,
            "witnesses": self._witnesses,
            "witness_words": self._witness_words,
        }

    @_private
    def restore(self, state: State) -> None:
        self._model.restore(state["model"])
        self.slowdown, self.n_plateaus = map(int, state["pace"][:2])
        self.streaming_error, self._best_error = map(float, state["pace"][2:])
        self.pass_rates = [float(state["pass_rates"][level]) for level in range(self.config.levels)]
        self._witnesses = checked(state["witnesses"], np.float16, *self._witnesses.shape)
        self._witness_words = checked(state["witness_words"], np.int16, *self._witness_words.shape)
        require(
            self.slowdown > 0 and (self._witness_words < self.config.words).all(), "the model's state is impossible"
        )
        if table := self.live_table:
            table.pixels = checked(state["live_table"], table.pixels.dtype, len(table.pixels))


_order = functools.cache(nested_order)
