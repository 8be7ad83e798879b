"""Choose each block's prediction, and write a frame's codes."""

import numpy as np

from ...arrays import Array
from ...kernels import tracks, vectors
from ...kernels.jit import helper, lean_kernel, routine
from ...kernels.memory import clear_bytes, copy_bytes, load8, load64, store8, store16, store32, store64
from ...kernels.vectors import Vector, load_block
from . import residuals, syntax
from .canvas import BLOCK_ROW_BYTES, BLOCK_SIDE, Grid, put_frame, vector_offset
from .syntax import Tables

# Decoding effort, in blocks. A group ends once it has cost so many whole frames, which trades the bytes of first
# frames against the time to reach a frame in the middle.
_GROUP_WORK_FRAMES = 3
_FRAME_WORK_SHARE = 16  # Even a frame that has no changes costs one part in so many of a whole one.
_N_RECENT, _N_PROBES, _MOST_MOVES = 4, 6, 4
_NO_FIT = 1 << 20
_GOOD_ENOUGH_BYTES = 3


def _vector(right: int, down: int, in_current: bool) -> int:
    return right & 255 | (2 * down + in_current & 255) << 8


# Each block tries the next few of these, and a vector that fits spreads to other blocks.
_PROBES = np.array(
    [
        vector
        for distance in range(1, 17)
        for vector in (
            *(_vector(x * distance, y * distance, False) for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1))),
            *(_vector(x * (distance + 3), y * (distance + 3), True) for x, y in ((-1, 0), (0, -1))),
        )
    ]
    + [0]  # Their number is then prime, so that a probe does not keep falling on the same column.
)


def scratch_for(grid: Grid) -> tuple[Array, Array]:
    """Room for a frame's codes, and for the vectors that were used lately and in the row above."""
    n_bytes = (syntax.MAX_BLOCK_BYTES + 1) * grid.blocks_down * grid.blocks_across + 128
    return np.empty((4, n_bytes), np.uint8), np.empty(_N_RECENT + grid.blocks_across, np.int64)


@helper
def _residual(canvas: Array, pitch: int, at: int, source: int, direction: int, spread: int) -> Vector:
    """Folded. A source of -1 is the edge."""
    block = load_block(canvas, at, pitch)
    if source < 0:
        return residuals.folded(
            block - load_block(canvas, at - (4 if direction == syntax.ACROSS else pitch), pitch), spread
        )
    change = block - load_block(canvas, source, pitch)
    if direction == syntax.ACROSS:
        change = change - vectors.right_by_one(change)
    elif direction == syntax.DOWN:
        change = change - vectors.down_by_one(change)
    return residuals.folded(change, spread)


@helper
def _rough_bits(canvas: Array, pitch: int, at: int, source: int, direction: int, spread: int) -> int:
    return vectors.total(vectors.bit_lengths(_residual(canvas, pitch, at, source, direction, spread)))


@helper
def _source_of(grid: Grid, at: int, vector: int) -> int:
    return at - grid.current + vector_offset(grid.pitch, grid.previous, grid.current, vector)


@helper
def _is_allowed(grid: Grid, row: int, column: int, vector: int) -> bool:
    right, twice_down = (vector & 255 ^ 128) - 128, (vector >> 8 ^ 128) - 128
    down = twice_down >> 1
    is_inside = 0 <= BLOCK_SIDE * column + right <= BLOCK_SIDE * (grid.blocks_across - 1)
    is_inside &= 0 <= BLOCK_SIDE * row + down <= BLOCK_SIDE * (grid.blocks_down - 1)
    is_painted = max(right, down) <= 0 and min(right, down) <= -BLOCK_SIDE
    return is_inside and (is_painted or not twice_down & 1)


@routine
def _search(canvas: Array, grid: Grid, spread: int, row: int, column: int, known: Array, turn: int) -> int:
    """A good vector: the best of the known ones and a few probes, then moved while that helps. 0 if there is none."""
    at = grid.current + row * BLOCK_SIDE * grid.pitch + column * BLOCK_ROW_BYTES
    best, least, n_first = 0, _NO_FIT, _N_RECENT + 1 + _N_PROBES
    centre = -1
    for i in range(n_first + 4 * _MOST_MOVES):
        if i <= _N_RECENT:
            vector = known[i if i < _N_RECENT else _N_RECENT + column]
        elif i < n_first:
            vector = _PROBES[(turn * _N_PROBES + i) % len(_PROBES)]
        else:
            side = (i - n_first) % 4
            if side == 0:
                if best == centre:
                    break
                centre = best
            step = 1 if side & 1 else -1
            vector = centre & 0xFF00 | centre + step & 255 if side < 2 else centre + 512 * step & 0xFFFF
        if vector != best and vector != 0 and _is_allowed(grid, row, column, vector):
            n_bits = _rough_bits(canvas, grid.pitch, at, _source_of(grid, at, vector), syntax.NO_DIRECTION, spread)
            if n_bits < least:
                best, least = vector, n_bits
                if n_bits == 0:
                    break
    return best


@routine
def _best_direction(canvas: Array, pitch: int, tables: Tables, at: int, source: int) -> tuple[int, int]:
    """The bytes that a block would take from this source, and with which direction."""
    best, least = 0, _NO_FIT
    for direction in (syntax.NO_DIRECTION, syntax.ACROSS, syntax.DOWN):
        if source < 0 and direction == syntax.NO_DIRECTION:
            continue
        n_bits = _rough_bits(canvas, pitch, at, source, direction, tables.spread)
        if n_bits < least:
            best, least = direction, n_bits
    return residuals.plan(_residual(canvas, pitch, at, source, best, tables.spread), tables)[0], best


