"""TorchRL's storage interface."""

import math
import os
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import unravel_key
from torchrl.data import RoundRobinWriter, StorageCheckpointerBase, TensorStorage

from ..arrays import Array, State, as_numpy
from ..checks import whole_number, wrapped
from ..policy.settings import Settings
from ..sampling.transfer import named_device
from ..storage.files import StrPath
from .lazy_tensor import LazyTensor
from .slots import ONE_PROCESS, Data, Key, Slots, describe, refuse_other_process, tensors_of

_FILE_NAME = "storage.replay"


class CompressedStorage(TensorStorage):  # type: ignore[misc]
    """Stands in for TorchRL's ``LazyTensorStorage``, and returns the same batches.

    The base class works on ``_storage``, which here is a TensorDict of ``LazyTensor``.

    :param device: where batches are put. With ``"auto"``, that of the first steps.
    :param options: ``threads``, and ``max_error`` and others that allow loss (``docs/lossy.md``).
    """

    __module__ = "compressed_replay.torchrl"  # Pickles name the class by its public path.
    _default_checkpointer = StorageCheckpointerBase
    _storage: Any

    def __init__(
        self,
        max_size: int,
        *,
        device: torch.device | str = "cpu",
        ndim: int = 1,
        compilable: bool = False,
        **options: Any,
    ) -> None:
        if compilable:
            raise ValueError("torch.compile cannot trace a CompressedStorage. Leave compilable out.")
        self._options = Slots.replay_options(options)
        if not Settings.parse(self._options, ["device", "ndim"]).keeps_a_window:
            raise ValueError(
                "A CompressedStorage takes neither max_bytes nor eviction, since TorchRL's samplers expect "
                "every row to hold a step. Lower max_size instead."
            )
        self._slots: Slots | None = None
        self._process = os.getpid()
        device = device if device == "auto" else named_device(device)
        super().__init__(None, whole_number("max_size", max_size), device=device, ndim=whole_number("ndim", ndim))

    def _adopt(self, slots: Slots | None) -> None:
        self._slots, self.initialized, self._storage = slots, slots is not None, None
        self._total_shape_value = None if slots is None else torch.Size(slots.shape)
        if slots is not None:
            slots.device = self.device
            self.max_size, self._storage = slots.replay.capacity, self._view(slots.shape[0])

    @property
    def _started(self) -> Slots:
        if self._slots is None:
            raise RuntimeError("Cannot get elements out of a non-initialized storage. Add steps first.")
        return self._slots

    @property
    def _len(self) -> int:
        return 0 if self._slots is None else len(self._slots)

    @_len.setter
    def _len(self, _: int) -> None:
        """TorchRL keeps count here, but ours follows from what was added."""

    @property
    def nbytes(self) -> int:
        """All the memory that it holds."""
        return 0 if self._slots is None else self._slots.nbytes

    def _empty(self) -> None:
        if self._slots is not None:
            self._slots.clear()
        self._bump_mutation_revision()

    # Reading.

    def get(self, index: Any) -> Any:
        """Tensors and arrays as indices give a decoded batch. Integers and slices give lazy views."""
        slots = self._started
        with slots.replay.lock:
            if (chosen := self._slots_at(index, self.shape)) is not None:
                return slots.nested(slots.read(chosen, slots.leaves), chosen.shape)
            view = self._view(self._len_along_dim0)
            return view if isinstance(index, slice) and index == slice(None) else view[index]

    def _view(self, n_rows: int) -> Any:
        slots = self._started
        tensors: dict[Key, torch.Tensor] = {key: LazyTensor.of(slots, key, n_rows) for key in slots.leaves}
        return slots.nested(tensors, (n_rows, *slots.shape[1:]))

    def _get_at_keys(self, index: Any, *keys: Any) -> tuple[torch.Tensor | None, ...]:
        """Samplers call this for a few keys that may be missing."""
        slots, paths = self._started, [key and _path(key) for key in keys]
        chosen = self._slots_at(index, self.shape)
        if (
            chosen is None
            or () in slots.leaves
            or any(path and path not in slots.leaves and path in self._storage for path in paths)
        ):
            return super()._get_at_keys(index, *keys)
        tensors = slots.read(chosen, [path for path in paths if path in slots.leaves])
        return tuple(tensors.get(path) for path in paths)

    @staticmethod
    def _slots_at(index: Any, shape: tuple[int, ...]) -> Array | None:
        """The slots that an index picks, if it is an array of integers for each dimension, as samplers give."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) != len(shape) or not all(isinstance(part, torch.Tensor | np.ndarray) for part in parts):
            return None
        arrays = [as_numpy(part) for part in parts]
        if any(array.dtype.kind != "i" for array in arrays):
            return None
        positions = [wrapped(array, shape[axis], axis) for axis, array in enumerate(arrays)]
        return positions[0] if len(shape) == 1 else np.asarray(np.ravel_multi_index(positions, shape))

    # Writing.

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Add steps if a writer gives them the next rows. Otherwise overwrite the steps that are there."""
        refuse_other_process(self._process)
        try:
            self._write(cursor, data, set_cursor)
        except BaseException:
            if set_cursor:
                self._rewind_writers()
            raise
        finally:
            self._bump_mutation_revision()
        if set_cursor:
            self._set_last_cursor(cursor)

    def _write(self, cursor: Any, data: Any, may_append: bool) -> None:
        if isinstance(data, list) and data and all(isinstance(each, Data) for each in data):
            data = torch.stack(data)
        tensors = {key: each.clone() if type(each) is LazyTensor else each for key, each in tensors_of(data).items()}
        cursor = torch.as_tensor(cursor) if isinstance(cursor, range | list) else cursor
        is_one_row = isinstance(cursor, int | np.integer) or getattr(cursor, "ndim", None) == 0
        slots = self._new_slots(data, self.ndim - is_one_row) if self._slots is None else self._slots
        with slots.replay.lock:
            if may_append and (n_rows := _n_next_rows(cursor, slots)):
                slots.append({key: each[None] for key, each in tensors.items()} if is_one_row else tensors, n_rows)
            else:
                chosen = self._slots_at(cursor, slots.shape)
                if chosen is None:
                    chosen = torch.arange(slots.replay.capacity).view(slots.shape)[cursor].numpy()
                batch_size = chosen.shape + tuple(slots.form["shape"])
                if data.shape != batch_size and data.ndim < len(batch_size):  # One step may be written to many.
                    tensors = tensors_of(data.expand(batch_size))
                slots.overwrite(chosen, tensors)
        if self._slots is None:
            self.device = slots.device
            self._adopt(slots)

    def _new_slots(self, data: Data, n_dims: int) -> Slots:
        """:param n_dims: how many dimensions of the data go from step to step."""
        if data.ndim < n_dims:
            raise ValueError(f"With ndim={self.ndim}, steps need {n_dims} batch dimensions, not {list(data.shape)}.")
        envs = data.shape[n_dims - self.ndim + 1 : n_dims]
        device = (data.device or "cpu") if self.device == "auto" else self.device
        n_rows = math.ceil(self.max_size / max(envs.numel(), 1))
        return Slots((n_rows, *envs), describe(data, n_dims), device=device, **self._options)

    def _rewind_writers(self) -> None:
        """A writer moves on before it calls ``set``. After a failure, bring it back to the next free row."""
        for buffer in self._attached_entities:
            if isinstance(writer := getattr(buffer, "writer", None), RoundRobinWriter):
                writer._cursor = 0 if self._slots is None else self._slots.next_row

    def _apply_conditional_patch(self, index: torch.Tensor, patch: dict[Any, torch.Tensor]) -> None:
        cursor = tuple(index.unbind(-1)) if index.ndim > 1 else index
        chosen = self._slots_at(cursor, self.shape)
        if chosen is None:
            super()._apply_conditional_patch(index, patch)
            return
        self._started.overwrite(chosen, {_path(key): values for key, values in patch.items()})
        self._bump_mutation_revision()

    # Saving.

    def dumps(self, path: StrPath) -> None:
        """Write one checksummed file, without pickle, into this folder."""
        self._refuse_checkpointers()
        if self._slots is None:
            raise RuntimeError("Cannot save a non-initialized storage. Add steps first.")
        self._slots.save(Path(path) / _FILE_NAME)

    def loads(self, path: StrPath) -> None:
        """Replace all that it holds with what ``dumps`` wrote. The options for loss are then the saved ones."""
        self._refuse_checkpointers()
        self._load(Slots.load(Path(path) / _FILE_NAME))

    def _refuse_checkpointers(self) -> None:
        checkpointer = self.checkpointer
        if type(checkpointer) is not StorageCheckpointerBase or checkpointer._save_hooks or checkpointer._load_hooks:
            raise TypeError("A CompressedStorage saves its own compressed file, with no checkpointer and no hooks.")

    def state_dict(self) -> State:
        """A compressed copy, made of tensors and text so that ``torch.load`` takes it."""
        if self._slots is None:
            return {"slots": None}
        state = self._slots.__getstate__()
        return {"slots": state | {"arrays": {name: torch.from_numpy(each) for name, each in state["arrays"].items()}}}

    def load_state_dict(self, state_dict: State) -> None:
        if "slots" not in state_dict:
            raise ValueError("This is the state of another kind of storage. Load it into one, and extend from that.")
        state, slots = state_dict["slots"], None
        if state is not None:
            slots = Slots.__new__(Slots)
            slots.__setstate__(state | {"arrays": {name: as_numpy(each) for name, each in state["arrays"].items()}})
        self._load(slots)

    def _load(self, slots: Slots | None) -> None:
        if slots is not None:
            n_envs = slots.replay.n_streams
            if len(slots.shape) != self.ndim or slots.shape[0] != math.ceil(self.max_size / n_envs):
                raise ValueError(
                    f"The saved storage has max_size={slots.replay.capacity} and ndim={len(slots.shape)}, "
                    f"but this one has max_size={self.max_size} and ndim={self.ndim}."
                )
            self.device = slots.device if self.device == "auto" else self.device
        self._adopt(slots)
        self._bump_mutation_revision()

    def __getstate__(self) -> State:
        if get_spawning_popen() is not None:
            raise RuntimeError(ONE_PROCESS)
        return super(TensorStorage, self).__getstate__() | {"_storage": None}

    def __setstate__(self, state: State) -> None:
        super(TensorStorage, self).__setstate__(state)
        self._process = os.getpid()
        self.device = self.device if self._slots is None else self._slots.device  # It may have lost its GPU.
        self._adopt(self._slots)

    def _share_memory_(self) -> None:
        """There is none to share. A DataLoader's forked workers read the steps as they were at the fork."""

    def _fork_safe(self) -> bool:
        return True


def _path(key: Any) -> Key:
    key = unravel_key(key)
    return (key,) if isinstance(key, str) else key


def _n_next_rows(cursor: Any, slots: Slots) -> int:
    """How many rows a cursor names, if they are the next ones of the ring in order. Otherwise 0."""
    if isinstance(cursor, tuple):
        return 0
    rows = np.arange(*cursor.indices(slots.shape[0])) if isinstance(cursor, slice) else as_numpy(cursor)
    if rows.ndim > 1 or rows.dtype.kind not in "iu":
        return 0
    return rows.size if (rows == (slots.next_row + np.arange(rows.size)) % slots.shape[0]).all() else 0
