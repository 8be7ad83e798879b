"""Code images as patches: either searching the tables under a bound, or taking an encoder's words."""

from typing import Any

import numpy as np

from ...arrays import Array
from ...kernels import prefix, tracks
from ...kernels.jit import helper, kernel
from ...kernels.memory import clear_bytes, copy_bytes, same_bytes, store32, store64
from ...kernels.prefix import put, put_bits
from . import patches
from .patch_decoder import list_pixels

# A group's decoding effort, in symbols, as a multiple of its first frame's plus a constant.
_GROUP_WORK, _GROUP_MULTIPLE = 200, 1
# The search minimises squared error plus bits, a bit being worth this share of the squared bound.
_BIT_PRICE = 1 / 16
_GAP_BITS, _CORRECTION_BITS, _REPEAT_BITS = 4, 7, 3


@helper
def _differences(first: Array, second: Array, grid: patches.Grid, top: int, left: int, out: Array) -> tuple[int, float]:
    """Put a patch of ``first - second`` in ``out``. Return its largest size and its sum of squares."""
    n_planes, height, width = first.shape
    patch_height, patch_width = grid[patches.HEIGHT], grid[patches.WIDTH]
    if top + patch_height > height or left + patch_width > width:
        clear_bytes(out, 0, out.nbytes)
    largest, squares = 0, 0
    for plane in range(n_planes):
        for row in range(min(patch_height, height - top)):
            ours, theirs = first[plane, top + row, left:], second[plane, top + row, left:]
            for column in range(min(patch_width, width - left)):
                difference: Any = np.int64(ours[column]) - np.int64(theirs[column])
                out[(plane * patch_height + row) * patch_width + column] = difference
                largest, squares = max(largest, abs(difference)), squares + difference * difference
    return largest, float(squares)


@helper
def _band_is_same(first: Array, second: Array, top: int, n_rows: int) -> bool:
    n_planes, height, width = first.shape
    for plane in range(n_planes):
        at = (plane * height + top) * width * first.itemsize
        if not same_bytes(first, at, second, at, min(n_rows, height - top) * width * first.itemsize):
            return False
    return True


@helper
def _search(
    target: Array, columns: Array, word_bits: Array, bound: int, last: Array, words: Array, costs: Array
) -> float:
    """Choose the ``words`` whose sum is cheapest for ``target``, and return the cost.

    :param columns: float32 (codebooks, pixels, words): the table, transposed so that words run in vectors.
    """
    n_books, n_pixels, n_words = columns.shape
    price, limit = np.float32(_BIT_PRICE * bound * bound), np.float32(bound * bound)
    corrected = np.float32(_CORRECTION_BITS * price + limit / 3)
    clear_bytes(words, 0, words.nbytes)
    least = 0.0
    for turn in range(1 if n_books == 1 else 2 * n_books):
        book = turn % n_books
        for word in range(n_words):
            costs[word] = price * word_bits[book, word]
        costs[last[book]] = price * min(_REPEAT_BITS, word_bits[book, last[book]])
        for pixel in range(n_pixels):
            wanted = np.float32(target[pixel])
            for other in range(n_books):
                wanted -= columns[other, pixel, words[other]] if other != book else np.float32(0)
            values = columns[book, pixel]
            for word in range(n_words):
                square = (wanted - values[word]) * (wanted - values[word])
                costs[word] += square if square <= limit else corrected
        least = np.inf
        for word in range(n_words):
            if costs[word] < least:
                least, words[book] = costs[word], word
    return least + _GAP_BITS * float(price)


