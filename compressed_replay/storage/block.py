"""The open segments: one for each stream. Each grows at its own pace, and all close together."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..arrays import Array
from ..codecs.base import Writer
from ..kernels.jit import lean_kernel
from ..kernels.memory import address_of, copy_bytes
from . import stacks, table
from .clip import Clip, relinked
from .pages import Format, Page
from .progress import CLOCK, NEXT, Progress, count_step
from .records import pack_records
from .schema import Schema
from .staging import Pair, Staging

_BYTE = np.dtype(np.uint8)
_NOTHING = np.zeros(0, _BYTE)
_SMALL_STEP_BYTES = 2048

LEAF_STEPS, LEAF_BYTES = 32, 72  # A segment's priorities are leaves, each a float64 sum and a uint16 for each step.


def priority_bytes(n_steps: Array) -> Array:
    return 8 * -(-n_steps // LEAF_STEPS) + 2 * n_steps


@functools.lru_cache(256)
def _channels(shape: tuple[int, ...], itemsize: int, *all_strides: tuple[int, ...]) -> int:
    """For observations in C order, 1. If memory has their first axis last, its length. Otherwise 0."""
    in_order = list(range(len(shape)))
    for axes in in_order, [0, *in_order[2:], *in_order[1:2]]:
        wanted = {axis: itemsize * math.prod(shape[later] for later in axes[i + 1 :]) for i, axis in enumerate(axes)}
        if all(shape[axis] == 1 or strides[axis] == wanted[axis] for strides in all_strides for axis in axes):
            return 1 if axes is in_order else shape[1]
    return 0


def _as_bytes(values: Array, twins: Array | None) -> tuple[Array, Array, int]:
    """Both as flat uint8, in the order of their memory if ``share_frames`` takes that, and its ``channels``."""
    # VecTransposeImage gives channels last, and numpy takes far longer to reorder them than a kernel.
    other = values if twins is None else twins
    channels = _channels(values.shape, values.itemsize, values.strides, other.strides)
    if channels and values.flags.writeable and other.flags.writeable:  # Else numba would compile the kernel again.
        first, second = values.ravel("K"), _NOTHING if twins is None else twins.ravel("K")
    else:
        first, second, channels = values.flatten(), _NOTHING if twins is None else twins.flatten(), 1
    return (first, second, channels) if first.dtype is _BYTE else (first.view(_BYTE), second.view(_BYTE), channels)


class OpenTracks:
    """A coded field's tracks in a block."""

    def __init__(self, format_: Format, writer: Writer) -> None:
        self.format, self.writer = format_, writer
        self.n_missed = 0  # Of the last steps added, those that shared no frame with the stack before.
        layout, n_streams = format_.layout, len(writer.tracks)
        self._itemsize, self._outer = layout.dtype.itemsize, layout.outer
        self._last_stacks = np.zeros((n_streams, layout.depth, layout.frame_bytes), _BYTE)
        self._counts = np.zeros((n_streams, 3), np.int64)
        self._frame_streams = np.empty(2 * layout.depth * n_streams, np.int64)
        self._room_shape = len(self._frame_streams) + 2 * layout.depth, layout.frame_bytes
        # Small observations are copied sooner than they are examined, and keep their room for new frames.
        self._small: tuple[Array, ...] = ()
        if self._last_stacks.nbytes <= _SMALL_STEP_BYTES:
            pair = np.empty((2, n_streams, *layout.shape), layout.dtype)
            self._small = *pair, *pair.reshape(2, -1).view(_BYTE), np.empty(self._room_shape, _BYTE)

    def append(self, pair: Pair, streams: Array, links: Array, repeats: bool) -> bool:
        """Write a step's new frames. Return whether any array grew."""
        values, twins = pair
        if self._small and twins is not None and len(streams) == len(self._counts):
            own_values, own_twins, first, second, frames = self._small
            own_values[...], own_twins[...], channels = values, twins, 1
        else:
            (first, second, channels), frames = _as_bytes(values, twins), np.empty(self._room_shape, _BYTE)
        count, self.n_missed = stacks.share_frames(
            first,
            second,
            channels,
            self._itemsize,
            self._outer,
            repeats,
            streams,
            self._last_stacks,
            self._counts,
            links,
            frames,
            self._frame_streams,
        )
        return self.writer.append(frames, self._frame_streams[:count])

    def extend(self, frames: Array, n_steps: int) -> None:
        """Write the frames of some steps to the only stream."""
        self.writer.append(frames, np.zeros(len(frames), np.int64))
        self._counts[0] += len(frames), n_steps, 0
        self._counts[0, stacks.LAST_CHANNELS] = 0

    def memory(self) -> list[Array]:
        """What it remembers between steps, to be saved and filled in again."""
        return [self._last_stacks, self._counts]

    @property
    def n_frames(self) -> int:
        return int(self._counts[:, stacks.N_FRAMES].sum())

    @property
    def nbytes(self) -> int:
        scratch = self._frame_streams.nbytes + (
            2 * self._last_stacks.nbytes + self._small[-1].nbytes if self._small else 0
        )
        return self.writer.nbytes + self._last_stacks.nbytes + self._counts.nbytes + scratch


