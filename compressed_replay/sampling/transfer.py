"""Batches as tensors. A GPU is sent each distinct frame once, through pinned memory, and stacks them itself."""

from typing import Any

import numpy as np
import torch

from ..arrays import Array
from ..storage.reader import Reader
from ..storage.table import split_requests

_STACKING_DEVICES = ("cuda",)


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


def tensor_of(values: Any, device: torch.device, bfloat16: bool) -> Any:
    """Values that torch has no dtype for, such as text, stay as they are."""
    if isinstance(values, np.ndarray):
        if values.dtype.kind not in "buifc":
            return values
        values = torch.from_numpy(values).to(device)
    return values.view(torch.bfloat16) if bfloat16 else values


def stacks_on(device: torch.device, reader: Reader, requests: Array, count: int) -> torch.Tensor | None:
    """What ``reader.stacks`` gives, or None unless the device is a GPU, and it is all uint8 and laid out alike."""
    if device.type not in _STACKING_DEVICES or not 0 < len(requests) == count:
        return None
    layout, *others = {format_.layout for format_, _ in reader.by_format(requests)}
    if others or layout.dtype != np.uint8:
        return None
    picks = np.empty((count, layout.depth), np.int64)
    frame_requests = split_requests(requests, picks)
    # Torch does not hand out pinned memory again until the copies from it are done.
    shape = len(frame_requests), 1, layout.frame_bytes
    frames = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    for format_, own in reader.by_format(frame_requests):
        format_.codec.read(own, frames.numpy())
    stacks = frames.to(device, non_blocking=True)[torch.from_numpy(picks).to(device)]
    return stacks.view(count, layout.depth, layout.outer, -1).transpose(1, 2).reshape(count, *layout.shape).contiguous()
