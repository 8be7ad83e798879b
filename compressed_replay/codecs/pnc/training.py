"""The two stages of training, both under stochastic taildrop."""

import threading

import numpy as np
import torch
from torch import Tensor

from ...arrays import Array
from . import clips
from .decoder import MAX_LOG_PRICE, ProgressiveDecoder
from .encoder import ProgressiveEncoder
from .footage import Footage
from .model import PIXEL_UNIT, Autoencoder
from .teacher import Teacher
from .variety import varied

_BATCH_CHANGES = 512
_BATCH_WINDOWS, _WINDOW_STACKS = 8, 4
_LEARNING_RATE = 8e-3
_WARM_UP_STEPS = 30
_DISTILLING_SHARE = 1 / 3
_TEACHER_WEIGHT = 0.25
# What each feature may spend on a patch that changes, as ``_bits`` reckons it.
_BITS = 0.6
_FIRST_LOG_PRICE, _PRICE_STEP = -4.0, 0.02
_MEAN_DECAY, _LEAST_LOSS = 0.95, 1e-4


class _Relative:
    """Divides losses by their running mean for the same number of features, so that each prefix counts alike."""

    def __init__(self, n_features: int) -> None:
        self._sums, self._counts = np.zeros(n_features + 1), np.zeros(n_features + 1)

    def mean(self, losses: Tensor, n_kept: Array) -> Tensor:
        self._sums = _MEAN_DECAY * self._sums + np.bincount(n_kept, losses.detach().numpy(), len(self._sums))
        self._counts = _MEAN_DECAY * self._counts + np.bincount(n_kept, minlength=len(self._sums))
        means = self._sums[n_kept] / self._counts[n_kept] + _LEAST_LOSS
        return (losses / _floats(means)).mean()


