"""Replay buffers for reinforcement learning from pixels, in a small share of the usual memory."""

from .buffer import CompressedReplayBuffer
from .callback import BufferStatsCallback
from .codecs.base import DamagedError
from .prioritized import PrioritizedReplayBuffer, PrioritizedSamples
from .prioritized_dqn import PrioritizedDQN
from .progressive import ProgressiveCodec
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
