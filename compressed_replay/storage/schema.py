"""What a transition consists of."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..arrays import Array

Spec = tuple[tuple[int, ...], np.dtype[np.generic]]  # A shape and a dtype.


MAX_STEP_BYTES = 1 << 28  # Of one stream's observation, or of every stream's record.


def check_size(what: str, n_bytes: int) -> None:
    if n_bytes > MAX_STEP_BYTES:
        raise ValueError(f"{what} would take {n_bytes:,} bytes, but the limit is {MAX_STEP_BYTES:,}.")


class Schema:
    """Observations have *fields*, which go to tracks. All else is a *column* of a fixed-size record.

    A record ends with a link for each field: where the transition's two stacks start on its track.
    """

    def __init__(self, fields: Sequence[Spec], columns: Mapping[str, Spec]) -> None:
        self.fields = list(fields)
        self.field_bytes = [math.prod(shape) * dtype.itemsize for shape, dtype in fields]
        check_size("One observation", sum(self.field_bytes))
        self.link_names = [f"link{field}" for field in range(len(fields))]
        entries = [(name, dtype, shape) for name, (shape, dtype) in columns.items()]
        entries += [(name, np.dtype(np.int32), (2,)) for name in self.link_names]
        self.record = np.dtype(entries, align=True)
        self._offsets = {name: entry[1] for name, entry in (self.record.fields or {}).items()}
        self.columns = np.array([(at, self.record[name].itemsize) for name, at in self._offsets.items()], np.int64)
        self.link_offsets = [self._offsets[name] for name in self.link_names]

    def structured(self, records: Array) -> Array:
        """A view of uint8 (n, record bytes) that is indexed by column name."""
        return np.frombuffer(records, self.record)


class Staging:
    """The records of the step that is being added, one for each stream, and views of their links."""

    def __init__(self, schema: Schema, n_streams: int) -> None:
        check_size("The actions or labels of one step", n_streams * schema.record.itemsize)
        self.records = np.zeros((n_streams, schema.record.itemsize), np.uint8)
        columns = schema.structured(self.records)
        self._columns = {name: columns[name] for name in schema.record.names or ()}
        self.links = [columns[name] for name in schema.link_names]

    def fill(self, columns: Mapping[str, Any]) -> None:
        for name, values in columns.items():
            try:
                self._columns[name][...] = values
            except (TypeError, ValueError) as error:
                raise ValueError(f"Cannot store these {name}: {error}.") from error
