"""The autoencoder as torch trains it.

patch - word -> encoder -> features -> 64 levels -> the first K, the rest zeroed -> decoder -> patch - word
"""

import itertools
import math
from typing import Self

import numpy as np
import torch
from torch import Tensor

from . import clips
from .network import Network

# Training sees pixels and levels in these units, in which both are of about size 1.
PIXEL_UNIT, LEVEL_UNIT = 32.0, 4.0
_ENCODER_WIDTHS, _DECODER_WIDTHS = (64,), (64, 64)
_BIAS_SPREAD = 0.3


class Trainable:
    """The twin of a ``Network``."""

    def __init__(self, network: Network, input_unit: float, output_unit: float) -> None:
        self._factors = [1 / input_unit, *[1.0] * (len(network.weights) - 2), output_unit]
        pairs = zip(network.weights, self._factors, strict=True)
        self.weights = [torch.from_numpy(matrix / factor).requires_grad_() for matrix, factor in pairs]
        widths = np.cumsum([len(matrix) for matrix in self.weights[1:-1]], dtype=int)
        self.biases = [torch.from_numpy(part.copy()).requires_grad_() for part in np.hsplit(network.biases, widths)]

    @classmethod
    def random(cls, widths: tuple[int, ...], input_unit: float, output_unit: float, rng: np.random.Generator) -> Self:
        weights = [rng.standard_normal(shape, np.float32) / math.sqrt(shape[0]) for shape in itertools.pairwise(widths)]
        weights[0] /= input_unit
        weights[-1] *= output_unit
        biases = _BIAS_SPREAD * rng.standard_normal(sum(widths[1:-1]), np.float32)
        return cls(Network(weights, biases), input_unit, output_unit)

    def __call__(self, inputs: Tensor) -> Tensor:
        for matrix, bias in zip(self.weights, self.biases, strict=False):
            inputs = (inputs @ matrix).add_(bias).relu_() - bias.relu()
        return inputs @ self.weights[-1]

    def frozen(self) -> Network:
        weights = [matrix.detach().numpy() * factor for matrix, factor in zip(self.weights, self._factors, strict=True)]
        return Network(weights, torch.cat(self.biases).detach().numpy())


class Autoencoder:
    def __init__(self, encoder: Trainable, decoder: Trainable) -> None:
        self.encoder, self.decoder = encoder, decoder
        self.n_features = len(decoder.weights[0])

    @classmethod
    def random(cls, n_pixels: int, n_features: int, rng: np.random.Generator) -> Self:
        return cls(
            Trainable.random((n_pixels, *_ENCODER_WIDTHS, n_features), PIXEL_UNIT, LEVEL_UNIT, rng),
            Trainable.random((n_features, *_DECODER_WIDTHS, n_pixels), LEVEL_UNIT, PIXEL_UNIT, rng),
        )

    @classmethod
    def of(cls, encoder: Network, decoder: Network) -> Self:
        return cls(Trainable(encoder, PIXEL_UNIT, LEVEL_UNIT), Trainable(decoder, LEVEL_UNIT, PIXEL_UNIT))

    def features(self, patches: Tensor) -> Tensor:
        """In levels, neither rounded nor held to their range."""
        return self.encoder(patches) * LEVEL_UNIT

    def rebuilt(self, features: Tensor, kept: Tensor) -> Tensor:
        """:param kept: (n, features), 1 for the features that arrive and 0 for the others."""
        held = features.clamp(clips.LOWEST, clips.HIGHEST)
        levels = held + (held.round() - held).detach()  # The straight-through estimator.
        return self.decoder(levels * (kept / LEVEL_UNIT))
