"""The container for one stream's coded frames.

A *track* is a byte array: a header of four int64, the codes, any free room, and a table of
groups that grows from the end backwards. A group is a run of frames that decodes by itself; its
entry is two uint32, its first frame and the offset of its codes. A track that is being written
reads like a finished one.
"""

import numpy as np

from ..arrays import Array
from .jit import helper, kernel, view_helper
from .memory import bytes_at, clear_bytes, copy_bytes, load32, load64, store32, store64
from .search import last_at_most32

SIZE, N_FRAMES, N_GROUPS, END_BIT = 0, 8, 16, 24  # Offsets in the header.
HEADER_BYTES = 32
GROUP_BYTES = 8
PADDING_BYTES = 32  # After the codes, so that a reader may look past their end.

# Columns of a table of requests. Each asks for one stack of frames, from FIRST on, of the track
# at ADDRESS, and names the SLOT of the output that takes it.
ADDRESS, FIRST, SLOT, FORMAT = range(4)
REQUEST_COLUMNS = 4


@view_helper
def track_of(requests: Array, row: int) -> Array:
    address = requests[row, ADDRESS]
    return bytes_at(address, load64(bytes_at(address, HEADER_BYTES), SIZE))


@helper
def end_byte(track: Array) -> int:
    return load64(track, END_BIT) + 7 >> 3


@helper
def room(track: Array) -> int:
    """Bytes of codes that still fit, beside one more group."""
    return len(track) - GROUP_BYTES * (load64(track, N_GROUPS) + 1) - PADDING_BYTES - end_byte(track)


@helper
def add_group(track: Array, first_frame: int, offset: int) -> None:
    n_groups = load64(track, N_GROUPS) + 1
    store32(track, len(track) - GROUP_BYTES * n_groups, first_frame)
    store32(track, len(track) - GROUP_BYTES * n_groups + 4, offset)
    store64(track, N_GROUPS, n_groups)


@helper
def group_entry(track: Array, group: int) -> tuple[int, int]:
    """A group's first frame and offset. The group after the last starts where the track ends."""
    if group >= load64(track, N_GROUPS):
        return load64(track, N_FRAMES), end_byte(track)
    at = len(track) - GROUP_BYTES * (group + 1)
    return load32(track, at), load32(track, at + 4)


@helper
def find_group(track: Array, frame: int) -> int:
    """The group that holds ``frame``."""
    n_groups = load64(track, N_GROUPS)
    return last_at_most32(track, len(track) - GROUP_BYTES, -GROUP_BYTES, n_groups, frame)


@helper
def seek(track: Array, frame: int) -> tuple[int, int, int]:
    """The first frame of the group that holds ``frame``, the next group's, and its first bit (-1 if damaged)."""
    group = find_group(track, frame)
    first_frame, offset = group_entry(track, group)
    return first_frame, group_entry(track, group + 1)[0], 8 * offset if offset <= end_byte(track) else -1


@helper
def deliver(out: Array, position: int, canvas: Array, blank: bool) -> None:
    """Make the ``position``-th frame of ``out`` a copy of the canvas, or zeros."""
    frame_bytes = out.shape[2]
    if blank:
        clear_bytes(out, position * frame_bytes, frame_bytes)
    else:
        copy_bytes(out, position * frame_bytes, canvas, 0, frame_bytes)


@helper
def same_track(requests: Array, row: int) -> bool:
    return row > 0 and requests[row, ADDRESS] == requests[row - 1, ADDRESS]


@helper
def shift_from_last(requests: Array, row: int, depth: int) -> int:
    """How many frames later than the request before this one starts, or ``depth`` if it can share none."""
    shift = requests[row, FIRST] - requests[row - 1, FIRST] if same_track(requests, row) else depth
    return shift if 0 <= shift < depth else depth


@helper
def begin_request(requests: Array, row: int, track: Array, out: Array) -> int:
    """Copy the frames that a request shares with the one before. Return how many, or -1 if it leaves its track."""
    _, depth, frame_bytes = out.shape
    if not 0 <= requests[row, FIRST] <= load64(track, N_FRAMES) - depth:
        return -1
    shift = shift_from_last(requests, row, depth)
    if shift == depth:
        return 0
    source = (requests[row - 1, SLOT] * depth + shift) * frame_bytes
    copy_bytes(out, requests[row, SLOT] * depth * frame_bytes, out, source, (depth - shift) * frame_bytes)
    return depth - shift


@kernel
def copy_tracks(tracks: Array, streams: Array, sizes: Array, out: Array) -> None:
    """Copy some of (n, any size) tracks to ``out``, one after another, each with a new size."""
    at = 0
    for i in range(len(streams)):
        track, size = tracks[streams[i]], sizes[i]
        code_bytes, table_bytes = end_byte(track), GROUP_BYTES * load64(track, N_GROUPS)
        copy_bytes(out, at, track, 0, code_bytes)
        clear_bytes(out, at + code_bytes, min(PADDING_BYTES, size - code_bytes))
        copy_bytes(out, at + size - table_bytes, track, len(track) - table_bytes, table_bytes)
        store64(out, at + SIZE, size)
        at += size


@kernel
def split_requests(requests: Array, picks: Array) -> Array:
    """Requests for single frames, none repeated by a neighbour.

    :param picks: (slots, depth), receives which of those frames make up each stack.
    """
    depth, count = picks.shape[1], 0
    frames = np.empty((len(requests) * depth, REQUEST_COLUMNS), np.int64)
    for row in range(len(requests)):
        slot, shift = requests[row, SLOT], shift_from_last(requests, row, depth)
        for i in range(depth):
            if i + shift < depth:
                picks[slot, i] = picks[requests[row - 1, SLOT], i + shift]
                continue
            for column in range(REQUEST_COLUMNS):
                frames[count, column] = requests[row, column]
            frames[count, FIRST] += i
            frames[count, SLOT] = picks[slot, i] = count
            count += 1
    return frames[:count]
