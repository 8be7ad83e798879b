"""The store: transitions of parallel streams, kept as segments."""

import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..codecs.chunks import Chunks
from ..codecs.tiles import CodebookFullError
from ..coding.memory import Array
from ..coding.records import pack_records
from .block import Block, Pair
from .field import Field
from .layout import find_layout
from .reader import Reader
from .recoding import recoded, sparse_formats
from .schema import Schema
from .segment import Segment, Shelf

SIZE_NAMES = ("codes", "codebook", "hash_table", "dictionaries", "indices", "metadata", "open_groups", "spare")

_SEGMENT_STEPS = 2048
_SEGMENT_BYTES = 64 << 10
_MAX_SEGMENT_BYTES = 128 << 20
_ALLOWANCE_BYTES = 512 << 10
_MIN_RETIRED_BYTES = 128 << 10  # A smaller codebook is not worth starting again.
_RECODING_PACE = 4  # Transitions recoded for each one added, while any are waiting.
NEVER = 1 << 62


class Contents(NamedTuple):
    shelf: Shelf
    block: Block | None
    closed_steps: int  # The step at which the block starts.


class Store:
    """Keeps at least the last ``capacity`` steps of ``n_streams`` streams.

    Hold ``lock`` around every call and every use of a reader. Each change becomes visible by one
    assignment, so an exception at any point leaves every earlier step readable.
    """

    def __init__(self, schema: Schema, n_streams: int, capacity: int) -> None:
        self.schema, self.n_streams, self.capacity = schema, n_streams, capacity
        self.lock = threading.RLock()
        self._segment_steps = min(max(capacity // 32, 16), _SEGMENT_STEPS)
        self._staged = np.zeros((n_streams, schema.record.itemsize), np.uint8)
        columns = schema.structured(self._staged)
        self._staged_columns = {name: columns[name] for name in schema.record.names or ()}
        self._staged_links = [columns[name] for name in schema.link_names]
        self.clear()

    def clear(self, first_step: int = 0) -> None:
        self.contents = Contents(Shelf(), None, first_step)
        self._reader: Reader | None = None
        self.fields = [Field(shape, dtype, _ALLOWANCE_BYTES) for shape, dtype in self.schema.fields]
        self.next_recoding = NEVER  # A step.

    @property
    def n_steps(self) -> int:
        """Steps added so far, dropped ones included."""
        _, block, closed_steps = self.contents
        return closed_steps + block.n_steps if block else closed_steps

    def add(self, pairs: list[Pair], columns: Mapping[str, Any]) -> None:
        """Add one step of every stream.

        :param pairs: for each field, observations and next observations of its dtype, (streams, *shape).
        :param columns: for each column, values that can be assigned to an array of (streams, *shape).
        """
        for name, values in columns.items():
            try:
                self._staged_columns[name][...] = values
            except (TypeError, ValueError) as error:
                raise ValueError(f"Cannot store these {name}: {error}.") from error
        block = self.contents.block
        if block is None or not block.can_continue:
            block = self._open(pairs)
        try:
            grew = block.append(pairs, self._staged, self._staged_links)
        except CodebookFullError:  # One step of huge frames may not fit even a new one.
            for field in self.fields:
                if field.codebook:
                    field.retire(Chunks(field.layout.frame_bytes, differenced=False))
            block = self._open(pairs)
            grew = block.append(pairs, self._staged, self._staged_links)
        if grew or block.n_steps >= self._segment_steps:
            self._review(block)
        if block.first_step + block.n_steps >= self.next_recoding:
            self._recode_one()

    def _open(self, pairs: list[Pair]) -> Block:
        self.close()
        shelf, _, step = self.contents
        if not shelf.segments:
            for field, pair in zip(self.fields, pairs, strict=True):
                field.adopt(find_layout(*pair))
        block = Block(step, self.fields, self.n_streams, self.schema.record.itemsize)
        self.contents = Contents(shelf, block, step)
        return block

    def _review(self, block: Block) -> None:
        for field in block.fields:
            field.review(block.n_steps)
        # A segment repeats its first stack, so one of large frames has to be longer to bear that.
        limit = min(max(_SEGMENT_BYTES, 16 * block.first_step_bytes), _MAX_SEGMENT_BYTES)
        if block.n_steps >= self._segment_steps or block.segment_bytes() >= limit:
            self.close()

    def close(self) -> None:
        """Close the open segments, and drop those that have left the capacity."""
        shelf, block, _ = self.contents
        if block is None:
            return
        n_steps = self.n_steps
        segments = (*shelf.segments, *block.segments(self.schema.columns))
        shelf = Shelf(
            [segment for segment in segments if segment.first_step + segment.length > n_steps - self.capacity]
        )
        self.contents, self._reader = Contents(shelf, None, n_steps), None
        for field in self.fields:
            codebook = field.codebook
            worn = codebook and field.format and 3 * shelf.live_frames[field.format] <= 2 * codebook.n_written
            if worn and codebook and codebook.sizes().total() >= _MIN_RETIRED_BYTES:
                field.retire()
        self.next_recoding = min(self.next_recoding, n_steps + 1)

    def _recode_one(self) -> None:
        """Move the newest segment of a sparse generation into the present one."""
        shelf = self.contents.shelf
        self.next_recoding = NEVER
        for number, field in enumerate(self.fields):
            sparse = sparse_formats(shelf, field)
            for position in reversed(range(len(shelf.segments) if sparse else 0)):
                segment = shelf.segments[position]
                if segment.formats[number] in sparse:
                    self._replace(position, recoded(segment, number, field))
                    self.next_recoding = self.n_steps + segment.length // (_RECODING_PACE * self.n_streams)
                    return

    def _replace(self, position: int, segment: Segment) -> None:
        shelf = self.contents.shelf.replacing(position, segment)
        self.contents, self._reader = self.contents._replace(shelf=shelf), None

    def reader(self) -> Reader:
        shelf, block, _ = self.contents
        if self._reader is None or not self._reader.catch_up(shelf, block):
            self._reader = Reader(self.schema, shelf, block)
            self._reader.catch_up(shelf, block)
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
        self.contents = self.contents._replace(shelf=Shelf(segments))

    def sizes(self) -> Counter[str]:
        """Every byte held, under SIZE_NAMES."""
        shelf, block, _ = self.contents
        formats = {*shelf.live_frames, *[field.format for field in self.fields if field.format]}
        formats.update([field.format for field in block.fields] if block else [])
        sizes = shelf.sizes + Counter(open_groups=self._staged.nbytes + (block.nbytes if block else 0))
        for format_ in formats:
            sizes.update(format_.decoder.sizes())
        return sizes

    def frames_by_level(self) -> list[int]:
        shelf, block, _ = self.contents
        return [shelf.live_frames.total() + (block.n_frames() if block else 0)]
