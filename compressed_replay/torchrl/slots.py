"""TorchRL's numbered slots and nested keys, laid over a ``Replay``."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from ..arrays import Array, State
from ..checks import require
from ..policy.settings import LIMIT_NAMES
from ..replay import Replay
from ..rows import Ring
from ..storage.schema import NEXT, Field
from ..storage.staging import conformed
from ..wrapper import ReplayWrapper

Key = tuple[str, ...]  # It is empty where a step is one bare tensor.
Data = TensorDictBase | torch.Tensor

ONE_PROCESS = "A CompressedStorage cannot be shared between processes. Send the steps to the one that built it."
_COUNTERS = "index", "step_count"  # These rise by one a row. Less their row they are constant, and so they pack.
_MOST_PACKED_BYTES = 8  # So small a value packs better as a column than it shares frames with its twin.


class Leaf(NamedTuple):
    """One tensor of a step."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def refuse_other_process(process_id: int) -> None:
    """A forked process has a copy of the steps, and what it wrote would never reach the original."""
    if os.getpid() != process_id:
        raise RuntimeError(ONE_PROCESS)


def _field_name(key: Key | str) -> str:
    """``("next", "pixels")`` gets the name that makes it the twin of ``"pixels"``."""
    key = (key,) if isinstance(key, str) else key
    prefix, rest = (NEXT, key[1:]) if len(key) > 1 and key[0] == "next" else ("", key)
    return prefix + repr(rest[0] if len(rest) == 1 else rest)


def _field_of(leaf: Leaf) -> Field:
    """Numpy has no bfloat16, so its bits are kept as integers, with a span that no loss applies to."""
    is_bits = leaf.dtype == torch.bfloat16
    dtype = torch.empty(0, dtype=torch.int16 if is_bits else leaf.dtype).numpy().dtype
    is_small = math.prod(leaf.shape) * dtype.itemsize <= _MOST_PACKED_BYTES
    return Field(leaf.shape, dtype, coded=False if is_small else None, span=0 if is_bits else None)


def tensors_of(data: Any, key: Key = ()) -> dict[Key, torch.Tensor]:
    if isinstance(data, TensorDictBase):
        return {path: each for name, entry in data.items() for path, each in tensors_of(entry, (*key, name)).items()}
    if not isinstance(data, torch.Tensor) or data.layout != torch.strided or data.is_nested:
        raise TypeError(
            f"Only dense tensors and TensorDicts of them can be stored, but {key or 'this'} is a {type(data).__name__}."
        )
    return {key: data}


def describe(data: Any, n_dims: int) -> State:
    """The form of one step as plain data, given steps along the first ``n_dims`` dimensions."""
    shape = list(data.shape[n_dims:])
    if isinstance(data, torch.Tensor):
        return {"shape": shape, "dtype": str(data.dtype).removeprefix("torch.")}
    entries = [[name, describe(entry, n_dims)] for name, entry in data.items()]
    return {"shape": shape, "names": data.names[n_dims:], "entries": entries}


def _leaves_of(form: State, key: Key = ()) -> dict[Key, Leaf]:
    if "entries" in form:
        return {path: leaf for name, entry in form["entries"] for path, leaf in _leaves_of(entry, (*key, name)).items()}
    dtype = vars(torch)[form["dtype"]]
    require(isinstance(dtype, torch.dtype), "a tensor's dtype is unknown")
    return {key: Leaf(tuple(form["shape"]), dtype)}


