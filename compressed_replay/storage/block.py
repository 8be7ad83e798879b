"""The open segments: one for each stream, written in step and closed together."""

import functools
import math

import numpy as np

from ..arrays import Array
from .clip import Clip, relinked
from .field import Field
from .records import pack_records
from .schema import Schema, Staging
from .segment import Segment
from .stacks import share_frames

_BYTE = np.dtype(np.uint8)
_SMALL_STEP_BYTES = 2048

Pair = tuple[Array, Array | None]  # Observations and any next observations, (streams, *shape) each.


@functools.lru_cache(256)
def _channels(shape: tuple[int, ...], itemsize: int, *all_strides: tuple[int, ...]) -> int:
    """For observations in C order, 1. If memory has their first axis last, its length. Otherwise 0."""
    in_order = list(range(len(shape)))
    for axes in in_order, [0, *in_order[2:], *in_order[1:2]]:
        wanted = {axis: itemsize * math.prod(shape[later] for later in axes[i + 1 :]) for i, axis in enumerate(axes)}
        if all(shape[axis] == 1 or strides[axis] == wanted[axis] for strides in all_strides for axis in axes):
            return 1 if axes is in_order else shape[1]
    return 0


def _as_bytes(before: Array, after: Array) -> tuple[Array, Array, int]:
    """Both as flat uint8, in the order of their memory if ``share_frames`` takes that, and its ``channels``."""
    # VecTransposeImage gives channels last, and numpy takes far longer to reorder them than a kernel.
    channels = _channels(before.shape, before.itemsize, before.strides, after.strides)
    if channels and before.flags.writeable and after.flags.writeable:  # Else numba would compile the kernel again.
        before, after = before.ravel("K"), after.ravel("K")
    else:
        before, after, channels = before.flatten(), after.flatten(), 1
    return (before, after, channels) if before.dtype is _BYTE else (before.view(_BYTE), after.view(_BYTE), channels)


class OpenField:
    """A field's tracks in a block."""

    def __init__(self, field: Field, n_streams: int) -> None:
        self.field = field
        self.format, self.writer = field.open(n_streams)
        layout = self.format.layout
        self._itemsize, self._outer = layout.dtype.itemsize, layout.outer
        self._last_stacks = np.empty((n_streams, layout.depth, layout.frame_bytes), _BYTE)
        self._last_channels = 0  # The order of their memory, as ``_channels`` gives it.
        self._n_frames = np.zeros(n_streams, np.int64)
        self._settled_bytes = self._settled_frames = 0
        self._codebook = field.codebook
        self._streams = np.empty(2 * layout.depth * n_streams, np.int64)
        self._room_shape = len(self._streams), layout.frame_bytes
        # Small observations are copied sooner than they are examined, and keep their room for new frames.
        self._small: tuple[Array, ...] = ()
        if self._last_stacks.nbytes <= _SMALL_STEP_BYTES:
            pair = np.empty((2, n_streams, *layout.shape), layout.dtype)
            self._small = *pair, *pair.reshape(2, -1).view(_BYTE), np.empty(self._room_shape, _BYTE)

    def append(self, pair: Pair, step: int, links: Array) -> bool:
        """Write a step's new frames. Return whether any array grew."""
        before, after = pair
        if after is None:  # Each record has one frame, so its link stays 0.
            self._n_frames += 1
            return self.writer.append(before.flatten().view(_BYTE).reshape(len(links), -1), np.arange(len(links)))
        if self._small:
            own_before, own_after, first, second, frames = self._small
            own_before[...], own_after[...], channels = before, after, 1
        else:
            (first, second, channels), frames = _as_bytes(before, after), np.empty(self._room_shape, _BYTE)
        count, misses = share_frames(
            first,
            second,
            channels,
            self._itemsize,
            self._outer,
            self._last_stacks,
            channels == self._last_channels,
            self._n_frames,
            step,
            links,
            frames,
            self._streams,
        )
        self._last_channels = channels
        if misses:
            self.field.count_miss(misses / len(links), before, after)
        self.field.n_watched += 1
        return self.writer.append(frames, self._streams[:count])

    def extend(self, frames: Array) -> None:
        """Write whole stacks' frames to the only stream."""
        self.writer.append(frames, np.zeros(len(frames), np.int64))
        self._last_channels = 0
        self._n_frames += len(frames)

    def review(self, n_steps: int) -> None:
        """Let the field reconsider its format."""
        field, tracks = self.field, self.writer.tracks
        spent, frames = int(self.writer.coded_bytes().sum()), self.n_frames
        learned = self._codebook.take_new_bytes() if self._codebook else 0
        if self.format is field.format:
            field.track_size = tracks.shape[1] * 7 // 8  # A little less, so that it can also fall.
            recent = tracks[n_steps % len(tracks)]
            field.settle(spent - self._settled_bytes + learned, frames - self._settled_frames, recent)
        self._settled_bytes, self._settled_frames = spent, frames

    @property
    def n_frames(self) -> int:
        return int(self._n_frames.sum())

    @property
    def nbytes(self) -> int:
        scratch = self._streams.nbytes + (4 * self._last_stacks.nbytes if self._small else 0)
        return self.writer.nbytes + self._last_stacks.nbytes + self._n_frames.nbytes + scratch


