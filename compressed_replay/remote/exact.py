"""Exact clips on the wire. Each connection has its own codebooks, and each clip carries what they grew by.

A message is the clip's records and then, for each field: a description of its format if that is
new, its track, and the four parts of ``Codec.take_growth``.
"""

import struct

from ..arrays import Array, Spec
from ..checks import require
from ..codecs import registry
from ..codecs.base import GROWTH_PARTS, CodecFullError, check_track, n_frames
from ..codecs.chunks import Chunks
from ..codecs.layout import MAX_DEPTH, Layout, layout_from
from ..policy.chooser import SMALL_FRAME_BYTES, CodecChooser
from ..storage.clip import Clip, CodedClip
from ..storage.pages import Format
from ..storage.schema import Schema
from . import protocol, records

_FORMAT = struct.Struct("<3B")  # The codec, and the layout's axis and depth.
_PARTS = 2 + GROWTH_PARTS
_ALLOWANCE_BYTES = 512 << 10
_RETIRED_BYTES = 12 << 20  # A codebook that has grown to this gives way to a new one.
_MAX_BYTES = protocol.TO_LEARNER[protocol.Kind.EXACT]


class ExactEncoder:
    """Its messages must all reach one ``ExactDecoder``, whole and in order."""

    def __init__(self, schema: Schema) -> None:
        self._fields = list(map(_FieldEncoder, schema.coded_specs, schema.coded_bytes, strict=True))

    def encode(self, clip: Clip) -> bytes:
        blobs = [records.pack(clip.records)]
        for field, layout, frames in zip(self._fields, clip.layouts, clip.frames, strict=True):
            blobs += field.encode(layout, frames)
        return protocol.compress(blobs)


class _FieldEncoder:
    def __init__(self, spec: Spec, size: int) -> None:
        coded = size >= SMALL_FRAME_BYTES  # The message's own zstd does better on smaller ones.
        self._chooser = CodecChooser(spec, _ALLOWANCE_BYTES, retries=True, coded=coded, for_wire=True)
        self._known: Format | None = None  # To the other end.

    def encode(self, layout: Layout, frames: Array) -> list[bytes]:
        chooser = self._chooser
        chooser.adopt(layout)
        if chooser.learner and chooser.learner.sizes().total() > _RETIRED_BYTES:
            chooser.retire()
        try:
            track = chooser.present_format().codec.encode(frames)
        except CodecFullError:
            chooser.retire(Chunks(layout.frame_bytes, differenced=False))
            track = chooser.present_format().codec.encode(frames)
        format_, description = chooser.present_format(), b""
        if format_ is not self._known:
            description, self._known = _FORMAT.pack(format_.codec.wire_number, layout.axis, layout.depth), format_
        growth = format_.codec.take_growth()
        chooser.settle(len(track) + sum(map(len, growth)), len(frames), track)
        return [description, track.tobytes(), *growth]


class ExactDecoder:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._formats: list[Format | None] = [None] * len(schema.coded_specs)

    def parse(self, data: bytes) -> CodedClip:
        """The next clip. Its codes are checked as they are decoded, which another thread may do at any later time."""
        blobs, schema, sources = protocol.decompress(data, _MAX_BYTES), self._schema, []
        require(len(blobs) == 1 + _PARTS * len(schema.coded_specs), "a clip lacks a part")
        steps, size = records.unpack(schema, blobs[0]), 0
        for number, spec in enumerate(schema.coded_specs):
            description, track, *growth = blobs[1 + _PARTS * number :][:_PARTS]
            format_ = self._formats[number] = _format_from(description, spec) if description else self._formats[number]
            require(format_, "a clip names no format")
            assert format_ is not None
            require(format_.codec.sizes().total() < 2 * _RETIRED_BYTES, "a codebook has outgrown its limit")
            format_.codec.grow(growth)
            check_track(track)
            records.check_links(schema, steps, number, format_.layout.depth, n_frames(track))
            size += n_frames(track) * format_.layout.frame_bytes
            sources.append((format_, track))
        require(size <= _MAX_BYTES, f"a clip's frames are over {_MAX_BYTES:,} bytes")
        return CodedClip(steps, sources)


def _format_from(description: bytes, spec: Spec) -> Format:
    require(len(description) == _FORMAT.size, "a format's description is cut")
    number, axis, depth = _FORMAT.unpack(description)
    require(depth <= MAX_DEPTH, "a format is unknown")
    layout = layout_from({"axis": axis, "depth": depth}, spec)
    codec = registry.by_wire_number(number, layout)
    codec.seal()
    return Format(layout, codec)
