"""Overwrite the values of stored steps.

A value is overwritten in place unless other steps share its bytes. Then its page is built anew: a column is
packed again, and a coded field becomes plain frames that no steps share, which takes later writes in place.
"""

import functools
from collections.abc import Iterator

import numpy as np

from ..arrays import Array, Spec
from ..codecs.layout import Layout
from ..codecs.plain import Unshared
from . import table
from .pages import Format, Page, Parts
from .reader import NOWHERE, Reader, places_of
from .records import pack_records
from .store import Store


def rewrite(store: Store, name: str, ids: Array, values: Array) -> None:
    """Overwrite a field at those ids that are held. Of two writes to one step, the last counts."""
    held = store.reader().locate(ids)[0][:, 0] >= 0
    if not held.all():
        ids, values = ids[held], values[held]
    if len(ids) and values.size:
        data = np.require(values, requirements=["C", "W"]).reshape(len(ids), -1).view(np.uint8)
        (_rewrite_column if name in store.schema.column_numbers else _rewrite_frames)(store, name, ids, data)


def _rewrite_column(store: Store, name: str, ids: Array, data: Array) -> None:
    reader, schema = store.reader(), store.schema
    places, column = reader.locate(ids)[0], schema.column_numbers[name]
    left = np.flatnonzero(table.scatter(reader.table, places, schema.columns, column, data))
    start, size = schema.columns[column]
    changes = {}
    for position, page_places, chosen, offsets in _by_page(reader, places[left]):
        records = reader.records(page_places)
        records[offsets, start : start + size] = data[left[chosen]]
        page = reader.pages[position]
        changes[position] = page.changed(_packed(store, page, records))
    if changes:
        store.replace(changes)


def _rewrite_frames(store: Store, name: str, ids: Array, data: Array) -> None:
    schema = store.schema
    is_twin = name not in schema.coded
    number = schema.coded_number(name)
    if store.reader().locate(ids)[0][:, 0].max() >= store.reader().n_closed:
        store.close()
    reader, format_ = store.reader(), _unshared_format(schema.coded_specs[number])
    changes = {
        position: _unshared(store, reader.pages[position], page_places, number, format_)
        for position, page_places, _, _ in _by_page(reader, reader.locate(ids)[0])
        if not reader.pages[position].formats[number].codec.overwritable
    }
    if changes:
        store.replace(changes)
    places = store.reader().locate(ids)[0]
    requests = store.reader().requests(number, *((NOWHERE, places) if is_twin else (places, NOWHERE)))
    Unshared.overwrite(requests, data[:, None])


@functools.lru_cache(256)
def _unshared_format(spec: Spec) -> Format:
    layout = Layout(*spec)
    return Format(layout, Unshared(layout.frame_bytes))


def _unshared(store: Store, page: Page, places: Array, number: int, format_: Format) -> Page:
    """Each track gets its steps' values, and then their twins."""
    reader, schema, counts = store.reader(), store.schema, page.rows[:, table.COUNT]
    n_sides = 2 if schema.coded[number] in schema.twins else 1
    requests = reader.requests(number, places, places if n_sides == 2 else NOWHERE)
    frames = reader.stacks(number, requests, n_sides * len(places)).reshape(n_sides * len(places), -1).view(np.uint8)
    writer = format_.codec.writer(len(counts))
    writer.reserve(n_sides * int(counts.max()) * frames.shape[1] + 256)
    writer.append(frames, np.tile(np.arange(len(counts)).repeat(counts), n_sides))
    records = reader.records(places)
    schema.structured(records)[schema.link_names[number]] = counts.repeat(counts)[:, None] * [0, 1]
    return page.changed(_packed(store, page, records), {number: (format_, (writer.finish(), writer.finished_sizes()))})


def _packed(store: Store, page: Page, records: Array) -> Parts:
    counts = page.rows[:, table.COUNT].copy()
    return pack_records(records, counts.cumsum() - counts, counts, store.schema.columns)


def _by_page(reader: Reader, places: Array) -> Iterator[tuple[int, Array, Array, Array]]:
    """For each page with some of these places: its position, all its places, which those are, and where among its."""
    if len(places) == 0:
        return
    positions = np.searchsorted(reader.page_starts, places[:, 0], "right") - 1
    for position in np.unique(positions).tolist():
        chosen, first_row = np.flatnonzero(positions == position), reader.page_starts[position]
        counts = reader.pages[position].rows[:, table.COUNT]
        starts = counts.cumsum() - counts
        yield position, places_of(counts, first_row), chosen, starts[places[chosen, 0] - first_row] + places[chosen, 1]
