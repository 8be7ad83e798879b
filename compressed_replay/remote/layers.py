"""A clip's progressive form: a head with its codec's version and its records, then its channels."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from ..arrays import Array
from ..checks import DamagedError, require
from ..codecs.layout import Layout, layout_from, layout_state
from ..codecs.pnc.decoder import progressive_decoder_of
from ..codecs.pnc.encoder import ProgressiveEncoder
from ..storage.clip import Clip
from ..storage.pages import Format
from ..storage.schema import Schema
from . import protocol, records

_HEAD = struct.Struct("<HI")  # The version, and the size of the compressed records.
_KIND = "progressive encoder"


@dataclass(frozen=True)
class Version:
    """One fit of the codec, with the message that gives an actor its encoder."""

    number: int
    format: Format
    message: bytes

    @classmethod
    def of(cls, number: int, format_: Format) -> Self:
        decoder = progressive_decoder_of(format_.codec)
        assert decoder
        number %= 1 << 16
        state = {"number": number, "layout": layout_state(format_.layout), "encoder": decoder.encoder.state()}
        return cls(number, format_, protocol.pack_state(_KIND, state))


@dataclass(frozen=True)
class LayerEncoder:
    number: int
    layout: Layout
    encoder: ProgressiveEncoder

    @classmethod
    def from_message(cls, schema: Schema, data: bytes) -> Self:
        with protocol.unpacking_state(_KIND, data, protocol.TO_ACTOR[protocol.Kind.CODEC]) as state:
            layout, encoder = layout_from(state["layout"], schema.coded_specs[0]), ProgressiveEncoder(state["encoder"])
            require(encoder.frame_shape == layout.frame_shape, "a codec does not fit the frames")
            return cls(int(state["number"]) % (1 << 16), layout, encoder)

    def encode(self, clip: Clip) -> tuple[bytes, list[int]]:
        """The bytes, and where each channel ends in them."""
        steps, frames = protocol.compress([records.pack(clip.records)]), self.encoder.encode(clip.images())
        head = _HEAD.pack(self.number, len(steps)) + steps
        return head + frames, [len(head) + end for end in self.encoder.channel_ends(frames)]


class ReceivedClip(NamedTuple):
    records: Array
    format: Format
    data: bytes  # Whole channels.
    n_frames: int
    n_channels: int


def parse(schema: Schema, data: bytes, formats: Mapping[int, Format]) -> ReceivedClip | None:
    """What is whole in a prefix of a clip; None without all its records, a first channel and its codec."""
    if len(data) < _HEAD.size:
        return None
    number, size = _HEAD.unpack_from(data)
    format_, frames = formats.get(number), data[_HEAD.size + size :]
    if format_ is None:
        return None
    decoder = progressive_decoder_of(format_.codec)
    assert decoder
    try:
        ends = decoder.encoder.channel_ends(frames)
    except DamagedError:  # Not even its header is there.
        return None
    if not ends:
        return None
    (packed,) = protocol.decompress(data[_HEAD.size :][:size], protocol.MAX_CLIP_STEPS * schema.record.itemsize + 8)
    steps, count = records.unpack(schema, packed), decoder.check_clip(frames[: ends[-1]])
    records.check_links(schema, steps, 0, format_.layout.depth, count)
    return ReceivedClip(steps, format_, frames[: ends[-1]], count, len(ends))
