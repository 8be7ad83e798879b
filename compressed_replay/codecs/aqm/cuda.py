"""The decoder's network on a GPU. The host reads the codes, and sends the words and those residuals that there are."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...arrays import Array
from ...kernels.parcel import Parcel
from .entropy import Codes, EntropyCoder
from .painter import Painter

_BYTES_AT_ONCE = 32 << 20  # Of frames. The network's units take about twenty times as much.


class NetworkDecoder:
    """:param present: gives the codec's painter, which changes if it drifts."""

    def __init__(self, coder: EntropyCoder, present: Callable[[], Painter], frame_bytes: int) -> None:
        self._coder, self._present, self._frame_bytes = coder, present, frame_bytes
        self._original: Painter | None = None

    def stage(self, requests: Array, parcel: Parcel, faults: Any) -> tuple[Callable[[], Any], Array]:
        if self._original is not self._present():
            self._original = self._present()
            self._painter = self._original.on_device(torch, parcel.device)
        codes, painter = self._coder.read(requests, parcel.max_threads), self._painter
        heads, words = parcel.add(codes.heads), parcel.add(codes.words)
        places, values = parcel.add(np.flatnonzero(codes.marks)), parcel.add(codes.residual[codes.marks])

        def frames() -> torch.Tensor:
            residual = torch.zeros(codes.residual.shape, dtype=torch.int16, device=parcel.device)
            residual.view(-1, residual.shape[3]).index_copy_(0, places(), values())
            sent, at_once = (
                Codes(heads(), words().int(), residual, residual),
                max(_BYTES_AT_ONCE // self._frame_bytes, 1),
            )
            parts = [sent.part(slice(start, start + at_once)) for start in range(0, len(requests), at_once)]
            with torch.autocast(parcel.device.type, enabled=False):  # It would round the sums.
                images = [painter.corrected(painter.predict(part.words), part) for part in parts]
            return torch.cat(images).reshape(len(requests), -1)

        return frames, np.arange(len(requests))
