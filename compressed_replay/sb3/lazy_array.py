"""Arrays of shape (rows, envs, ...) that decode only what is indexed, and on which no edit is lost.

Where numpy would give a view, these give a read-only copy. Assigning to it, ``fill`` and operations in place
are passed on to the source. Any other way of writing meets the read-only flag, and raises.
"""

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..arrays import Array
from ..checks import wrapped

_BATCH_BYTES = 16 << 20


class LazyArray(NDArrayOperatorsMixin, ABC):
    """Indexes like a numpy array. Any other use, such as ``.mean()``, decodes all of it."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)
        self.nbytes = self.size * dtype.itemsize  # As decoded.

    @abstractmethod
    def _read(self, rows: Array, envs: Array) -> Array:
        """A new array of the entries at paired rows and envs."""

    @abstractmethod
    def _write(self, rows: Array, envs: Array, values: Array) -> None: ...

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"LazyArray(shape={self.shape}, dtype={self.dtype})"

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A compressed array cannot be viewed without a copy.")
        return np.asarray(self[:].origin.data if copy else self[:], dtype)

    def __reduce__(self) -> Any:
        """A copy or a pickle is a plain array."""
        return np.array, (np.asarray(self),)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: tuple[Any, ...] = (), **options: Any
    ) -> Any:
        windows = {id(each): each[:] for each in (*inputs, *out) if isinstance(each, LazyArray)}
        if out:
            options["out"] = tuple(windows.get(id(each), each) for each in out)
        result = getattr(ufunc, method)(*[windows.get(id(each), each) for each in inputs], **options)
        return out[0] if len(out) == 1 else result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"A LazyArray has no attribute {name!r}. Index it to get a numpy array.")
        return getattr(np.asarray(self), name)

    def fill(self, value: Any) -> None:
        self[:] = value

    def __getitem__(self, key: Any) -> Any:
        rows, envs, crop, local_key = self._plan(key, crop=True)
        result = self._gather(rows, envs, crop)[local_key]
        if isinstance(result, np.ndarray) and not any(isinstance(part, np.ndarray) for part in local_key):
            return _Window.of(result, _Origin(self, result, (key,)))
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, _Window) and value.origin and value.origin.is_at(self, key):
            return  # As in ``array[key] *= 2``, whose window has written itself already.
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


class _Origin(NamedTuple):
    """Where a window is from."""

    source: LazyArray
    data: Array  # The writable memory behind ``source[keys[0]]``.
    keys: tuple[Any, ...]  # Each indexes what the one before gave.

    def is_at(self, source: LazyArray, key: Any) -> bool:
        return self.source is source and len(self.keys) == 1 and self.keys[0] is key

    def edit(self, change: Callable[[Array], Any]) -> None:
        """Change the source's present values, which may be newer than the window's."""
        whole = np.array(self.source[self.keys[0]])
        change(functools.reduce(operator.getitem, self.keys[1:], whole))
        self.source[self.keys[0]] = whole
        self.data[...] = whole


class _Window(np.ndarray[Any, Any]):
    """What numpy derives from one, such as a reshaped view or a copy, has no origin and acts as a plain array."""

    origin: _Origin | None = None

    @classmethod
    def of(cls, values: Array, origin: _Origin) -> _Window:
        window = values.view(cls)
        window.flags.writeable, window.origin = False, origin
        return window

    def __getitem__(self, key: Any) -> Any:
        result = np.asarray(self)[key]
        if self.origin and isinstance(result, np.ndarray) and not result.flags.writeable:
            return _Window.of(result, self.origin._replace(keys=(*self.origin.keys, key)))
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.origin:
            self.origin.edit(lambda present: present.__setitem__(key, value))
        else:
            super().__setitem__(key, value)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: Any, *inputs: Any, out: tuple[Any, ...] = (), **options: Any
    ) -> Any:
        if any(isinstance(each, LazyArray) for each in (*inputs, *out)):
            return NotImplemented
        target = inputs[0] if method == "at" else out[0] if len(out) == 1 else None

        def apply(present: Any) -> Any:
            def plain(each: Any) -> Any:
                if each is target:
                    return present
                return np.asarray(each) if isinstance(each, _Window) else each

            named = {name: plain(value) for name, value in options.items() if value is not None}
            return getattr(ufunc, method)(
                *map(plain, inputs), **options | named, **({"out": tuple(map(plain, out))} if out else {})
            )

        if isinstance(target, _Window) and target.origin:
            target.origin.edit(apply)
        elif method == "at" and not inputs[0].flags.writeable:  # Some releases of numpy would write all the same.
            raise ValueError("This array is read-only.")
        else:
            result = apply(np.asarray(target) if isinstance(target, _Window) else target)
            if target is None:
                return result
        return None if method == "at" else target


def _positions(part: slice | int | Array, length: int, axis: int) -> Array:
    return np.arange(*part.indices(length)) if isinstance(part, slice) else wrapped(np.asarray(part), length, axis)
