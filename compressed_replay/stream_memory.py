"""A memory of labelled images for continual learning."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .arrays import Array, Spec, State, as_numpy
from .checks import whole_number
from .policy.settings import LIMIT_NAMES
from .replay import Replay
from .saveable import available_device
from .storage.schema import Field
from .wrapper import ReplayWrapper


class StreamMemory(ReplayWrapper):
    """Add batches of images with labels, and sample at any time.

    It takes the replay buffer's options for loss and budgets, such as ``max_bytes`` and ``max_error``.
    Without them it keeps every image, exactly.

    :param capacity: the most images to keep.
    """

    __module__ = "compressed_replay"  # Pickles name the class by its public path.
    KIND = "stream memory"

    def __init__(
        self,
        image_shape: Sequence[int],
        dtype: DTypeLike = np.uint8,
        *,
        label_shape: Sequence[int] = (),
        label_dtype: DTypeLike = np.int64,
        capacity: int | None = None,
        device: Any = "auto",
        **options: Any,
    ) -> None:
        self._check_options(options, StreamMemory)
        self._image, self._label = _spec("image", image_shape, dtype), _spec("label", label_shape, label_dtype)
        span = 255 if self._image[1] == np.uint8 else math.inf
        fields = {"images": Field(*self._image, coded=True, span=span), "labels": Field(*self._label, coded=False)}
        if any(options.get(name) for name in LIMIT_NAMES) and isinstance(aqm := options.get("aqm") or {}, Mapping):
            options["aqm"] = {"decoder": "conv", **aqm}  # Its batches are small, so bytes matter more than time.
        self.replay = Replay(capacity, fields=fields, end_fields=(), **options)
        if self.replay.settings.allows_loss or device != "auto":  # Else torch need not be imported.
            self.device = available_device(device)

    def __len__(self) -> int:
        return len(self.replay)

    def add(self, images: ArrayLike, labels: ArrayLike) -> None:
        """Add images of (n, *image_shape) and labels of (n, *label_shape)."""
        images, labels = _batch("images", images, self._image), _batch("labels", labels, self._label)
        if len(images) != len(labels):
            raise ValueError(f"There are {len(images)} images but {len(labels)} labels.")
        with self.replay.lock:
            for i in range(len(images)):
                self.replay.add({"images": images[i : i + 1], "labels": labels[i : i + 1]})

    def sample(self, batch_size: int) -> tuple[Array, Array]:
        """Images and labels drawn uniformly, with replacement, from a private generator."""
        batch = self.replay.sample(batch_size, as_numpy=True)
        return batch["images"], batch["labels"]

    def __getitem__(self, key: int | slice | ArrayLike) -> tuple[Array, Array]:
        """The images and labels at these positions among those kept, oldest first."""
        with self.replay.lock:
            positions = np.arange(*key.indices(len(self))) if isinstance(key, slice) else key
            batch = self.replay.get(self.replay.ids(positions), as_numpy=True)
        return batch["images"], batch["labels"]

    def _arguments(self) -> State:
        return {
            "image_shape": self._image[0],
            "dtype": self._image[1].name,
            "label_shape": self._label[0],
            "label_dtype": self._label[1].name,
            "capacity": self.replay.capacity,
        }

    @staticmethod
    def _empty(state: State) -> StreamMemory:
        return StreamMemory(
            **{name: value for name, value in state["arguments"].items() if name != "rng"}, **state["options"]
        )


def _spec(name: str, shape: Sequence[int], dtype: DTypeLike) -> Spec:
    if np.dtype(dtype).kind not in "buif":
        raise TypeError(f"The {name} dtype must be a number or bool, not {np.dtype(dtype)}.")
    return tuple(whole_number(f"Each length of {name}_shape", length) for length in shape), np.dtype(
        np.dtype(dtype).name
    )


def _batch(name: str, values: Any, spec: Spec) -> Array:
    shape, dtype = spec
    array = as_numpy(values)
    if array.ndim != 1 + len(shape) or array.shape[1:] != shape:
        raise ValueError(f"{name} has shape {array.shape}, but a batch of shape {('n', *shape)} was expected.")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype, copy=False)
    if array.dtype != dtype and not array.dtype.kind == dtype.kind == "f" and not np.array_equal(cast, array):
        raise ValueError(
            f"These {array.dtype} {name} do not fit the memory's dtype, {dtype}. Convert them, or build it with theirs."
        )
    return cast
