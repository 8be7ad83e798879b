"""Small dense networks, run on one patch at a time.

A network is a tuple of its weights, its biases and its widths (inputs first). The weights are
float32 (rows, LANES): for each layer and each LANES of its outputs, a row for each input. The
biases are float32 (all hidden units,). A hidden unit gives ``relu(sum + bias) - relu(bias)``
and the last layer is linear, so zeros give zeros.

Sums run in a fixed order without fused multiplies, so every machine rounds them alike.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..arrays import Array
from .jit import helper
from .memory import intrinsic, pointer_at

LANES = 64
Layers = tuple[Array, Array, Array]

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)
_INT64 = ir.IntType(64)


def lanes(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """A pointer to LANES items of a contiguous array, from its ``index``-th on."""
    item, item_bytes = context.get_data_type(array_type.dtype), array_type.dtype.bitwidth // 8
    offset = builder.mul(index, _INT64(item_bytes))
    start = pointer_at(context, builder, array_type, array, offset, _INT64(LANES * item_bytes))
    return builder.bitcast(start, ir.VectorType(item, LANES).as_pointer())


def spread(builder: Any, value: Any) -> Any:
    """LANES copies of a value."""
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    first = builder.insert_element(empty, value, _INT64(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), LANES)(None))


def _held(builder: Any, values: Any, comparison: str, limit: float) -> Any:
    """``values`` where they compare so with the limit, else the limit. NaN gives the limit."""
    limits = _FLOATS([limit] * LANES)
    return builder.select(builder.fcmp_ordered(comparison, values, limits), values, limits)


@intrinsic
def _weigh(typing_context: Any, units: Any, at: Any, weights: Any, row: Any, source: Any, count: Any) -> Any:
    """Put at ``at`` the sum of ``count`` rows of weights, each times one of the units from ``source`` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        total = cgutils.alloca_once_value(builder, _FLOATS(None))
        with cgutils.for_range(builder, args[5]) as loop:
            offset = builder.mul(builder.add(args[4], loop.index), _INT64(4))
            unit = pointer_at(context, builder, units, args[0], offset, _INT64(4))
            factor = spread(builder, builder.load(builder.bitcast(unit, ir.FloatType().as_pointer())))
            index = builder.mul(builder.add(args[3], loop.index), _INT64(LANES))
            term = builder.fmul(builder.load(lanes(context, builder, weights, args[2], index), align=4), factor)
            builder.store(builder.fadd(builder.load(total), term), total)
        builder.store(builder.load(total), lanes(context, builder, units, args[0], args[1]), align=4)

    return types.void(units, types.int64, weights, types.int64, types.int64, types.int64), generate


@intrinsic
def _rectify(typing_context: Any, units: Any, at: Any, biases: Any, biases_at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        sums = lanes(context, builder, units, args[0], args[1])
        bias = builder.load(lanes(context, builder, biases, args[2], args[3]), align=4)
        active = _held(builder, builder.fadd(builder.load(sums, align=4), bias), ">", 0.0)
        builder.store(builder.fsub(active, _held(builder, bias, ">", 0.0)), sums, align=4)

    return types.void(units, types.int64, biases, types.int64), generate


@intrinsic
def add_to_pixels(typing_context: Any, pixels: Any, at: Any, base: Any, base_at: Any, units: Any, units_at: Any) -> Any:
    """Put at ``at`` the sums of LANES uint8 of ``base`` and as many units, rounded and held to 0..255."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        plain = builder.uitofp(builder.load(lanes(context, builder, base, args[2], args[3]), align=1), _FLOATS)
        change = builder.load(lanes(context, builder, units, args[4], args[5]), align=4)
        total = builder.fadd(builder.fadd(plain, change), _FLOATS([0.5] * LANES))
        held = _held(builder, _held(builder, total, ">", 0.0), "<", 255.0)
        whole = builder.fptosi(held, ir.VectorType(ir.IntType(32), LANES))
        builder.store(builder.trunc(whole, _BYTES), lanes(context, builder, pixels, args[0], args[1]), align=1)

    return types.void(pixels, types.int64, base, types.int64, units, types.int64), generate


@intrinsic
def squared_distance(typing_context: Any, first: Any, first_at: Any, second: Any, second_at: Any) -> Any:
    """Between two runs of LANES uint8."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.VectorType(ir.IntType(32), LANES)
        runs = [builder.load(lanes(context, builder, signature.args[i], args[i], args[i + 1]), align=1) for i in (0, 2)]
        difference = builder.sub(*(builder.zext(run, wide) for run in runs))
        add_up = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(wide.element, [wide]), f"llvm.vector.reduce.add.v{LANES}i32"
        )
        return builder.zext(builder.call(add_up, [builder.mul(difference, difference)]), _INT64)

    return types.int64(first, types.int64, second, types.int64), generate


@helper
def n_units(layers: Layers) -> int:
    """The room that ``run`` needs."""
    widths = layers[2]
    return widths[0] + len(layers[1]) + widths[-1] + LANES


@helper
def run(layers: Layers, units: Array) -> int:
    """Run a network on the inputs at the start of float32 ``units``. Return where in them its outputs start."""
    weights, biases, widths = layers
    source, row, bias = 0, 0, 0
    for layer in range(1, len(widths)):
        target = source + widths[layer - 1]
        for at in range(target, target + widths[layer], LANES):
            _weigh(units, at, weights, row, source, widths[layer - 1])
            row += widths[layer - 1]
            if layer + 1 < len(widths):
                _rectify(units, at, biases, bias)
                bias += LANES
        source = target
    return source
