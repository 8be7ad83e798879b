"""Segments: runs of one stream's transitions that are kept, recoded and dropped whole."""

import struct
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..arrays import Array
from ..codecs.base import Decoder, Track, n_frames
from ..kernels import tracks
from ..kernels.memory import address_of
from .layout import Layout
from .stacks import join_frames


class Format:
    """All that is needed to read a track as observations. It lives as long as a segment names it."""

    def __init__(self, layout: Layout, decoder: Decoder) -> None:
        self.layout, self.decoder = layout, decoder

    def read(self, requests: Array, segment_tracks: Sequence[Track], out: Array) -> None:
        """Serve requests into ``out``, uint8 (slots, observation bytes)."""
        layout = self.layout
        stacks = out.reshape(len(out), layout.depth, layout.frame_bytes)
        self.decoder.read(requests, segment_tracks, stacks)
        if layout.outer > 1:
            join_frames(stacks, requests[:, tracks.SLOT].copy(), layout.outer)


Source = tuple[Format, Track]  # A track, and how to read it.


def table_row(
    stream: int, first_step: int, count: int, records: Track, formats: Sequence[Format], tracks: Sequence[Track]
) -> bytes:
    """A segment's row of the table that ``coding.lookup`` searches."""
    row = [stream, first_step, count, address_of(records), len(records) if isinstance(records, bytes) else 0]
    for format_, track in zip(formats, tracks, strict=True):
        row += address_of(track), id(format_)
    return struct.pack(f"{len(row)}q", *row)


class Segment(NamedTuple):
    """Immutable. Its tracks hold every frame of its observations, the first stack's earlier ones too.

    Stream and first step identify it, and keep doing so when it is recoded.
    """

    stream: int
    first_step: int
    length: int
    records: bytes
    formats: tuple[Format, ...]  # One for each field,
    tracks: tuple[bytes, ...]  # as here.
    row: bytes
    overhead_bytes: int  # Of the Python objects.

    @classmethod
    def of(
        cls,
        stream: int,
        first_step: int,
        length: int,
        records: bytes,
        formats: Iterable[Format],
        tracks: Iterable[bytes],
    ) -> "Segment":
        formats, tracks = tuple(formats), tuple(tracks)
        row = table_row(stream, first_step, length, records, formats, tracks)
        segment = cls(stream, first_step, length, records, formats, tracks, row, 0)
        objects = [segment, first_step, length, formats, tracks, row, *[b""] * (1 + len(tracks))]
        return segment._replace(overhead_bytes=sum(map(sys.getsizeof, objects)) + len(row) + 8 * (2 + len(tracks)))

    @property
    def order(self) -> list[int]:
        """What a shelf is sorted by."""
        return [self.first_step, self.stream]

    def source(self, field: int) -> Source:
        return self.formats[field], self.tracks[field]

    def starting_at(self, step: int) -> "Segment":
        return self.of(self.stream, step, self.length, self.records, self.formats, self.tracks)

    def with_records(self, records: bytes) -> "Segment":
        return self.of(self.stream, self.first_step, self.length, records, self.formats, self.tracks)

    def with_track(self, field: int, format_: Format, track: bytes) -> "Segment":
        formats, tracks = list(self.formats), list(self.tracks)
        formats[field], tracks[field] = format_, track
        return self.of(self.stream, self.first_step, self.length, self.records, formats, tracks)


class Shelf:
    """The closed segments, oldest first, with totals. Immutable, so one assignment commits any change."""

    def __init__(self, segments: Iterable[Segment] = ()) -> None:
        self.segments = tuple(segments)
        self.n_transitions = 0
        self.live_frames: Counter[Format] = Counter()
        self.live_bytes: Counter[Format] = Counter()
        self.sizes: Counter[str] = Counter()
        for segment in self.segments:
            self.n_transitions += segment.length
            self.sizes["metadata"] += len(segment.records)
            self.sizes["indices"] += segment.overhead_bytes
            for format_, track in zip(segment.formats, segment.tracks, strict=True):
                self.live_frames[format_] += n_frames(track)
                self.live_bytes[format_] += len(track)
                self.sizes["codes"] += len(track)

    def spliced(self, start: int, stop: int, new: Iterable[Segment] = ()) -> "Shelf":
        """The shelf with ``new`` in the place of some segments. Only those are counted again."""
        gone, shelf = Shelf(self.segments[start:stop]), Shelf(new)
        shelf.segments = self.segments[:start] + shelf.segments + self.segments[stop:]
        shelf.n_transitions += self.n_transitions - gone.n_transitions
        shelf.live_frames += self.live_frames - gone.live_frames
        shelf.live_bytes += self.live_bytes - gone.live_bytes
        shelf.sizes += self.sizes - gone.sizes
        return shelf

    @property
    def kept_share(self) -> float:
        """The share that eviction has left of the transitions from the oldest kept to the newest."""
        first, last = self.segments[0], self.segments[-1]
        n_streams = 1 + max(segment.stream for segment in self.segments)
        return self.n_transitions / (n_streams * (last.first_step + last.length - first.first_step))
