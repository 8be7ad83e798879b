"""Rebuild images from patch codes, in integers only, so that every machine gets the same pixels."""

import numpy as np

from ...arrays import Array
from ...kernels import tracks
from ...kernels.jit import helper, kernel
from ...kernels.memory import clear_bytes, copy_bytes, load64
from ...kernels.prefix import get, peek_bits
from . import patches


@helper
def _correct(
    track: Array, at_bit: int, tables: Array, canvas: Array, grid: patches.Grid, top: int, left: int, pixels: Array
) -> int:
    """Apply a patch's corrections. Return the next bit position, or -1 for bad codes."""
    _, count, at_bit = get(track, at_bit, tables, patches.COUNT_TABLE)
    pixel = -1
    for _ in range(count + 1):
        kind, gap, at_bit = get(track, at_bit, tables, patches.PLACE_TABLE)
        pixel, size = pixel + gap + 1, 1
        if kind & patches.LARGE:
            _, size, at_bit = get(track, at_bit, tables, patches.SIZE_TABLE)
            size += 2
        if pixel >= len(pixels) or at_bit > load64(track, tracks.END_BIT):
            return -1
        plane, row, column = pixels[pixel, 0], top + pixels[pixel, 1], left + pixels[pixel, 2]
        if row >= canvas.shape[1] or column >= canvas.shape[2]:
            return -1
        change = (1 - 2 * (kind & patches.NEGATIVE)) * size * grid[patches.STEP]
        canvas[plane, row, column] = patches.held(canvas, canvas[plane, row, column] + change)
    return at_bit


@helper
def _paint_frame(
    track: Array,
    at_bit: int,
    tables: Array,
    canvas: Array,
    background: Array,
    table: Array,
    grid: patches.Grid,
    ranking: Array,
    words: Array,
    pixels: Array,
) -> tuple[int, int]:
    """Return the next bit position (-1 for bad codes) and how the frame ended."""
    n_rows, n_columns = patches.grid_shape(canvas, grid)
    end_bit, n_words, patch = load64(track, tracks.END_BIT), ranking.shape[1], -1
    per_column = 1 / n_columns
    while 0 <= at_bit <= end_bit:
        kind, gap, at_bit = get(track, at_bit, tables, patches.GAP_TABLE)
        if kind >= patches.END:
            return at_bit, kind
        patch += gap + 1
        for book in range(grid[patches.N_BOOKS]):
            word_kind, rank, at_bit = get(track, at_bit, tables, patches.WORD_TABLE)
            if rank >= n_words or at_bit > end_bit:
                return -1, 0
            words[book] = words[book] if word_kind == patches.REPEATED else ranking[book, rank]
        if patch >= n_rows * n_columns:
            return -1, 0
        row = int((patch + 0.5) * per_column)  # Faster than a division.
        top, left = row * grid[patches.HEIGHT], (patch - row * n_columns) * grid[patches.WIDTH]
        patches.paint_patch(canvas, background, table, grid, n_words, words, top, left)
        if kind == patches.CORRECTED:
            at_bit = _correct(track, at_bit, tables, canvas, grid, top, left, pixels)
    return -1, 0


@kernel
def list_pixels(n_planes: int, grid: patches.Grid) -> Array:
    """The plane, row and column of each pixel of a patch."""
    height, width = grid[patches.HEIGHT], grid[patches.WIDTH]
    pixels = np.empty((n_planes * height * width, 3), np.int64)
    for pixel in range(len(pixels)):
        pixels[pixel, 0] = pixel // (height * width)
        pixels[pixel, 1], pixels[pixel, 2] = pixel // width % height, pixel % width
    return pixels


@kernel
def read_patches(
    requests: Array, out: Array, background: Array, table: Array, grids: Array, ranking: Array, tables: Array
) -> bool:
    """Serve requests into ``out``, uint8 (slots, depth, bytes of an image). Return whether the codes were sound."""
    _, depth, image_bytes = out.shape
    canvas, words = np.empty_like(background), np.zeros(ranking.shape[1], np.int64)
    next_frame = group_end = at_bit = level = 0
    pixels = list_pixels(len(canvas), patches.grid_of(grids, level))
    for row in range(len(requests)):
        track, first = tracks.track_of(requests, row), requests[row, tracks.FIRST]
        n_copied = tracks.begin_request(requests, row, track, out)
        if n_copied < 0:
            return False
        if not tracks.same_track(requests, row):
            group_end = 0
        for frame in range(first + n_copied, first + depth):
            if not next_frame <= frame < group_end:
                next_frame, group_end, at_bit = tracks.seek(track, frame)
                if at_bit < 0:
                    return False
                group_level = peek_bits(track, at_bit) & (1 << patches.LEVEL_BITS) - 1
                if group_level >= len(grids):
                    return False
                if group_level != level:
                    level, pixels = group_level, list_pixels(len(canvas), patches.grid_of(grids, group_level))
                at_bit += patches.LEVEL_BITS
                copy_bytes(canvas, 0, background, 0, image_bytes)
                clear_bytes(words, 0, words.nbytes)
            ending = patches.BLANK
            while next_frame <= frame:
                at_bit, ending = _paint_frame(
                    track,
                    at_bit,
                    tables,
                    canvas,
                    background,
                    table,
                    patches.grid_of(grids, level),
                    ranking[level],
                    words,
                    pixels,
                )
                if at_bit < 0:
                    return False
                next_frame += 1
            tracks.deliver(out, requests[row, tracks.SLOT] * depth + frame - first, canvas, ending == patches.BLANK)
    return True
