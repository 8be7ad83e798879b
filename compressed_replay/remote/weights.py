"""A network's weights on a grid, sent as differences from those that the actor has."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from ..arrays import Array
from ..checks import require
from . import protocol

_SMALL_TENSOR = 1 << 15
_FINER = 16  # For small tensors, which cost little and of which much depends on each entry.
_MOST_CODE = 1 << 14
_MAX_BYTES = protocol.TO_ACTOR[protocol.Kind.WEIGHTS]


def _tensors(network: nn.Module) -> list[tuple[torch.Tensor, bool]]:
    """Each entry of its state, and whether that is rounded. Only what is trained bears it."""
    entries = network.state_dict(keep_vars=True).values()
    return [(tensor.detach(), isinstance(tensor, nn.Parameter) and tensor.is_floating_point()) for tensor in entries]


def code_counts(network: nn.Module) -> list[int]:
    """The number of codes of each tensor."""
    return [tensor.numel() if rounded else math.ceil(tensor.nbytes / 2) for tensor, rounded in _tensors(network)]


def exact_entries(network: nn.Module) -> list[tuple[int, str]]:
    """The position and dtype of each entry that travels as it is."""
    return [(i, str(tensor.dtype)) for i, (tensor, rounded) in enumerate(_tensors(network)) if not rounded]


def _round(tensor: torch.Tensor, precision: float) -> tuple[int, Array]:
    values = tensor.flatten().float().nan_to_num(0, 0, 0).cpu()
    exponent = 0
    if values.any():
        steps = precision * (_FINER if values.numel() <= _SMALL_TENSOR else 1)
        step = max(float(values.double().square().mean().sqrt()) / steps, 2 * float(values.abs().max()) / _MOST_CODE)
        exponent = max(math.floor(math.log2(step)), -100)
    return exponent, (values * 2.0**-exponent).round().to(torch.int16).numpy()


def _as_codes(tensor: torch.Tensor) -> tuple[int, Array]:
    data = tensor.cpu().contiguous().flatten().view(torch.uint8).numpy()
    return 0, np.pad(data, (0, len(data) % 2)).view(np.int16)


class Snapshot(NamedTuple):
    """A parameter is its int16 codes times 2 to its exponent. The codes of any other tensor are its bytes."""

    exponents: Array
    codes: list[Array]

    @classmethod
    def of(cls, network: nn.Module, precision: float) -> Snapshot:
        """:param precision: at least how many steps of the grid make up a parameter's root mean square."""
        coded = [_round(tensor, precision) if rounded else _as_codes(tensor) for tensor, rounded in _tensors(network)]
        return cls(np.array([exponent for exponent, _ in coded], np.int8), [codes for _, codes in coded])

    def load_into(self, network: nn.Module) -> None:
        for (tensor, rounded), exponent, codes in zip(_tensors(network), self.exponents, self.codes, strict=True):
            if rounded:
                tensor.copy_((torch.from_numpy(codes).float() * 2.0 ** int(exponent)).view(tensor.shape))
            elif tensor.numel():
                data = torch.from_numpy(codes.view(np.uint8)[: tensor.nbytes].copy())
                tensor.copy_(data.view(tensor.dtype).view(tensor.shape))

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
    """:param sizes: as ``code_counts`` gives them."""
    parts = protocol.decompress(data, min(2 * sum(sizes) + len(sizes) + 16, _MAX_BYTES))
    require(list(map(len, parts)) == [len(sizes), sum(sizes), sum(sizes)], "the weights do not fit the network")
    exponents = np.frombuffer(parts[0], np.int8)
    folded = np.frombuffer(parts[1], np.uint8) | np.frombuffer(parts[2], np.uint8).astype(np.uint16) << 8
    codes = (folded >> 1 ^ -(folded & 1)).view(np.int16) + (known._on_grid(exponents) if known else 0)
    return Snapshot(exponents, np.split(codes, np.cumsum(sizes)[:-1]))
