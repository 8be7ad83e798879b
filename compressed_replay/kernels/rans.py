"""Asymmetric numeral systems (Duda, 2013) with fixed tables of 64 symbols, or *narrow* ones of 16, in integers alone.

A stream is the coder's last state, four bytes, then the 16-bit words that it shed, in the order
of reading. The coder starts from state 0 and a reader with no words left takes none, so a stream
ends with no padding. One without words drops the high zero bytes of its state.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ..arrays import Array
from .dense import LANES
from .jit import helper
from .memory import bit_length, intrinsic, load8, load16, pointer_at, store8, store16

N_SYMBOLS = LANES
N_NARROW = 16
STATE_BYTES = 4
_BITS = 13
_TOTAL = 1 << _BITS
_WORD_BITS = 16
_STEPS = 2  # Of a weight's logarithm, for each doubling.
MAX_LOG_WEIGHT = _BITS * _STEPS


def log_weights(counts: Array) -> Array:
    """The form in which tables are saved and sent: uint8, like ``counts`` (..., N_SYMBOLS)."""
    shares = counts / counts.max(axis=-1, keepdims=True)
    return np.rint(_STEPS * np.log2(np.maximum(shares * _TOTAL, 1))).astype(np.uint8)


def tables_of(logs: Array) -> Array:
    """uint16 (..., 2, N_SYMBOLS): each symbol's first slot, then its number of slots, which is at least 1."""
    weights = np.array([128, 181])[logs % _STEPS] << logs.astype(np.int64) // _STEPS
    slots = np.maximum(weights * (_TOTAL - N_SYMBOLS) // weights.sum(axis=-1, keepdims=True), 1)
    likeliest = np.arange(N_SYMBOLS) == logs.argmax(axis=-1)[..., None]
    slots += likeliest * (_TOTAL - slots.sum(axis=-1, keepdims=True))
    return np.stack([slots.cumsum(axis=-1) - slots, slots], axis=-2).astype(np.uint16)


def narrow_tables_of(shares: Array) -> Array:
    """uint16 like ``shares`` (tables, N_NARROW), which add up to 1: where each symbol's slots end."""
    slots = 1 + (shares * (_TOTAL - N_NARROW)).astype(np.int64)
    slots[np.arange(len(slots)), shares.argmax(axis=1)] += _TOTAL - slots.sum(axis=1)
    return slots.cumsum(axis=1).astype(np.uint16)


def narrow_tables_are_sound(tables: Array) -> bool:
    return bool((np.diff(tables.astype(np.int64), prepend=0) > 0).all() and (tables[:, -1] == _TOTAL).all())


def _counter(n_entries: int) -> Any:
    @intrinsic
    def count_up_to(typing_context: Any, tables: Any, index: Any, slot: Any) -> Any:
        """How many of ``n_entries`` uint16 from the ``index``-th on are at most ``slot``."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector, word = ir.VectorType(ir.IntType(16), n_entries), ir.IntType(64)
            start = pointer_at(context, builder, tables, args[0], builder.add(args[1], args[1]), word(2 * n_entries))
            first = builder.insert_element(vector(None), builder.trunc(args[2], vector.element), word(0))
            slots = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), n_entries)(None))
            reached = builder.icmp_signed(
                "<=", builder.load(builder.bitcast(start, vector.as_pointer()), align=2), slots
            )
            return builder.ctpop(builder.zext(builder.bitcast(reached, ir.IntType(n_entries)), word))

        return types.int64(tables, types.int64, types.int64), generate

    return count_up_to


_count_up_to, _count_narrow_up_to = _counter(N_SYMBOLS), _counter(N_NARROW)


@helper
def _slots(tables: Array, table: int, symbol: int) -> tuple[int, int]:
    at = 2 * (2 * N_SYMBOLS * table + symbol)
    return load16(tables, at), load16(tables, at + 2 * N_SYMBOLS)


@helper
def _narrow_slots(tables: Array, entry: int) -> tuple[int, int]:
    first = load16(tables, 2 * entry - 2) if entry % N_NARROW else 0
    return first, load16(tables, 2 * entry) - first


@helper
def write(entries: Array, tables: Array, out: Array) -> int:
    """Code entries, each ``table * symbols of a table + symbol``, into the end of ``out``. Return where they start.

    ``out`` needs two bytes for each entry, and STATE_BYTES.
    """
    state, at = 0, len(out)
    for i in range(len(entries) - 1, -1, -1):
        if tables.shape[-1] == N_NARROW:
            first, count = _narrow_slots(tables, entries[i])
        else:
            first, count = _slots(tables, entries[i] // N_SYMBOLS, entries[i] % N_SYMBOLS)
        if state >= count << 2 * _WORD_BITS - _BITS:
            at -= 2
            store16(out, at, state)
            state >>= _WORD_BITS
        state = (state // count << _BITS) + state % count + first
    size = STATE_BYTES if at < len(out) else bit_length(state) + 7 >> 3
    for i in range(size):
        store8(out, at - size + i, state >> 8 * i)
    return at - size


@helper
def begin(data: Array, at: int, end: int) -> tuple[int, int]:
    """The state of a reader of the stream from ``at`` to ``end``, and the offset of its next word."""
    state, size = 0, min(end - at, STATE_BYTES)
    for i in range(min(size, len(data) - at)):
        state |= load8(data, at + i) << 8 * i
    return state, at + size


@helper
def read(data: Array, state: int, at: int, end: int, tables: Array, table: int) -> tuple[int, int, int]:
    """A symbol, the next state and the next offset. Once that is past ``data``, later symbols mean nothing."""
    slot = state & _TOTAL - 1
    symbol, (first, count) = 0, _slots(tables, table, 0)
    if slot >= count:  # Most symbols are 0, and need no search.
        symbol = _count_up_to(tables, 2 * N_SYMBOLS * table, slot) - 1
        first, count = _slots(tables, table, symbol)
    state, at = _advance(data, count * (state >> _BITS) + slot - first, at, end)
    return symbol, state, at


@helper
def read_narrow(data: Array, state: int, at: int, end: int, tables: Array, table: int) -> tuple[int, int, int]:
    """As ``read``."""
    slot = state & _TOTAL - 1
    symbol, first, count = 0, 0, load16(tables, 2 * N_NARROW * table)
    if slot >= count:
        symbol = _count_narrow_up_to(tables, N_NARROW * table, slot)
        first = load16(tables, 2 * (N_NARROW * table + symbol - 1))
        count = load16(tables, 2 * (N_NARROW * table + symbol)) - first
    state, at = _advance(data, count * (state >> _BITS) + slot - first, at, end)
    return symbol, state, at


@helper
def _advance(data: Array, state: int, at: int, end: int) -> tuple[int, int]:
    if state < 1 << _WORD_BITS and at < end:
        return state << _WORD_BITS | load16(data, min(at, len(data) - 2)), at + 2
    return state, at
