"""Variety for training batches.

What words leave of some footage is a few shapes. A network that saw only those would add error to any other.
"""

import numpy as np

from ...arrays import Array
from .clips import SIDE
from .footage import Changes
from .grid import Grid

_N_PARTS = 8  # Of a batch. One becomes blobs, and some are moved.
_MOVED_PARTS, _MAX_SHIFT = 3, 2
_CONTRASTS = np.array([-1.5, -1, -0.7, 0.7, 1, 1.5], np.float32)
_BLOB_WIDTHS, _BLOB_LEVELS, _BLOB_EDGE = (0.5, 2.0), (20, 120), 0.6
_BLOB_WEIGHT = 3.0  # Of a blob's energy, against that of a real patch.


def varied(changes: Changes, grid: Grid, rng: np.random.Generator) -> Changes:
    """The batch with some patches mirrored, shifted and scaled, and some replaced by random blobs."""
    patches, weights = changes.patches.astype(np.float32), changes.durations.astype(np.float32)
    real_energy = np.mean(weights * np.square(patches[0]).mean(axis=1)) + 1
    planes, _, _, colours = grid.planes
    blobs, *others = np.array_split(patches.reshape(2, -1, planes, SIDE, SIDE, colours), _N_PARTS, axis=1)
    for part in others[:_MOVED_PARTS]:
        mirrored = np.flip(part, tuple(axis for axis in (3, 4) if rng.integers(2)))
        shifted = np.roll(mirrored, rng.integers(-_MAX_SHIFT, _MAX_SHIFT + 1, 2), (3, 4))
        part[:] = shifted * rng.choice(_CONTRASTS, (part.shape[1], 1, 1, 1, 1))
    count = blobs.shape[1]
    blobs[:] = _shapes(count, rng)[:, None, :, :, None] * rng.uniform(*_BLOB_LEVELS, (count, planes, 1, 1, colours))
    energies = np.square(patches[0, :count]).mean(axis=1)
    weights[:count] = _BLOB_WEIGHT * real_energy / (energies + energies.mean() / 3)
    return Changes(patches, weights)


def _shapes(count: int, rng: np.random.Generator) -> Array:
    """Smooth noise cut to -1, 0 and 1: (count, SIDE, SIDE)."""
    offsets = np.arange(SIDE)[:, None] - np.arange(SIDE)
    blurs = np.exp(-0.5 * np.square(offsets / rng.uniform(*_BLOB_WIDTHS, (2, count, 1, 1))))
    noise = blurs[0] @ rng.standard_normal((count, SIDE, SIDE)) @ blurs[1]
    return np.sign(noise) * (np.abs(noise) > _BLOB_EDGE * noise.std(axis=(1, 2), keepdims=True))
