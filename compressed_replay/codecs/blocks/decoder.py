"""Rebuild frames from blocks. Codes may come from a file, so every index is checked."""

from ...arrays import Array
from ...kernels import tracks, vectors
from ...kernels.jit import helper, lean_kernel
from ...kernels.memory import aligned_zeros, bit_count, bit_length, choose, clear_bytes, load8, load32, load64, store64
from ...kernels.vectors import as_cells, in_lanes_of, load_block, load_cells, store_cells
from . import residuals, syntax
from .canvas import BLOCK_ROW_BYTES, Grid, take_frame, vector_offset
from .syntax import Tables

# Blocks are decoded 64 at a time, in four short loops without branches. One long loop takes twice as long, since the
# processor cannot then overlap the work of neighbouring blocks. The loops hand on these in scratch memory:
_TARGET, _SOURCE, _HEAD, _CHANGE, _BLOCK_BYTES = range(0, 40, 8)  # For each block, then a change of zeros,
_NO_CHANGE = 64 * _BLOCK_BYTES
_VALUES, _WIDTHS, _START, _FIELDS, _OWN_HEAD, _RESIDUAL_BYTES = 0, 64, 128, 136, 144, 192  # then for each residual.
_RESIDUALS = _NO_CHANGE + 64


def new_scratch() -> Array:
    return aligned_zeros(_RESIDUALS + 64 * _RESIDUAL_BYTES)


@helper
def _flags(track: Array, start: int, first: int, n_blocks: int) -> int:
    """Those of 64 blocks, of the frame at ``start``."""
    bits = load64(track, start + syntax.FRAME_HEADER_BYTES + (first >> 3))
    return bits if n_blocks - first >= 64 else bits & (1 << n_blocks - first) - 1


@helper
def _list_blocks(
    track: Array,
    cursor: tuple[int, int, int],
    changed: int,
    first: int,
    frames: tuple[int, int],
    grid: Grid,
    corners: Array,
    tables: Tables,
    scratch: Array,
) -> tuple[tuple[int, int, int], int]:
    """Read the changed blocks' heads and details.

    :param cursor: the next head, the next details and the last vector.
    :return: the cursor after them, and the end of the residuals in ``scratch``.
    """
    (heads, details, vector), (previous, current), end = cursor, frames, _RESIDUALS
    for row in range(0, bit_count(changed) * _BLOCK_BYTES, _BLOCK_BYTES):
        corner = load64(corners, 8 * (first + bit_length(changed & -changed) - 1))
        head, changed, heads = load8(track, heads), changed & changed - 1, heads + 1
        has_vector, ladder = head & 3 == syntax.FROM_NEW_VECTOR, head >> syntax.LADDER_SHIFT & 7
        fields = load64(track, min(details, len(track) - 8))
        vector = choose(has_vector, fields & 0xFFFF, vector)
        n_details = load32(tables.ladders, 16 * ladder + 4 * syntax.DETAIL_BYTES)
        skipped = choose(has_vector, syntax.VECTOR_BYTES, 0)
        details += skipped + n_details
        source = vector_offset(grid.pitch, previous, current, choose(head & 3 == syntax.FROM_PREVIOUS, 0, vector))
        edge = current - choose(head & syntax.DOWN != 0, grid.pitch, BLOCK_ROW_BYTES)
        store64(scratch, row + _TARGET, current + corner)
        store64(scratch, row + _SOURCE, choose(head & 3 == syntax.FROM_EDGE, edge, source) + corner)
        store64(scratch, row + _HEAD, head)
        store64(scratch, row + _CHANGE, choose(ladder == syntax.NO_RESIDUAL, _NO_CHANGE, end + _VALUES))
        store64(scratch, end + _FIELDS, fields >> 8 * skipped & (1 << 8 * n_details) - 1)
        store64(scratch, end + _OWN_HEAD, head)
        end += choose(ladder == syntax.NO_RESIDUAL, 0, _RESIDUAL_BYTES)
    return (heads, details, vector), end


@helper
def _find_bits(start: int, end: int, canvas: Array, tables: Tables, scratch: Array) -> int:
    """Note where each cell's bits lie, in residuals from offset ``start`` of the track on. Return where those end."""
    model = load_block(canvas, 0, 0)
    for row in range(_RESIDUALS, end, _RESIDUAL_BYTES):
        head, fields = load64(scratch, row + _OWN_HEAD), load64(scratch, row + _FIELDS)
        number, ladder = head >> syntax.WIDTHS_SHIFT << 8 | fields & 255, head >> syntax.LADDER_SHIFT & 7
        widths = residuals.cell_widths(model, tables, number, ladder, fields >> 8)
        sizes = residuals.cell_sizes(widths)
        ends = vectors.running_total(sizes)
        store_cells(scratch, row + _VALUES, ends - sizes)
        store_cells(scratch, row + _WIDTHS, widths)
        store64(scratch, row + _START, start)
        start += vectors.cell_of(ends, 15) + 7 >> 3
    return start


