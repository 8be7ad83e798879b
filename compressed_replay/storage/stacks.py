"""Split stacked observations into frames, keeping each once, and join them again."""

import numpy as np

from ..arrays import Array
from ..kernels.jit import helper, kernel, routine
from ..kernels.memory import copy_bytes, load8, load32, same_bytes, store8, store32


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
def _split(
    target: Array,
    at: int,
    source: Array,
    start: int,
    size: int,
    channels: int,
    itemsize: int,
    outer: int,
    depth: int,
    spare: Array,
) -> None:
    if channels > 1:
        into, into_at = (target, at) if outer == 1 else (spare, 0)
        _transpose(into, into_at, source, start, size // (channels * itemsize), channels, itemsize)
        source, start = into, into_at
    if channels == 1 or outer > 1:
        _transpose(target, at, source, start, outer, depth, size // (outer * depth))


@helper
def _take_newest_of_four(frames: Array, at: int, before: Array, after: Array, start: int, n_pixels: int) -> bool:
    """Copy each pixel's last byte, of four. Return whether the others have only moved on by one."""
    differences = np.uint32(0)
    for pixel in range(n_pixels):
        old, new = load32(before, start + 4 * pixel), load32(after, start + 4 * pixel)
        differences = np.uint32(differences | (old >> 8 ^ new & 0xFFFFFF))
        store8(frames, at + pixel, new >> 24)
    return bool(differences == 0)


@kernel
def share_frames(
    before: Array,
    after: Array,
    channels: int,
    itemsize: int,
    outer: int,
    last: Array,
    resumes: bool,
    n_frames: Array,
    step: int,
    links: Array,
    frames: Array,
    streams: Array,
) -> tuple[int, int]:
    """List the frames of one step of all streams that their tracks do not hold yet.

    :param before: the observations as flat uint8, and ``after`` the next ones. In memory the first
        axis of an observation comes last if ``channels``, its length, is over 1.
    :param outer: how many items of an observation come before its stacking axis.
    :param last: (streams, depth, frame bytes). It takes ``after``, and holds the last step's if ``resumes``.
    :param n_frames: the length of each stream's track. Updated.
    :param links: receives, for each stream, where its two stacks start on the track, less ``step``.
    :param frames: receives the new frames, and ``streams`` whose they are.
    :return: the number of new frames, and of streams whose two stacks differ yet share no frame.
    """
    n_streams, depth, frame_bytes = last.shape
    size = depth * frame_bytes
    spare, frames = np.empty(2 * size, np.uint8), frames.reshape(-1)
    count = misses = 0
    for stream in range(n_streams):
        start, first_count = stream * size, count
        if not (resumes and same_bytes(before, start, last, start, size)):
            _split(frames, count * frame_bytes, before, start, size, channels, itemsize, outer, depth, spare)
            count += depth
        copy_bytes(last, start, after, start, size)
        links[stream, 0] = n_frames[stream] + count - first_count - depth - step

        at = count * frame_bytes
        if depth == 1:
            slides = False
        elif channels == outer == 1:
            slides = same_bytes(before, start + frame_bytes, after, start, size - frame_bytes)
            copy_bytes(frames, at, after, start + size - frame_bytes, frame_bytes)
        elif depth == 4 and itemsize == 1 and ((channels, outer) == (4, 1) or (channels, outer) == (1, frame_bytes)):
            slides = _take_newest_of_four(frames, at, before, after, start, frame_bytes)
        else:
            _split(spare, size, before, start, size, channels, itemsize, outer, depth, spare)
            _split(frames, at, after, start, size, channels, itemsize, outer, depth, spare)
            slides = same_bytes(spare, size + frame_bytes, frames, at, size - frame_bytes)
            copy_bytes(frames, at, frames, at + size - frame_bytes, frame_bytes)
        if not slides:
            _split(frames, at, after, start, size, channels, itemsize, outer, depth, spare)
            misses += not same_bytes(before, start, after, start, size)
        count += 1 if slides else depth
        for i in range(first_count, count):
            streams[i] = stream
        n_frames[stream] += count - first_count
        links[stream, 1] = n_frames[stream] - depth - step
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
