"""Reading a store as it stands at one moment."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..arrays import Array
from ..codecs.base import Track
from ..kernels import tracks
from . import lookup
from .block import Block
from .layout import Layout
from .schema import Schema
from .segment import Format, Shelf, table_row

NOWHERE = np.zeros((0, 2), np.int64)


class Reader:
    """Holds the table of all segments, open ones last, and keeps alive all that its addresses point at.

    Use it under the store's lock. Places are as in ``coding.lookup``.
    """

    def __init__(self, schema: Schema, shelf: Shelf, block: Block | None) -> None:
        self._schema, self.shelf, self._block = schema, shelf, block
        n_open, n_fields = len(block.records) if block else 0, len(schema.fields)
        self._tracks: list[list[Track]] = [
            [segment.tracks[field] for segment in shelf.segments] for field in range(n_fields)
        ]
        formats = [*shelf.live_frames, *[field.format for field in (block.fields if block else [])]]
        self._formats = {id(format_): format_ for format_ in formats}
        columns = lookup.FIELDS + 2 * n_fields
        rows = bytearray().join([*[segment.row for segment in shelf.segments], bytes(8 * columns * n_open)])
        self.table = np.frombuffer(rows, np.int64).reshape(-1, columns)
        self._open_rows = self.table[len(shelf.segments) :]
        self._open_counts = self._open_rows[:, lookup.COUNT]
        self._open_arrays: list[Array] = []
        self.catch_up(shelf, block)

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

    def catch_up(self, shelf: Shelf, block: Block | None) -> bool:
        """Take in the steps added since, if nothing else has changed. Return whether that was so."""
        if shelf is not self.shelf or block is not self._block:
            return False
        if block:
            arrays = [block.records, *[field.writer.tracks for field in block.fields]]
            if list(map(id, arrays)) != list(map(id, self._open_arrays)):
                self._point_at(block, arrays)
                self._open_arrays = arrays
            self._open_counts.fill(block.n_steps)
        return True

    def _point_at(self, block: Block, arrays: list[Array]) -> None:
        formats = [field.format for field in block.fields]
        rows = [
            table_row(stream, block.first_step, 0, records, formats, open_tracks)
            for stream, (records, *open_tracks) in enumerate(zip(*arrays, strict=True))
        ]
        self._open_rows[:] = np.frombuffer(b"".join(rows), np.int64).reshape(len(rows), -1)
        for field_tracks, open_tracks in zip(self._tracks, arrays[1:], strict=True):
            field_tracks[len(self.shelf.segments) :] = open_tracks

    def follow(self, places: Array, length: int) -> Array:
        return lookup.follow(self.table, places, length)

    def records(self, places: Array) -> Array:
        """uint8 (n, record bytes); see ``Schema.structured``."""
        return lookup.gather_records(self.table, places, self._schema.columns, self._schema.record.itemsize)

    def requests(self, field: int, places: Array, records: Array, next_places: Array, next_records: Array) -> Array:
        """What ``observations`` asks of the decoders. Places that are nowhere have no request."""
        link_at = self._schema.link_offsets[field]
        return lookup.request_stacks(self.table, field, link_at, places, records, next_places, next_records)

    def observations(self, field: int, places: Array, records: Array, next_places: Array, next_records: Array) -> Array:
        """A new array of the observations at ``places``, then the next observations at ``next_places``."""
        shape, dtype = self._schema.fields[field]
        requests = self.requests(field, places, records, next_places, next_records)
        count = len(places) + len(next_places)
        out = (np.empty if len(requests) == count else np.zeros)((count, self._schema.field_bytes[field]), np.uint8)
        for format_, own in self._by_format(requests):
            format_.read(own, self._tracks[field], out)
        return out.view(dtype).reshape(count, *shape)

    def common_layout(self, requests: Array) -> Layout | None:
        layouts = {format_.layout for format_, _ in self._by_format(requests)}
        return layouts.pop() if len(layouts) == 1 else None

    def read_frames(self, field: int, requests: Array, out: Array) -> None:
        """Serve requests for single frames into ``out``, uint8 (slots, frame bytes)."""
        for format_, own in self._by_format(requests):
            format_.decoder.read(own, self._tracks[field], out[:, None])

    def _by_format(self, requests: Array) -> Sequence[tuple[Format, Array]]:
        if len(self._formats) == 1:
            return [(format_, requests) for format_ in self._formats.values()]
        keys = requests[:, tracks.FORMAT]
        present = set(keys.tolist())
        return [(self._formats[key], requests[keys == key] if len(present) > 1 else requests) for key in present]
