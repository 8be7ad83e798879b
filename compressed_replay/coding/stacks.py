"""Split stacked observations into frames, keeping each once, and join them again."""

import numpy as np

from .jit import helper, kernel
from .memory import Array, copy_bytes, load8, load32, same_bytes, store8, store32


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


@kernel
def transpose(target: Array, at: int, source: Array, source_at: int, n_rows: int, n_columns: int, size: int) -> None:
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


@helper
def _split(
    target: Array,
    at: int,
    source: Array,
    stream: int,
    channels: int,
    itemsize: int,
    outer: int,
    depth: int,
    spare: Array,
) -> None:
    size = source.shape[1]
    if channels == 1:
        transpose(target, at, source, stream * size, outer, depth, size // (outer * depth))
    elif outer == 1:
        transpose(target, at, source, stream * size, size // (channels * itemsize), channels, itemsize)
    else:
        transpose(spare, 0, source, stream * size, size // (channels * itemsize), channels, itemsize)
        transpose(target, at, spare, 0, outer, depth, size // (outer * depth))


@kernel
def share_frames(
    observations: Array,
    channels: int,
    next_observations: Array,
    next_channels: int,
    itemsize: int,
    outer: int,
    last_stacks: Array,
    n_frames: Array,
    step: int,
    links: Array,
    frames: Array,
    streams: Array,
) -> tuple[int, int]:
    """List the frames of one step of all streams that their tracks do not hold yet.

    :param observations: uint8, (streams, bytes). In memory the first axis of an observation comes
        last if ``channels``, its length, is over 1.
    :param outer: how many items of an observation come before its stacking axis.
    :param last_stacks: (streams, depth, frame bytes), the last step's next observations. Updated.
    :param n_frames: the length of each stream's track. Updated.
    :param links: receives, for each stream, where its two stacks start on the track, less ``step``.
    :param frames: receives the new frames, and ``streams`` whose they are.
    :return: the number of new frames, and of streams whose two stacks differ yet share no frame.
    """
    n_streams, depth, frame_bytes = last_stacks.shape
    size = depth * frame_bytes
    spare = np.empty((1, size), np.uint8)
    last = last_stacks.reshape(n_streams, size)
    count = misses = 0
    for stream in range(n_streams):
        before, at = count, count * frame_bytes
        _split(frames, at, observations, stream, channels, itemsize, outer, depth, spare)
        if step == 0 or not same_bytes(frames, at, last, stream * size, size):
            count += depth
        links[stream, 0] = n_frames[stream] + count - before - depth - step
        _split(last, stream * size, next_observations, stream, next_channels, itemsize, outer, depth, spare)
        n_new = 1
        if depth == 1:
            misses += not same_bytes(frames, at, last, stream * size, size)
        elif not same_bytes(frames, at + frame_bytes, last, stream * size, size - frame_bytes):
            n_new = depth
            misses += not same_bytes(frames, at, last, stream * size, size)
        copy_bytes(frames, count * frame_bytes, last, (stream + 1) * size - n_new * frame_bytes, n_new * frame_bytes)
        count += n_new
        for i in range(before, count):
            streams[i] = stream
        n_frames[stream] += count - before
        links[stream, 1] = n_frames[stream] - depth - step
    return count, misses


@kernel
def join_frames(stacks: Array, slots: Array, outer: int) -> None:
    """Turn ``stacks[slots]``, (depth, frame bytes) each, into observations, in place."""
    _, depth, frame_bytes = stacks.shape
    size = depth * frame_bytes
    flat, spare = stacks.reshape(len(stacks), size), np.empty((1, size), np.uint8)
    for slot in slots:
        copy_bytes(spare, 0, flat, slot * size, size)
        transpose(flat, slot * size, spare, 0, depth, outer, frame_bytes // outer)
