"""How far each stream has come, and which of its steps have left the window.

The id of a step is ``step * n_streams + stream``, where ``step`` counts within the stream. The *clock*
counts the steps of all streams. The *window* is the last so many steps added, whichever their streams.
"""

import copy

import numpy as np

from ..arrays import Array
from ..checks import require
from ..kernels.jit import helper
from .tensors import StreamedArray

UNLIMITED = 1 << 62
NEXT, OLDEST = range(2)  # Rows of ``steps``: each stream's next step, and its oldest in the window.
CLOCK, WINDOW_START, WINDOW = range(3)  # Entries of ``totals``.


class Progress:
    """Only a kernel changes its counts, so they always agree with each other.

    ``arrivals`` is a ring, indexed by the clock, of the stream of each step in the window. It stays
    empty as long as all streams advance together.
    """

    def __init__(self, next_steps: Array, clock: int, window: int) -> None:
        self.n_streams, self.window = len(next_steps), window
        self.steps = np.stack([next_steps, next_steps])
        self.totals = np.array([clock, clock, window], np.int64)
        self.arrivals = np.zeros(0, np.min_scalar_type(self.n_streams - 1))

    @property
    def clock(self) -> int:
        return self.totals.item(CLOCK)

    @property
    def nbytes(self) -> int:
        return self.steps.nbytes + self.arrivals.nbytes

    def cleared(self) -> Progress:
        """With no step in its window, and a clock at which stream 0 has the next turn."""
        return Progress(self.steps[NEXT], self.clock + -self.clock % self.n_streams, self.window)

    def advanced(self, n_steps: int, stream: int) -> Progress:
        """A copy after more steps of one stream. In a limited window, that must be the only one."""
        later = copy.deepcopy(self)
        later.steps[NEXT, stream] += n_steps
        later.totals[CLOCK] += n_steps
        n_gone = max(later.clock - later.totals[WINDOW_START] - self.window, 0)
        later.steps[OLDEST] += n_gone
        later.totals[WINDOW_START] += n_gone
        return later

    def expect_uneven(self, count: int) -> None:
        """Make room to note whose the next ``count`` steps are."""
        needed = min(self.clock - self.totals.item(WINDOW_START) + count, self.window)
        if self.window < UNLIMITED and needed > len(self.arrivals):
            larger = np.zeros(min(needed + needed // 4 + 64, self.window), self.arrivals.dtype)
            larger[np.arange(self.totals[WINDOW_START], self.clock) % len(larger)] = self.streams_in_window()
            self.arrivals = larger

    def streams_in_window(self) -> Array:
        """The stream of each step, oldest first."""
        times = np.arange(self.totals[WINDOW_START], self.clock)
        return self.arrivals[times % len(self.arrivals)] if len(self.arrivals) else times % self.n_streams

    def arrivals_state(self) -> StreamedArray | None:
        """``streams_in_window``, unless the streams have advanced together."""
        first, ring = self.totals.item(WINDOW_START), self.arrivals

        def read(start: int, stop: int) -> Array:
            piece = ring[(first + start) % len(ring) :][: stop - start]
            return np.concatenate([piece, ring[: stop - start - len(piece)]])

        return StreamedArray(ring.dtype, self.clock - first, read) if len(ring) else None

    def restore_arrivals(self, streams: Array, room: int) -> None:
        require(streams.max(initial=0) < self.n_streams, "a step is of no stream")
        require(max(len(streams), 1) <= room <= 2 * (len(streams) + self.n_streams) + 64, "its window has no room")
        self.arrivals = np.roll(np.pad(streams, (0, room - len(streams))), self.totals.item(WINDOW_START) % room)

    def window_counts(self) -> Array:
        """How many steps of each stream are in the window."""
        if len(self.arrivals):
            return np.bincount(self.streams_in_window(), minlength=self.n_streams)
        # The clock stands at stream 0's turn, so the last streams have the odd steps.
        return (self.clock - self.totals[WINDOW_START] + np.arange(self.n_streams)) // self.n_streams


@helper
def count_step(steps: Array, totals: Array, arrivals: Array, stream: int) -> int:
    """Count a new step, which may push the oldest out of the window. Return its id."""
    n_streams, start = steps.shape[1], totals[WINDOW_START]
    if totals[CLOCK] - start == totals[WINDOW]:
        steps[OLDEST, arrivals[start % len(arrivals)] if len(arrivals) else start % n_streams] += 1
        totals[WINDOW_START] += 1
    if len(arrivals):
        arrivals[totals[CLOCK] % len(arrivals)] = stream
    totals[CLOCK] += 1
    steps[NEXT, stream] += 1
    return (steps[NEXT, stream] - 1) * n_streams + stream
