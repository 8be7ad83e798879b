"""Kernels that find and read steps through the table of segments.

The table is int64 with a row for each segment, oldest first, and the open ones last. ``index`` is (2, rows):
a key of each row's stream and first step, sorted, and the row of each key. A *place* is a pair: a
segment's row, or -1 for nowhere, and a step's offset in it.
"""

import numpy as np

from ..arrays import Array
from ..kernels import tracks
from ..kernels.jit import helper, kernel, lean_kernel, view_helper
from ..kernels.memory import bytes_at, load8, load32, load64
from ..kernels.search import last_at_most64
from .progress import NEXT, OLDEST
from .records import copy_value, value_offset

# RECORDS and PRIORITIES are addresses. An open segment's records are not packed; its RECORD_BYTES is minus
# the size of one, and its COUNT is the room that it has. Each coded field adds two more columns: its track's
# address and its format's key.
STREAM, FIRST_STEP, COUNT, RECORDS, RECORD_BYTES, PRIORITIES, _FIELDS = range(7)
STEP_BITS = 42


def width(n_coded: int) -> int:
    return _FIELDS + 2 * n_coded


def track_column(number: int) -> int:
    return _FIELDS + 2 * number


@lean_kernel
def count_frames(rows: Array, number: int) -> int:
    total = 0
    for address in rows[:, _FIELDS + 2 * number]:
        total += load64(bytes_at(address, tracks.HEADER_BYTES), tracks.N_FRAMES)
    return total


@helper
def find_row(table: Array, index: Array, stream: int, step: int) -> int:
    """The row whose steps, or whose room for them, include this one, or -1."""
    if len(table) == 0:
        return -1
    row = index[1, last_at_most64(index, 0, 8, len(table), stream << STEP_BITS | step)]
    return row if table[row, STREAM] == stream and 0 <= step - table[row, FIRST_STEP] < table[row, COUNT] else -1


@helper
def find(table: Array, index: Array, steps: Array, step_id: int, guess: int) -> tuple[int, int]:
    """The place of a step. ``guess`` is a row to try first, or -1."""
    step, stream = divmod(step_id, steps.shape[1])
    if not steps[OLDEST, stream] <= step < steps[NEXT, stream]:
        return -1, 0
    row = guess
    if row < 0 or table[row, STREAM] != stream or not 0 <= step - table[row, FIRST_STEP] < table[row, COUNT]:
        row = find_row(table, index, stream, step)
    return (row, step - table[row, FIRST_STEP]) if row >= 0 else (-1, 0)


@lean_kernel
def locate(table: Array, index: Array, steps: Array, ids: Array, places: Array) -> int:
    """Fill in the place of each id. Return how many are nowhere."""
    row, n_missing = -1, 0
    for i in range(len(ids)):
        row, places[i, 1] = find(table, index, steps, ids[i], row)
        places[i, 0] = row
        n_missing += row < 0
    return n_missing


@view_helper
def _records(table: Array, row: int) -> Array:
    size = table[row, RECORD_BYTES]
    return bytes_at(table[row, RECORDS], max(size, -size * table[row, COUNT]))


@helper
def _value(table: Array, row: int, offset: int, columns: Array, column: int) -> tuple[int, bool]:
    """Where a step's value of a column lies in its segment's records, and whether no other step shares it."""
    if table[row, RECORD_BYTES] < 0:
        return -table[row, RECORD_BYTES] * offset + columns[column, 0], True
    return value_offset(_records(table, row), offset, column, columns[column, 1])


@helper
def _ends_episode(table: Array, row: int, offset: int, columns: Array, end_columns: Array) -> bool:
    for column in end_columns:
        at, _ = _value(table, row, offset, columns, column)
        records, size = _records(table, row), columns[column, 1]
        for byte in range(at, at + size):
            if load8(records, byte):
                return True
    return False


@lean_kernel
def follow(
    table: Array,
    index: Array,
    steps: Array,
    columns: Array,
    end_columns: Array,
    ids: Array,
    places: Array,
    counts: Array,
) -> None:
    """Count the steps in a row that are held from each id on, up to an episode's last.

    :param places: (ids, length, 2), receives their places, and nowhere after them. It may have no rows.
    """
    for i in range(len(ids)):
        row, count = -1, 0
        while count < places.shape[1]:
            row, offset = find(table, index, steps, ids[i] + count * steps.shape[1], row)
            if row < 0:
                break
            if len(places):
                places[i, count, 0], places[i, count, 1] = row, offset
            count += 1
            if _ends_episode(table, row, offset, columns, end_columns):
                break
        counts[i] = count
        if len(places):
            places[i, count:, 0] = -1


