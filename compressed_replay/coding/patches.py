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

from .jit import helper
from .memory import Array, add_four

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
def grid_shape(image: Array, grid: Array) -> tuple[int, int]:
    return -(-image.shape[1] // grid[HEIGHT]), -(-image.shape[2] // grid[WIDTH])


@helper
def held(canvas: Array, value: Any) -> int:
    return min(max(value, 0), 255) if canvas.itemsize == 1 else value


@helper
def paint_patch(
    canvas: Array, background: Array, table: Array, grid: Array, n_words: int, words: Array, top: int, left: int
) -> None:
    n_planes, height, width = canvas.shape
    patch_height, patch_width, n_books = grid[HEIGHT], grid[WIDTH], grid[N_BOOKS]
    n_rows, n_columns = min(patch_height, height - top), min(patch_width, width - left)
    size = n_planes * patch_height * patch_width
    in_fours = canvas.itemsize == 1 and n_books == 1 and n_columns & 3 == 0
    first = grid[TABLE_START] + words[0] * size
    for plane in range(n_planes):
        for row in range(n_rows):
            pixel = (plane * patch_height + row) * patch_width
            if in_fours:
                at, column = (plane * height + top + row) * width + left, 0
                while column < n_columns:
                    add_four(canvas, background, at + column, table, 2 * (first + pixel + column))
                    column += 4
                continue
            for column in range(n_columns):
                value = np.int64(background[plane, top + row, left + column])
                for book in range(n_books):
                    value += table[grid[TABLE_START] + (book * n_words + words[book]) * size + pixel + column]
                canvas[plane, top + row, left + column] = held(canvas, value)
