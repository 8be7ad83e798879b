"""Fill a new store from a snapshot. That may come from anywhere, so all that kernels trust is checked."""

from typing import Any

import numpy as np

from .arrays import Array, Spec, State
from .checks import checked, require
from .codecs import registry
from .codecs.layout import layout_from
from .policy.chooser import format_of
from .policy.manager import Manager
from .storage import table
from .storage.block import OpenTracks
from .storage.pages import Format, Pages
from .storage.progress import NEXT, OLDEST, UNLIMITED, WINDOW_START, Progress
from .storage.records import MAX_RECORDS
from .storage.store import Store
from .storage.stored_pages import StoredFormat, StoredPages, StoredParts, check_track_of
from .storage.tensors import copied, viewed


def restore(manager: Manager, state: State, read_only: bool) -> None:
    """:param read_only: leave the pages and codebooks where they lie, and pass over what only writing needs."""
    store, saved_block = manager.store, state.get("open")
    spans, headings = _integers(state["segments"], None, 3), _integers(state["pages"], None, 3)
    open_lengths = _integers(saved_block["lengths"], store.n_streams) if saved_block else np.zeros(store.n_streams, int)
    progress = _progress_from(store, state, spans, open_lengths, read_only)
    _check_headings(headings, spans, progress.clock - int(open_lengths.sum()))

    parts = [_parts_from(state["records"], len(spans))]
    require(len(state["fields"]) == len(store.schema.coded), "a field is missing")
    for number, (saved, spec) in enumerate(zip(state["fields"], store.schema.coded_specs, strict=True)):
        formats = [_format_from(entry, spec, read_only) for entry in saved["formats"]]
        positions = _integers(saved["segment_formats"], len(headings))
        require(((positions >= 0) & (positions < len(formats))).all(), "a page has no format")
        parts.append(_parts_from(saved["tracks"], len(spans))._replace(formats=formats, page_formats=positions))
        if read_only:
            manager.appender.choosers[number].layout = layout_from(saved["layout"], spec)
        else:
            _restore_policies(manager, number, saved, formats, progress)
    stored = StoredPages(store.schema, headings, spans, parts, store.prioritized)
    pages = stored if read_only else Pages(stored.page(position, np.copy) for position in range(len(stored)))
    store.commit(pages, None, progress)

    if saved_block:
        formats = [part.formats[saved["open_format"]] for part, saved in zip(parts[1:], state["fields"], strict=True)]
        _reopen(store, saved_block, formats, open_lengths, read_only)
        manager.appender.restore(saved_block)
    manager.budget.was_reached, manager.may_be_over = bool(state["budget_reached"]), bool(state.get("may_be_over"))
    manager.due = {name: int(state["upkeep"][name]) for name in manager.due}


def _integers(array: Any, *shape: int | None) -> Array:
    return checked(viewed(array), np.int64, *shape)


def _parts_from(state: State, n_segments: int) -> StoredParts:
    return StoredParts.of(state["bytes"], _integers(state["sizes"], n_segments))


def _check_headings(headings: Array, spans: Array, clock: int) -> None:
    counts, opened_at, durations = headings.T
    sound = ((counts > 0) & (counts <= len(spans))).all() and counts.sum() == len(spans)
    require(sound, "its pages are not made of its segments")
    require(((opened_at >= 0) & (durations > 0) & (durations <= clock - opened_at)).all(), "a page lies outside it")
    waits, stream_rises = np.diff(opened_at), np.diff(spans[counts.cumsum() - counts, table.STREAM]) > 0
    require(((waits > 0) | ((waits == 0) & stream_rises)).all(), "its pages are out of order")


