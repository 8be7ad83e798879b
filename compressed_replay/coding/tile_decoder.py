"""Rebuild frames from strokes. Codes may come from a file, so every index is checked."""

import numpy as np

from . import tiles, tracks
from .jit import helper, kernel
from .memory import Array, bytes_at, copy_bytes, load64
from .prefix import get, peek_bits, unzigzag


@helper
def _paint_strokes(
    track: Array,
    at_bit: int,
    n_strokes: int,
    last_end: int,
    newest: int,
    tables: Array,
    base: int,
    tape: Array,
    canvas: Array,
    pitch: int,
) -> tuple[int, int, int]:
    """Return the next bit position (-1 for bad codes), and ``last_end`` and ``newest`` updated."""
    end_bit, n_words = load64(track, tracks.END_BIT), len(tape) // tiles.WORD_BYTES
    n_positions = np.uint64(len(canvas) // 4 - pitch)
    first_tile = last_tile = moved = 0
    for _ in range(n_strokes):
        kind, value, at_bit = get(track, at_bit, tables, base + tiles.START_TABLE)
        start = value + (newest if kind == tiles.FROM_NEWEST else 0)
        start = last_end + unzigzag(value) if kind == tiles.FROM_LAST else start
        _, value, at_bit = get(track, at_bit, tables, base + tiles.LENGTH_TABLE)
        last_end = start + value + 1
        newest = max(newest, last_end)
        kind, value, at_bit = get(track, at_bit, tables, base + tiles.PLACE_TABLE)
        if (start < 0) | (last_end > n_words) | (at_bit > end_bit):
            return -1, 0, 0

        origin = tiles.home(tape, start)
        position = origin + (moved if kind == tiles.FROM_MOVED else 0)
        position = (first_tile + 2 * pitch if kind == tiles.FROM_ABOVE else position) + unzigzag(value)
        first_tile = last_tile + value if kind == tiles.FROM_TILE else position
        moved = first_tile - origin
        while start < last_end:
            last_tile = first_tile + tiles.distance(tape, start, origin)
            if np.uint64(last_tile) >= n_positions:
                return -1, 0, 0
            tiles.paint(canvas, last_tile, pitch, tiles.word(tape, start))
            start += 1
    return at_bit, last_end, newest


@kernel
def read_tiles(requests: Array, out: Array, tape: Array, anchors: Array, tables: Array, pitch: int) -> bool:
    """Serve requests into ``out``, (slots, depth, frame bytes). Return whether the codes were sound."""
    depth = out.shape[1]
    canvas = np.empty(anchors.shape[1], np.uint8)
    next_frame = group_end = at_bit = base = last_end = newest = 0
    for row in range(len(requests)):
        address, first = requests[row, tracks.ADDRESS], requests[row, tracks.FIRST]
        track = bytes_at(address, tracks.track_size(address))
        n_copied = tracks.begin_request(requests, row, track, out)
        if n_copied < 0:
            return False
        if not tracks.same_track(requests, row):
            group_end = 0
        for frame in range(first + n_copied, first + depth):
            if not next_frame <= frame < group_end:
                next_frame, group_end, at_bit = tracks.seek(track, frame)
                if at_bit < 0:
                    return False
                header = peek_bits(track, at_bit)
                anchor, version = header & 255, header >> tiles.ANCHOR_BITS & 255
                if anchor >= len(anchors) or version >= len(tables):
                    return False
                last_end = newest = header >> tiles.ANCHOR_BITS + tiles.VERSION_BITS & (1 << tiles.POINTER_BITS) - 1
                at_bit, base = at_bit + tiles.GROUP_HEADER_BITS, version * tiles.N_TABLES
                copy_bytes(canvas, 0, anchors, anchor * len(canvas), len(canvas))
            kind = tiles.BLANK
            while next_frame <= frame:
                kind, n_strokes, at_bit = get(track, at_bit, tables, base + tiles.COUNT_TABLE)
                at_bit, last_end, newest = _paint_strokes(
                    track, at_bit, n_strokes, last_end, newest, tables, base, tape, canvas, pitch
                )
                if not 0 <= at_bit <= load64(track, tracks.END_BIT):
                    return False
                next_frame += 1
            tracks.deliver(out, requests[row, tracks.SLOT] * depth + frame - first, canvas, kind == tiles.BLANK)
    return True
