"""n-step returns, in the arithmetic of SB3's ``NStepReplayBuffer`` so that every bit agrees."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..checks import real_number, whole_number
from ..storage.reader import Reader
from ..storage.schema import Schema

MAX_N_STEPS = 1 << 16


class Returns(NamedTuple):
    """How to sum rewards.

    :param reward: the field that holds them.
    :param transform: is applied to them first, as an array of (batch, n_steps).
    """

    n_steps: int
    gamma: float
    reward: str
    transform: Callable[[Array], Array] | None

    @classmethod
    def checked(
        cls, schema: Schema, names: Collection[str], n_steps: int, gamma: float, reward: str, transform: Any
    ) -> Returns:
        """:param names: the fields that are read beside the return."""
        field = schema.fields[reward] if reward in schema.column_fields else None
        if field is None or field.nbytes != field.dtype.itemsize or field.dtype.kind not in "buif" or field.bfloat16:
            raise ValueError(
                f"n_steps needs a field {reward!r} of one number a step. If it has another name, pass reward=."
            )
        if "discount" in names or "last_id" in names:
            raise ValueError(
                "n_steps adds 'discount' and 'last_id'. Leave your fields of those names out with fields=."
            )
        return cls(
            whole_number("n_steps", n_steps, most=MAX_N_STEPS), real_number("gamma", gamma, 0, 1), reward, transform
        )

    def of(self, reader: Reader, ids: Array) -> tuple[Array, Array, Array]:
        """Sum up to an episode's end, a gap or the newest step.

        :return: the returns, the discounts of what follows, and the ids of the last steps.
        """
        places = np.empty((len(ids), self.n_steps, 2), np.int64)
        counts = np.maximum(reader.follow(ids, self.n_steps, places=places), 1)
        rewards = reader.columns((self.reward,), places.reshape(-1, 2))[self.reward].reshape(-1, self.n_steps)
        if rewards.dtype.kind != "f":
            rewards = rewards.astype(np.float32)
        if self.transform:
            rewards = self.transform(rewards)
        steps, powers = _powers(self.gamma, self.n_steps, rewards.dtype)
        returns = (rewards * powers[:-1] * (steps < counts[:, None])).sum(axis=1)
        return returns, powers[counts], ids + reader.steps.shape[1] * (counts - 1)


@functools.lru_cache(16)
def _powers(gamma: float, n_steps: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    return np.arange(n_steps), gamma ** np.arange(n_steps + 1, dtype=np.result_type(dtype, np.float32))
