"""Other buffers at their best, each with SB3's ``add`` and ``sample``. Some need the ``bench`` extra."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import zstandard
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from compressed_replay.arrays import Array
from compressed_replay.sb3.spaces import Space


def stock(size: int, observation_space: Space, action_space: Space, **options: Any) -> ReplayBuffer:
    """SB3's, with its pages touched as after its first wrap. Until then it adds several times slower."""
    is_dict = isinstance(observation_space, spaces.Dict)
    kind: Any = DictReplayBuffer if is_dict else NStepReplayBuffer if "n_steps" in options else ReplayBuffer
    buffer = kind(size, observation_space, action_space, "cpu", **options)
    for each in (buffer.observations, buffer.next_observations):
        for array in each.values() if is_dict else [each]:
            array.fill(0)
    return buffer


def extra(
    size: int, observation_space: Space, action_space: Space, n_envs: int = 1, level: int = -1, shared: bool = True
) -> ReplayBuffer:
    """``sb3-extra-buffers``. Of zstd's levels -20 to 9, -1 adds fastest and samples within a tenth of the fastest."""
    from sb3_extra_buffers.compressed import CompressedReplayBuffer  # It prints when imported.

    options = {"optimize_memory_usage": shared, "handle_timeout_termination": False}
    return CompressedReplayBuffer(
        size, observation_space, action_space, "cpu", n_envs, compression_method=f"zstd{level}", **options
    )


class Cpprb:
    """With ``next_of`` and ``stack_compress``, which keep each frame once. It takes stacks with channels last."""

    def __init__(self, size: int, observation_space: spaces.Box, action_space: Space) -> None:
        import cpprb

        depth, *sides = observation_space.shape
        columns = {"act": {"dtype": np.uint8}, "rew": {}, "done": {"dtype": np.bool_}}
        entries = {"obs": {"shape": (*sides, depth), "dtype": np.uint8}, **columns}
        self._buffer = cpprb.ReplayBuffer(size, entries, next_of="obs", stack_compress="obs")
        self.nbytes = size * (int(np.prod(sides)) + 6)  # Less the whole stacks that it keeps at episodes' ends.

    def add(self, obs: Array, next_obs: Array, action: Array, reward: Array, done: Array, infos: Any) -> None:
        obs, next_obs = obs.transpose(0, 2, 3, 1), next_obs.transpose(0, 2, 3, 1)
        self._buffer.add(obs=obs, next_obs=next_obs, act=action, rew=reward, done=done)
        if done[0]:
            self._buffer.on_episode_end()

    def sample(self, batch_size: int) -> Any:
        return self._buffer.sample(batch_size)


class TorchRL:
    """``CompressedListStorage`` with zstd. A transition is one tensor, so that its two stacks share their frames."""

    def __init__(self, size: int, observation_space: Space, action_space: Space) -> None:
        from torchrl import data

        self.nbytes = 0  # Of the codes, less the tensors and dicts around them.
        self._compressor, self._decompressor = zstandard.ZstdCompressor(3), zstandard.ZstdDecompressor()
        storage = data.CompressedListStorage(size, compression_fn=self._compress, decompression_fn=self._decompress)
        self._buffer = data.ReplayBuffer(storage=storage, collate_fn=torch.stack)

    def _compress(self, item: torch.Tensor) -> bytes:
        codes = self._compressor.compress(item.numpy().data)
        self.nbytes += len(codes)
        return codes

    def _decompress(self, codes: bytes, metadata: Any) -> torch.Tensor:
        return torch.frombuffer(bytearray(self._decompressor.decompress(codes)), dtype=torch.uint8)

    def add(self, *transition: Any) -> None:
        self._buffer.add(torch.from_numpy(np.concatenate([part.ravel().view(np.uint8) for part in transition[:5]])))

    def sample(self, batch_size: int) -> Any:
        return self._buffer.sample(batch_size)


RIVALS: dict[str, Callable[..., Any]] = {
    "extra": partial(extra, shared=False),
    "extra_shared": extra,
    "extra_frugal": partial(extra, level=9),
    "cpprb": Cpprb,
    "torchrl": TorchRL,
}


def bytes_of(buffer: Any) -> int:
    if not isinstance(buffer, ReplayBuffer) and hasattr(buffer, "nbytes"):
        return buffer.nbytes
    arrays = [array for array in vars(buffer).values() if isinstance(array, np.ndarray)]
    return sum(array.nbytes + (sum(map(sys.getsizeof, array.flat)) if array.dtype == object else 0) for array in arrays)


def zstd_bytes(frames: Array, chunk_frames: int) -> int:
    """What level 3 makes of chunks of frames, each plain or differenced, whichever is smaller."""
    flat, compressor = (
        frames.reshape(len(frames), -1).view(np.uint8),
        zstandard.ZstdCompressor(3, write_content_size=False),
    )

    def smaller(chunk: Array) -> int:
        differences = np.concatenate([chunk[:1], np.diff(chunk, axis=0)])
        return min(len(compressor.compress(each.data)) for each in (chunk, differences))

    return sum(smaller(flat[start : start + chunk_frames]) for start in range(0, len(flat), chunk_frames))
