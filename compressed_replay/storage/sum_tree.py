"""Draw transitions in proportion to their masses, in 2.3 bytes a transition.

A mass is kept as a *code*: the upper 16 bits of a float32 without its sign, which is within 0.2% of
it. Code 0 marks a slot that holds no transition. ``sums`` has the float64 sum of every 32 codes,
then of every 32 of those, and so on; ``levels`` has where each such level starts, then its length.
A sum is always recomputed from its children, so rounding errors never build up.

Each segment has a run of slots from its entry in ``starts``. A transition's *key* is
``step * n_streams + stream``, and ``firsts`` has each segment's first, in rising order.
"""

from typing import Any

import numpy as np

from ..arrays import Array
from ..kernels.jit import helper, kernel
from .lookup import last_at_most

FAN_OUT = 32
_DROPPED_BITS = 15
LEAST_CODE, UNIT_CODE, MOST_CODE = 0x0100, 0x7F00, 0xFEFF


@helper
def _mass(code: Any) -> Any:
    return np.float64(np.uint32(np.uint32(code) << np.uint32(_DROPPED_BITS)).view(np.float32))


@helper
def _code(mass: float) -> Any:
    bits = np.int64(np.float32(mass).view(np.uint32))
    return min(max((bits + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS, LEAST_CODE), MOST_CODE)


@helper
def _add_up(codes: Array, sums: Array, levels: Array, start: int, stop: int) -> None:
    """Recompute every sum above the slots from ``start`` to ``stop``."""
    for level in range(len(levels) - 1):
        start, stop = start // FAN_OUT, (stop - 1) // FAN_OUT + 1
        for node in range(start, stop):
            total = 0.0
            if level == 0:
                for mass_code in codes[node * FAN_OUT : (node + 1) * FAN_OUT]:
                    total += _mass(mass_code)
            else:
                first = levels[level - 1] + node * FAN_OUT
                for child in sums[first : min(first + FAN_OUT, levels[level])]:
                    total += child
            sums[levels[level] + node] = total


@kernel
def carry_over(
    old_firsts: Array,
    old_starts: Array,
    old_codes: Array,
    firsts: Array,
    starts: Array,
    codes: Array,
    sums: Array,
    levels: Array,
) -> None:
    """Copy the codes of the segments that an older layout has too, and compute all sums."""
    for row in range(len(firsts) if len(old_firsts) else 0):
        old = last_at_most(old_firsts, firsts[row])
        if old_firsts[old] == firsts[row]:
            source, target = old_codes[old_starts[old] : old_starts[old + 1]], codes[starts[row] : starts[row + 1]]
            for i in range(min(len(source), len(target))):
                target[i] = source[i]
    _add_up(codes, sums, levels, 0, len(codes))


@kernel
def fill_steps(
    firsts: Array,
    starts: Array,
    codes: Array,
    sums: Array,
    levels: Array,
    n_streams: int,
    low: int,
    high: int,
    code: int,
) -> None:
    """Give one code to every transition held whose step is from ``low`` up to ``high``."""
    if len(firsts) == 0:
        return
    nearest_step = firsts[last_at_most(firsts, (low + 1) * n_streams - 1)] // n_streams
    for row in range(last_at_most(firsts, nearest_step * n_streams), len(firsts)):
        first_step = firsts[row] // n_streams
        if first_step >= high:
            return
        start, stop = starts[row] + max(low - first_step, 0), min(starts[row] + high - first_step, starts[row + 1])
        if start < stop:
            codes[start:stop] = code
            _add_up(codes, sums, levels, start, stop)


@kernel
def set_masses(
    firsts: Array, starts: Array, codes: Array, sums: Array, levels: Array, n_streams: int, keys: Array, masses: Array
) -> int:
    """Set the masses of those keys that are held. Return the highest code written, or 0."""
    highest = 0
    for i in range(len(keys) if len(firsts) else 0):
        step, stream = divmod(keys[i], n_streams)
        first_step = firsts[last_at_most(firsts, (step + 1) * n_streams - 1)] // n_streams
        first = first_step * n_streams + stream
        row = last_at_most(firsts, first)
        slot = starts[row] + step - first_step
        if firsts[row] == first and starts[row] <= slot < starts[row + 1] and codes[slot]:
            code = _code(masses[i])
            codes[slot], highest = code, max(highest, code)
            _add_up(codes, sums, levels, slot, slot + 1)
    return highest


@helper
def _descend(codes: Array, sums: Array, levels: Array, rest: float) -> int:
    """The slot at which the running total passes ``rest``. Rounding never leads to an empty one."""
    node = 0
    for level in range(len(levels) - 3, -2, -1):
        first, length = node * FAN_OUT, levels[level + 1] - levels[level] if level >= 0 else len(codes)
        passed = 0.0
        for child in range(first, min(first + FAN_OUT, length)):
            mass = sums[levels[level] + child] if level >= 0 else _mass(codes[child])
            if mass > 0:
                node, rest, passed = child, rest - passed, mass
                if rest < mass:
                    break
    return node


@kernel
def draw(
    firsts: Array, starts: Array, codes: Array, sums: Array, levels: Array, n_streams: int, lots: Array
) -> tuple[Array, Array, Array]:
    """Places, keys and masses of one transition from each of ``len(lots)`` equal parts of the total mass.

    :param lots: uniform in [0, 1).
    """
    count = len(lots)
    places, keys, masses = np.empty((count, 2), np.int64), np.empty(count, np.int64), np.empty(count, np.float64)
    for i in range(count):
        slot = _descend(codes, sums, levels, (i + lots[i]) / count * sums[-1])
        row = last_at_most(starts, slot)
        places[i, 0], places[i, 1] = row, slot - starts[row]
        keys[i], masses[i] = firsts[row] + places[i, 1] * n_streams, _mass(codes[slot])
    return places, keys, masses
