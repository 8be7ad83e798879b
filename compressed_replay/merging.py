"""What it takes to append one store's steps to another."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .arrays import Array
from .policy.chooser import format_of
from .storage import table
from .storage.pages import Format, Segment, split_parts
from .storage.progress import OLDEST
from .storage.schema import Schema
from .storage.store import Store
from .storage.tensors import copied


class Piece(NamedTuple):
    """The steps that can be read of one segment."""

    stream: int
    steps: range
    segment: Segment | None  # None unless it is closed, whole and exact.

    def ids(self, n_streams: int) -> Array:
        return np.arange(self.steps.start, self.steps.stop) * n_streams + self.stream

    def last_id(self, n_streams: int) -> int:
        return self.steps[-1] * n_streams + self.stream


def check_fit(target: Schema, source: Schema) -> None:
    """Refuse steps that have other fields."""
    ours, theirs = (
        {name: (*field.spec, field.bfloat16) for name, field in schema.fields.items()} for schema in (target, source)
    )
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            here, there = (f"{each[name][1]} {each[name][0]}" if name in each else "missing" for each in (ours, theirs))
            raise ValueError(f"Cannot extend: the field {name!r} is {here} here, but {there} in the other replay.")
    if not target.keeps_ends and set(target.end_names) != set(source.end_names):
        raise ValueError(f"Cannot extend: episodes end by the fields {target.end_names} here, but not in the other.")


def are_alike(target: Schema, source: Schema) -> bool:
    """Whether the segments of one can serve the other as they are."""
    return list(target.fields.items()) == list(source.fields.items()) and target.end_names == source.end_names


def runs_of(store: Store) -> list[list[Piece]]:
    """Stream by stream, each run of steps that has no gap."""
    runs: list[list[Piece]] = []
    for piece in sorted(_pieces_of(store), key=lambda piece: piece.stream):
        if runs and (runs[-1][-1].stream, runs[-1][-1].steps.stop) == (piece.stream, piece.steps.start):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs


def _pieces_of(store: Store) -> Iterator[Piece]:
    reader, oldest = store.reader(), store.contents.progress.steps[OLDEST].tolist()
    segments: list[Segment | None] = []
    for page in store.pages:
        tracks = [page.track_list(number) for number in range(len(page.formats))]
        is_exact = all(format_.codec.exact for format_ in page.formats)
        for row, records in enumerate(split_parts((page.records, page.rows[:, table.RECORD_BYTES]))):
            sources = [(format_, own[row]) for format_, own in zip(page.formats, tracks, strict=True)]
            segments.append(Segment(int(page.rows[row, table.COUNT]), records, sources) if is_exact else None)
    spans = zip(reader.table[:, :2].tolist(), reader.counts().tolist(), strict=True)
    for row, ((stream, first), count) in enumerate(spans):
        if steps := range(max(first, oldest[stream]), first + count):
            yield Piece(stream, steps, segments[row] if row < len(segments) and len(steps) == count else None)


class Copier:
    """Makes segments independent of their store. What lies in a mapped file never changes, and stays there."""

    def __init__(self, is_mapped: bool) -> None:
        self._is_mapped = is_mapped
        self._formats: dict[Format, Format] = {}

    def copy(self, segment: Segment) -> Segment:
        sources = [(self._format(format_), self._array(track)) for format_, track in segment.sources]
        return Segment(segment.n_steps, self._array(segment.records), sources)

    def _array(self, array: Array) -> Array:
        return array if self._is_mapped else array.copy()

    def _format(self, format_: Format) -> Format:
        if format_ not in self._formats:
            layout, codec = format_.layout, format_.codec
            if codec.learns and not self._is_mapped:
                codec = codec.for_reading(layout, copied(codec.state()))
            self._formats[format_] = format_of(layout, codec)
        return self._formats[format_]