@helper
def _remember(known: Array, column: int, vector: int) -> None:
    """Move it to the front of the recent vectors, where the last one is."""
    known[_N_RECENT + column] = pushed = vector
    for i in range(_N_RECENT):
        known[i], pushed = pushed, known[i]
        if pushed == vector:
            break


@helper
def _write_frame(canvas: Array, grid: Grid, tables: Tables, parts: Array, known: Array) -> tuple[int, int]:
    """Put the current frame's codes into ``parts[0]``. Return their size, and the number of blocks that changed."""
    codes, details, packed, spare = parts[0], parts[1], parts[2], parts[3]
    pitch, n_blocks = grid.pitch, grid.blocks_down * grid.blocks_across
    first_head = syntax.FRAME_HEADER_BYTES + (n_blocks + 7 >> 3)
    clear_bytes(codes, 0, first_head)
    clear_bytes(known, 0, 8 * len(known))
    n_changed = n_details = n_packed = 0
    for block in range(n_blocks):
        row, column = divmod(block, grid.blocks_across)
        corner = row * BLOCK_SIDE * pitch + column * BLOCK_ROW_BYTES
        at, previous = grid.current + corner, grid.previous + corner
        if not vectors.nonzero_cells(load_block(canvas, at, pitch) ^ load_block(canvas, previous, pitch)):
            continue

        least, kind, source, direction, vector = _NO_FIT, 0, 0, 0, 0
        for candidate in range(4):
            start, extra_bytes = -1 if candidate == syntax.FROM_EDGE else previous, 0
            if candidate >= syntax.FROM_LAST_VECTOR:
                vector = known[0]
                if candidate == syntax.FROM_NEW_VECTOR:
                    if least <= _GOOD_ENOUGH_BYTES:
                        break
                    vector = _search(canvas, grid, tables.spread, row, column, known, n_changed)
                    extra_bytes = syntax.VECTOR_BYTES
                if vector == 0 or (extra_bytes and vector == known[0]) or not _is_allowed(grid, row, column, vector):
                    continue
                start = _source_of(grid, at, vector)
            n_bytes, its_direction = _best_direction(canvas, pitch, tables, at, start)
            if n_bytes + extra_bytes < least:
                least, kind, source, direction = n_bytes + extra_bytes, candidate, start, its_direction
            if least == 0:
                break

        if kind == syntax.FROM_NEW_VECTOR:
            _remember(known, column, vector)
            store16(details, n_details, vector)
            n_details += syntax.VECTOR_BYTES
        values = _residual(canvas, pitch, at, source, direction, tables.spread)
        _, number, ladder, classes = residuals.plan(values, tables)
        store64(details, n_details, number & 255 | classes << 8)
        n_details += tables.ladders[ladder, syntax.DETAIL_BYTES]
        n_packed = residuals.write(
            packed, n_packed, values, residuals.cell_widths(values, tables, number, ladder, classes), spare
        )
        head = kind | direction | ladder << syntax.LADDER_SHIFT | number >> 8 << syntax.WIDTHS_SHIFT
        store8(codes, first_head + n_changed, head)
        flag_at = syntax.FRAME_HEADER_BYTES + (block >> 3)
        store8(codes, flag_at, load8(codes, flag_at) | 1 << (block & 7))
        n_changed += 1

    first_residual = first_head + n_changed + n_details
    copy_bytes(codes, first_head + n_changed, details, 0, n_details)
    copy_bytes(codes, first_residual, packed, 0, n_packed)
    store32(codes, 0, first_residual + n_packed)
    store32(codes, 4, first_residual)
    return first_residual + n_packed, n_changed


@lean_kernel
def append_blocks(
    all_tracks: Array,
    frames: Array,
    streams: Array,
    chosen: Array,
    last_frames: Array,
    work_left: Array,
    canvas: Array,
    grid: Grid,
    tables: Tables,
    parts: Array,
    known: Array,
) -> tuple[int, int]:
    """Append ``frames[i]`` to track ``streams[i]``, for each chosen ``i``.

    :param work_left: for each stream, how much more its group may cost.
    :return: how many were written, and the room that the next one lacked.
    """
    frame_bytes, n_blocks = frames.shape[1], grid.blocks_down * grid.blocks_across
    for count in range(len(chosen)):
        stream, start = streams[chosen[count]], chosen[count] * frame_bytes
        track, starts_group = all_tracks[stream], work_left[stream] <= 0
        if starts_group:
            clear_bytes(canvas, 0, grid.current)
        else:
            put_frame(canvas, grid.previous, grid, last_frames, stream * frame_bytes)
        put_frame(canvas, grid.current, grid, frames, start)
        size, n_changed = _write_frame(canvas, grid, tables, parts, known)
        if tracks.room(track) < size:
            return count, size

        at = tracks.end_byte(track)
        if starts_group:
            tracks.add_group(track, load64(track, tracks.N_FRAMES), at)
            work_left[stream] = _GROUP_WORK_FRAMES * n_blocks
        work_left[stream] -= 1 + n_changed + n_blocks // _FRAME_WORK_SHARE
        copy_bytes(track, at, parts, 0, size)
        copy_bytes(last_frames, stream * frame_bytes, frames, start, frame_bytes)
        store64(track, tracks.END_BIT, 8 * (at + size))
        store64(track, tracks.N_FRAMES, load64(track, tracks.N_FRAMES) + 1)
    return len(chosen), 0
