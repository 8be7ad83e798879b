"""Code a frame's words, as ``syntax`` describes."""

from ...arrays import Array
from ...kernels.jit import helper
from ...kernels.memory import bit_length, choose, clear_bytes, load8, load16, same_bytes, store8, store16
from . import syntax
from .syntax import STRIP, Coder, Frame, Habits, code

_KEEP_ALL, _NEW, _AS_LEFT, _AS_ABOVE, _KEEP, _CLEAR_ALL, _CLEAR = range(7)  # Kinds. "All" is the later codebooks too.


@helper
def _kind_of(wanted: Array, words: Array, at: int, end: int, left: int, above: int) -> int:
    """:param at: the word's offset, and ``end`` that of the next patch's."""
    all_kept = all_clear = True
    for later in range(at, end, 2):
        all_kept &= load16(wanted, later) == load16(words, later)
        all_clear &= load16(wanted, later) == 0
    word = load16(wanted, at)
    if all_kept:
        return _KEEP_ALL
    if all_clear:
        return _CLEAR_ALL
    if word == load16(words, at):
        return _KEEP
    if word == 0:
        return _CLEAR
    if word == left:
        return _AS_LEFT
    return _AS_ABOVE if word == above else _NEW


@helper
def _group_of(word: int, n_words: int) -> int:
    return word >> 4 if n_words <= 256 else word // (n_words + 255 >> 8) >> 4


@helper
def _code_new_word(coder: Coder, word: int, book: int, n_words: int, context: int, neighbour: int) -> int:
    """:param context: a group of words, or a band of rows. Beyond 256 words, a third digit follows."""
    n_groups, n_rests = min(n_words + 15 >> 4, 16), n_words + 255 >> 8
    beside = choose(neighbour != 0, 1 + _group_of(neighbour, n_words), 0)
    high = code(coder, syntax.HIGH, (book * n_groups + context) * (n_groups + 1) + beside, _group_of(word, n_words))
    high, low = min(high, n_groups - 1), word // n_rests & 15 if coder.writes else 0
    low = code(coder, syntax.LOW, (book * n_groups + high) * n_groups + context, low)
    rest = code(coder, syntax.REST, 0, word % n_rests) if n_rests > 1 else 0
    return min((16 * high + low) * n_rests + rest, n_words - 1)


@helper
def _code_patch(
    coder: Coder, frame: Frame, habits: Habits, wanted: Array, row: int, column: int, risk: int, band: int
) -> None:
    words, kinds, n_words = frame.words, frame.kinds, habits.word_risks.shape[1]
    (_, n_columns, n_books), pitch, context = words.shape, kinds.shape[2], band
    start, cell = 2 * n_books * (row * n_columns + column), (row + 1) * pitch + column + 1
    for book in range(n_books):
        at, end = start + 2 * book, start + 2 * n_books
        word, left = load16(words, at), load16(words, at - 2 * n_books) if column else 0
        above = load16(words, at - 2 * n_books * n_columns) if row else 0
        around = 8 * load8(kinds, cell - 1) + 2 * load8(kinds, cell - pitch) + (word != 0)
        kind = _kind_of(wanted, words, at, end, left, above) if coder.writes else 0
        kind = code(coder, syntax.KIND, (book * syntax.N_RISKS + risk) * 32 + around, kind)
        if kind == _KEEP_ALL:
            return
        store8(kinds, cell, choose(kind == _NEW, 1, choose(kind <= _AS_ABOVE, 2, 3)))
        if kind == _CLEAR_ALL:
            clear_bytes(words, at, end - at)
            return
        if kind == _NEW:
            neighbour = choose(left != 0, left, choose(above != 0, above, word))
            word = _code_new_word(coder, load16(wanted, at), book, n_words, context, neighbour)
        else:
            word = choose(kind == _AS_LEFT, left, choose(kind == _AS_ABOVE, above, choose(kind == _KEEP, word, 0)))
        store16(words, at, word)
        risk, context = load8(habits.word_risks, book * n_words + word), _group_of(word, n_words)
        cell += kinds.shape[1] * pitch


@helper
def _expect_residuals(frame: Frame, habits: Habits, row: int, column: int) -> None:
    """Where a word has changed, it tells more of the residual than the frame before does."""
    (n_rows, n_columns), n_parts = frame.marks.shape, habits.word_residuals.shape[1]
    word, shift = (
        load16(frame.words, row * frame.words.strides[0] + column * frame.words.strides[1]),
        bit_length(n_parts) >> 1,
    )
    for part in range(n_parts):
        y, x = (row << shift) + (part >> shift), (column << shift) + (part & (1 << shift) - 1)
        if y < n_rows and x < n_columns:
            likely = load8(habits.word_residuals, word * n_parts + part) | load8(frame.marks, y * n_columns + x)
            store8(frame.residual_changes, (y + 1) * frame.residual_changes.shape[1] + x + 1, likely)


@helper
def code_words(coder: Coder, frame: Frame, habits: Habits, wanted: Array, is_first: bool) -> None:
    words, changes, changed = frame.words, frame.word_changes, 0
    (n_rows, n_columns, _), (row_bytes, patch_bytes, _) = words.shape, words.strides
    n_bands = min(habits.word_risks.shape[1] + 15 >> 4, 16)
    clear_bytes(frame.kinds, 0, frame.kinds.nbytes)
    for row in range(n_rows):
        differs = coder.writes and not same_bytes(wanted, row * row_bytes, words, row * row_bytes, row_bytes)
        changed, start = (
            min(code(coder, syntax.ROW, 2 * is_first + changed, int(differs)), 1),
            (row + 1) * changes.shape[1] + 1,
        )
        if not changed:
            clear_bytes(changes, start, n_columns)
            continue
        band = row * n_bands // n_rows
        for first in range(0, n_columns, STRIP):
            width, mask = min(n_columns - first, STRIP), 0
            for i in range(width if coder.writes else 0):
                at = row * row_bytes + (first + i) * patch_bytes
                mask |= (not same_bytes(wanted, at, words, at, patch_bytes)) << i
            mask, _ = syntax.code_mask(coder, syntax.WORD_MASK, changes, start + first, width, mask, 0, False)
            while mask:
                column, mask = first + bit_length(mask & -mask) - 1, mask & mask - 1
                store8(changes, start + column, 1)
                risk = 2 * is_first + load8(habits.place_words, start + column)
                _code_patch(coder, frame, habits, wanted, row, column, risk, band)
                _expect_residuals(frame, habits, row, column)
