"""Write steps to the open block, and decide when that closes."""

from collections.abc import Callable

import numpy as np

from ..arrays import Array, State
from ..checks import require
from ..codecs.base import CodecFullError
from ..codecs.chunks import Chunks
from ..storage.block import Block
from ..storage.clip import Clip
from ..storage.pages import Source
from ..storage.staging import Pair, Staging
from ..storage.store import Store
from .chooser import CodecChooser
from .compaction import drop_false_start, retire_worn
from .limits import Limits

_SHORT_STEPS = 96  # In a shorter segment, the repeated first stack weighs too much.
_LARGE_SEGMENT_BYTES = 2 << 20
_SEGMENT_COST_BYTES = 256  # What a segment costs beside its first frames.


class Appender:
    """:param recodes: whether closed pages move to a neural level."""

    def __init__(self, store: Store, limits: Limits, has_budget: bool, recodes: bool) -> None:
        self._store, self._limits, self._has_budget, self._recodes = store, limits, has_budget, recodes
        self.choosers = [
            CodecChooser(spec, limits.allowance_bytes, not has_budget) for spec in store.schema.coded_specs
        ]
        self._most_steps = 0  # Of the open segments.
        self._settled: list[tuple[int, int]] = []  # The bytes and frames of each field that its chooser knows of.

    def add(self, pairs: list[Pair], staging: Staging, streams: Array, ids: Array) -> bool:
        """Add a step of some streams. Return whether the store may have grown."""
        block = self._store.contents.block
        if block is None or not self._can_continue(block):
            if not self._store.n_held:
                for chooser, pair in zip(self.choosers, pairs, strict=True):
                    chooser.adopt(chooser.seek_layout(pair, streams))
            block = self.open()
        try:
            grew = block.append(pairs, staging, streams, ids)
        except CodecFullError:
            block, grew = self._retry(Block.append, pairs, staging, streams, ids), True
        for number, field in enumerate(block.fields):
            if field.n_missed:
                self.choosers[number].note_misses(
                    field.n_missed, pairs[number], streams, block.clock // self._store.n_streams
                )
        if grew or block.longest == self._most_steps:
            self._review(block)
            return True
        return False

    def extend(self, clip: Clip) -> None:
        """Add a clip in the choosers' own layouts to the only stream."""
        block = self._store.contents.block
        if block is None or not self._can_continue(block):
            block = self.open()
        try:
            block.extend(clip)
        except CodecFullError:
            block = self._retry(Block.extend, clip)
        self._review(block)

    def _can_continue(self, block: Block) -> bool:
        for number, field in enumerate(block.fields):
            if field.format is not self.choosers[number].format:
                return False
        return block.is_sound and block.longest < self._most_steps

    def _retry(self, write: Callable[..., object], *arguments: object) -> Block:
        """Write to new codebooks. One step of huge frames may not fit even those, and then goes to a fixed codec."""
        learning = [chooser for chooser in self.choosers if chooser.learner]
        for chooser in learning:
            chooser.retire()
        try:
            write(block := self.open(), *arguments)
        except CodecFullError:
            for chooser in learning:
                chooser.retire(Chunks(chooser.layout.frame_bytes, differenced=False))
            write(block := self.open(), *arguments)
        return block

    def open(self) -> Block:
        """Close any block, and open the next."""
        store, block = self._store, self._store.contents.block
        store.close()
        if store.pages and store.clock <= 2 * store.n_streams:
            drop_false_start(store)
        retire_worn(self.choosers, store.pages, self._limits.waste_bytes)
        self._most_steps, self._settled = self._limits.segment_steps, [(0, 0)] * len(self.choosers)
        if self._recodes:  # Only closed pages move up the levels, so the first ones are short.
            self._most_steps = min(self._most_steps, max(store.clock // store.n_streams // 2, 128))
        room = 0
        if store.pages and not self._has_budget:
            last_length = store.pages[-1].duration // store.n_streams
            room = last_length if last_length <= _SHORT_STEPS else last_length // 2
        # A block is reviewed only when it grows, so one that must stay short cannot start in the last one's tracks.
        reusable = block.fields if block and not self._recodes else [None] * len(self.choosers)
        fields = [
            chooser.open(store.n_streams, closed) for chooser, closed in zip(self.choosers, reusable, strict=True)
        ]
        return store.open(fields, min(room, self._most_steps))

    def _review(self, block: Block) -> None:
        """Let the choosers reconsider, and end the block if it is large enough."""
        active = np.flatnonzero(block.lengths)
        for number, (field, chooser) in enumerate(zip(block.fields, self.choosers, strict=True)):
            spent, frames = int(field.writer.coded_bytes().sum()), field.n_frames
            (spent_before, frames_before), self._settled[number] = self._settled[number], (spent, frames)
            if field.format is chooser.format:
                tracks = field.writer.tracks
                if not self._recodes:  # Else the last tracks are still there, waiting for their turn.
                    chooser.track_size = tracks.shape[1] * 7 // 8  # A little less, so that it can also fall.
                spent += field.format.codec.take_new_bytes()
                chooser.settle(
                    spent - spent_before, frames - frames_before, tracks[active[block.longest % len(active)]]
                )
        if self._is_large_enough(block):
            self._most_steps = block.longest

    def _is_large_enough(self, block: Block) -> bool:
        store, limits, segment_bytes, n_steps = self._store, self._limits, block.segment_bytes(), block.longest
        if self._recodes:
            # Open segments are exact, and each closed one has a fixed cost. The sum is least where the two are equal.
            fixed_costs = store.n_held / n_steps * (_SEGMENT_COST_BYTES + segment_bytes / n_steps / 2)
            if n_steps >= 4 and block.nbytes >= max(fixed_costs, 4 * limits.segment_bytes):
                return True
        if n_steps < _SHORT_STEPS:
            return segment_bytes >= limits.long_segment_bytes
        if self._recodes or self._has_budget:
            return segment_bytes >= limits.segment_bytes
        # Each segment has a fixed cost in time, so a store that need not keep them small lets them grow with it.
        share = (store.pages.sizes["codes"] + store.pages.sizes["metadata"]) // (128 * store.n_streams)
        return segment_bytes >= max(limits.segment_bytes, min(share, _LARGE_SEGMENT_BYTES))

    def state(self) -> State:
        """Of the open block."""
        return {"most_steps": self._most_steps, "settled": self._settled}

    def restore(self, state: State) -> None:
        self._most_steps = min(int(state["most_steps"]), self._limits.segment_steps)
        self._settled = [(int(n_bytes), int(n_frames)) for n_bytes, n_frames in state["settled"]]
        require(len(self._settled) == len(self.choosers), "a field is missing")

    def newest(self, number: int, time: int) -> Source | None:
        """A field's track that has just been written, of a stream that depends on the time."""
        pages, block, _ = self._store.contents
        if block and len(active := np.flatnonzero(block.lengths)):
            field = block.fields[number]
            return field.format, field.writer.tracks[active[time * 0x9E3779B1 % 2**32 * len(active) >> 32]]
        return (pages[-1].formats[number], pages[-1].track_list(number)[-1]) if pages else None
