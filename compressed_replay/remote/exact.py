"""Exact clips on the wire. Each connection has its own codebooks, and each clip carries what they grew by.

A message is the clip's records and then, for each field: a description of its format if that is
new, its track, and the four parts of ``Codebook.growth``.
"""

import struct

import numpy as np

from ..arrays import Array
from ..codecs.base import Decoder, check_track, n_frames, require
from ..codecs.chunks import Chunks, Plain
from ..codecs.tiles import codebook as tiles
from ..codecs.tiles.codebook import Codebook, CodebookFullError
from ..storage.clip import Clip, CodedClip
from ..storage.field import SMALL_FRAME_BYTES, Field
from ..storage.layout import MAX_DEPTH, Layout
from ..storage.schema import Schema, Spec
from ..storage.segment import Format
from ..storage.snapshot import layout_from
from . import protocol, records

_FORMAT = struct.Struct("<3B")  # The codec, and the layout's axis and depth.
_PLAIN, _CHUNKS, _DIFFERENCES, _TILES = range(4)
_PARTS = 6
_ALLOWANCE_BYTES = 512 << 10
_RETIRED_BYTES = 12 << 20  # A codebook that has grown to this gives way to a new one.
_MAX_BYTES = protocol.TO_LEARNER[protocol.Kind.EXACT]


class ExactEncoder:
    """Its messages must all reach one ``ExactDecoder``, whole and in order."""

    def __init__(self, schema: Schema) -> None:
        self._fields = list(map(_FieldEncoder, schema.fields, schema.field_bytes))

    def encode(self, clip: Clip) -> bytes:
        blobs = [records.pack(clip.records)]
        for field, layout, frames in zip(self._fields, clip.layouts, clip.frames, strict=True):
            blobs += field.encode(layout, frames)
        return protocol.compress(blobs)


class _FieldEncoder:
    def __init__(self, spec: Spec, size: int) -> None:
        coded = size >= SMALL_FRAME_BYTES  # The message's own zstd does better on smaller ones.
        self._field = Field(*spec, _ALLOWANCE_BYTES, retries=True, coded=coded, sampled=False)
        self._known: Format | None = None  # To the other end,
        self._extent = tiles.EMPTY  # and how much of its codebook.

    def encode(self, layout: Layout, frames: Array) -> list[bytes]:
        field = self._field
        field.adopt(layout)
        if field.codebook and field.codebook.sizes().total() > _RETIRED_BYTES:
            field.retire()
        try:
            format_, track = self._write(frames)
        except CodebookFullError:
            field.retire(Chunks(layout.frame_bytes, differenced=False))
            format_, track = self._write(frames)
        description, growth, codebook = b"", [b""] * 4, field.codebook
        if format_ is not self._known:
            description = _FORMAT.pack(_number_of(format_.decoder), layout.axis, layout.depth)
            self._known, self._extent = format_, tiles.EMPTY
        if codebook:
            growth, self._extent = codebook.growth(self._extent), codebook.extent
        field.settle(len(track) + sum(map(len, growth)), len(frames), np.frombuffer(track, np.uint8))
        return [description, track, *growth]

    def _write(self, frames: Array) -> tuple[Format, bytes]:
        format_, writer = self._field.open(1)
        if isinstance(format_.decoder, Codebook):
            return format_, format_.decoder.encode(frames)
        writer.append(frames, np.zeros(len(frames), np.int64))
        return format_, writer.finish(0)


def _number_of(decoder: Decoder) -> int:
    if isinstance(decoder, Chunks):
        return _DIFFERENCES if decoder.differenced else _CHUNKS
    return _TILES if isinstance(decoder, Codebook) else _PLAIN


class ExactDecoder:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._formats: list[Format | None] = [None] * len(schema.fields)

    def parse(self, data: bytes) -> CodedClip:
        """The next clip. Its codes are checked as they are decoded, which another thread may do at any later time."""
        blobs, schema, sources = protocol.decompress(data, _MAX_BYTES), self._schema, []
        require(len(blobs) == 1 + _PARTS * len(schema.fields), "a clip lacks a part")
        steps, size = records.unpack(schema, blobs[0]), 0
        for number, spec in enumerate(schema.fields):
            description, track, *growth = blobs[1 + _PARTS * number :][:_PARTS]
            format_ = self._formats[number] = _format_from(description, spec) if description else self._formats[number]
            require(format_, "a clip names no format")
            assert format_ is not None
            if isinstance(format_.decoder, Codebook):
                require(format_.decoder.sizes().total() < 2 * _RETIRED_BYTES, "a codebook has outgrown its limit")
                format_.decoder.grow(growth)
            check_track(track)
            records.check_links(schema, steps, number, format_.layout.depth, n_frames(track))
            size += n_frames(track) * format_.layout.frame_bytes
            sources.append((format_, track))
        require(size <= _MAX_BYTES, f"a clip's frames are over {_MAX_BYTES:,} bytes")
        return CodedClip(steps, sources)


def _format_from(description: bytes, spec: Spec) -> Format:
    require(len(description) == _FORMAT.size, "a format's description is cut")
    number, axis, depth = _FORMAT.unpack(description)
    require(number <= _TILES and depth <= MAX_DEPTH, "a format is unknown")
    layout = layout_from({"axis": axis, "depth": depth}, spec)
    size = layout.frame_bytes
    if number != _TILES:
        return Format(layout, Plain(size) if number == _PLAIN else Chunks(size, number == _DIFFERENCES))
    codebook = Codebook(size, layout.row_bytes)
    codebook.seal()
    return Format(layout, codebook)
