"""All that happens when steps are added: appending, training, recoding and eviction.

Work that is done a little at a time is scheduled by the count of steps, never by the time of day, so runs repeat.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import Array
from ..storage.clip import Clip, CodedClip
from ..storage.pages import Segment
from ..storage.progress import CLOCK, NEXT, UNLIMITED
from ..storage.rewriting import rewrite
from ..storage.schema import END, Schema
from ..storage.staging import Pair, Staging
from ..storage.store import Store
from .appender import Appender
from .budget import Budget
from .compaction import compact_one_page
from .limits import Limits
from .settings import Settings

if TYPE_CHECKING:
    from .lossy import LossyRecoder

NO_CAPACITY = 1 << 40
_PACE = 4  # Steps recoded for each one added, while any are waiting.
_IDLE_STEPS, _IDLE_BYTES = 128, 16 << 20  # Added until a chore that found nothing to do looks again.


class Manager:
    """Keeps the last ``capacity`` steps, or what the settings' eviction leaves. Use it under the replay's lock."""

    def __init__(
        self, schema: Schema, n_streams: int, capacity: int, settings: Settings, prioritized: bool, converts: bool
    ) -> None:
        self._capacity, self._settings, self._criteria = capacity, settings, settings.criteria(schema)
        self._limits = limits = Limits.of(schema, n_streams, capacity, settings, self._criteria)
        idle_bytes = min(_IDLE_BYTES, (settings.max_bytes or UNLIMITED) // 64 if any(self._criteria) else UNLIMITED)
        self._idle_steps = min(_IDLE_STEPS, 1 + idle_bytes // max(sum(schema.coded_bytes), 1))
        self._evicts = not settings.keeps_a_window
        window = UNLIMITED if self._evicts or capacity >= NO_CAPACITY else capacity
        self.store = Store(
            schema, n_streams, window, (limits.page_steps, limits.page_bytes), prioritized, settings.threads
        )
        self.staging = Staging(schema, n_streams, converts)
        self.device: Any = None  # Where models train, if not on the CPU.
        self.clear()

    def clear(self) -> None:
        store, settings, limits = self.store, self._settings, self._limits
        store.clear()
        self.recoders: list[LossyRecoder] = []
        for number, criterion in enumerate(self._criteria):
            if criterion:
                from . import lossy  # It imports torch.

                n_lossy = sum(map(bool, self._criteria))
                self.recoders.append(lossy.LossyRecoder(number, criterion, settings, self._capacity, n_lossy))
        self.appender = Appender(store, limits, settings.max_bytes is not None, bool(self.recoders))
        self.budget = Budget(store, self.appender, self.recoders, self._capacity, settings, limits.waste_bytes)
        self.due = dict.fromkeys(_CHORES if self.recoders else ["recode"], store.clock)  # When each chore runs next.
        self._next_due = store.clock
        self.may_be_over = False  # It stays set if an add is interrupted before the budget is checked.

    def add(self, pairs: list[Pair], streams: Array, in_turn: bool = True) -> Array:
        """Add the staged step of some streams, and return its ids.

        :param in_turn: whether those are all the streams, in order.
        """
        progress, count = self.store.contents.progress, len(streams)
        if not in_turn or len(progress.arrivals):
            progress.expect_uneven(count)
        ids, was_over, self.may_be_over = np.empty(count, np.int64), self.may_be_over, self._evicts
        grew = self.appender.add(pairs, self.staging, streams, ids)
        if self._evicts or progress.totals.item(CLOCK) >= self._next_due:
            self._tend(count, grew or was_over)
        return ids

    def extend(self, clip: Clip | CodedClip) -> None:
        """Add a clip to a store of one stream. A coded one keeps its tracks."""
        store, choosers, self.may_be_over = self.store, self.appender.choosers, True
        if isinstance(clip, CodedClip):
            store.close()
            store.append([store.segment_of(clip)], 0)
        else:
            for chooser, layout in zip(choosers, clip.layouts, strict=True) if not store.n_held else ():
                chooser.adopt(layout)
            if clip.layouts == [chooser.layout for chooser in choosers]:
                self.appender.extend(clip)
            else:
                for record, pairs in zip(clip.records, clip.pairs(store.schema), strict=True):
                    self.staging.records[0] = record
                    self.add(pairs, np.zeros(1, np.int64))
        self._tend(len(clip.records), grew=True)

    @property
    def takes_segments(self) -> bool:
        """Whether another store's will do as they are. Budgets and loss need them within limits of their own."""
        return not (self._evicts or self.recoders) and (self.store.window == UNLIMITED or self.store.n_streams == 1)

    def append_segments(self, segments: Sequence[Segment], stream: int) -> None:
        store = self.store
        store.close()
        if not store.n_held:
            for chooser, (format_, _) in zip(self.appender.choosers, segments[-1].sources, strict=True):
                chooser.adopt(format_.layout)
        store.append(segments, stream)
        self._tend(sum(segment.n_steps for segment in segments), grew=True)

    def unfinished(self, streams: Array) -> Array:
        """The ids of those streams' newest steps, where they end no episode."""
        store = self.store
        return store.reader().unfinished((store.contents.progress.steps[NEXT, streams] - 1) * store.n_streams + streams)

    def refuse_to_cut(self) -> None:
        """Raise unless an episode can be ended without a change to its fields."""
        if not self.store.schema.keeps_ends and self.store.window != UNLIMITED:
            raise ValueError(
                f"An episode has not ended by the fields {self.store.schema.end_names}, and a replay with a capacity "
                "has no other way to keep it apart from later steps. Use one without a capacity or without end_fields."
            )

    def end_episodes(self, streams: Array) -> None:
        """Let no sequence run from the newest step of these streams into their next."""
        if len(ids := self.unfinished(streams)):
            self.refuse_to_cut()
            if self.store.schema.keeps_ends:
                self.rewrite(ids, {END: np.ones(len(ids), bool)})
            else:
                self.store.skip(ids % self.store.n_streams)

    def is_rewritable(self, name: str) -> bool:
        """Images are not: those of pixels, and any that may be kept with loss."""
        schema = self.store.schema
        if name in schema.column_numbers:
            return True
        field, is_lossy = schema.fields[name], self._criteria[schema.coded_number(name)] is not None
        return not (is_lossy or schema.shares_values(name) or (field.is_image and field.dtype == np.uint8))

    def rewrite(self, ids: Array, values: dict[str, Array]) -> None:
        pages, self.may_be_over = self.store.pages, True
        self.store.prepare_to_rewrite(ids)
        for name, new in values.items():
            shape = () if name == END else self.store.schema.fields[name].shape
            rewrite(self.store, name, ids, new.reshape(len(ids), *shape))
        if self.store.pages is not pages:
            self.budget.enforce()

    def _tend(self, n_new: int, grew: bool) -> None:
        clock = self.store.contents.progress.clock
        try:
            if clock >= self._next_due:
                grew |= self._do_chores(clock, n_new)
        finally:
            if self._evicts and (grew or self.store.n_held > self._capacity):
                self.budget.enforce()
            self.may_be_over = False

    def _do_chores(self, clock: int, n_new: int) -> bool:
        """Each chore does one piece of work, and says in how many steps it wants to run again."""
        worked = False
        for name in self.due:
            self.due[name] = max(self.due[name], clock - n_new + 1)
            if worked and n_new == 1:  # It waits a step, so that no add has two long pauses in a row.
                continue
            while self.due[name] <= clock:
                wait = _CHORES[name](self) if name == "learn" or self.budget.needs_room() else None
                self.due[name] = clock + self._idle_steps if wait is None else self.due[name] + max(wait, 1)
                worked |= wait is not None
        self._next_due = min(self.due.values())
        return worked

    def flush(self) -> None:
        """Train until the model is ready, then do all the work that is waiting."""
        self.store.close()
        for recoder in self.recoders:
            recoder.teacher.warm_up(self.store.pages, self.appender.choosers[recoder.number].layout, self.device)
        while self._move() is not None or self._compact() is not None:
            pass
        self.budget.enforce()

    def _learn(self) -> int:
        for recoder in self.recoders:
            if source := self.appender.newest(recoder.number, self.due["learn"]):
                recoder.learn(source, self.store.pages, self.device)
        return min(recoder.teacher.steps_to_update for recoder in self.recoders)

    def _move(self) -> int | None:
        for recoder in self.recoders:
            if (position := recoder.next_waiting(self.store.pages)) is not None:
                if self._settings.max_bytes and recoder.beats_codebook:
                    self.appender.choosers[recoder.number].stop_learning()
                return recoder.move(self.store, position) // (_PACE * len(self.recoders))
        return None

    def _revisit(self) -> int:
        positions = [(recoder, recoder.any_revisited(self.store.pages)) for recoder in self.recoders]
        lengths = [recoder.move(self.store, position) for recoder, position in positions if position is not None]
        return max(lengths, default=256) * min(recoder.teacher.slowdown for recoder in self.recoders)

    def _compact(self) -> int | None:
        n_steps = compact_one_page(self.store, self.appender.choosers)
        return None if n_steps is None else n_steps // _PACE


_CHORES = {"learn": Manager._learn, "move": Manager._move, "revisit": Manager._revisit, "recode": Manager._compact}
