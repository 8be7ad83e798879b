"""A whole Atari run in one file: opening it, sharing it among readers, sampling from it, and saving it.

The readers' processes import this module, so it loads neither SB3 nor torch by itself.
"""

import multiprocessing
import resource
import tempfile
import threading
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from compressed_replay import Replay
from experiments import results
from experiments.tables import Lines, Results

# The file repeats these recordings in turn. Each repeat has its own copy of every byte, the codebook included.
ROUND = {"Pong": 410_000, "MsPacman": 30_000, "Seaquest": 30_000, "Enduro": 30_000}
N_READERS, READER_BATCHES, BATCH_SIZE = 4, 2000, 256


def dataset(steps: int = 50_000_000, cap_mb: int = 512, folder: Path | None = None, out: Path = results.FOLDER) -> None:
    """Size, time to open, readers' memory and speed of sampling, for one large file.

    Args:
        steps: In the file, rounded up to whole rounds of 500,000.
        cap_mb: The most private memory that each reader may have (RLIMIT_DATA).
        folder: Where the file is kept for later runs. By default the system's folder for temporary files.
        out: Where the results go.
    """
    path = (folder or Path(tempfile.gettempdir())) / f"compressed-replay-atari-{steps}.replay"

    def on_file(function: Any, *arguments: Any) -> Any:
        if not path.exists():
            _in_processes(1, _build, path, steps)
        return function(path, *arguments)

    jobs = {
        "open": partial(on_file, lambda path: _in_processes(1, _open, path)[0]),
        "readers": partial(on_file, lambda path: _in_processes(N_READERS, _read, path, cap_mb * 10**6)),
        "in_memory": partial(on_file, lambda path: _in_processes(1, _beside_memory, path)[0]),
    }
    results.measure("dataset", out, {"steps": steps, "cap_mb": cap_mb, "round": ROUND}, jobs)


def _in_processes(count: int, function: Any, *arguments: Any) -> list[Any]:
    """Call a function in so many fresh processes at once."""
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return [future.result() for future in [pool.submit(function, *arguments) for _ in range(count)]]


def _build(path: Path, steps: int) -> None:
    from .streams import recorded

    parts, whole = [], Replay()
    for game, count in ROUND.items():
        parts.append(part := Replay())
        for obs, next_obs, action, reward, done, _ in recorded(game, count).transitions(count):
            part.add({"obs": obs, "next_obs": next_obs, "action": action, "reward": reward, "terminated": done}, done)
        part.flush()
    while len(whole) < steps:
        for part in parts:
            whole.extend(part)
    whole.save(path)


def _open(path: Path) -> dict[str, Any]:
    start = time.perf_counter()
    replay = Replay.load(path, mmap=True)
    opened = time.perf_counter()
    replay.sample(BATCH_SIZE)
    return {
        "steps": len(replay),
        "file_bytes": path.stat().st_size,
        "open_s": round(opened - start, 3),
        "first_batch_s": round(time.perf_counter() - opened, 3),
    }


def _read(path: Path, cap_bytes: int) -> dict[str, int]:
    def private_bytes() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    resource.setrlimit(resource.RLIMIT_DATA, (cap_bytes, cap_bytes))
    small = Replay()  # This loads numba's compiler, which every user of the library pays for.
    small.add({"obs": np.zeros((1, 84, 84), np.uint8)})
    small.sample(1)
    before, replay = private_bytes(), Replay.load(path, mmap=True)
    most = 0
    for _ in range(READER_BATCHES):
        replay.sample(BATCH_SIZE)
        most = max(most, private_bytes())
    return {
        "private_bytes": most,
        "private_bytes_before": before,
        "shared_bytes": psutil.Process().memory_info().shared,
    }


def _beside_memory(path: Path) -> dict[str, Any]:
    from . import timing

    timing.prepare()
    start = time.perf_counter()
    loaded = Replay.load(path)
    measured: dict[str, Any] = {"load_s": round(time.perf_counter() - start, 1), "nbytes": loaded.nbytes}
    mapped = Replay.load(path, mmap=True)
    loaded.sample(BATCH_SIZE)
    calls = {"memory": partial(loaded.sample, BATCH_SIZE), "mapped": partial(mapped.sample, BATCH_SIZE)}
    measured["first_100_us"] = timing.in_turns(calls, 1, 100)
    for _ in range(READER_BATCHES):
        mapped.sample(BATCH_SIZE)
    measured["sample_256_us"] = timing.in_turns(calls)
    measured["sample_32_us"] = timing.in_turns(
        {"memory": partial(loaded.sample, 32), "mapped": partial(mapped.sample, 32)}
    )
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        return measured | _saving(loaded, Path(folder, "copy"))


def _saving(replay: Replay, path: Path) -> dict[str, Any]:
    """Once for the time, while another thread keeps asking for the lock, and once for the memory."""
    saver, longest = threading.Thread(target=replay.save, args=(path,)), 0.0
    start = time.perf_counter()
    saver.start()
    while saver.is_alive():
        asked = time.perf_counter()
        len(replay)
        longest = max(longest, time.perf_counter() - asked)
        time.sleep(0.001)
    seconds = time.perf_counter() - start
    path.unlink()
    tracemalloc.start()
    replay.save(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"save_s": round(seconds, 1), "save_wait_s": round(longest, 3), "save_bytes": peak}


def table(data: Results) -> Lines:
    opened, readers, beside = (data["results"][name] for name in ("open", "readers", "in_memory"))

    def most_mb(key: str) -> str:
        return f"{max(reader[key] for reader in readers) / 1e6:,.0f} MB"

    def times(key: str) -> str:
        mapped, memory = beside[key]["mapped"], beside[key]["memory"]
        return f"{mapped / 1e3:.2f} ms, or {mapped / memory:.2f}x its time in memory"

    cap = f"{len(readers)} readers under a cap of {data['settings']['cap_mb']} MB each"
    return [
        [f"{opened['steps']:,} Atari steps", "Measured"],
        ["the file", f"{opened['file_bytes'] / 1e9:.2f} GB"],
        ["opening it with `mmap=True`", f"{opened['open_s']:.2f} s"],
        ["the first batch, which also loads the kernels", f"{opened['first_batch_s']:.2f} s"],
        ["loading it whole", f"{beside['load_s']:.1f} s"],
        [
            f"private memory of {cap}",
            f"{most_mb('private_bytes')}, of which {most_mb('private_bytes_before')} before opening",
        ],
        ["`sample(256)`, the first 100 times", times("first_100_us")],
        [f"`sample(256)`, after {READER_BATCHES:,} more", times("sample_256_us")],
        ["`sample(32)`, then", times("sample_32_us")],
        ["`save` from memory", f"{beside['save_s']:.1f} s and {beside['save_bytes'] / 1e6:.0f} MB"],
        ["the longest wait of another thread during it", f"{beside['save_wait_s']:.2f} s"],
    ]


TABLES = {"dataset": (table, "dataset")}
