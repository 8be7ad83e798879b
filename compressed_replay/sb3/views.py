"""Arrays of shape (rows, envs, ...) that decode only what is indexed."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..arrays import Array
from ..storage.lookup import count_from_start

_BATCH_BYTES = 16 << 20


class LazyArray(NDArrayOperatorsMixin):
    """Indexes like a numpy array and gives copies. Any other use, such as ``.mean()``, decodes all of it.

    :param read: gives the entries at paired rows and envs.
    :param write: overwrites them; without it the array is read-only.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        read: Callable[[Array, Array], Array],
        write: Callable[[Array, Array, Array], None] | None = None,
    ) -> None:
        self.shape, self.dtype, self._read, self._write = shape, dtype, read, write
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * dtype.itemsize  # As decoded.

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"LazyArray(shape={self.shape}, dtype={self.dtype})"

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A compressed array cannot be viewed without a copy.")
        return np.asarray(self[:], dtype)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: tuple[Any, ...] = (), **options: Any
    ) -> Any:
        arrays = [np.asarray(value) if isinstance(value, LazyArray) else value for value in inputs]
        if method == "at":
            return NotImplemented
        if out and out[0] is self:
            self[:] = getattr(ufunc, method)(*arrays, out=np.asarray(self), **options)
            return self
        return getattr(ufunc, method)(*arrays, **options, **({"out": out} if out else {}))

    def __getattr__(self, name: str) -> Any:
        # The methods left out work in place, and would change only a copy.
        if (
            name.startswith("_")
            or name in ("fill", "put", "sort", "partition", "resize")
            or not hasattr(np.ndarray, name)
        ):
            raise AttributeError(f"A LazyArray has no attribute {name!r}. Index it to get a numpy array.")
        return getattr(np.asarray(self), name)

    def fill(self, value: Any) -> None:
        self[:] = value

    def __getitem__(self, key: Any) -> Any:
        rows, envs, crop, local_key = self._plan(key, crop=True)
        result = self._gather(rows, envs, crop)[local_key]
        if (
            self._write
            and isinstance(result, np.ndarray)
            and not any(isinstance(part, np.ndarray) for part in local_key)
        ):
            window = result.view(_Window)
            window.source = self, key
            return window
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._write is None:
            raise TypeError("Stored observations cannot be overwritten. Add new transitions instead.")
        rows, envs, crop, local_key = self._plan(key, crop=False)
        data = self._gather(rows, envs, crop)
        data[local_key] = value
        self._write(rows.ravel(), envs.ravel(), data.reshape(rows.size, *self.shape[2:]))

    def _gather(self, rows: Array, envs: Array, crop: list[slice]) -> Array:
        shape = [len(range(length)[part]) for length, part in zip(self.shape[2:], crop, strict=True)]
        all_rows, all_envs = rows.ravel(), envs.ravel()
        batch = max(_BATCH_BYTES // max(math.prod(self.shape[2:]) * self.dtype.itemsize, 64), 1)
        if 0 < rows.size <= batch:
            return np.ascontiguousarray(self._read(all_rows, all_envs)[(slice(None), *crop)]).reshape(
                *rows.shape, *shape
            )
        out = np.empty((rows.size, *shape), self.dtype)
        for start in range(0, rows.size, batch):
            part = slice(start, start + batch)
            out[part] = self._read(all_rows[part], all_envs[part])[(slice(None), *crop)]
        return out.reshape(*rows.shape, *shape)

    def _plan(self, key: Any, crop: bool) -> tuple[Array, Array, list[slice], tuple[Any, ...]]:
        """A grid of rows and envs to decode, how to crop each entry, and the key that then gives numpy's result."""
        parts = self._one_part_an_axis(key)
        axes = [i for i, part in enumerate(parts) if part is not None and part is not Ellipsis]
        chosen = [_positions(parts[at], length, axis) for axis, (at, length) in enumerate(zip(axes, self.shape[:2]))]  # noqa: B905
        if all(isinstance(parts[at], np.ndarray) for at in axes[:2]):
            try:
                chosen = list(np.broadcast_arrays(*chosen))
            except ValueError as error:
                raise IndexError(f"The indices of rows and envs do not match: {error}") from error
            rows, envs = (positions.reshape(-1, 1) for positions in chosen)
            parts[axes[0]], parts[axes[1]] = np.arange(rows.size).reshape(chosen[0].shape), 0
        else:
            rows, envs = np.meshgrid(*chosen, indexing="ij")
            for at, positions in zip(axes, chosen, strict=False):
                local = np.arange(positions.size).reshape(positions.shape)
                parts[at] = slice(None) if isinstance(parts[at], slice) else local if local.ndim else 0
        crops = [slice(None)] * (self.ndim - 2)
        for axis, at in enumerate(axes[2:] if crop else []):
            if isinstance(parts[at], slice):
                crops[axis], parts[at] = parts[at], slice(None)
            elif isinstance(parts[at], int):
                index = int(_positions(parts[at], self.shape[axis + 2], axis + 2))
                crops[axis], parts[at] = slice(index, index + 1), 0
        return rows, envs, crops, tuple(parts)

    def _one_part_an_axis(self, key: Any) -> list[Any]:
        parts: list[Any] = []
        for part in key if isinstance(key, tuple) else (key,):
            if part is None or part is Ellipsis or isinstance(part, slice):
                parts.append(part)
                continue
            array = np.asarray(part)
            if array.dtype == bool and array.ndim:
                parts += [
                    _Mask(positions, length) for positions, length in zip(array.nonzero(), array.shape, strict=True)
                ]
            elif array.dtype.kind in "iu" or array.size == 0:
                parts.append(array.astype(np.int64) if array.ndim else operator.index(array))
            else:
                raise IndexError(f"Indices must be integers, slices or arrays of integers or booleans, not {part!r}.")
        n_free = self.ndim - sum(part is not None and part is not Ellipsis for part in parts)
        dots = [i for i, part in enumerate(parts) if part is Ellipsis]
        if n_free < 0 or len(dots) > 1:
            raise IndexError(f"Too many indices for an array of shape {self.shape}.")
        at = dots[0] if dots else len(parts)
        parts[at:at] = [slice(None)] * n_free  # Any ellipsis stays: even an empty one parts index arrays.
        axes = (i for i, part in enumerate(parts) if part is not None and part is not Ellipsis)
        for at, length in zip(axes, self.shape, strict=True):
            if isinstance(parts[at], _Mask):
                if parts[at].length != length:
                    raise IndexError(f"A mask of length {parts[at].length} does not fit an axis of length {length}.")
                parts[at] = parts[at].positions
        return parts


class _Mask:
    def __init__(self, positions: Array, length: int) -> None:
        self.positions, self.length = positions, length


class _Window(np.ndarray[Any, Any]):
    """A slice of a writable LazyArray. Assigning to it reaches the buffer, as with a numpy view."""

    source: tuple[Any, Any] | None = None

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.source is not None:
            array, own_key = self.source
            current = np.asarray(array[own_key])
            current[key] = value
            array[own_key] = current
        super().__setitem__(key, value)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array


def _positions(part: slice | int | Array, length: int, axis: int) -> Array:
    return np.arange(*part.indices(length)) if isinstance(part, slice) else wrapped(np.asarray(part), length, axis)


def wrapped(indices: Array, length: int, axis: int = 0) -> Array:
    """Indices as numpy takes them, with the negative ones counted from the end."""
    if indices.dtype.kind not in "iu" and indices.size:
        raise IndexError(f"Indices must be integers, not {indices.dtype}.")
    positions = indices.astype(np.int64, order="C")
    if (bad := count_from_start(positions.reshape(-1), length)) >= 0:
        raise IndexError(f"Index {indices.flat[bad]} is out of bounds for axis {axis} with size {length}.")
    return positions
