"""What the encoder and decoder of the neural levels agree on.

An image is (planes, height, width) of uint8 or int32. A level cuts it into patches. A patch is
painted as the background plus one word from each codebook's table, and then *corrected*: single
pixels move by whole steps. A group starts from the bare background and has one level; each of
its frames lists only the patches that are painted anew. Level 0 has no words and a step of 1.

``grids`` is int64 with a row for each level. ``table`` is flat: by level, codebook and word, the
pixels of a patch. Word 0 is all zeros. ``ranking[level, codebook]`` lists words, commonest first.
"""

from typing import Any

import numpy as np

from ...arrays import Array
from ...kernels.jit import helper
from ...kernels.memory import add_four

Grid = tuple[int, ...]
HEIGHT, WIDTH, TABLE_START, N_BOOKS, STEP = range(5)  # Columns of `grids`.
MAX_LEVELS = 4
LEVEL_BITS = 3
COUNTS_BYTES = 4 * (MAX_LEVELS + 1)  # A track's codes start with its number of frames at each level.

GAP_TABLE, WORD_TABLE, COUNT_TABLE, PLACE_TABLE, SIZE_TABLE = range(5)
N_TABLES = 5
PLAIN, CORRECTED, END, BLANK = range(4)  # Kinds of gap. The last two end a frame.
RANKED, REPEATED = range(2)  # Kinds of word: by its rank, or as in the patch painted before.
NEGATIVE, LARGE = 1, 2  # Bits of a correction's kind. A large one's size follows.


@helper
def grid_of(grids: Array, level: int) -> Grid:
    """A level's row as a tuple, which stays in registers."""
    return (
        grids[level, HEIGHT],
        grids[level, WIDTH],
        grids[level, TABLE_START],
        grids[level, N_BOOKS],
        grids[level, STEP],
    )


@helper
def grid_shape(image: Array, grid: Grid) -> tuple[int, int]:
    return -(-image.shape[1] // grid[HEIGHT]), -(-image.shape[2] // grid[WIDTH])


@helper
def held(canvas: Array, value: Any) -> int:
    return min(max(value, 0), 255) if canvas.itemsize == 1 else value


@helper
def _paint_in_fours(
    canvas: Array, background: Array, table: Array, first: int, at: int, n_rows: int, n_columns: int, stride: int
) -> None:
    for row in range(n_rows):
        for column in range(0, n_columns, 4):
            add_four(
                canvas, background, at + row * canvas.shape[2] + column, table, 2 * (first + row * stride + column)
            )


@helper
def paint_patch(
    canvas: Array, background: Array, table: Array, grid: Grid, n_words: int, words: Array, top: int, left: int
) -> None:
    n_planes, height, width = canvas.shape
    patch_height, patch_width, table_start, n_books, _ = grid
    n_rows, n_columns = min(patch_height, height - top), min(patch_width, width - left)
    size = n_planes * patch_height * patch_width
    if canvas.itemsize == 1 and n_books == 1 and n_columns & 3 == 0:
        first, at = table_start + words[0] * size, top * width + left
        if (size, n_rows, n_columns) == (16, 4, 4):  # With constants, the compiler unrolls the loops.
            _paint_in_fours(canvas, background, table, first, at, 4, 4, 4)
            return
        for plane in range(n_planes):
            start = first + plane * patch_height * patch_width
            _paint_in_fours(
                canvas, background, table, start, at + plane * height * width, n_rows, n_columns, patch_width
            )
        return
    for plane in range(n_planes):
        for row in range(n_rows):
            first = table_start + (plane * patch_height + row) * patch_width
            for column in range(n_columns):
                value = np.int64(background[plane, top + row, left + column])
                for book in range(n_books):
                    value += table[first + (book * n_words + words[book]) * size + column]
                canvas[plane, top + row, left + column] = held(canvas, value)
