"""Files and pickles, for ``Replay`` and the classes that are built on one."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from .arrays import State
from .checks import require
from .policy.settings import Settings
from .storage import files, plain_data
from .storage.tensors import copied

_LARGE_PARTS = "store", "priorities"  # Of a state. Those who restore them copy only what they need.


class MappedFile(NamedTuple):
    path: str
    sha256: str
    distortion: str | None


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

    @classmethod
    @abstractmethod
    def _from_other_kind(cls, kind: str, state: State) -> State | None:
        """The state that this class makes of another's, if it can."""

    @property
    @abstractmethod
    def mapped_file(self) -> MappedFile | None:
        """The file that it reads in place, if it was loaded with ``mmap``."""

    def _refuse_if_mapped(self, action: str) -> None:
        if file := self.mapped_file:
            raise ValueError(
                f"Cannot {action}: this is a read-only view of {file.path}. "
                "Load the file without mmap=True, or extend a new Replay with this one."
            )

    def _added_attributes(self, state: State) -> dict[str, Any]:
        """Those of a subclass or a user."""
        ours = vars(self._empty(state))
        return {name: value for name, value in vars(self).items() if name not in ours}

    def save(self, path: files.StrPath) -> None:
        """Write a checksummed file without pickle. A failure leaves any older file as it was.

        It holds the steps as they were when the call began, while other threads go on.
        """
        self._refuse_if_mapped("save")
        with files.streaming(path) as begin, self._locked():
            state, attributes = self._state(), {}
            for name, value in self._added_attributes(state).items():
                attributes[name] = plain_data.state_of_named(f"the attribute {name!r}", value, ", or use a pickle")
            begin(self.KIND, state | {"attributes": attributes, "device": self.device and str(self.device)})

    @classmethod
    def load(
        cls, path: files.StrPath, device: Any = None, distortion: str | None = None, *, mmap: bool = False
    ) -> Self:
        """Read a file that ``save`` wrote.

        :param device: by default the one that it had when saved, or the CPU where that was a GPU and there is none.
        :param distortion: the import path of the file's distortion function, if it has one.
        :param mmap: open it read-only, and read and check each part when it is first needed.
        """
        loaded, packed = cls.__new__(cls), files.mapped(path)
        kind = packed["metadata"].get("kind")
        refusal = files.RefusedError(f"This is not a saved {cls.KIND}: it holds {kind or 'something else'}.")
        if kind is None:
            raise refusal
        with files.unpacking_in_place(kind, packed, check_later=mmap) as stored:
            own = {name: part if name in _LARGE_PARTS else copied(part) for name, part in stored.items()}
            if (state := own if kind == cls.KIND else cls._from_other_kind(kind, own)) is None:
                raise refusal
            file = MappedFile(str(Path(path).expanduser().resolve()), packed["metadata"]["sha256"], distortion)
            twin = loaded._unpack(state, distortion, file if mmap else None)
            for name, value in state.get("attributes", {}).items():
                require(not hasattr(twin, name), f"its attribute {name!r:.50} would hide the library's own")
                vars(loaded)[name] = plain_data.value_from(value)
            if device is None:
                loaded._return_to(state.get("device", "auto"))
        if device is not None:
            loaded.device = available_device(device)
        return loaded

    def _unpack(self, state: State, distortion: str | None, file: MappedFile | None) -> Saveable:
        Settings.check_saved(state["options"], distortion)
        twin = self._empty(state)
        twin._restore(state | {"mapped_file": file})
        vars(self).update(vars(twin))
        return twin

    def _return_to(self, device: str | None) -> None:
        """Go to the device that it had when saved."""
        self.device = device and available_device(device)

    def __getstate__(self) -> dict[str, Any]:
        """Of one that is mapped, only the name of its file."""
        with self._locked():
            state = copied(self._state())
        more = {"device": self.device and str(self.device), "attributes": self._added_attributes(state)}
        if file := self.mapped_file:
            return {"file": tuple(file), **more}
        return {**files.pack(self.KIND, state, files.FORMAT_VERSION), **more}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        if "file" in pickled:
            file = MappedFile(*pickled["file"])
            twin = self.load(file.path, "cpu" if pickled["device"] else None, file.distortion, mmap=True)
            if twin.mapped_file != file:
                raise ValueError(f"{file.path} has been replaced since it was opened. Load it again.")
            vars(self).update(vars(twin))
        else:
            with files.unpacking(self.KIND, {"metadata": pickled["metadata"], "arrays": pickled["arrays"]}) as state:
                self._unpack(state, None, None)
        self._return_to(pickled["device"])
        vars(self).update(pickled["attributes"])


def available_device(device: Any) -> Any:
    from .sampling import transfer  # It imports torch.

    return transfer.available_device(device)
