"""Reading a store as it stands at one moment."""

import itertools
import math
import operator
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..codecs.base import Codec
from ..kernels import threads, tracks
from . import table
from .block import Block
from .pages import Format, Pages
from .progress import Progress
from .schema import Schema

NOWHERE = np.zeros((0, 2), np.int64)
_NO_COLUMNS = np.zeros(0, np.int64)
_ALIGNMENT = 16
_TASKS_A_THREAD = 4  # So that a thread that starts late still takes a share.


def places_of(counts: Array, first_row: int = 0) -> Array:
    """Every place of neighbouring rows with so many steps."""
    offsets = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return np.stack([first_row + np.arange(len(counts)).repeat(counts), offsets], axis=1)


@lru_cache(64)
def _plan(schema: Schema, names: tuple[str, ...], count: int) -> tuple[Array, int, list[Any]]:
    """How to lay out some columns of so many steps one after another: for the kernel, in all, and as arrays."""
    wanted, arrays, end = [], [], 0
    for name in names:
        (shape, dtype), size = schema.column_specs[name], schema.record[name].itemsize
        wanted.append((schema.column_numbers[name], end, size))
        arrays.append((name, (count, *shape), dtype, end))
        end += math.ceil(count * size / _ALIGNMENT) * _ALIGNMENT
    return np.array(wanted, np.int64).reshape(-1, 3), end, arrays


class Wanted(NamedTuple):
    """The arguments of ``Reader.stacks``."""

    number: int
    requests: Array
    n_slots: int


def _read_frames(format_: Format, requests: Array, out: Array) -> None:
    format_.codec.read(requests, out)


