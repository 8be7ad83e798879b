"""Devices, and arrays as tensors."""

from typing import Any

import numpy as np
import torch

from .gpu import Sender

DECODING_DEVICES = ("cuda",)


def named_device(device: Any) -> torch.device:
    if device == "auto":
        return available_device("cuda")
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"Unknown device {device!r}: {error}") from error


def available_device(device: Any) -> torch.device:
    """As in SB3, CUDA is the CPU where there is no GPU."""
    device = named_device(device)
    return torch.device("cpu") if device.type == "cuda" and not torch.cuda.is_available() else device


def sender_to(device: torch.device) -> Sender | None:
    return Sender(device) if device.type in DECODING_DEVICES else None


def tensor_of(values: Any, device: torch.device, bfloat16: bool) -> Any:
    """Values that torch has no dtype for, such as text, stay as they are."""
    if isinstance(values, np.ndarray):
        if values.dtype.kind not in "buifc":
            return values
        values = torch.from_numpy(values).to(device)
    return values.view(torch.bfloat16) if bfloat16 else values
