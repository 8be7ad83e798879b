"""Proportional prioritised replay (Schaul et al., *Prioritized Experience Replay*, ICLR 2016)."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import VecNormalize

from ..arrays import Array
from ..checks import real_number, whole_number
from ..codecs.base import State
from ..storage.priorities import Priorities
from .buffer import CompressedReplayBuffer
from .spaces import with_spaces

_MAX_PRIORITY = 1e30


class PrioritizedSamples(NamedTuple):
    """The fields of SB3's batches, and two more."""

    observations: Any  # A tensor, or a dict of them.
    actions: torch.Tensor
    next_observations: Any
    dones: torch.Tensor
    rewards: torch.Tensor
    discounts: torch.Tensor | None
    weights: torch.Tensor  # float32 (batch, 1): importance weights, the largest of them 1.
    keys: Array  # int64 (batch,): for ``update_priorities``.


class PrioritizedReplayBuffer(CompressedReplayBuffer):
    """Samples a transition in proportion to ``(priority + epsilon) ** alpha``.

    It takes all of ``CompressedReplayBuffer``'s arguments. A new transition is as likely as the
    likeliest so far, and at first as one of priority 1.

    :param alpha: from 0, which samples uniformly, to 1.
    :param epsilon: keeps a transition of priority 0 from never being sampled again.
    """

    __module__ = "compressed_replay"  # Pickles name the class by its public path.
    _kind = "prioritized replay buffer"
    _more_options = ("alpha", "epsilon")

    def __init__(self, *arguments: Any, alpha: float = 0.6, epsilon: float = 1e-6, **options: Any) -> None:
        self.alpha, self.epsilon = real_number("alpha", alpha, 0, 1), real_number("epsilon", epsilon, 0, _MAX_PRIORITY)
        super().__init__(*arguments, **options)
        self._priorities = Priorities(self._store)

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None, *, beta: float = 0.4
    ) -> PrioritizedSamples:
        """Draw one transition from each of ``batch_size`` equal parts of the total, with numpy's global generator.

        :param beta: how far the weights make up for the bias, from 0 (not at all) to 1 (wholly).
        """
        batch_size, beta = whole_number("batch_size", batch_size), real_number("beta", beta, 0, 1)
        with self._store.lock:
            places, keys, masses = self._priorities.draw(np.random.random(batch_size))
            batch = self._batch(self._store.reader(), places, env)
        weights = ((masses.min() / masses) ** beta).astype(np.float32).reshape(-1, 1)
        return PrioritizedSamples._make((*batch, self._tensor(weights), keys))

    def update_priorities(self, keys: ArrayLike | torch.Tensor, priorities: ArrayLike | torch.Tensor) -> None:
        """Set the priorities of sampled transitions, at any later time. Those that have gone since are passed over.

        :param keys: a batch's ``keys``, or some of them. If one is there twice, its last priority counts.
        :param priorities: one for each key, such as its absolute TD error.
        """
        keys, values = _flat(keys), _flat(priorities).astype(np.float64, casting="same_kind")
        if len(keys) != len(values):
            raise ValueError(f"There are {len(keys)} keys but {len(values)} priorities. Give one for each key.")
        if len(keys) == 0:
            return
        if not 0 <= values.min() <= values.max() <= _MAX_PRIORITY:
            wrong = np.flatnonzero(~((values >= 0) & (values <= _MAX_PRIORITY)))[0]
            hint = "Pass absolute TD errors." if -np.inf < values[wrong] < 0 else "Has the loss diverged?"
            raise ValueError(
                f"priorities[{wrong}] is {values[wrong]}, but a priority must be from 0 to {_MAX_PRIORITY}. {hint}"
            )
        with self._store.lock:
            if keys.dtype.kind not in "iu" or keys.min() < 0 or keys.max() >= self._priorities.next_key:
                raise ValueError("These keys are not from this buffer. Pass the keys of a batch that it sampled.")
            self._priorities.update(keys.astype(np.int64, copy=False), (values + self.epsilon) ** self.alpha)

    def reset(self) -> None:
        with self._store.lock:
            self._priorities.clear()

    def _arguments(self) -> State:
        return {**super()._arguments(), "alpha": self.alpha, "epsilon": self.epsilon}

    @staticmethod
    def _empty(arguments: State, options: State) -> "PrioritizedReplayBuffer":
        return PrioritizedReplayBuffer(**with_spaces(arguments), **options)

    def _state(self) -> State:
        return {**super()._state(), "priorities": self._priorities.state()}

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self._priorities.restore(state["priorities"])


def _flat(values: ArrayLike | torch.Tensor) -> Array:
    if isinstance(values, torch.Tensor):
        # numpy has no bfloat16.
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values).reshape(-1)
