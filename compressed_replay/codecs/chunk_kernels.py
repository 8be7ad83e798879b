"""Find the chunks that requests need, and deal out their frames.

Here a track's group is CHUNK_FRAMES frames under zstd, and its entry gives where its codes *end*.
Frames after the last group, and a group that zstd could not shrink, are plain.
"""

import numpy as np

from ..arrays import Array
from ..kernels import tracks
from ..kernels.jit import helper, kernel
from ..kernels.memory import bytes_at, copy_bytes, load64

CHUNK_FRAMES = 8
# Columns of a list of chunks: its first frame, its number of them, its bytes on the track, and its requests.
SEGMENT, FIRST, COUNT, START, END, FIRST_ROW, END_ROW = range(7)


@helper
def _chunk_start(track: Array, group: int, frame_bytes: int) -> int:
    n_coded = min(group, load64(track, tracks.N_GROUPS))
    start = tracks.group_entry(track, n_coded - 1)[1] if n_coded else tracks.HEADER_BYTES
    return start + (group - n_coded) * CHUNK_FRAMES * frame_bytes


@kernel
def tail_starts(all_tracks: Array) -> Array:
    """For each track, where the frames after its last group start."""
    starts = np.empty(len(all_tracks), np.int64)
    for i in range(len(starts)):
        starts[i] = _chunk_start(all_tracks[i], load64(all_tracks[i], tracks.N_GROUPS), 0)
    return starts


@kernel
def list_chunks(requests: Array, depth: int, frame_bytes: int) -> tuple[Array, bool]:
    """The chunks to read, once for neighbouring requests, and whether all lay within their tracks."""
    chunks = np.empty((len(requests) * (depth // CHUNK_FRAMES + 2), END_ROW + 1), np.int64)
    count = 0
    for row in range(len(requests)):
        address, first = requests[row, tracks.ADDRESS], requests[row, tracks.FIRST]
        track = bytes_at(address, tracks.track_size(address))
        n_frames = load64(track, tracks.N_FRAMES)
        if not 0 <= first <= n_frames - depth:
            return chunks, False
        for group in range(first // CHUNK_FRAMES, (first + depth - 1) // CHUNK_FRAMES + 1):
            at = count - 1 - (chunks[count - 1, FIRST] // CHUNK_FRAMES - group) if count else -1
            shared = tracks.same_track(requests, row) and 0 <= at < count
            if not (shared and chunks[at, END_ROW] == row and chunks[at, FIRST] == group * CHUNK_FRAMES):
                at, count = count, count + 1
                size, start = (
                    min(CHUNK_FRAMES, n_frames - group * CHUNK_FRAMES),
                    _chunk_start(track, group, frame_bytes),
                )
                coded = group < load64(track, tracks.N_GROUPS)
                end = tracks.group_entry(track, group)[1] if coded else start + size * frame_bytes
                if not 0 <= start < end <= tracks.end_byte(track):
                    return chunks, False
                chunks[at, SEGMENT], chunks[at, FIRST] = requests[row, tracks.SEGMENT], group * CHUNK_FRAMES
                chunks[at, COUNT], chunks[at, START], chunks[at, END], chunks[at, FIRST_ROW] = size, start, end, row
            chunks[at, END_ROW] = row + 1
    return chunks[:count], True


@helper
def _add(target: Array, source: Array) -> None:
    for i in range(len(target)):
        target[i] += source[i]


@kernel
def deal_chunks(chunks: Array, contents: Array, differenced: bool, requests: Array, out: Array) -> None:
    """Serve requests from ``contents``, (chunks, CHUNK_FRAMES, frame bytes), which has those that zstd held."""
    _, depth, frame_bytes = out.shape
    for i in range(len(chunks)):
        chunk, frames, n_ready = chunks[i], contents[i], 1
        plain = chunk[END] - chunk[START] == chunk[COUNT] * frame_bytes
        for row in range(chunk[FIRST_ROW], chunk[END_ROW]):
            first = requests[row, tracks.FIRST] - chunk[FIRST]
            start, stop = max(first, 0), min(first + depth, chunk[COUNT])
            at, size = (requests[row, tracks.SLOT] * depth + start - first) * frame_bytes, (stop - start) * frame_bytes
            if plain:
                track = bytes_at(requests[row, tracks.ADDRESS], chunk[END])
                copy_bytes(out, at, track, chunk[START] + start * frame_bytes, size)
                continue
            while differenced and n_ready < stop:
                _add(frames[n_ready], frames[n_ready - 1])
                n_ready += 1
            copy_bytes(out, at, frames, start * frame_bytes, size)
