"""Compiled loops for softmax regression on sparse rows.

A sparse matrix is three arrays: row ``i`` holds ``values[starts[i]:starts[i + 1]]`` in the ``columns`` beside them.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-5
# Smaller probabilities and momenta change no float32 weight, and would decay into slow denormal numbers.
LOWEST_LOGIT, LONGEST_MOMENTUM_STEPS = -25.0, 200

_kernel = numba.njit(cache=True, fastmath=True, error_model="numpy")
_inlined = numba.njit(fastmath=True, error_model="numpy", forceinline=True, _nrt=False)  # type: ignore[call-overload]


def _combiner(lanes: int) -> Any:
    """``_combine`` for the ``lanes`` classes from ``offset`` on, with the sum held in vector registers.

    Numba's own loops would load and store the sum for every row.
    """

    @intrinsic
    def combine(_: Any, out: Any, matrix: Any, rows: Any, factors: Any, start: Any, stop: Any, offset: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            out, matrix, rows, factors = (
                context.make_array(kind)(context, builder, value)
                for kind, value in zip(signature.args[:4], arguments, strict=False)
            )
            start, stop, offset = arguments[4:]
            vector, width = ir.VectorType(ir.FloatType(), lanes), builder.extract_value(matrix.shape, 1)
            first_lane = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)

            def vector_at(array: Any, index: Any) -> Any:
                return builder.bitcast(builder.gep(array.data, [index]), vector.as_pointer())

            total = cgutils.alloca_once_value(builder, vector(None))
            with cgutils.for_range(builder, stop, start) as loop:
                row = builder.zext(builder.load(builder.gep(rows.data, [loop.index])), width.type)
                factor = builder.load(builder.gep(factors.data, [loop.index]))
                factor = builder.insert_element(vector(None), factor, ir.IntType(32)(0))
                term = builder.load(vector_at(matrix, builder.add(builder.mul(row, width), offset)), align=4)
                term = builder.fmul(term, builder.shuffle_vector(factor, factor, first_lane), flags=["fast"])
                builder.store(builder.fadd(builder.load(total), term, flags=["fast"]), total)
            builder.store(builder.load(total), vector_at(out, offset), align=4)

        return numba.void(out, matrix, rows, factors, numba.intp, numba.intp, numba.intp), generate

    return combine


_combine_16, _combine_32, _combine_64, _combine_128 = (_combiner(lanes) for lanes in (16, 32, 64, 128))


@_inlined
def _combine(out: Array, matrix: Array, rows: Array, factors: Array, start: int, stop: int) -> None:
    """``out = factors[start:stop] @ matrix[rows[start:stop]]``, for contiguous arrays a multiple of 16 wide."""
    width = len(out)
    for offset in range(0, width - 127, 128):
        _combine_128(out, matrix, rows, factors, start, stop, offset)
    if width & 64:
        _combine_64(out, matrix, rows, factors, start, stop, width & -128)
    if width & 32:
        _combine_32(out, matrix, rows, factors, start, stop, width & -64)
    if width & 16:
        _combine_16(out, matrix, rows, factors, start, stop, width & -32)


@_kernel
def classify(starts: Array, columns: Array, values: Array, weights: Array, n_classes: int) -> Array:
    """The class of each row's largest logit."""
    best = np.empty(len(starts) - 1, np.int64)
    logits = np.empty(weights.shape[1], np.float32)
    for row in range(len(best)):
        _combine(logits, weights, columns, values, starts[row], starts[row + 1])
        best[row] = np.argmax(logits[:n_classes])
    return best


@_kernel
def plan_epoch(starts: Array, columns: Array, values: Array, n_columns: int, batches: Array) -> tuple[Array, ...]:
    """Transpose every batch, and find how long each column then goes unused.

    A *visit* is a column that a batch uses. The first batch visits every column, to carry on the last epoch's momentum.

    :param batches: rows, (steps, batch size), with -1 to fill out the last.
    :return: where each step's visits start; each visit's column, idle steps after it, and where its entries start;
        each entry's place in the batch and value.
    """
    n_steps = len(batches)
    most_visits = min(n_steps * n_columns, len(values) + n_columns)
    step_starts = np.zeros(n_steps + 1, np.int64)
    visit_columns = np.empty(most_visits, np.uint32)
    visit_starts = np.zeros(most_visits + 1, np.int64)
    places, entry_values = np.empty(len(values), np.uint16), np.empty(len(values), np.float32)
    cursors = np.empty(n_columns, np.int64)
    visit = 0
    for step in range(n_steps):
        rows = batches[step][batches[step] >= 0]
        cursors[:] = 0
        for row in rows:
            for i in range(starts[row], starts[row + 1]):
                cursors[columns[i]] += 1
        for column in range(n_columns):
            if cursors[column] or step == 0:
                visit_columns[visit] = column
                visit_starts[visit + 1] = visit_starts[visit] + cursors[column]
                cursors[column] = visit_starts[visit]
                visit += 1
        step_starts[step + 1] = visit
        for place, row in enumerate(rows):
            for i in range(starts[row], starts[row + 1]):
                entry = cursors[columns[i]]
                places[entry], entry_values[entry] = place, values[i]
                cursors[columns[i]] = entry + 1
    idle_steps = np.empty(visit, np.uint32)
    next_step = np.full(n_columns, n_steps)
    for step in range(n_steps - 1, -1, -1):
        for visit in range(step_starts[step], step_starts[step + 1]):
            idle_steps[visit] = next_step[visit_columns[visit]] - step - 1
            next_step[visit_columns[visit]] = step
    return step_starts, visit_columns, idle_steps, visit_starts, places, entry_values


