"""A store as a tree of plain arrays and numbers, and back."""

import itertools

import numpy as np

from ..codecs.aqm.decoder import PatchDecoder
from ..codecs.base import Decoder, State, check_track, checked, n_frames, require
from ..codecs.chunks import Chunks, Plain
from ..codecs.fallback import Fallback
from ..codecs.pnc.decoder import ProgressiveDecoder
from ..codecs.sparse import Sparse
from ..codecs.tiles.codebook import Codebook
from .layout import Layout
from .records import MAX_RECORDS, records_are_sound
from .schema import Spec
from .segment import Format, Segment, Shelf
from .store import Contents, Store

_DECODERS: dict[str, type[Decoder]] = {
    decoder.kind: decoder for decoder in (Plain, Sparse, Chunks, Codebook, PatchDecoder, ProgressiveDecoder)
}


def snapshot(store: Store) -> State:
    """The store's state. It shares memory with the store until that next changes.

    The open segments are closed first, so that the store and its restored twin go on alike.
    """
    store.close()
    store.evict()
    segments, ladders = store.shelf.segments, {ladder.number: ladder for ladder in store.ladders}
    fields = []
    for number, field in enumerate(store.fields):
        ladder = ladders.get(number)
        used = [*(segment.formats[number] for segment in segments), field.format, ladder.format if ladder else None]
        formats = list(dict.fromkeys(filter(None, used)))
        positions: dict[Format | None, int] = {format_: position for position, format_ in enumerate(formats)}
        fields.append(
            {
                "layout": layout_state(field.layout),
                "formats": [_format_state(format_) for format_ in formats],
                "present_format": positions.get(field.format),
                "segment_formats": np.array([positions[segment.formats[number]] for segment in segments], np.int64),
                "tracks": _joined([segment.tracks[number] for segment in segments]),
                "policy": field.state(),
                "ladder": ladder
                and {
                    "layout": ladder.layout and layout_state(ladder.layout),
                    "format": positions.get(ladder.format),
                    **ladder.state(),
                },
            }
        )
    return {
        "n_steps": store.n_steps,
        "upkeep": store.upkeep.state(),
        "budget_reached": store.budget_reached,
        "last_clips": dict(store.last_clips),
        "segments": np.array([segment[:3] for segment in segments], np.int64).reshape(-1, 3),
        "records": _joined([segment.records for segment in segments]),
        "fields": fields,
    }


def restore(store: Store, state: State) -> None:
    """Fill a new store. The state may come from anywhere, so all that kernels trust is checked."""
    spans = checked(state["segments"], np.int64, None, 3).tolist()
    records = _split(state["records"], len(spans))
    formats, tracks = [], []
    for field, spec, saved in zip(store.fields, store.schema.fields, state["fields"], strict=True):
        known = [_format_from(entry, spec) for entry in saved["formats"]]
        present = None if saved["present_format"] is None else known[saved["present_format"]]
        field.restore(saved["policy"], present.layout if present else layout_from(saved["layout"], spec), present)
        writable = (
            present is None or isinstance(present.decoder, Fallback) or (field.codebook and field.codebook.learner)
        )
        require(writable, "the present format cannot be written")
        formats.append([known[i] for i in checked(saved["segment_formats"], np.int64, len(spans))])
        tracks.append(_split(saved["tracks"], len(spans)))
        for ladder in store.ladders:
            if store.fields[ladder.number] is field:
                own = saved["ladder"]
                layout = own["layout"] and layout_from(own["layout"], spec)
                ladder.restore(own, layout, None if own["format"] is None else known[own["format"]], known)

    segments, n_steps = [], int(state["n_steps"])
    for (stream, first_step, length), packed, own_formats, own_tracks in zip(
        spans, records, zip(*formats, strict=True), zip(*tracks, strict=True), strict=True
    ):
        sound = 0 <= stream < store.n_streams and 0 < length <= MAX_RECORDS and 0 <= first_step <= n_steps - length
        require(sound, "a segment lies outside the buffer")
        packed_array = np.frombuffer(bytearray(packed), np.uint8)
        require(records_are_sound(packed_array, length, store.schema.columns), "a segment's records are cut")
        for format_, track in zip(own_formats, own_tracks, strict=True):
            check_track(track)
            require(n_frames(track) <= 2 * format_.layout.depth * (length + 1), "a track is longer than its segment")
        segments.append(Segment.of(stream, first_step, length, packed, own_formats, own_tracks))
    require(0 <= n_steps < 1 << 42 and _in_order(spans, store, n_steps), "segments are missing or out of order")
    store.contents, store.budget_reached = Contents(Shelf(segments), None, n_steps), bool(state["budget_reached"])
    store.upkeep.restore(state["upkeep"])
    store.last_clips = {source: int(number) for source, number in state.get("last_clips", {}).items()}


def _in_order(spans: list[list[int]], store: Store, n_steps: int) -> bool:
    """Whether segments come in blocks that share their steps; in a ring, whole blocks with no gap."""
    end = None
    for (first_step, length), block in itertools.groupby(spans, key=lambda span: span[1:]):
        streams = [span[0] for span in block]
        if streams != sorted(set(streams)) or first_step < (end or 0):
            return False
        if store.in_rows and (len(streams) != store.n_streams or end not in (None, first_step)):
            return False
        end = first_step + length
    return not store.in_rows or end in (None, n_steps)


def layout_state(layout: Layout) -> State:
    return {"axis": layout.axis, "depth": layout.depth}


def layout_from(state: State, spec: Spec) -> Layout:
    (shape, dtype), axis, depth = spec, int(state["axis"]), int(state["depth"])
    fits = (axis, depth) == (0, 1) or (0 <= axis < len(shape) and depth > 1 and shape[axis] % depth == 0)
    require(fits, "a stack's depth does not fit the observations")
    return Layout(shape, dtype, axis, depth)


def _format_state(format_: Format) -> State:
    return {"layout": layout_state(format_.layout), "kind": format_.decoder.kind, "decoder": format_.decoder.state()}


def _format_from(state: State, spec: Spec) -> Format:
    layout = layout_from(state["layout"], spec)
    return Format(layout, _DECODERS[state["kind"]].from_state(layout.frame_shape, layout.dtype, state["decoder"]))


def _joined(blobs: list[bytes]) -> State:
    return {
        "sizes": np.array([len(blob) for blob in blobs], np.int64),
        "bytes": np.frombuffer(b"".join(blobs), np.uint8),
    }


def _split(state: State, count: int) -> list[bytes]:
    sizes, data = checked(state["sizes"], np.int64, count).tolist(), memoryview(state["bytes"]).cast("B")
    require(min(sizes, default=0) >= 0 and sum(sizes) == len(data), "the sizes of segments do not add up")
    ends = np.cumsum(sizes, dtype=np.int64).tolist()
    return [bytes(data[end - size : end]) for size, end in zip(sizes, ends, strict=True)]
