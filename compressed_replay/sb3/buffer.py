"""Stable-Baselines3's replay buffer interface over the store."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from ..arrays import Array
from ..checks import real_number, whole_number
from ..codecs.base import State
from ..returns import n_step_returns
from ..storage import lookup
from ..storage.reader import NOWHERE, Reader
from ..storage.store import Store
from ..stored import Stored
from ..transfer import stacks_on
from . import stock
from .signature import Observations, Signature
from .spaces import Space, space_state, with_spaces
from .views import LazyArray, wrapped

Samples = ReplayBufferSamples | DictReplayBufferSamples

_CPU = torch.device("cpu")
_STACKING_DEVICES = ("cuda",)  # Those that are sent frames, and stack them themselves.
_MAX_ENVS = 1 << 20
_MAX_N_STEPS = 1 << 16


def _span(box: spaces.Box) -> float:
    return float(box.high.max()) - float(box.low.min()) if box.low.size else 0.0


def _column_view(name: str) -> Any:
    def get(self: "CompressedReplayBuffer") -> LazyArray:
        column = self._store.schema.record[name]
        read, write = functools.partial(self._read_column, name), functools.partial(self._write_column, name)
        return LazyArray((*self._grid, *column.shape), column.base, read, write)

    return property(get, lambda self, values: get(self).__setitem__(slice(None), values))


class CompressedReplayBuffer(Stored, ReplayBuffer):
    """A replay buffer that returns exactly what SB3's own would, from a small share of the memory.

    It stands in for ``ReplayBuffer``, ``DictReplayBuffer`` and ``NStepReplayBuffer``, and takes
    their arguments. One thread may sample while another adds.

    :param optimize_memory_usage: accepted and ignored: frames are always shared.
    :param n_steps: the number of rewards that a sampled return sums.
    :param gamma: their discount. Give the model's: SB3 does not pass it on.
    :param options: ``max_error`` and others that allow loss (``docs/lossy.md``); ``max_bytes`` and
        ``eviction`` (``docs/budgets.md``), under which the views list what is kept as (n, 1, ...).
    """

    __module__ = "compressed_replay"  # Pickles name the class by its public path.
    _kind = "replay buffer"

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
        n_steps: int = 1,
        gamma: float = 0.99,
        **options: Any,
    ) -> None:
        # The base classes' constructors are not called: they allocate the full arrays.
        settings = self._parse(options, CompressedReplayBuffer)
        self.n_envs = whole_number("n_envs", n_envs, most=_MAX_ENVS)
        n_rows = max(whole_number("buffer_size", buffer_size, least=0) // self.n_envs, 1)
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.optimize_memory_usage = bool(optimize_memory_usage)
        self.handle_timeout_termination = bool(handle_timeout_termination)
        self.n_steps = whole_number("n_steps", n_steps, most=_MAX_N_STEPS)
        self.gamma = real_number("gamma", gamma, 0, 1)

        self._signature = signature = Signature(observation_space, action_space, self.n_envs)
        keys: Sequence[str | None] = signature.keys or [None]
        entries = zip(keys, signature.entries, strict=True)
        spans = {key: _span(entry) for key, entry in entries if isinstance(entry, spaces.Box)}
        criteria = settings.criteria(dict(zip(keys, signature.schema.fields, strict=True)), spans)
        self._store = Store(signature.schema, self.n_envs, n_rows * self.n_envs, settings, criteria)
        self._width = self.n_envs if self._store.in_rows else 1  # Of the views.
        self.buffer_size = self._store.capacity // self._width
        self.device = get_device(device)

    @property
    def pos(self) -> int:
        return (self._store.n_steps if self._store.in_rows else self.size()) % self.buffer_size

    @pos.setter
    def pos(self, pos: int) -> None:
        if pos != self.pos:
            raise AttributeError("pos follows from what was added, and cannot be set. reset() empties the buffer.")

    @property
    def full(self) -> bool:
        return self.size() == self.buffer_size

    @full.setter
    def full(self, full: bool) -> None:
        with self._store.lock:
            if full and self._store.in_rows and self.size() == 0:
                self._store.clear(self.buffer_size)  # Rows that were never written read as zeros, as in SB3.
            elif full != self.full:
                raise AttributeError("full follows from what was added, and cannot be set. reset() empties the buffer.")

    def size(self) -> int:
        return self._store.n_transitions // self._width

    def reset(self) -> None:
        with self._store.lock:
            self._store.clear()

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
        pairs = self._signature.pairs(obs, next_obs)
        columns = self._signature.columns(action, reward, done, infos if self.handle_timeout_termination else None)
        with self._store.lock:
            self._store.add(pairs, columns)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:  # type: ignore[override]
        """Draw transitions uniformly, with the same two calls of numpy's global generator as SB3 makes."""
        with self._store.lock:
            if (size := self.size()) == 0:
                raise ValueError("Cannot sample: the buffer is empty. Add transitions first.")
            return self._get_samples(np.random.randint(0, size, size=batch_size), env)

    def _get_samples(self, batch_inds: Array, env: VecNormalize | None = None) -> Samples:  # type: ignore[override]
        with self._store.lock:
            rows, reader = wrapped(np.asarray(batch_inds), self._grid[0]), self._store.reader()
            # With one env there is no choice, and numpy draws nothing.
            envs = (
                np.random.randint(0, self._width, size=len(rows)) if self._width > 1 else np.zeros(len(rows), np.int64)
            )
            return self._batch(reader, self._locate(reader, rows, envs), env)

    def _batch(self, reader: Reader, places: Array, env: VecNormalize | None) -> Samples:
        schema, count, last_places = self._store.schema, len(places), places
        records = last_records = reader.records(places)
        first = last = schema.structured(records)
        discounts = None
        if self.n_steps == 1:
            rewards = self._normalize_reward(first["rewards"].reshape(-1, 1).copy(), env)
        else:
            sequences = reader.follow(places, self.n_steps)
            steps = schema.structured(reader.records(sequences.reshape(-1, 2))).reshape(-1, self.n_steps)
            ends = np.logical_or(steps["dones"], steps["timeouts"])
            ends[:, :-1] |= sequences[:, 1:, 0] < 0
            rewards, discounts, step = n_step_returns(self._normalize_reward(steps["rewards"], env), ends, self.gamma)
            last_places = sequences[np.arange(count), step]
            last_records = reader.records(last_places)
            last = schema.structured(last_records)

        wanted = places, records, last_places, last_records
        both = [self._observations(reader, field, wanted, env) for field in range(len(schema.fields))]
        return (ReplayBufferSamples if self._signature.keys is None else DictReplayBufferSamples)(
            self._observation_tensors([array[:count] for array in both], env),
            self._tensor(first["actions"].copy()),
            self._observation_tensors([array[count:] for array in both], env),
            self._tensor((last["dones"] * (1 - last["timeouts"])).reshape(-1, 1)),
            self._tensor(rewards),
            None if discounts is None else self._tensor(discounts),
        )

    def _observations(self, reader: Reader, field: int, wanted: tuple[Array, ...], env: VecNormalize | None) -> Any:
        if env is None and self._store.device.type in _STACKING_DEVICES:
            stacks = stacks_on(self.device, reader, field, *wanted)
            if stacks is not None:
                return stacks
        return reader.observations(field, *wanted)

    def to_torch(self, array: Array, copy: bool = True) -> torch.Tensor:
        if not copy and type(array) is np.ndarray and self._store.device == _CPU:
            return torch.from_numpy(array)  # In a third of the time.
        return super().to_torch(array, copy)

    def _tensor(self, array: Array) -> torch.Tensor:
        return self.to_torch(array, copy=False)

    def _observation_tensors(self, arrays: list[Array], env: VecNormalize | None) -> Any:
        observations = self._normalize_obs(self._signature.observations(arrays), env)
        if isinstance(observations, dict):
            return {key: self._tensor(array) for key, array in observations.items()}
        return self._tensor(observations)

    def _locate(self, reader: Reader, rows: Array, envs: Array) -> Array:
        if not self._store.in_rows:
            return reader.locate(rows)
        return lookup.locate_in_ring(reader.table, rows, envs, self.n_envs, self._store.n_steps, self.buffer_size)

    @property
    def _grid(self) -> tuple[int, int]:
        return self.buffer_size if self._store.in_rows else self.size(), self._width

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
        views = [
            LazyArray((*self._grid, *shape), dtype, functools.partial(self._read_field, i, following))
            for i, (shape, dtype) in enumerate(self._store.schema.fields)
        ]
        return self._signature.observations(views)

    def _read_field(self, field: int, following: bool, rows: Array, envs: Array) -> Array:
        with self._store.lock:
            reader = self._store.reader()
            places = self._locate(reader, rows, envs)
            records = reader.records(places)
            first, second = (NOWHERE, places) if following else (places, NOWHERE)
            return reader.observations(field, first, records, second, records)

    def _read_column(self, name: str, rows: Array, envs: Array) -> Array:
        with self._store.lock:
            reader = self._store.reader()
            return self._store.schema.structured(reader.records(self._locate(reader, rows, envs)))[name]

    def _write_column(self, name: str, rows: Array, envs: Array, values: Array) -> None:
        with self._store.lock:
            if (
                name == "dones"
                and self.optimize_memory_usage
                and self._width < self.n_envs
                and rows.tolist() == [self.size() - 1]
            ):
                # SB3 ends the last step of all envs by writing to the last row.
                rows, values = np.arange(max(self.size() - self.n_envs, 0), self.size()), values.repeat(self.n_envs)
            self._store.write(name, self._locate(self._store.reader(), rows, envs), values)

    @property
    def _plain_bytes(self) -> int:
        schema = self._store.schema
        return 2 * sum(schema.field_bytes) + sum(schema.record[name].itemsize for name in stock.COLUMNS)

    def _arguments(self) -> State:
        names = ("n_envs", "optimize_memory_usage", "handle_timeout_termination", "n_steps", "gamma")
        return {
            "buffer_size": self._store.capacity,
            "observation_space": space_state(self.observation_space),
            "action_space": space_state(self.action_space),
            **{name: getattr(self, name) for name in names},
        }

    @staticmethod
    def _empty(arguments: State, options: State) -> "CompressedReplayBuffer":
        return CompressedReplayBuffer(**with_spaces(arguments), **options)

    @classmethod
    def from_stock(cls, source: ReplayBuffer, **options: Any) -> Self:
        """Compress an SB3 buffer, keeping its transitions in the same rows and its settings unless overridden."""
        buffer = cls(**{**stock.settings_of(source), **options})
        steps = stock.valid_steps(source)
        buffer._store.clear(steps.start if buffer._store.in_rows and buffer.buffer_size == source.buffer_size else 0)
        for obs, next_obs, columns in stock.transitions(source, steps):
            buffer._store.add(buffer._signature.pairs(obs, next_obs), columns)
        return buffer

    def to_stock(self) -> ReplayBuffer:
        """Decompress into a ``ReplayBuffer``, ``DictReplayBuffer`` or ``NStepReplayBuffer``, at full size."""
        if self.n_steps > 1 and not self._store.in_rows:
            raise ValueError("SB3's n-step returns would cross the gaps that eviction leaves. Set n_steps to 1 first.")
        with self._store.lock:
            return stock.copy_of(self)
