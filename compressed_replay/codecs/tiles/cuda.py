"""Decode tiles on a GPU. The host sends each frame's group, and one warp paints each frame."""

from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl

from ...arrays import Array
from ...checks import require
from ...kernels import prefix, tracks
from ...kernels.jit import lean_kernel
from ...kernels.memory import load64
from ...kernels.parcel import Arrival, Mirror, Parcel
from . import strokes

# Triton reads only globals of this type.
_CODE_BITS, _TABLE_SIZE, _ESCAPE, _SYMBOL_BITS = map(
    tl.constexpr, (prefix.CODE_BITS, prefix.TABLE_SIZE, prefix.ESCAPE, prefix.SYMBOL_BITS)
)
_ANCHOR_BITS, _VERSION_BITS, _HEADER_BITS = map(
    tl.constexpr, (strokes.ANCHOR_BITS, strokes.VERSION_BITS, strokes.GROUP_HEADER_BITS)
)
_COUNT_TABLE, _START_TABLE, _LENGTH_TABLE, _PLACE_TABLE, _N_TABLES = map(
    tl.constexpr,
    (strokes.COUNT_TABLE, strokes.START_TABLE, strokes.LENGTH_TABLE, strokes.PLACE_TABLE, strokes.N_TABLES),
)
_BLANK, _FROM_LAST, _FROM_NEWEST = map(tl.constexpr, (strokes.BLANK, strokes.FROM_LAST, strokes.FROM_NEWEST))
_FROM_TILE, _FROM_ABOVE, _FROM_MOVED = map(tl.constexpr, (strokes.FROM_TILE, strokes.FROM_ABOVE, strokes.FROM_MOVED))
_WORD_SHORTS = tl.constexpr(strokes.WORD_BYTES // 2)  # The tape is read as int16, since its words are not aligned.
_LANES, _COPIED_CELLS = tl.constexpr(32), tl.constexpr(1024)


class TileDecoder:
    """A ``DeviceDecoder``.

    :param book: gives the used parts of a codebook's tape, anchors and tables.
    """

    def __init__(self, frame_bytes: int, pitch: int, book: Callable[[], tuple[Array, Array, Array]]) -> None:
        self._frame_bytes, self._pitch, self._book = frame_bytes, pitch, book
        self._mirrors = Mirror(), Mirror(), Mirror()

    def stage(self, requests: Array, parcel: Parcel, faults: torch.Tensor) -> tuple[Arrival, Array]:
        jobs, pieces = np.empty((len(requests), 3), np.int64), np.zeros((len(requests), 2), np.int64)
        require(_list_jobs(requests, jobs, pieces), "tile codes are invalid")
        tape, anchors, tables = self._book()
        flat: list[Array] = [tape.view(np.int16), anchors.view(np.int32).ravel(), tables.view(np.int16).ravel()]
        parts = [parcel.add_pieces(pieces), parcel.add(jobs)]
        parts += [mirror.follow(array, parcel) for mirror, array in zip(self._mirrors, flat, strict=True)]

        def decode() -> torch.Tensor:
            n_cells, (codes, *others) = anchors.shape[1] // 4, [part() for part in parts]
            canvases = torch.empty((len(jobs), n_cells), dtype=torch.int32, device=parcel.device)
            counts = len(tape) // strokes.WORD_BYTES, len(anchors), len(tables)
            paint[(len(jobs),)](
                codes.view(torch.int64), *others, canvases, faults, *counts, self._pitch, n_cells, num_warps=1
            )
            return canvases.view(torch.uint8)[:, : self._frame_bytes]

        return decode, np.arange(len(requests))


@lean_kernel
def _list_jobs(requests: Array, jobs: Array, pieces: Array) -> bool:
    """A job is where its group's bits start and end among the pieces, and the number of frames to paint.

    A piece is a group's codes in whole int64, and two more for looking past their end.
    """
    n_bytes = start = last_bit = 0
    for row in range(len(requests)):
        track, frame = tracks.track_of(requests, row), requests[row, tracks.FIRST]
        if not 0 <= frame < load64(track, tracks.N_FRAMES):
            return False
        first_frame, _, at_bit = tracks.seek(track, frame)
        size = tracks.group_entry(track, tracks.find_group(track, frame) + 1)[1] - (at_bit >> 3)
        if at_bit < 0 or first_frame > frame or not 0 < size <= tracks.end_byte(track) - (at_bit >> 3):
            return False
        if not (tracks.same_track(requests, row) and at_bit == last_bit):
            pieces[row, 0], pieces[row, 1] = requests[row, tracks.ADDRESS] + (at_bit >> 3), (size + 7 & ~7) + 16
            start, n_bytes, last_bit = n_bytes, n_bytes + pieces[row, 1], at_bit
        jobs[row, 0], jobs[row, 1], jobs[row, 2] = 8 * start, 8 * (start + size), frame + 1 - first_frame
    return True


@triton.jit
def _peek(codes: tl.tensor, at_bit: tl.tensor, end_bit: tl.tensor) -> tl.tensor:
    at_bit = tl.minimum(at_bit, end_bit)
    shift = (at_bit & 63).to(tl.uint64)
    low = tl.load(codes + (at_bit >> 6)).to(tl.uint64, bitcast=True)
    high = tl.load(codes + (at_bit >> 6) + 1).to(tl.uint64, bitcast=True)
    return (low >> shift | (high << 1) << (shift ^ 63)).to(tl.int64, bitcast=True)


@triton.jit
def _low_bits(value: tl.tensor, count: tl.constexpr) -> tl.tensor:
    return value ^ value >> count << count


@triton.jit
def _get(codes: tl.tensor, at_bit: tl.tensor, end_bit: tl.tensor, tables: tl.tensor, table: tl.constexpr) -> tl.tensor:
    """As ``prefix.get``."""
    bits = _peek(codes, at_bit, end_bit)
    entry = tl.load(tables + _TABLE_SIZE * table + (bits & _TABLE_SIZE - 1)).to(tl.int64) & 0xFFFF
    symbol, length = entry >> _CODE_BITS, entry & 15
    is_escaped = symbol == _ESCAPE
    symbol = tl.where(is_escaped, _low_bits(bits >> length, _SYMBOL_BITS), symbol)
    length += tl.where(is_escaped, _SYMBOL_BITS, 0)
    mask = (tl.full((), 1, tl.int64) << (symbol & 31)) - 1
    return symbol >> 5, (bits >> length & mask) + mask, at_bit + length + (symbol & 31)


@triton.jit
def _unzigzag(value: tl.tensor) -> tl.tensor:
    return value >> 1 ^ -(value & 1)


@triton.jit
def _short(tape: tl.tensor, index: tl.tensor, part: tl.constexpr) -> tl.tensor:
    """A quarter of a word's tile or, as part 4, its home."""
    return tl.load(tape + index * _WORD_SHORTS + part).to(tl.int32) & 0xFFFF


@triton.jit
def _distance(tape: tl.tensor, index: tl.tensor, origin: tl.tensor) -> tl.tensor:
    return (_short(tape, index, 4) - origin).to(tl.int16).to(tl.int64)


@triton.jit(do_not_specialize=["n_words", "n_anchors", "n_versions"])
def paint(
    codes: tl.tensor,
    jobs: tl.tensor,
    tape: tl.tensor,
    anchors: tl.tensor,
    tables: tl.tensor,
    canvases: tl.tensor,
    faults: tl.tensor,
    n_words: tl.int32,
    n_anchors: tl.int32,
    n_versions: tl.int32,
    pitch: tl.constexpr,
    n_cells: tl.constexpr,
) -> None:
    """As ``decoder.read_tiles``. Every word of a frame's strokes is part of that frame, so their order is free."""
    job = tl.program_id(0).to(tl.int64)
    at_bit, end_bit, n_frames = tl.load(jobs + 3 * job), tl.load(jobs + 3 * job + 1), tl.load(jobs + 3 * job + 2)
    header, canvas = _peek(codes, at_bit, end_bit), canvases + job * n_cells
    anchor, version = _low_bits(header, _ANCHOR_BITS), _low_bits(header >> _ANCHOR_BITS, _VERSION_BITS)
    last_end = _low_bits(header, _HEADER_BITS) >> _ANCHOR_BITS >> _VERSION_BITS
    is_sound = (anchor < n_anchors) & (version < n_versions)
    for first in range(0, n_cells, _COPIED_CELLS):
        cells = first + tl.arange(0, _COPIED_CELLS)
        exists = cells < n_cells
        tl.store(canvas + cells, tl.load(anchors + tl.where(is_sound, anchor, 0) * n_cells + cells, exists), exists)
    tables += version * _N_TABLES * _TABLE_SIZE
    at_bit += _HEADER_BITS
    zero = tl.full((), 0, tl.int64)
    newest, frame_kind, strays = last_end, zero, tl.zeros((_LANES,), tl.int32)

    while is_sound & (n_frames > 0):
        tl.debug_barrier()
        frame_kind, n_strokes, at_bit = _get(codes, at_bit, end_bit, tables, _COUNT_TABLE)
        is_sound = at_bit <= end_bit
        first_tile, last_tile, moved, n_frames = zero, zero, zero, n_frames - 1
        while is_sound & (n_strokes > 0):
            start_kind, start, at_bit = _get(codes, at_bit, end_bit, tables, _START_TABLE)
            _length_kind, length, at_bit = _get(codes, at_bit, end_bit, tables, _LENGTH_TABLE)
            kind, value, at_bit = _get(codes, at_bit, end_bit, tables, _PLACE_TABLE)
            start = tl.where(start_kind == _FROM_LAST, last_end + _unzigzag(start), start)
            start += tl.where(start_kind == _FROM_NEWEST, newest, 0)
            last_end, n_strokes = start + length + 1, n_strokes - 1
            newest = tl.maximum(newest, last_end)
            is_sound = (start >= 0) & (last_end <= n_words) & (at_bit <= end_bit) & (n_strokes < n_cells)
            if is_sound:
                origin = _short(tape, start, 4)
                position = tl.where(
                    kind == _FROM_ABOVE, first_tile + 2 * pitch, origin + tl.where(kind == _FROM_MOVED, moved, 0)
                )
                first_tile = tl.where(kind == _FROM_TILE, last_tile + value, position + _unzigzag(value))
                last_tile, moved = first_tile + _distance(tape, last_end - 1, origin), first_tile - origin
                while start < last_end:
                    index = tl.minimum(start + tl.arange(0, _LANES), last_end - 1)
                    tile = first_tile + _distance(tape, index, origin)
                    fits = (tile >= 0) & (tile < n_cells - pitch)
                    tl.store(canvas + tile, _short(tape, index, 0) | _short(tape, index, 1) << 16, fits)
                    tl.store(canvas + tile + pitch, _short(tape, index, 2) | _short(tape, index, 3) << 16, fits)
                    strays, start = tl.where(fits, strays, 1), start + _LANES

    tl.debug_barrier()
    if frame_kind == _BLANK:
        for first in range(0, n_cells, _COPIED_CELLS):
            cells = first + tl.arange(0, _COPIED_CELLS)
            tl.store(canvas + cells, 0, cells < n_cells)
    tl.store(faults, 1, (is_sound == 0) | (tl.max(strays) > 0))
