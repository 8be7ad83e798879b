"""Frames to levels, and levels to the bytes that ``clips.py`` describes."""

import numpy as np

from ...arrays import Array
from ...kernels import dense, rans
from ...kernels.jit import helper, kernel
from ...kernels.memory import copy_bytes, load8, load64, store8, store16, store64
from ...kernels.rans import N_SYMBOLS
from . import clips
from .clips import LENGTH, OFFSET, STRIP_BYTES

# Levels that dither cost bytes and show little.
_HOLD = 0.7  # A feature must be this far from its level to change it. Under 1, so that levels return to rest.
_STAYING_EIGHTHS = 7  # A word must leave less than this much of the present one's error to replace it.


@helper
def _differs(first: Array, second: Array, strips: Array, cell: int) -> bool:
    bits = 0
    for strip in range(strips.shape[1]):
        at, length = strips[cell, strip, OFFSET], strips[cell, strip, LENGTH]
        if length == STRIP_BYTES:
            bits |= load64(first, at) ^ load64(second, at)
        else:
            for i in range(at, at + length):
                bits |= load8(first, i) ^ load8(second, i)
    return bits != 0


@helper
def _all_zero(frame: Array) -> bool:
    at = 0
    while at < len(frame) and load8(frame, at) == 0:
        at += 1
    return at == len(frame)


@helper
def _gather(frame: Array, strips: Array, cell: int, patch: Array) -> None:
    for strip in range(strips.shape[1]):
        at, length = strips[cell, strip, OFFSET], strips[cell, strip, LENGTH]
        if length == STRIP_BYTES:
            store64(patch, strip * STRIP_BYTES, load64(frame, at))
        else:
            for i in range(STRIP_BYTES):
                store8(patch, strip * STRIP_BYTES + i, load8(frame, at + i) if i < length else 0)


@helper
def _distance(patch: Array, words: Array, word: int) -> int:
    total = 0
    for at in range(0, len(patch), dense.LANES):
        total += dense.squared_distance(patch, at, words, word * len(patch) + at)
    return total


@helper
def _nearest(patch: Array, words: clips.WordTable, cell: int, level: int) -> int:
    """The level of the word for a patch. The present one stays unless another is clearly nearer."""
    patches, starts = words
    least = _distance(patch, patches, clips.word_of(words, cell, level)) * _STAYING_EIGHTHS >> 3
    for word in range(starts[cell], starts[cell + 1] if least else 0):
        distance = _distance(patch, patches, word)
        if distance < least:
            least, level = distance, word - starts[cell]
    return clips.wrapped(level)


@kernel
def choose_words(patches: Array, words: clips.WordTable) -> Array:
    """The words that the encoder would take for consecutive frames' patches, (frames, cells, pixels)."""
    chosen, levels = np.empty(patches.shape[:2], np.int32), np.zeros(patches.shape[1], np.int64)
    for frame in range(len(patches)):
        for cell in range(len(levels)):
            levels[cell] = _nearest(patches[frame, cell], words, cell, levels[cell])
            chosen[frame, cell] = clips.word_of(words, cell, levels[cell])
    return chosen