class Block:
    """A step is written where readers do not look yet, and then committed by the kernel that counts it.

    :param room: the steps of each stream to make room for at once.
    """

    def __init__(
        self, schema: Schema, progress: Progress, fields: list[OpenTracks], room: int, prioritized: bool = False
    ) -> None:
        self._schema, self._progress, self.fields = schema, progress, fields
        self._first_steps = progress.steps[NEXT].copy()
        self.opened_at = self.clock = progress.clock
        self.longest = 0  # The steps of its longest segment.
        self.is_sound = True  # It takes no more steps once one was interrupted, or it has begun to close.
        self.records = np.zeros((progress.n_streams, 0, schema.record.itemsize), _BYTE)
        self.priorities = np.zeros((progress.n_streams, 0), _BYTE) if prioritized else None
        self._grow(room)

    @property
    def lengths(self) -> Array:
        return self._progress.steps[NEXT] - self._first_steps

    def append(self, pairs: list[Pair], staging: Staging, streams: Array, ids: Array) -> bool:
        """Add a step of some streams, and put their ids into ``ids``. Return whether any array grew."""
        self.is_sound, grew = False, self.longest == 0
        for number, field in enumerate(self.fields):
            grew |= field.append(pairs[number], streams, staging.links[number], self._schema.coded_repeats[number])
        if self.longest == self.records.shape[1]:
            self._grow(self.longest + 1)
            grew = True
        self._commit(staging.records, streams, ids)
        return grew

    def extend(self, clip: Clip) -> None:
        """Add a clip in the fields' own layouts to the only stream."""
        self.is_sound, count = False, len(clip.records)
        if self.longest + count > self.records.shape[1]:
            self._grow(self.longest + count)
        records = relinked(self._schema, clip.records, self.longest, [field.n_frames for field in self.fields])
        for field, frames in zip(self.fields, clip.frames, strict=True):
            field.extend(frames, count)
        self._commit(records, np.zeros(count, np.int64), np.empty(count, np.int64))

    def _commit(self, records: Array, streams: Array, ids: Array) -> None:
        progress = self._progress
        longest, self.clock = _commit(
            records, streams, self.records, self._first_steps, progress.steps, progress.totals, progress.arrivals, ids
        )
        if longest > self.longest:
            self.longest = longest
        self.is_sound = True

    def _grow(self, n_steps: int) -> None:
        room = self.records.shape[1]
        more = max(room // 2, 16, n_steps - room)
        if self.priorities is not None:
            size = LEAF_BYTES * -(-(room + more) // LEAF_STEPS)
            self.priorities = np.pad(self.priorities, ((0, 0), (0, size - self.priorities.shape[1])))
        records = np.zeros((len(self.records), room + more, self.records.shape[2]), _BYTE)
        records[:, :room] = self.records
        self.records = records

    def arrays(self) -> list[Array | None]:
        """Those that ``rows`` point into."""
        return [self.records, self.priorities, *[field.writer.tracks for field in self.fields]]

    def rows(self) -> Array:
        """Its part of the table."""
        n_streams, room, record_bytes = self.records.shape
        rows, streams = np.zeros((n_streams, table.width(len(self.fields))), np.int64), np.arange(n_streams)
        rows[:, table.STREAM], rows[:, table.FIRST_STEP] = streams, self._first_steps
        rows[:, table.COUNT], rows[:, table.RECORD_BYTES] = room, -record_bytes
        track_columns = map(table.track_column, range(len(self.fields)))
        for column, array in zip([table.RECORDS, table.PRIORITIES, *track_columns], self.arrays(), strict=True):
            if array is not None:
                rows[:, column] = address_of(array) + streams * array[0].nbytes
        for number, field in enumerate(self.fields):
            rows[:, table.track_column(number) + 1] = id(field.format)
        return rows

    def segment_bytes(self) -> int:
        """The size of the largest open segment, with small records at a quarter of their unpacked size."""
        track_bytes, record_bytes = (
            sum(int(field.writer.coded_bytes().max()) for field in self.fields),
            self.records.shape[2],
        )
        return track_bytes + self.longest * max(record_bytes // 4, record_bytes - 64)

    def pages(self, most_steps: int, most_bytes: int) -> list[Page]:
        """Closed copies of the segments. As many share a page as keep it within both limits."""
        self.is_sound, lengths = False, self.lengths
        streams, duration = np.flatnonzero(lengths), int(lengths.sum())
        if duration == 0:
            return []
        track_sizes = [field.writer.finished_sizes() for field in self.fields]
        spans = np.stack([np.arange(len(lengths)), self._first_steps, lengths], axis=1)
        width = max(min(most_steps // int(lengths.max()), most_bytes // max(self.segment_bytes(), 1)), 1)
        return [
            self._page(duration, spans[streams[start : start + width]], track_sizes)
            for start in range(0, len(streams), width)
        ]

    def _page(self, duration: int, spans: Array, track_sizes: Sequence[Array]) -> Page:
        (_, room, record_bytes), streams, lengths = self.records.shape, spans[:, 0].copy(), spans[:, 2].copy()
        records = pack_records(self.records.reshape(-1, record_bytes), streams * room, lengths, self._schema.columns)
        priorities = None
        if self.priorities is not None:
            sizes = priority_bytes(lengths)
            priorities = self.priorities[streams][np.arange(self.priorities.shape[1]) < sizes[:, None]], sizes
        coded = [
            (field.format, (field.writer.finish(streams, sizes[streams]), sizes[streams]))
            for field, sizes in zip(self.fields, track_sizes, strict=True)
        ]
        return Page.of(self.opened_at, duration, spans, records, priorities, coded)

    @property
    def nbytes(self) -> int:
        """With its rows in a reader, but not its priorities."""
        row_bytes = 8 * len(self.records) * (table.width(len(self.fields)) + 3)
        return self.records.nbytes + row_bytes + sum(field.nbytes for field in self.fields)


@lean_kernel
def _commit(
    staged: Array,
    streams: Array,
    records: Array,
    first_steps: Array,
    steps: Array,
    totals: Array,
    arrivals: Array,
    ids: Array,
) -> tuple[int, int]:
    """Copy in the staged records and count their steps. Return the longest of their segments, and the clock."""
    _, room, size = records.shape
    longest = 0
    for i in range(len(streams)):
        offset = steps[NEXT, streams[i]] - first_steps[streams[i]]
        copy_bytes(records, (streams[i] * room + offset) * size, staged, i * size, size)
        ids[i] = count_step(steps, totals, arrivals, streams[i])
        longest = max(longest, offset + 1)
    return longest, totals[CLOCK]