class Reader:
    """Holds the table of segments, and keeps alive all that its addresses point at. Use it under the lock."""

    def __init__(
        self, schema: Schema, pages: Pages, block: Block | None, progress: Progress, max_threads: int | None
    ) -> None:
        self.max_threads = max_threads
        self.schema, self.pages, self.block, self.steps = schema, pages, block, progress.steps
        formats = [*pages.live_frames, *[field.format for field in (block.fields if block else [])]]
        self._formats = {id(format_): format_ for format_ in formats}
        commonest = max(formats, key=pages.live_frames.__getitem__, default=None)
        self._thread_bytes = commonest.codec.thread_bytes if commonest else Codec.thread_bytes
        open_rows, self._open_arrays = (block.rows().tobytes(), block.arrays()) if block else (b"", [])
        rows = bytearray().join([*pages.row_bytes(), open_rows])
        self.table = np.frombuffer(rows, np.int64).reshape(-1, table.width(len(schema.coded)))
        self.n_closed = len(self.table) - (progress.n_streams if block else 0)
        keys = self.table[:, table.STREAM] << table.STEP_BITS | self.table[:, table.FIRST_STEP]
        order = keys.argsort(kind="stable")
        self.index = np.stack([keys[order], order])

    def catch_up(self) -> None:
        """Follow the block's arrays if they have grown."""
        if self.block and any(map(operator.is_not, self.block.arrays(), self._open_arrays, strict=True)):
            self.table[self.n_closed :] = self.block.rows()
            self._open_arrays = self.block.arrays()

    def counts(self) -> Array:
        """The steps of each row, which for an open one are fewer than its room."""
        closed = self.table[: self.n_closed, table.COUNT]
        return np.concatenate([closed, self.block.lengths]) if self.block else closed

    def _check(self, part: int, places: Array) -> None:
        """Pages that lie in a file are checked when they are first read."""
        if not self.pages.is_checked(part):
            self.pages.check(part, places[:, 0])

    def _check_sequences(self, ids: Array, length: int) -> None:
        """Check the records of every row that sequences from these ids may reach."""
        steps, streams = np.divmod(ids[ids >= 0], self.steps.shape[1])
        keys = streams << table.STEP_BITS | steps
        first, last = (np.searchsorted(self.index[0], each, "right") - 1 for each in (keys, keys + length - 1))
        for later in range(int((last - first).max(initial=-1)) + 1 if len(self.table) else 0):
            self.pages.check(0, self.index[1, np.minimum(first + later, last)])

    def locate(self, ids: Array) -> tuple[Array, int]:
        """The places of int64 ids, and how many of them are not held."""
        places = np.empty((len(ids), 2), np.int64)
        return places, table.locate(self.table, self.index, self.steps, ids, places)

    def follow(self, ids: Array, length: int, across_episodes: bool = False, places: Array | None = None) -> Array:
        """How many steps of a sequence of this length are held, from each id on.

        :param places: (ids, length, 2), to receive theirs.
        """
        ends, counts = _NO_COLUMNS if across_episodes else self.schema.end_columns, np.empty(len(ids), np.int64)
        if len(ends) and not self.pages.is_checked(0):
            self._check_sequences(ids, length)
        places = np.empty((0, length, 2), np.int64) if places is None else places
        table.follow(self.table, self.index, self.steps, self.schema.columns, ends, ids, places, counts)
        return counts

    def unfinished(self, ids: Array) -> Array:
        """Those of the ids whose steps are held, and end no episode."""
        places = self.locate(ids)[0]
        goes_on = places[:, 0] >= 0
        for values in self.columns(tuple(self.schema.end_names), places).values() if len(ids) else ():
            goes_on &= ~values.reshape(len(ids), -1).view(np.uint8).any(axis=1)
        return ids[goes_on]

    def ids_at(self, positions: Array) -> Array:
        """The ids at positions in the list of the steps held, which includes any that have left the window."""
        return table.ids_at(self.table, self._groups, self.steps, positions)

    @cached_property
    def _groups(self) -> Array:
        closed = self.table[: self.n_closed]
        differs = np.diff(closed[:, [table.FIRST_STEP, table.COUNT]], axis=0, prepend=-1).any(axis=1)
        first_rows = np.append(np.flatnonzero(differs), len(closed))
        return np.stack([np.append(0, closed[:, table.COUNT].cumsum())[first_rows], first_rows])

    @cached_property
    def page_starts(self) -> Array:
        """The first row of each page."""
        return np.cumsum([0, *[len(page.row_bytes) for page in self.pages]]) // (8 * self.table.shape[1])

    def columns(self, names: tuple[str, ...], places: Array) -> dict[str, Array]:
        """New arrays of these columns' values, with zeros for places that are nowhere."""
        self._check(0, places)
        wanted, n_bytes, arrays = _plan(self.schema, names, len(places))
        out = np.zeros(n_bytes, np.uint8)
        table.gather(self.table, places, self.schema.columns, wanted, out)
        return {name: np.ndarray(shape, dtype, out, start) for name, shape, dtype, start in arrays}

    def records(self, places: Array) -> Array:
        """uint8 (n, record bytes); see ``Schema.structured``."""
        self._check(0, places)
        columns, size = self.schema.columns, self.schema.record.itemsize
        wanted = np.stack([np.arange(len(columns)), columns[:, 0], np.full(len(columns), size)], axis=1)
        out = np.zeros((len(places), size), np.uint8)
        table.gather(self.table, places, columns, wanted, out.reshape(-1))
        return out

    def requests(self, number: int, places: Array, more: Array, side: int = 1) -> Array:
        """What ``stacks`` asks of the codecs. Places that are nowhere have no request."""
        if not (self.pages.is_checked(0) and self.pages.is_checked(1 + number)):
            for part in 0, 1 + number:
                self._check(part, np.concatenate([places, more]))
        link = len(self.schema.columns) - len(self.schema.coded) + number
        requests = np.empty((len(places) + len(more), tracks.REQUEST_COLUMNS), np.int64)
        return requests[
            : table.request_stacks(self.table, number, self.schema.columns, link, places, more, side, requests)
        ]

    def stacks(self, number: int, requests: Array, count: int) -> Array:
        """A new array of ``count`` values of a coded field, which are zeros unless they are requested."""
        shape, dtype = self.schema.coded_specs[number]
        out = (np.empty if len(requests) == count else np.zeros)((count, self.schema.coded_bytes[number]), np.uint8)
        self._share_out(Format.read, requests, out)
        return np.ndarray((count, *shape), dtype, out)

    def frames(self, requests: Array, out: Array) -> None:
        """Serve requests for single frames into ``out``, uint8 (slots, 1, frame bytes)."""
        self._share_out(_read_frames, requests, out)

    def _share_out(self, read: Callable[[Format, Array, Array], None], requests: Array, out: Array) -> None:
        """Call ``read`` with each format, requests of its own and ``out``, on as many threads as pay."""
        n_threads = threads.count(out.nbytes // self._thread_bytes, self.max_threads)
        if n_threads == 1:
            for format_, own in self.by_format(requests):
                read(format_, own, out)
            return
        size = 2 * math.ceil(len(requests) / (2 * _TASKS_A_THREAD * n_threads)) or 1  # A step's two stay together.
        threads.run(
            [
                partial(read, format_, own[start : start + size], out)
                for format_, own in self.by_format(requests)
                for start in range(0, len(own), size)
            ],
            n_threads,
        )

    def by_format(self, requests: Array) -> list[tuple[Format, Array]]:
        if len(self._formats) == 1:
            return [(format_, requests) for format_ in self._formats.values()]
        keys = requests[:, tracks.FORMAT]
        if (keys == keys[:1]).all():
            return [(self._formats[key], requests) for key in keys[:1].tolist()]
        ordered = requests[keys.argsort(kind="stable")]
        keys = ordered[:, tracks.FORMAT]
        bounds = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]
        return [(self._formats[keys.item(start)], ordered[start:stop]) for start, stop in itertools.pairwise(bounds)]
