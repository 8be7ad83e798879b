"""Turn frames into strokes, learning words, phrases and anchors on the way."""

import numpy as np

from ...arrays import Array
from ...kernels import prefix, tracks
from ...kernels.jit import helper, lean_kernel
from ...kernels.memory import clear_bytes, copy_bytes, load32, load64, same_bytes, store16, store64
from ...kernels.prefix import cost, put, put_bits, zigzag
from . import hash_table
from . import strokes as tiles

# Entries of a codebook's counters. WANTED says how much of something an append lacked.
N_WORDS, N_FILED, N_ANCHORS, VERSION, ANCHOR_DEBT, N_CODED, RELEARN_AT, WANTED, BYTES_TAKEN = range(9)
N_COUNTERS = 9
# Entries of a stream's cursor. A group ends when its WORK_LEFT is spent.
WORK_LEFT, GROUP_VERSION, LAST_END, NEWEST = range(4)
N_CURSOR = 4
# Why an append stopped.
DONE, NEEDS_TRACK, NEEDS_TAPE, NEEDS_INDEX, NEEDS_ANCHOR, NEEDS_TABLES = range(6)

MAX_LOAD = 0.85
MAX_ANCHORS = 1 << tiles.ANCHOR_BITS
MAX_WORDS = (1 << tiles.POINTER_BITS) - 1

# Decoding effort, in tiles painted. A group may cost a multiple of its first frame, which trades
# the bytes of first frames against the time to reach a frame in the middle. The frame's size caps
# that, since the time of an uncompressed buffer follows it.
_FRAME_WORK, _STROKE_WORK = 8, 8
_GROUP_WORK, _GROUP_MULTIPLE, _LONG_WORK = 800, 4, 2400
# A match may repaint this many right tiles in a row to reach another wrong one.
_SLACK = 3
# Two strokes become a phrase once they have met `tape bytes / _MEETING_BYTES` times.
_MEETING_BYTES = 6