class Slots(ReplayWrapper):
    """A ring of rows, each with a step of every env. A *slot* is ``row * n_envs + env``.

    :param shape: the rows, and then the dimensions of the envs, if any.
    :param form: from ``describe``.
    """

    KIND = "TorchRL storage"

    def __init__(self, shape: Iterable[int], form: State, **options: Any) -> None:
        self.shape, self.form, self.leaves = tuple(shape), form, _leaves_of(form)
        self._names = {key: _field_name(key) for key in self.leaves}
        self._counters = {
            key for key, leaf in self.leaves.items() if key and key[-1] in _COUNTERS and leaf.dtype == torch.long
        }
        fields = {self._names[key]: _field_of(leaf) for key, leaf in self.leaves.items()}
        self.replay = Replay(math.prod(self.shape), math.prod(self.shape[1:]), fields=fields, end_fields=(), **options)
        self._fields, self._ring = self.replay.fields, Ring(self.replay)
        self._process = os.getpid()
        # Columns that samplers search whole, decoded, and how many steps had been added when each was last used.
        self._decoded: dict[Key, torch.Tensor] = {}
        self._last_used: dict[Key, int] = {}

    @staticmethod
    def replay_options(options: Mapping[str, Any]) -> dict[str, Any]:
        """With limits on loss by the names of fields, in place of keys."""
        return {
            option: {_field_name(key): limit for key, limit in value.items()}
            if option in LIMIT_NAMES and isinstance(value, Mapping)
            else value
            for option, value in options.items()
        }

    def __len__(self) -> int:
        return len(self.replay)

    @property
    def next_row(self) -> int:
        return self._ring.n_steps % self._ring.n_rows

    @property
    def nbytes(self) -> int:
        with self.replay.lock:
            return self.replay.nbytes + sum(column[: len(self)].nbytes for column in self._decoded.values())

    def clear(self) -> None:
        with self.replay.lock:
            self._decoded.clear()
            self._ring.origin = self.replay.n_added // self._ring.width
            self.replay.clear()

    def nested(self, tensors: Mapping[Key, torch.Tensor], shape: tuple[int, ...]) -> Any:
        """All the leaves in the form that steps came in, with ``shape`` as their first dimensions."""

        def build(form: State, key: Key) -> Any:
            if "entries" not in form:
                return tensors[key]
            entries = {name: build(entry, (*key, name)) for name, entry in form["entries"]}
            names = [None] * len(shape) + form["names"] if any(form["names"]) else None
            return TensorDict._new_unsafe(entries, torch.Size([*shape, *form["shape"]]), self.device, names)

        return build(self.form, ())

    # Reading.

    def read(self, slots: Array, keys: Iterable[Key]) -> dict[Key, torch.Tensor]:
        """New tensors of (*slots.shape, ...). Slots that were never written have no meaningful values."""
        rows, envs = np.divmod(slots.reshape(-1), self._ring.width)
        keys = list(keys)
        with self.replay.lock:
            ids = self._ring.ids(rows, envs).reshape(slots.shape)
            names = [self._names[key] for key in keys]
            batch = self.replay.get(ids, names, missing_ok=True, as_numpy=self.device.type == "cpu")
        tensors = {}
        for key, name in zip(keys, names, strict=True):
            values, leaf = batch[name], self.leaves[key]
            tensor = torch.from_numpy(values) if type(values) is np.ndarray else values
            if key in self._counters:
                tensor = tensor + torch.from_numpy(_along(rows, slots.shape, leaf)).to(tensor.device)
            tensors[key] = tensor.view(leaf.dtype) if tensor.dtype != leaf.dtype else tensor
        return tensors

    def column(self, key: Key) -> torch.Tensor:
        """A leaf of flags or integers at every slot, maybe in a narrower dtype. Do not change it.

        It is kept decoded for as long as it is in use.
        """
        with self.replay.lock:
            self._last_used[key] = self.replay.n_added
            if key not in self._decoded:
                values = self.read(np.arange(len(self)), [key])[key]
                narrower = (torch.int16, torch.int32) if values.dtype == torch.long else ()
                dtype = next((each for each in narrower if _fits(values, each)), values.dtype)
                with torch.inference_mode(False):  # So that it can be changed outside that mode.
                    column = values.new_empty((self.replay.capacity, *values.shape[1:]), dtype=dtype)
                column[: len(self)] = values
                self._decoded[key] = column
            return self._decoded[key]

    # Writing.

    def append(self, tensors: Mapping[Key, torch.Tensor], n_rows: int) -> None:
        """Add rows, given as (n_rows, *envs, ...). All are checked before any is stored."""
        if missing := [key for key in self.leaves if key not in tensors]:
            raise ValueError(f"These steps lack the keys {missing}. Every step must have those of the first.")
        width = self._ring.width
        with self.replay.lock:
            rows = (self.next_row + np.arange(n_rows)) % self._ring.n_rows
            slots = (rows[:, None] * width + np.arange(width)).reshape(n_rows, *self.shape[1:])
            arrays = {
                name: array.reshape(n_rows, width, *self._fields[name].shape)
                for name, array in self._arrays(slots, tensors).items()
            }
            # Decoding a column again takes far less time than adding an eighth of the steps has.
            least = self.replay.n_added - len(self) // 8
            in_use = {key: column for key, column in self._decoded.items() if self._last_used[key] >= least}
            self._decoded = {}  # In case this is interrupted.
            for row in range(n_rows):
                self.replay.add({name: array[row] for name, array in arrays.items()})
            self._refresh(in_use, slots)

    def overwrite(self, slots: Array, tensors: Mapping[Key, torch.Tensor]) -> None:
        """Change some leaves of steps that are stored. Those that are the same as before may be images."""
        refuse_other_process(self._process)
        with self.replay.lock:
            if slots.size == 0:
                return
            if slots.max() >= len(self):
                raise IndexError(
                    f"Row {slots.max() // self._ring.width} holds no step yet. New steps must be added in order, "
                    f"as a RoundRobinWriter adds them, and the next goes to row {self.next_row}."
                )
            arrays = self._arrays(slots, tensors)
            ids = self._ring.ids(*np.divmod(slots.reshape(-1), self._ring.width)).reshape(slots.shape)
            old = self.replay.get(ids, list(arrays), as_numpy=True)
            changed = {name: array for name, array in arrays.items() if array.tobytes() != old[name].tobytes()}
            in_use, self._decoded = self._decoded, {}
            self.replay.update(ids, changed)
            self._refresh(in_use, slots)

    def _refresh(self, columns: dict[Key, torch.Tensor], slots: Array) -> None:
        """Keep these columns, once they have the present values at some slots."""
        for key, values in self.read(slots, columns).items() if columns else ():
            if _fits(values, columns[key].dtype):
                columns[key][torch.from_numpy(slots)] = values.to(columns[key].dtype)
            else:
                del columns[key]  # Its next use decodes it into a wider dtype.
        self._decoded = columns

    def _arrays(self, slots: Array, tensors: Mapping[Key, torch.Tensor]) -> dict[str, Array]:
        """The values for these slots as the replay keeps them."""
        if unknown := [key for key in tensors if key not in self.leaves]:
            raise ValueError(
                f"The storage has no keys {unknown}, and the first steps fixed its keys. "
                "Leave them out with exclude(), or give the first steps these keys too."
            )
        arrays = {}
        for key, tensor in tensors.items():
            name, leaf = self._names[key], self.leaves[key]
            if leaf.dtype == torch.bfloat16:
                if tensor.dtype != leaf.dtype:
                    raise ValueError(f"{key} is kept as bfloat16, but these values are {tensor.dtype}. Convert them.")
                tensor = tensor.detach().view(torch.int16)
            array = conformed(name, tensor, self._fields[name], slots.shape, same_dtype=False)
            if key in self._counters:
                array = np.asarray(array - _along(slots // self._ring.width, slots.shape, leaf))
            arrays[name] = array
        return arrays

    # Saving.

    def _arguments(self) -> State:
        return {"shape": self.shape, "form": self.form}

    def _state(self) -> State:
        return {**super()._state(), "origin": self._ring.origin}

    @staticmethod
    def _empty(state: State) -> Slots:
        return Slots(**state["arguments"], **state["options"])

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self._ring.origin = int(state["origin"])
        require(self._ring.size() * self._ring.width == len(self), "its first row lies outside it")


def _fits(values: torch.Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(values.to(dtype).to(values.dtype), values)


def _along(rows: Array, shape: tuple[int, ...], leaf: Leaf) -> Array:
    """The rows of steps of this shape, ready to broadcast over a leaf of theirs."""
    return np.asarray(rows).reshape(shape + (1,) * len(leaf.shape))
