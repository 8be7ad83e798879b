"""Clips: runs of one stream's steps on their way from an env to a store."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..codecs.layout import Layout
from .pages import Source
from .schema import Schema
from .staging import Pair


class Clip(NamedTuple):
    """Its records link to its own frames, which include the earlier ones of the first stack."""

    records: Array  # uint8, (steps, record bytes).
    layouts: list[Layout]  # One for each field,
    frames: list[Array]  # as here: uint8, (frames, frame bytes).

    def images(self, field: int = 0) -> Array:
        """A view of a field's frames in their own shape and dtype."""
        layout = self.layouts[field]
        return self.frames[field].view(layout.dtype).reshape(-1, *layout.frame_shape)

    def pairs(self, schema: Schema) -> Iterator[list[Pair]]:
        """For each step, each field's observation and next observation, as (1, *shape)."""
        records = schema.structured(self.records)
        for step, record in enumerate(records):
            yield [
                (self._stack(field, step + record[name][0]), self._stack(field, step + record[name][1]))
                for field, name in enumerate(schema.link_names)
            ]

    def _stack(self, field: int, first: int) -> Array:
        layout = self.layouts[field]
        return np.concatenate(self.images(field)[first : first + layout.depth], layout.axis)[None]


class CodedClip(NamedTuple):
    """A clip whose frames are still on tracks."""

    records: Array
    sources: list[Source]

    def decoded(self) -> Clip:
        frames = [format_.codec.decode(track) for format_, track in self.sources]
        return Clip(self.records, [format_.layout for format_, _ in self.sources], frames)


def relinked(schema: Schema, records: Array, steps_before: int, frames_before: list[int]) -> Array:
    """A copy of a clip's records for a segment in which so many steps, and frames of each field, come first."""
    records = records.copy()
    for name, count in zip(schema.link_names, frames_before, strict=True):
        schema.structured(records)[name] += count - steps_before
    return records


def joined(schema: Schema, clips: list[tuple[Array, int]], source: Source) -> CodedClip:
    """One clip of several with a single field, given as records and numbers of frames, that share a track."""
    parts, steps, frames = [], 0, 0
    for records, count in clips:
        parts.append(relinked(schema, records, steps, [frames]))
        steps, frames = steps + len(records), frames + count
    return CodedClip(np.concatenate(parts), [source])
