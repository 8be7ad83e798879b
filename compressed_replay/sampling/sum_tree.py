"""Draw steps in proportion to their masses, in 2.3 bytes a step.

A mass is kept as a *code*: the upper 16 bits of a float32 without its sign, which is within 0.2% of it.
Code 0 marks a step that cannot be drawn. Each segment holds its own codes in leaves, each with its sum.
Above them, ``sums`` is (groups, 1 + GROUP_ROWS): the total of a group of the table's rows, then each one's.
A sum is always recomputed from its children, so rounding errors never build up.
"""

from typing import Any

import numpy as np

from ..arrays import Array
from ..kernels.jit import helper, kernel, lean_kernel, view_helper
from ..kernels.memory import bytes_at, load16, load64, store16, store64
from ..kernels.search import last_at_most64
from ..storage.block import LEAF_BYTES, LEAF_STEPS
from ..storage.progress import NEXT, OLDEST
from ..storage.table import COUNT, FIRST_STEP, PRIORITIES, STEP_BITS, STREAM, find_row

GROUP_ROWS = 32
LEAST_CODE, UNIT_CODE, MOST_CODE = 0x0100, 0x7F00, 0xFEFF
_DROPPED_BITS = 15


def masses_of(codes: Array) -> Array:
    return (codes.astype(np.uint32) << _DROPPED_BITS).view(np.float32).astype(np.float64)


@helper
def _code_offset(step: int) -> int:
    return step // LEAF_STEPS * LEAF_BYTES + 8 + step % LEAF_STEPS * 2


@view_helper
def _leaves(table: Array, row: int) -> Array:
    return bytes_at(table[row, PRIORITIES], _code_offset(table[row, COUNT] - 1) + 2)


@helper
def _mass(leaves: Array, at: int) -> Any:
    return np.float64(np.uint32(load16(leaves, at) << _DROPPED_BITS).view(np.float32))


@helper
def _sum_at(leaves: Array, at: int) -> Any:
    return np.int64(load64(leaves, at)).view(np.float64)


@helper
def _add_up_row(table: Array, sums: Array, row: int) -> None:
    leaves, total = _leaves(table, row), 0.0
    for at in range(0, len(leaves), LEAF_BYTES):
        total += _sum_at(leaves, at)
    group = sums[row // GROUP_ROWS]
    group[1 + row % GROUP_ROWS] = total
    total = 0.0
    for row_total in group[1:]:
        total += row_total
    group[0] = total


@helper
def _fill(table: Array, sums: Array, row: int, start: int, stop: int, code: int) -> None:
    """Give one code to some steps of a segment, and recompute the sums above them."""
    leaves = _leaves(table, row)
    for step in range(start, stop):
        store16(leaves, _code_offset(step), code)
    for leaf in range(start // LEAF_STEPS, (stop - 1) // LEAF_STEPS + 1):
        total = 0.0
        for at in range(leaf * LEAF_BYTES + 8, min((leaf + 1) * LEAF_BYTES, len(leaves)), 2):
            total += _mass(leaves, at)
        store64(leaves, leaf * LEAF_BYTES, np.float64(total).view(np.int64))
    _add_up_row(table, sums, row)


@lean_kernel
def add_up(table: Array, sums: Array) -> None:
    for row in range(len(table)):
        _add_up_row(table, sums, row)


@lean_kernel
def catch_up(table: Array, index: Array, sums: Array, steps: Array, seen: Array, new_code: int) -> None:
    """Give ``new_code`` to the steps added since ``steps`` was ``seen``, and 0 to those that have left the window."""
    for stream in range(steps.shape[1]):
        for which, code in ((NEXT, new_code), (OLDEST, 0)):
            step, end = seen[which, stream], steps[which, stream]
            if step < end and find_row(table, index, stream, step) < 0:
                # Pass over what was dropped before the stream's first segment.
                step = max(step, _first_step(table, index, stream, end))
            while step < end:
                row, stop = find_row(table, index, stream, step), step + 1
                if row >= 0:
                    first = table[row, FIRST_STEP]
                    stop = min(end, first + table[row, COUNT])
                    _fill(table, sums, row, step - first, stop - first, code)
                step = stop
            seen[which, stream] = end


@helper
def _first_step(table: Array, index: Array, stream: int, default: int) -> int:
    nearest = last_at_most64(index, 0, 8, len(table), stream << STEP_BITS)
    for row in index[1, nearest : nearest + 2]:
        if table[row, STREAM] == stream:
            return table[row, FIRST_STEP]
    return default


@lean_kernel
def set_masses(table: Array, sums: Array, places: Array, masses: Array) -> int:
    """Set the masses at those places that are somewhere. Return the highest code written, or 0."""
    highest = 0
    for i in range(len(places)):
        if places[i, 0] >= 0:
            bits = int(np.float32(masses[i]).view(np.uint32))
            code = min(max((bits + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS, LEAST_CODE), MOST_CODE)
            _fill(table, sums, places[i, 0], places[i, 1], places[i, 1] + 1, code)
            highest = max(highest, code)
    return highest


@kernel
def get_codes(table: Array, places: Array) -> Array:
    codes = np.empty(len(places), np.uint16)
    for i in range(len(places)):
        codes[i] = load16(_leaves(table, places[i, 0]), _code_offset(places[i, 1]))
    return codes


@helper
def _search(data: Array, start: int, stop: int, stride: int, rest: float) -> tuple[int, float]:
    """Where a running total of codes (at a stride of 2) or sums passes ``rest``, and what is left of that there.

    Rounding never leads to an empty entry.
    """
    found, passed = start, 0.0
    for at in range(start, stop, stride):
        mass = _mass(data, at) if stride == 2 else _sum_at(data, at)
        if mass > 0:
            found, rest, passed = at, rest - passed, mass
            if rest < mass:
                break
    return found, rest


@kernel
def draw(table: Array, sums: Array, n_streams: int, lots: Array, masses: Array) -> Array:
    """The ids at which the running total of the masses passes these shares of the whole. Fills in their masses."""
    ids, groups = np.empty(len(lots), np.int64), np.flatnonzero(sums[:, 0])
    starts = np.zeros(len(groups) + 1)
    for i in range(len(groups)):
        starts[i + 1] = starts[i] + sums[groups[i], 0]
    for i in range(len(lots)):
        # Floats that are not negative are ordered as their bits are.
        wanted = np.float64(lots[i] * starts[-1])
        nearest = last_at_most64(starts, 0, 8, len(groups), wanted.view(np.int64))
        group, rest = groups[nearest], wanted - starts[nearest]
        at, rest = _search(sums[group], 8, 8 * (1 + GROUP_ROWS), 8, rest)
        row = group * GROUP_ROWS + at // 8 - 1
        leaves = _leaves(table, row)
        leaf, rest = _search(leaves, 0, len(leaves), LEAF_BYTES, rest)
        code_at, _ = _search(leaves, leaf + 8, min(leaf + LEAF_BYTES, len(leaves)), 2, rest)
        step = table[row, FIRST_STEP] + leaf // LEAF_BYTES * LEAF_STEPS + (code_at - leaf - 8) // 2
        ids[i], masses[i] = step * n_streams + table[row, STREAM], _mass(leaves, code_at)
    return ids
