"""Rebuild frames from strokes. Codes may come from a file, so every index is checked."""

import numpy as np

from ...arrays import Array
from ...kernels import tracks
from ...kernels.jit import helper, kernel
from ...kernels.memory import copy_bytes, load32, load64, prefetch, store32
from ...kernels.prefix import PEEK_BITS, get, peek_bits, take, unzigzag
from . import strokes as tiles

# Strokes are read this far ahead of their painting. Their words then have time to reach the cache,
# and reading goes on while the processor recovers from misjudging a stroke's length.
_LEAD = 15
_QUEUED_BYTES = 16  # Four uint32: start, end, kind of position, and position.
_STARTS_FRAME = 4  # Added to the kind.
_TILES_A_TURN = 4  # A short stroke repeats its last tile, which is cheaper than a branch.


@helper
def _paint_queued(
    queue: Array, number: int, first_tile: int, last_tile: int, moved: int, tape: Array, canvas: Array, pitch: int
) -> tuple[int, int, int]:
    """Paint a stroke, given where the last began, ended and had moved. Return the same; an end of -1 for bad codes."""
    at = _QUEUED_BYTES * (number & _LEAD)
    start, end, kind, value = load32(queue, at), load32(queue, at + 4), load32(queue, at + 8), load32(queue, at + 12)
    mask, kind, origin = kind // _STARTS_FRAME - 1, kind % _STARTS_FRAME, tiles.home(tape, start)
    position = origin + (moved & mask if kind == tiles.FROM_MOVED else 0)
    position = ((first_tile & mask) + 2 * pitch if kind == tiles.FROM_ABOVE else position) + unzigzag(value)
    first_tile = (last_tile & mask) + value if kind == tiles.FROM_TILE else position
    while True:
        for i in range(_TILES_A_TURN):
            index = min(start + i, end - 1)
            last_tile = first_tile + tiles.distance(tape, index, origin)
            if np.uint64(last_tile) >= np.uint64(len(canvas) // 4 - pitch):
                return 0, -1, 0
            tiles.paint(canvas, last_tile, pitch, tiles.word(tape, index))
        start += _TILES_A_TURN
        if start >= end:
            return first_tile, last_tile, first_tile - origin


@helper
def _read_stroke(track: Array, at_bit: int, tables: Array, base: int) -> tuple[int, int, int, int, int, int]:
    """The kind and value of its start, its length, the kind and value of its position, and the next bit position."""
    bits = peek_bits(track, at_bit)
    start_kind, start, start_bits = take(bits, tables, base + tiles.START_TABLE)
    _, length, length_bits = take(bits >> start_bits, tables, base + tiles.LENGTH_TABLE)
    kind, value, place_bits = take(bits >> start_bits >> length_bits, tables, base + tiles.PLACE_TABLE)
    if start_bits + length_bits + place_bits <= PEEK_BITS:
        return start_kind, start, length + 1, kind, value, at_bit + start_bits + length_bits + place_bits
    _, length, at_bit = get(track, at_bit + start_bits, tables, base + tiles.LENGTH_TABLE)
    kind, value, at_bit = get(track, at_bit, tables, base + tiles.PLACE_TABLE)
    return start_kind, start, length + 1, kind, value, at_bit


@helper
def _paint_frames(
    track: Array,
    at_bit: int,
    n_frames: int,
    last_end: int,
    newest: int,
    tables: Array,
    base: int,
    tape: Array,
    queue: Array,
    canvas: Array,
    pitch: int,
) -> tuple[int, int, int, int]:
    """Return the next bit position (-1 for bad codes), ``last_end`` and ``newest`` updated, and the last kind."""
    end_bit, n_words = load64(track, tracks.END_BIT), len(tape) // tiles.WORD_BYTES
    count = first_tile = last_tile = moved = frame_kind = 0
    for _ in range(n_frames):
        frame_kind, n_strokes, at_bit = get(track, at_bit, tables, base + tiles.COUNT_TABLE)
        if at_bit > end_bit or n_strokes > len(canvas) // 8:
            return -1, 0, 0, 0
        flag = _STARTS_FRAME
        for _ in range(n_strokes):
            start_kind, offset, length, kind, value, at_bit = _read_stroke(track, at_bit, tables, base)
            start = offset + (newest if start_kind == tiles.FROM_NEWEST else 0)
            start = last_end + unzigzag(offset) if start_kind == tiles.FROM_LAST else start
            last_end = start + length
            newest = max(newest, last_end)
            if (start < 0) | (last_end > n_words) | (at_bit > end_bit) | (last_tile < 0):
                return -1, 0, 0, 0
            prefetch(tape, tiles.WORD_BYTES * start)
            prefetch(tape, tiles.WORD_BYTES * last_end - 1)
            at = _QUEUED_BYTES * (count & _LEAD)
            store32(queue, at, start)
            store32(queue, at + 4, last_end)
            store32(queue, at + 8, kind + flag)
            store32(queue, at + 12, value)
            if count >= _LEAD:
                first_tile, last_tile, moved = _paint_queued(
                    queue, count - _LEAD, first_tile, last_tile, moved, tape, canvas, pitch
                )
            count, flag = count + 1, 0
    for number in range(max(count - _LEAD, 0), count):
        if last_tile >= 0:
            first_tile, last_tile, moved = _paint_queued(
                queue, number, first_tile, last_tile, moved, tape, canvas, pitch
            )
    return at_bit if last_tile >= 0 else -1, last_end, newest, frame_kind


@kernel
def read_tiles(requests: Array, out: Array, tape: Array, anchors: Array, tables: Array, pitch: int) -> bool:
    """Serve requests into ``out``, (slots, depth, frame bytes). Return whether the codes were sound."""
    depth = out.shape[1]
    canvas, queue = np.empty(anchors.shape[1], np.uint8), np.empty(_QUEUED_BYTES * (_LEAD + 1), np.uint8)
    next_frame = group_end = at_bit = base = last_end = newest = 0
    for row in range(len(requests)):
        track, first = tracks.track_of(requests, row), requests[row, tracks.FIRST]
        n_copied = tracks.begin_request(requests, row, track, out)
        if n_copied < 0:
            return False
        if not tracks.same_track(requests, row):
            group_end = 0
        for frame in range(first + n_copied, first + depth):
            if not next_frame <= frame < group_end:
                next_frame, group_end, at_bit = tracks.seek(track, frame)
                if at_bit < 0 or next_frame > frame:
                    return False
                header = peek_bits(track, at_bit)
                anchor, version = header & 255, header >> tiles.ANCHOR_BITS & 255
                if anchor >= len(anchors) or version >= len(tables):
                    return False
                last_end = newest = header >> tiles.ANCHOR_BITS + tiles.VERSION_BITS & (1 << tiles.POINTER_BITS) - 1
                at_bit, base = at_bit + tiles.GROUP_HEADER_BITS, version * tiles.N_TABLES
                copy_bytes(canvas, 0, anchors, anchor * len(canvas), len(canvas))
            at_bit, last_end, newest, kind = _paint_frames(
                track, at_bit, frame + 1 - next_frame, last_end, newest, tables, base, tape, queue, canvas, pitch
            )
            if at_bit < 0:
                return False
            next_frame = frame + 1
            tracks.deliver(out, requests[row, tracks.SLOT] * depth + frame - first, canvas, kind == tiles.BLANK)
    return True