@helper
def _list_changes(frame: Array, canvas: Array, pitch: int, changes: Array) -> int:
    count = 0
    for band in range(0, len(frame) // 4, 2 * pitch):
        if not same_bytes(frame, 4 * band, canvas, 4 * band, 8 * pitch):
            for position in range(band, band + pitch):
                changes[count] = position
                count += tiles.tile_at(frame, position, pitch) != tiles.tile_at(canvas, position, pitch)
    return count


@helper
def _nearest_anchor(frame: Array, anchors: Array, n_anchors: int) -> int:
    best, fewest = 0, len(frame)
    for anchor in range(n_anchors):
        count = 0
        for cell in range(len(frame) // 4):
            count += load32(frame, 4 * cell) != load32(anchors, anchor * len(frame) + 4 * cell)
        if count <= fewest:
            best, fewest = anchor, count
    return best


@helper
def _extend(
    tape: Array, stop: int, step: int, start: int, position: int, frame: Array, canvas: Array, pitch: int
) -> tuple[int, int]:
    """Follow the tape from ``start`` while it agrees with the frame: the last useful word, and how many were."""
    origin, n_positions = tiles.home(tape, start), len(frame) // 4 - pitch
    reached, gain, index = start, 0, start + step
    while index != stop and abs(index - reached) <= _SLACK + 1:
        offset = tiles.distance(tape, index, origin)
        at, tile = position + offset, tiles.word(tape, index)
        # Within this span, distances do not wrap whichever word a stroke starts from.
        if not (0 <= at < n_positions and abs(offset) < 1 << 14) or tiles.tile_at(frame, at, pitch) != tile:
            break
        if tiles.tile_at(canvas, at, pitch) != tile:
            reached, gain = index, gain + 1
        index += step
    return reached, gain


@helper
def _best_match(
    tape: Array, n_words: int, index: Array, position: int, following: int, frame: Array, canvas: Array, pitch: int
) -> tuple[int, int, int]:
    """The stroke through ``position`` that mends most tiles: start, length (0 for none) and position."""
    tile = tiles.tile_at(frame, position, pitch)
    best_score = best_start = best_length = best_position = 0
    for kind in range(3):
        context = 0
        if kind == hash_table.BY_HOME:
            context = position & 0xFFFF
        elif kind == hash_table.BY_PAIR:
            context = hash_table.pair_context(tiles.tile_at(frame, following, pitch), following - position)
        slot, tag = hash_table.probe_start(index, kind, tile, context)
        for _ in range(hash_table.MAX_PROBES):
            entry = load32(index, 4 * slot)
            if entry == 0:
                break
            slot = slot + 1 if slot + 1 < len(index) else 0
            found = entry ^ tag
            if not 0 < found < n_words or tiles.word(tape, found) != tile:
                continue
            last, ahead = _extend(tape, n_words, 1, found, position, frame, canvas, pitch)
            first, behind = _extend(tape, 0, -1, found, position, frame, canvas, pitch)
            origin = tiles.home(tape, found)
            score = 2 * (1 + ahead + behind) + (origin == position)
            if score > best_score:
                best_score, best_start, best_length = score, first, last + 1 - first
                best_position = position + tiles.distance(tape, first, origin)
            if kind == hash_table.BY_TILE:
                break
        if best_length == 0:  # A tile that is no word starts no phrase.
            break
    return best_start, best_length, best_position


@helper
def _append_word(tape: Array, counters: Array, tile: int, position: int) -> None:
    store64(tape, tiles.WORD_BYTES * counters[N_WORDS], tile)
    store16(tape, tiles.WORD_BYTES * counters[N_WORDS] + 8, position)
    counters[N_WORDS] += 1


@helper
def _set_stroke(strokes: Array, row: int, start: int, length: int, position: int) -> None:
    strokes[row, 0], strokes[row, 1], strokes[row, 2] = start, length, position


@helper
def _cover(
    frame: Array,
    canvas: Array,
    pitch: int,
    changes: Array,
    n_changes: int,
    tape: Array,
    index: Array,
    counters: Array,
    strokes: Array,
) -> int:
    """Paint ``canvas`` until it equals ``frame``, listing the strokes. Return their number."""
    count = 0
    for i in range(n_changes):
        position = changes[i]
        tile = tiles.tile_at(frame, position, pitch)
        if tiles.tile_at(canvas, position, pitch) == tile:
            continue
        following, n_words = changes[min(i + 1, n_changes - 1)], counters[N_WORDS]
        start, length, at = _best_match(tape, n_words, index, position, following, frame, canvas, pitch)
        if length == 0:
            start, length, at = n_words, 1, position
            _append_word(tape, counters, tile, position)
            counters[N_FILED] += hash_table.insert(index, tape, hash_table.BY_TILE, start)
        origin = tiles.home(tape, start)
        for j in range(start, start + length):
            tiles.paint(canvas, at + tiles.distance(tape, j, origin), pitch, tiles.word(tape, j))
        if count and strokes[count - 1, 0] + strokes[count - 1, 1] == start:
            earlier = tiles.home(tape, strokes[count - 1, 0])
            if length == 1 and strokes[count - 1, 2] + tiles.distance(tape, start, earlier) == at:
                strokes[count - 1, 1] += 1
                continue
        _set_stroke(strokes, count, start, length, at)
        count += 1
    return count


@helper
def _count_meeting(meetings: Array, strokes: Array, row: int) -> int:
    """Count stroke ``row`` meeting the next: 2 if a phrase would now pay, 1 if it soon may, else 0."""
    lengths = strokes[row, 1] << 20 | strokes[row + 1, 1]
    digest = hash_table.mix(
        strokes[row, 0] << 32 | strokes[row + 1, 0], lengths << 20 ^ strokes[row + 1, 2] - strokes[row, 2]
    )
    slot, tag = (digest >> 33 & 0x7FFFFFFF) * len(meetings) >> 31, digest >> 16 & 0xFF00
    count = meetings[slot] & 255
    if meetings[slot] & 0xFF00 != tag:
        if count > 1:
            meetings[slot] -= count - count // 2
            return 0
        count = 0
    count += 1
    needed = min((strokes[row, 1] + strokes[row + 1, 1]) * tiles.WORD_BYTES, 255 * _MEETING_BYTES)
    if count * _MEETING_BYTES >= needed:
        meetings[slot] = 0
        return 2
    meetings[slot] = tag | count
    return int(count > 1 and 4 * count * _MEETING_BYTES >= needed)


@helper
def _learn_phrases(
    strokes: Array, n_strokes: int, n_old_words: int, tape: Array, index: Array, meetings: Array, counters: Array
) -> int:
    """Copy strokes that keep meeting to the tape as one run, and use it. Return the strokes left."""
    first = count = 0
    while first < n_strokes:
        last, ripe, length = first, False, strokes[first, 1]
        while last + 1 < n_strokes and max(strokes[last, 0], strokes[last + 1, 0]) < n_old_words:
            verdict = _count_meeting(meetings, strokes, last)
            if verdict == 0 or strokes[last + 1, 2] - strokes[first, 2] >= 1 << 14:
                break
            last, ripe = last + 1, ripe or verdict == 2
            length += strokes[last, 1]
        start = counters[N_WORDS]
        if ripe and tiles.WORD_BYTES * (start + length) <= len(tape):
            position, fits = strokes[first, 2], True
            for row in range(first, last + 1):
                origin = tiles.home(tape, strokes[row, 0])
                for j in range(strokes[row, 0], strokes[row, 0] + strokes[row, 1]):
                    at = strokes[row, 2] + tiles.distance(tape, j, origin)
                    fits = fits and abs(at - position) < 1 << 15
                    _append_word(tape, counters, tiles.word(tape, j), at)
            if fits:
                counters[N_FILED] += hash_table.insert(index, tape, hash_table.BY_HOME, start)
                counters[N_FILED] += hash_table.insert(index, tape, hash_table.BY_PAIR, start)
                first = last
                _set_stroke(strokes, last, start, length, position)
            else:
                counters[N_WORDS] = start
        for row in range(first, last + 1):
            _set_stroke(strokes, count, strokes[row, 0], strokes[row, 1], strokes[row, 2])
            count += 1
        first = last + 1
    return count


@helper
def _cheaper(codes: Array, table: int, kind: int, value: int, other_kind: int, other: int) -> tuple[int, int]:
    if other >= 0 and cost(codes, table, other_kind, other) < cost(codes, table, kind, value):
        return other_kind, other
    return kind, value


@helper
def _write_strokes(
    track: Array,
    at_bit: int,
    strokes: Array,
    n_strokes: int,
    cursor: Array,
    tape: Array,
    codes: Array,
    counts: Array,
    pitch: int,
) -> tuple[int, int]:
    """Return the next bit position and the work of decoding the strokes."""
    first_tile = last_tile = moved = work = 0
    for row in range(n_strokes):
        start, length, position = strokes[row, 0], strokes[row, 1], strokes[row, 2]
        table = tiles.START_TABLE
        kind, value = _cheaper(codes, table, tiles.FROM_ZERO, start, tiles.FROM_LAST, zigzag(start - cursor[LAST_END]))
        kind, value = _cheaper(codes, table, kind, value, tiles.FROM_NEWEST, start - cursor[NEWEST])
        at_bit = put(track, at_bit, codes, counts, table, kind, value)
        at_bit = put(track, at_bit, codes, counts, tiles.LENGTH_TABLE, 0, length - 1)
        cursor[LAST_END], cursor[NEWEST] = start + length, max(cursor[NEWEST], start + length)

        table, origin = tiles.PLACE_TABLE, tiles.home(tape, start)
        kind, value = tiles.FROM_HOME, zigzag(position - origin)
        kind, value = _cheaper(codes, table, kind, value, tiles.FROM_TILE, position - last_tile)
        kind, value = _cheaper(codes, table, kind, value, tiles.FROM_ABOVE, zigzag(position - first_tile - 2 * pitch))
        kind, value = _cheaper(codes, table, kind, value, tiles.FROM_MOVED, zigzag(position - origin - moved))
        at_bit = put(track, at_bit, codes, counts, table, kind, value)
        first_tile, moved = position, position - origin
        last_tile = position + tiles.distance(tape, start + length - 1, origin)
        work += _STROKE_WORK + length
    return at_bit, work


@helper
def _lacking(n_changes: int, track: Array, tape: Array, index: Array, counters: Array) -> int:
    """What a frame with this many changes could run out of, with the amount in WANTED."""
    counters[WANTED] = prefix.MAX_BYTES * (3 * n_changes + 2)
    if tracks.room(track) < counters[WANTED]:
        return NEEDS_TRACK
    counters[WANTED] = counters[N_WORDS] + n_changes
    if tiles.WORD_BYTES * counters[WANTED] > len(tape):
        return NEEDS_TAPE
    counters[WANTED] = counters[N_FILED] + n_changes
    if counters[WANTED] > MAX_LOAD * len(index):
        return NEEDS_INDEX
    return DONE


@lean_kernel
def append_tiles(
    all_tracks: Array,
    frames: Array,
    streams: Array,
    start: int,
    canvases: Array,
    cursors: Array,
    counters: Array,
    tape: Array,
    anchors: Array,
    index: Array,
    meetings: Array,
    codes: Array,
    counts: Array,
    pitch: int,
    scratch: Array,
) -> tuple[int, int]:
    """Append ``frames[i]`` to track ``streams[i]`` from ``start`` on.

    :param canvases: each stream's last frame that was not blank.
    :param scratch: int64, (5, canvas bytes / 8 + 1).
    :return: the first frame not written, and why. The caller makes room and calls again.
    """
    frame_bytes, canvas_bytes = frames.shape[1], canvases.shape[1]
    frame, changes, strokes = scratch[0].view(np.uint8)[:canvas_bytes], scratch[1], scratch[2:].reshape(-1, 3)
    clear_bytes(frame, frame_bytes, canvas_bytes - frame_bytes)
    for i in range(start, len(streams)):
        if counters[N_CODED] >= counters[RELEARN_AT]:
            return i, NEEDS_TABLES
        track, canvas, cursor = all_tracks[streams[i]], canvases[streams[i]], cursors[streams[i]]
        copy_bytes(frame, 0, frames, i * frame_bytes, frame_bytes)
        blank = frame[0] == 0 and same_bytes(frame, 0, frame, 1, canvas_bytes - 1)
        new_group = load64(track, tracks.N_GROUPS) == 0 or cursor[GROUP_VERSION] != counters[VERSION]
        new_group = new_group or (cursor[WORK_LEFT] <= 0 and not blank)
        anchor = 0
        if new_group:
            # Anchor 0 is blank. Another is bought once first frames have cost as much as it would.
            n_anchors = counters[N_ANCHORS]
            price = 8 * canvas_bytes * (1 + n_anchors // 4) if n_anchors > 1 else 0
            if counters[ANCHOR_DEBT] >= price and n_anchors < MAX_ANCHORS and not blank:
                if n_anchors == len(anchors):
                    return i, NEEDS_ANCHOR
                copy_bytes(anchors, n_anchors * canvas_bytes, frame, 0, canvas_bytes)
                counters[N_ANCHORS], counters[ANCHOR_DEBT] = n_anchors + 1, 0
            anchor = counters[N_ANCHORS] - 1 if blank else _nearest_anchor(frame, anchors, counters[N_ANCHORS])
            cursor[WORK_LEFT] = 0
        n_changes = 0 if blank else _list_changes(frame, anchors[anchor] if new_group else canvas, pitch, changes)
        lacking = _lacking(n_changes, track, tape, index, counters)
        if lacking != DONE:
            return i, lacking

        at_bit, n_old_words = load64(track, tracks.END_BIT), counters[N_WORDS]
        if new_group:
            copy_bytes(canvas, 0, anchors, anchor * canvas_bytes, canvas_bytes)
            tracks.add_group(track, load64(track, tracks.N_FRAMES), tracks.end_byte(track))
            header = (n_old_words << tiles.VERSION_BITS | counters[VERSION]) << tiles.ANCHOR_BITS | anchor
            at_bit = put_bits(track, 8 * tracks.end_byte(track), header, tiles.GROUP_HEADER_BITS)
            cursor[GROUP_VERSION], cursor[LAST_END], cursor[NEWEST] = counters[VERSION], n_old_words, n_old_words
        n_strokes = _cover(frame, canvas, pitch, changes, n_changes, tape, index, counters, strokes)
        n_strokes = _learn_phrases(strokes, n_strokes, n_old_words, tape, index, meetings, counters)
        kind = tiles.BLANK if blank else tiles.PAINTED
        end_bit = put(track, at_bit, codes, counts, tiles.COUNT_TABLE, kind, n_strokes)
        end_bit, work = _write_strokes(track, end_bit, strokes, n_strokes, cursor, tape, codes, counts, pitch)
        if new_group:
            cursor[WORK_LEFT] = _GROUP_WORK + min(_GROUP_MULTIPLE * work, max(canvas_bytes // 3, _LONG_WORK))
            counters[ANCHOR_DEBT] += end_bit - at_bit + work
        else:
            cursor[WORK_LEFT] -= _FRAME_WORK + work
        counters[N_CODED] += 1 + n_strokes
        store64(track, tracks.END_BIT, end_bit)
        store64(track, tracks.N_FRAMES, load64(track, tracks.N_FRAMES) + 1)
    return len(streams), DONE
