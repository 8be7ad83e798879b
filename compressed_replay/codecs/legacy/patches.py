"""The tracks that the neural levels wrote up to release 0.3.0.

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

Grid = tuple[int, ...]
HEIGHT, WIDTH, TABLE_START, N_BOOKS, STEP = range(5)  # Columns of `grids`.
MAX_LEVELS = 4
LEVEL_BITS = 3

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
def paint_patch(
    canvas: Array, background: Array, table: Array, grid: Grid, n_words: int, words: Array, top: int, left: int
) -> None:
    n_planes, height, width = canvas.shape
    patch_height, patch_width, table_start, n_books, _ = grid
    n_rows, n_columns = min(patch_height, height - top), min(patch_width, width - left)
    size = n_planes * patch_height * patch_width
    for plane in range(n_planes):
        for row in range(n_rows):
            first = table_start + (plane * patch_height + row) * patch_width
            for column in range(n_columns):
                value = np.int64(background[plane, top + row, left + column])
                for book in range(n_books):
                    value += table[first + (book * n_words + words[book]) * size + column]
                canvas[plane, top + row, left + column] = held(canvas, value)
