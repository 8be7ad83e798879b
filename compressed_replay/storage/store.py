"""The store: closed pages, the open block and the counts of steps. It decides nothing."""

import itertools
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from . import table
from .block import Block, OpenTracks, priority_bytes
from .clip import CodedClip
from .pages import Page, Pages, Parts, Segment, joined_parts
from .progress import CLOCK, NEXT, OLDEST, Progress
from .reader import Reader
from .records import pack_records
from .schema import Schema
from .tensors import JoinedBytes


class Contents(NamedTuple):
    pages: Pages
    block: Block | None
    progress: Progress


class Store:
    """Each change becomes visible by one assignment or one kernel, so an exception anywhere leaves it sound.

    :param window: how many of the newest steps can be read. Pages are dropped once all theirs have left it.
    :param page_limits: the steps and the bytes up to which segments share a page.
    """

    def __init__(
        self,
        schema: Schema,
        n_streams: int,
        window: int,
        page_limits: tuple[int, int],
        prioritized: bool,
        max_threads: int | None,
    ) -> None:
        self.schema, self.n_streams, self.window = schema, n_streams, window
        self._page_limits, self.prioritized, self._max_threads = page_limits, prioritized, max_threads
        self._lent: list[weakref.ref[JoinedBytes]] = []
        self._has_mapped_pages = False
        self.commit(Pages(), None, Progress(np.zeros(n_streams, np.int64), 0, window))

    def commit(self, pages: Pages, block: Block | None, progress: Progress) -> None:
        self._reader: Reader | None = None
        self.contents = Contents(pages, block, progress)

    @property
    def pages(self) -> Pages:
        return self.contents.pages

    @property
    def clock(self) -> int:
        return self.contents.progress.totals.item(CLOCK)

    @property
    def n_held(self) -> int:
        """With the steps that have left the window, but whose pages have not."""
        pages, block, progress = self.contents
        return pages.n_steps + progress.totals.item(CLOCK) - block.opened_at if block else pages.n_steps

    def __len__(self) -> int:
        return min(self.n_held, self.window)

    def reader(self) -> Reader:
        if self._reader is None:
            self._reader = Reader(self.schema, *self.contents, self._max_threads)
        self._reader.catch_up()
        return self._reader

    def clear(self) -> None:
        self.commit(Pages(), None, self.contents.progress.cleared())

    def open(self, fields: list[OpenTracks], room: int) -> Block:
        """Start a block, when none is open."""
        pages, _, progress = self.contents
        for field in fields:
            field.writer.max_threads = self._max_threads
        block = Block(self.schema, progress, fields, room, self.prioritized)
        self.commit(pages, block, progress)
        return block

    def close(self) -> None:
        _, block, progress = self.contents
        if block:
            self._add_pages(block.pages(*self._page_limits), progress)

    def segment_of(self, clip: CodedClip) -> Segment:
        count = len(clip.records)
        records, _ = pack_records(clip.records, np.zeros(1, np.int64), np.array([count]), self.schema.columns)
        return Segment(count, records, [(format_, joined_parts([track])[0]) for format_, track in clip.sources])

    def append(self, segments: Sequence[Segment], stream: int) -> None:
        """Put segments, with their own arrays, after the newest step of a stream, when no block is open."""
        progress, pages, n_steps = self.contents.progress, [], 0
        for count, records, sources in segments:
            page = Page.of(
                progress.clock + n_steps,
                count,
                np.array([[stream, progress.steps[NEXT, stream] + n_steps, count]]),
                (records, np.array([len(records)])),
                blank_priorities(np.array([count])) if self.prioritized else None,
                [(format_, (track, np.array([len(track)]))) for format_, track in sources],
            )
            pages.append(page)
            n_steps += count
            self._has_mapped_pages |= not records.flags.writeable
        self._add_pages(pages, progress.advanced(n_steps, stream))

    def skip(self, streams: Array) -> None:
        """Leave a gap of one step in some streams. Only a store without a window can have gaps."""
        self.close()
        self.contents.progress.steps[NEXT, streams] += 1

    def _add_pages(self, new: list[Page], progress: Progress) -> None:
        gone: dict[int, None] = {}
        for position, page in enumerate(itertools.chain(self.pages, new)):
            rows = page.rows
            if (rows[:, table.FIRST_STEP] + rows[:, table.COUNT] > progress.steps[OLDEST, rows[:, table.STREAM]]).any():
                break
            gone[position] = None
        n_old = len(self.pages)
        old_gone = {position: None for position in gone if position < n_old}
        self.commit(self.pages.changed(old_gone, new[max(len(gone) - n_old, 0) :]), None, progress)

    def replace(self, changes: Mapping[int, Page | None]) -> None:
        """Put pages in the place of those at some positions, or drop these."""
        pages, block, progress = self.contents
        self.commit(pages.changed(changes), block, progress)

    def lend(self, arrays: Sequence[Array]) -> JoinedBytes:
        """Arrays of pages, for a save to write after it has let go of the lock."""
        joined = JoinedBytes(arrays)
        self._lent = [*(each for each in self._lent if each()), weakref.ref(joined)]
        return joined

    def prepare_to_rewrite(self, ids: Array) -> None:
        """Let saves write the pages of these steps first, and copy those that lie in a mapped file."""
        lent = [joined for each in self._lent if (joined := each()) and joined.write_now]
        if not (lent or self._has_mapped_pages):
            return
        reader, changes = self.reader(), {}
        rows = reader.locate(ids)[0][:, 0]
        rows = rows[(rows >= 0) & (rows < reader.n_closed)]
        for position in np.unique(np.searchsorted(reader.page_starts, rows, "right") - 1).tolist():
            arrays = self.pages[position].overwritable()
            for joined, array in itertools.product(lent, arrays):
                joined.release(array)
            if not all(array.flags.writeable for array in arrays):
                changes[position] = self.pages[position].copied()
        if changes:
            self.replace(changes)

    def sizes(self) -> Counter[str]:
        """The bytes held, but for those of codecs."""
        pages, block, progress = self.contents
        sizes = pages.sizes.copy()
        sizes["open_groups"] = progress.nbytes + (block.nbytes if block else 0)
        if block and block.priorities is not None:
            sizes["priorities"] += block.priorities.nbytes
        return sizes


def blank_priorities(lengths: Array) -> Parts:
    sizes = priority_bytes(lengths)
    return np.zeros(sizes.sum(), np.uint8), sizes
