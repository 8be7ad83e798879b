"""Unaligned little-endian access to byte arrays, and block operations that numba lacks."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from ..arrays import Array
from .jit import BOUNDS_CHECKED, helper

intrinsic: Any = extending.intrinsic  # Its own annotations do not know that the first argument is hidden.

_BYTE_POINTER = ir.IntType(8).as_pointer()
_INT64 = ir.IntType(64)


def address_of(data: Array | bytes) -> int:
    """Where ``data`` starts. The address is good only while the caller keeps ``data`` alive."""
    array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
    return int(array.ctypes.data)


def aligned_zeros(size: int) -> Array:
    """Bytes that start at a cache line, so that no vector among them straddles two."""
    data = np.zeros(size + 64, np.uint8)
    start = -address_of(data) % 64
    return data[start : start + size]


@intrinsic
def bytes_at(typing_context: Any, address: Any, size: Any) -> Any:
    """A uint8 array over memory that the caller keeps alive."""
    array_type = types.Array(types.uint8, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        data = builder.inttoptr(args[0], _BYTE_POINTER)
        context.populate_array(array, data=data, shape=[args[1]], strides=[_INT64(1)], itemsize=1, meminfo=None)
        return array._getvalue()

    return array_type(types.int64, types.int64), generate


@intrinsic
def on_stack(typing_context: Any, size: Any) -> Any:
    """A uint8 array of a constant size that lasts as long as the calling kernel. It can stay in registers."""
    if not isinstance(size, types.IntegerLiteral):
        return None
    array_type = types.Array(types.uint8, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, memory = (
            context.make_array(array_type)(context, builder),
            ir.ArrayType(ir.IntType(8), size.literal_value),
        )
        data = builder.bitcast(cgutils.alloca_once(builder, memory), _BYTE_POINTER)
        context.populate_array(array, data=data, shape=[args[0]], strides=[_INT64(1)], itemsize=1, meminfo=None)
        return array._getvalue()

    return array_type(size), generate


@intrinsic
def bit_length(typing_context: Any, value: Any) -> Any:
    """Like ``int.bit_length``, for a value that is not negative."""
    return types.int64(types.int64), lambda _, builder, __, args: builder.sub(
        _INT64(64), builder.ctlz(args[0], cgutils.false_bit)
    )


@intrinsic
def bit_count(typing_context: Any, value: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def choose(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """An ``if`` between two integers that takes no branch, for conditions that the processor cannot foresee."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = builder.select(*args)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), generate


def pointer_at(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, size: Any) -> Any:
    """For intrinsics: the address of ``size`` bytes of an array, which is checked where numba checks bounds."""
    view = context.make_array(array_type)(context, builder, array)
    if BOUNDS_CHECKED:
        end = builder.add(builder.mul(view.nitems, view.itemsize), _INT64(1))
        cgutils.do_boundscheck(context, builder, offset, end)
        cgutils.do_boundscheck(context, builder, builder.add(offset, size), end)
    return builder.gep(builder.bitcast(view.data, _BYTE_POINTER), [offset])


