"""Append one store's steps to another: whole segments as they are where that can be, and else step by step."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array
from .policy.chooser import format_of
from .policy.manager import Manager
from .storage import table
from .storage.pages import Format, Segment, split_parts
from .storage.progress import OLDEST
from .storage.schema import Schema
from .storage.store import Store
from .storage.tensors import copied

_DECODED_BYTES = 4 << 20  # At a time.


class Piece(NamedTuple):
    """The steps that can be read of one segment."""

    stream: int
    steps: range
    segment: Segment | None  # None unless it is closed, whole and exact.


class Merger:
    """Building it makes every check, and changes nothing.

    :param read: gives the source's steps by their ids.
    :param is_mapped: whether the source lies in a file. Its arrays then never change, and need no copies.
    """

    def __init__(
        self, target: Manager, source: Store, read: Callable[[Array], dict[str, Any]], is_mapped: bool
    ) -> None:
        self._target, self._source, self._read, self._is_mapped = target, source, read, is_mapped
        ours, theirs = target.store.schema, source.schema
        _check_fit(ours, theirs)
        are_alike = list(ours.fields.items()) == list(theirs.fields.items()) and ours.end_names == theirs.end_names
        self._takes_segments = are_alike and target.takes_segments
        self._formats: dict[Format, Format] = {}
        self._runs = _runs_of(source)
        self._streams = np.unique([run[0].stream % target.store.n_streams for run in self._runs])
        last_ids = np.array([self._ids(run[-1])[-1] for run in self._runs])
        if len(source.reader().unfinished(last_ids)) or len(target.unfinished(self._streams)):
            target.refuse_to_cut()

    def merge(self) -> None:
        target = self._target
        target.end_episodes(self._streams)
        for run in self._runs:
            stream = run[0].stream % target.store.n_streams
            try:
                for are_whole, pieces in itertools.groupby(run, self._is_taken_whole):
                    if are_whole:
                        target.append_segments([self._own(piece.segment) for piece in pieces if piece.segment], stream)
                    else:
                        for piece in pieces:
                            self._add_decoded(self._ids(piece), np.array([stream]))
            finally:
                with suppress(ValueError):  # Only Ctrl-C can leave an episode that the target cannot end.
                    target.end_episodes(np.array([stream]))

    def _is_taken_whole(self, piece: Piece) -> bool:
        return self._takes_segments and piece.segment is not None

    def _ids(self, piece: Piece) -> Array:
        return np.arange(piece.steps.start, piece.steps.stop) * self._source.n_streams + piece.stream

    def _add_decoded(self, ids: Array, streams: Array) -> None:
        target, schema = self._target, self._target.store.schema
        size = max(_DECODED_BYTES // max(sum(field.nbytes for field in schema.fields.values()), 1), 1)
        for start in range(0, len(ids), size):
            batch = self._read(ids[start : start + size])
            ends = ~np.isin(batch["id"], self._source.reader().unfinished(batch["id"]))
            for name in schema.bfloat16_names:
                import torch

                batch[name] = torch.from_numpy(batch[name]).bfloat16()
            for i in range(len(ends)):
                step = {name: batch[name][i : i + 1] for name in schema.fields}
                pairs = target.staging.fill(step, ends[i : i + 1] if schema.keeps_ends else None, 1)
                target.add(pairs, streams, in_turn=target.store.n_streams == 1)

    def _own(self, segment: Segment) -> Segment:
        """One that later changes to the source leave as it is."""
        take: Callable[[Array], Array] = np.asarray if self._is_mapped else np.copy
        sources = [(self._own_format(format_), take(track)) for format_, track in segment.sources]
        return Segment(segment.n_steps, take(segment.records), sources)

    def _own_format(self, format_: Format) -> Format:
        if format_ not in self._formats:
            layout, codec = format_.layout, format_.codec
            if codec.learns and not self._is_mapped:
                codec = codec.for_reading(layout, copied(codec.state()))
            self._formats[format_] = format_of(layout, codec)
        return self._formats[format_]


def _check_fit(target: Schema, source: Schema) -> None:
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


def _runs_of(store: Store) -> list[list[Piece]]:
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
