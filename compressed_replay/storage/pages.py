"""Closed steps. A *segment* is a run of one stream's steps, and a *page* is a few segments that closed together.

A segment holds a packed record of each step and, for each coded field, a track with every frame of its stacks.
So it needs no other segment. A page is what is recoded and dropped as one. Its segments lie one after another
in plain arrays of bytes, so that thousands of streams cost no more Python objects than a few.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..codecs.base import Codec, Track
from ..codecs.layout import Layout
from ..kernels import tracks
from ..kernels.memory import address_of
from . import table
from .stacks import join_frames

Parts = tuple[Array, Array]  # The bytes of some segments, one after another, and each one's number of them.

_OBJECT_BYTES, _ARRAY_BYTES = 400, 112  # Of the Python objects around a page, and around each of its arrays.


def joined_parts(parts: Sequence[Track]) -> Parts:
    return np.concatenate([np.frombuffer(part, np.uint8) for part in parts]), np.array([len(part) for part in parts])


def split_parts(parts: Parts) -> list[Array]:
    data, sizes = parts
    return [data[start:stop] for start, stop in itertools.pairwise([0, *sizes.cumsum().tolist()])]


class Format:
    """All that is needed to read a track as observations. It lives as long as a page names it."""

    def __init__(self, layout: Layout, codec: Codec) -> None:
        self.layout, self.codec = layout, codec

    def read(self, requests: Array, out: Array) -> None:
        """Serve requests into ``out``, uint8 (slots, observation bytes)."""
        layout = self.layout
        stacks = out.reshape(len(out), layout.depth, layout.frame_bytes)
        self.codec.read(requests, stacks)
        if layout.outer > 1:
            join_frames(stacks, requests[:, tracks.SLOT].copy(), layout.outer)


Source = tuple[Format, Track]  # A track, and how to read it.


class Segment(NamedTuple):
    """A closed one, by itself."""

    n_steps: int
    records: Array  # Packed.
    sources: list[Source]


class Page(NamedTuple):
    """Only values that are rewritten in place, and priorities, ever change."""

    opened_at: int  # By the clock.
    duration: int  # The steps of all the segments that were open with its own.
    n_steps: int
    row_bytes: bytes  # Its rows of the table.
    records: Array
    priorities: Array | None
    formats: tuple[Format, ...]  # One for each coded field,
    tracks: tuple[Array, ...]  # as here
    n_frames: tuple[int, ...]  # and here.

    @classmethod
    def of(
        cls,
        opened_at: int,
        duration: int,
        spans: Array,
        records: Parts,
        priorities: Parts | None,
        coded: Sequence[tuple[Format, Parts]],
    ) -> Page:
        """:param spans: (segments, 3), the stream, first step and number of steps of each."""
        rows = np.zeros((len(spans), table.width(len(coded))), np.int64)
        rows[:, :3], rows[:, table.RECORDS], rows[:, table.RECORD_BYTES] = spans, _addresses(records), records[1]
        if priorities:
            rows[:, table.PRIORITIES] = _addresses(priorities)
        for number, (format_, parts) in enumerate(coded):
            rows[:, table.track_column(number)] = _addresses(parts)
            rows[:, table.track_column(number) + 1] = id(format_)
        return cls(
            opened_at,
            duration,
            int(spans[:, 2].sum()),
            rows.tobytes(),
            records[0],
            priorities[0] if priorities else None,
            tuple(format_ for format_, _ in coded),
            tuple(parts[0] for _, parts in coded),
            tuple(table.count_frames(rows, number) for number in range(len(coded))),
        )

    @property
    def rows(self) -> Array:
        return np.frombuffer(self.row_bytes, np.int64).reshape(-1, table.width(len(self.formats)))

    @property
    def order(self) -> list[int]:
        """What pages are sorted by. It identifies one, also after it is recoded."""
        return [self.opened_at, int.from_bytes(self.row_bytes[:8], "little")]

    @property
    def overhead_bytes(self) -> int:
        """Of its Python objects, and of its rows here and in a reader, which adds three numbers to each."""
        n_rows = len(self.row_bytes) // (8 * table.width(len(self.formats)))
        n_arrays = 1 + len(self.tracks) + (self.priorities is not None)
        return _OBJECT_BYTES + _ARRAY_BYTES * n_arrays + 2 * len(self.row_bytes) + 24 * n_rows

    def sizes(self) -> dict[str, int]:
        return {
            "codes": sum(map(len, self.tracks)),
            "metadata": len(self.records),
            "indices": self.overhead_bytes,
            "priorities": 0 if self.priorities is None else len(self.priorities),
        }

    def track_parts(self, number: int) -> Parts:
        return self._parts(self.tracks[number], table.track_column(number))

    def track_list(self, number: int) -> list[Array]:
        return split_parts(self.track_parts(number))

    def changed(self, records: Parts | None = None, coded: Mapping[int, tuple[Format, Parts]] | None = None) -> Page:
        """A page with other records, or other tracks for some fields."""
        kept = {number: (format_, self.track_parts(number)) for number, format_ in enumerate(self.formats)}
        return self.of(
            self.opened_at,
            self.duration,
            self.rows[:, :3],
            records or self._parts(self.records, table.RECORDS),
            None if self.priorities is None else self._parts(self.priorities, table.PRIORITIES),
            list({**kept, **(coded or {})}.values()),
        )

    def overwritable(self) -> list[Array]:
        """The arrays in which values may be rewritten in place."""
        pairs = zip(self.formats, self.tracks, strict=True)
        return [self.records, *[data for format_, data in pairs if format_.codec.overwritable]]

    def copied(self) -> Page:
        """With copies of those arrays."""
        coded = {
            number: (format_, (self.tracks[number].copy(), self.track_parts(number)[1]))
            for number, format_ in enumerate(self.formats)
            if format_.codec.overwritable
        }
        return self.changed((self.records.copy(), self.rows[:, table.RECORD_BYTES]), coded)

    def _parts(self, data: Array, column: int) -> Parts:
        addresses = self.rows[:, column]
        return data, np.diff(addresses, append=addresses[0] + len(data))


def _addresses(parts: Parts) -> Array:
    data, sizes = parts
    return address_of(data) + sizes.cumsum() - sizes


class Pages(Sequence[Page]):
    """The closed pages, oldest first, with totals. It never changes, so one assignment commits a new one."""

    def __init__(self, pages: Iterable[Page] = ()) -> None:
        self._pages = tuple(pages)
        self.n_steps = 0
        self.live_frames: Counter[Format] = Counter()
        self.live_bytes: Counter[Format] = Counter()
        self.sizes: Counter[str] = Counter()
        for page in self._pages:
            self.n_steps += page.n_steps
            self.sizes.update(page.sizes())
            for format_, data, count in zip(page.formats, page.tracks, page.n_frames, strict=True):
                self.live_frames[format_] += count
                self.live_bytes[format_] += len(data)

    def __len__(self) -> int:
        return len(self._pages)

    def __getitem__(self, position: int) -> Page:  # type: ignore[override]
        return self._pages[position]

    def __iter__(self) -> Iterator[Page]:
        return iter(self._pages)

    def row_bytes(self) -> list[bytes]:
        """The table's rows, in any number of pieces."""
        return [page.row_bytes for page in self._pages]

    def is_checked(self, part: int) -> bool:
        """Whether all records (part 0), or all tracks of a coded field (its number plus 1), may be read."""
        return True

    def check(self, part: int, rows: Array) -> None:
        """Make that part of some rows safe to read, or raise. Rows that are open or nowhere are passed over."""

    def changed(self, changes: Mapping[int, Page | None], newest: Sequence[Page] = ()) -> Pages:
        """With the pages at some positions replaced or dropped, and others after them. Only those are counted."""
        gone = Pages(self._pages[position] for position in changes)
        result = Pages(filter(None, itertools.chain(changes.values(), newest)))
        kept: list[Page | None] = list(self._pages)
        for position, page in changes.items():
            kept[position] = page
        result._pages = (*filter(None, kept), *newest)
        result.n_steps += self.n_steps - gone.n_steps
        result.live_frames += self.live_frames - gone.live_frames
        result.live_bytes += self.live_bytes - gone.live_bytes
        result.sizes += self.sizes - gone.sizes
        return result