class Block:
    """Steps are staged past ``n_steps``, where readers do not look, and committed by counting them."""

    def __init__(
        self, first_step: int, most_steps: int, fields: list[Field], n_streams: int, record_bytes: int, room: int = 0
    ) -> None:
        """:param room: the steps to make room for at once."""
        self.first_step, self.most_steps = first_step, most_steps
        self.n_steps = self.n_begun = 0
        self.fields = [OpenField(field, n_streams) for field in fields]
        self.records = np.zeros((n_streams, max(room, 16), record_bytes), np.uint8)

    def append(self, pairs: list[Pair], staging: Staging) -> bool:
        """Add a step of every stream. Return whether any array grew."""
        step, grew = self.n_steps, False
        self.n_begun = step + 1
        for number, field in enumerate(self.fields):
            grew |= field.append(pairs[number], step, staging.links[number])
        if step == self.records.shape[1]:
            self._grow(step + 1)
            grew = True
        self.records[:, step] = staging.records
        self.n_steps = step + 1
        return grew or step == 0

    def extend(self, schema: Schema, clip: Clip) -> bool:
        """Add a clip in the fields' own layouts to the only stream. Return that arrays may have grown."""
        first, self.n_begun = self.n_steps, self.n_steps + len(clip.records)
        if self.n_begun > self.records.shape[1]:
            self._grow(self.n_begun)
        frames_before = [field.n_frames for field in self.fields]
        self.records[0, first : self.n_begun] = relinked(schema, clip.records, first, frames_before)
        for field, frames in zip(self.fields, clip.frames, strict=True):
            field.extend(frames)
        self.n_steps = self.n_begun
        return True

    def _grow(self, n_steps: int) -> None:
        n_streams, length, size = self.records.shape
        more = np.zeros((n_streams, max(length // 2, 16, n_steps - length), size), np.uint8)
        self.records = np.concatenate([self.records, more], axis=1)

    @property
    def can_continue(self) -> bool:
        """False once it is long enough, a step was interrupted, or a field has changed its format."""
        for field in self.fields:
            if field.format is not field.field.format:
                return False
        return self.n_begun == self.n_steps < self.most_steps

    def segment_bytes(self) -> int:
        """The size of the largest open segment, with its records at a quarter of their unpacked size."""
        track_bytes = sum(int(field.writer.coded_bytes().max()) for field in self.fields)
        return track_bytes + self.n_steps * self.records.shape[2] // 4

    @property
    def n_frames(self) -> int:
        return sum(field.n_frames for field in self.fields)

    def segments(self, columns: Array) -> list[Segment]:
        """Closed copies of the open segments."""
        return [
            Segment.of(
                stream,
                self.first_step,
                self.n_steps,
                pack_records(records[: self.n_steps], columns).tobytes(),
                [field.format for field in self.fields],
                [field.writer.finish(stream) for field in self.fields],
            )
            for stream, records in enumerate(self.records if self.n_steps else [])
        ]

    @property
    def nbytes(self) -> int:
        return self.records.nbytes + sum(field.nbytes for field in self.fields)
