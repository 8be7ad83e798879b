import numpy as np
import pytest
import torch

from compressed_replay import CompressedReplayBuffer, StreamMemory

from .streams import assert_identical, recording


@pytest.fixture(scope="module")
def images():
    frames = np.concatenate([recording(game).frames[:2000, 28:56, 28:56] for game in ("Enduro", "MsPacman")])
    return frames[np.random.default_rng(0).permutation(len(frames))]


@pytest.mark.parametrize("capacity", [None, 333])
def test_exact_by_default(images, capacity):
    memory, labels = StreamMemory((28, 28), capacity=capacity, label_shape=(2,)), np.arange(2000).reshape(-1, 2)
    for start in range(0, 1000, 100):
        memory.add(torch.from_numpy(images[start : start + 100]), labels[start : start + 100].tolist())
    kept = slice(1000 - len(memory), 1000)
    assert len(memory) == (capacity or 1000)
    assert_identical(memory[:][0], images[kept])
    assert_identical(memory[:][1], labels[kept])
    assert_identical(memory[-1][0], images[999])


def test_budget_bound_and_files(images, tmp_path):
    memory = StreamMemory((28, 28), max_bytes="250kB", max_error=24, eviction="reservoir", aqm={"levels": 1})
    for start in range(0, len(images), 10):
        memory.add(images[start : start + 10], np.arange(start, start + 10))
        assert memory.nbytes <= 250_000
        sampled, labels = memory.sample(5)
        assert np.abs(sampled.astype(int) - images[labels]).max() <= 24
    assert len(memory) > 3 * 250_000 / 28**2

    memory.save(tmp_path / "memory")
    assert_identical(StreamMemory.load(tmp_path / "memory").sample(50)[0], memory.sample(50)[0])
    with pytest.raises(ValueError, match="not a saved replay buffer: it holds stream memory"):
        CompressedReplayBuffer.load(tmp_path / "memory")


def test_bad_batches_change_nothing(images):
    memory = StreamMemory((28, 28))
    for batch, labels, message in [
        (images[0], [0], "images has shape"),
        (images[:3], [0, 1], "3 images but 2 labels"),
        (images[:3] / 255, [0, 1, 2], "do not fit the memory's dtype"),
        (images[:1], [0.5], "labels do not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            memory.add(batch, labels)
    with pytest.raises(ValueError, match="empty"):
        memory.sample(1)
