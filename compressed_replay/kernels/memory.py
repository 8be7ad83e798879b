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


@intrinsic
def add_four(typing_context: Any, target: Any, pixels: Any, at: Any, offsets: Any, offsets_at: Any) -> Any:
    """Four uint8 ``pixels`` plus four int16 ``offsets``, held to 0..255, into the same place of ``target``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        narrow, wide = ir.VectorType(ir.IntType(8), 4), ir.VectorType(ir.IntType(16), 4)

        def cell(array: int, offset: int, vector: Any) -> Any:
            size = _INT64(vector.element.width // 2)
            start = pointer_at(context, builder, signature.args[array], args[array], args[offset], size)
            return builder.bitcast(start, vector.as_pointer())

        widened = builder.zext(builder.load(cell(1, 2, narrow), align=1), wide)
        total = builder.add(widened, builder.load(cell(3, 4, wide), align=1))
        for comparison, limit in (("<", wide([0] * 4)), (">", wide([255] * 4))):
            total = builder.select(builder.icmp_signed(comparison, total, limit), limit, total)
        builder.store(builder.trunc(total, narrow), cell(0, 2, narrow), align=1)

    return types.void(target, pixels, types.int64, offsets, types.int64), generate


@helper
def clear_bytes(array: Array, offset: int, size: int) -> None:
    for i in range(size):
        store8(array, offset + i, 0)
