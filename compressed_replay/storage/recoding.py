"""Reclaim the words of frames that are gone, by writing the remaining frames again."""

import numpy as np

from ..codecs.base import n_frames
from ..codecs.tiles.codebook import Codebook
from .field import Field
from .segment import Format, Segment, Shelf

_BATCH_BYTES = 4 << 20


def sparse_formats(shelf: Shelf, field: Field) -> set[Format]:
    """Sealed generations that have lost half their frames, if the field has a codebook to take the rest."""
    return {
        format_
        for format_, live in shelf.live_frames.items()
        if field.codebook
        and format_ is not field.format
        and format_.layout == field.layout
        and isinstance(format_.decoder, Codebook)
        and 2 * live <= format_.decoder.n_written
    }


def recoded(segment: Segment, number: int, target: Format) -> Segment:
    """The segment with its ``number``-th track written anew in a codebook, which may raise CodebookFullError."""
    decoder, track, codebook = segment.formats[number].decoder, segment.tracks[number], target.decoder
    assert isinstance(codebook, Codebook)
    writer, batch = codebook.writer(1), max(_BATCH_BYTES // decoder.frame_bytes, 1)
    for first in range(0, n_frames(track), batch):
        frames = decoder.decode(track, first, min(batch, n_frames(track) - first))
        writer.append(frames, np.zeros(len(frames), np.int64))
    codebook.take_new_bytes()  # These words are not the incoming frames' to pay for.
    return segment.with_track(number, target, writer.finish(0))


def most_wasteful(shelf: Shelf, least_bytes: int) -> Format | None:
    """A generation of which over ``least_bytes`` serve only frames that are gone, judging by their codes' share."""
    wasted = {
        format_: codebook.sizes().total() * (1 - live / codebook.track_bytes)
        for format_, live in shelf.live_bytes.items()
        if isinstance(codebook := format_.decoder, Codebook) and live < codebook.track_bytes
    }
    return max((format_ for format_ in wasted if wasted[format_] > least_bytes), key=wasted.__getitem__, default=None)


def rebuilt(shelf: Shelf, old: Format) -> tuple[Shelf, Format]:
    """The shelf with one generation replaced by a codebook learned from just the frames that are left."""
    new = Format(old.layout, Codebook(old.layout.frame_bytes, old.layout.row_bytes))
    segments = [recoded(each, each.formats.index(old), new) if old in each.formats else each for each in shelf.segments]
    return Shelf(segments), new
