"""Code a frame's residual, as ``syntax`` describes."""

from ...arrays import Array
from ...kernels.jit import helper
from ...kernels.memory import (
    bit_count,
    bit_length,
    choose,
    clear_bytes,
    load8,
    load16,
    load32,
    load64,
    same_bytes,
    store8,
    store16,
    store32,
)
from ...kernels.prefix import unzigzag, zigzag
from . import syntax
from .syntax import STRIP, Coder, Frame, Habits, code

_VALUES_FOLLOW = _LARGE = 15
Values = tuple[int, int, int]


@helper
def _get(residual: Array, index: int) -> int:
    if residual.itemsize == 2:
        return (load16(residual, 2 * index) ^ 1 << 15) - (1 << 15)
    return (load32(residual, 4 * index) ^ 1 << 31) - (1 << 31)


@helper
def _set(residual: Array, index: int, value: int) -> None:
    if residual.itemsize == 2:
        store16(residual, 2 * index, value)
    else:
        store32(residual, 4 * index, value)


@helper
def _code_values(coder: Coder, values: Values, count: int, left: int, above: int) -> Values:
    """Each is zigzagged. A large one follows as its number of digits, and those."""
    activity, nearest, found = (left + 1 >> 1) + (above + 1 >> 1), choose(left != 0, left, above), (0, 0, 0)
    last = choose(nearest & 1 == 1, nearest + 1 >> 1, -(nearest >> 1))
    for channel in range(count):
        folded = zigzag(values[channel]) if coder.writes else 0
        context = (7 * channel + min(max(last, -3), 3) + 3) * 5 + activity
        symbol = code(coder, syntax.VALUE, context, min(folded, _LARGE))
        if symbol == _LARGE:
            rest = max(folded - _LARGE, 0)
            for digit in range(min(code(coder, syntax.LENGTH, 0, bit_length(rest) + 3 >> 2), 8)):
                symbol += code(coder, syntax.DIGIT, 0, rest >> 4 * digit & 15) << 4 * digit
        last = unzigzag(symbol)
        found = (
            choose(channel == 0, last, found[0]),
            choose(channel == 1, last, found[1]),
            choose(channel == 2, last, 0),
        )
    return found


@helper
def _pattern_of(values: Values) -> int:
    low, high = min(values[0], values[1], values[2]), max(values[0], values[1], values[2])
    channels = (values[0] != 0) + 2 * (values[1] != 0) + 4 * (values[2] != 0)
    if low >= 0 and high <= 1:
        return channels
    return 7 + channels if low == -1 and high <= 0 else _VALUES_FOLLOW


@helper
def _code_pixel(
    coder: Coder,
    residual: Array,
    wanted: Array,
    start: int,
    places: Array,
    pixel: int,
    context: int,
    left: int,
    above: int,
) -> int:
    """:param places: of each pixel's channels in the flat residuals, from ``start`` on. Return its move."""
    total, n_channels = 0, places.shape[1]
    for first in range(0, n_channels, 3):
        count, values, at = min(n_channels - first, 3), (0, 0, 0), 8 * (pixel * n_channels + first)
        red, green = start + load64(places, at), start + load64(places, at + 8 * min(count - 1, 1))
        blue = start + load64(places, at + 8 * (count - 1))
        if coder.writes:
            values = _get(wanted, red), _get(wanted, green) if count > 1 else 0, _get(wanted, blue) if count > 2 else 0
        pattern = code(coder, syntax.PATTERN, context, _pattern_of(values) if coder.writes else 0)
        if pattern == _VALUES_FOLLOW:
            values = _code_values(coder, values, count, left, above)
        else:
            sign, channels = choose(pattern <= 7, 1, -1), choose(pattern <= 7, pattern, pattern - 7)
            values = sign * (channels & 1), sign * (channels >> 1 & 1), sign * (channels >> 2)
        # Backwards, since a channel that is not there has the place of an earlier one.
        _set(residual, blue, values[2])
        _set(residual, green, values[1])
        _set(residual, red, values[0])
        total += values[0] + values[1] + values[2]
    return 1 + (total < 0) + 2 * (abs(total) > 2)


