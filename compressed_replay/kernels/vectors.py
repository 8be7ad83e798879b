"""SIMD vectors for kernels. They are LLVM's own, so any processor runs them with the instructions that it has.

A vector is 64 bytes: 16 *cells* of 32 bits. It is seen as *lanes* of 8, 16 or 32 bits, without signs. ``+ - * & | ^
<< >>`` work lane by lane and wrap, with a vector or an integer on the right.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from .memory import intrinsic, pointer_at

Vector = Any

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_ROW = ir.VectorType(_INT32, 4)


class _VectorType(types.Type):
    def __init__(self, lane_bits: int) -> None:
        self.lane_bits, self.llvm = lane_bits, ir.VectorType(ir.IntType(lane_bits), 512 // lane_bits)
        super().__init__(f"Vector{lane_bits}")


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm)


_CELLS = _VectorType(32)


def _shuffled(builder: Any, first: Any, lanes: Sequence[int], second: Any = None) -> Any:
    """Lanes past the first vector's are the second's, which is zeros by default."""
    return builder.shuffle_vector(first, second or first.type(None), ir.VectorType(_INT32, len(lanes))(list(lanes)))


def _repeated(builder: Any, value: Any, vector_type: Any) -> Any:
    first = builder.insert_element(vector_type(None), builder.trunc(value, vector_type.element), _INT32(0))
    return _shuffled(builder, first, [0] * vector_type.count)


def _joined(builder: Any, first: Any, second: Any) -> Any:
    return _shuffled(builder, first, range(2 * first.type.count), second)


def _call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    vector_type, function_type = arguments[0].type, ir.FunctionType(returns, [each.type for each in arguments])
    name = f"llvm.{name}.v{vector_type.count}i{vector_type.element.width}"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, vector_type: Any) -> Any:
    size = _INT64(vector_type.count * vector_type.element.width // 8)
    return builder.bitcast(pointer_at(context, builder, array_type, array, offset, size), vector_type.as_pointer())


def _add_operator(function: Any, instruction: str) -> None:
    @extending.type_callable(function)
    def result_type(context: Any) -> Any:
        return lambda left, right: left if isinstance(left, _VectorType) else None

    @extending.lower_builtin(function, _VectorType, _VectorType)
    @extending.lower_builtin(function, _VectorType, types.Integer)
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = args
        if isinstance(signature.args[1], types.Integer):
            right = _repeated(builder, context.cast(builder, right, signature.args[1], types.int64), left.type)
        return getattr(builder, instruction)(left, right)


for _name in ("add", "sub", "mul", "and_", "or_", "xor"):
    _add_operator(getattr(operator, _name), _name)
_add_operator(operator.lshift, "shl")
_add_operator(operator.rshift, "lshr")


def _unary(generate: Callable[[Any, Any], Any], returns: Any = None) -> Any:
    @intrinsic
    def operation(typing_context: Any, vector: Any) -> Any:
        return (returns or vector)(vector), lambda _, builder, __, args: generate(builder, args[0])

    return operation


def _binary(name: str) -> Any:
    @intrinsic
    def operation(typing_context: Any, first: Any, second: Any) -> Any:
        return first(first, first), lambda _, builder, __, args: _call(builder, name, args[0].type, *args)

    return operation


def _cells_from(positions: Callable[[int], int]) -> Any:
    """Each cell takes the one at another position, or zero where that is negative."""
    lanes = [positions(cell) if positions(cell) >= 0 else 16 for cell in range(16)]
    return _unary(lambda b, vector: b.bitcast(_shuffled(b, b.bitcast(vector, _CELLS.llvm), lanes), vector.type))


def _bit_lengths(builder: Any, vector: Any) -> Any:
    zeros = _call(builder, "ctlz", vector.type, vector, cgutils.false_bit)
    return builder.sub(vector.type([vector.type.element.width] * vector.type.count), zeros)


def _total(builder: Any, vector: Any) -> Any:
    widened = builder.zext(vector, ir.VectorType(_INT32, vector.type.count))
    return builder.zext(_call(builder, "vector.reduce.add", _INT32, widened), _INT64)


def _running_total(builder: Any, vector: Any) -> Any:
    for shift in (1, 2, 4, 8):
        vector = builder.add(vector, _shuffled(builder, vector.type(None), range(16 - shift, 32 - shift), vector))
    return vector


def _most_over_cells(builder: Any, vector: Any) -> Any:
    for distance in (8, 4, 2, 1):
        swapped = _shuffled(builder, builder.bitcast(vector, _CELLS.llvm), [cell ^ distance for cell in range(16)])
        vector = _call(builder, "umax", vector.type, vector, builder.bitcast(swapped, vector.type))
    return vector


def _nonzero_cells(builder: Any, vector: Any) -> Any:
    flags = builder.icmp_unsigned("!=", builder.bitcast(vector, _CELLS.llvm), _CELLS.llvm(None))
    return builder.zext(builder.bitcast(flags, ir.IntType(16)), _INT64)


as_cells = _unary(lambda builder, vector: builder.bitcast(vector, _CELLS.llvm), _CELLS)  # With lanes of 32 bits.
lane_bits = _unary(lambda _, vector: _INT64(vector.type.element.width), types.int64)
bit_lengths = _unary(_bit_lengths)
total = _unary(_total, types.int64)
running_total = _unary(_running_total)  # Of lanes of 32 bits.
most_over_cells = _unary(_most_over_cells)  # In every cell, the largest value that each of its lanes has in any cell.
nonzero_cells = _unary(_nonzero_cells, types.int64)  # A bit for each.
minimum = _binary("umin")
less_down_to_zero = _binary("usub.sat")

# A vector as a block of four rows of four cells, moved so that zeros come in.
right_by_one = _cells_from(lambda cell: cell - 1 if cell % 4 >= 1 else -1)
right_by_two = _cells_from(lambda cell: cell - 2 if cell % 4 >= 2 else -1)
last_column = _cells_from(lambda cell: cell | 3)  # It fills the others.
down_by_one = _cells_from(lambda cell: cell - 4)
down_by_two = _cells_from(lambda cell: cell - 8)


@intrinsic
def in_lanes_of(typing_context: Any, model: Any, vector: Any) -> Any:
    """The same bits, in lanes like those of another vector."""
    return model(model, vector), lambda _, builder, __, args: builder.bitcast(args[1], model.llvm)


@intrinsic
def in_every_cell(typing_context: Any, value: Any) -> Any:
    return _CELLS(types.int64), lambda _, builder, __, args: _repeated(builder, args[0], _CELLS.llvm)


@intrinsic
def cell_of(typing_context: Any, vector: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.extract_element(builder.bitcast(args[0], _CELLS.llvm), args[1]), _INT64)

    return types.int64(vector, types.int64), generate


@intrinsic
def where(typing_context: Any, flags: Any, if_set: Any, if_clear: Any) -> Any:
    """Choose each cell by one of the low 16 bits of ``flags``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.trunc(args[0], ir.IntType(16)), ir.VectorType(ir.IntType(1), 16))
        return builder.select(bits, args[1], args[2])

    return _CELLS(types.int64, _CELLS, _CELLS), generate


