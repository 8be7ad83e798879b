"""A network's weights on a grid, sent as differences from those that the actor has."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from ..arrays import Array
from ..codecs.base import require
from . import protocol

_SMALL_TENSOR = 1 << 15
_FINER = 16  # For small tensors, which cost little and of which much depends on each entry.
_MOST_CODE = 1 << 14
_MAX_BYTES = protocol.TO_ACTOR[protocol.Kind.WEIGHTS]


class Snapshot(NamedTuple):
    """Each tensor is its int16 codes times 2 to its exponent."""

    exponents: Array
    codes: list[Array]

    @classmethod
    def of(cls, network: nn.Module, precision: float) -> "Snapshot":
        """:param precision: at least how many steps of the grid make up a tensor's root mean square."""
        exponents, codes = [], []
        for tensor in network.state_dict().values():
            values = tensor.detach().flatten().float().nan_to_num(0, 0, 0).cpu()
            step = 0.0
            if values.numel():
                steps = precision * (_FINER if values.numel() <= _SMALL_TENSOR else 1)
                step = max(
                    float(values.double().square().mean().sqrt()) / steps, 2 * float(values.abs().max()) / _MOST_CODE
                )
            exponents.append(max(math.floor(math.log2(step)), -100) if step else 0)
            codes.append((values * 2.0 ** -exponents[-1]).round().to(torch.int16).numpy())
        return cls(np.array(exponents, np.int8), codes)

    def load_into(self, network: nn.Module) -> None:
        with torch.no_grad():
            for tensor, exponent, codes in zip(network.state_dict().values(), self.exponents, self.codes, strict=True):
                tensor.copy_((torch.from_numpy(codes).float() * 2.0 ** int(exponent)).view(tensor.shape))

    def _on_grid(self, exponents: Array) -> Array:
        """All codes, moved to other exponents."""
        shifts = (exponents.astype(int) - self.exponents).clip(-15, 15).tolist()
        moved = zip(self.codes, shifts, strict=True)
        return np.concatenate([codes >> shift if shift > 0 else codes << -shift for codes, shift in moved])


def encode(new: Snapshot, known: Snapshot | None) -> bytes:
    # Wrapping is intended: the decoder also adds modulo 2**16.
    change = np.concatenate(new.codes) - (known._on_grid(new.exponents) if known else 0)
    planes = (change << 1 ^ change >> 15).view(np.uint8).reshape(-1, 2).T
    return protocol.compress([new.exponents.tobytes(), planes[0].tobytes(), planes[1].tobytes()], level=1)


def decode(data: bytes, known: Snapshot | None, sizes: list[int]) -> Snapshot:
    """:param sizes: the number of entries of each tensor."""
    parts = protocol.decompress(data, min(2 * sum(sizes) + len(sizes) + 16, _MAX_BYTES))
    require(list(map(len, parts)) == [len(sizes), sum(sizes), sum(sizes)], "the weights do not fit the network")
    exponents = np.frombuffer(parts[0], np.int8)
    folded = np.frombuffer(parts[1], np.uint8) | np.frombuffer(parts[2], np.uint8).astype(np.uint16) << 8
    codes = (folded >> 1 ^ -(folded & 1)).view(np.int16) + (known._on_grid(exponents) if known else 0)
    return Snapshot(exponents, np.split(codes, np.cumsum(sizes)[:-1]))
