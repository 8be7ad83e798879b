"""The pages of a saved replay, left where they lie. Nothing of a segment is read before it has been checked."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..arrays import Array, frozen
from ..checks import parsing, require
from ..codecs.base import Codec, check_track, n_frames
from ..codecs.layout import Layout
from ..kernels.memory import address_of
from . import table
from .pages import Format, Page, Pages, Parts
from .records import records_are_sound
from .schema import Schema
from .store import blank_priorities
from .tensors import StoredArray, as_stored


class StoredFormat(Format):
    """Its codec is checked and built when it is first used."""

    def __init__(self, layout: Layout, build: Callable[[], Codec]) -> None:
        self.layout, self._build = layout, build

    @functools.cached_property
    def codec(self) -> Codec:  # type: ignore[override]
        with parsing():
            return self._build()


class StoredParts(NamedTuple):
    """The records of all segments, or their tracks of one field."""

    data: StoredArray
    ends: Array  # Where each segment starts, and then where the last one ends.
    formats: Sequence[Format] = ()
    page_formats: Array = np.zeros(0, np.int64)  # Which of those each page has.

    @classmethod
    def of(cls, data: Array | StoredArray, sizes: Array) -> StoredParts:
        ends, stored = np.append(0, sizes.cumsum()), as_stored(data)
        sound = sizes.min(initial=0) >= 0 and sizes.max(initial=0) <= stored.unchecked.nbytes == ends[-1]
        require(sound and ends.min() == 0, "the sizes of segments do not add up")
        return cls(stored, ends)

    def bytes(self, first_row: int, end_row: int) -> Array:
        return self.data.bytes(self.ends.item(first_row), self.ends.item(end_row))


def check_track_of(track: Array, layout: Layout, n_steps: int) -> None:
    check_track(track)
    require(n_frames(track) <= 2 * layout.depth * (n_steps + 1), "a track is longer than its segment")


class StoredPages(Pages):
    """Building it takes no Python object for each page, and reads none of their bytes.

    So ``live_frames`` counts one frame a step.

    :param headings: (pages, 3), each one's number of segments, ``opened_at`` and ``duration``.
    :param parts: the records, and then each coded field's tracks.
    """

    def __init__(
        self, schema: Schema, headings: Array, spans: Array, parts: Sequence[StoredParts], prioritized: bool
    ) -> None:
        super().__init__()
        self._schema, self._headings, self._parts = schema, headings, parts
        self._first_rows = np.append(0, headings[:, 0].cumsum())
        self._page_of_row = np.arange(len(headings)).repeat(headings[:, 0])
        self._rows = rows = np.zeros((len(spans), table.width(len(parts) - 1)), np.int64)
        rows[:, :3], rows[:, table.RECORD_BYTES] = spans, np.diff(parts[0].ends)
        rows[:, table.RECORDS] = address_of(parts[0].data.unchecked) + parts[0].ends[:-1]
        for number, part in enumerate(parts[1:]):
            positions, column = part.page_formats[self._page_of_row], table.track_column(number)
            rows[:, column] = address_of(part.data.unchecked) + part.ends[:-1]
            rows[:, column + 1] = np.array([id(format_) for format_ in part.formats], np.int64)[positions]
            counts = np.bincount(positions, spans[:, table.COUNT], len(part.formats)).astype(np.int64)
            for format_, count in zip(part.formats, counts.tolist(), strict=True):
                if count:
                    self.live_frames[format_] += count
        self._priorities = blank_priorities(spans[:, table.COUNT]) if prioritized else None
        if self._priorities:
            data, sizes = self._priorities
            rows[:, table.PRIORITIES], self.sizes["priorities"] = address_of(data) + sizes.cumsum() - sizes, len(data)
        self.n_steps = int(spans[:, table.COUNT].sum())
        self.sizes.update(
            codes=sum(int(part.ends[-1]) for part in parts[1:]),
            metadata=int(parts[0].ends[-1]),
            indices=2 * rows.nbytes + (32 + 9 * len(parts)) * len(rows),
        )
        # The last column stands for every row that is nowhere or open.
        self._is_unchecked = np.ones((len(parts), len(rows) + 1), bool)
        self._is_unchecked[:, -1] = False
        self._n_unchecked = [len(rows)] * len(parts)

    def __len__(self) -> int:
        return len(self._headings)

    def __iter__(self) -> Iterator[Page]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, position: int) -> Page:  # type: ignore[override]
        return self.page(range(len(self))[position], frozen)

    def page(self, position: int, take: Callable[[Array], Array]) -> Page:
        """:param take: makes the page's own array of a view."""
        first, end = self._first_rows[position : position + 2].tolist()
        taken: list[Parts] = []
        for number, part in enumerate(self._parts):
            for row in range(first, end):
                self._check_row(number, row)
            taken.append((take(part.bytes(first, end)), np.diff(part.ends[first : end + 1])))
        formats = [part.formats[part.page_formats[position]] for part in self._parts[1:]]
        _, opened_at, duration = self._headings[position].tolist()
        spans = self._rows[first:end, :3]
        priorities = blank_priorities(spans[:, table.COUNT]) if self._priorities else None
        return Page.of(opened_at, duration, spans, taken[0], priorities, list(zip(formats, taken[1:], strict=True)))

    def row_bytes(self) -> list[bytes]:
        return [self._rows.tobytes()]

    def is_checked(self, part: int) -> bool:
        return self._n_unchecked[part] == 0

    def check(self, part: int, rows: Array) -> None:
        rows = np.minimum(rows, len(self._rows))
        if len(new := rows[self._is_unchecked[part, rows]]):
            for row in np.unique(new).tolist():
                self._check_row(part, row)

    def _check_row(self, number: int, row: int) -> None:
        """The file may come from anywhere, so beside its checksums, all that kernels trust is checked."""
        if not self._is_unchecked[number, row]:
            return
        part, n_steps = self._parts[number], self._rows.item(row, table.COUNT)
        data = part.bytes(row, row + 1)
        if number == 0:
            require(records_are_sound(data, n_steps, self._schema.columns), "a segment's records are cut")
        else:
            check_track_of(data, part.formats[part.page_formats[self._page_of_row[row]]].layout, n_steps)
        self._is_unchecked[number, row] = False
        self._n_unchecked[number] -= 1
