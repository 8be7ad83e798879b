"""What the classes that are built on a ``Replay`` pass on to it."""

import inspect
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from .arrays import State
from .checks import refuse_unknown
from .policy.settings import FIXED_OPTIONS, Settings
from .replay import Replay
from .saveable import MappedFile, Saveable
from .storage.files import RefusedError

# These keep nothing of their own for each step, so steps may be added while their file is open as a ``Replay``.
_PLAIN_KINDS = "replay buffer", "prioritized replay buffer", "stream memory"


class ReplayWrapper(Saveable):
    replay: Replay  # For reading in other ways, such as sequences. Add steps through the wrapper.

    @abstractmethod
    def _arguments(self) -> State:
        """Plain data from which ``_empty`` builds an empty twin."""

    @staticmethod
    def _check_options(options: Mapping[str, Any], owner: type, also: tuple[str, ...] = ()) -> None:
        """Refuse any that are not for loss or budgets. The owner's own are suggested in place of a mistyped one."""
        refuse_unknown(options, [*list(inspect.signature(owner).parameters)[:-1], *also, *Settings().state()])

    @property
    def device(self) -> Any:
        return self.replay.device

    @device.setter
    def device(self, device: Any) -> None:
        self.replay.device = device

    @property
    def nbytes(self) -> int:
        """All the memory that it holds."""
        return self.replay.nbytes

    def stats(self) -> dict[str, Any]:
        """``nbytes``, its parts, and how it compares with plain arrays; ``docs/usage.md`` lists the keys."""
        return self.replay.stats()

    def flush(self) -> None:
        """Finish now the compression that later adds would do a little at a time. Sampling never needs it."""
        self.replay.flush()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED_OPTIONS and "replay" in vars(self):
            self.replay.settings.refuse_change(name, value)
        super().__setattr__(name, value)

    def _locked(self) -> Any:
        return self.replay.lock

    def _state(self) -> State:
        return {**self.replay.shared_state(), "arguments": self._arguments()}

    def _restore(self, state: State) -> None:
        self.replay.load_state_dict(state)

    @classmethod
    def _from_other_kind(cls, kind: str, state: State) -> State | None:
        """A ``Replay`` that was opened from this class's file has kept the rest of its state."""
        if kind != Replay.KIND:
            return None
        wrapper = state.pop("wrapper", None)
        fits = wrapper and wrapper["kind"] == cls.KIND
        if not (fits and (cls.KIND in _PLAIN_KINDS or wrapper["clock"] == state["store"]["clock"])):
            raise RefusedError(
                f"This is not a saved {cls.KIND}: it holds a replay that did not come from one, or that has since been "
                "cleared or added to in a way that one cannot follow. Open it with Replay.load."
            )
        return state | wrapper["state"]

    @property
    def mapped_file(self) -> MappedFile | None:
        return self.replay.mapped_file