@lean_kernel
def gather(table: Array, places: Array, columns: Array, wanted: Array, out: Array) -> None:
    """Copy values to ``out``. ``wanted`` has a row for each column to read: its number, its start and its stride.

    Places that are nowhere are passed over.
    """
    for i in range(len(places)):
        if places[i, 0] >= 0:
            for j in range(len(wanted)):
                column = wanted[j, 0]
                at, _ = _value(table, places[i, 0], places[i, 1], columns, column)
                copy_value(out, wanted[j, 1] + i * wanted[j, 2], _records(table, places[i, 0]), at, columns[column, 1])


@kernel
def scatter(table: Array, places: Array, columns: Array, column: int, values: Array) -> Array:
    """Overwrite a column with uint8 ``values`` in place. Return where that could not be done, as it is packed."""
    left, size = np.zeros(len(places), np.bool_), columns[column, 1]
    for i in range(len(places)):
        at, is_own = _value(table, places[i, 0], places[i, 1], columns, column)
        if is_own:
            copy_value(_records(table, places[i, 0]), at, values, i * size, size)
        left[i] = not is_own
    return left


@helper
def _request(table: Array, number: int, columns: Array, link: int, place: Array, side: int, request: Array) -> None:
    row, offset = place[0], place[1]
    at, _ = _value(table, row, offset, columns, link)
    # A link is an int32, and is negative where steps outnumber frames.
    request[tracks.FIRST] = offset + np.int32(load32(_records(table, row), at + 4 * side))
    request[tracks.ADDRESS] = table[row, _FIELDS + 2 * number]
    request[tracks.FORMAT] = table[row, _FIELDS + 2 * number + 1]


@lean_kernel
def request_stacks(
    table: Array, number: int, columns: Array, link: int, places: Array, more: Array, side: int, requests: Array
) -> int:
    """Request a coded field's stacks at ``places`` and, in the slots after them, its twin's at ``more``.

    The two requests of a step are neighbours, so that a codec can share their frames.

    :param link: the field's column of links.
    :param side: 1, or 0 if ``more`` is to be read from the field itself too.
    :return: the number of requests.
    """
    count = 0
    for i in range(max(len(places), len(more))):
        if i < len(places) and places[i, 0] >= 0:
            _request(table, number, columns, link, places[i], 0, requests[count])
            requests[count, tracks.SLOT] = i
            count += 1
        if i < len(more) and more[i, 0] >= 0:
            _request(table, number, columns, link, more[i], side, requests[count])
            requests[count, tracks.SLOT] = len(places) + i
            count += 1
    return count


@kernel
def ids_at(table: Array, groups: Array, steps: Array, positions: Array) -> Array:
    """The ids at positions in the list of all steps held.

    Neighbouring rows with the same steps are a group, which is listed step by step.

    :param groups: (2, closed groups + 1): the position of each one's first step, and its first row.
    """
    n_streams, ids = steps.shape[1], np.empty(len(positions), np.int64)
    n_closed, first_open = groups[0, -1], groups[1, -1]
    open_starts, are_even = np.zeros(len(table) - first_open + 1, np.int64), True
    for stream in range(len(open_starts) - 1):
        count = steps[NEXT, stream] - table[first_open + stream, FIRST_STEP]
        open_starts[stream + 1] = open_starts[stream] + count
        are_even &= count == open_starts[1]
    for i in range(len(positions)):
        if positions[i] < n_closed:
            group = last_at_most64(groups, 0, 8, groups.shape[1], positions[i])
            offset, member = divmod(positions[i] - groups[0, group], groups[1, group + 1] - groups[1, group])
            row = groups[1, group] + member
        elif are_even:
            offset, stream = divmod(positions[i] - n_closed, n_streams)
            row = first_open + stream
        else:
            stream = last_at_most64(open_starts, 0, 8, n_streams, positions[i] - n_closed)
            row, offset = first_open + stream, positions[i] - n_closed - open_starts[stream]
        ids[i] = (table[row, FIRST_STEP] + offset) * n_streams + table[row, STREAM]
    return ids
