"""n-step returns, in the arithmetic of SB3's ``NStepReplayBuffer`` so that every bit agrees."""

import numpy as np

from .arrays import Array


def n_step_returns(rewards: Array, ends: Array, gamma: float) -> tuple[Array, Array, Array]:
    """Sum discounted rewards up to and including each sequence's first end.

    :param rewards: float32, (batch, n_steps).
    :param ends: bool, (batch, n_steps): whether nothing follows a step.
    :return: the returns and the discounts of what follows, both (batch, 1), and each last step.
    """
    n_steps = rewards.shape[1]
    last = np.where(ends.any(axis=1), ends.argmax(axis=1), n_steps - 1)
    mask = np.arange(n_steps) <= last[:, None]
    weights = gamma ** np.arange(n_steps, dtype=np.float32).reshape(1, -1)
    discounts = gamma ** mask.sum(axis=1, keepdims=True).astype(np.float32)
    return (rewards * weights * mask).sum(axis=1, keepdims=True), discounts, last
