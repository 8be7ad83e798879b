"""Decode blocks on a GPU, with a canvas for each frame.

One kernel unpacks the residuals of all frames at once. A second adds the blocks' sources, frame after frame of each
*run*, which is the start of a group. A block needs none that is below it or to its right, so a whole diagonal is
painted at a time.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from ...arrays import Array
from ...checks import require
from ...kernels import tracks
from ...kernels.jit import kernel
from ...kernels.memory import load32, load64
from ...kernels.parcel import Arrival, Mirror, Parcel
from . import syntax
from .canvas import MARGIN_BYTES, PLAIN_ROWS, RGB_LAST, Grid

# Triton reads only globals of this type.
_HEADER_BYTES, _VECTOR_BYTES, _MARGIN = map(
    tl.constexpr, (syntax.FRAME_HEADER_BYTES, syntax.VECTOR_BYTES, MARGIN_BYTES // 4)
)
_FROM_EDGE, _FROM_PREVIOUS, _FROM_NEW_VECTOR = map(
    tl.constexpr, (syntax.FROM_EDGE, syntax.FROM_PREVIOUS, syntax.FROM_NEW_VECTOR)
)
_ACROSS, _DOWN, _LADDER_SHIFT, _WIDTHS_SHIFT = map(
    tl.constexpr, (syntax.ACROSS, syntax.DOWN, syntax.LADDER_SHIFT, syntax.WIDTHS_SHIFT)
)
# A block's *plan* is four times where its source starts on a canvas, in cells, plus one of these.
_IN_PREVIOUS, _IN_CURRENT, _LEFT_EDGE, _TOP_EDGE = map(tl.constexpr, range(4))
_N_LADDERS = tl.constexpr(syntax.N_LADDERS)
_CHUNK_BLOCKS, _DIAGONAL_BLOCKS = tl.constexpr(64), tl.constexpr(32)


class BlockDecoder:
    """A ``DeviceDecoder``."""

    def __init__(self, grid: Grid, tables: syntax.Tables, channel_bits: int) -> None:
        self._grid, self._spread, self._channel_bits = grid, tables.spread, channel_bits
        self._tables = np.concatenate([tables.ladders.reshape(-1), tables.widths]).view(np.int32)
        self._mirror = Mirror()

    def stage(self, requests: Array, parcel: Parcel, faults: torch.Tensor) -> tuple[Arrival, Array]:
        rows, pieces = np.empty(len(requests), np.int64), np.zeros((len(requests), 2), np.int64)
        run_starts = np.full(len(requests) + 1, -1)
        starts = _list_frames(requests, rows, pieces, run_starts)
        require(len(starts), "block codes are invalid")
        run_starts = run_starts[run_starts >= 0]
        codes, frames, runs = parcel.add_pieces(pieces), parcel.add(starts), parcel.add(run_starts)
        tables, grid, n_frames = self._mirror.follow(self._tables, parcel), self._grid, len(starts) - 1

        def decode() -> torch.Tensor:
            shape = grid.blocks_down, grid.blocks_across, self._channel_bits
            canvases = torch.zeros(
                (n_frames, 4 * grid.blocks_down + 1, grid.pitch // 4), dtype=torch.int32, device=parcel.device
            )
            plans = torch.empty(
                (n_frames, grid.blocks_down * grid.blocks_across), dtype=torch.int32, device=parcel.device
            )
            unpack[(n_frames,)](codes(), frames(), tables(), canvases, plans, faults, self._spread, *shape)
            paint[(len(run_starts) - 1,)](runs(), canvases, plans, *shape)
            return self._frames(canvases)

        return decode, rows

    def _frames(self, canvases: torch.Tensor) -> torch.Tensor:
        grid, count = self._grid, len(canvases)
        rows = canvases.view(torch.uint8)[:, 1 : 1 + grid.n_rows, MARGIN_BYTES:]
        if grid.order == PLAIN_ROWS:
            return rows[..., : grid.row_bytes].reshape(count, -1)
        pixels = rows.unflatten(2, (-1, 4))[..., :3]
        if grid.order == RGB_LAST:
            return pixels[:, :, : grid.row_bytes // 3].reshape(count, -1)
        pictures = pixels[:, :, : grid.row_bytes].unflatten(1, (-1, grid.picture_rows))
        return pictures.permute(0, 1, 4, 2, 3).reshape(count, -1)


@kernel
def _list_frames(requests: Array, rows: Array, pieces: Array, run_starts: Array) -> Array:
    """List the frames to decode. Return where each starts among the pieces and where the last ends, or nothing.

    :param rows: receives each request's place in that list.
    :param run_starts: receives the place of a run's first frame at the request that starts it, and the end at last.
    """
    starts = [0]
    next_frame = group_start = group_end = at = 0
    for row in range(len(requests)):
        track, frame = tracks.track_of(requests, row), requests[row, tracks.FIRST]
        if not 0 <= frame < load64(track, tracks.N_FRAMES):
            return np.zeros(0, np.int64)
        if not (tracks.same_track(requests, row) and group_start <= frame < group_end):
            group_start, group_end, at_bit = tracks.seek(track, frame)
            if at_bit < 0 or group_start > frame:
                return np.zeros(0, np.int64)
            next_frame, at, run_starts[row] = group_start, at_bit >> 3, len(starts) - 1
        pieces[row, 0] = requests[row, tracks.ADDRESS] + at
        while next_frame <= frame:
            size = load32(track, at)
            if not syntax.FRAME_HEADER_BYTES < size <= tracks.end_byte(track) - at:
                return np.zeros(0, np.int64)
            starts.append(starts[-1] + size)
            next_frame, at, pieces[row, 1] = next_frame + 1, at + size, pieces[row, 1] + size
        rows[row] = len(starts) - 1 - (next_frame - frame)
    run_starts[-1] = len(starts) - 1
    return np.array(starts)


@triton.jit
def _number(codes: tl.tensor, at: tl.tensor, end: tl.tensor, n_bytes: tl.constexpr) -> tl.tensor:
    """Little-endian, with zeros for the bytes from ``end`` on."""
    value = tl.zeros_like(at)
    for i in tl.static_range(n_bytes):
        value |= tl.load(codes + at + i, at + i < end, 0).to(tl.int32) << 8 * i
    return value


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def _channel_sums(first: tl.tensor, second: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Each channel wraps by itself."""
    low: tl.constexpr = 0x7F7F7F7F if bits == 8 else 0x7FFF7FFF
    differing = first ^ second
    return (first & low) + (second & low) ^ differing ^ differing & low


