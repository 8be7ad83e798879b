"""Reading the clips that ``clips.py`` describes. Any bytes at all decode to some levels.

A *cursor* walks a clip's channels side by side, a frame at a time. It is a tuple of arrays: each
channel's span and reader; the cells' levels now and a frame ago; and sets of cells, a bit each.
"""

import numpy as np

from ...arrays import Array
from ...kernels import dense, rans, tracks
from ...kernels.jit import helper, kernel
from ...kernels.memory import bit_length, bytes_at, copy_bytes, load8, load64, store8, store64
from . import clips
from .clips import LENGTH, OFFSET, STRIP_BYTES

Cursor = tuple[Array, Array, Array, Array, Array]

_STATE, _AT = range(2)
# The first sets are the cells that each channel changed last. These two follow.
_MOVED = clips.MAX_CHANNELS  # By the channels read so far of this frame.
_STALE = _MOVED + 1  # Since the canvas was painted.
_SET_BITS = 32


@kernel
def _new_cursor(n_channels: int, n_cells: int) -> Cursor:
    spans, readers = np.zeros((n_channels, 2), np.int64), np.zeros((n_channels, 2), np.int64)
    sets = np.zeros((_STALE + 1, -(-n_cells // _SET_BITS)), np.int64)
    return spans, readers, np.zeros(n_cells, np.int64), np.zeros(n_cells, np.int64), sets


@helper
def _rewind(cursor: Cursor, data: Array) -> tuple[int, int]:
    """Go to the start of a clip. Return its number of frames, and of channels that can be read."""
    spans, readers, now, before, sets = cursor
    n_frames, n_channels = clips.find_channels(data, spans)
    for channel in range(n_channels):
        readers[channel, _STATE], readers[channel, _AT] = rans.begin(data, spans[channel, 0], spans[channel, 1])
    for cell in range(len(now)):
        now[cell] = before[cell] = 0
    for i in range(sets.size):
        store64(sets, 8 * i, 0)
    return n_frames, n_channels


@helper
def _lowest(bits: int) -> int:
    return bit_length(bits & -bits) - 1


@helper
def _read_channel(cursor: Cursor, data: Array, tables: Array, frame: int, channel: int) -> None:
    spans, readers, now, before, sets = cursor
    state, at, end = readers[channel, _STATE], readers[channel, _AT], spans[channel, 1]
    for part in range(sets.shape[1]):
        expected, changed = sets[channel, part] | sets[_MOVED, part], 0
        while expected:
            bit = _lowest(expected)
            expected &= expected - 1
            cell = part * _SET_BITS + bit
            levels = load64(now, 8 * cell)
            level = clips.level_in(levels, channel)
            table = clips.level_table(channel, clips.situation(levels, load64(before, 8 * cell), channel), level)
            symbol, state, at = rans.read(data, state, at, end, tables, table)
            if symbol:
                store64(now, 8 * cell, levels ^ ((level ^ clips.level_after(level, symbol)) & 255) << 8 * channel)
                changed |= 1 << bit
        sets[channel, part] = changed
        sets[_MOVED, part] |= changed
    cell = -1
    while True:
        gap, state, at = rans.read(data, state, at, end, tables, clips.gap_table(channel, frame, cell))
        cell += min(gap, clips.SKIP - 1)
        if gap == clips.END or cell >= len(now):
            break
        if gap != clips.SKIP:
            level = clips.level_in(now[cell], channel)
            table = clips.level_table(channel, clips.UNEXPECTED, level)
            symbol, state, at = rans.read(data, state, at, end, tables, table)
            store8(now, 8 * cell + channel, clips.level_after(level, symbol))
            sets[channel, cell // _SET_BITS] |= 1 << cell % _SET_BITS
            sets[_MOVED, cell // _SET_BITS] |= 1 << cell % _SET_BITS
    readers[channel, _STATE], readers[channel, _AT] = state, at


@helper
def _advance(cursor: Cursor, data: Array, tables: Array, frame: int, n_channels: int) -> int:
    """Read a frame's levels. Return the number of channels left: one that is cut serves the frames that it reaches."""
    _, readers, now, before, sets = cursor
    copy_bytes(before, 0, now, 0, 8 * len(now))
    for channel in range(n_channels):
        _read_channel(cursor, data, tables, frame, channel)
    if n_channels and readers[n_channels - 1, _AT] > len(data):
        n_channels -= 1
        for cell in range(len(now)):
            store8(now, 8 * cell + n_channels, 0)
            sets[_STALE, cell // _SET_BITS] |= 1 << cell % _SET_BITS
    for part in range(sets.shape[1]):
        sets[_STALE, part] |= sets[_MOVED, part]
        sets[_MOVED, part] = 0
    return n_channels


@helper
def _paint(
    cursor: Cursor,
    canvas: Array,
    strips: Array,
    words: clips.WordTable,
    layers: dense.Layers,
    units: Array,
    pixels: Array,
) -> None:
    """Bring the canvas up to date. The network runs only for cells that changed and have a feature that is not 0."""
    spans, _, now, _, sets = cursor
    first_feature = len(spans) - layers[2][0]
    for part in range(sets.shape[1]):
        stale, sets[_STALE, part] = sets[_STALE, part], 0
        while stale:
            cell = part * _SET_BITS + _lowest(stale)
            stale &= stale - 1
            word_at = clips.word_of(words, cell, clips.level_in(now[cell], 0)) * len(pixels)
            if now[cell] >> 8 * first_feature:
                for feature in range(layers[2][0]):
                    units[feature] = clips.level_in(now[cell], first_feature + feature)
                outputs = dense.run(layers, units)
                for at in range(0, len(pixels), dense.LANES):
                    dense.add_to_pixels(pixels, at, words[0], word_at + at, units, outputs + at)
            else:
                copy_bytes(pixels, 0, words[0], word_at, len(pixels))
            for strip in range(strips.shape[1]):
                at, length = strips[cell, strip, OFFSET], strips[cell, strip, LENGTH]
                if length == STRIP_BYTES:
                    store64(canvas, at, load64(pixels, strip * STRIP_BYTES))
                else:
                    for i in range(length):
                        store8(canvas, at + i, load8(pixels, strip * STRIP_BYTES + i))


@kernel
def read_clips(
    requests: Array,
    out: Array,
    background: Array,
    strips: Array,
    words: clips.WordTable,
    layers: dense.Layers,
    tables: Array,
) -> bool:
    """Serve requests from tracks whose groups are clips. Return whether the tracks were sound."""
    depth, cursor = out.shape[1], _new_cursor(len(tables), len(strips))
    canvas, pixels = background.copy(), words[0][0].copy()
    units = np.zeros(dense.n_units(layers), np.float32)
    start = end = following = n_channels = offset = size = 0  # Of the open clip, whose next frame is ``following``.
    for row in range(len(requests)):
        track = tracks.track_of(requests, row)
        n_shared = tracks.begin_request(requests, row, track, out)
        if n_shared < 0:
            return False
        if not tracks.same_track(requests, row):
            end = 0
        for position in range(n_shared, depth):
            frame = requests[row, tracks.FIRST] + position
            fresh = not following <= frame < end
            if fresh:
                start, end, offset, size = _find_clip(track, frame)
                if size <= 0:
                    return False
            data = bytes_at(requests[row, tracks.ADDRESS] + offset, size)
            if fresh:
                n_frames, n_channels = _rewind(cursor, data)
                if n_frames != end - start:
                    return False
                following = start
                copy_bytes(canvas, 0, background, 0, len(canvas))
            while following <= frame:
                n_channels = _advance(cursor, data, tables, following - start, n_channels)
                following += 1
            _paint(cursor, canvas, strips, words, layers, units, pixels)
            tracks.deliver(
                out, requests[row, tracks.SLOT] * depth + position, canvas, clips.is_blank(data, frame - start)
            )
    return True


@helper
def _find_clip(track: Array, frame: int) -> tuple[int, int, int, int]:
    """The first frame of the clip that holds ``frame``, the next clip's, its offset and its size (0 if damaged)."""
    group = tracks.find_group(track, frame)
    (start, offset), (end, limit) = tracks.group_entry(track, group), tracks.group_entry(track, group + 1)
    sound = start <= frame < end and offset <= limit <= tracks.end_byte(track)
    return start, end, offset, limit - offset if sound else 0


@kernel
def streams_are_sound(data: Array, n_cells: int, tables: Array) -> bool:
    """Whether reading a clip uses up each channel's stream exactly, as it does if an encoder wrote them."""
    cursor = _new_cursor(len(tables), n_cells)
    spans, readers = cursor[0], cursor[1]
    n_frames, n_channels = _rewind(cursor, data)
    n_left = n_channels
    for frame in range(n_frames):
        n_left = _advance(cursor, data, tables, frame, n_left)
    sound = n_left == n_channels
    for channel in range(n_channels):
        sound &= readers[channel, _STATE] == 0 and readers[channel, _AT] == spans[channel, 1]
    return sound
