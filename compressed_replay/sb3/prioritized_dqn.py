"""SB3's DQN, trained from prioritised replay."""

import warnings
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN
from torch.nn import functional

from ..checks import real_number
from .model import silence_warning
from .prioritized import PrioritizedReplayBuffer, PrioritizedSamples


class PrioritizedDQN(DQN):
    """Weights its loss by importance, and gives each sampled transition its absolute TD error as priority.

    It takes all of ``DQN``'s arguments. ``alpha`` and the buffer's other options go in ``replay_buffer_kwargs``.

    :param beta_initial: the exponent of the importance weights at the start of ``learn``.
    :param beta_final: the same at its end; in between it moves linearly.
    """

    def __init__(self, *arguments: Any, beta_initial: float = 0.4, beta_final: float = 1.0, **options: Any) -> None:
        self.beta_initial = real_number("beta_initial", beta_initial, 0, 1)
        self.beta_final = real_number("beta_final", beta_final, 0, 1)
        super().__init__(*arguments, **options)

    @property
    def beta(self) -> float:
        return float(np.interp(self._current_progress_remaining, (0, 1), (self.beta_final, self.beta_initial)))

    def _setup_model(self) -> None:
        self.replay_buffer_class = self.replay_buffer_class or PrioritizedReplayBuffer
        _check_buffer(self.replay_buffer_class)
        with warnings.catch_warnings():
            silence_warning(self.replay_buffer_class.__name__)
            super()._setup_model()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        buffer: Any = self.replay_buffer
        _check_buffer(type(buffer))
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        losses, beta = [], self.beta
        for _ in range(gradient_steps):
            batch = buffer.sample(batch_size, self._vec_normalize_env, beta=beta)
            values, targets = self._values_and_targets(batch)
            # First, so that a diverged batch is refused before it reaches the weights.
            buffer.update_priorities(batch.keys, (values - targets).abs())
            loss = (batch.weights * functional.smooth_l1_loss(values, targets, reduction="none")).mean()
            self.policy.optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            self.policy.optimizer.step()
            losses.append(loss.item())
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
        self.logger.record("train/beta", beta)

    def _values_and_targets(self, batch: PrioritizedSamples) -> tuple[torch.Tensor, torch.Tensor]:
        """Each (batch, 1), as in ``DQN``."""
        with torch.no_grad():
            best = self.q_net_target(batch.next_observations).amax(dim=1, keepdim=True)
            discounts = self.gamma if batch.discounts is None else batch.discounts
            targets = batch.rewards + (1 - batch.dones) * discounts * best
        return self.q_net(batch.observations).gather(1, batch.actions.long()), targets


def _check_buffer(kind: type) -> None:
    if not issubclass(kind, PrioritizedReplayBuffer):
        raise TypeError(
            f"PrioritizedDQN needs a PrioritizedReplayBuffer, not a {kind.__name__}. Leave replay_buffer_class out, "
            "or convert a filled buffer with PrioritizedReplayBuffer.from_stock."
        )