def _progress_from(store: Store, state: State, closed: Array, open_lengths: Array, read_only: bool) -> Progress:
    """Check that each stream's segments follow each other, and in a window that they hold all of it."""
    next_steps, clock = _integers(state["next_steps"], store.n_streams), int(state["clock"])
    opened = np.column_stack([np.arange(store.n_streams), next_steps - open_lengths, open_lengths])
    spans = np.concatenate([closed, opened[open_lengths != 0]])
    streams, firsts, counts = spans[np.argsort(spans[:, table.STREAM], kind="stable")].T
    sound = 0 <= clock < UNLIMITED and 0 <= next_steps.min() <= next_steps.max() < 1 << table.STEP_BITS
    sound = sound and (spans >= 0).all() and (spans < [store.n_streams, 1 << table.STEP_BITS, MAX_RECORDS + 1]).all()
    require(sound and counts.all() and counts.sum() <= clock, "a segment lies outside the replay")
    is_newest = np.diff(streams, append=-1) != 0
    gaps = np.where(is_newest, next_steps[streams], np.roll(firsts, -1)) - firsts - counts
    require((gaps >= 0).all(), "segments are out of order")

    progress = Progress(next_steps, clock, store.window)
    if store.window == UNLIMITED:
        progress.steps[OLDEST] = 0
        return progress
    n_live = min(int(counts.sum()), store.window)
    progress.totals[WINDOW_START] = clock - n_live
    if state["arrivals"] is None:
        require(clock % store.n_streams == 0 and np.ptp(next_steps) == 0, "its streams have not advanced together")
        n_in_window = progress.window_counts()
    elif read_only and "oldest_steps" in state:
        # Nothing more will leave the window, so it is enough to know that the streams are uneven.
        progress.arrivals = np.zeros(1, progress.arrivals.dtype)
        n_in_window = next_steps - _integers(state["oldest_steps"], store.n_streams)
    else:
        arrivals = checked(viewed(state["arrivals"]), progress.arrivals.dtype, n_live)
        progress.restore_arrivals(arrivals, int(state.get("arrivals_room", max(n_live, 1))))
        n_in_window = progress.window_counts()
    progress.steps[OLDEST] -= n_in_window
    are_held = (n_in_window >= 0) & (n_in_window <= np.bincount(streams, counts, store.n_streams))
    require(not gaps.any() and are_held.all() and n_in_window.sum() == n_live, "segments are missing")
    return progress


def _format_from(state: State, spec: Spec, read_only: bool) -> Format:
    layout, kind = layout_from(state["layout"], spec), registry.by_kind(state["kind"])
    if read_only and (kind.learns or not kind.exact):
        return StoredFormat(layout, lambda: kind.for_reading(layout, viewed(state["decoder"])))
    return format_of(layout, kind.from_state(layout, copied(state["decoder"])))


def _restore_policies(manager: Manager, number: int, saved: State, formats: list[Format], progress: Progress) -> None:
    spec, chooser = manager.store.schema.coded_specs[number], manager.appender.choosers[number]
    present = None if saved["present_format"] is None else formats[saved["present_format"]]
    require(present is None or present.codec.writable, "the present format cannot be written")
    layout = present.layout if present else layout_from(saved["layout"], spec)
    chooser.restore(copied(saved["policy"]), layout, present, progress.clock // progress.n_streams)
    for recoder in manager.recoders:
        if recoder.number == number:
            own = copied(saved["ladder"])
            format_ = None if own["format"] is None else formats[own["format"]]
            recoder.restore(own, own["layout"] and layout_from(own["layout"], spec), format_)


def _reopen(store: Store, state: State, formats: list[Format], lengths: Array, read_only: bool) -> None:
    """Open a block as it was opened then, and bring it to where it had come."""
    fields = []
    for format_, saved in zip(formats, state["fields"], strict=True):
        require(format_.codec.exact, "an open segment is not exact")
        field = OpenTracks(format_, format_.codec.writer(store.n_streams))
        for array, values in zip([*field.memory(), *field.writer.memory()], viewed(saved["memory"]), strict=True):
            array[...] = checked(values, array.dtype, *array.shape, copy=False)
        tracks = checked(viewed(saved["tracks"]), np.uint8, store.n_streams, None, copy=not read_only)
        require(tracks.shape[1] % 8 == 0, "an open track has an impossible size")
        for track, length in zip(tracks, lengths.tolist(), strict=True):
            check_track_of(track, format_.layout, length)
        field.writer.tracks = tracks
        if not read_only:
            field.writer.check()
        fields.append(field)

    longest, room = int(lengths.max()), int(state["room"])
    records = checked(
        viewed(state["records"]), np.uint8, store.n_streams, longest, store.schema.record.itemsize, copy=False
    )
    require(max(longest, 1) <= room <= 2 * MAX_RECORDS, "an open segment does not fit its room")
    pages, _, progress = store.contents
    store.commit(
        pages, None, Progress(progress.steps[NEXT] - lengths, progress.clock - int(lengths.sum()), store.window)
    )
    block = store.open(fields, room)
    earlier = store.contents.progress
    earlier.steps, earlier.totals, earlier.arrivals = progress.steps, progress.totals, progress.arrivals
    block.records[:, :longest], block.is_sound = records, bool(state["is_sound"])
    block.longest, block.clock = longest, progress.clock
