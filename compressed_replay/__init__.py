"""Replay buffers for reinforcement learning from pixels, in a small share of the usual memory."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checks import DamagedError
    from .datasets.recorder import Recorder, VectorRecorder
    from .progressive import ProgressiveCodec
    from .replay import Replay
    from .sb3.buffer import CompressedReplayBuffer
    from .sb3.callback import BufferStatsCallback
    from .sb3.hindsight import CompressedHerReplayBuffer
    from .sb3.prioritized import PrioritizedReplayBuffer, PrioritizedSamples
    from .sb3.prioritized_dqn import PrioritizedDQN
    from .storage.schema import Field
    from .stream_memory import StreamMemory

# Each is imported when it is first used, so that ``Replay`` loads neither SB3 nor torch.
_MODULES = {
    "BufferStatsCallback": "sb3.callback",
    "CompressedHerReplayBuffer": "sb3.hindsight",
    "CompressedReplayBuffer": "sb3.buffer",
    "DamagedError": "checks",
    "Field": "storage.schema",
    "PrioritizedDQN": "sb3.prioritized_dqn",
    "PrioritizedReplayBuffer": "sb3.prioritized",
    "PrioritizedSamples": "sb3.prioritized",
    "ProgressiveCodec": "progressive",
    "Recorder": "datasets.recorder",
    "Replay": "replay",
    "StreamMemory": "stream_memory",
    "VectorRecorder": "datasets.recorder",
}

__all__ = [
    "BufferStatsCallback",
    "CompressedHerReplayBuffer",
    "CompressedReplayBuffer",
    "DamagedError",
    "Field",
    "PrioritizedDQN",
    "PrioritizedReplayBuffer",
    "PrioritizedSamples",
    "ProgressiveCodec",
    "Recorder",
    "Replay",
    "StreamMemory",
    "VectorRecorder",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
