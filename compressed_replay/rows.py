"""A grid of rows and envs, as SB3 and TorchRL have, laid over a replay's ids."""

import numpy as np

from .arrays import Array
from .checks import wrapped
from .kernels.jit import lean_kernel
from .replay import Replay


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
        ids = np.empty(len(rows), np.int64)
        if rows.dtype != np.int64 or not _ring_ids(rows, envs, self.origin, self.n_steps, self.n_rows, self.width, ids):
            return self.ids(wrapped(rows, self.n_rows), envs)  # This converts them, or raises.
        return ids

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


@lean_kernel
def _ring_ids(rows: Array, envs: Array, origin: int, n_steps: int, n_rows: int, width: int, ids: Array) -> bool:
    """Return whether all the rows exist. Negative ones count from the end."""
    for i in range(len(rows)):
        if not -n_rows <= rows[i] < n_rows:
            return False
        age = (n_steps - 1 - rows[i]) % n_rows
        ids[i] = (origin + n_steps - 1 - age) * width + envs[i]
    return True
