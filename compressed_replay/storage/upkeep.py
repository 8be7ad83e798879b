"""The work a store does a little at a time, scheduled by the count of steps and never by a clock."""

from collections.abc import Callable
from typing import Protocol

import torch

from ..codecs.base import State
from ..codecs.tiles.codebook import CodebookFullError
from .field import Field
from .ladder import TRANSITIONS_AN_UPDATE, Ladder
from .limits import UNLIMITED
from .recoding import recoded, sparse_formats
from .segment import Segment, Shelf, Source

_PACE = 4  # Transitions recoded for each one added, while any are waiting.
_MOST_WARM_UP_UPDATES = 2048


class Host(Protocol):
    """What upkeep needs of a store."""

    n_streams: int
    fields: list[Field]
    ladders: list[Ladder]
    device: torch.device

    @property
    def n_steps(self) -> int: ...
    @property
    def shelf(self) -> Shelf: ...
    def newest(self, number: int) -> Source | None: ...
    def may_shrink(self) -> bool: ...
    def replace(self, position: int, segment: Segment) -> None: ...


class Upkeep:
    """Each chore does one piece of work and says in how many transitions it wants to run again."""

    def __init__(self, learns: bool) -> None:
        self._due = {"learn": 0, "move": 0, "revisit": 0} if learns else {}
        self._due["recode"] = UNLIMITED
        self.next_step = min(self._due.values())

    def notice_new_segments(self, n_steps: int) -> None:
        for name in self._due.keys() & {"move", "recode"}:
            self._due[name] = min(self._due[name], n_steps + 1)
        self.next_step = min(self._due.values())

    def run(self, store: Host) -> None:
        for name, step in self._due.items():
            if step <= store.n_steps:
                wait = _CHORES[name](store) if name == "learn" or store.may_shrink() else 64
                self._due[name] = UNLIMITED if wait is None else store.n_steps + wait // store.n_streams
        self.next_step = min(self._due.values())

    def state(self) -> State:
        return dict(self._due)

    def restore(self, state: State) -> None:
        self._due = {name: int(state[name]) for name in self._due}
        self.next_step = min(self._due.values())


def finish(store: Host) -> None:
    """Train until every level is usable, then do all the work that is waiting."""
    for ladder in store.ladders:
        for turn in range(_MOST_WARM_UP_UPDATES if store.shelf.segments else 0):
            segments = store.shelf.segments
            source = segments[-1 - turn % len(segments)].source(ladder.number)
            if not ladder.is_warming_up(store.fields[ladder.number].layout):
                break
            if source[0].layout == store.fields[ladder.number].layout:
                ladder.learn(source, store.shelf, store.device, at_end=False)
    while _move_waiting(store) is not None or _recode(store) is not None:
        pass


def _learn(store: Host) -> int:
    for ladder in store.ladders:
        if source := store.newest(ladder.number):
            ladder.learn(source, store.shelf, store.device)
    return TRANSITIONS_AN_UPDATE * min(ladder.slowdown for ladder in store.ladders)


def _move(store: Host, ladder: Ladder, position: int) -> int:
    segment = store.shelf.segments[position]
    if moved := ladder.moved(segment, store.shelf):
        store.replace(position, moved)
    return segment.length


def _move_waiting(store: Host) -> int | None:
    for ladder in store.ladders:
        if (position := ladder.next_waiting(store.shelf)) is not None:
            return _move(store, ladder, position) // (_PACE * len(store.ladders))
    return None


def _revisit(store: Host) -> int:
    lengths = [
        _move(store, ladder, position)
        for ladder in store.ladders
        if (position := ladder.any_revisited(store.shelf)) is not None
    ]
    return max(lengths, default=256) * min(ladder.slowdown for ladder in store.ladders)


def _recode(store: Host) -> int | None:
    """Move the newest segment of a sparse generation into the present one."""
    segments = store.shelf.segments
    for number, field in enumerate(store.fields):
        sparse = sparse_formats(store.shelf, field)
        for position in reversed(range(len(segments) if sparse else 0)):
            if segments[position].formats[number] in sparse and field.format:
                try:
                    store.replace(position, recoded(segments[position], number, field.format))
                except CodebookFullError:
                    field.retire()
                return segments[position].length // _PACE
    return None


_CHORES: dict[str, Callable[[Host], int | None]] = {
    "learn": _learn,
    "move": _move_waiting,
    "revisit": _revisit,
    "recode": _recode,
}
