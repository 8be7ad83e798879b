"""Files and pickles, for ``Replay`` and the classes that are built on one."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self

from .arrays import State
from .checks import require
from .policy.settings import Settings
from .storage import files, plain_data


class Saveable(ABC):
    KIND: ClassVar[str]  # Its name in saved files.
    device: Any

    @abstractmethod
    def _locked(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def _state(self) -> State:
        """It may share memory with the object for as long as the lock is held."""

    @staticmethod
    @abstractmethod
    def _empty(state: State) -> Saveable:
        """An object of the library's own class, built with the same arguments."""

    @abstractmethod
    def _restore(self, state: State) -> None:
        """Fill an empty twin."""

    def _added_attributes(self, state: State) -> dict[str, Any]:
        """Those of a subclass or a user."""
        ours = vars(self._empty(state))
        return {name: value for name, value in vars(self).items() if name not in ours}

    def save(self, path: files.StrPath) -> None:
        """Write a checksummed file without pickle. A failure leaves any older file as it was."""
        with self._locked():
            state, attributes = self._state(), {}
            for name, value in self._added_attributes(state).items():
                try:
                    attributes[name] = plain_data.state_of(value)
                except TypeError as error:
                    raise TypeError(
                        f"Cannot save the attribute {name!r}: {error}. Remove it, or use a pickle."
                    ) from error
            state |= {"attributes": attributes, "device": self.device and str(self.device)}
            files.write(path, files.pack(self.KIND, state, files.FORMAT_VERSION))

    @classmethod
    def load(cls, path: files.StrPath, device: Any = None, distortion: str | None = None) -> Self:
        """Read a file that ``save`` wrote.

        :param device: by default the one that it had when saved, or the CPU where that was a GPU and there is none.
        :param distortion: the import path of the file's distortion function, if it has one.
        """
        loaded = cls.__new__(cls)
        with files.unpacking(cls.KIND, files.read(path)) as state:
            twin = loaded._unpack(state, distortion)
            for name, value in state.get("attributes", {}).items():
                require(not hasattr(twin, name), f"its attribute {name!r:.50} would hide the library's own")
                vars(loaded)[name] = plain_data.value_from(value)
            if device is None:
                loaded._return_to(state.get("device", "auto"))
        if device is not None:
            loaded.device = available_device(device)
        return loaded

    def _unpack(self, state: State, distortion: str | None) -> Saveable:
        Settings.check_saved(state["options"], distortion)
        twin = self._empty(state)
        twin._restore(state)
        vars(self).update(vars(twin))
        return twin

    def _return_to(self, device: str | None) -> None:
        """Go to the device that it had when saved."""
        self.device = device and available_device(device)

    def __getstate__(self) -> dict[str, Any]:
        with self._locked():
            state = self._state()
            packed = files.pack(self.KIND, state, files.FORMAT_VERSION)
            arrays = {name: array.copy() for name, array in packed["arrays"].items()}
        more = {"device": self.device and str(self.device), "attributes": self._added_attributes(state)}
        return {"metadata": packed["metadata"], "arrays": arrays, **more}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        with files.unpacking(self.KIND, {"metadata": pickled["metadata"], "arrays": pickled["arrays"]}) as state:
            self._unpack(state, None)
        self._return_to(pickled["device"])
        vars(self).update(pickled["attributes"])


def available_device(device: Any) -> Any:
    from .sampling import transfer  # It imports torch.

    return transfer.available_device(device)
