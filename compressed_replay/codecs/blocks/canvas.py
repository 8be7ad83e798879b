"""How frames are laid on a *canvas*, where blocks are coded.

A frame is a grid of *cells* of 32 bits. A cell is a pixel's red, green and blue bytes and a zero, or else the next
four bytes of a row: four channels of 8 bits, or two of 16. A block is four rows of four cells.

A canvas holds two frames: the one before, and the current one. Each is padded with zeros to whole blocks, and has a
row of zeros above it and four cells of zeros to its left.
"""

import math
from typing import NamedTuple

import numpy as np

from ...arrays import Array
from ...kernels import vectors
from ...kernels.jit import helper, routine
from ...kernels.memory import aligned_zeros, choose, copy_bytes
from ..layout import Layout

PLAIN_ROWS, RGB_LAST, RGB_FIRST = range(3)
BLOCK_SIDE, BLOCK_ROW_BYTES = 4, 16
MARGIN_BYTES = 16

_MIN_SIDE = 16
_MAX_FRAME_BYTES = 64 << 20


class Grid(NamedTuple):
    """All sizes and offsets are in bytes."""

    order: int  # How the frame's bytes become cells.
    n_rows: int
    row_bytes: int  # Of one row in the frame; with RGB_FIRST, of one channel.
    picture_rows: int  # An RGB_FIRST frame may be several pictures of so many rows, laid one below another.
    blocks_down: int
    blocks_across: int
    pitch: int  # Of the canvas's rows.
    previous: int  # Where the two frames start. A decoder swaps them at each frame.
    current: int
    size: int


def grid_of(layout: Layout) -> Grid | None:
    """None unless the frames are images of integers."""
    lengths, dtype = [length for length in layout.frame_shape if length > 1], layout.dtype
    if dtype.kind not in "iu" or sum(length >= _MIN_SIDE for length in lengths) < 2:
        return None
    if not 0 < layout.frame_bytes <= _MAX_FRAME_BYTES or layout.frame_bytes % layout.row_bytes:
        return None
    order, row_bytes, picture_rows = PLAIN_ROWS, layout.row_bytes, 1
    n_rows, n_cells = layout.frame_bytes // row_bytes, math.ceil(row_bytes / 4)
    if dtype.itemsize == 1 and len(lengths) > 2:
        has_channels_last = row_bytes > lengths[-1]
        if has_channels_last and lengths[-1] % 3 == 0 and row_bytes >= 3 * _MIN_SIDE:
            order, n_cells = RGB_LAST, row_bytes // 3
        elif not has_channels_last and lengths[-3] % 3 == 0:
            order, n_rows, n_cells, picture_rows = RGB_FIRST, n_rows // 3, row_bytes, lengths[-2]
    down, across = math.ceil(n_rows / BLOCK_SIDE), math.ceil(n_cells / BLOCK_SIDE)
    pitch = MARGIN_BYTES + BLOCK_ROW_BYTES * across
    previous = pitch + MARGIN_BYTES
    current = previous + (BLOCK_SIDE * down + 1) * pitch
    size = current + BLOCK_SIDE * down * pitch
    return Grid(order, n_rows, row_bytes, picture_rows, down, across, pitch, previous, current, size)


def blank_canvas(grid: Grid, dtype: np.dtype[np.generic]) -> Array:
    """Its dtype is that of a channel, for which kernels are compiled."""
    return aligned_zeros(grid.size).view(np.uint16 if dtype.itemsize == 2 else np.uint8)


def corners_of(grid: Grid) -> Array:
    """Where each block starts in a frame."""
    rows, columns = np.divmod(np.arange(grid.blocks_down * grid.blocks_across), grid.blocks_across)
    return BLOCK_SIDE * grid.pitch * rows + BLOCK_ROW_BYTES * columns


@helper
def vector_offset(pitch: int, previous: int, current: int, vector: int) -> int:
    """Where on the canvas a vector would put the source of a frame's first block."""
    right, twice_down = (vector & 255 ^ 128) - 128, (vector >> 8 ^ 128) - 128
    return choose(twice_down & 1 == 1, current, previous) + (twice_down >> 1) * pitch + 4 * right


@helper
def _first_channel(grid: Grid, row: int) -> int:
    """Where a row of an RGB_FIRST frame starts."""
    return (row + 2 * (row - row % grid.picture_rows)) * grid.row_bytes


@routine
def put_frame(canvas: Array, corner: int, grid: Grid, frames: Array, start: int) -> None:
    """Lay the frame at offset ``start`` of ``frames`` on the canvas. The last 16 pixels of a row may overlap others."""
    width, plane = grid.row_bytes, grid.picture_rows * grid.row_bytes
    for row in range(grid.n_rows):
        to = corner + row * grid.pitch
        if grid.order == PLAIN_ROWS:
            copy_bytes(canvas, to, frames, start + row * width, width)
        elif grid.order == RGB_LAST:
            for first in range(0, width // 3, 16):
                x = min(first, width // 3 - 16)
                vectors.store_cells(canvas, to + 4 * x, vectors.load_triples(frames, start + row * width + 3 * x))
        else:
            at = start + _first_channel(grid, row)
            for first in range(0, width, 16):
                x = min(first, width - 16)
                red, green = vectors.load_singles(frames, at + x), vectors.load_singles(frames, at + plane + x)
                blue = vectors.load_singles(frames, at + 2 * plane + x)
                vectors.store_cells(canvas, to + 4 * x, red | green << 8 | blue << 16)


@routine
def take_frame(canvas: Array, corner: int, grid: Grid, frames: Array, start: int) -> None:
    """The reverse of ``put_frame``."""
    width, plane = grid.row_bytes, grid.picture_rows * grid.row_bytes
    for row in range(grid.n_rows):
        source = corner + row * grid.pitch
        if grid.order == PLAIN_ROWS:
            copy_bytes(frames, start + row * width, canvas, source, width)
        elif grid.order == RGB_LAST:
            for first in range(0, width // 3, 16):
                x = min(first, width // 3 - 16)
                vectors.store_triples(frames, start + row * width + 3 * x, vectors.load_cells(canvas, source + 4 * x))
        else:
            at = start + _first_channel(grid, row)
            for first in range(0, width, 16):
                x = min(first, width - 16)
                cells = vectors.load_cells(canvas, source + 4 * x)
                for channel in range(3):
                    vectors.store_singles(frames, at + channel * plane + x, cells >> 8 * channel)
