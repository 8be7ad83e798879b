"""Learned Huffman codes for integers.

A coded integer has a *kind* (0 to 3, which the caller gives a meaning) and a value. Its symbol
is the kind and the bit length of ``value + 1``; the bits below the leading one follow as they
are. Rare symbols share an escape code. Bits fill each byte from its lowest.
"""

import heapq

import numpy as np

from ..arrays import Array
from .jit import helper
from .memory import bit_length, load8, load16, load64, store64

N_SYMBOLS = 128  # kind << 5 | number of plain bits
CODE_BITS = 9
TABLE_SIZE = 1 << CODE_BITS
MAX_BYTES = 6  # The most that one coded integer takes.
PEEK_BITS = 57
ESCAPE = 31
SYMBOL_BITS = 7


def learn_table(counts: Array) -> Array:
    """Build the decoding table for symbols seen ``counts`` times.

    :return: uint16, (TABLE_SIZE,), indexed by the next bits of a stream. An entry is
        ``symbol << 9 | code length``.
    """
    floor = int(counts.sum()) // TABLE_SIZE + 1
    weights = {int(symbol): int(counts[symbol]) for symbol in np.flatnonzero(2 * counts >= floor)}
    weights[ESCAPE] = int(counts.sum()) - sum(weights.values())
    while True:
        lengths = _huffman_lengths({symbol: max(weight, floor) for symbol, weight in weights.items()})
        if max(lengths.values()) <= CODE_BITS:
            break
        floor *= 2
    table = np.zeros(TABLE_SIZE, np.uint16)
    start = 0
    for symbol in sorted(lengths, key=lambda symbol: (lengths[symbol], symbol)):
        length = lengths[symbol]
        table[int(f"{start:0{CODE_BITS}b}"[::-1], 2) :: 1 << length] = symbol << CODE_BITS | length
        start += TABLE_SIZE >> length
    return table


def _huffman_lengths(weights: dict[int, int]) -> dict[int, int]:
    lengths = dict.fromkeys(weights, 0)
    heap = sorted((weight, [symbol]) for symbol, weight in weights.items())
    while len(heap) > 1:
        (first_weight, first), (second_weight, second) = heapq.heappop(heap), heapq.heappop(heap)
        for symbol in first + second:
            lengths[symbol] += 1
        heapq.heappush(heap, (first_weight + second_weight, first + second))
    return lengths


def codes_of(table: Array) -> Array:
    """Invert a decoding table: int32, (N_SYMBOLS,), each ``code << 8 | length``."""
    entries, first_index = np.unique(table, return_index=True)
    known = dict(zip((entries >> CODE_BITS).tolist(), (first_index << 8 | entries & 15).tolist(), strict=True))
    escape = known.get(ESCAPE, 0)
    codes = (np.arange(N_SYMBOLS, dtype=np.int32) << 8 + (escape & 15)) + escape + SYMBOL_BITS
    codes[list(known)] = list(known.values())
    return codes


@helper
def zigzag(value: int) -> int:
    return value << 1 ^ value >> 63


@helper
def unzigzag(value: int) -> int:
    return value >> 1 ^ -(value & 1)


@helper
def put_bits(data: Array, at_bit: int, value: int, n_bits: int) -> int:
    """Write up to 56 bits, clobbering up to 8 bytes after them, and return the next bit position."""
    used = at_bit & 7
    store64(data, at_bit >> 3, load8(data, at_bit >> 3) & (1 << used) - 1 | value << used)
    return at_bit + n_bits


@helper
def peek_bits(data: Array, at_bit: int) -> int:
    """The next PEEK_BITS bits, with anything above them."""
    return load64(data, at_bit >> 3) >> (at_bit & 7)


@helper
def cost(codes: Array, table: int, kind: int, value: int) -> int:
    """The bits that ``put`` would write."""
    n_plain = bit_length(value + 1) - 1
    return (codes[table, kind << 5 | n_plain] & 255) + n_plain


@helper
def put(data: Array, at_bit: int, codes: Array, counts: Array, table: int, kind: int, value: int) -> int:
    """Write a value below 2**30, count its symbol, and return the next bit position."""
    n_plain = bit_length(value + 1) - 1
    symbol = kind << 5 | n_plain
    counts[table, symbol] += 1
    length = codes[table, symbol] & 255
    plain = value + 1 - (1 << n_plain)
    return put_bits(data, at_bit, codes[table, symbol] >> 8 | plain << length, length + n_plain)


@helper
def take(bits: int, tables: Array, table: int) -> tuple[int, int, int]:
    """Read an integer from ``bits`` by the ``table``-th decoding table: its kind, its value and the bits it took."""
    entry = load16(tables, 2 * (table * TABLE_SIZE + (bits & TABLE_SIZE - 1)))
    symbol, length = entry >> CODE_BITS, entry & 15
    if symbol == ESCAPE:
        symbol = bits >> length & N_SYMBOLS - 1
        length += SYMBOL_BITS
    n_plain = symbol & 31
    mask = (1 << n_plain) - 1
    return symbol >> 5, (bits >> length & mask) + mask, length + n_plain


@helper
def get(data: Array, at_bit: int, tables: Array, table: int) -> tuple[int, int, int]:
    """Like ``take``, from a bit position, and giving the next one."""
    kind, value, n_bits = take(peek_bits(data, at_bit), tables, table)
    return kind, value, at_bit + n_bits
