"""A replay's fields as the arrays of SB3's buffer."""

from collections import Counter
from typing import Any, NoReturn

import numpy as np

from ..arrays import Array
from ..replay import Replay
from ..rows import Ring
from .lazy_array import LazyArray

_NO_OVERWRITING = "Stored observations cannot be overwritten. Add new transitions instead, or change a .copy()."


class FieldView(LazyArray):
    """:param n_assigned: how often each field was replaced whole. Without it, the view is read-only.
    :param ends_all_envs: whether SB3 may write to the last row of ``dones`` to end every env's episode.
    """

    def __init__(
        self, replay: Replay, rows: Ring, name: str, n_assigned: Counter[str] | None = None, ends_all_envs: bool = False
    ) -> None:
        field = replay.fields[name]
        super().__init__((rows.view_rows, rows.width, *field.shape), field.dtype)
        self._replay, self._rows, self._name, self._n_assigned = replay, rows, name, n_assigned
        self._n_moves, self._assignment = rows.n_moves, n_assigned[name] if n_assigned else 0
        self._ends_all_envs = ends_all_envs and name == "dones" and rows.width < replay.n_streams

    def assign(self, values: Any) -> None:
        """Do what ``buffer.name = values`` does."""
        assert self._n_assigned is not None
        is_itself = isinstance(values, FieldView) and values._replay is self._replay and values._name == self._name
        if not (is_itself and values._assignment == self._assignment):
            self[:] = values
            self._n_assigned[self._name] += 1

    def _read(self, rows: Array, envs: Array) -> Array:
        if self._n_assigned and self._n_assigned[self._name] != self._assignment:
            raise RuntimeError(
                f"This view is from before {self._name} was replaced. To keep old values, take a .copy()."
            )
        with self._replay.lock:
            return self._replay.get(self._rows.ids(rows, envs), [self._name], missing_ok=True, as_numpy=True)[
                self._name
            ]

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._n_assigned is None:
            raise TypeError(_NO_OVERWRITING)
        with self._replay.lock:
            super().__setitem__(key, value)

    def _write(self, rows: Array, envs: Array, values: Array) -> None:
        replay = self._replay
        if self._rows.n_moves != self._n_moves:
            raise RuntimeError("Eviction has moved the transitions since this view was taken. Take a new one.")
        if self._ends_all_envs and rows.tolist() == [len(replay) - 1]:
            rows = np.arange(max(len(replay) - replay.n_streams, 0), len(replay))
            values = values.repeat(len(rows))
        ids = self._rows.ids(rows, envs)
        is_held = ids >= replay.ids(0) if len(replay) else np.zeros(len(ids), bool)
        if values[~is_held].any():
            raise IndexError(
                f"Row {rows[~is_held][0]} holds no transition yet, and cannot be written to. "
                f"To change all that do, write to {self._name}[: buffer.size()]."
            )
        replay.update(ids[is_held], {self._name: values[is_held]})


class ReadOnlyDict(dict[Any, FieldView]):
    """A copy or a pickle of it is a plain dict."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NO_OVERWRITING)

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)
