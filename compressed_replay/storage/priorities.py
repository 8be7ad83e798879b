"""A mass for each transition of a store, which follows what the store holds."""

import itertools
import weakref
from collections import Counter
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..codecs.base import State, checked, require
from . import sum_tree
from .store import Store

_OBJECT_BYTES = 1024  # The Python objects around the arrays, rounded up.


class _Tree(NamedTuple):
    """As in ``coding.sum_tree``. Its segments are the rows of a reader's table."""

    firsts: Array
    starts: Array
    codes: Array
    sums: Array
    levels: Array

    @classmethod
    def empty(cls, firsts: list[int], lengths: list[int]) -> "_Tree":
        starts = np.array([0, *itertools.accumulate(lengths)], np.int64)
        levels = np.array([0, *itertools.accumulate(_level_lengths(int(starts[-1])))], np.int64)
        return cls(np.array(firsts, np.int64), starts, np.zeros(starts[-1], np.uint16), np.zeros(levels[-1]), levels)


def _level_lengths(n_slots: int) -> list[int]:
    lengths = [max(-(-n_slots // sum_tree.FAN_OUT), 1)]
    return lengths if lengths == [1] else lengths + _level_lengths(lengths[0])


def _tree_bytes(n_segments: int, n_slots: int) -> int:
    return _OBJECT_BYTES + 16 * n_segments + 2 * n_slots + 8 * sum(_level_lengths(n_slots))


class Priorities:
    """Learns of new and dropped transitions from the store's state at each call, however they came or went.

    A new transition gets the highest mass so far. Keys only grow, so none ever names a second
    transition. Hold the store's lock around every call.
    """

    def __init__(self, store: Store) -> None:
        self._store: Store = weakref.proxy(store)  # The store holds this object, and a cycle would delay freeing it.
        self._first_key = 0
        self._forget()
        store.outside_sizes = self._sizes

    def _forget(self) -> None:
        self._tree = _Tree.empty([], [])
        self._laid_out: tuple[weakref.ref[object], int] | None = None  # For which shelf and open room.
        self._highest = sum_tree.UNIT_CODE
        self._oldest_step = self._n_steps = 0  # The steps from one to the other have their masses.

    def clear(self) -> None:
        """Empty the store, whose steps then count from 0 again."""
        self._first_key = self.next_key
        self._forget()
        self._store.clear()

    @property
    def next_key(self) -> int:
        return self._first_key + self._store.n_steps * self._store.n_streams

    def draw(self, lots: Array) -> tuple[Array, Array, Array]:
        """Places, keys and masses of a stratified sample. ``lots`` are uniform in [0, 1)."""
        tree = self._caught_up()
        if tree.sums[-1] == 0:
            raise ValueError("Cannot sample: the buffer is empty. Add transitions first.")
        places, keys, masses = sum_tree.draw(*tree, self._store.n_streams, lots)
        return places, keys + self._first_key, masses

    def update(self, keys: Array, masses: Array) -> None:
        """Set the masses of those transitions that are still held."""
        highest = sum_tree.set_masses(*self._caught_up(), self._store.n_streams, keys - self._first_key, masses)
        self._highest = max(self._highest, highest)

    def _open_room(self) -> int:
        """Slots for each open segment.

        It grows only when the block's own arrays do, which is when a store checks its budget. A large
        store reserves all at once, since a new layout takes time in proportion to what is held.
        """
        shelf, block, _ = self._store.contents
        if block is None:
            return 0
        return max(block.records.shape[1], min(block.most_steps, shelf.n_transitions // (16 * self._store.n_streams)))

    def _sizes(self) -> Counter[str]:
        """What the tree takes once it has caught up, so that a budget leaves room for it."""
        shelf, room, n_streams = self._store.shelf, self._open_room(), self._store.n_streams
        size = _tree_bytes(len(shelf.segments) + n_streams * bool(room), shelf.n_transitions + n_streams * room)
        if _tree_bytes(len(self._tree.firsts), len(self._tree.codes)) > size:
            self._lay_out()  # What eviction has freed is really given back.
        return Counter(priorities=size)

    def _lay_out(self) -> None:
        (shelf, _, open_step), room, n_streams = self._store.contents, self._open_room(), self._store.n_streams
        # An open block of another first step comes only with another shelf.
        if self._laid_out and self._laid_out[0]() is shelf and self._laid_out[1] == room:
            return
        open_streams = range(n_streams if room else 0)
        firsts = [segment.first_step * n_streams + segment.stream for segment in shelf.segments]
        firsts += [open_step * n_streams + stream for stream in open_streams]
        lengths = [segment.length for segment in shelf.segments] + [room] * len(open_streams)
        old = self._tree
        if firsts != old.firsts.tolist() or lengths != np.diff(old.starts).tolist():  # Recoding changes neither.
            new = _Tree.empty(firsts, lengths)
            sum_tree.carry_over(old.firsts, old.starts, old.codes, *new)
            self._tree = new
        self._laid_out = weakref.ref(shelf), room

    def _caught_up(self) -> _Tree:
        """Each part can be repeated, so an interruption does no harm."""
        self._lay_out()
        store, tree = self._store, self._tree
        n_steps, n_streams = store.n_steps, store.n_streams
        if n_steps != self._n_steps:
            sum_tree.fill_steps(*tree, n_streams, self._n_steps, n_steps, self._highest)
            # A ring holds a segment until the last of its steps has left.
            oldest_step = n_steps - store.capacity // n_streams if store.in_rows else 0
            if oldest_step > self._oldest_step:
                sum_tree.fill_steps(*tree, n_streams, self._oldest_step, oldest_step, 0)
                self._oldest_step = oldest_step
            self._n_steps = n_steps
        return tree

    def state(self) -> State:
        """To be taken right after the store's snapshot, which leaves no segment open."""
        return {"codes": self._caught_up().codes, "highest": self._highest, "first_key": self._first_key}

    def restore(self, state: State) -> None:
        """To be called once the store is restored."""
        tree = self._caught_up()
        codes = checked(state["codes"], np.uint16, len(tree.codes))
        self._highest, self._first_key = int(state["highest"]), int(state["first_key"])
        in_range = sum_tree.UNIT_CODE <= self._highest <= sum_tree.MOST_CODE >= codes.max(initial=0)
        require(in_range and 0 <= self._first_key < 1 << 62, "a priority or a key is out of range")
        require(np.array_equal(codes > 0, tree.codes > 0), "its priorities are not those of its transitions")
        sum_tree.carry_over(tree.firsts, tree.starts, codes, *tree)
