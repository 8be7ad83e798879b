"""Find transitions in a table of segments.

The table is int64 with a row for each segment, oldest first. A *place* is a pair: a segment's
row, or -1 for nowhere, and a transition's offset in it.
"""

import numpy as np

from ..arrays import Array
from ..kernels import tracks
from ..kernels.jit import helper, kernel
from ..kernels.memory import bytes_at, copy_bytes, load32
from .records import unpack_record

# RECORD_BYTES is 0 for an open segment, whose records are not packed. After these columns, each
# field has two: its track's address and its format's key.
STREAM, FIRST_STEP, COUNT, RECORDS, RECORD_BYTES, FIELDS = range(6)


@helper
def last_at_most(values: Array, value: int) -> int:
    low, count = 0, len(values)
    while count > 1:
        half = count >> 1
        low += half if values[low + half] <= value else 0
        count -= half
    return low


@kernel
def count_from_start(indices: Array, length: int) -> int:
    """Make negative indices positive, in place. Return where the first one out of bounds is, or -1."""
    for i in range(len(indices)):
        if not -length <= indices[i] < length:
            return i
        indices[i] += length if indices[i] < 0 else 0
    return -1


@kernel
def locate_in_ring(table: Array, rows: Array, streams: Array, n_streams: int, n_steps: int, n_rows: int) -> Array:
    """Places of (row, stream) in a ring of ``n_rows`` that has seen ``n_steps`` steps of all streams."""
    places = np.full((len(rows), 2), -1, np.int64)
    first_steps = table[::n_streams, FIRST_STEP]
    for i in range(len(rows)):
        step = n_steps - 1 - (n_steps - 1 - rows[i]) % n_rows
        if len(table) and step >= first_steps[0]:
            segment = last_at_most(first_steps, step) * n_streams + streams[i]
            places[i, 0], places[i, 1] = segment, step - table[segment, FIRST_STEP]
    return places


@kernel
def locate_in_list(blocks: Array, starts: Array, positions: Array, n_transitions: int) -> Array:
    """Places of positions in the list of live transitions, oldest first.

    :param blocks: the first row of each set of segments that cover the same steps, then the number of rows.
    :param starts: the position of each such set's first transition.
    """
    places = np.full((len(positions), 2), -1, np.int64)
    for i in range(len(positions)):
        if positions[i] < n_transitions:
            block = last_at_most(starts, positions[i])
            offset, member = divmod(positions[i] - starts[block], blocks[block + 1] - blocks[block])
            places[i, 0], places[i, 1] = blocks[block] + member, offset
    return places


@kernel
def follow(table: Array, places: Array, length: int) -> Array:
    """(n, ``length``, 2): each place and the next ones of its stream, up to a gap or the newest."""
    out = np.full((len(places), length, 2), -1, np.int64)
    for i in range(len(places)):
        segment, offset = places[i, 0], places[i, 1]
        for j in range(length if segment >= 0 else 0):
            if offset == table[segment, COUNT]:
                stream, step = table[segment, STREAM], table[segment, FIRST_STEP] + offset
                segment, offset = segment + 1, 0
                while segment < len(table) and table[segment, STREAM] != stream:
                    segment += 1
                if segment == len(table) or table[segment, FIRST_STEP] != step or table[segment, COUNT] == 0:
                    break
            out[i, j, 0], out[i, j, 1] = segment, offset
            offset += 1
    return out


@kernel
def gather_records(table: Array, places: Array, columns: Array, record_bytes: int) -> Array:
    """uint8, (n, ``record_bytes``): the record at each place, or zeros."""
    out = np.zeros((len(places), record_bytes), np.uint8)
    for i in range(len(places)):
        segment, offset = places[i, 0], places[i, 1]
        if segment < 0:
            continue
        size = table[segment, RECORD_BYTES]
        data = bytes_at(table[segment, RECORDS], size if size else table[segment, COUNT] * record_bytes)
        if size:
            unpack_record(data, offset, columns, out, i * record_bytes)
        else:
            copy_bytes(out, i * record_bytes, data, offset * record_bytes, record_bytes)
    return out


@helper
def _request(requests: Array, row: int, table: Array, field: int, segment: int, first: int, slot: int) -> None:
    requests[row, tracks.ADDRESS] = table[segment, FIELDS + 2 * field]
    requests[row, tracks.FORMAT] = table[segment, FIELDS + 2 * field + 1]
    requests[row, tracks.SEGMENT], requests[row, tracks.FIRST], requests[row, tracks.SLOT] = segment, first, slot


@kernel
def request_stacks(
    table: Array, field: int, link_at: int, places: Array, records: Array, next_places: Array, next_records: Array
) -> Array:
    """Requests for the observations at ``places`` and, in the slots after them, the next ones at ``next_places``.

    The two requests of a transition are neighbours, so that a decoder can share their frames.
    """
    requests = np.empty((len(places) + len(next_places), tracks.REQUEST_COLUMNS), np.int64)
    count, record_bytes = 0, records.shape[1]
    for i in range(max(len(places), len(next_places))):
        if i < len(places) and places[i, 0] >= 0:
            first = places[i, 1] + load32(records, i * record_bytes + link_at)
            _request(requests, count, table, field, places[i, 0], first, i)
            count += 1
        if i < len(next_places) and next_places[i, 0] >= 0:
            first = next_places[i, 1] + load32(next_records, i * record_bytes + link_at + 4)
            _request(requests, count, table, field, next_places[i, 0], first, len(places) + i)
            count += 1
    return requests[:count]


@kernel
def split_requests(requests: Array, depth: int) -> tuple[Array, Array]:
    """Requests for single frames, none repeated by a neighbour, and (slots, depth): which make up each stack."""
    frames = np.empty((len(requests) * depth, tracks.REQUEST_COLUMNS), np.int64)
    picks, count = np.empty((len(requests), depth), np.int64), 0
    for row in range(len(requests)):
        slot, shift = requests[row, tracks.SLOT], tracks.shift_from_last(requests, row, depth)
        for i in range(depth):
            if i + shift < depth:
                picks[slot, i] = picks[requests[row - 1, tracks.SLOT], i + shift]
                continue
            for column in range(tracks.REQUEST_COLUMNS):
                frames[count, column] = requests[row, column]
            frames[count, tracks.FIRST] += i
            frames[count, tracks.SLOT] = picks[slot, i] = count
            count += 1
    return frames[:count], picks
