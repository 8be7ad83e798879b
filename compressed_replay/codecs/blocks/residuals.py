"""Pack and unpack one block's residual, as ``syntax`` lays it out."""

from ...arrays import Array
from ...kernels import vectors
from ...kernels.jit import helper
from ...kernels.memory import bit_count, load32
from ...kernels.prefix import put_bits
from ...kernels.vectors import Vector, as_cells, in_every_cell, in_lanes_of
from .syntax import DETAIL_BYTES, FLAT, N_LADDERS, NO_RESIDUAL, Tables


@helper
def _from_channel_one(values: Vector, spread: int) -> Vector:
    bits = vectors.lane_bits(values)
    return in_lanes_of(values, (as_cells(values) >> bits & (1 << bits) - 1) * spread)


@helper
def folded(residual: Vector, spread: int) -> Vector:
    """As it is packed: decorrelated, and zigzagged so that small values of either sign have few bits."""
    values = residual - _from_channel_one(residual, spread)
    return values + values ^ (values ^ values) - (values >> vectors.lane_bits(values) - 1)


@helper
def unfolded(values: Vector, spread: int) -> Vector:
    residual = values >> 1 ^ (values ^ values) - (values & 1)
    return residual + _from_channel_one(residual, spread)


@helper
def cell_widths(model: Vector, tables: Tables, number: int, ladder: int, classes: int) -> Vector:
    """The bits of each channel of each cell, in lanes like ``model``'s."""
    drops = tables.ladders
    low = vectors.where(classes, in_every_cell(load32(drops, 16 * ladder + 4)), in_every_cell(0))
    high = vectors.where(
        classes, in_every_cell(load32(drops, 16 * ladder + 12)), in_every_cell(load32(drops, 16 * ladder + 8))
    )
    widths = in_lanes_of(model, in_every_cell(load32(tables.widths, 4 * number)))
    return vectors.less_down_to_zero(widths, in_lanes_of(model, vectors.where(classes >> 16, high, low)))


@helper
def cell_sizes(widths: Vector) -> Vector:
    """The sum of each cell's widths."""
    sizes = as_cells(widths) + (as_cells(widths) >> 16)
    if vectors.lane_bits(widths) == 8:
        sizes = sizes + (sizes >> 8)
    return sizes & 255


@helper
def unpacked(packed: Vector, widths: Vector) -> Vector:
    """Move each channel's bits from the cells' low ends to its own lane."""
    bits, ones = vectors.lane_bits(widths), in_every_cell(1)
    values = in_every_cell(0)
    for shift in range(0, 32, bits):
        width = as_cells(widths) >> shift & 255
        values = values | (packed & (ones << width) - 1) << shift
        packed = packed >> width
    return in_lanes_of(widths, values)


@helper
def write(out: Array, at: int, values: Vector, widths: Vector, spare: Array) -> int:
    """Pack folded values from offset ``at`` on, and return where they end. ``spare`` is 128 bytes."""
    bits, packed = vectors.lane_bits(widths), in_every_cell(0)
    for shift in range(32 - bits, -1, -bits):
        packed = packed << (as_cells(widths) >> shift & 255) | as_cells(values) >> shift & (1 << bits) - 1
    vectors.store_cells(spare, 0, packed)
    vectors.store_cells(spare, 64, cell_sizes(widths))
    at_bit = 8 * at
    for cell in range(16):
        at_bit = put_bits(out, at_bit, load32(spare, 4 * cell), load32(spare, 64 + 4 * cell))
    return at_bit + 7 >> 3


@helper
def plan(values: Vector, tables: Tables) -> tuple[int, int, int, int]:
    """The smallest way to pack folded values: its bytes with their details, its widths' number, ladder and classes."""
    bits, lengths = vectors.lane_bits(values), vectors.bit_lengths(values)
    longest, digits = vectors.cell_of(vectors.most_over_cells(lengths), 0), 0
    if longest == 0:
        return 0, 0, NO_RESIDUAL, 0
    for shift in range(32 - bits, -1, -bits):
        digits = digits * (bits + 1) + (longest >> shift & 255)
    number = int(tables.numbers[digits])
    widths = in_lanes_of(values, in_every_cell(load32(tables.widths, 4 * number)))
    full_size = vectors.cell_of(cell_sizes(widths), 0)
    best = 1 + 2 * full_size, number, FLAT, 0
    for ladder in range(FLAT + 1, N_LADDERS):
        n_bits, last_size, classes = 16 * full_size, full_size, 0
        detail_bytes = load32(tables.ladders, 16 * ladder + 4 * DETAIL_BYTES)
        for class_ in range(1, 4 if detail_bytes > 3 else 2):
            drop = in_lanes_of(values, in_every_cell(load32(tables.ladders, 16 * ladder + 4 * class_)))
            narrower = vectors.less_down_to_zero(widths, drop)
            fits = vectors.nonzero_cells(vectors.less_down_to_zero(lengths, narrower)) ^ 0xFFFF
            size = vectors.cell_of(cell_sizes(narrower), 0)
            n_bits, last_size = n_bits - bit_count(fits) * (last_size - size), size
            # Those cells go up by one class. Each step flips the low bit, and the second sets the high one too.
            classes ^= fits | fits << 16 if class_ == 2 else fits
        if detail_bytes + (n_bits + 7 >> 3) < best[0]:
            best = detail_bytes + (n_bits + 7 >> 3), number, ladder, classes
    return best
