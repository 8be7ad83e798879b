"""A manager's store as a tree of plain arrays and numbers, and back."""

import itertools

import numpy as np

from .arrays import Array, Spec, State
from .checks import checked, require
from .codecs import registry
from .codecs.base import check_track, n_frames
from .codecs.layout import layout_from, layout_state
from .policy.manager import Manager
from .storage import table
from .storage.pages import Format, Page, Pages, Parts, split_parts
from .storage.progress import NEXT, OLDEST, UNLIMITED, WINDOW_START, Progress
from .storage.records import MAX_RECORDS, records_are_sound
from .storage.store import Store, blank_priorities


def snapshot(manager: Manager) -> State:
    """The open segments are closed first, so that the store and its restored twin go on alike."""
    manager.settle()
    store, recoders = manager.store, {recoder.number: recoder for recoder in manager.recoders}
    (pages, _, progress), rows = store.contents, store.reader().table
    n_segments = np.array([len(page.rows) for page in pages], np.int64)
    fields = []
    for number, chooser in enumerate(manager.appender.choosers):
        recoder = recoders.get(number)
        used = [*(page.formats[number] for page in pages), chooser.format, recoder.format if recoder else None]
        formats = list(dict.fromkeys(filter(None, used)))
        positions: dict[Format | None, int] = {format_: position for position, format_ in enumerate(formats)}
        field = {
            "layout": layout_state(chooser.layout),
            "formats": [
                {"layout": layout_state(each.layout), "kind": each.codec.kind, "decoder": each.codec.state()}
                for each in formats
            ],
            "present_format": positions.get(chooser.format),
            "segment_formats": np.array([positions[page.formats[number]] for page in pages], np.int64),
            "tracks": _joined([page.track_parts(number) for page in pages]),
            "policy": chooser.state(store.clock // store.n_streams),
        }
        if recoder:
            layout = recoder.layout and layout_state(recoder.layout)
            field["ladder"] = {"layout": layout, "format": positions.get(recoder.format), **recoder.state()}
        fields.append(field)
    return {
        "clock": store.clock,
        "next_steps": progress.steps[NEXT],
        "arrivals": progress.streams_in_window() if len(progress.arrivals) else None,
        "upkeep": manager.due,
        "budget_reached": manager.budget.was_reached,
        "pages": np.column_stack([n_segments, np.array([page[:2] for page in pages], np.int64).reshape(-1, 2)]),
        "segments": rows[:, :3],
        "records": _joined([(page.records, page.rows[:, table.RECORD_BYTES]) for page in pages]),
        "fields": fields,
    }


def cleared_steps(state: State, n_streams: int) -> int:
    """The steps of each stream before the last reset of a prioritised buffer of format 1 or 2, which counted anew."""
    return int(state.get("priorities", {}).get("first_key", 0)) // n_streams


def upgraded(whole: State, n_streams: int) -> State:
    """The state of format 1 or 2 in today's form. There all streams advanced together, and each segment was alone."""
    state, n_cleared = whole["store"], cleared_steps(whole, n_streams)
    spans, n_steps = checked(state["segments"], np.int64, None, 3), n_cleared + int(state["n_steps"])
    spans[:, table.FIRST_STEP] += n_cleared
    for field in state["fields"]:
        for name in ("cursor", "furthest") if field["ladder"] else ():
            field["ladder"][name][0] = (field["ladder"][name][0] + n_cleared) * n_streams
    store = state | {
        "clock": n_steps * n_streams,
        "next_steps": np.full(n_streams, n_steps),
        "arrivals": None,
        "upkeep": dict.fromkeys(state["upkeep"], 0),
        "pages": np.column_stack([np.ones(len(spans), np.int64), spans[:, 1:] * n_streams]),
        "segments": spans,
    }
    return whole | {"store": store, "declared": True, "rng": whole["arguments"].get("rng")}


def restore(manager: Manager, state: State) -> None:
    """Fill a new store. The state may come from anywhere, so all that kernels trust is checked."""
    store = manager.store
    spans, headings = checked(state["segments"], np.int64, None, 3), checked(state["pages"], np.int64, None, 3).tolist()
    bounds = list(itertools.pairwise(itertools.accumulate([heading[0] for heading in headings], initial=0)))
    sound = all(start < stop for start, stop in bounds) and sum(heading[0] for heading in headings) == len(spans)
    require(sound, "its pages are not made of its segments")
    progress = _progress_from(store, state, spans)
    records = _split(state["records"], bounds)
    coded = [_restore_field(manager, number, saved, bounds, progress) for number, saved in enumerate(state["fields"])]
    require(len(coded) == len(store.schema.coded), "a field is missing")

    pages = []
    for position, ((start, stop), (_, opened_at, duration)) in enumerate(zip(bounds, headings, strict=True)):
        require(0 <= opened_at < opened_at + duration <= progress.clock, "a page lies outside the replay")
        lengths, own = spans[start:stop, table.COUNT], [field[position] for field in coded]
        for packed, length in zip(split_parts(records[position]), lengths.tolist(), strict=True):
            require(records_are_sound(packed, length, store.schema.columns), "a segment's records are cut")
        for format_, parts in own:
            for track, length in zip(split_parts(parts), lengths.tolist(), strict=True):
                check_track(track)
                require(
                    n_frames(track) <= 2 * format_.layout.depth * (length + 1), "a track is longer than its segment"
                )
        priorities = blank_priorities(lengths) if store.prioritized else None
        pages.append(Page.of(opened_at, duration, spans[start:stop], records[position], priorities, own))
    require(all(a.order < b.order for a, b in itertools.pairwise(pages)), "its pages are out of order")
    store.commit(Pages(pages), None, progress)
    manager.budget.was_reached = bool(state["budget_reached"])
    manager.due = {name: int(state["upkeep"][name]) for name in manager.due}


def _progress_from(store: Store, state: State, spans: Array) -> Progress:
    """Check that each stream's segments follow each other, and in a window that they hold all of it."""
    next_steps, clock = checked(state["next_steps"], np.int64, store.n_streams), int(state["clock"])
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
    else:
        arrivals = checked(state["arrivals"], progress.arrivals.dtype, n_live)
        require(arrivals.max(initial=0) < store.n_streams, "a step is of no stream")
        progress.expect_uneven(1)
        progress.arrivals[np.arange(clock - n_live, clock) % len(progress.arrivals)] = arrivals
    n_in_window = progress.window_counts()
    progress.steps[OLDEST] -= n_in_window
    require(
        not gaps.any() and (n_in_window <= np.bincount(streams, counts, store.n_streams)).all(), "segments are missing"
    )
    return progress


def _restore_field(
    manager: Manager, number: int, saved: State, bounds: list[tuple[int, int]], progress: Progress
) -> list[tuple[Format, Parts]]:
    """Restore its policies, and return its format and tracks on each page."""
    spec = manager.store.schema.coded_specs[number]
    known = [_format_from(entry, spec) for entry in saved["formats"]]
    present = None if saved["present_format"] is None else known[saved["present_format"]]
    require(present is None or present.codec.writable, "the present format cannot be written")
    layout = present.layout if present else layout_from(saved["layout"], spec)
    manager.appender.choosers[number].restore(saved["policy"], layout, present, progress.clock // progress.n_streams)
    for recoder in manager.recoders:
        if recoder.number == number:
            own = saved["ladder"]
            format_ = None if own["format"] is None else known[own["format"]]
            recoder.restore(own, own["layout"] and layout_from(own["layout"], spec), format_)
    formats = [known[i] for i in checked(saved["segment_formats"], np.int64, len(bounds))]
    return list(zip(formats, _split(saved["tracks"], bounds), strict=True))


def _format_from(state: State, spec: Spec) -> Format:
    layout = layout_from(state["layout"], spec)
    return Format(layout, registry.by_kind(state["kind"]).from_state(layout, state["decoder"]))


def _joined(pages: list[Parts]) -> State:
    return {
        "sizes": np.concatenate([np.zeros(0, np.int64), *(sizes for _, sizes in pages)]),
        "bytes": np.concatenate([np.zeros(0, np.uint8), *(data for data, _ in pages)]),
    }


def _split(state: State, bounds: list[tuple[int, int]]) -> list[Parts]:
    """Copies, so that each page is freed by itself."""
    sizes, data = (
        checked(state["sizes"], np.int64, bounds[-1][1] if bounds else 0),
        state["bytes"].reshape(-1).view(np.uint8),
    )
    ends = list(itertools.accumulate(sizes.tolist(), initial=0))
    require(sizes.min(initial=0) >= 0 and ends[-1] == len(data), "the sizes of segments do not add up")
    return [(data[ends[start] : ends[stop]].copy(), sizes[start:stop]) for start, stop in bounds]
