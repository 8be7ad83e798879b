"""All that a batch sends to a device, in one block of pinned memory and one copy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..arrays import Array
from . import threads
from .jit import lean_kernel
from .memory import bytes_at, copy_bytes

Arrival = Callable[[], torch.Tensor]  # It gives a part on the device, once the parcel is sent.

_ALIGNMENT = 16
_THREAD_BYTES = 1 << 20  # To copy, that are worth waking a thread for.


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


class Parcel:
    def __init__(self, device: torch.device, max_threads: int | None = None) -> None:
        self.device, self.n_bytes, self.max_threads = device, 0, max_threads
        self._fillers: list[tuple[int, int, Callable[[Array], None]]] = []
        self._arrived: list[torch.Tensor] = []

    def reserve(self, shape: tuple[int, ...], dtype: Any, fill: Callable[[Array], None]) -> Arrival:
        """:param fill: writes the part, as flat uint8, when the parcel is sent."""
        start, size, arrived = self.n_bytes, math.prod(shape) * np.dtype(dtype).itemsize, self._arrived
        self._fillers.append((start, size, fill))
        self.n_bytes += math.ceil(size / _ALIGNMENT) * _ALIGNMENT
        return lambda: arrived[0][start : start + size].view(torch_dtype(np.dtype(dtype))).view(shape)

    def add(self, array: Array) -> Arrival:
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return self.reserve(array.shape, array.dtype, lambda part: np.copyto(part, flat))

    def add_pieces(self, pieces: Array) -> Arrival:
        """Bytes from many places, one after another. Each row of ``pieces`` is an address and a size."""
        return self.reserve((int(pieces[:, 1].sum()),), np.uint8, functools.partial(self._copy_pieces, pieces))

    def _copy_pieces(self, pieces: Array, out: Array) -> None:
        n_threads = threads.count(len(out) // _THREAD_BYTES, self.max_threads)
        threads.run([functools.partial(_copy_share, pieces, out, i, n_threads) for i in range(n_threads)], n_threads)

    def send(self) -> None:
        """It does not wait. Torch hands out pinned memory again only once the copies from it are done."""
        is_gpu = self.device.type == "cuda"
        block = torch.empty(self.n_bytes + _ALIGNMENT, dtype=torch.uint8, device="cpu", pin_memory=is_gpu)
        memory = block.numpy()
        for start, size, fill in self._fillers:
            fill(memory[start : start + size])
        self._arrived.append(block.to(self.device, non_blocking=True))


@lean_kernel
def _copy_share(pieces: Array, out: Array, share: int, n_shares: int) -> None:
    """Copy the pieces that start in one of some equal shares of ``out``."""
    at, start, end = 0, len(out) * share // n_shares, len(out) * (share + 1) // n_shares
    for row in range(len(pieces)):
        size = pieces[row, 1]
        if start <= at < end:
            copy_bytes(out, at, bytes_at(pieces[row, 0], size), 0, size)
        at += size


class Mirror:
    """A device's copy of an array that only ever grows at its end."""

    def __init__(self) -> None:
        self._copy: torch.Tensor | None = None
        self._length = 0

    def follow(self, array: Array, parcel: Parcel) -> Arrival:
        """Send what is new in a flat array. The copy may be longer than the array."""
        start, end = self._length, len(array)
        new = parcel.add(array[start:])

        def arrival() -> torch.Tensor:
            if self._copy is None or len(self._copy) < end:
                larger = torch.empty(end + end // 4 + 1, dtype=torch_dtype(array.dtype), device=parcel.device)
                if self._copy is not None:
                    larger[:start] = self._copy[:start]
                self._copy = larger
            if end > start:
                self._copy[start:end], self._length = new(), end
            return self._copy

        return arrival
