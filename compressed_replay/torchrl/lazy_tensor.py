"""Tensors that stand for stored values, and decode them only when they are used.

Where TorchRL's own storage gives a view, such as ``storage[:]``, ours gives these. Its samplers take such a view of
everything just to look at one key, and its buffers write through one.
"""

import math
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch.utils._pytree import tree_map_only

from ..arrays import Array
from .slots import Key, Slots

aten = torch.ops.aten


class _Decoded(NamedTuple):
    slots: Array
    steps: torch.Tensor  # The leaf's values at the slots.
    view: torch.Tensor  # Those of them that were asked for.


class LazyTensor(torch.Tensor):
    """A view of one leaf. Its strides are those that it would have if all slots lay in one contiguous tensor."""

    _slots: Slots
    _key: Key

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, slots: Slots, key: Key, layout: torch.Tensor) -> Self:
        """:param layout: a tensor without data that has the wanted shape, strides and offset."""
        with torch.inference_mode(False):  # Otherwise it could not be a view of one that was made outside that mode.
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=slots.device
            )
        tensor._slots, tensor._key = slots, key
        return tensor

    @classmethod
    def of(cls, slots: Slots, key: Key, n_rows: int) -> Self:
        """The first rows of a leaf."""
        shape, dtype = slots.leaves[key]
        return cls(slots, key, torch.empty((n_rows, *slots.shape[1:], *shape), dtype=dtype, device="meta"))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if func.is_view and isinstance(first, cls):
            return first._viewed(func, args[1:], kwargs)
        if func in (aten.index.Tensor, aten.index_put_.default) and isinstance(first, cls):
            indices, *rest = tree_map_only(cls, cls._values, args[1:])
            accumulates = any(rest[1:]) or kwargs.get("accumulate")
            if not accumulates and (decoded := first._decode(indices)):
                if func is aten.index.Tensor:
                    return decoded.view.contiguous()
                decoded.view.copy_(rest[0])
                first._write(decoded)
                return first
        if func._schema.is_mutable:
            return cls._call_in_place(func, args, kwargs)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return func(*args, **kwargs)

    def _viewed(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return func.decompose(self, *args, **kwargs)  # Such as reshape, which may have to copy.
        if func is aten.view.dtype:
            return func(self.clone(), *args)
        end = self.storage_offset() + self._span(0) + 1
        whole = torch.empty(max(end, 0), dtype=self.dtype, device="meta")
        layouts = func(whole.as_strided(self.shape, self.stride(), self.storage_offset()), *args, **kwargs)
        if isinstance(layouts, torch.Tensor):
            return LazyTensor(self._slots, self._key, layouts)
        return [LazyTensor(self._slots, self._key, layout) for layout in layouts]

    @classmethod
    def _call_in_place(cls, func: Any, args: Any, kwargs: Any) -> Any:
        """Call an operation on decoded copies, and write back those that it changes."""
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"{func} would reshape a view of a CompressedStorage in place. Take a clone() first.")
        written: list[tuple[LazyTensor, _Decoded]] = []

        def writable(tensor: LazyTensor) -> torch.Tensor:
            decoded = tensor._decode()
            assert decoded
            written.append((tensor, decoded))
            return decoded.view

        plain = {}
        for name, value in [*zip([each.name for each in func._schema.arguments], args, strict=False), *kwargs.items()]:
            alias = next(each.alias_info for each in func._schema.arguments if each.name == name)
            plain[name] = tree_map_only(cls, writable if alias and alias.is_write else cls._values, value)
        result = func(*list(plain.values())[: len(args)], **{name: plain[name] for name in kwargs})
        for tensor, decoded in written:
            tensor._write(decoded)
        return next((tensor for tensor, decoded in written if result is decoded.view), result)

    def _write(self, decoded: _Decoded) -> None:
        self._slots.overwrite(decoded.slots, {self._key: decoded.steps})

    def _span(self, first_dim: int) -> int:
        """How many elements lie between its first and its last, along the dimensions from this one on."""
        return sum((self.shape[dim] - 1) * self.stride(dim) for dim in range(first_dim, self.ndim))

    def _values(self) -> torch.Tensor:
        """They may be a view of a column that is kept, and must not be changed."""
        shape, dtype = self._slots.leaves[self._key]
        # Samplers search all the flags or episode numbers for every batch.
        if math.prod(shape) == 1 and not dtype.is_floating_point and 2 * self.numel() > max(len(self._slots), 2):
            column = self._slots.column(self._key)
            return column.as_strided(self.shape, self.stride(), self.storage_offset()).to(dtype)
        decoded = self._decode()
        assert decoded
        return decoded.view

    def _decode(self, indices: list[torch.Tensor | None] | None = None) -> _Decoded | None:
        """Decode the steps that it covers, or those of them that indices pick. None if they pick within a step."""
        size = max(math.prod(self._slots.leaves[self._key].shape), 1)
        first_slot, offset = divmod(int(self.storage_offset()), size)
        # The first dimensions go from step to step, and the others stay within one.
        n_outer = next((dim for dim in range(self.ndim) if self.stride(dim) % size), self.ndim)
        n_steps = 1
        if offset + self._span(n_outer) >= size:  # Dimensions of the two kinds were merged or interleaved.
            n_outer, n_steps = 0, (offset + self._span(0)) // size + 1
        starts = torch.tensor(first_slot)
        for dim in range(n_outer):
            starts = starts[..., None] + torch.arange(self.shape[dim]) * (self.stride(dim) // size)
        if indices:
            n_indexed = sum(each.ndim if each is not None and each.dtype == torch.bool else 1 for each in indices)
            if n_indexed > n_outer:
                return None
            starts = aten.index.Tensor(starts, [None if each is None else each.cpu() for each in indices])
        slots = (starts.reshape(-1, 1) + torch.arange(n_steps)).reshape(-1).numpy()
        steps = self._slots.read(slots, [self._key])[self._key].contiguous()
        strides = [size * math.prod(starts.shape[dim + 1 :]) for dim in range(starts.ndim)]
        view = steps.as_strided(
            (*starts.shape, *self.shape[n_outer:]),
            (*strides, *self.stride()[n_outer:]),
            steps.storage_offset() + offset,
        )
        return _Decoded(slots, steps, view)

    # These methods of a tensor read its memory directly.

    def numpy(self, *, force: bool = False) -> Array:
        """A read-only copy, since changes to it could not reach the storage."""
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(key={self._key}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def share_memory_(self) -> NoReturn:
        raise RuntimeError("A view of a CompressedStorage has no memory to share. Take a clone() first.")
