"""Count a store's bytes, and keep it within its budget and its capacity."""

from collections import Counter
from typing import TYPE_CHECKING

from ..storage.store import Store
from . import compaction
from .appender import Appender
from .eviction import victims
from .settings import Settings

if TYPE_CHECKING:
    from .lossy import LossyRecoder

_NEARLY_FULL = 0.96


class Budget:
    """:param waste_bytes: how large dead words may grow before they are freed."""

    def __init__(
        self,
        store: Store,
        appender: Appender,
        recoders: list[LossyRecoder],
        capacity: int,
        settings: Settings,
        waste_bytes: int,
    ) -> None:
        self._store, self._appender, self._recoders = store, appender, recoders
        self._capacity, self._settings, self._waste_bytes = capacity, settings, waste_bytes
        self.was_reached = False

    def sizes(self) -> Counter[str]:
        """Every byte held, by the names that ``stats()`` reports."""
        (pages, block, _), sizes = self._store.contents, self._store.sizes()
        formats = {*pages.live_frames, *[field.format for field in (block.fields if block else [])]}
        formats.update(chooser.format for chooser in self._appender.choosers if chooser.format)
        for recoder in self._recoders:
            sizes.update(recoder.sizes())
            formats.update([recoder.format] if recoder.format else [])
        for format_ in formats:
            sizes.update(format_.codec.sizes())
        return sizes

    def needs_room(self) -> bool:
        """Whether to recode now. Once a budget has been reached, room is made only as it is needed."""
        if not (self._settings.max_bytes and self.was_reached):
            return True
        fill = max(self.sizes().total() / self._settings.max_bytes, len(self._store) / self._capacity)
        return fill > _NEARLY_FULL

    def enforce(self) -> None:
        store, settings = self._store, self._settings
        while not settings.keeps_a_window:
            extra_bytes = self.sizes().total() - settings.max_bytes if settings.max_bytes else 0
            extra_steps = len(store) - self._capacity
            if extra_bytes > 0 and self._free_dead_words():
                continue
            if extra_bytes <= 0 and extra_steps <= 0:
                return
            self.was_reached |= extra_bytes > 0
            pages, block, _ = store.contents
            only_newest = not pages or pages[0].opened_at == pages[-1].opened_at
            learning = [chooser for chooser in self._appender.choosers if chooser.learner]
            if only_newest and block:
                store.close()
            elif only_newest and extra_bytes > 0 and learning:
                for chooser in learning:
                    chooser.retire()
            elif pages:
                # A codec's words are freed only with its last page or by a rebuild, so a little goes at a time.
                wanted = min(extra_bytes, self._waste_bytes // 4)
                store.replace(dict.fromkeys(victims(pages, settings.eviction, settings.seed, wanted, extra_steps)))
            else:
                raise MemoryError(f"max_bytes={settings.max_bytes:,} does not hold even an empty store.")

    def _free_dead_words(self) -> bool:
        old, block = compaction.most_wasteful(self._store.pages, self._waste_bytes), self._store.contents.block
        if old is None:
            return False
        in_use = block is not None and any(field.format is old for field in block.fields)
        if in_use:
            self._store.close()
        compaction.rebuild(self._store, self._appender.choosers, old)
        if in_use:  # The next add would need the memory that closing freed.
            self._appender.open()
        return True
