"""Pack a segment's fixed-size records column by column, and read them in place.

Packed records start with three uint32 for each column: how it is packed, its number of values
and where they start. Then, for each column, come the values and what picks among them:

* PLAIN: one value for each record.
* PALETTE: the distinct values, then each record's index in as few bits as will do.
* RUNS: the value of each run of equal records, then each run's first record as uint16.

``columns`` is int64, (n, 2): each column's offset in a record and its size, in bytes.
"""

import numpy as np

from ..arrays import Array
from ..kernels.jit import helper, kernel
from ..kernels.memory import bit_length, copy_bytes, load32, load64, same_bytes, store16, store32, store64
from ..kernels.prefix import peek_bits, put_bits
from ..kernels.search import last_at_most16

PLAIN, PALETTE, RUNS = range(3)
MAX_RECORDS = 1 << 16
_ENTRY_BYTES = 12
_PADDING_BYTES = 8
_MAX_PALETTE = 64


@helper
def _same_value(records: Array, first: int, second: int, offset: int, size: int) -> bool:
    first_at, second_at = first * records.shape[1] + offset, second * records.shape[1] + offset
    if size == 4:
        return load32(records, first_at) == load32(records, second_at)
    if size >= 8 and load64(records, first_at) != load64(records, second_at):
        return False
    return size == 8 or same_bytes(records, first_at, records, second_at, size)


@helper
def copy_value(target: Array, at: int, source: Array, source_at: int, size: int) -> None:
    if size == 4:
        store32(target, at, load32(source, source_at))
    elif size == 8:
        store64(target, at, load64(source, source_at))
    else:
        copy_bytes(target, at, source, source_at, size)


@helper
def _picker_bytes(packing: int, n_values: int, n_records: int) -> int:
    if packing == PALETTE:
        return n_records * bit_length(n_values - 1) + 7 >> 3
    return 2 * n_values if packing == RUNS else 0


def pack_records(records: Array, firsts: Array, counts: Array, columns: Array) -> tuple[Array, Array]:
    """Pack runs of uint8 (n, record bytes), each column in whichever way is smallest.

    :return: the packed runs, one after another, and the size of each.
    """
    sizes = np.empty(len(counts), np.int64)
    room = np.empty(
        counts.sum() * records.shape[1] + len(counts) * (_ENTRY_BYTES * len(columns) + 2 * _PADDING_BYTES), np.uint8
    )
    _pack_runs(records, firsts, counts, columns, room, sizes)
    room.resize(sizes.sum(), refcheck=False)
    return room, sizes


@kernel
def _pack_runs(records: Array, firsts: Array, counts: Array, columns: Array, out: Array, sizes: Array) -> None:
    runs, picks = np.empty(counts.max(), np.int64), np.empty(counts.max(), np.int64)
    palette, at = np.empty(_MAX_PALETTE + 1, np.int64), 0
    for i in range(len(counts)):
        sizes[i] = _pack(records[firsts[i] : firsts[i] + counts[i]], columns, out[at:], runs, picks, palette)
        at += sizes[i]


@helper
def _pack(records: Array, columns: Array, out: Array, runs: Array, picks: Array, palette: Array) -> int:
    n_records, record_bytes = records.shape
    at, most_distinct = _ENTRY_BYTES * len(columns), min(_MAX_PALETTE, n_records // 4)
    for column in range(len(columns)):
        offset, size = columns[column, 0], columns[column, 1]
        n_runs = n_distinct = pick = 0
        for row in range(n_records):
            if row == 0 or not _same_value(records, row, row - 1, offset, size):
                runs[n_runs] = row
                n_runs += 1
                if n_distinct <= most_distinct:
                    palette[n_distinct], pick = row, 0
                    while not _same_value(records, row, palette[pick], offset, size):
                        pick += 1
                    n_distinct = max(n_distinct, pick + 1)
            picks[row] = pick

        packing, n_values, least = PLAIN, n_records, n_records * size
        for other, count in ((RUNS, n_runs), (PALETTE, n_distinct)):
            n_bytes = count * size + _picker_bytes(other, count, n_records)
            # Only a plain column can be rewritten in place, which is worth an eighth of its bytes.
            if n_bytes < min(least, n_records * size * 7 // 8) and (other == RUNS or count <= most_distinct):
                packing, n_values, least = other, count, n_bytes
        store32(out, _ENTRY_BYTES * column, packing)
        store32(out, _ENTRY_BYTES * column + 4, n_values)
        store32(out, _ENTRY_BYTES * column + 8, at)
        for i in range(n_values):
            row = i if packing == PLAIN else runs[i] if packing == RUNS else palette[i]
            copy_value(out, at + i * size, records, row * record_bytes + offset, size)
            if packing == RUNS:
                store16(out, at + n_values * size + 2 * i, row)
        if packing == PALETTE:
            at_bit = 8 * (at + n_values * size)
            for row in range(n_records):
                at_bit = put_bits(out, at_bit, picks[row], bit_length(n_values - 1))
        at += least
    store64(out, at, 0)
    return at + _PADDING_BYTES


@helper
def _entry(packed: Array, column: int) -> tuple[int, int, int]:
    at = _ENTRY_BYTES * column
    return load32(packed, at), load32(packed, at + 4), load32(packed, at + 8)


@kernel
def records_are_sound(packed: Array, n_records: int, columns: Array) -> bool:
    """Whether ``value_offset`` stays within bytes that came from outside."""
    if len(packed) < _ENTRY_BYTES * len(columns):
        return False
    for column in range(len(columns)):
        packing, n_values, at = _entry(packed, column)
        if packing > RUNS or not (n_records if packing == PLAIN else 1) <= n_values <= n_records:
            return False
        end = at + n_values * columns[column, 1] + _picker_bytes(packing, n_values, n_records)
        if end + _PADDING_BYTES > len(packed):
            return False
    return True


@helper
def value_offset(packed: Array, row: int, column: int, size: int) -> tuple[int, bool]:
    """Where a record's value lies, and whether it is that record's alone."""
    packing, n_values, at = _entry(packed, column)
    picker, pick = at + n_values * size, row
    if packing == PALETTE:
        n_bits = bit_length(n_values - 1)
        pick = min(peek_bits(packed, 8 * picker + row * n_bits) & (1 << n_bits) - 1, n_values - 1)
    elif packing == RUNS:
        pick = last_at_most16(packed, picker, 2, n_values, row)
    return at + pick * size, packing == PLAIN