@_kernel
def train_epoch(
    starts: Array,
    columns: Array,
    values: Array,
    copies: Array,
    batches: Array,
    plan: tuple[Array, ...],
    targets: Array,
    n_classes: int,
    state: Array,
    steps_done: int,
    learning_rate: float,
) -> None:
    """An epoch of Adam on the mean cross-entropy of each batch.

    Dense Adam keeps moving a weight whose gradient is zero. That movement is a geometric series, so a visit applies
    all of it up to the column's next visit at once, and the steps between cost nothing. The one departure is that
    epsilon keeps the share of the denominator that it had at the visit.

    :param copies: how many equal inputs each column is the sum of. Its gradient is that many times theirs, so with
        epsilon scaled alike its weight takes the path that each of theirs would.
    :param state: float32 weights, first and second moments, (3, columns, at least n_classes); updated in place.
    """
    step_starts, visit_columns, idle_steps, visit_starts, places, entry_values = plan
    weights, first, second = state[0], state[1], state[2]
    n_steps, width = len(batches), weights.shape[1]
    counts = np.arange(n_steps + 1.0)
    first_decay = np.where(counts < LONGEST_MOMENTUM_STEPS, BETA1**counts, 0).astype(np.float32)
    second_decay = (BETA2**counts).astype(np.float32)
    ratio_decay = (BETA1 / np.sqrt(BETA2)) ** counts
    second_bias = np.sqrt(1 - BETA2 ** (steps_done + 1 + counts))
    # travel[t]: how far a unit of first / sqrt(second) at step t carries a weight by the end of the epoch.
    travel = np.zeros(n_steps + 1)
    for step in range(n_steps - 1, -1, -1):
        rate = learning_rate * second_bias[step] / (1 - BETA1 ** (steps_done + 1 + step))
        travel[step] = rate + ratio_decay[1] * travel[step + 1]

    errors = np.zeros((batches.shape[1], width), np.float32)
    gradient = np.empty(width, np.float32)
    for step in range(n_steps):
        rows = batches[step][batches[step] >= 0]
        for place, row in enumerate(rows):
            _combine(errors[place], weights, columns, values, starts[row], starts[row + 1])
            _logits_to_errors(errors[place], n_classes, targets[row], np.float32(1 / len(rows)))
        for visit in range(step_starts[step], step_starts[step + 1]):
            column, idle = visit_columns[visit], idle_steps[visit]
            _combine(gradient, errors, places, entry_values, visit_starts[visit], visit_starts[visit + 1])
            distance = np.float32(travel[step] - ratio_decay[idle + 1] * travel[step + idle + 1])
            epsilon = np.float32(EPSILON * second_bias[step] * copies[column])
            first_left, second_left = first_decay[idle], second_decay[idle]
            for c in range(width):
                m = np.float32(BETA1) * first[column, c] + np.float32(1 - BETA1) * gradient[c]
                v = np.float32(BETA2) * second[column, c] + np.float32(1 - BETA2) * gradient[c] * gradient[c]
                weights[column, c] -= distance * m / (np.sqrt(v) + epsilon)
                first[column, c], second[column, c] = m * first_left, v * second_left


@_inlined
def _logits_to_errors(logits: Array, n_classes: int, target: int, share: np.float32) -> None:
    """Replace logits with the gradient of ``share`` times their cross-entropy."""
    top, total = logits[0], np.float32(0)
    for c in range(n_classes):
        top = max(top, logits[c])
    for c in range(n_classes):
        logits[c] = np.exp(max(logits[c] - top, np.float32(LOWEST_LOGIT)))
        total += logits[c]
    for c in range(n_classes):
        logits[c] *= share / total
    logits[target] -= share


@_kernel
def hash_pixels(frames: Array, rows: Array, background: Array, salts: Array) -> Array:
    """For each pixel, a hash of its differences from the background over ``frames[rows]``; 0 if it has none."""
    hashes = np.zeros(len(background), np.int64)
    for row, salt in zip(rows, salts):  # noqa: B905  (numba has no strict)
        for pixel in range(len(background)):
            hashes[pixel] += (np.int64(frames[row, pixel]) - np.int64(background[pixel])) * salt
    return hashes


@_kernel
def pool_pixels(frames: Array, rows: Array, background: Array, pixel_columns: Array) -> tuple[Array, Array, Array]:
    """A sparse matrix of ``(frames[rows] - background) / 255``, summed by column, with a last column of ones.

    :param pixel_columns: the column of each pixel, or -1 to leave it out.
    """
    n_columns = pixel_columns.max() + 1
    most_entries = len(rows)
    for row in rows:
        for pixel in range(len(background)):
            most_entries += frames[row, pixel] != background[pixel]
    starts = np.zeros(len(rows) + 1, np.int64)
    columns, values = np.empty(most_entries, np.uint32), np.empty(most_entries, np.float32)
    sums = np.zeros(n_columns + 1, np.int64)
    entry = 0
    for place, row in enumerate(rows):
        for pixel in range(len(background)):
            if frames[row, pixel] != background[pixel] and pixel_columns[pixel] >= 0:
                sums[pixel_columns[pixel]] += np.int64(frames[row, pixel]) - np.int64(background[pixel])
        sums[n_columns] = 255
        for column in range(n_columns + 1):
            if sums[column]:
                columns[entry], values[entry] = column, sums[column] / 255
                sums[column] = 0
                entry += 1
        starts[place + 1] = entry
    return starts, columns[:entry], values[:entry]
