"""Other processes, devices and ways to install."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import compressed_replay

from .streams import assert_same, atari, fill, twins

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


def sample_and_exit(buffer):
    fill(atari("Pong", 3), buffer)
    sys.exit(len(buffer.sample(7).rewards))


def test_a_child_that_is_forked_while_another_thread_is_inside_a_call_does_not_hang():
    (buffer, _), stop = twins(150), threading.Event()
    fill(atari("Pong", 200), buffer)
    buffer.sample(1)

    def keep_busy():
        while not stop.is_set():
            fill(atari("Pong", 3), buffer)
            buffer.sample(512)

    thread = threading.Thread(target=keep_busy)
    thread.start()
    try:
        for _ in range(6):
            child = multiprocessing.get_context("fork").Process(target=sample_and_exit, args=(buffer,), daemon=True)
            child.start()
            child.join(30)
            assert child.exitcode == 7
    finally:
        stop.set()
        thread.join()


def test_a_full_disk_under_numbas_cache_costs_only_time(tmp_path):
    program = (
        "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN);"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100));"
        "from compressed_replay import Replay; replay = Replay(9); replay.add({'x': [3]}); print(replay.sample(1)['x'])"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "[3]\n"


def test_replay_imports_neither_sb3_nor_torch(tmp_path):
    program = (
        "import sys, numpy; from compressed_replay import Replay, StreamMemory; StreamMemory((2,));"
        "replay = Replay(9, alpha=1, max_bytes='1MB'); replay.add({'x': numpy.ones((1, 20, 20), 'u1')});"
        "replay.save(sys.argv[1]); Replay.load(sys.argv[1]).sample(1);"
        "print({'torch', 'stable_baselines3', 'gymnasium'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "saved"], text=True) == "set()\n"
