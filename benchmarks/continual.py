"""Split Fashion-MNIST with replay at equal bytes, after the AQM paper's Table 1.

Five tasks of two classes, one pass in batches of 10, one head for all classes, 10 replayed images a step.
"""

import gzip
import io
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

from compressed_replay import StreamMemory
from compressed_replay.arrays import Array
from experiments import results

_BATCH = 10
_N_TASKS = 5


class Memory(Protocol):
    def __len__(self) -> int: ...
    def add(self, images: Array, labels: Array) -> None: ...
    def sample(self, batch_size: int) -> tuple[Array, Array]: ...


class Reservoir:
    """Reservoir sampling of raw images or JPEGs. An image costs its data and one byte for its label.

    JPEGs share their header, which is counted once: it is longer than the rest of a 28x28 file.
    """

    def __init__(self, max_bytes: int, quality: int | None, seed: int) -> None:
        self._quality, self._rng = quality, np.random.default_rng(seed)
        self._items: list[tuple[bytes, int]] = []
        self._header, self._n_seen = b"", 0
        if quality:
            whole = self._encode(np.zeros((28, 28), np.uint8))
            self._header = whole[: whole.index(b"\xff\xda") + 10]  # Up to the end of the start-of-scan marker.
        self._free = max_bytes - len(self._header)

    def __len__(self) -> int:
        return len(self._items)

    def _encode(self, image: Array) -> bytes:
        if not self._quality:
            return image.tobytes()
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=self._quality)
        return file.getvalue().removeprefix(self._header)

    def _decode(self, data: bytes) -> Array:
        if not self._quality:
            return np.frombuffer(data, np.uint8).reshape(28, 28)
        return np.asarray(Image.open(io.BytesIO(self._header + data)))

    def add(self, images: Array, labels: Array) -> None:
        for image, label in zip(images, labels, strict=True):
            self._n_seen += 1
            if self._free > image.nbytes or self._rng.random() < len(self) / self._n_seen:
                data = self._encode(image)
                while self._free < len(data) + 1:
                    self._free += len(self._items.pop(int(self._rng.integers(len(self))))[0]) + 1
                self._items.append((data, label))
                self._free -= len(data) + 1

    def sample(self, batch_size: int) -> tuple[Array, Array]:
        items = [self._items[i] for i in self._rng.integers(len(self), size=batch_size)]
        return np.stack([self._decode(data) for data, _ in items]), np.array([label for _, label in items])


def continual(
    data: Path = Path("/usr/share/datasets/fashion-mnist"),
    budgets: tuple[int, ...] = (156_800, 392_000, 784_000),
    seeds: int = 3,
    out: Path = results.FOLDER,
) -> None:
    """Accuracy and forgetting of fine-tuning, raw replay, JPEG replay and AQM. Needs Debian's dataset-fashion-mnist."""
    makers: dict[str, Any] = {"raw": partial(Reservoir, quality=None)}
    makers |= {f"JPEG quality={quality}": partial(Reservoir, quality=quality) for quality in (5, 20, 50)}
    # Stride 2 and one level, as the paper has for CIFAR-10.
    aqm = partial(StreamMemory, (28, 28), label_dtype=np.uint8, device="cpu", eviction="balanced")
    for rule, limit, words in [("max_mse", 0.03, 256), ("max_error", 32, 256), ("max_error", 96, 32)]:
        options: dict[str, Any] = {rule: limit, "aqm": {"levels": 1, "patch": 2, "words": words}}
        makers[f"AQM {rule}={limit}"] = partial(aqm, **options)
    jobs = {f"fine-tuning/0/{seed}": partial(_run, data, None, seed) for seed in range(seeds)}
    for seed in range(seeds):
        for budget in budgets:
            for name, make in makers.items():
                jobs[f"{name}/{budget}/{seed}"] = partial(_run, data, partial(make, max_bytes=budget, seed=seed), seed)
    results.measure("continual", out, {}, jobs)


@cache
def _split(folder: Path, prefix: str) -> tuple[Array, Array]:
    images = np.frombuffer(
        gzip.decompress((folder / f"{prefix}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    labels = np.frombuffer(
        gzip.decompress((folder / f"{prefix}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8
    )
    return images.reshape(-1, 28, 28), labels


def _inputs(images: Array) -> torch.Tensor:
    return torch.from_numpy(images.reshape(len(images), -1) / np.float32(255))


def _run(data: Path, make_memory: Any, seed: int) -> dict[str, Any]:
    (images, labels), (test_images, test_labels) = _split(data, "train"), _split(data, "t10k")
    torch.manual_seed(seed)
    layers = (
        torch.nn.Linear(784, 256),
        torch.nn.ReLU(),
        torch.nn.Linear(256, 256),
        torch.nn.ReLU(),
        torch.nn.Linear(256, 10),
    )
    network, rng = torch.nn.Sequential(*layers), np.random.default_rng(seed)
    optimiser = torch.optim.SGD(network.parameters(), lr=0.05)
    memory: Memory | None = make_memory() if make_memory else None
    accuracy = np.zeros((_N_TASKS, _N_TASKS))  # After each task, on each task.
    for task in range(_N_TASKS):
        for rows in rng.permutation(np.flatnonzero(labels // 2 == task)).reshape(-1, _BATCH):
            batches = [(images[rows], labels[rows]), *([memory.sample(_BATCH)] if memory and task else [])]
            inputs, targets = (np.concatenate(parts) for parts in zip(*batches, strict=True))
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(network(_inputs(inputs)), torch.from_numpy(targets).long()).backward()
            optimiser.step()
            if memory is not None:
                memory.add(*batches[0])
        right = network(_inputs(test_images)).argmax(1).numpy() == test_labels
        accuracy[task] = [right[test_labels // 2 == other].mean() for other in range(_N_TASKS)]
    return {
        "accuracy": float(accuracy[-1].mean()),
        "forgetting": float((accuracy.max(axis=0) - accuracy[-1])[:-1].mean()),
        "kept": len(memory) if memory else 0,
        "frames_by_level": memory.stats()["frames_by_level"] if isinstance(memory, StreamMemory) else None,
    }
