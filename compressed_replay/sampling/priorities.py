"""A priority for each step of a store (Schaul et al., *Prioritized Experience Replay*, ICLR 2016)."""

import weakref

import numpy as np

from ..arrays import Array, State
from ..checks import require
from ..storage import table
from ..storage.progress import OLDEST
from ..storage.reader import Reader, places_of
from ..storage.store import Store
from ..storage.tensors import StoredArray, StreamedArray, as_stored
from . import sum_tree

MAX_PRIORITY = 1e30
_RESTORED_STEPS = 1 << 17  # At a time.


def checked_priorities(priorities: Array) -> Array:
    values = priorities.reshape(-1).astype(np.float64, casting="same_kind")
    if len(values) and not 0 <= values.min() <= values.max() <= MAX_PRIORITY:
        wrong = np.flatnonzero(~((values >= 0) & (values <= MAX_PRIORITY)))[0]
        hint = "Pass absolute TD errors." if -np.inf < values[wrong] < 0 else "Has the loss diverged?"
        raise ValueError(
            f"priorities[{wrong}] is {values[wrong]}, but a priority must be from 0 to {MAX_PRIORITY}. {hint}"
        )
    return values


class Priorities:
    """Learns of new and dropped steps from the store at each call. A new step gets the highest mass so far."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.highest = sum_tree.UNIT_CODE
        self._seen = store.contents.progress.steps.copy()
        self._sums = np.zeros((0, 1 + sum_tree.GROUP_ROWS))
        self._summed: weakref.ref[Reader] | None = None  # Whose rows the sums are of.
        self._saved_codes: StoredArray | None = None  # They wait here until they are needed.

    def draw(self, lots: Array) -> tuple[Array, Array]:
        """The ids and masses of the steps at these shares, from 0 to 1, of the total mass."""
        reader, masses = self._caught_up(), np.empty(len(lots))
        return sum_tree.draw(reader.table, self._sums, self._store.n_streams, lots, masses), masses

    def masses(self, ids: Array) -> Array:
        """Of steps that are held."""
        reader = self._caught_up()
        return sum_tree.masses_of(sum_tree.get_codes(reader.table, reader.locate(ids)[0]))

    def update(self, ids: Array, masses: Array) -> None:
        """Set the masses of those steps that are still held."""
        reader = self._caught_up()
        highest = sum_tree.set_masses(reader.table, self._sums, reader.locate(ids)[0], masses)
        self.highest = max(self.highest, highest)

    def _caught_up(self) -> Reader:
        reader = self._store.reader()
        if self._summed is None or self._summed() is not reader:
            self._sums = np.zeros((len(reader.table) // sum_tree.GROUP_ROWS + 1, 1 + sum_tree.GROUP_ROWS))
            sum_tree.add_up(reader.table, self._sums)
            self._summed = weakref.ref(reader)
        sum_tree.catch_up(reader.table, reader.index, self._sums, reader.steps, self._seen, self.highest)
        if self._saved_codes:
            self._take_saved_codes(reader, self._saved_codes)
            self._saved_codes = None
        return reader

    def state(self) -> State:
        """The code of each step that is held, row by row."""
        reader = self._caught_up()
        ends = np.append(0, reader.counts().cumsum())

        def read(start: int, stop: int) -> Array:
            return sum_tree.get_codes(reader.table, _places_between(ends, start, stop))

        return {"codes": StreamedArray(np.uint16, int(ends[-1]), read), "highest": self.highest}

    def restore(self, state: State, later: bool) -> None:
        """To be called once the store is restored.

        :param later: whether the codes are read only when they are first needed.
        """
        self._seen = self._store.contents.progress.steps.copy()
        self._saved_codes, self.highest = as_stored(state["codes"]), int(state["highest"])
        codes = self._saved_codes.unchecked
        require((codes.dtype, codes.shape) == (np.uint16, (self._store.n_held,)), "a priority is missing")
        require(sum_tree.UNIT_CODE <= self.highest <= sum_tree.MOST_CODE, "a priority is out of range")
        if not later:
            self._caught_up()

    def _take_saved_codes(self, reader: Reader, saved: StoredArray) -> None:
        ends = np.append(0, reader.counts().cumsum())
        first_offsets = reader.steps[OLDEST, reader.table[:, table.STREAM]] - reader.table[:, table.FIRST_STEP]
        for start in range(0, ends[-1], _RESTORED_STEPS):
            codes = saved.bytes(2 * start, 2 * (start + _RESTORED_STEPS)).view(np.uint16)
            require(codes.max() <= sum_tree.MOST_CODE, "a priority is out of range")
            places = _places_between(ends, start, start + len(codes))
            in_window = places[:, 1] >= first_offsets[places[:, 0]]
            require(np.array_equal(codes > 0, in_window), "its priorities are not those of its steps")
            sum_tree.set_masses(reader.table, self._sums, places[in_window], sum_tree.masses_of(codes[in_window]))


def _places_between(ends: Array, start: int, stop: int) -> Array:
    """Some of the places of all steps, given the position of each row's first and then their number."""
    first, last = np.searchsorted(ends, start, "right") - 1, np.searchsorted(ends, stop)
    return places_of(np.diff(ends[first : last + 1]), int(first))[start - ends[first] :][: stop - start]
