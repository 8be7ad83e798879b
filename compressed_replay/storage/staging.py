"""Check the values of a step, and lay them out for storing."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import Array, as_numpy, is_bfloat16, is_tensor
from .schema import END, Field, Schema, check_size

Pair = tuple[Array, Array | None]  # The values of a coded field and of any twin, (streams, *shape) each.


def _array_of(name: str, values: Any) -> Array:
    try:
        array = as_numpy(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot store this {name!r}: {error}") from error
    if array.dtype.hasobject:
        raise ValueError(f"{name!r} must be an array of plain values, not a {type(values).__name__} of objects.")
    return array


def field_of(name: str, values: Any, count: int) -> Field:
    """The field of which these are ``count`` steps."""
    array = _array_of(name, values)
    if array.shape[:1] != (count,):
        raise ValueError(f"{name!r} has shape {array.shape}, but its first axis must be the {count} streams added to.")
    if is_bfloat16(values):
        return Field(array.shape[1:], np.dtype(np.uint16), bfloat16=True)
    return Field(array.shape[1:], array.dtype)


def conformed(name: str, values: Any, field: Field, leading: tuple[int, ...], same_dtype: bool) -> Array:
    """Values of shape (*leading, *field.shape) in the field's dtype, which must hold them unchanged.

    :param same_dtype: whether arrays must have that dtype already. Python's numbers never have to.
    """
    if (
        type(values) is np.ndarray
        and values.dtype is field.dtype
        and values.shape == leading + field.shape
        and not field.bfloat16
    ):
        return values
    array = _array_of(name, values)
    if array.shape != leading + field.shape:
        raise ValueError(f"The field {name} has shape {array.shape}, but {leading + field.shape} was expected.")
    if is_bfloat16(values) and field.bfloat16:
        return (array.view(np.uint32) >> 16).astype(np.uint16)
    if array.dtype == field.dtype and not field.bfloat16:
        return array
    typed = isinstance(values, np.ndarray) or is_tensor(values)
    if not (field.bfloat16 or (typed and same_dtype)) and {array.dtype.kind, field.dtype.kind} <= set("buif"):
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(field.dtype)
        if (field.dtype.kind == "f" and not typed) or np.array_equal(cast, array, equal_nan=True):
            return cast
    wanted = "bfloat16" if field.bfloat16 else field.dtype
    raise ValueError(f"{name!r} is kept as {wanted}, but these values are {array.dtype}. Convert them first.")


class Staging:
    """Holds the records of the steps that are being added, one for each stream.

    :param converts: whether values are converted to their fields' dtypes as in an assignment to an array.
    """

    def __init__(self, schema: Schema, n_streams: int, converts: bool) -> None:
        check_size("The small fields of one step of all streams", n_streams * schema.record.itemsize)
        self._schema, self._converts = schema, converts
        self.records = np.zeros((n_streams, schema.record.itemsize), np.uint8)
        columns = schema.structured(self.records)
        self._columns = {name: columns[name] for name in schema.column_fields}
        self._ends = columns[END] if END in schema.end_names else None
        self._coded = [(name, schema.twins.get(name), *schema.fields[name].spec) for name in schema.coded]
        self._source_columns = {name: columns[column] for name, column in schema.source_columns.items()}
        self.links = [columns[name] for name in schema.link_names]

    def fill(self, step: Mapping[str, Any], ends: Any, count: int) -> list[Pair]:
        """Fill the first ``count`` records, and return the values of the coded fields."""
        try:
            if len(step) == len(self._schema.fields):
                return self._fill(step, ends, count)
        except KeyError:
            pass
        fields = self._schema.fields
        missing, unknown = [name for name in fields if name not in step], [name for name in step if name not in fields]
        fault = f"lacks {missing}" if missing else f"has the new fields {unknown}"
        raise ValueError(f"This step {fault}. Every step must have the same fields: {list(fields)}.")

    def _fill(self, step: Mapping[str, Any], ends: Any, count: int) -> list[Pair]:
        rows = slice(count) if count < len(self.records) else ...
        for name, column in self._columns.items():
            values = step[name]
            if type(values) is not np.ndarray or not self._converts:
                values = _array_of(name, values) if self._converts else self._conformed(name, values, count)
            try:
                column[rows] = values
            except (TypeError, ValueError) as error:
                raise ValueError(f"Cannot store these {name}: {error}.") from error
        if self._ends is not None:
            self._ends[rows] = False if ends is None else _flags(ends, count)
        elif ends is not None:
            raise ValueError(f"Episodes end by the fields {self._schema.end_names} here, so leave ends out.")
        pairs = []
        for name, twin, shape, dtype in self._coded:
            values, twins, shape = step[name], step[twin] if twin else None, (count, *shape)
            # Most values are right as they come, and a call for each would take a tenth of an add's time.
            if type(values) is not np.ndarray or values.dtype is not dtype or values.shape != shape:
                values = self._conformed(name, values, count)
            if twin and (type(twins) is not np.ndarray or twins.dtype is not dtype or twins.shape != shape):
                twins = self._conformed(twin, twins, count)
            pairs.append((values, twins))
        for name, column in self._source_columns.items():
            self._blank_repeats(name, pairs, column[:count])
        return pairs

    def _blank_repeats(self, name: str, pairs: list[Pair], source_column: Array) -> None:
        """Where a field equals one of its sources, note which, and put zeros in its place."""
        schema, number = self._schema, self._schema.coded_number(name)
        values, twins = pairs[number]
        source_column[:] = 0
        for position, source in enumerate(schema.sources[name], 1):
            source_values, source_twins = pairs[schema.coded_number(source)]
            same = _same_bits(values, source_values)
            if twins is not None and source_twins is not None:
                same &= _same_bits(twins, source_twins)
            source_column[same] = position
        if source_column.any():
            own = source_column == 0
            pairs[number] = _only(values, own), None if twins is None else _only(twins, own)

    def _conformed(self, name: str, values: Any, count: int) -> Array:
        field = self._schema.fields[name]
        if self._converts:
            values = _array_of(name, values).astype(field.dtype, copy=False)
        return conformed(name, values, field, (count,), same_dtype=True)


def _same_bits(first: Array, second: Array) -> Array:
    """For each stream. As numbers, 0.0 and -0.0 would be equal, and two NaNs would not."""
    bits = f"u{first.itemsize}"
    return (first.view(bits) == second.view(bits)).all(axis=tuple(range(1, first.ndim)))


def _only(values: Array, kept: Array) -> Array:
    """A copy with zeros for the streams that are not kept."""
    copy = np.zeros_like(values)
    copy[kept] = values[kept]
    return copy


def _flags(ends: Any, count: int) -> Array:
    flags = _array_of("ends", ends)
    if flags.size != count or flags.dtype.kind not in "buif":
        raise ValueError(
            f"ends must be one flag for each of {count} streams, not {flags.dtype} of shape {flags.shape}."
        )
    return flags.reshape(count)
