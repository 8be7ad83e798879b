"""Stable-Baselines3's replay buffer interface, over a ``Replay``."""

import functools
from collections import Counter
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from ..arrays import Array, State
from ..checks import real_number, require, whole_number
from ..replay import MAX_STREAMS, Replay
from ..rows import Listing, Ring
from ..sampling.returns import MAX_N_STEPS
from ..snapshot import cleared_steps
from ..storage.schema import Field
from ..wrapper import ReplayWrapper
from . import stock
from .model import agreed_returns, building_model, silence_warning, training_model
from .signature import END_FIELDS, Observations, Signature
from .spaces import Space, space_state, with_spaces
from .views import FieldView, ReadOnlyDict

Samples = ReplayBufferSamples | DictReplayBufferSamples

_CPU = torch.device("cpu")


def _column_view(name: str) -> Any:
    def get(self: CompressedReplayBuffer) -> FieldView:
        return FieldView(self.replay, self._rows, name, self._n_assigned, ends_all_envs=self.optimize_memory_usage)

    return property(get, lambda self, values: get(self).assign(values))


class CompressedReplayBuffer(ReplayWrapper, ReplayBuffer):
    """A replay buffer that returns exactly what SB3's own would, from a small share of the memory.

    It stands in for ``ReplayBuffer``, ``DictReplayBuffer`` and ``NStepReplayBuffer``, and takes
    their arguments. One thread may sample while another adds.

    :param optimize_memory_usage: makes the batches those of SB3's buffer with that option. It saves no more memory.
    :param n_steps: the number of rewards that a sampled return sums. By default the model's, or else 1.
    :param gamma: their discount. By default the model's, or else 0.99.
    :param options: ``max_error`` and others that allow loss (``docs/lossy.md``); ``max_bytes`` and
        ``eviction`` (``docs/budgets.md``), under which the views list what is kept as (n, 1, ...).
    """

    __module__ = "compressed_replay"  # Pickles name the class by its public path.
    KIND = "replay buffer"

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int | None = None,
        gamma: float | None = None,
        **options: Any,
    ) -> None:
        # The base classes' constructors are not called: they allocate the full arrays.
        n_envs = whole_number("n_envs", n_envs, most=MAX_STREAMS)
        capacity = max(whole_number("buffer_size", buffer_size, least=0) // n_envs, 1) * n_envs
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.optimize_memory_usage = bool(optimize_memory_usage)
        self.handle_timeout_termination = bool(handle_timeout_termination)
        self.last_clips: dict[str, int] = {}  # The number of the last clip taken from each remote actor.

        self._signature = Signature(observation_space, action_space, n_envs)
        options = self._replay_options(self._signature.options(options))
        self.replay = Replay(capacity, n_envs, fields=self._replay_fields(options), end_fields=END_FIELDS, **options)
        self._rows = Ring(self.replay) if self.replay.settings.keeps_a_window else Listing(self.replay)
        self._n_assigned = Counter[str]()
        self.device = get_device(device)

        self.n_steps, self.gamma = 1 if n_steps is None else n_steps, 0.99 if gamma is None else gamma
        self._n_steps_is_given, self._knows_model = n_steps is not None, False
        model, is_loading = building_model(self)
        if model and is_loading:  # A model that was saved must open, so any contradiction waits until it trains.
            self._n_steps, self._gamma = n_steps or model.n_steps, model.gamma if gamma is None else gamma
        elif model:
            (self.n_steps, self.gamma), self._knows_model = agreed_returns(model, n_steps, gamma), True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        silence_warning(cls.__name__)

    def _replay_options(self, options: dict[str, Any]) -> dict[str, Any]:
        self._check_options(options, CompressedReplayBuffer)
        return options

    def _replay_fields(self, options: dict[str, Any]) -> dict[str, Field]:
        return self._signature.fields

    def _meet_model(self) -> None:
        """A buffer that was loaded or built apart takes up a model's settings when that first trains from it."""
        if not self._knows_model and (model := training_model(self)):
            n_steps = self.n_steps if self._n_steps_is_given else None
            self.n_steps, self.gamma = agreed_returns(model, n_steps, self.gamma if self.n_steps > 1 else None)
            self.device, self._knows_model = model.device, True

    @property
    def n_steps(self) -> int:
        return self._n_steps

    @n_steps.setter
    def n_steps(self, n_steps: int) -> None:
        self._n_steps, self._n_steps_is_given = whole_number("n_steps", n_steps, most=MAX_N_STEPS), True

    @property
    def gamma(self) -> float:
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._gamma = real_number("gamma", gamma, 0, 1)

    @property
    def n_envs(self) -> int:
        return self.replay.n_streams

    @n_envs.setter
    def n_envs(self, n_envs: int) -> None:
        if "replay" in vars(self) and n_envs != self.n_envs:
            raise AttributeError("n_envs cannot be changed later. Build another buffer.")

    @property
    def buffer_size(self) -> int:
        return self._rows.n_rows

    @buffer_size.setter
    def buffer_size(self, n_rows: int) -> None:
        if "replay" in vars(self) and n_rows != self.buffer_size:
            raise AttributeError(
                "buffer_size cannot be changed. from_stock(buffer, buffer_size=...) makes a resized copy."
            )

    @property
    def pos(self) -> int:
        if not self.replay.settings.keeps_a_window and type(self).add is not CompressedReplayBuffer.add:
            raise RuntimeError(
                "With max_bytes or eviction, transitions move to other rows, so an array of your own cannot be "
                "indexed by pos. Keep such data in a Dict observation, or as a field of a Replay."
            )
        return self._rows.n_steps % self.buffer_size

    @pos.setter
    def pos(self, pos: int) -> None:
        if pos != self.pos:
            raise AttributeError("pos follows from what was added, and cannot be set. reset() empties the buffer.")

    @property
    def full(self) -> bool:
        return self._rows.size() == self.buffer_size

    @full.setter
    def full(self, full: bool) -> None:
        with self.replay.lock:
            if full and self.replay.settings.keeps_a_window and self._rows.size() == 0:
                self._rows.origin -= self.buffer_size  # Rows that were never written read as zeros, as in SB3.
            elif full != self.full:
                raise AttributeError("full follows from what was added, and cannot be set. reset() empties the buffer.")

    def size(self) -> int:
        return self._rows.size()

    def reset(self) -> None:
        with self.replay.lock:
            self._rows.origin = self.replay.n_added // self.n_envs
            self.replay.clear()

    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: Array,
        reward: Array,
        done: Array,
        infos: list[dict[str, Any]],
    ) -> None:
        """Add one step of every env. The arrays are not kept, and may be reused."""
        heeded = infos if self.handle_timeout_termination else None
        self.replay.add(self._signature.step(obs, next_obs, action, reward, done, heeded))

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:  # type: ignore[override]
        """Draw transitions uniformly, with the same two calls of numpy's global generator as SB3 makes."""
        self._meet_model()
        with self.replay.lock:
            if (size := self.size()) == 0:
                raise ValueError("Cannot sample: the buffer is empty. Add transitions first.")
            if self.optimize_memory_usage and self.replay.settings.keeps_a_window and self.full and size > 1:
                # SB3 has then overwritten the oldest row's observation, and leaves that row out.
                return self._get_samples((np.random.randint(1, size, size=batch_size) + self.pos) % size, env)
            return self._get_samples(np.random.randint(0, size, size=batch_size), env)

    def _get_samples(self, batch_inds: Array, env: VecNormalize | None = None) -> Samples:  # type: ignore[override]
        with self.replay.lock:
            rows, width = np.asarray(batch_inds), self._rows.width
            # With one env there is no choice, and numpy draws nothing.
            envs = np.random.randint(0, width, size=len(rows)) if width > 1 else np.zeros(len(rows), np.int64)
            shares_next = self.optimize_memory_usage and stock.can_share_next(self)
            return self._samples(self._read(self._rows.ids(rows, envs), env, next_from_successor=shares_next), env)

    def _read(self, ids: Array, env: VecNormalize | None, **options: Any) -> dict[str, Any]:
        return self.replay.get(
            ids,
            n_steps=self._n_steps if self._n_steps > 1 else None,
            gamma=self._gamma,
            reward="rewards",
            transform_rewards=functools.partial(self._normalize_reward, env=env) if self._n_steps > 1 else None,
            missing_ok=True,
            as_numpy=env is not None or self.replay.device == _CPU,
            **options,
        )

    def _samples(self, batch: dict[str, Any], env: VecNormalize | None) -> Samples:
        rewards, discounts = batch["rewards"].reshape(-1, 1), batch.get("discount")
        return (ReplayBufferSamples if self._signature.keys is None else DictReplayBufferSamples)(
            self._observation_tensors(self._signature.observations(batch, following=False), env),
            self.to_torch(batch["actions"], copy=False),
            self._observation_tensors(self._signature.observations(batch, following=True), env),
            self.to_torch((batch["dones"] * (1 - batch["timeouts"])).reshape(-1, 1), copy=False),
            self.to_torch(self._normalize_reward(rewards, env) if discounts is None else rewards, copy=False),
            None if discounts is None else self.to_torch(discounts.reshape(-1, 1), copy=False),
        )

    def to_torch(self, array: Array, copy: bool = True) -> torch.Tensor:
        if not copy and type(array) is np.ndarray and self.replay.device == _CPU:
            return torch.from_numpy(array)  # In a third of the time.
        return super().to_torch(array, copy)

    def _observation_tensors(self, observations: Any, env: VecNormalize | None) -> Any:
        observations = self._normalize_obs(observations, env)
        if isinstance(observations, dict):
            return {key: self.to_torch(array, copy=False) for key, array in observations.items()}
        return self.to_torch(observations, copy=False)

    actions = _column_view("actions")
    rewards = _column_view("rewards")
    dones = _column_view("dones")
    timeouts = _column_view("timeouts")

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """A read-only ``LazyArray`` of (rows, envs, ...), or a dict of them. Unwritten rows are zeros."""
        return self._observation_views(following=False)

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        return self._observation_views(following=True)

    def _observation_views(self, following: bool) -> Any:
        names = self._signature.next_names if following else self._signature.names
        views = self._signature.observations(
            {name: FieldView(self.replay, self._rows, name) for name in names}, following
        )
        return ReadOnlyDict(views) if isinstance(views, dict) else views

    def _arguments(self) -> State:
        names = ("n_envs", "optimize_memory_usage", "handle_timeout_termination", "n_steps", "gamma")
        return {
            "buffer_size": self.replay.capacity,
            "observation_space": space_state(self._signature.observation_space),
            "action_space": space_state(self._signature.action_space),
            **{name: getattr(self, name) for name in names},
        }

    def _state(self) -> State:
        return {**super()._state(), "origin": self._rows.origin, "last_clips": self.last_clips}

    @staticmethod
    def _empty(state: State) -> CompressedReplayBuffer:
        return CompressedReplayBuffer(**with_spaces(state["arguments"]), **state["options"])

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self._rows.origin = int(state["origin"]) if "origin" in state else cleared_steps(state, self.n_envs)
        require(0 <= self._rows.n_steps < 1 << 50, "its first row lies outside it")
        last_clips = state["last_clips"] if "last_clips" in state else state["store"].get("last_clips", {})
        self.last_clips = {source: int(number) for source, number in last_clips.items()}
        self._n_steps_is_given = self.n_steps > 1

    @classmethod
    def from_stock(cls, source: ReplayBuffer, **options: Any) -> Self:
        """Copy an SB3 buffer, or one of ours, with its transitions in the same rows and SB3's settings of it.

        :param options: other settings, such as another ``buffer_size``, and any for loss or budgets.
        """
        buffer, steps = cls(**{**stock.settings_of(source), **options}), stock.valid_steps(source)
        if buffer.n_envs != source.dones.shape[1]:
            raise ValueError(f"n_envs must stay {source.dones.shape[1]}, since each row has a transition of every env.")
        if buffer.buffer_size == source.buffer_size and buffer.replay.settings.keeps_a_window:
            buffer._rows.origin = -steps.start
        for obs, next_obs, actions, rewards, dones, timeouts in stock.transitions(source, steps):
            buffer.replay.add(
                buffer._signature.step(obs, next_obs, actions, rewards, dones, None) | {"timeouts": timeouts}
            )
        return buffer

    def to_stock(self) -> ReplayBuffer:
        """Decompress into a ``ReplayBuffer``, ``DictReplayBuffer`` or ``NStepReplayBuffer``, at full size."""
        with self.replay.lock:
            return stock.copy_of(self)


silence_warning(CompressedReplayBuffer.__name__)
