"""How large a model is made, by the memory that there is for it."""

import math
from typing import NamedTuple

from ..patches import PatchGrid
from . import network
from .config import Config

_ENCODER_CONVOLUTIONS, _DECODER_CONVOLUTIONS = 1, 2
_WEIGHT_BYTES = 13  # As float32, with Adam's two moments, and frozen as int8.
_FIXED_BYTES = 32 << 10  # A decoder's tables of codes, and the Python objects.


class Size(NamedTuple):
    channels: int
    words: int
    codebooks: int

    def word_shapes(self, n_levels: int, n_values: int) -> list[tuple[int, int, int]]:
        """Each level has half the codebooks of the one below."""
        return [(max(self.codebooks >> level, 1), self.words, n_values * 4**level) for level in range(n_levels)]

    def layer_sizes(self, n_values: int, conv: bool) -> list[list[tuple[int, int]]]:
        """Of the encoder and, if it has a network, the decoder."""
        depths = [_ENCODER_CONVOLUTIONS, _DECODER_CONVOLUTIONS] if conv else [_ENCODER_CONVOLUTIONS]
        return [network.layer_sizes(n_values, self.channels, depth) for depth in depths]

    def most_bytes(self, grid: PatchGrid, n_levels: int, conv: bool) -> int:
        """About what the model and one frozen decoder take."""
        n_weights = sum(n_in * n_out for sizes in self.layer_sizes(grid.shape[2], conv) for n_in, n_out in sizes)
        word_values = [math.prod(shape) for shape in self.word_shapes(n_levels, grid.shape[2])]
        wide = grid.geometry.dtype.itemsize > 1
        word_bytes = 2 * sum(word_values) + (4 if wide else 2) * max(word_values) + 12 * self.codebooks * self.words
        return _WEIGHT_BYTES * n_weights + word_bytes + (8 if wide else 6) * math.prod(grid.shape) + _FIXED_BYTES


_SIZES = [
    Size(32, 256, 4),
    Size(24, 128, 4),
    Size(16, 128, 4),
    Size(8, 128, 4),
    Size(8, 64, 4),
    Size(8, 32, 3),
    Size(4, 16, 2),
]


def size_for(config: Config, grid: PatchGrid, conv: bool, room: float) -> Size:
    """The largest that fits in so many bytes, or else the smallest. What the user has set stays."""
    sizes = [Size(size.channels, config.words or size.words, config.codebooks or size.codebooks) for size in _SIZES]
    return next((size for size in sizes if size.most_bytes(grid, config.levels, conv) <= room), sizes[-1])
