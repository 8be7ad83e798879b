"""The format of a progressive clip.

A frame is a grid of *cells*, each a patch of 8x8 pixels, and a cell has a *level* from -32 to 31 in
each channel. Level 0 is rest: a cell at rest in all channels shows the background. In a codec with
words, the first channel's level picks one. The other levels are features of the network.

    tag          uint16, naming the codec
    frames       varint
    runs         varint, then as many varints: the lengths of runs of frames, in turn shown and all
                 zero. The run after the last one listed reaches the end.
    channels     each a varint size and a stream of ``kernels.rans``

For each frame, a channel's stream has a symbol for each *expected* cell: those that an earlier
channel changed in this frame, and those that this channel changed in the frame before. Other cells
that change follow, each as a gap and a symbol, and then END. A symbol is the difference from the
cell's level in the frame before, and all levels start at rest.
"""

import numpy as np

from ...arrays import Array
from ...kernels.jit import helper, kernel
from ...kernels.memory import load8, store8
from ...kernels.rans import N_SYMBOLS

SIDE = 8
MAX_CHANNELS = 8  # So that a cell's levels are one int64.
MAX_FRAMES = 4096
LOWEST, HIGHEST = -N_SYMBOLS // 2, N_SYMBOLS // 2 - 1
TAG_BYTES = 2
MAX_VARINT_BYTES = 5

# A patch is a list of strips of 8 bytes. Each has an offset in the frame, and as many bytes as lie inside it.
OFFSET, LENGTH = range(2)
STRIP_BYTES = 8

# Words are uint8 (words, pixels), and where each cell's start among them. A cell's first word is its background.
WordTable = tuple[Array, Array]

# Symbols of gaps. Any other moves on by that many cells, to one that changes.
END, SKIP = 0, N_SYMBOLS - 1

# Each channel has a table for each kind of gap, and for each situation and class of the level before.
FIRST_FRAME_GAP, FIRST_GAP, LATER_GAP = range(3)
N_GAP_TABLES = 3
UNEXPECTED, N_SITUATIONS = 0, 5
N_CLASSES = 7
N_TABLES = N_GAP_TABLES + N_SITUATIONS * N_CLASSES

_TO_REST = N_SYMBOLS // 2  # The rarest difference trades its symbol with the one that leads to rest.
_LEVELS = np.arange(LOWEST, HIGHEST + 1)
_CLASSES = (N_CLASSES // 2 + np.sign(_LEVELS) * np.digitize(abs(_LEVELS), [1, 2, 4])).astype(np.uint8)


@helper
def level_in(levels: int, channel: int) -> int:
    """One channel of a cell's levels."""
    return levels << 56 - 8 * channel >> 56


@helper
def word_of(words: WordTable, cell: int, level: int) -> int:
    """The word that a level of the first channel picks. A level that the cell has no word for picks the background."""
    word = words[1][cell] + (level & N_SYMBOLS - 1)
    return word if word < words[1][cell + 1] else words[1][cell]


@helper
def situation(now: int, before: int, channel: int) -> int:
    """What the earlier channels say of an expected cell, whose levels were ``before``.

    1: none of them changed it. 2: one did. 3: the last of them did. 4: they went back to rest.
    """
    earlier = (1 << 8 * channel) - 1
    moved = (now ^ before) & earlier
    last_moved = moved > earlier >> 8
    return 1 + (moved != 0) + last_moved * (now & earlier != 0) + 2 * ((moved != 0) & (now & earlier == 0))


@helper
def level_table(channel: int, situation: int, level: int) -> int:
    return channel * N_TABLES + N_GAP_TABLES + situation * N_CLASSES + load8(_CLASSES, level - LOWEST)


@helper
def gap_table(channel: int, frame: int, last_cell: int) -> int:
    return channel * N_TABLES + (FIRST_FRAME_GAP if frame == 0 else FIRST_GAP if last_cell < 0 else LATER_GAP)


@helper
def wrapped(level: int) -> int:
    return (level - LOWEST & N_SYMBOLS - 1) + LOWEST


@helper
def _traded(symbol: int, level: int) -> int:
    to_rest = -level & N_SYMBOLS - 1
    return symbol ^ (to_rest ^ _TO_REST) * ((level != 0) & ((symbol == to_rest) | (symbol == _TO_REST)))


@helper
def symbol_between(level: int, following: int) -> int:
    return _traded(following - level & N_SYMBOLS - 1, level)


@helper
def level_after(level: int, symbol: int) -> int:
    return wrapped(level + _traded(symbol, level))


@helper
def put_varint(data: Array, at: int, value: int) -> int:
    while value > 127:
        store8(data, at, value | 128)
        at, value = at + 1, value >> 7
    store8(data, at, value)
    return at + 1


@helper
def get_varint(data: Array, at: int) -> tuple[int, int]:
    """A value and the offset after it, which is past the end of ``data`` if the value is cut or too long."""
    value = 0
    for i in range(min(MAX_VARINT_BYTES, len(data) - at)):
        value |= (load8(data, at + i) & 127) << 7 * i
        if load8(data, at + i) < 128:
            return value, at + i + 1
    return 0, len(data) + 1


@helper
def is_blank(data: Array, frame: int) -> bool:
    """Whether a frame is all zero, as far as the header has arrived."""
    n_runs, at = get_varint(data, get_varint(data, TAG_BYTES)[1])
    for run in range(n_runs):
        length, at = get_varint(data, at)
        if at > len(data):
            return False
        if frame < length:
            return run & 1 == 1
        frame -= length
    return n_runs & 1 == 1


@helper
def find_channels(data: Array, spans: Array) -> tuple[int, int]:
    """The number of frames (0 if the header is impossible) and of channels whose size has arrived.

    :param spans: (channels, 2), filled with where those channels' streams start and end.
    """
    n_frames, at = get_varint(data, TAG_BYTES)
    n_runs, at = get_varint(data, at)
    if at > len(data) or not n_runs <= n_frames <= MAX_FRAMES:
        return 0, 0
    for _ in range(n_runs):
        at = get_varint(data, at)[1]
    for channel in range(len(spans)):
        size, at = get_varint(data, at)
        if at > len(data):
            return n_frames, channel
        spans[channel, 0], spans[channel, 1] = at, at + size
        at += size
    return n_frames, len(spans)


@kernel
def outline(data: Array, spans: Array) -> tuple[int, int]:
    """Like ``find_channels``, but it counts only the channels that are whole."""
    n_frames, n_begun = find_channels(data, spans)
    if n_begun > 0 and spans[n_begun - 1, 1] > len(data):
        return n_frames, n_begun - 1
    return n_frames, n_begun
