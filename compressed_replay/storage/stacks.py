"""Split stacked observations into frames, keeping each once, and join them again."""

import numpy as np

from ..arrays import Array
from ..kernels.jit import helper, kernel, lean_kernel, routine
from ..kernels.memory import copy_bytes, load8, load32, same_bytes, store8, store32

Order = tuple[int, int, int, int, int]  # Of a stack in memory: channels, itemsize, outer, depth and frame bytes.
# Columns of each stream's counts. The last is the ``channels`` of its newest stack, or 0 if it has none.
N_FRAMES, N_STEPS, LAST_CHANNELS = range(3)


@helper
def _transpose_bytes(target: Array, at: int, source: Array, source_at: int, n_rows: int, n_columns: int) -> None:
    for row in range(n_rows):
        for column in range(n_columns):
            store8(target, at + column * n_rows + row, load8(source, source_at + row * n_columns + column))


@helper
def _transpose_by_column(target: Array, at: int, source: Array, source_at: int, n_rows: int, n_columns: int) -> None:
    for column in range(n_columns):
        for row in range(n_rows):
            store8(target, at + column * n_rows + row, load8(source, source_at + row * n_columns + column))


@helper
def _transpose_triples(target: Array, at: int, source: Array, source_at: int, n_rows: int, n_columns: int) -> None:
    """An item is copied as four bytes, and the next overwrites the fourth. The last column has no such room."""
    for column in range(n_columns - 1):
        for row in range(n_rows):
            item = load32(source, source_at + 3 * (row * n_columns + column))
            store32(target, at + 3 * (column * n_rows + row), item)
    for row in range(n_rows):
        to, start = at + 3 * ((n_columns - 1) * n_rows + row), source_at + 3 * ((row + 1) * n_columns - 1)
        for byte in range(3):
            store8(target, to + byte, load8(source, start + byte))


@routine
def _transpose(target: Array, at: int, source: Array, source_at: int, n_rows: int, n_columns: int, size: int) -> None:
    """Copy a matrix of ``size``-byte items transposed."""
    if n_rows == 1 or n_columns == 1:
        copy_bytes(target, at, source, source_at, n_rows * n_columns * size)
    elif size == 1:
        # With a constant number of channels, the compiler turns these loops into vector shuffles.
        if n_columns == 4:
            _transpose_bytes(target, at, source, source_at, n_rows, 4)
        elif n_columns == 3:
            _transpose_bytes(target, at, source, source_at, n_rows, 3)
        elif n_rows == 4:
            _transpose_by_column(target, at, source, source_at, 4, n_columns)
        elif n_rows == 3:
            _transpose_by_column(target, at, source, source_at, 3, n_columns)
        elif n_rows > n_columns:
            _transpose_by_column(target, at, source, source_at, n_rows, n_columns)
        else:
            _transpose_bytes(target, at, source, source_at, n_rows, n_columns)
    elif size == 3 and n_rows == 3:  # Stacks of colour frames with channels last.
        _transpose_triples(target, at, source, source_at, 3, n_columns)
    elif size == 3 and n_rows == 4:
        _transpose_triples(target, at, source, source_at, 4, n_columns)
    else:
        for column in range(n_columns):
            for row in range(n_rows):
                to, start = at + (column * n_rows + row) * size, source_at + (row * n_columns + column) * size
                if size == 4:
                    store32(target, to, load32(source, start))
                elif size < 8:
                    for byte in range(size):
                        store8(target, to + byte, load8(source, start + byte))
                else:
                    copy_bytes(target, to, source, start, size)


