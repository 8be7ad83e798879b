"""Batches on a GPU. It is sent codes where it can decode them, and else each distinct frame once."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..arrays import Array
from ..checks import require
from ..codecs.base import DeviceDecoder
from ..kernels import tracks
from ..kernels.parcel import Arrival, Parcel, torch_dtype
from ..storage.pages import Format
from ..storage.reader import Reader, Wanted

_failed_kinds: set[str] = set()  # Of codecs that this process decodes on the CPU.


def _word(n_bytes: int) -> torch.dtype:
    """The elements in which to copy runs of so many bytes. Wider ones are copied faster."""
    return torch.int64 if n_bytes and n_bytes % 8 == 0 else torch.uint8


class Sender:
    """Sends a replay's batches to one device. Use it under the replay's lock."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._decoders: weakref.WeakKeyDictionary[Format, DeviceDecoder | None] = weakref.WeakKeyDictionary()
        self._stream: Any = None

    @functools.cached_property
    def _faults(self) -> torch.Tensor:
        return self._new_flag()

    def _new_flag(self) -> torch.Tensor:
        """For kernels to set on bad codes. It is in the host's memory, so reading it waits for nothing."""
        return torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=self.device.type == "cuda")

    def send(
        self, reader: Reader, columns: dict[str, Array], wanted: Sequence[Wanted]
    ) -> tuple[dict[str, Any], list[Any]]:
        """The columns as tensors, and a tensor for each of the wanted stacks."""
        require(not self._faults.numpy()[0], "the GPU found invalid codes in an earlier batch")
        with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            self._wait_for_last_stream()
            parcel = Parcel(self.device, reader.max_threads)
            small = {name: parcel.add(values) for name, values in columns.items() if values.dtype.kind in "buifc"}
            stacks = [self._stacks(reader, each, parcel) for each in wanted]
            parcel.send()
            # As views of the parcel they would keep all of it alive, and torch.save would refuse their mix of dtypes.
            return columns | {name: part().clone() for name, part in small.items()}, [each() for each in stacks]

    def _wait_for_last_stream(self) -> None:
        """Decoders' copies of codebooks may have been written on another stream. Only the GPU waits."""
        if self.device.type == "cuda":
            stream = torch.cuda.current_stream()
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream

    def _stacks(self, reader: Reader, wanted: Wanted, parcel: Parcel) -> Any:
        (number, requests, count), schema = wanted, reader.schema
        (shape, dtype), size = schema.coded_specs[number], schema.coded_bytes[number]
        if dtype.kind not in "buifc":
            return functools.partial(reader.stacks, *wanted)
        groups = reader.by_format(requests) if len(requests) else []
        is_whole = len(groups) == 1 and len(requests) == count
        parts = []
        for format_, own in groups:
            slots = None
            if not is_whole:
                slots, own = parcel.add(own[:, tracks.SLOT]), own.copy()
                own[:, tracks.SLOT] = np.arange(len(own))
            parts.append((slots, self._stacks_in(format_, own, reader, parcel)))

        def arrival() -> torch.Tensor:
            out = parts[0][1]() if is_whole else torch.zeros((count, size), dtype=torch.uint8, device=self.device)
            for slots, stacks in parts:
                if slots:
                    out.view(_word(size)).index_copy_(0, slots(), stacks().view(_word(size)))
            return out.view(torch_dtype(dtype)).view(count, *shape)

        return arrival

    def _stacks_in(self, format_: Format, requests: Array, reader: Reader, parcel: Parcel) -> Arrival:
        """uint8 (requests, observation bytes), by slot."""
        layout, picks = format_.layout, np.empty((len(requests), format_.layout.depth), np.int64)
        frame_requests = tracks.split_requests(requests, picks)
        if format_ not in self._decoders:
            self._decoders[format_] = self._checked_decoder(format_, frame_requests)
        if decoder := self._decoders[format_]:
            frames, rows = decoder.stage(frame_requests, parcel, self._faults)
            picks = rows[picks]
        else:
            shape = len(frame_requests), layout.frame_bytes
            frames = parcel.reserve(
                shape, np.uint8, lambda part: reader.frames(frame_requests, part.reshape(len(frame_requests), 1, -1))
            )
        chosen = parcel.add(picks.reshape(-1))

        def arrival() -> torch.Tensor:
            word = _word(layout.frame_bytes // layout.outer)
            stacks = frames().contiguous().view(-1).view(word).view(-1, layout.frame_bytes // word.itemsize)[chosen()]
            pieces = stacks.view(len(picks), layout.depth, layout.outer, -1)
            return pieces.transpose(1, 2).contiguous().view(-1).view(torch.uint8).view(len(picks), -1)

        return arrival

    def _checked_decoder(self, format_: Format, frame_requests: Array) -> DeviceDecoder | None:
        """The codec's decoder for this device, if it has one and that gives the CPU's frames for these requests."""
        codec = format_.codec
        if codec.kind in _failed_kinds or not codec.decodes_on_gpu:
            return None
        expected = np.empty((len(frame_requests), 1, codec.frame_bytes), np.uint8)
        codec.read(frame_requests, expected)
        try:
            decoder, parcel, faults = codec.device_decoder(), Parcel(self.device), self._new_flag()
            frames, rows = decoder.stage(frame_requests, parcel, faults)
            parcel.send()
            if np.array_equal(frames().cpu().numpy()[rows], expected[:, 0]) and not faults.numpy()[0]:
                return decoder
            cause = "its first batch differed from the CPU's"
        except Exception as error:  # Triton raises errors of many kinds, and none of them need stop the training.
            cause = f"{type(error).__name__}: {str(error)[:300]}"
        _failed_kinds.add(codec.kind)
        warnings.warn(
            f"Decoding {codec.kind} on the CPU, which is slower, since the GPU could not ({cause}).", stacklevel=1
        )
        return None
