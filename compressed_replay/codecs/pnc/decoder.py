"""One version of a progressive codec, and tracks of the clips that it wrote."""

import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ...arrays import Array, State
from ...checks import checked, parsing, require
from ...kernels import tracks
from ..base import Codec, Track
from ..layout import Layout
from .clip_decoder import read_clips, streams_are_sound
from .encoder import ProgressiveEncoder, as_array, outline
from .network import Network

MAX_LOG_PRICE = 12.0


class ProgressiveDecoder(Codec):
    """Reads tracks in which each group is a clip as it was received. Immutable.

    :param log_prices: float32 (features,): what training charged for a bit. A later fit goes on from them.
    """

    kind = "progressive"
    exact = False

    def __init__(self, encoder: ProgressiveEncoder, network: Network, log_prices: Array) -> None:
        self.encoder, self.network, self.log_prices = encoder, network, log_prices
        self.frame_bytes = encoder.grid.frame_bytes

    def read(self, requests: Array, out: Array) -> None:
        encoder = self.encoder
        arrays = encoder.words.background, encoder.grid.strips, encoder.words.table, self.network.layers, encoder.tables
        require(read_clips(requests, out, *arrays), "a track of clips is invalid")

    def check_clip(self, data: bytes) -> int:
        """The number of frames of a received clip: a header and any number of whole channels of this codec."""
        ends = self.encoder.channel_ends(data)
        require(not ends or ends[-1] == len(data), "a clip ends inside a channel")
        sound = streams_are_sound(as_array(data), self.encoder.grid.n_cells, self.encoder.tables)
        require(sound, "a clip's channel is cut or invalid")
        return outline(data)[0]

    def frames_by_level(self, track: Track) -> Sequence[int]:
        return ()

    def sizes(self) -> Counter[str]:
        return Counter(model=self.encoder.nbytes + self.network.nbytes)

    def state(self) -> State:
        return {"encoder": self.encoder.state(), "network": self.network.state(), "log_prices": self.log_prices}

    @classmethod
    def restored(cls, state: State) -> Self:
        """From a state that may come from anywhere."""
        with parsing():
            encoder = ProgressiveEncoder.from_state(state["encoder"])
            network = Network.from_state(state["network"], encoder.n_features, encoder.grid.n_pixels)
            log_prices = checked(state["log_prices"], np.float32, encoder.n_features)
        require((np.abs(log_prices) <= MAX_LOG_PRICE).all(), "a channel's price is out of range")
        return cls(encoder, network, log_prices)

    @classmethod
    def from_state(cls, layout: Layout, state: State) -> Self:
        self = cls.restored(state)
        sides = [[length for length in each if length != 1] for each in (layout.frame_shape, self.encoder.frame_shape)]
        require(layout.dtype == np.uint8 and sides[0] == sides[1], "a progressive codec does not fit the frames")
        return self


def track_of(clips: Sequence[bytes]) -> bytes:
    """A track of the frames of these clips, one after another."""
    groups, n_frames, offset = [], 0, tracks.HEADER_BYTES
    for clip in clips:
        groups.append(struct.pack("<2I", n_frames, offset))
        n_frames, offset = n_frames + outline(clip)[0], offset + len(clip)
    size = offset + tracks.PADDING_BYTES + tracks.GROUP_BYTES * len(groups)
    header = struct.pack("<4q", size, n_frames, len(groups), 8 * offset)
    return b"".join([header, *clips, bytes(tracks.PADDING_BYTES), *reversed(groups)])


def progressive_decoder_of(codec: Any) -> ProgressiveDecoder | None:
    return codec if isinstance(codec, ProgressiveDecoder) else None
