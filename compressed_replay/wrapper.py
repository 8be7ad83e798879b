"""What the classes that are built on a ``Replay`` pass on to it."""

import inspect
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from .arrays import State
from .checks import refuse_unknown
from .policy.settings import FIXED_OPTIONS, Settings
from .replay import Replay
from .saveable import Saveable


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
        return {**self.replay.state_dict(), "arguments": self._arguments()}

    def _restore(self, state: State) -> None:
        self.replay.load_state_dict(state)