@helper
def _write_corrections(
    track: Array,
    at_bit: int,
    codes: Array,
    counts: Array,
    errors: Array,
    pixels: Array,
    canvas: Array,
    step: int,
    top: int,
    left: int,
) -> tuple[int, int]:
    """Bring every pixel within half a step. Return the next bit position and the number of corrections."""
    count, last = 0, -1
    for pixel in range(len(pixels)):
        count += abs(errors[pixel]) > step // 2
    at_bit = put(track, at_bit, codes, counts, patches.COUNT_TABLE, 0, count - 1)
    for pixel in range(len(pixels)):
        size, negative = (abs(errors[pixel]) + step // 2) // step, errors[pixel] < 0
        if size:
            kind = patches.NEGATIVE * negative + patches.LARGE * (size > 1)
            at_bit = put(track, at_bit, codes, counts, patches.PLACE_TABLE, kind, pixel - last - 1)
            if size > 1:
                at_bit = put(track, at_bit, codes, counts, patches.SIZE_TABLE, 0, size - 2)
            plane, row, column, last = pixels[pixel, 0], top + pixels[pixel, 1], left + pixels[pixel, 2], pixel
            canvas[plane, row, column] = patches.held(
                canvas, canvas[plane, row, column] + (1 - 2 * negative) * size * step
            )
    return at_bit, count


@kernel
def write_patches(
    track: Array,
    images: Array,
    levels: Array,
    proposals: Array,
    columns: Array,
    word_bits: Array,
    background: Array,
    table: Array,
    grids: Array,
    ranks: Array,
    codes: Array,
    counts: Array,
    word_counts: Array,
) -> bool:
    """Fill an empty track with ``images``, each at its level. Return whether they fitted.

    :param proposals: (images, most patches, codebooks): the words to use, with no corrections. If it
        is empty, words are searched for in ``columns`` and pixels corrected to within half the level's step.
    :param ranks: the inverse of the decoder's ranking.
    :param counts: receives how often each symbol was written, and ``word_counts`` each word.
    """
    n_books, n_words = ranks.shape[1:]
    canvas, costs = np.empty_like(background), np.empty(n_words, np.float32)
    words, last = np.zeros(n_books, np.int64), np.zeros(n_books, np.int64)
    at_bit, work_left, level, previous = 8 * (tracks.HEADER_BYTES + patches.COUNTS_BYTES), 0, -1, 0
    pixels, errors = list_pixels(len(canvas), patches.grid_of(grids, 0)), np.empty(0, np.int64)
    frames_at = np.zeros(patches.MAX_LEVELS + 1, np.int64)
    for i in range(len(images)):
        image = images[i]
        blank = i > 0 and image[0, 0, 0] == 0 and same_bytes(image, 0, image, 1, image.nbytes - 1)
        new_group = not blank and (levels[i] != level or work_left <= 0)
        store64(track, tracks.END_BIT, at_bit)
        if tracks.room(track) < 2 * prefix.MAX_BYTES:
            return False
        if new_group:
            level = levels[i]
            pixels = list_pixels(len(canvas), patches.grid_of(grids, level))
            errors = np.empty(len(pixels), np.int64)
            tracks.add_group(track, i, tracks.end_byte(track))
            at_bit = put_bits(track, 8 * tracks.end_byte(track), level, patches.LEVEL_BITS)
            copy_bytes(canvas, 0, background, 0, canvas.nbytes)
            clear_bytes(last, 0, last.nbytes)
        grid, proposed = patches.grid_of(grids, level), level > 0 and len(proposals) > 0
        n_rows, n_columns = patches.grid_shape(image, grid)
        bound, last_patch, work = grid[patches.STEP] // 2, -1, 1
        for row in range(0 if blank else n_rows):
            top = row * grid[patches.HEIGHT]
            if not new_group and not proposed and _band_is_same(image, images[previous], top, grid[patches.HEIGHT]):
                continue
            for patch in range(row * n_columns, (row + 1) * n_columns):
                left = (patch - row * n_columns) * grid[patches.WIDTH]
                if proposed:
                    changed = False
                    for book in range(n_books):
                        words[book] = proposals[i, patch, book]
                        changed |= words[book] != (0 if new_group else proposals[previous, patch, book])
                    if not changed:
                        continue
                else:
                    largest, squares = _differences(image, canvas, grid, top, left, errors)
                    if largest <= bound and (
                        squares <= _BIT_PRICE * bound * bound * (_GAP_BITS + _REPEAT_BITS)
                        or (not new_group and _differences(image, images[previous], grid, top, left, errors)[0] == 0)
                    ):
                        continue
                    if level > 0:
                        _differences(image, background, grid, top, left, errors)
                        if (
                            _search(errors, columns, word_bits, bound, last, words, costs) >= squares
                            and largest <= bound
                        ):
                            continue

                store64(track, tracks.END_BIT, at_bit)
                if tracks.room(track) < prefix.MAX_BYTES * (3 + n_books + (0 if proposed else 2 * len(pixels))):
                    return False
                corrected = False
                if not proposed:
                    patches.paint_patch(canvas, background, table, grid, n_words, words, top, left)
                    corrected = _differences(image, canvas, grid, top, left, errors)[0] > bound
                at_bit = put(track, at_bit, codes, counts, patches.GAP_TABLE, int(corrected), patch - last_patch - 1)
                for book in range(grid[patches.N_BOOKS]):
                    kind, rank = patches.REPEATED, 0
                    if words[book] != last[book]:
                        kind, rank = patches.RANKED, ranks[level, book, words[book]]
                        word_counts[level, book, words[book]] += 1
                    at_bit = put(track, at_bit, codes, counts, patches.WORD_TABLE, kind, rank)
                    last[book] = words[book]
                last_patch, work = patch, work + 3
                if corrected:
                    step = grid[patches.STEP]
                    at_bit, count = _write_corrections(
                        track, at_bit, codes, counts, errors, pixels, canvas, step, top, left
                    )
                    work += 1 + count
        at_bit = put(track, at_bit, codes, counts, patches.GAP_TABLE, patches.BLANK if blank else patches.END, 0)
        work_left = _GROUP_WORK + _GROUP_MULTIPLE * work if new_group else work_left - work
        previous = previous if blank else i
        frames_at[level] += 1
    for level in range(len(frames_at)):
        store32(track, tracks.HEADER_BYTES + 4 * level, frames_at[level])
    store64(track, tracks.END_BIT, at_bit)
    store64(track, tracks.N_FRAMES, len(images))
    return True