@triton.jit
def _width(widths: tl.tensor, drops: tl.tensor, shift: tl.constexpr) -> tl.tensor:
    return tl.maximum((widths >> shift & 255) - (drops & 255), 0)


@triton.jit
def _change(
    codes: tl.tensor,
    at: tl.tensor,
    end: tl.tensor,
    first_bits: tl.tensor,
    widths: tl.tensor,
    drops: tl.tensor,
    head: tl.tensor,
    spread: tl.tensor,
    bits: tl.constexpr,
) -> tl.tensor:
    """What some blocks add to their sources, as (blocks, 16) cells."""
    residual = tl.zeros_like(first_bits)
    for shift in tl.static_range(0, 32, bits):
        width = _width(widths, drops, shift)
        folded = _number(codes, at + (first_bits >> 3), end, bits // 8 + 1) >> (first_bits & 7) & (1 << width) - 1
        residual |= ((folded >> 1 ^ -(folded & 1)) & (1 << bits) - 1) << shift
        first_bits += width
    residual = _channel_sums(residual, (residual >> bits & (1 << bits) - 1) * spread, bits)
    change = tl.zeros_like(residual)
    for shift in tl.static_range(0, 32, bits):
        channel = residual >> shift & (1 << bits) - 1
        square = tl.reshape(channel, (_CHUNK_BLOCKS, 4, 4))
        channel = tl.where(head & _ACROSS != 0, tl.reshape(tl.cumsum(square, 2), (_CHUNK_BLOCKS, 16)), channel)
        channel = tl.where(head & _DOWN != 0, tl.reshape(tl.cumsum(square, 1), (_CHUNK_BLOCKS, 16)), channel)
        change |= (channel & (1 << bits) - 1) << shift
    return change


@triton.jit
def _plan(head: tl.tensor, vector: tl.tensor, corner: tl.tensor, pitch: tl.constexpr) -> tl.tensor:
    vector = tl.where(head & 3 == _FROM_PREVIOUS, 0, vector)
    right, twice_down = (vector & 255 ^ 128) - 128, (vector >> 8 ^ 128) - 128
    moved = 4 * (corner + (twice_down >> 1) * pitch + right) + tl.where(twice_down & 1 == 1, _IN_CURRENT, _IN_PREVIOUS)
    edge = tl.where(head & _DOWN != 0, 4 * (corner - pitch) + _TOP_EDGE, 4 * (corner - 1) + _LEFT_EDGE)
    return tl.where(head & 3 == _FROM_EDGE, edge, moved)


@triton.jit(do_not_specialize=["spread"])
def unpack(
    codes: tl.tensor,
    starts: tl.tensor,
    tables: tl.tensor,
    canvases: tl.tensor,
    plans: tl.tensor,
    faults: tl.tensor,
    spread: tl.int32,
    down: tl.constexpr,
    across: tl.constexpr,
    bits: tl.constexpr,
) -> None:
    """Put a frame's changes on its canvas, and note each block's plan. No byte outside the frame's codes is read."""
    n_blocks: tl.constexpr = down * across
    pitch: tl.constexpr = _MARGIN + 4 * across
    n_cells: tl.constexpr = (4 * down + 1) * pitch
    frame, zero = tl.program_id(0).to(tl.int64), tl.full((), 0, tl.int32)
    start = tl.load(starts + frame)
    codes, end = codes + start, (tl.load(starts + frame + 1) - start).to(tl.int32)
    first_residual = tl.maximum(_number(codes, zero + 4, end, 4), 0)
    is_sound, first_residual = first_residual <= end, tl.minimum(first_residual, end)
    heads = zero + _HEADER_BYTES + (n_blocks + 7) // 8
    details, residuals, last_vector, cell = heads, first_residual, zero, tl.arange(0, 16)[None, :]
    for first in range(0, n_blocks, _CHUNK_BLOCKS):
        block = first + tl.arange(0, _CHUNK_BLOCKS)
        flags = _number(codes, (block >> 3) + _HEADER_BYTES, end, 1)
        details += tl.sum(tl.where(block < n_blocks, flags >> (block & 7) & 1, 0))

    for first in range(0, n_blocks, _CHUNK_BLOCKS):
        block = first + tl.arange(0, _CHUNK_BLOCKS)
        flags = _number(codes, (block >> 3) + _HEADER_BYTES, end, 1)
        changed = tl.where(block < n_blocks, flags >> (block & 7) & 1, 0)
        head = tl.where(changed == 1, _number(codes, heads + tl.cumsum(changed, 0) - changed, end, 1), _FROM_PREVIOUS)
        ladder, skipped = head >> _LADDER_SHIFT & 7, tl.where(head & 3 == _FROM_NEW_VECTOR, _VECTOR_BYTES, 0)
        n_details = skipped + tl.load(tables + 4 * ladder)
        details_end = details + tl.cumsum(n_details, 0)
        at = details_end - n_details
        vector_at = tl.associative_scan(tl.where(skipped > 0, at, last_vector), 0, _larger)
        vector = tl.where(vector_at > 0, _number(codes, vector_at, end, _VECTOR_BYTES), 0)

        corner = (4 * (block // across) + 1) * pitch + _MARGIN + 4 * (block % across)
        plan = _plan(head, vector, corner, pitch)
        fits = (plan >= 0) & (plan >> 2 <= n_cells - 3 * pitch - 4)
        tl.store(plans + frame * n_blocks + block, tl.where(fits, plan, 0), block < n_blocks)

        details_end = tl.minimum(details_end, end)
        number = head >> _WIDTHS_SHIFT << 8 | _number(codes, at + skipped, details_end, 1)
        classes = _number(codes, at + skipped + 1, details_end, 4)[:, None]
        class_ = classes >> cell & 1 | (classes >> cell + 16 & 1) << 1
        drops = tl.load(tables + 4 * ladder[:, None] + class_, class_ > 0, 0)
        widths = tl.load(tables + number + 4 * _N_LADDERS)[:, None]
        sizes = tl.zeros_like(drops)
        for shift in tl.static_range(0, 32, bits):
            sizes += _width(widths, drops, shift)
        n_bytes = tl.sum(sizes, 1) + 7 >> 3
        residual = residuals + tl.cumsum(n_bytes, 0) - n_bytes
        change = _change(
            codes, residual[:, None], end, tl.cumsum(sizes, 1) - sizes, widths, drops, head[:, None], spread, bits
        )
        tl.store(
            canvases + frame * n_cells + corner[:, None] + cell // 4 * pitch + cell % 4,
            change,
            block[:, None] < n_blocks,
        )

        heads, details, residuals = heads + tl.sum(changed), details + tl.sum(n_details), residuals + tl.sum(n_bytes)
        last_vector = tl.max(vector_at)
        is_sound &= tl.sum(tl.where(fits | (block >= n_blocks), 0, 1)) == 0
    tl.store(faults, 1, (is_sound == 0) | (details > first_residual) | (residuals > end))


@triton.jit
def paint(
    run_starts: tl.tensor,
    canvases: tl.tensor,
    plans: tl.tensor,
    down: tl.constexpr,
    across: tl.constexpr,
    bits: tl.constexpr,
) -> None:
    pitch: tl.constexpr = _MARGIN + 4 * across
    n_cells: tl.constexpr = (4 * down + 1) * pitch
    first_frame, end = tl.load(run_starts + tl.program_id(0)), tl.load(run_starts + tl.program_id(0) + 1)
    frame, y, x = first_frame, tl.arange(0, 16)[None, :] // 4, tl.arange(0, 16)[None, :] % 4
    while frame < end:
        canvas = canvases + frame * n_cells
        for diagonal in range(down + across - 1):
            for first_row in range(0, down, _DIAGONAL_BLOCKS):
                row = first_row + tl.arange(0, _DIAGONAL_BLOCKS)[:, None]
                column = diagonal - row
                exists = (row < down) & (column >= 0) & (column < across)
                plan = tl.load(plans + frame * (down * across) + row * across + column, exists, 0)
                kind = plan & 3
                source = (plan >> 2) + tl.where(kind == _TOP_EDGE, 0, y * pitch) + tl.where(kind == _LEFT_EDGE, 0, x)
                source -= tl.where(kind == _IN_PREVIOUS, n_cells, 0)
                predicted = tl.load(canvas + source, exists & (source >= (first_frame - frame) * n_cells), 0)
                target = canvas + (4 * row + 1 + y) * pitch + _MARGIN + 4 * column + x
                tl.store(target, _channel_sums(predicted, tl.load(target, exists, 0), bits), exists)
            tl.debug_barrier()
        frame += 1