def _accessors(n_bits: int) -> tuple[Any, Any]:
    integer, size = ir.IntType(n_bits), _INT64(n_bits // 8)

    def cell(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = pointer_at(context, builder, signature.args[0], args[0], args[1], size)
        return builder.bitcast(start, integer.as_pointer())

    @intrinsic
    def load(typing_context: Any, array: Any, offset: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.zext(builder.load(cell(context, builder, signature, args), align=1), _INT64)

        return types.int64(array, types.int64), generate

    @intrinsic
    def store(typing_context: Any, array: Any, offset: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            builder.store(builder.trunc(args[2], integer), cell(context, builder, signature, args), align=1)

        return types.void(array, types.int64, types.int64), generate

    return load, store


# Each takes a contiguous array and an offset in bytes. Values are int64, so that no expression
# mixes signed with unsigned, which numba would turn into floats.
load8, store8 = _accessors(8)
load16, store16 = _accessors(16)
load32, store32 = _accessors(32)
load64, store64 = _accessors(64)


def _block_operation(name: str, returns: Any) -> Any:
    @intrinsic
    def operation(typing_context: Any, first: Any, first_at: Any, second: Any, second_at: Any, size: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointers = [pointer_at(context, builder, signature.args[i], args[i], args[i + 1], args[4]) for i in (0, 2)]
            function_type = ir.FunctionType(returns, [_BYTE_POINTER, _BYTE_POINTER, _INT64])
            function = cgutils.get_or_insert_function(builder.module, function_type, name)
            return builder.icmp_unsigned("==", builder.call(function, [*pointers, args[4]]), returns(None))

        return types.boolean(first, types.int64, second, types.int64, types.int64), generate

    return operation


copy_bytes = _block_operation("memmove", _BYTE_POINTER)  # (target, offset, source, offset, size)
same_bytes = _block_operation("memcmp", ir.IntType(32))  # (first, offset, second, offset, size)


@intrinsic
def prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Start to bring a byte into the cache. It never faults."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        flag = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0i8")
        start = pointer_at(context, builder, signature.args[0], args[0], args[1], _INT64(1))
        builder.call(function, [start, flag(0), flag(3), flag(1)])  # For reading, into every level, as data.

    return types.void(array, types.int64), generate


def _sixteen(context: Any, builder: Any, signature: Any, args: Any, array: int, n_bits: int) -> Any:
    """A pointer to 16 elements of an argument, from the index in the next one on."""
    offset = builder.mul(args[array + 1], _INT64(n_bits // 8))
    start = pointer_at(context, builder, signature.args[array], args[array], offset, _INT64(2 * n_bits))
    return builder.bitcast(start, ir.VectorType(ir.IntType(n_bits), 16).as_pointer())


@intrinsic
def add_sixteen(typing_context: Any, sums: Any, at: Any, values: Any, values_at: Any, factor: Any, keep: Any) -> Any:
    """Add 16 int16 ``values`` times a factor to ``sums``, or unless ``keep`` to zeros in their place."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        wide, target = ir.VectorType(ir.IntType(16), 16), _sixteen(context, builder, signature, args, 0, 16)
        first = builder.insert_element(wide(None), builder.trunc(args[4], wide.element), _INT64(0))
        factors = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), 16)(None))
        products = builder.mul(builder.load(_sixteen(context, builder, signature, args, 2, 16), align=2), factors)
        before = builder.select(args[5], builder.load(target, align=2), wide(None))
        builder.store(builder.add(before, products), target, align=2)

    return types.void(sums, types.int64, values, types.int64, types.int64, types.boolean), generate


@intrinsic
def narrow_sixteen(typing_context: Any, out: Any, at: Any, pixels: Any, pixels_at: Any, sums: Any, sums_at: Any) -> Any:
    """16 uint8 ``pixels`` plus 16 int16 ``sums``, held to 0..255, into ``out``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        narrow, wide = ir.VectorType(ir.IntType(8), 16), ir.VectorType(ir.IntType(16), 16)
        widened = builder.zext(builder.load(_sixteen(context, builder, signature, args, 2, 8), align=1), wide)
        total = builder.add(widened, builder.load(_sixteen(context, builder, signature, args, 4, 16), align=2))
        for comparison, limit in (("<", wide([0] * 16)), (">", wide([255] * 16))):
            total = builder.select(builder.icmp_signed(comparison, total, limit), limit, total)
        builder.store(builder.trunc(total, narrow), _sixteen(context, builder, signature, args, 0, 8), align=1)

    return types.void(out, types.int64, pixels, types.int64, sums, types.int64), generate


@helper
def clear_bytes(array: Array, offset: int, size: int) -> None:
    for i in range(size):
        store8(array, offset + i, 0)
