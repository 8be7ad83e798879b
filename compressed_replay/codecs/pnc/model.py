"""The autoencoder as torch trains it.

    patch - background -> encoder -> features -> 64 levels -> first K channels -> decoder -> patch - background

Both networks have a bias for each cell, so they learn what can happen at each place of the screen.
"""

import itertools
import math
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ...coding import clips
from .grid import Grid
from .network import Network

# Training sees pixels and levels in these units, in which both are of about size 1.
PIXEL_UNIT, LEVEL_UNIT = 32.0, 4.0
_ENCODER_WIDTHS, _DECODER_WIDTHS = (64, 64), (64, 64)


class Trainable:
    """The twin of a ``Network``."""

    def __init__(self, network: Network, input_unit: float, output_unit: float) -> None:
        self._factors = [1 / input_unit, *[1.0] * (len(network.weights) - 2), output_unit]
        pairs = zip(network.weights, self._factors, strict=True)
        self.weights = [torch.from_numpy(matrix / factor).requires_grad_() for matrix, factor in pairs]
        widths = np.cumsum([len(matrix) for matrix in self.weights[1:-1]], dtype=int)
        self.biases = [torch.from_numpy(part.copy()).requires_grad_() for part in np.hsplit(network.biases, widths)]

    @classmethod
    def random(
        cls, widths: tuple[int, ...], n_cells: int, units: tuple[float, float], rng: np.random.Generator
    ) -> Self:
        weights = [rng.standard_normal(shape, np.float32) / math.sqrt(shape[0]) for shape in itertools.pairwise(widths)]
        weights[0] /= units[0]
        weights[-1] *= units[1]
        biases = np.tile(0.3 * rng.standard_normal(sum(widths[1:-1]), np.float32), (n_cells, 1))
        return cls(Network(weights, biases), *units)

    def __call__(self, inputs: Tensor, cells: Tensor) -> Tensor:
        """:param inputs: (..., n, inputs), for ``n`` cells."""
        for matrix, biases in zip(self.weights, self.biases, strict=False):
            bias = biases.index_select(0, cells)
            inputs = (inputs @ matrix).add_(bias).relu_() - bias.relu()
        return inputs @ self.weights[-1]

    def frozen(self) -> Network:
        weights = [matrix.detach().numpy() * factor for matrix, factor in zip(self.weights, self._factors, strict=True)]
        return Network(weights, torch.cat(self.biases, dim=1).detach().numpy())


class Autoencoder:
    def __init__(self, encoder: Trainable, decoder: Trainable) -> None:
        self.encoder, self.decoder = encoder, decoder
        self.n_channels = len(decoder.weights[0])

    @classmethod
    def random(cls, grid: Grid, n_channels: int, rng: np.random.Generator) -> Self:
        return cls(
            Trainable.random(
                (grid.n_pixels, *_ENCODER_WIDTHS, n_channels), grid.n_cells, (PIXEL_UNIT, LEVEL_UNIT), rng
            ),
            Trainable.random(
                (n_channels, *_DECODER_WIDTHS, grid.n_pixels), grid.n_cells, (LEVEL_UNIT, PIXEL_UNIT), rng
            ),
        )

    @classmethod
    def of(cls, encoder: Network, decoder: Network) -> Self:
        return cls(Trainable(encoder, PIXEL_UNIT, LEVEL_UNIT), Trainable(decoder, LEVEL_UNIT, PIXEL_UNIT))

    def features(self, patches: Tensor, cells: Tensor) -> Tensor:
        """In levels, neither rounded nor held to their range."""
        return self.encoder(patches, cells) * LEVEL_UNIT

    def rebuilt(self, features: Tensor, cells: Tensor, kept: Tensor) -> Tensor:
        """:param kept: (n, channels), 1 for the channels that arrive and 0 for the others."""
        held = features.clamp(clips.LOWEST, clips.HIGHEST)
        levels = held + (held.round() - held).detach()  # The straight-through estimator.
        return self.decoder(levels * (kept / LEVEL_UNIT), cells)