@intrinsic
def load_block(typing_context: Any, array: Any, offset: Any, pitch: Any) -> Any:
    """Four rows of four cells that are ``pitch`` bytes apart, from an offset in bytes, in lanes of its dtype."""
    result = _VectorType(array.dtype.bitwidth)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        starts = [builder.add(args[1], builder.mul(args[2], _INT64(row))) for row in range(4)]
        rows = [builder.load(_pointer(context, builder, array, args[0], start, _ROW), align=1) for start in starts]
        return builder.bitcast(_joined(builder, _joined(builder, *rows[:2]), _joined(builder, *rows[2:])), result.llvm)

    return result(array, types.int64, types.int64), generate


@intrinsic
def store_block(typing_context: Any, array: Any, offset: Any, pitch: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for row in range(4):
            cells = _shuffled(builder, builder.bitcast(args[3], _CELLS.llvm), range(4 * row, 4 * row + 4))
            start = builder.add(args[1], builder.mul(args[2], _INT64(row)))
            builder.store(cells, _pointer(context, builder, array, args[0], start, cells.type), align=1)

    return types.void(array, types.int64, types.int64, vector), generate


def _cell_accessors(n_bytes: int) -> tuple[Any, Any]:
    packed, whole = ir.VectorType(ir.IntType(8), 16 * n_bytes), _VectorType(8).llvm

    @intrinsic
    def load(typing_context: Any, array: Any, offset: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = builder.load(_pointer(context, builder, array, args[0], args[1], packed), align=1)
            lanes = [
                n_bytes * cell + byte if byte < n_bytes else packed.count for cell in range(16) for byte in range(4)
            ]
            return builder.bitcast(_shuffled(builder, values, lanes), _CELLS.llvm)

        return _CELLS(array, types.int64), generate

    @intrinsic
    def store(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            lanes = [4 * cell + byte for cell in range(16) for byte in range(n_bytes)]
            values = _shuffled(builder, builder.bitcast(args[2], whole), lanes)
            builder.store(values, _pointer(context, builder, array, args[0], args[1], packed), align=1)

        return types.void(array, types.int64, vector), generate

    return load, store


# Between a vector and 16 values in a row that are 1, 3 or 4 bytes each. They are the cells' low bytes.
load_singles, store_singles = _cell_accessors(1)
load_triples, store_triples = _cell_accessors(3)
load_cells, store_cells = _cell_accessors(4)

GATHER_SLACK_BYTES = 36


@intrinsic
def gather_bits(typing_context: Any, array: Any, offset: Any, starts: Any) -> Any:
    """For each cell, the 32 bits that begin so many bits after ``offset``.

    The starts must rise from 0 by 32 at most. It reads up to GATHER_SLACK_BYTES from the byte of the last.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        half_type, halves = ir.VectorType(_INT32, 8), []
        for first in (0, 8):
            # Eight cells fit one register of AVX2, and LLVM turns a choice among them into one permutation.
            bits, skipped = _shuffled(builder, args[2], range(first, first + 8)), _INT32(0)
            if first:
                skipped = builder.lshr(builder.extract_element(bits, _INT32(0)), _INT32(3))
                bits = builder.sub(bits, _repeated(builder, builder.shl(skipped, _INT32(3)), half_type))
            picks, words = builder.lshr(bits, half_type([5] * 8)), []
            for later in (4, 0):
                start = builder.add(builder.add(args[1], builder.zext(skipped, _INT64)), _INT64(later))
                window = builder.load(_pointer(context, builder, array, args[0], start, half_type), align=1)
                words.append(_permuted(builder, window, picks))
            halves.append(_call(builder, "fshr", half_type, *words, bits))
        return _joined(builder, *halves)

    return _CELLS(array, types.int64, _CELLS), generate


def _permuted(builder: Any, vector: Any, picks: Any) -> Any:
    result = vector.type(None)
    for lane in map(_INT32, range(vector.type.count)):
        result = builder.insert_element(
            result, builder.extract_element(vector, builder.extract_element(picks, lane)), lane
        )
    return result
