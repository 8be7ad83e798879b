"""The store: closed pages, the open block and the counts of steps. It decides nothing."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from . import table
from .block import Block, OpenTracks, priority_bytes
from .clip import CodedClip
from .pages import Page, Pages, Parts, joined_parts
from .progress import CLOCK, NEXT, OLDEST, Progress
from .reader import Reader
from .records import pack_records
from .schema import Schema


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

    def append(self, clip: CodedClip) -> None:
        """Put a clip's tracks, as they are, after the newest step of the only stream, when no block is open."""
        progress, lengths = self.contents.progress, np.array([len(clip.records)])
        page = Page.of(
            progress.clock,
            len(clip.records),
            np.array([[0, progress.steps[NEXT, 0], len(clip.records)]]),
            pack_records(clip.records, np.zeros(1, np.int64), lengths, self.schema.columns),
            blank_priorities(lengths) if self.prioritized else None,
            [(format_, joined_parts([track])) for format_, track in clip.sources],
        )
        self._add_pages([page], progress.advanced(len(clip.records)))

    def _add_pages(self, new: list[Page], progress: Progress) -> None:
        gone: dict[int, None] = {}
        for position, page in enumerate(self.pages):
            rows = page.rows
            if (rows[:, table.FIRST_STEP] + rows[:, table.COUNT] > progress.steps[OLDEST, rows[:, table.STREAM]]).any():
                break
            gone[position] = None
        self.commit(self.pages.changed(gone, new), None, progress)

    def replace(self, changes: Mapping[int, Page | None]) -> None:
        """Put pages in the place of those at some positions, or drop these."""
        pages, block, progress = self.contents
        self.commit(pages.changed(changes), block, progress)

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
