"""Online training with self-replay (the paper's Algorithm 1): its batches, its pace, freezing and drift."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from ...arrays import Array, State
from ...checks import checked, require
from ..images import MAX_VALUE, background_of
from ..patches import PatchGrid, difference
from . import network, syntax
from .codebooks import similar_first
from .config import Config
from .model import Model
from .painter import Painter
from .sizes import Size

WINDOW = 32  # Updates between two looks at progress.
_MAX_SLOWDOWN = 32
_CROP = 24  # Patches down and across that an update takes of a frame, at most.
_BATCH_PATCHES = 1800  # From new frames, and as many from replayed ones.
_BACKGROUND_UPDATES = 64  # That the background is a running mean over.
_STALLS_TO_FREEZE = 3
_MOST_PRICE = 1e20


def _private[Method: Callable[..., Any]](method: Method) -> Method:
    """Run torch as if the caller had set no mode: ``add`` may come under ``no_grad`` or ``inference_mode``."""

    @functools.wraps(method)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        with torch.inference_mode(False), torch.enable_grad(), torch._C._DisableAutocast():
            return method(*arguments, **options)

    return cast(Method, wrapper)


class Encoder(NamedTuple):
    """What chooses the words for one painter. The latents shift as a model learns, so the two are frozen together."""

    layers: list[network.Layer]
    bits: Array  # float32 (codebooks, words): about what each word costs.
    price: float  # Of a bit, as a squared error in an image's units.

    @property
    def nbytes(self) -> int:
        return network.nbytes(self.layers) + self.bits.nbytes

    def state(self) -> State:
        return {"layers": network.state_of(self.layers), "bits": self.bits, "price": self.price}

    @classmethod
    def from_state(cls, state: State, painter: Painter) -> Encoder:
        layers, (n_books, n_words, _) = network.layers_from(state["layers"], painter.grid.shape[2]), painter.words.shape
        bits, price = checked(state["bits"], np.float32, None, n_words), float(state["price"])
        require(layers and len(bits) >= n_books and 0 < price < _MOST_PRICE, "an encoder is impossible")
        return cls(layers, bits, price)


class Trainer:
    """Owns the model of one kind of frame.

    :param gain: as a painter's.
    :param price: as an encoder's.
    """

    @_private
    def __init__(
        self, config: Config, grid: PatchGrid, size: Size, conv: bool, gain: int, price: float, rng: np.random.Generator
    ) -> None:
        self.config, self.grid, self.gain, self.price, self._rng = config, grid, gain, price, rng
        self.model = Model(size, config.levels, grid.shape[2], conv, rng)
        self._background = np.zeros(grid.shape, np.float32)
        self.slowdown = 1  # It learns this many times less often than at first.
        self.n_stalls = 0
        self.streaming_error = 0.0  # Level 1's mean squared error on new frames, before learning from them.
        self._cost = self._last_cost = 0.0  # The same with the price of their bits, now and at the last look.

    @property
    def frozen(self) -> bool:
        return self.config.drift and self.config.freeze and self.n_stalls >= _STALLS_TO_FREEZE

    @property
    def is_ready(self) -> bool:
        """Whether frames may be stored by it yet."""
        return self.frozen if self.config.drift and self.config.freeze else self.model.n_updates >= 2 * WINDOW

    @property
    def batch_frames(self) -> int:
        rows, columns, _ = self.grid.shape
        return min(max(_BATCH_PATCHES // (min(rows, _CROP) * min(columns, _CROP)), 1), 32)

    @property
    def nbytes(self) -> int:
        return self.model.nbytes + self._background.nbytes

    @_private
    def learn(self, new: Array, replayed: Array, device: torch.device | str) -> None:
        """Update once on new images and replayed ones."""
        patches, model = self.grid.cut(np.concatenate([new, replayed])), self.model
        if not self.frozen:
            median = background_of(patches)
            shift = np.where(np.abs(median) > MAX_VALUE, 0, median) if median.itemsize > 1 else median
            self._background += (shift - self._background) / min(model.n_updates + 1, _BACKGROUND_UPDATES)
        starts = [self._rng.integers(max(length - _CROP, 0) + 1) for length in self.grid.shape[:2]]
        crop = tuple(slice(start, start + _CROP) for start in starts)
        background, unit = self._whole_background(crop), np.float32(network.ONE * self.gain)
        most = np.float32(16)  # An outlier beyond this would take over the update.
        inputs = np.divide(difference(patches[:, *crop], background), unit, dtype=np.float32).clip(-most, most)
        known = (background / np.float32(self.gain) - network.BACKGROUND_MIDDLE).astype(np.float32) / network.ONE
        model.to(device)
        errors, bits = model.update(inputs, known, self.price / float(unit) ** 2, self.frozen, self.config.joint)
        error, share = float(errors[: len(new)].mean() * unit**2), 1 / min(model.n_updates, WINDOW)
        self.streaming_error += share * (error - self.streaming_error)
        self._cost += share * (error / self.price + float(bits[: len(new)].mean()) - self._cost)
        self._set_pace()

    def _whole_background(self, crop: tuple[slice, ...] = ()) -> Array:
        return np.rint(self._background[crop]).astype(self.grid.geometry.image_dtype)

    def _set_pace(self) -> None:
        if self.slowdown > 1 and self._cost > 1.5 * self._last_cost:  # The stream has changed.
            self.slowdown, self._last_cost = 1, 0.0
        elif self.model.n_updates % WINDOW == 0:
            if self._last_cost and self._cost > 0.97 * self._last_cost:
                self.n_stalls += 1
                if self.n_stalls % self.patience == 0:
                    self.slowdown = min(2 * self.slowdown, _MAX_SLOWDOWN)
            self._last_cost = self._cost

    @property
    def patience(self) -> int:
        """The stalls that halve the pace. A decoder's network goes on gaining a little for long."""
        return 8 if self.model.conv else 1

    @_private
    def bake(self, level: int, steps: Array) -> tuple[Encoder, Painter]:
        """One level of the model as it is now, in whole numbers."""
        books, geometry = self.model.levels[level - 1], self.grid.geometry
        most = 255 if geometry.dtype == np.uint8 else MAX_VALUE // len(books.words)
        words, bits = np.rint(books.words * np.float32(network.ONE * self.gain)).clip(-most, most), books.bits
        if not self.config.drift:  # Else stored codes need the words to stay in their places.
            for own_words, own_bits in zip(words, bits, strict=True):
                order = similar_first(own_words, syntax.GROUP_WORDS * math.ceil(len(own_words) / 256))
                own_words[:], own_bits[:] = own_words[order], own_bits[order]
        encoder, decoder = self.model.rounded_networks()
        words, background = words.astype(geometry.signed_dtype), self._whole_background()
        return Encoder(encoder, bits, self.price), Painter(
            self.grid, level, background, words, decoder, self.gain, steps
        )

    def state(self) -> State:
        return {
            "conv": self.model.conv,
            "gain": self.gain,
            "model": self.model.state(),
            "background": self._background,
            "pace": [self.slowdown, self.n_stalls],
            "errors": [self.price, self.streaming_error, self._cost, self._last_cost],
        }

    @_private
    def restore(self, state: State) -> None:
        self.model.restore(state["model"])
        self._background = checked(state["background"], np.float32, *self.grid.shape)
        self.slowdown, self.n_stalls = map(int, state["pace"])
        self.price, self.streaming_error, self._cost, self._last_cost = map(float, state["errors"])
        sound = 0 < self.slowdown <= _MAX_SLOWDOWN and 0 < self.gain <= MAX_VALUE and 0 < self.price < _MOST_PRICE
        require(sound, "the model's state is impossible")
