"""What the block encoder and decoders agree on. ``docs/architecture.md`` describes the method.

A track's group starts with a frame that is coded after one of zeros. A frame is, in this order:

1. two uint32: its size, and where its residuals start;
2. a bit for each block, row by row, that is set if it differs from the frame before;
3. a *head* byte for each of those blocks;
4. their *details*: a vector if the head says so, then the low byte of the widths' number, then the classes;
5. their residuals, each block's from a whole byte on.

A head has, from its lowest bit: the source (2 bits), the direction (2), the ladder (3) and the high bit of the widths'
number. A block is its source plus its residual, which is first summed up along its direction if it has one. The
source is a block of the frame before, a block that a vector points to, or the *edge* that the direction starts from:
the column to the block's left or the row above it, repeated.

A vector is two bytes: the cells to the right as an int8, and then an int8 of twice the rows down, plus one if it
points into the current frame. There it points to blocks that are neither below nor to the right.

A residual's channels are zigzagged, after channel 1 was taken from the others if the codec is *decorrelated*. The
widths are the bits of each channel. Each cell has a class, which takes a number of bits off every width: class 0 none,
and the others as the ladder says. The classes are a uint16 of their low bits and, if they need it, one of their high
bits. Cell follows cell, and channel channel, from the lowest bit on.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from ...arrays import Array

FRAME_HEADER_BYTES = 8
FROM_EDGE, FROM_PREVIOUS, FROM_LAST_VECTOR, FROM_NEW_VECTOR = range(4)
NO_DIRECTION, ACROSS, DOWN = 0, 4, 8
FROM_LEFT, FROM_ABOVE = FROM_EDGE | ACROSS, FROM_EDGE | DOWN
LADDER_SHIFT, WIDTHS_SHIFT = 4, 7
VECTOR_BYTES = 2
MAX_BLOCK_BYTES = 1 + VECTOR_BYTES + 5 + 64

# The bits that classes 1 to 3 take off a channel of 8. A ladder has no classes, two or four.
LADDERS = ((0, 0, 0), (0, 0, 0), (2, 0, 0), (3, 0, 0), (8, 0, 0), (1, 2, 8), (2, 4, 8), (2, 4, 6))
NO_RESIDUAL, FLAT = 0, 1
N_LADDERS, N_WIDTHS = len(LADDERS), 512
DETAIL_BYTES = 0  # A ladder's row has its bytes of details, and then its classes' drops, repeated in every channel.


class Tables(NamedTuple):
    widths: Array  # uint32 (N_WIDTHS,), a cell of each number's widths.
    numbers: Array  # The number of the least widths that hold some lengths, which are its digits in base bits + 1.
    ladders: Array  # uint32 (N_LADDERS, 4).
    spread: int  # Channel 1 times this is what is taken from a cell.


@functools.cache
def tables_of(bits: int, n_channels: int, decorrelated: bool) -> Tables:
    per_cell, units = 32 // bits, 1 << bits * np.arange(32 // bits)
    choices = np.zeros((N_WIDTHS, per_cell), np.int64)
    if bits == 16:
        choices[: 17 * 17] = list(itertools.product(range(17), repeat=2))
    else:
        choices[:, :3] = list(itertools.product([0, 1, 2, 3, 4, 5, 6, 8], repeat=3))
        choices[:, 3] = choices[:, 2] if n_channels == 4 else 0
    lengths = np.array(list(itertools.product(range(bits + 1), repeat=per_cell)), np.int8)[:, ::-1]
    holds = np.logical_and.reduce([lengths[:, None, i] <= choices[:, i] for i in range(per_cell)])
    numbers = np.where(holds, choices.sum(axis=1).astype(np.int8), np.int8(127)).argmin(axis=1).astype(np.uint16)

    ladders = np.zeros((N_LADDERS, 4), np.uint32)
    ladders[:, 1:] = np.array(LADDERS) * (bits // 8) * units.sum()
    ladders[FLAT:, DETAIL_BYTES] = [1 + 2 * np.count_nonzero(drops[:2]) for drops in LADDERS[FLAT:]]
    spread = int(units[:n_channels].sum() - units[1]) if decorrelated else 0
    return Tables((choices @ units).astype(np.uint32), numbers, ladders, spread)
