"""The same engine without SB3: a memory of labelled images for continual learning."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from stable_baselines3.common.utils import get_device

from .arrays import Array
from .checks import whole_number
from .codecs.base import State
from .sb3.views import wrapped
from .storage.reader import NOWHERE
from .storage.schema import Schema, Spec
from .storage.store import Store
from .stored import Stored

_NO_CAPACITY = 1 << 40


class StreamMemory(Stored):
    """Add batches of images with labels, and sample at any time.

    It takes the replay buffer's options for loss and budgets, such as ``max_bytes`` and ``max_error``.
    Without them it keeps every image, exactly.

    :param capacity: the most images to keep.
    """

    __module__ = "compressed_replay"  # Pickles name the class by its public path.
    _kind = "stream memory"

    def __init__(
        self,
        image_shape: Sequence[int],
        dtype: DTypeLike = np.uint8,
        *,
        label_shape: Sequence[int] = (),
        label_dtype: DTypeLike = np.int64,
        capacity: int | None = None,
        device: torch.device | str = "auto",
        **options: Any,
    ) -> None:
        settings = self._parse(options, StreamMemory)
        self._image, self._label = _spec("image", image_shape, dtype), _spec("label", label_shape, label_dtype)
        capacity = _NO_CAPACITY if capacity is None else whole_number("capacity", capacity)
        criteria = settings.criteria({None: self._image}, {None: 255 if self._image[1] == np.uint8 else math.inf})
        self._store = Store(Schema([self._image], {"labels": self._label}), 1, capacity, settings, criteria)
        self._rng = np.random.default_rng(settings.seed)
        self.device = get_device(device)

    def __len__(self) -> int:
        return self._store.n_transitions

    def add(self, images: ArrayLike, labels: ArrayLike) -> None:
        """Add images of (n, *image_shape) and labels of (n, *label_shape)."""
        images, labels = _batch("images", images, self._image), _batch("labels", labels, self._label)
        if len(images) != len(labels):
            raise ValueError(f"There are {len(images)} images but {len(labels)} labels.")
        with self._store.lock:
            for i in range(len(images)):
                self._store.add([(images[i : i + 1], None)], {"labels": labels[i]})

    def sample(self, batch_size: int) -> tuple[Array, Array]:
        """Images and labels drawn uniformly, with replacement, from a private generator."""
        with self._store.lock:
            if len(self) == 0:
                raise ValueError("Cannot sample: the memory is empty. Add images first.")
            return self[self._rng.integers(len(self), size=whole_number("batch_size", batch_size, least=0))]

    def __getitem__(self, key: int | slice | ArrayLike) -> tuple[Array, Array]:
        """The images and labels at these positions among those kept, oldest first."""
        with self._store.lock:
            count, reader = len(self), self._store.reader()
            positions = np.arange(*key.indices(count)) if isinstance(key, slice) else wrapped(np.asarray(key), count)
            # Up to a segment more than the capacity may be held.
            held = reader.n_transitions
            places = reader.locate(positions.ravel() + held - count)
            records = reader.records(places)
            images, labels = (
                reader.observations(0, places, records, NOWHERE, records),
                self._store.schema.structured(records)["labels"],
            )
        return images.reshape(positions.shape + self._image[0]), labels.reshape(positions.shape + self._label[0]).copy()

    @property
    def _plain_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in (self._image, self._label))

    def _arguments(self) -> State:
        return {
            "image_shape": self._image[0],
            "dtype": self._image[1].name,
            "label_shape": self._label[0],
            "label_dtype": self._label[1].name,
            "capacity": self._store.capacity,
            "rng": self._rng.bit_generator.state,
        }

    @staticmethod
    def _empty(arguments: State, options: State) -> "StreamMemory":
        memory = StreamMemory(**{name: value for name, value in arguments.items() if name != "rng"}, **options)
        memory._rng.bit_generator.state = arguments["rng"]
        return memory


def _spec(name: str, shape: Sequence[int], dtype: DTypeLike) -> Spec:
    if np.dtype(dtype).kind not in "buif":
        raise TypeError(f"The {name} dtype must be a number or bool, not {np.dtype(dtype)}.")
    return tuple(whole_number(f"Each length of {name}_shape", length) for length in shape), np.dtype(
        np.dtype(dtype).name
    )


def _batch(name: str, values: Any, spec: Spec) -> Array:
    shape, dtype = spec
    array = np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
    if array.ndim != 1 + len(shape) or array.shape[1:] != shape:
        raise ValueError(f"{name} has shape {array.shape}, but a batch of shape {('n', *shape)} was expected.")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype, copy=False)
    if array.dtype != dtype and not array.dtype.kind == dtype.kind == "f" and not np.array_equal(cast, array):
        raise ValueError(
            f"These {array.dtype} {name} do not fit the memory's dtype, {dtype}. Convert them, or build it with theirs."
        )
    return cast