@helper
def _code_patch(
    coder: Coder,
    frame: Frame,
    habits: Habits,
    wanted: Array,
    places: Array,
    start: int,
    corner: int,
    side: int,
    strip: int,
) -> None:
    """:param start: of its values, ``corner`` of its moves, and ``strip`` of its word's masks."""
    moves, residual, pitch = frame.moves, frame.residual, frame.moves.shape[1]
    clear_bytes(residual, start * residual.itemsize, residual.strides[1])
    for down in range(side):
        for across in range(0, side, STRIP):
            at, first, width, mask = corner + down * pitch + across, down * side + across, min(side - across, STRIP), 0
            for i in range(width if coder.writes else 0):
                for channel in range(places.shape[1]):
                    mask |= (_get(wanted, start + places[first + i, channel]) != 0) << i
            likely, strip, after_move = load8(habits.word_masks, strip), strip + 1, load8(moves, at - 1) != 0
            mask, before = syntax.code_mask(coder, syntax.PIXEL_MASK, moves, at, width, mask, likely, after_move)
            is_crowded = bit_count(mask) > 2
            while mask:
                i, mask = bit_length(mask & -mask) - 1, mask & mask - 1
                left, above, was = load8(moves, at + i - 1), load8(moves, at + i - pitch), before >> 8 * i & 255
                context = ((5 * left + above) * 3 + choose(was > 2, was - 2, was)) * 2 + is_crowded
                store8(
                    moves, at + i, _code_pixel(coder, residual, wanted, start, places, first + i, context, left, above)
                )


@helper
def _changes(frame: Frame, wanted: Frame, patch: int) -> bool:
    is_marked, size = load8(wanted.marks, patch), frame.residual.strides[1]
    if is_marked != load8(frame.marks, patch):
        return True
    return is_marked != 0 and not same_bytes(wanted.residual, patch * size, frame.residual, patch * size, size)


@helper
def code_residual(coder: Coder, frame: Frame, habits: Habits, wanted: Frame, places: Array, is_first: bool) -> None:
    (n_rows, n_columns), changes, changed = frame.marks.shape, frame.residual_changes, 0
    (_, n_parts, n_strips), side, pitch = (
        habits.word_masks.shape,
        (len(frame.moves) - 1) // n_rows,
        frame.moves.shape[1],
    )
    shift, (row_bytes, patch_bytes, _) = bit_length(n_parts) >> 1, frame.words.strides
    for row in range(n_rows):
        differs = False
        for column in range(n_columns if coder.writes else 0):
            differs |= _changes(frame, wanted, row * n_columns + column)
        changed = min(code(coder, syntax.ROW, 4 + 2 * is_first + changed, int(differs)), 1)
        start = (row + 1) * changes.shape[1] + 1
        if not changed:
            clear_bytes(changes, start, n_columns)
            continue
        for first in range(0, n_columns, STRIP):
            width, mask = min(n_columns - first, STRIP), 0
            for i in range(width if coder.writes else 0):
                mask |= _changes(frame, wanted, row * n_columns + first + i) << i
            mask, _ = syntax.code_mask(coder, syntax.PATCH_MASK, changes, start + first, width, mask, 0, False)
            while mask:
                column, mask = first + bit_length(mask & -mask) - 1, mask & mask - 1
                store8(changes, start + column, 1)
                patch, corner = row * n_columns + column, (row * side + 1) * pitch + column * side + 1
                word = load16(frame.words, (row >> shift) * row_bytes + (column >> shift) * patch_bytes)
                part = word * n_parts + ((row & (1 << shift) - 1) << shift | column & (1 << shift) - 1)
                is_cleared, likely = int(load8(wanted.marks, patch) == 0), load8(habits.word_residuals, part)
                if load8(frame.marks, patch) and code(coder, syntax.CLEARED, likely, is_cleared):
                    store8(frame.marks, patch, 0)
                    for down in range(side):
                        clear_bytes(frame.moves, corner + down * pitch, side)
                else:
                    store8(frame.marks, patch, 1)
                    size = frame.residual.shape[2]
                    _code_patch(
                        coder, frame, habits, wanted.residual, places, patch * size, corner, side, part * n_strips
                    )
