"""What the symbols of a frame are, and what is kept while they are coded.

A group of frames is one rANS stream. Each frame is coded as changes to the one before, and the first as changes to
zeros. A frame is its *head*, its words, and then its residual: a whole number of steps for each value.

Words and residual go row by row. A row starts with whether it changed at all. If so, each *strip* of four patches
has a *mask* of those that changed.

- For each codebook, a changed patch has a *kind*, which says where its word comes from. A new word follows as two
  digits. Alike words share the first, whose table depends on a neighbour's first digit, and on the patch's position
  or on its word of the codebook before.
- A changed residual has a mask for each strip of four pixels. Each pixel in a mask has a *pattern* for every three
  channels: which of them move by one step, and which way, or that their values follow.

Each symbol is one of 16. Its *context*, which follows from what was coded before it, chooses its table.
"""

import itertools
from typing import NamedTuple

import numpy as np

from ...arrays import Array
from ...kernels import rans
from ...kernels.jit import helper
from ...kernels.memory import choose, load16, load32, load64, store32, store64

BLANK, BARE, FIRST_STEP = range(3)  # Heads: a frame of zeros, one without a residual, or which step its residual has.
GROUP_WORDS = rans.N_NARROW  # That share their first digit.
N_RISKS = 4
STRIP = 4

# The families of contexts.
HEAD, ROW, WORD_MASK, KIND, HIGH, LOW, REST, PATCH_MASK, CLEARED, PIXEL_MASK, PATTERN, VALUE, LENGTH, DIGIT = range(14)
STATE, AT, END, CURSOR_BYTES = 0, 8, 16, 24  # Offsets in a cursor. A writer's AT counts its entries.


def families(n_books: int, n_words: int) -> list[tuple[int, int]]:
    """Each family's contexts as (sets, contexts of a set). Those of a set are alike where evidence is thin."""
    n_groups = min(-(-n_words // GROUP_WORDS), rans.N_NARROW)
    of_words = [(n_books * N_RISKS, 32), (n_books * n_groups, n_groups + 1), (n_books * n_groups, n_groups), (1, 1)]
    of_residuals = [(16, 16), (1, 2), (32, 16), (75, 2), (21, 5), (1, 1), (1, 1)]
    return [(17, 1), (8, 1), (16, 16), *of_words, *of_residuals]


def starts_of(n_books: int, n_words: int) -> tuple[int, ...]:
    """Each family's first context, and last the number of contexts."""
    return tuple(itertools.accumulate((a * b for a, b in families(n_books, n_words)), initial=0))


def plane_shape(n_rows: int, n_columns: int) -> tuple[int, int]:
    """A *plane* has a byte for each cell, a row of zeros above them, one column before, and three after."""
    return n_rows + 1, n_columns + STRIP


class Habits(NamedTuple):
    """What is likely in a stream, as uint8. A word's *part* is a patch of level 1 that it covers."""

    place_words: Array  # A plane: whether a patch of the words' level mostly has any.
    place_residuals: Array  # A plane: whether a patch of level 1 mostly has a residual.
    word_risks: Array  # (codebooks, words): a class of how often a later codebook has a word too.
    word_residuals: Array  # (words, parts): whether a patch with this first word often has a residual,
    word_masks: Array  # (words, parts, strips): and which of its pixels then often move.


class Coder(NamedTuple):
    writes: bool
    data: Array  # To read.
    entries: Array  # int32, to write: 16 times a context, plus its symbol.
    cursor: Array
    tables: Array
    table_of: Array  # uint16, for each context. Contexts with alike symbols share a table.
    starts: tuple[int, ...]


class Frame(NamedTuple):
    """The last frame that was coded. The last four are planes, which the next frame overwrites as it goes."""

    words: Array  # int16 (rows, columns, codebooks).
    residual: Array  # (rows, columns, values) of level 1. Where a patch is not marked, it means nothing.
    marks: Array  # bool (rows, columns): whether a patch has a residual.
    word_changes: Array
    kinds: Array  # For each codebook, in four classes.
    residual_changes: Array
    moves: Array  # For each pixel: 0 if it stayed, odd if it moved up, and 3 or 4 if by over two steps in all.


def new_frame(word_shape: tuple[int, int, int], shape: tuple[int, int, int], side: int, dtype: type) -> Frame:
    (rows, columns, _), of_words = shape, plane_shape(*word_shape[:2])
    planes = of_words, (word_shape[2], *of_words), plane_shape(rows, columns), plane_shape(rows * side, columns * side)
    codes: tuple[Array, ...] = np.zeros(word_shape, np.int16), np.empty(shape, dtype), np.zeros((rows, columns), bool)
    return Frame(*codes, *(np.zeros(each, np.uint8) for each in planes))


@helper
def code(coder: Coder, family: int, context: int, symbol: int) -> int:
    """Write the symbol, or read one in its place. So one function serves both, and the two cannot disagree."""
    cursor, context, at = coder.cursor, coder.starts[family] + context, load64(coder.cursor, AT)
    if coder.writes:
        coder.entries[at] = context * rans.N_NARROW + symbol
        store64(cursor, AT, at + 1)
        return symbol
    table = load16(coder.table_of, 2 * context)
    symbol, state, at = rans.read_narrow(
        coder.data, load64(cursor, STATE), at, load64(cursor, END), coder.tables, table
    )
    store64(cursor, STATE, state)
    store64(cursor, AT, at)
    return symbol


@helper
def _mask_of(four_cells: int) -> int:
    """A bit for each of four bytes, which are below 8, that is not zero."""
    ones = (four_cells + 0x07070707) >> 3 & 0x01010101
    return (ones | ones >> 7 | ones >> 14 | ones >> 21) & 15


@helper
def code_mask(
    coder: Coder, family: int, plane: Array, at: int, width: int, mask: int, likely: int, left: bool
) -> tuple[int, int]:
    """Code the mask of a strip that starts at an offset of a plane, and clear it there.

    :param likely: the mask to expect if the strip is clear already.
    :return: the mask, and the strip's bytes before.
    """
    own_bytes, cells = (1 << 8 * width) - 1, load32(plane, at)
    before, above = cells & own_bytes, load32(plane, at - plane.shape[1]) & own_bytes
    store32(plane, at, cells - before)
    context = (16 * left + _mask_of(above)) * 16 + choose(before != 0, _mask_of(before), likely)
    return code(coder, family, context, mask) & (1 << width) - 1, before
