"""Replay buffers for reinforcement learning from pixels, in a small share of the usual memory."""

from .buffer import CompressedReplayBuffer
from .callback import BufferStatsCallback
from .codecs.base import DamagedError
from .progressive import ProgressiveCodec
from .stream_memory import StreamMemory

__all__ = ["BufferStatsCallback", "CompressedReplayBuffer", "DamagedError", "ProgressiveCodec", "StreamMemory"]