@helper
def _unpack(track: Array, end: int, canvas: Array, spread: int, scratch: Array) -> None:
    model = load_block(canvas, 0, 0)
    for row in range(_RESIDUALS, end, _RESIDUAL_BYTES):
        packed = vectors.gather_bits(track, load64(scratch, row + _START), load_cells(scratch, row + _VALUES))
        values = residuals.unpacked(packed, in_lanes_of(model, load_cells(scratch, row + _WIDTHS)))
        store_cells(scratch, row + _VALUES, values)
    for row in range(_RESIDUALS, end, _RESIDUAL_BYTES):
        residual = residuals.unfolded(in_lanes_of(model, load_cells(scratch, row + _VALUES)), spread)
        across, down = residual + vectors.right_by_one(residual), residual + vectors.down_by_one(residual)
        across, down = across + vectors.right_by_two(across), down + vectors.down_by_two(down)
        head = load64(scratch, row + _OWN_HEAD)
        change = vectors.where(choose(head & syntax.ACROSS != 0, -1, 0), as_cells(across), as_cells(residual))
        store_cells(
            scratch, row + _VALUES, vectors.where(choose(head & syntax.DOWN != 0, -1, 0), as_cells(down), change)
        )


@helper
def _paint(count: int, canvas: Array, grid: Grid, scratch: Array) -> bool:
    """Return whether the blocks' sources lay on the canvas."""
    for row in range(0, count * _BLOCK_BYTES, _BLOCK_BYTES):
        source, mode = load64(scratch, row + _SOURCE), load64(scratch, row + _HEAD) & 15
        if not 0 <= source <= grid.size - 3 * grid.pitch - BLOCK_ROW_BYTES:
            return False
        block = load_block(canvas, source, choose(mode == syntax.FROM_ABOVE, 0, grid.pitch))
        predicted = vectors.where(
            choose(mode == syntax.FROM_LEFT, -1, 0), as_cells(vectors.last_column(block)), as_cells(block)
        )
        change = load_cells(scratch, load64(scratch, row + _CHANGE))
        vectors.store_block(
            canvas,
            load64(scratch, row + _TARGET),
            grid.pitch,
            in_lanes_of(block, predicted) + in_lanes_of(block, change),
        )
    return True


@helper
def _paint_frame(
    track: Array,
    start: int,
    before: int,
    canvas: Array,
    grid: Grid,
    frames: tuple[int, int],
    corners: Array,
    tables: Tables,
    scratch: Array,
) -> int:
    """Paint a frame over the one before the last. Return where its codes end, or -1 if they are bad.

    :param before: where the codes of the last frame start, or ``start`` if there is none.
    :param frames: where the last frame and the new one lie on the canvas.
    """
    n_blocks, pitch, (previous, current) = len(corners), grid.pitch, frames
    end, first_residual = start + load32(track, start), start + load32(track, start + 4)
    heads = details = start + syntax.FRAME_HEADER_BYTES + (n_blocks + 7 >> 3)
    if not heads <= first_residual <= end <= tracks.end_byte(track):
        return -1
    for first in range(0, n_blocks, 64):
        details += bit_count(_flags(track, start, first, n_blocks))
    if details > first_residual:
        return -1
    cursor, residual = (heads, details, 0), first_residual
    for first in range(0, n_blocks, 64):
        changed = _flags(track, start, first, n_blocks)
        stale = _flags(track, before, first, n_blocks) & ~changed
        while stale:
            corner = corners[first + bit_length(stale & -stale) - 1]
            vectors.store_block(canvas, current + corner, pitch, load_block(canvas, previous + corner, pitch))
            stale &= stale - 1
        cursor, last_row = _list_blocks(track, cursor, changed, first, frames, grid, corners, tables, scratch)
        residual = _find_bits(residual, last_row, canvas, tables, scratch)
        if cursor[1] > first_residual or residual > end:
            return -1
        _unpack(track, last_row, canvas, tables.spread, scratch)
        if not _paint(bit_count(changed), canvas, grid, scratch):
            return -1
    return end


@lean_kernel
def read_blocks(
    requests: Array, out: Array, canvas: Array, grid: Grid, corners: Array, tables: Tables, scratch: Array
) -> bool:
    """Serve requests into ``out``, (slots, depth, frame bytes). Return whether the codes were sound."""
    _, depth, frame_bytes = out.shape
    next_frame = group_end = at = before = 0
    frames = grid.previous, grid.current
    for row in range(len(requests)):
        track, first = tracks.track_of(requests, row), requests[row, tracks.FIRST]
        n_copied = tracks.begin_request(requests, row, track, out)
        if n_copied < 0 or tracks.end_byte(track) + vectors.GATHER_SLACK_BYTES > len(track):
            return False
        if not tracks.same_track(requests, row):
            group_end = 0
        for frame in range(first + n_copied, first + depth):
            if not next_frame - 1 <= frame < group_end:
                next_frame, group_end, at_bit = tracks.seek(track, frame)
                if at_bit < 0 or next_frame > frame:
                    return False
                at = before = at_bit >> 3
                clear_bytes(canvas, 0, grid.size)
            out_at = (requests[row, tracks.SLOT] * depth + frame - first) * frame_bytes
            while next_frame <= frame:
                frames = frames[1], frames[0]
                end = _paint_frame(track, at, before, canvas, grid, frames, corners, tables, scratch)
                before, at, next_frame = at, end, next_frame + 1
                if at < 0:
                    return False
            take_frame(canvas, frames[1], grid, out, out_at)
    return True