class Training:
    def __init__(
        self, footage: Footage, start: ProgressiveDecoder | int, taildrop: bool, rng: np.random.Generator
    ) -> None:
        """:param start: a codec to go on from, or the number of features of a new one."""
        self._footage, self._taildrop, self._rng = footage, taildrop, rng
        if isinstance(start, int):
            self._model = Autoencoder.random(footage.grid.n_pixels, start, self._rng)
            self._log_prices = np.full(start, _FIRST_LOG_PRICE, np.float32)
        else:
            self._model, self._log_prices = Autoencoder.of(start.encoder.network, start.network), start.log_prices
        networks, n_features = (self._model.encoder, self._model.decoder), self._model.n_features
        self._tensors = [tensor for network in networks for tensor in (*network.weights, *network.biases)]
        self._errors, self._divergences = _Relative(n_features), _Relative(n_features)
        self._prefixes = _floats(np.tri(n_features + 1, n_features, -1))
        sources = footage.grid.sources
        self._pixel_places = torch.from_numpy(np.argsort(sources, axis=None)[-footage.grid.frame_bytes :])

    def run(self, steps: int, teacher: Teacher | None, stop: threading.Event) -> None:
        optimiser = torch.optim.Adam(self._tensors, betas=(0.9, 0.99), fused=True)
        for step in range(steps):
            if stop.is_set():
                return
            loss = self._reconstruction_loss()
            if teacher and step >= steps * (1 - _DISTILLING_SHARE):
                loss = loss + _TEACHER_WEIGHT * self._distillation_loss(teacher)
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / _WARM_UP_STEPS, 1) * (1 - step / steps)
            # Asking for these gradients alone leaves those of a teacher's weights as they are.
            for tensor, gradient in zip(self._tensors, torch.autograd.grad(loss, self._tensors), strict=True):
                tensor.grad = gradient.nan_to_num(0.0, 0.0, 0.0)
            optimiser.step()

    def codec(self, n_channels: int) -> ProgressiveDecoder:
        footage = self._footage
        encoder = ProgressiveEncoder.tuned(footage.words, self._model.encoder.frozen(), n_channels, footage.samples())
        return ProgressiveDecoder(encoder, self._model.decoder.frozen(), self._log_prices)

    def _draw_prefixes(self, count: int) -> Array:
        """Taildrop: how many features each of ``count`` samples keeps, every number equally often."""
        n_features = self._model.n_features
        if not self._taildrop:
            return np.full(count, n_features)
        return (np.arange(count) + self._rng.integers(n_features)) % n_features + 1

    def _reconstruction_loss(self) -> Tensor:
        """Stage 1: the squared error of patches that change, and the price of their bits."""
        changes = varied(self._footage.draw_changes(_BATCH_CHANGES, self._rng), self._footage.grid, self._rng)
        n_kept = self._draw_prefixes(_BATCH_CHANGES)
        patches = _floats(changes.patches) / PIXEL_UNIT
        features, before = self._model.features(patches)
        rebuilt = self._model.rebuilt(features, self._prefixes[n_kept])
        errors = (rebuilt - patches[0]).square().mean(dim=1)
        bits = _bits(features, before).mean(dim=0)
        excess = (bits.detach().numpy() / _BITS - 1).clip(-1, 1)
        self._log_prices = (self._log_prices + _PRICE_STEP * excess).clip(-MAX_LOG_PRICE, MAX_LOG_PRICE)
        overflow = (features.abs() - clips.HIGHEST).relu().mean()
        error = self._errors.mean(errors * _floats(changes.durations), n_kept)
        return error + bits @ _floats(np.exp(self._log_prices)) + overflow

    def _distillation_loss(self, teacher: Teacher) -> Tensor:
        """Stage 2: how far the teacher's outputs move, on the overlapping stacks of a few windows of frames."""
        footage = self._footage
        length = min(teacher.history + _WINDOW_STACKS - 1, footage.run_lengths.max())
        frames = self._rng.choice(footage.window_starts(length), _BATCH_WINDOWS)[:, None] + np.arange(length)
        n_kept, n_stacks = self._draw_prefixes(_BATCH_WINDOWS), length - teacher.history + 1
        rebuilt = self._rebuilt_frames(frames, n_kept)
        stacks = torch.cat([rebuilt[:, first : first + teacher.history] for first in range(n_stacks)])
        divergences = teacher.divergence(stacks, frames[:, :n_stacks].T.ravel())
        return self._divergences.mean(divergences, np.tile(n_kept, n_stacks))

    def _rebuilt_frames(self, frames: Array, n_kept: Array) -> Tensor:
        """Windows of frames, (windows, length), as a receiver would see them: (windows, length, frame bytes)."""
        footage = self._footage
        changed = footage.changed(frames)
        windows, times, places = np.nonzero(changed)
        sources, n_cells = frames[windows, times], changed.shape[2]
        features = self._model.features(_floats(footage.residuals(sources, places)) / PIXEL_UNIT)
        rebuilt = self._model.rebuilt(features, self._prefixes[n_kept[windows]]) * PIXEL_UNIT
        words, starts = footage.words.table
        shown = torch.cat([_floats(words[starts[:-1]]), rebuilt + _floats(footage.word_patches(sources, places))])
        # Each cell shows its latest change, or the background before its first.
        numbers = np.where(changed, changed.cumsum().reshape(changed.shape) + n_cells - 1, np.arange(n_cells))
        rows = shown.index_select(0, torch.from_numpy(np.maximum.accumulate(numbers, axis=1).ravel()))
        pixels = rows.view(*frames.shape, -1).index_select(2, self._pixel_places)
        return pixels.clamp(0, 255) * _floats(footage.shown[frames, None])


def _bits(features: Tensor, before: Tensor) -> Tensor:
    """A smooth stand-in for the cost of a change. Going back to rest is cheap from any level."""
    return torch.log2(1 + torch.minimum((features - before).abs(), 1 + 2 * features.abs()))


def _floats(array: Array) -> Tensor:
    return torch.from_numpy(array.astype(np.float32))
