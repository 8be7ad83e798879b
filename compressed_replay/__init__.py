"""Replay buffers for reinforcement learning from pixels, in a small share of the usual memory."""

from .codecs.base import DamagedError
from .progressive import ProgressiveCodec
from .sb3.buffer import CompressedReplayBuffer
from .sb3.callback import BufferStatsCallback
from .sb3.prioritized import PrioritizedReplayBuffer, PrioritizedSamples
from .sb3.prioritized_dqn import PrioritizedDQN
from .stream_memory import StreamMemory

__all__ = [
    "BufferStatsCallback",
    "CompressedReplayBuffer",
    "DamagedError",
    "PrioritizedDQN",
    "PrioritizedReplayBuffer",
    "PrioritizedSamples",
    "ProgressiveCodec",
    "StreamMemory",
]
