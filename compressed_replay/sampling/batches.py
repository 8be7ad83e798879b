"""Read the fields of chosen steps, as arrays or as tensors."""

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import Array
from ..storage.reader import NOWHERE, Reader, Wanted
from ..storage.schema import NEXT, Schema
from .returns import Returns

if TYPE_CHECKING:
    from .gpu import Sender

# With n-step returns, these fields come from the last step summed, as do twins and the fields that end episodes.
FROM_LAST_STEP = ("done", "terminated", "truncated")


def read_batch(
    reader: Reader,
    ids: Array,
    places: Array,
    names: Collection[str],
    returns: Returns | None,
    twins_from_successors: bool,
    extra: dict[str, Array],
    sender: Sender | None,
) -> dict[str, Any]:
    """Each named field at these places, with the steps along its first axis, and ``extra``."""
    schema, count = reader.schema, len(ids)
    columns = (
        schema.column_fields
        if names is schema.fields
        else tuple(name for name in schema.column_fields if name in names)
    )
    batch: dict[str, Any] = reader.columns(columns, places) | extra
    last_places = places
    if returns:
        total, batch["discount"], batch["last_id"] = returns.of(reader, ids)
        last_places = reader.locate(batch["last_id"])[0]
        batch |= reader.columns(_from_last_step(schema, columns), last_places)
        batch[returns.reward] = total.reshape(count, *schema.fields[returns.reward].shape)

    wanted: list[Wanted] = []
    parts = []  # For each name, which of the wanted stacks it has, and which part of them.
    repeats = _repeats(reader, names, ids, places, last_places, twins_from_successors) if schema.sources else []
    needed = names
    if repeats:  # A field that is its source at every step needs no decoding of its own.
        copies = {name for name, _, where in repeats if len(where) == count}
        needed = {*names, *(source for _, source, _ in repeats)} - copies
    for number, name in enumerate(schema.coded):
        twin = schema.twins.get(name)
        first, second = places if name in needed else NOWHERE, last_places if twin in needed else NOWHERE
        if returns and name.startswith(NEXT) and first is places:
            first = last_places
        if first is NOWHERE and second is NOWHERE:
            continue
        if twins_from_successors and second is not NOWHERE:
            requests = _requests_of_successors(reader, number, ids, first, second)
        else:
            requests = reader.requests(number, first, second)
        if first is not NOWHERE:
            parts.append((name, len(wanted), slice(count)))
        if twin and second is not NOWHERE:
            parts.append((twin, len(wanted), slice(len(first), None)))
        wanted.append(Wanted(number, requests, len(first) + len(second)))

    if sender:
        batch, stacks = sender.send(reader, batch, wanted)
    else:
        stacks = [reader.stacks(*each) for each in wanted]
    for name, position, part in parts:
        batch[name] = stacks[position][part]
    for name, source, where in repeats:
        if name in needed:
            batch[name][where] = batch[source][where]
        else:
            batch[name] = batch[source][where]
    for source in {source for _, source, _ in repeats if source not in names} if repeats else ():
        del batch[source]
    return batch


def _repeats(
    reader: Reader, names: Collection[str], ids: Array, places: Array, last_places: Array, twins_from_successors: bool
) -> list[tuple[str, str, Array]]:
    """Each named field that equals one of its sources at some of these steps, with that source and their positions."""
    schema, twin_places = reader.schema, last_places
    if twins_from_successors:
        successors = reader.locate(ids + reader.steps.shape[1])[0]
        twin_places = np.where(successors[:, :1] < 0, last_places, successors)
    repeats = []
    for name, column in schema.source_columns.items():
        sides = [("", places), (NEXT, twin_places)] if name in schema.twins else [("", places)]
        for prefix, at in sides:
            if prefix + name not in names:
                continue
            positions = reader.columns((column,), at)[column]
            for position, source in enumerate(schema.sources[name], 1):
                if len(where := np.flatnonzero(positions == position)):
                    repeats.append((prefix + name, prefix + source, where))
    return repeats


@functools.lru_cache(16)
def _from_last_step(schema: Schema, columns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in columns if name in (*FROM_LAST_STEP, *schema.end_names) or name.startswith(NEXT))


def _requests_of_successors(reader: Reader, number: int, ids: Array, first: Array, second: Array) -> Array:
    successors, n_newest = reader.locate(ids + reader.steps.shape[1])
    requests = reader.requests(number, first, successors, side=0)
    if n_newest == 0:
        return requests
    newest = np.where(successors[:, :1] < 0, second, -1)
    return np.concatenate([requests, reader.requests(number, np.full_like(first, -1), newest)])
