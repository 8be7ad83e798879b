"""What the replay buffer and the stream memory have in common: a store, its statistics and its files."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from stable_baselines3.common.utils import get_device

from .codecs.base import State
from .storage import files
from .storage.settings import Settings
from .storage.snapshot import restore, snapshot
from .storage.stats import stats_of
from .storage.store import Store


class Stored(ABC):
    _kind: ClassVar[str]  # Its name in saved files.
    _more_options: ClassVar[tuple[str, ...]] = ()  # A subclass's own, to suggest in place of a mistyped one.
    _store: Store

    @property
    @abstractmethod
    def _plain_bytes(self) -> int:
        """What one item takes uncompressed."""

    @abstractmethod
    def _arguments(self) -> State:
        """Plain data from which ``_empty`` builds an empty twin."""

    @staticmethod
    @abstractmethod
    def _empty(arguments: State, options: State) -> "Stored": ...

    def _parse(self, options: Mapping[str, Any], owner: type) -> Settings:
        return Settings.parse(options, [*list(inspect.signature(owner).parameters)[:-1], *self._more_options])

    @property
    def device(self) -> torch.device:
        return self._store.device

    @device.setter
    def device(self, device: torch.device | str) -> None:
        self._store.device = torch.device(device)

    @property
    def nbytes(self) -> int:
        """All the memory that it holds."""
        with self._store.lock:
            return self._store.nbytes

    def stats(self) -> dict[str, Any]:
        """``nbytes``, its parts, and how it compares with plain arrays; ``docs/usage.md`` lists the keys."""
        with self._store.lock:
            return stats_of(self._store, self._plain_bytes)

    def flush(self) -> None:
        """Finish now the compression that later adds would do a little at a time. Sampling never needs it."""
        with self._store.lock:
            self._store.flush()

    def save(self, path: files.StrPath) -> None:
        """Write a checksummed file without pickle. A failure leaves any older file as it was."""
        with self._store.lock:
            files.write(path, self._packed())

    @classmethod
    def load(cls, path: files.StrPath, device: torch.device | str = "auto", distortion: str | None = None) -> Self:
        """Read a file that ``save`` wrote.

        :param distortion: the import path of the file's distortion function, if it has one.
        """
        loaded = cls.__new__(cls)
        loaded._unpack(files.read(path), distortion)
        loaded.device = get_device(device)
        return loaded

    def _state(self) -> State:
        return {
            "arguments": self._arguments(),
            "options": self._store.settings.state(),
            "store": snapshot(self._store),
        }

    def _restore(self, state: State) -> None:
        """Fill an empty twin."""
        restore(self._store, state["store"])

    def _packed(self) -> files.Packed:
        return files.pack(self._kind, self._state(), files.FORMAT_VERSION)

    def _unpack(self, packed: files.Packed, distortion: str | None) -> None:
        with files.unpacking(self._kind, packed) as state:
            Settings.check_saved(state["options"], distortion)
            twin = self._empty(state["arguments"], state["options"])
            twin._restore(state)
        vars(self).update(vars(twin))

    def __getstate__(self) -> dict[str, Any]:
        with self._store.lock:
            packed = self._packed()
            arrays = {name: array.copy() for name, array in packed["arrays"].items()}
        ours = vars(self._empty(self._arguments(), {}))
        added = {name: value for name, value in vars(self).items() if name not in ours}  # By a subclass or a user.
        return {"metadata": packed["metadata"], "arrays": arrays, "device": str(self.device), "attributes": added}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._unpack({"metadata": state["metadata"], "arrays": state["arrays"]}, None)
        self.device = get_device(state["device"])  # Falls back to the CPU where there is no GPU.
        vars(self).update(state["attributes"])
