"""The store: transitions of parallel streams, kept as segments."""

import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ..arrays import Array
from ..codecs.aqm.config import Criterion
from ..codecs.chunks import Chunks
from ..codecs.tiles.codebook import Codebook, CodebookFullError
from . import upkeep
from .block import Block, Pair
from .clip import Clip
from .contest import CodebookLife
from .eviction import choose_victim
from .field import Field
from .ladder import Ladder
from .layout import find_layout
from .limits import Limits
from .reader import Reader
from .recoding import most_wasteful, rebuilt
from .records import pack_records
from .schema import Schema, Staging
from .segment import Segment, Shelf, Source
from .settings import Settings

A = TypeVar("A")
B = TypeVar("B")

_REBUILT_FRAMES = 1 << 16
_SHORT_STEPS = 96  # In a shorter segment, the repeated first stack weighs too much.
_LARGE_SEGMENT_BYTES = 2 << 20
_NEARLY_FULL = 0.96
_MIN_RETIRED_BYTES = 128 << 10  # A smaller codebook is not worth starting again.


class Contents(NamedTuple):
    shelf: Shelf
    block: Block | None
    closed_steps: int  # The step at which the block starts.


class Store:
    """Keeps the last ``capacity`` transitions of ``n_streams`` streams, or what the settings' eviction leaves.

    Hold ``lock`` around every call and every use of a reader. Each change becomes visible by one
    assignment, so an exception at any point leaves every earlier step readable.

    :param criteria: for each field, when its frames are good enough; None keeps them exact.
    """

    def __init__(
        self, schema: Schema, n_streams: int, capacity: int, settings: Settings, criteria: Sequence[Criterion | None]
    ) -> None:
        self.schema, self.n_streams, self.capacity = schema, n_streams, capacity
        self.settings, self._criteria = settings, criteria
        self.in_rows = settings.evicts_in_rows
        self.device = torch.device("cpu")  # Where models train.
        self.lock = threading.RLock()
        self.outside_sizes: Callable[[], Counter[str]] = Counter  # What its owner holds, which a budget counts too.
        self._limits = Limits.of(schema, n_streams, capacity, settings, criteria)
        self._staging = Staging(schema, n_streams)
        self.last_clips: dict[str, int] = {}  # The number of the last clip taken from each remote source.
        self.clear()

    def clear(self, first_step: int = 0) -> None:
        self.contents = Contents(Shelf(), None, first_step)
        self._reader: Reader | None = None
        retries = self.settings.max_bytes is None
        self.fields = [
            Field(shape, dtype, self._limits.allowance_bytes, retries) for shape, dtype in self.schema.fields
        ]
        aqm, seed = self.settings.aqm, self.settings.seed
        life = CodebookLife.of(self.capacity, self.settings.max_bytes)
        self.ladders = [Ladder(i, aqm, each, seed, life) for i, each in enumerate(self._criteria) if each]
        self.upkeep = upkeep.Upkeep(learns=bool(self.ladders))
        self.budget_reached = False

    @property
    def shelf(self) -> Shelf:
        return self.contents.shelf

    @property
    def n_steps(self) -> int:
        """Steps added so far, dropped ones included."""
        _, block, closed_steps = self.contents
        return closed_steps + block.n_steps if block else closed_steps

    @property
    def n_transitions(self) -> int:
        """Those that can be sampled."""
        shelf, block, _ = self.contents
        if self.in_rows:
            return min(self.n_steps * self.n_streams, self.capacity)
        return shelf.n_transitions + (block.n_steps * self.n_streams if block else 0)

    def add(self, pairs: list[Pair], columns: Mapping[str, Any]) -> None:
        """Add one step of every stream.

        :param pairs: for each field, observations and next observations of its dtype, (streams, *shape).
        :param columns: for each column, values that can be assigned to an array of (streams, *shape).
        """
        self._staging.fill(columns)
        self._append(pairs, Block.append, pairs, self._staging)

    def extend(self, clip: Clip) -> None:
        """Add a clip's steps to a store of one stream, and code its frames as if they had come one by one."""
        if not self.n_transitions:
            for field, layout in zip(self.fields, clip.layouts, strict=True):
                field.adopt(layout)
        if clip.layouts == [field.layout for field in self.fields]:
            self._append([], Block.extend, self.schema, clip)
            return
        for record, pairs in zip(clip.records, clip.pairs(self.schema), strict=True):
            self._staging.records[0] = record
            self.add(list(pairs), {})

    def append(self, segment: Segment) -> None:
        """Put a segment that was coded elsewhere, as it is, after the newest step of a store of one stream."""
        self.close()
        self._shelve([segment.starting_at(self.n_steps)], self.n_steps + segment.length)
        self.evict()

    def _append(self, pairs: list[Pair], write: Callable[[Block, A, B], bool], first: A, second: B) -> None:
        """:param pairs: any observations from which an empty store can find its layouts."""
        block = self.contents.block
        if block is None or not block.can_continue:
            block = self._open(pairs)
        try:
            changed = write(block, first, second)
        except CodebookFullError:
            try:
                changed = write(block := self._reopen(pairs, tiles=True), first, second)
            except CodebookFullError:  # One step of huge frames may not fit even a new one.
                changed = write(block := self._reopen(pairs, tiles=False), first, second)
        try:
            if changed := changed or block.n_steps == block.most_steps:
                self._review(block)
            if block.first_step + block.n_steps >= self.upkeep.next_step:
                changed = True
                self.upkeep.run(self)
        finally:
            if not self.in_rows and (changed or self.n_transitions > self.capacity):
                self.evict()

    def _reopen(self, pairs: list[Pair], tiles: bool) -> Block:
        for field in self.fields:
            if field.codebook:
                field.retire(None if tiles else Chunks(field.layout.frame_bytes, differenced=False))
        return self._open(pairs)

    def _open(self, pairs: list[Pair]) -> Block:
        self.close()
        if pairs and not self.shelf.segments:
            for field, (before, after) in zip(self.fields, pairs, strict=True):
                field.adopt(None if after is None else find_layout(before, after))
        return self._start_block()

    def _start_block(self) -> Block:
        shelf, _, step = self.contents
        # Only closed segments move up the levels, so the first ones are short.
        most_steps = (
            min(self._limits.segment_steps, max(step // 2, 128)) if self.ladders else self._limits.segment_steps
        )
        room = shelf.segments[-1].length // 2 if shelf.segments and not self.settings.max_bytes else 0
        block = Block(step, most_steps, self.fields, self.n_streams, self.schema.record.itemsize, room)
        self.contents = Contents(shelf, block, step)
        return block

    def _review(self, block: Block) -> None:
        for field in block.fields:
            field.review(block.n_steps)
        self._retire_codebooks(worn_too=False)
        size, limits = block.segment_bytes(), self._limits
        # Each segment has a fixed cost in time, so a store that need not keep them small lets them grow with it.
        share = self.shelf.sizes["codes"] // (128 * self.n_streams) if self.in_rows and not self.ladders else 0
        most = max(limits.segment_bytes, min(share, _LARGE_SEGMENT_BYTES))
        if size >= (most if block.n_steps >= _SHORT_STEPS else limits.long_segment_bytes):
            block.most_steps = block.n_steps

    def close(self) -> None:
        """Close the open segments, and drop those that have left the ring."""
        if block := self.contents.block:
            self._shelve(block.segments(self.schema.columns), self.n_steps)

    def _shelve(self, new: list[Segment], n_steps: int) -> None:
        oldest = n_steps - self.capacity // self.n_streams if self.in_rows else 0
        shelf = self.shelf.spliced(end := len(self.shelf.segments), end, new)
        if n_gone := bisect_right(shelf.segments, oldest, key=lambda segment: segment.first_step + segment.length):
            shelf = shelf.spliced(0, n_gone)
        self.contents, self._reader = Contents(shelf, None, n_steps), None
        self._retire_codebooks(worn_too=True)
        self.upkeep.notice_new_segments(n_steps)

    def _retire_codebooks(self, worn_too: bool) -> None:
        """Seal those that served mostly frames now gone, or that would take too long to rebuild."""
        for field in self.fields:
            if (codebook := field.codebook) and field.format:
                size = codebook.sizes().total()
                worn = worn_too and 3 * self.shelf.live_frames[field.format] <= 2 * codebook.n_written
                long = codebook.n_written >= _REBUILT_FRAMES and size >= self._limits.lump_bytes * 7 // 8
                if long or (worn and size >= _MIN_RETIRED_BYTES):
                    field.retire()

    def _rebuild_wasteful(self) -> bool:
        """Free a codebook's dead words before they grow to a lump that would leave the budget underused."""
        old, block = most_wasteful(self.shelf, self._limits.lump_bytes), self.contents.block
        busy = [field.format for field in block.fields] if block else []
        if old is None:
            return False
        if old in busy:
            self.close()
        shelf, new = rebuilt(self.shelf, old)
        self.contents, self._reader = self.contents._replace(shelf=shelf), None
        writers = [field for field in self.fields if field.format is old]
        for field in writers:
            field.format = new
        if not writers and isinstance(new.decoder, Codebook):
            new.decoder.seal()
        if old in busy:  # The next add would need the memory that closing freed.
            self._start_block()
        return True

    def replace(self, position: int, segment: Segment | None) -> None:
        """Put a recoded segment in the place of its original, or drop that."""
        shelf = self.shelf.spliced(position, position + 1, [segment] if segment else [])
        self.contents, self._reader = self.contents._replace(shelf=shelf), None
        self._retire_codebooks(worn_too=self.contents.block is None)

    def evict(self) -> None:
        """Drop segments until the store is within its capacity and its budget."""
        budget = self.settings.max_bytes
        while not self.in_rows:
            nbytes = self.nbytes if budget else 0
            over_budget = budget is not None and nbytes > budget
            if over_budget and self._rebuild_wasteful():
                continue
            if not over_budget and self.n_transitions <= self.capacity:
                return
            self.budget_reached |= over_budget
            segments = self.shelf.segments
            if len(segments) <= self.n_streams and self.contents.block:
                self.close()
            elif len(segments) <= self.n_streams and over_budget and any(field.codebook for field in self.fields):
                for field in self.fields:
                    field.retire()
            elif segments:
                self.replace(choose_victim(segments, self.settings.eviction, self.settings.seed), None)
            else:
                raise MemoryError(f"max_bytes={budget:,} does not hold even an empty store.")

    def may_shrink(self) -> bool:
        """Whether to recode now. Once a budget has been reached, room is made only as it is needed."""
        budget = self.settings.max_bytes
        return (
            not (budget and self.budget_reached)
            or self.nbytes > _NEARLY_FULL * budget
            or self.n_transitions > _NEARLY_FULL * self.capacity
        )

    def newest(self, number: int) -> Source | None:
        """A field's track that has just been written, of any stream."""
        shelf, block, _ = self.contents
        if block and block.n_steps:
            field = block.fields[number]
            return field.format, field.writer.tracks[self.n_steps * 0x9E3779B1 % 2**32 * self.n_streams >> 32]
        return shelf.segments[-1].source(number) if shelf.segments else None

    def flush(self) -> None:
        self.close()
        upkeep.finish(self)
        self.evict()

    def reader(self) -> Reader:
        shelf, block, _ = self.contents
        if self._reader is None or not self._reader.catch_up(shelf, block):
            self._reader = Reader(self.schema, shelf, block)
        return self._reader

    def write(self, name: str, places: Array, values: Array) -> None:
        """Overwrite a column at those of ``places`` that hold a transition."""
        reader, (shelf, block, _) = self.reader(), self.contents
        segments = list(shelf.segments)
        order = np.argsort(places[:, 0], kind="stable")
        positions, starts = np.unique(places[order, 0], return_index=True)
        for position, chosen in zip(positions.tolist(), np.split(order, starts[1:]), strict=False):
            if block and position >= len(segments):
                records = block.records[position - len(segments)]
                self.schema.structured(records)[name][places[chosen, 1]] = values[chosen]
            elif position >= 0:
                offsets = np.arange(segments[position].length)
                records = reader.records(np.stack([np.full_like(offsets, position), offsets], axis=1))
                self.schema.structured(records)[name][places[chosen, 1]] = values[chosen]
                packed = pack_records(records, self.schema.columns).tobytes()
                segments[position] = segments[position].with_records(packed)
        changed = positions[(positions >= 0) & (positions < len(segments))].tolist()
        if changed:
            start, stop = changed[0], changed[-1] + 1
            self.contents = self.contents._replace(shelf=shelf.spliced(start, stop, segments[start:stop]))
        self.evict()

    def sizes(self) -> Counter[str]:
        """Every byte held, by the names in ``stats.SIZE_NAMES``."""
        shelf, block, _ = self.contents
        holders: list[Any] = [*self.fields, *self.ladders, *(block.fields if block else [])]
        sizes = shelf.sizes + Counter(open_groups=self._staging.records.nbytes + (block.nbytes if block else 0))
        for format_ in {*shelf.live_frames, *[holder.format for holder in holders if holder.format]}:
            sizes.update(format_.decoder.sizes())
        for ladder in self.ladders:
            sizes.update(ladder.sizes())
        sizes.update(self.outside_sizes())
        return sizes

    @property
    def nbytes(self) -> int:
        return self.sizes().total()
