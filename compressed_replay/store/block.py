"""The open segments: one for each stream, written in step and closed together."""

import functools

import numpy as np

from ..coding.memory import Array
from ..coding.records import pack_records
from ..coding.stacks import share_frames
from .clip import Clip, relinked
from .field import Field
from .schema import Schema
from .segment import Segment

_BYTE = np.dtype(np.uint8)

Pair = tuple[Array, Array | None]  # Observations and any next observations, (streams, *shape) each.


def _as_bytes(observations: Array) -> tuple[Array, int]:
    """Observations as uint8 (streams, bytes), and the length of their first axis if memory has it last."""
    channels = 1
    if not observations.flags.carray:  # Read-only arrays too: numba would compile the kernel again for them.
        # VecTransposeImage gives such views, and numpy takes far longer to reorder them than a kernel.
        moved = observations.transpose(_channels_last(observations.ndim))
        observations, channels = (moved, moved.shape[-1]) if moved.flags.carray else (observations.copy(), 1)
    flat = observations.reshape(len(observations), -1)
    return flat if flat.dtype is _BYTE else flat.view(_BYTE), channels


@functools.cache
def _channels_last(n_axes: int) -> tuple[int, ...]:
    return (0, *range(2, n_axes), 1)[:n_axes]


class OpenField:
    """A field's tracks in a block."""

    def __init__(self, field: Field, n_streams: int) -> None:
        self.field = field
        self.format, self.writer = field.open(n_streams)
        layout = self.format.layout
        self._last_stacks = np.zeros((n_streams, layout.depth, layout.frame_bytes), np.uint8)
        self._n_frames = np.zeros(n_streams, np.int64)
        self._settled_bytes = self._settled_frames = 0
        self._codebook = field.codebook

    def append(self, pair: Pair, step: int, links: Array) -> bool:
        """Write a step's new frames. Return whether any array grew."""
        layout, (before, after) = self.format.layout, pair
        if after is None:  # Each record has one frame, so its link stays 0.
            self._n_frames += 1
            return self.writer.append(_as_bytes(before.copy())[0], np.arange(len(links)))
        most = 2 * layout.depth * len(links)
        frames, streams = np.empty((most, layout.frame_bytes), np.uint8), np.empty(most, np.int64)
        (first, channels), (second, next_channels) = _as_bytes(before), _as_bytes(after)
        count, misses = share_frames(
            first,
            channels,
            second,
            next_channels,
            layout.dtype.itemsize,
            layout.outer,
            self._last_stacks,
            self._n_frames,
            step,
            links,
            frames,
            streams,
        )
        if misses:
            self.field.count_miss(misses / len(links), before, after)
        self.field.n_watched += 1
        return self.writer.append(frames, streams[:count])

    def extend(self, frames: Array) -> None:
        """Write whole stacks' frames to the only stream."""
        self.writer.append(frames, np.zeros(len(frames), np.int64))
        self._last_stacks[0] = frames[-self.format.layout.depth :]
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
        return self.writer.nbytes + self._last_stacks.nbytes + self._n_frames.nbytes


class Block:
    """Steps are staged past ``n_steps``, where readers do not look, and committed by counting them."""

    def __init__(
        self, first_step: int, most_steps: int, fields: list[Field], n_streams: int, record_bytes: int
    ) -> None:
        self.first_step, self.most_steps = first_step, most_steps
        self.n_steps = self.n_begun = 0
        self.fields = [OpenField(field, n_streams) for field in fields]
        self.records = np.zeros((n_streams, 16, record_bytes), np.uint8)

    def append(self, pairs: list[Pair], records: Array, links: list[Array]) -> bool:
        """Add a step of every stream. ``links`` are views into ``records``. Return whether any array grew."""
        step, grew = self.n_steps, False
        self.n_begun = step + 1
        for number, field in enumerate(self.fields):
            grew |= field.append(pairs[number], step, links[number])
        if step == self.records.shape[1]:
            self._grow(step + 1)
            grew = True
        self.records[:, step] = records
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
