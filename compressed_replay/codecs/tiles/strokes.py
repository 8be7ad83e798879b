"""What the tile encoder and decoder agree on. ``docs/architecture.md`` describes the method.

A *canvas* is a frame's bytes, padded to a whole number of bands of two rows. A row is ``pitch``
cells of 4 bytes, and a tile is the cell at a position and the cell below it. The *tape* lists the
codebook's words: 8 bytes of tile, then the low 16 bits of its *home*, the position where it was
first seen. A *stroke* paints a run of the tape, moved as a whole to some position.
"""

import numpy as np

from ...arrays import Array
from ...kernels.jit import helper
from ...kernels.memory import load16, load32, load64, store32

WORD_BYTES = 10
POINTER_BITS = 22

# A group starts with three plain numbers: its anchor, its set of tables and the tape's length.
ANCHOR_BITS, VERSION_BITS = 8, 8
GROUP_HEADER_BITS = ANCHOR_BITS + VERSION_BITS + POINTER_BITS

# A frame is its number of strokes, then each stroke's start on the tape, length and position.
COUNT_TABLE, START_TABLE, LENGTH_TABLE, PLACE_TABLE = range(4)
N_TABLES = 4

# Kinds of count. A blank frame is all zeros and leaves the canvas alone: stacks are padded so.
PAINTED, BLANK = range(2)
# Kinds of start: from the tape's beginning, the last stroke's end, or the newest word yet used.
FROM_ZERO, FROM_LAST, FROM_NEWEST = range(3)
# Kinds of position: from home, the last tile painted, below the last stroke's first tile, or
# home moved as the last stroke was.
FROM_HOME, FROM_TILE, FROM_ABOVE, FROM_MOVED = range(4)


@helper
def tile_at(canvas: Array, position: int, pitch: int) -> int:
    return load32(canvas, 4 * position) | load32(canvas, 4 * (position + pitch)) << 32


@helper
def paint(canvas: Array, position: int, pitch: int, tile: int) -> None:
    store32(canvas, 4 * position, tile)
    store32(canvas, 4 * (position + pitch), tile >> 32)


@helper
def word(tape: Array, index: int) -> int:
    return load64(tape, WORD_BYTES * index)


@helper
def home(tape: Array, index: int) -> int:
    return load16(tape, WORD_BYTES * index + 8)


@helper
def distance(tape: Array, index: int, origin: int) -> int:
    """How far word ``index`` lies from home position ``origin``. It wraps on huge frames."""
    return np.int64(np.int16(home(tape, index) - origin))  # type: ignore[return-value]