@routine
def _split(target: Array, at: int, source: Array, start: int, order: Order, spare: Array) -> None:
    channels, itemsize, outer, depth, frame_bytes = order
    size = depth * frame_bytes
    if channels > 1:
        into, into_at = (target, at) if outer == 1 else (spare, 0)
        _transpose(into, into_at, source, start, size // (channels * itemsize), channels, itemsize)
        source, start = into, into_at
    if channels == 1 or outer > 1:
        _transpose(target, at, source, start, outer, depth, size // (outer * depth))


@helper
def _take_newest_of_four(
    frames: Array, at: int, before: Array, before_at: int, after: Array, start: int, n_pixels: int
) -> bool:
    """Copy each pixel's last byte, of four. Return whether the others have only moved on by one."""
    differences = np.uint32(0)
    for pixel in range(n_pixels):
        old, new = load32(before, before_at + 4 * pixel), load32(after, start + 4 * pixel)
        differences = np.uint32(differences | (old >> 8 ^ new & 0xFFFFFF))
        store8(frames, at + pixel, new >> 24)
    return bool(differences == 0)


@routine
def _push(
    frames: Array, at: int, last: Array, last_at: int, follows: bool, new: Array, start: int, order: Order, spare: Array
) -> int:
    """Put the frames of a new stack that the last does not hold into ``frames``, and return their number.

    :param follows: whether the last stack is on the track, and has the new one's order in memory.
    """
    channels, itemsize, outer, depth, frame_bytes = order
    size = depth * frame_bytes
    if depth == 1 or not follows:
        slides = False
    elif channels == outer == 1:
        slides = same_bytes(last, last_at + frame_bytes, new, start, size - frame_bytes)
        copy_bytes(frames, at, new, start + size - frame_bytes, frame_bytes)
    elif depth == 4 and itemsize == 1 and ((channels, outer) == (4, 1) or (channels, outer) == (1, frame_bytes)):
        slides = _take_newest_of_four(frames, at, last, last_at, new, start, frame_bytes)
    else:
        _split(spare, size, last, last_at, order, spare)
        _split(frames, at, new, start, order, spare)
        slides = same_bytes(spare, size + frame_bytes, frames, at, size - frame_bytes)
        copy_bytes(frames, at, frames, at + size - frame_bytes, frame_bytes)
    if slides:
        return 1
    _split(frames, at, new, start, order, spare)
    return depth


@lean_kernel
def share_frames(
    stacks: Array,
    next_stacks: Array,
    channels: int,
    itemsize: int,
    outer: int,
    repeats: bool,
    streams: Array,
    last: Array,
    counts: Array,
    links: Array,
    frames: Array,
    frame_streams: Array,
) -> tuple[int, int]:
    """List the frames of one step of some streams that their tracks do not hold yet.

    :param stacks: the observations as flat uint8, and ``next_stacks`` the next ones, or nothing. In memory the
        first axis of an observation comes last if ``channels``, its length, is over 1.
    :param outer: how many items of an observation come before its stacking axis.
    :param repeats: whether a next observation that equals its observation shares all its frames. Where that is rare,
        it costs more than it saves, as links that differ from step to step do not pack.
    :param last: (all streams, depth, frame bytes), each stream's newest stack. Updated, as is ``counts``.
    :param links: receives, for each step, where its two stacks start on the track, less its offset in the segment.
    :param frames: receives the new frames, and ``frame_streams`` whose they are. It has room for two stacks more.
    :return: the number of new frames, and of steps whose stack differs from the one before yet shares no frame.
    """
    _, depth, frame_bytes = last.shape
    size, order = depth * frame_bytes, (channels, itemsize, outer, depth, frame_bytes)
    frames, last = frames.reshape(-1), last.reshape(-1)
    spare = frames[len(frames) - 2 * size :]
    count = misses = 0
    for i in range(len(streams)):
        stream, start, first_count = streams[i], i * size, count
        newest, follows, newest_at = stacks, counts[stream, LAST_CHANNELS] == channels, stream * size
        if not (follows and same_bytes(stacks, start, last, newest_at, size)):
            n_new = _push(frames, count * frame_bytes, last, newest_at, follows, stacks, start, order, spare)
            count += n_new
            misses += follows and n_new == depth and len(next_stacks) == 0
        first_link = counts[stream, N_FRAMES] - first_count - depth - counts[stream, N_STEPS]
        links[i, 0] = first_link + count
        if len(next_stacks) and repeats and same_bytes(stacks, start, next_stacks, start, size):
            links[i, 1] = links[i, 0]
        elif len(next_stacks):
            n_new = _push(frames, count * frame_bytes, stacks, start, True, next_stacks, start, order, spare)
            count += n_new
            misses += n_new == depth and not same_bytes(stacks, start, next_stacks, start, size)
            newest, links[i, 1] = next_stacks, first_link + count
        copy_bytes(last, newest_at, newest, start, size)
        for frame in range(first_count, count):
            frame_streams[frame] = stream
        counts[stream, N_FRAMES] += count - first_count
        counts[stream, N_STEPS] += 1
        counts[stream, LAST_CHANNELS] = channels
    return count, misses


@kernel
def join_frames(stacks: Array, slots: Array, outer: int) -> None:
    """Turn ``stacks[slots]``, (depth, frame bytes) each, into observations, in place."""
    _, depth, frame_bytes = stacks.shape
    size = depth * frame_bytes
    flat, spare = stacks.reshape(len(stacks), size), np.empty(size, np.uint8)
    for slot in slots:
        copy_bytes(spare, 0, flat, slot * size, size)
        _transpose(flat, slot * size, spare, 0, depth, outer, frame_bytes // outer)
