"""The encoder's hash table over the tape.

A slot is a uint32: a tape index, above it which of three keys led there, and above that a few
bits of the hash, so that most wrong slots are passed without a visit to the tape. Zero is empty:
word 0 is never used. Every key can be recomputed from the tape, so the table can grow.
"""

import numpy as np

from ...arrays import Array
from ...kernels.jit import helper, kernel
from . import strokes as tiles

# Every new word is filed by its tile. A phrase is filed by its first tile together with its
# home, and together with its second tile, which finds it when it has moved.
BY_TILE, BY_HOME, BY_PAIR = range(3)
POINTER_MASK = (1 << tiles.POINTER_BITS) - 1
MAX_PROBES = 256
_MAX_PER_KEY = 4


@helper
def mix(first: int, second: int) -> int:
    value = (first ^ second * 0x56E8FEB86659FD93) * 0x1E3779B97F4A7C15
    return (value ^ value >> 32 & 0xFFFFFFFF) * 0x1E3779B97F4A7C15


@helper
def pair_context(second_tile: int, gap: int) -> int:
    return mix(second_tile, gap)


@helper
def probe_start(index: Array, kind: int, tile: int, context: int) -> tuple[int, int]:
    """The first slot to look at for a key, and the tag that its entries carry."""
    digest = mix(tile, 4 * context + kind)
    return (digest >> 33 & 0x7FFFFFFF) * len(index) >> 31, (digest >> 23 & 0x3FC | kind) << tiles.POINTER_BITS


@helper
def insert(index: Array, tape: Array, kind: int, start: int) -> int:
    """File a tape index under a key, in place of the key's oldest if it has many. Return the slots filled."""
    context = 0
    if kind == BY_HOME:
        context = tiles.home(tape, start)
    elif kind == BY_PAIR:
        context = pair_context(tiles.word(tape, start + 1), tiles.distance(tape, start + 1, tiles.home(tape, start)))
    slot, tag = probe_start(index, kind, tiles.word(tape, start), context)
    n_alike, oldest = 0, slot
    for _ in range(MAX_PROBES):
        if index[slot] == 0:
            index[slot] = tag | start
            return 1
        if index[slot] & ~POINTER_MASK == tag:
            oldest = slot if n_alike == 0 or index[slot] < index[oldest] else oldest
            n_alike += 1
            if n_alike == _MAX_PER_KEY:
                break
        slot = slot + 1 if slot + 1 < len(index) else 0
    index[oldest] = tag | start
    return 0


@kernel
def rehashed(index: Array, tape: Array, n_words: int, n_slots: int) -> Array:
    # Walking the tape in order costs one cache miss an entry, not two.
    kinds = np.zeros(n_words, np.uint8)
    for entry in index:
        kind, start = entry >> tiles.POINTER_BITS & 3, entry & POINTER_MASK
        if 0 < start < n_words - (kind == BY_PAIR):
            kinds[start] |= 1 << kind
    out = np.zeros(n_slots, np.uint32)
    for start in range(n_words):
        for kind in range(3):
            if kinds[start] >> kind & 1:
                insert(out, tape, kind, start)
    return out
