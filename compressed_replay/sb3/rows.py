"""SB3's grid of rows and envs, laid over a replay's ids."""

import numpy as np

from ..arrays import Array
from ..kernels.jit import kernel
from ..replay import Replay


class Ring:
    """Each step of all envs takes the next row, and then the oldest one's.

    :param origin: the step of each env that took row 0.
    """

    def __init__(self, replay: Replay, origin: int = 0) -> None:
        self._replay, self.origin = replay, origin
        self.width, self.n_rows = replay.n_streams, replay.capacity // replay.n_streams

    @property
    def n_steps(self) -> int:
        return self._replay.n_added // self.width - self.origin

    def size(self) -> int:
        return min(self.n_steps, self.n_rows)

    def ids(self, rows: Array, envs: Array) -> Array:
        """Rows that no step has reached have ids that the replay does not hold."""
        return _ring_ids(rows, envs, self.origin, self.n_steps, self.n_rows, self.width)

    @property
    def view_rows(self) -> int:
        return self.n_rows

    @property
    def n_moves(self) -> int:
        """It changes whenever steps move to other rows."""
        return 0


class Listing(Ring):
    """Where eviction leaves gaps there is no ring. The steps that are kept are listed oldest first, one to a row."""

    def __init__(self, replay: Replay) -> None:
        super().__init__(replay)
        self.width, self.n_rows = 1, replay.capacity

    @property
    def n_steps(self) -> int:
        return len(self._replay)

    def ids(self, rows: Array, envs: Array) -> Array:
        return self._replay.ids(rows)

    @property
    def view_rows(self) -> int:
        return len(self._replay)

    @property
    def n_moves(self) -> int:
        return self._replay.n_added - len(self._replay)


@kernel
def _ring_ids(rows: Array, envs: Array, origin: int, n_steps: int, n_rows: int, width: int) -> Array:
    ids = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        age = (n_steps - 1 - rows[i]) % n_rows
        ids[i] = (origin + n_steps - 1 - age) * width + envs[i]
    return ids
