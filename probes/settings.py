"""Settings: the things that a recording's frames go through before they are probed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probes.cache import Arrays, Cache, digest
from probes.recording import Frames, Recording


class Restored(NamedTuple):
    """Frames as they came back, the bytes that held them all, and the share that a neural level held."""

    frames: Frames
    nbytes: float
    neural_share: float = 0.0
    cpu_seconds: float = 0.0


@dataclass(frozen=True)
class Setting:
    """A named way to store a recording and read it back.

    :param key: everything besides the recording that ``apply`` depends on. With None, its frames are never cached.
    """

    name: str
    apply: Callable[[Recording], Restored]
    key: object = None

    @classmethod
    def from_function(cls, name: str, function: Callable[[Frames], Frames | tuple[Frames, float]]) -> Setting:
        """A setting from any function of uint8 frames, (n, height, width), in the order of play.

        The function gets a copy, which it may change. It returns frames of the same shape and type, or those and
        the bytes that all of them took; without that, they count at their raw size.
        """

        def apply(recording: Recording) -> Restored:
            output = function(recording.frames.copy())
            return Restored(*output) if isinstance(output, tuple) else Restored(output, recording.frames.nbytes)

        return cls(name, apply)

    def restore(self, recording: Recording, cache: Cache) -> Restored:
        """Apply the setting, or take from ``cache`` what that gave before."""

        def compute() -> Arrays:
            start = time.process_time()
            frames, nbytes, neural_share, _ = self.apply(recording)
            self._check(frames, recording.frames)
            figures = np.array([nbytes, neural_share, time.process_time() - start], float)
            return {"frames": np.ascontiguousarray(frames), "figures": figures}

        if self.key is None:
            arrays = compute()
        else:
            arrays = cache.fetch("frames", [self.key, digest(recording.frames, recording.episodes)], compute)
        return Restored(arrays["frames"], *arrays["figures"].tolist())

    def _check(self, frames: object, originals: Frames) -> None:
        if not isinstance(frames, np.ndarray):
            got = f"a {type(frames).__name__}"
        elif (frames.dtype, frames.shape) != (originals.dtype, originals.shape):
            got = f"{frames.dtype} frames of shape {frames.shape}"
        else:
            return
        raise ValueError(f"Setting {self.name!r} returned {got}; it must return a uint8 array of {originals.shape}.")


ORIGINAL = Setting("original", lambda recording: Restored(recording.frames, recording.frames.nbytes))
