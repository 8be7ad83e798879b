"""Read the fields of chosen steps, as arrays or as tensors."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from ..arrays import Array
from ..storage.reader import NOWHERE, Reader
from ..storage.schema import NEXT, Schema
from .returns import Returns

# With n-step returns, these fields come from the last step summed, as do twins and the fields that end episodes.
FROM_LAST_STEP = ("done", "terminated", "truncated")


def read_batch(
    reader: Reader,
    ids: Array,
    places: Array,
    names: Collection[str],
    returns: Returns | None,
    twins_from_successors: bool,
    device: Any,
) -> dict[str, Any]:
    """Each named field at these places, with the steps along its first axis."""
    schema, count = reader.schema, len(ids)
    columns = (
        schema.column_fields
        if names is schema.fields
        else tuple(name for name in schema.column_fields if name in names)
    )
    batch: dict[str, Any] = reader.columns(columns, places)
    last_places = places
    if returns:
        total, batch["discount"], batch["last_id"] = returns.of(reader, ids)
        last_places = reader.locate(batch["last_id"])[0]
        batch |= reader.columns(_from_last_step(schema, columns), last_places)
        batch[returns.reward] = total.reshape(count, *schema.fields[returns.reward].shape)

    for number, name in enumerate(schema.coded):
        twin = schema.twins.get(name)
        first, second = places if name in names else NOWHERE, last_places if twin in names else NOWHERE
        if returns and name.startswith(NEXT) and first is places:
            first = last_places
        if first is NOWHERE and second is NOWHERE:
            continue
        if twins_from_successors and second is not NOWHERE:
            requests = _requests_of_successors(reader, number, ids, first, second)
        else:
            requests = reader.requests(number, first, second)
        stacks = _stacks(reader, number, requests, len(first) + len(second), device)
        if first is not NOWHERE:
            batch[name] = stacks[:count]
        if twin and second is not NOWHERE:
            batch[twin] = stacks[len(first) :]
    return batch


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


def _stacks(reader: Reader, number: int, requests: Array, count: int, device: Any) -> Any:
    if device is not None:
        from .transfer import stacks_on  # It imports torch.

        if (stacks := stacks_on(device, reader, requests, count)) is not None:
            return stacks
    return reader.stacks(number, requests, count)
