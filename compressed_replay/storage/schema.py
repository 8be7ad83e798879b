"""What a step consists of, and which of its fields go to tracks and which to its record."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, Spec
from ..checks import whole_number
from ..codecs.images import is_image

MAX_STEP_BYTES = 1 << 28  # Of one stream's frames, or of every stream's record.
MAX_SOURCES = 255
NEXT = "next_"
END = "\0end"  # The column that keeps ``ends``. No field's name starts with a NUL.


def check_size(what: str, n_bytes: int) -> None:
    if n_bytes > MAX_STEP_BYTES:
        raise ValueError(f"{what} would take {n_bytes:,} bytes, but the limit is {MAX_STEP_BYTES:,}.")


class Field(NamedTuple):
    """One entry of a step.

    :param coded: whether a codec keeps it as frames. By default images and fields with a ``next_`` twin.
    :param span: the range of an image's values, or 0 if they are labels, which no bound on error applies to.
    :param bfloat16: whether its uint16 values are the bits of torch's bfloat16.
    :param repeats: marks a coded field whose values mostly repeat, as a goal does. A ``next_`` twin that equals it then
        takes no frame, and neither does a step at which it equals one of the coded fields named here.
    """

    shape: tuple[int, ...]
    dtype: Any
    coded: bool | None = None
    span: float | None = None
    bfloat16: bool = False
    repeats: tuple[str, ...] | None = None

    def normalised(self) -> Field:
        """With a tuple for its shape and numpy's own form of its dtype."""
        if np.dtype(self.dtype).hasobject:
            raise TypeError("A field cannot hold Python objects.")
        shape = tuple(whole_number("Each length of a shape", length, least=0) for length in self.shape)
        repeats = None if self.repeats is None else tuple(self.repeats)
        return self._replace(shape=shape, dtype=np.dtype(self.dtype), repeats=repeats)

    @property
    def spec(self) -> Spec:
        return self.shape, self.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_image(self) -> bool:
        return is_image(*self.spec) and not self.bfloat16


class Schema:
    """A *coded* field goes to a track, which its ``next_`` twin shares. Any other is a *column* of a record.

    A record ends with a link for each coded field: where its stack and its twin's start on the track.
    A field with *sources*, which are the fields that it ``repeats``, also has a column that says which of them it
    equals at this step, counted from 1. Unless that is 0, its own track has only zeros there.

    :param end_names: the fields that are not zero at an episode's last step. With None, a column is added for that.
    """

    def __init__(self, fields: Mapping[str, Field], end_names: Sequence[str] | None) -> None:
        self.fields, self.end_names = dict(fields), [END] if end_names is None else list(end_names)
        self.bfloat16_names = [name for name, field in fields.items() if field.bfloat16]
        self.twins: dict[str, str] = {}  # Of the coded fields that have one.
        self.coded: list[str] = []
        for name, field in sorted(fields.items(), key=lambda item: item[0].startswith(NEXT)):
            if name in self.twins.values() or name in self.end_names or field.coded is False or not field.nbytes:
                continue
            if NEXT + name in fields and fields[NEXT + name].spec == field.spec:
                self.twins[name] = NEXT + name
            if field.coded or field.is_image or name in self.twins:
                self.coded.append(name)
        self.coded_specs = [fields[name].spec for name in self.coded]
        self.coded_bytes = [fields[name].nbytes for name in self.coded]
        self.coded_repeats = [fields[name].repeats is not None for name in self.coded]
        check_size("One observation", sum(self.coded_bytes))
        self.sources = {name: field.repeats for name, field in fields.items() if field.repeats}
        self._check_sources()

        on_tracks = {*self.coded, *self.twins.values()}
        specs = {name: field.spec for name, field in fields.items() if name not in on_tracks}
        check_size("The other fields of one step", sum(fields[name].nbytes for name in specs))
        self.column_fields = tuple(specs)
        if end_names is None:
            specs[END] = (), np.dtype(bool)
        self.source_columns = {name: f"\0source of {name}" for name in self.sources}
        specs |= dict.fromkeys(self.source_columns.values(), ((), np.dtype(np.uint8)))
        self.link_names = [f"\0link{number}" for number in range(len(self.coded))]
        self.column_specs = specs | dict.fromkeys(self.link_names, ((2,), np.dtype(np.int32)))
        self.column_numbers = {name: number for number, name in enumerate(self.column_specs)}
        self.record = np.dtype([(name, dtype, shape) for name, (shape, dtype) in self.column_specs.items()], align=True)
        # For kernels: each column's offset in a record and its size, in bytes.
        entries = (self.record.fields or {}).values()
        self.columns = np.array([(entry[1], entry[0].itemsize) for entry in entries], np.int64).reshape(-1, 2)
        if missing := [name for name in self.end_names if name not in specs]:
            raise ValueError(f"end_fields names {missing[0]!r}, but the small fields are {self.column_fields}.")
        self.end_columns = np.array([self.column_numbers[name] for name in self.end_names], np.int64)

    def _check_sources(self) -> None:
        for name, sources in self.sources.items():
            field = self.fields[name]
            alike = [
                other
                for other in self.coded
                if self.fields[other].spec == field.spec
                and self.fields[other].bfloat16 == field.bfloat16
                and (other in self.twins) == (name in self.twins)
                and not other.startswith(NEXT)
            ]
            if name not in alike or field.dtype.itemsize not in (1, 2, 4, 8) or len(sources) > MAX_SOURCES:
                raise ValueError(f"Only a coded field of numbers can repeat up to {MAX_SOURCES} others, not {name!r}.")
            for source in sources:
                if source not in alike or source in self.sources:
                    raise ValueError(
                        f"{name!r} cannot repeat {source!r}. That must be a coded field of the same shape and dtype "
                        "which repeats no other, and both or neither must have a next_ twin."
                    )

    def shares_values(self, name: str) -> bool:
        """Whether a coded field, or a twin, has sources or is one."""
        name = self.coded[self.coded_number(name)]
        return name in self.sources or any(name in sources for sources in self.sources.values())

    def coded_number(self, name: str) -> int:
        """Of a coded field or its twin."""
        return self.coded.index(name if name in self.coded else name.removeprefix(NEXT))

    def structured(self, records: Array) -> Array:
        """A view of uint8 (n, record bytes) that is indexed by column name."""
        return np.frombuffer(records, self.record)

    @property
    def keeps_ends(self) -> bool:
        """Whether it has a column for ``ends``."""
        return END in self.end_names
