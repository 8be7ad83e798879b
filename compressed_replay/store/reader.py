"""Reading a store as it stands at one moment."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..codecs.base import Track
from ..coding import lookup, tracks
from ..coding.memory import Array
from .block import Block
from .schema import Schema
from .segment import Format, Shelf, table_row

NOWHERE = np.zeros((0, 2), np.int64)


class Reader:
    """Holds the table of all segments, open ones last, and keeps alive all that its addresses point at.

    Use it under the store's lock. Places are as in ``coding.lookup``.
    """

    def __init__(self, schema: Schema, shelf: Shelf, block: Block | None) -> None:
        self._schema, self.shelf, self._block = schema, shelf, block
        rows = [segment.row for segment in shelf.segments]
        self._tracks: list[list[Track]] = [
            [segment.tracks[field] for segment in shelf.segments] for field in range(len(schema.fields))
        ]
        self._formats: dict[int, Format] = {id(format_): format_ for format_ in shelf.live_frames}
        self._open_arrays = self._arrays_of(block)
        if block:
            formats = [field.format for field in block.fields]
            self._formats.update((id(format_), format_) for format_ in formats)
            for stream, (records, *open_tracks) in enumerate(zip(*self._open_arrays, strict=True)):
                rows.append(table_row(stream, block.first_step, 0, records, formats, open_tracks))
                for field_tracks, track in zip(self._tracks, open_tracks, strict=True):
                    field_tracks.append(track)
        columns = lookup.FIELDS + 2 * len(schema.fields)
        self.table = np.frombuffer(bytearray().join(rows), np.int64).reshape(len(rows), columns)
        self._open_counts = self.table[len(shelf.segments) :, lookup.COUNT]

    @cached_property
    def _blocks(self) -> tuple[Array, Array]:
        first_rows = np.flatnonzero(np.diff(self.table[:, lookup.FIRST_STEP], prepend=-1))
        counts = self.table[:, lookup.COUNT]
        return np.append(first_rows, len(counts)), (np.cumsum(counts) - counts)[first_rows]

    @property
    def n_transitions(self) -> int:
        """All that are held, which in a ring includes some that have left it."""
        return self.shelf.n_transitions + (len(self._open_counts) * self._block.n_steps if self._block else 0)

    def locate(self, positions: Array) -> Array:
        """Places of positions in the list of all transitions held, oldest first."""
        return lookup.locate_in_list(*self._blocks, positions, self.n_transitions)

    @staticmethod
    def _arrays_of(block: Block | None) -> list[Array]:
        return [block.records, *[field.writer.tracks for field in block.fields]] if block else []

    def catch_up(self, shelf: Shelf, block: Block | None) -> bool:
        """Take in the steps added since, if nothing else has changed. Return whether that was so."""
        if shelf is not self.shelf or block is not self._block:
            return False
        if block:
            if list(map(id, self._arrays_of(block))) != list(map(id, self._open_arrays)):
                return False
            self._open_counts.fill(block.n_steps)
        return True

    def follow(self, places: Array, length: int) -> Array:
        return lookup.follow(self.table, places, length)

    def records(self, places: Array) -> Array:
        """uint8 (n, record bytes); see ``Schema.structured``."""
        return lookup.gather_records(self.table, places, self._schema.columns, self._schema.record.itemsize)

    def observations(self, field: int, places: Array, records: Array, next_places: Array, next_records: Array) -> Array:
        """A new array of the observations at ``places``, then the next observations at ``next_places``."""
        shape, dtype = self._schema.fields[field]
        requests = lookup.request_stacks(
            self.table, field, self._schema.link_offsets[field], places, records, next_places, next_records
        )
        count = len(places) + len(next_places)
        out = (np.empty if len(requests) == count else np.zeros)((count, self._schema.field_bytes[field]), np.uint8)
        for format_, own in self._by_format(requests):
            format_.read(own, self._tracks[field], out)
        return out.view(dtype).reshape(count, *shape)

    def _by_format(self, requests: Array) -> Sequence[tuple[Format, Array]]:
        if len(self._formats) == 1:
            return [(format_, requests) for format_ in self._formats.values()]
        keys = requests[:, tracks.FORMAT]
        present = set(keys.tolist())
        return [(self._formats[key], requests[keys == key] if len(present) > 1 else requests) for key in present]
