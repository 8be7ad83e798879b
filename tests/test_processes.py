"""Other processes, devices and ways to install."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import compressed_replay
from compressed_replay.sb3 import buffer as buffer_module
from compressed_replay.storage.reader import Reader

from .streams import ACTIONS, assert_identical, assert_same, atari, fill, synthetic, twins

INHERITED = []


def go_on(buffer, steps):
    buffer = INHERITED[0] if buffer is None else buffer
    fill(steps, buffer)
    buffer.sample(8)
    return buffer


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_goes_on_without_touching_its_parents_buffer(method, monkeypatch):
    (ours, stock), steps = twins(150), list(atari("Pong", 200))
    fill(steps[:100], ours, stock)
    assert_same(ours, stock)
    monkeypatch.setattr(f"{__name__}.INHERITED", [ours])
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        childs = pool.submit(go_on, None if method == "fork" else ours, steps[100:]).result(120)
    assert_same(ours, stock)
    fill(steps[100:], stock)
    assert_same(childs, stock)


def test_it_works_with_nowhere_to_write(tmp_path):
    """Files stand where numba would make its folders, which stops root too."""
    package = tmp_path / "compressed_replay"
    shutil.copytree(Path(compressed_replay.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for source in package.rglob("__init__.py"):
        source.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    before = set(tmp_path.rglob("*"))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_"))}
    program = (
        "import compressed_replay as library; memory = library.StreamMemory((2,)); memory.add([[3, 4]], [5]);"
        "print(library.__file__, memory.sample(1)[0])"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment | {"HOME": str(tmp_path / "home")}, text=True
    )
    assert output == f"{package / '__init__.py'} [[3 4]]\n"
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
@pytest.mark.parametrize(
    ("frame_shape", "depth", "axis"), [((1, 20, 20), 4, 0), ((20, 20, 3), 2, 2), ((3, 20, 20), 1, 0)]
)
@pytest.mark.parametrize(
    "options", [{}, {"n_steps": 3}, {"max_error": 9, "aqm": {"force": True, "levels": 1, "words": 4}}]
)
def test_a_device_that_is_sent_each_frame_once_builds_the_same_batch(
    device, frame_shape, depth, axis, options, monkeypatch
):
    steps = list(synthetic(frame_shape, depth, axis, 150))
    image = spaces.Box(0, 255, steps[0][0].shape[1:], np.uint8)
    space = spaces.Dict(image=image, vector=spaces.Box(0, 255, (2,)))
    buffer = compressed_replay.CompressedReplayBuffer(100, space, ACTIONS, "cpu", **options)
    for *pair, action, reward, done, infos in steps:
        buffer.add(*[{"image": each, "vector": each.ravel()[:2]} for each in pair], action, reward, done, infos)
    buffer.flush()
    expected = buffer._get_samples(np.arange(100)[::-1])

    counts, read_frames = [], Reader.read_frames
    monkeypatch.setattr(Reader, "read_frames", lambda *all_: counts.append(len(all_[-1])) or read_frames(*all_))
    monkeypatch.setattr(buffer_module, "_STACKING_DEVICES", [device])
    buffer.device = device
    batch = buffer._get_samples(np.arange(100)[::-1])
    for name in ("observations", "next_observations"):
        for key, tensor in getattr(batch, name).items():
            assert tensor.device.type == device and tensor.is_contiguous()
            assert_identical(tensor.cpu(), getattr(expected, name)[key])
    assert len(counts) == 1
    assert counts[0] <= 103 * min(depth + options.get("n_steps", 1), 2 * depth)
