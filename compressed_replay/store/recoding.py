"""Empty generations of the codebook that few frames still need."""

import numpy as np

from ..codecs.base import n_frames
from ..codecs.tiles import Codebook, CodebookFullError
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


def recoded(segment: Segment, number: int, field: Field) -> Segment:
    """The segment with its ``number``-th track in the field's present codebook, or as it is if that is full."""
    decoder, track = segment.formats[number].decoder, segment.tracks[number]
    codebook, (format_, writer) = field.codebook, field.open(1)
    assert codebook is not None
    batch = max(_BATCH_BYTES // decoder.frame_bytes, 1)
    try:
        for first in range(0, n_frames(track), batch):
            frames = decoder.decode(track, first, min(batch, n_frames(track) - first))
            writer.append(frames, np.zeros(len(frames), np.int64))
    except CodebookFullError:
        field.retire()
        return segment
    codebook.take_new_bytes()  # These words are not the incoming frames' to pay for.
    return segment.with_track(number, format_, writer.finish(0))
