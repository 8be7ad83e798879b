"""Proportional prioritised replay (Schaul et al., *Prioritized Experience Replay*, ICLR 2016)."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import VecNormalize

from ..arrays import Array, State, as_numpy
from ..checks import real_number, whole_number
from .buffer import CompressedReplayBuffer
from .spaces import with_spaces


def _passed_on(name: str) -> Any:
    return property(lambda self: getattr(self.replay, name), lambda self, value: setattr(self.replay, name, value))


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
    KIND = "prioritized replay buffer"

    def __init__(self, *arguments: Any, alpha: float = 0.6, epsilon: float = 1e-6, **options: Any) -> None:
        super().__init__(*arguments, alpha=real_number("alpha", alpha, 0, 1), epsilon=epsilon, **options)
        self.beta = 0.4

    def _replay_options(self, options: dict[str, Any]) -> dict[str, Any]:
        self._check_options(options, CompressedReplayBuffer, also=("alpha", "epsilon"))
        return options

    alpha = _passed_on("alpha")
    epsilon = _passed_on("epsilon")

    @property
    def beta(self) -> float:
        """The default of ``sample``."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta = real_number("beta", beta, 0, 1)

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None, *, beta: float | None = None
    ) -> PrioritizedSamples:
        """Draw one transition from each of ``batch_size`` equal parts of the total, with numpy's global generator.

        :param beta: how far the weights make up for the bias, from 0 (not at all) to 1 (wholly).
        """
        if getattr(self._get_samples, "__func__", None) is not CompressedReplayBuffer._get_samples:
            raise TypeError(
                "A prioritised buffer draws keys, not rows, so it cannot call your _get_samples. Override sample."
            )
        self._meet_model()
        with self.replay.lock:
            keys, weights = self.replay.draw(
                whole_number("batch_size", batch_size), beta=self._beta if beta is None else beta, rng=np.random
            )
            batch = self._read(keys, env, extra={"weight": weights})
        weight_column = self.to_torch(batch["weight"].reshape(-1, 1), copy=False)
        return PrioritizedSamples._make((*self._samples(batch, env), weight_column, keys))

    def update_priorities(self, keys: ArrayLike | torch.Tensor, priorities: ArrayLike | torch.Tensor) -> None:
        """Set the priorities of sampled transitions, at any later time. Those that have gone since are passed over.

        :param keys: a batch's ``keys``, or some of them. If one is there twice, its last priority counts.
        :param priorities: one for each key, such as its absolute TD error.
        """
        keys, priorities = as_numpy(keys).reshape(-1), as_numpy(priorities).reshape(-1)
        if len(keys) != len(priorities):
            raise ValueError(f"There are {len(keys)} keys but {len(priorities)} priorities. Give one for each key.")
        self.replay.update(keys, priority=priorities)

    def _arguments(self) -> State:
        return {**super()._arguments(), "alpha": self.alpha, "epsilon": self.epsilon}

    def _state(self) -> State:
        return {**super()._state(), "beta": self.beta}

    @staticmethod
    def _empty(state: State) -> PrioritizedReplayBuffer:
        return PrioritizedReplayBuffer(**with_spaces(state["arguments"]), **state["options"])

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self.beta = state.get("beta", self.beta)
