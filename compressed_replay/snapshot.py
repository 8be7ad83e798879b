"""A manager's store as a tree of arrays and numbers, taken without changing it. ``restoring.py`` is the way back."""

import numpy as np

from .arrays import Array, State
from .checks import checked
from .codecs.layout import layout_state
from .policy.manager import Manager
from .storage import table
from .storage.block import Block
from .storage.pages import Format
from .storage.progress import NEXT, OLDEST
from .storage.tensors import viewed


def snapshot(manager: Manager) -> State:
    """It shares the store's memory. ``tensors.FileWriter`` says which arrays stay as they are after the lock."""
    store, recoders = manager.store, {recoder.number: recoder for recoder in manager.recoders}
    (pages, block, progress), reader = store.contents, store.reader()
    rows, first_rows = reader.table[: reader.n_closed], reader.page_starts
    fields = []
    for number, chooser in enumerate(manager.appender.choosers):
        recoder, on_pages = recoders.get(number), [page.formats[number] for page in pages]
        open_format = block.fields[number].format if block else None
        used = [*on_pages, open_format, chooser.format, recoder.format if recoder else None]
        formats = list(dict.fromkeys(filter(None, used)))
        positions: dict[Format | None, int] = {format_: position for position, format_ in enumerate(formats)}
        tracks = [page.tracks[number] for page in pages]
        field = {
            "layout": layout_state(chooser.layout),
            "formats": [
                {"layout": layout_state(each.layout), "kind": each.codec.kind, "decoder": each.codec.state()}
                for each in formats
            ],
            "present_format": positions.get(chooser.format),
            "open_format": positions.get(open_format),
            "segment_formats": np.array([positions[format_] for format_ in on_pages], np.int64),
            "tracks": {
                "sizes": _sizes(rows[:, table.track_column(number)], first_rows, tracks),
                "bytes": store.lend(tracks),
            },
            "policy": chooser.state(store.clock // store.n_streams),
        }
        if recoder:
            layout = recoder.layout and layout_state(recoder.layout)
            field["ladder"] = {"layout": layout, "format": positions.get(recoder.format), **recoder.state()}
        fields.append(field)
    times = np.array([[page.opened_at for page in pages], [page.duration for page in pages]], np.int64)
    return {
        "clock": store.clock,
        "next_steps": progress.steps[NEXT],
        "oldest_steps": progress.steps[OLDEST],
        "arrivals": progress.arrivals_state(),
        "arrivals_room": len(progress.arrivals),
        "upkeep": manager.due,
        "budget_reached": manager.budget.was_reached,
        "may_be_over": manager.may_be_over,
        "pages": np.column_stack([np.diff(first_rows), *times]),
        "segments": rows[:, :3],
        "records": {"sizes": rows[:, table.RECORD_BYTES], "bytes": store.lend([page.records for page in pages])},
        "fields": fields,
        "open": block and _block_state(block) | manager.appender.state(),
    }


def _sizes(addresses: Array, first_rows: Array, arrays: list[Array]) -> Array:
    """Of each segment's part of its page's array."""
    ends = np.roll(addresses, -1)
    ends[first_rows[1:] - 1] = addresses[first_rows[:-1]] + np.array([len(array) for array in arrays], np.int64)
    return ends - addresses


def _block_state(block: Block) -> State:
    """The open segments as they lie in memory, so that a restored twin goes on writing them."""
    return {
        "lengths": block.lengths,
        "is_sound": block.is_sound,
        "records": block.records[:, : block.lengths.max()],
        "room": block.records.shape[1],
        "fields": [
            {"tracks": field.writer.tracks, "memory": [*field.memory(), *field.writer.memory()]}
            for field in block.fields
        ],
    }


def cleared_steps(state: State, n_streams: int) -> int:
    """The steps of each stream before the last reset of a prioritised buffer of format 1 or 2, which counted anew."""
    return int(state.get("priorities", {}).get("first_key", 0)) // n_streams


def upgraded(whole: State, n_streams: int) -> State:
    """The state of format 1 or 2 in today's form. There all streams advanced together, and each segment was alone."""
    state, n_cleared = whole["store"], cleared_steps(whole, n_streams)
    spans, n_steps = checked(viewed(state["segments"]), np.int64, None, 3), n_cleared + int(state["n_steps"])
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
