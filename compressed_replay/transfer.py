"""Move stacked observations to a GPU: each distinct frame once, through pinned memory."""

import numpy as np
import torch

from .arrays import Array
from .storage.lookup import split_requests
from .storage.reader import Reader


def stacks_on(device: torch.device, reader: Reader, field: int, *wanted: Array) -> torch.Tensor | None:
    """What ``reader.observations(field, *wanted)`` gives, or None unless it is all uint8 and laid out alike."""
    requests = reader.requests(field, *wanted)
    layout = reader.common_layout(requests)
    if not (layout and layout.dtype == np.uint8 and 0 < len(requests) == len(wanted[0]) + len(wanted[2])):
        return None
    frame_requests, picks = split_requests(requests, layout.depth)
    # Torch does not hand out pinned memory again until the copies from it are done.
    frames = torch.empty(len(frame_requests), layout.frame_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    reader.read_frames(field, frame_requests, frames.numpy())
    stacks = frames.to(device, non_blocking=True)[torch.from_numpy(picks).to(device)]
    return (
        stacks.view(len(picks), layout.depth, layout.outer, -1)
        .transpose(1, 2)
        .reshape(len(picks), *layout.shape)
        .contiguous()
    )