@kernel
def analyse(
    frames: Array,
    background: Array,
    strips: Array,
    words: clips.WordTable,
    layers: dense.Layers,
    n_channels: int,
    blank: Array,
) -> Array:
    """Run the encoder on the patches that change.

    :param blank: receives which frames are all zero. Those repeat the levels before them.
    :return: the levels, int8 (frames, cells, MAX_CHANNELS).
    """
    levels = np.zeros((len(frames), len(strips), clips.MAX_CHANNELS), np.int8)
    units = np.zeros(dense.n_units(layers), np.float32)
    patch, last, first_feature = words[0][0].copy(), background, n_channels - layers[2][-1]
    for number in range(len(frames)):
        frame, now = frames[number], levels[number]
        if number:
            copy_bytes(now, 0, levels[number - 1], 0, now.size)
        blank[number] = _all_zero(frame)
        if blank[number]:
            continue
        for cell in range(len(strips)):
            if not _differs(frame, last, strips, cell):
                continue
            _gather(frame, strips, cell, patch)
            if first_feature:
                now[cell, 0] = _nearest(patch, words, cell, now[cell, 0])
            word_at = clips.word_of(words, cell, now[cell, 0]) * len(patch)
            for i in range(len(patch)):
                units[i] = load8(patch, i) - load8(words[0], word_at + i)
            features = dense.run(layers, units) - first_feature
            for channel in range(first_feature, n_channels):
                if abs(units[features + channel] - now[cell, channel]) > _HOLD:
                    now[cell, channel] = np.rint(min(max(units[features + channel], clips.LOWEST), clips.HIGHEST))
        last = frame
    return levels


@kernel
def entries_of(levels: Array, channel: int) -> Array:
    """One channel's symbols, each as ``table * N_SYMBOLS + symbol``.

    :param levels: int64 (frames, cells), each the levels of a cell.
    """
    n_frames, n_cells = levels.shape
    entries, count = np.empty(n_frames * (2 * n_cells + 1), np.int32), 0
    unexpected, changed = np.empty(n_cells, np.int64), np.zeros(n_cells, np.bool_)
    earlier = (1 << 8 * channel) - 1
    for frame in range(n_frames):
        n_unexpected = 0
        for cell in range(n_cells):
            now, before = levels[frame, cell], levels[frame - 1, cell] if frame else 0
            if now == before and not changed[cell]:
                continue
            level, following = clips.level_in(before, channel), clips.level_in(now, channel)
            if changed[cell] or (now ^ before) & earlier:
                table = clips.level_table(channel, clips.situation(now, before, channel), level)
                entries[count] = table * N_SYMBOLS + clips.symbol_between(level, following)
                count += 1
            elif level != following:
                unexpected[n_unexpected] = cell
                n_unexpected += 1
            changed[cell] = level != following
        last = -1
        for i in range(n_unexpected):
            cell = unexpected[i]
            while cell - last >= clips.SKIP:
                entries[count] = clips.gap_table(channel, frame, last) * N_SYMBOLS + clips.SKIP
                count, last = count + 1, last + clips.SKIP - 1
            level = clips.level_in(levels[frame - 1, cell], channel) if frame else 0
            symbol = clips.symbol_between(level, clips.level_in(levels[frame, cell], channel))
            entries[count] = clips.gap_table(channel, frame, last) * N_SYMBOLS + cell - last
            entries[count + 1] = clips.level_table(channel, clips.UNEXPECTED, level) * N_SYMBOLS + symbol
            count, last = count + 2, cell
        entries[count] = clips.gap_table(channel, frame, last) * N_SYMBOLS + clips.END
        count += 1
    return entries[:count]


@kernel
def header_of(tag: int, blank: Array) -> Array:
    out = np.empty(clips.TAG_BYTES + clips.MAX_VARINT_BYTES * (len(blank) + 2), np.uint8)
    starts = [frame for frame in range(len(blank)) if blank[frame] != (frame > 0 and blank[frame - 1])]
    store16(out, 0, tag)
    at, last = clips.put_varint(out, clips.put_varint(out, clips.TAG_BYTES, len(blank)), len(starts)), 0
    for start in starts:
        at, last = clips.put_varint(out, at, start - last), start
    return out[:at]


@kernel
def channel_of(entries: Array, tables: Array) -> Array:
    """A channel's size and stream."""
    out = np.empty(clips.MAX_VARINT_BYTES + rans.STATE_BYTES + 2 * len(entries), np.uint8)
    start = rans.write(entries, tables, out)
    at = clips.put_varint(out, 0, len(out) - start)
    copy_bytes(out, at, out, start, len(out) - start)
    return out[: at + len(out) - start]
