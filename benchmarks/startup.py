"""What a new process pays before its first batch."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from experiments import results

_PROGRAM = """
import json, time
marks = [time.perf_counter()]
import numpy as np, gymnasium, stable_baselines3
marks.append(time.perf_counter())
from compressed_replay import CompressedReplayBuffer
marks.append(time.perf_counter())
frames = np.random.default_rng(0).integers(4, size=(1, 5, 84, 84), dtype=np.uint8)
space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
buffer = CompressedReplayBuffer(1_000_000, space, gymnasium.spaces.Discrete(4), "cpu")
buffer.add(frames[:, :4], frames[:, 1:], np.zeros(1), np.zeros(1), np.zeros(1), [{}])
marks.append(time.perf_counter())
buffer.sample(32)
marks.append(time.perf_counter())
print(json.dumps(dict(zip(["sb3", "import", "add", "sample"], np.diff(marks)))))
"""


def startup(out: Path = results.FOLDER) -> None:
    """Seconds to import SB3, then this library, then for the first add and sample, with and without numba's cache."""
    with tempfile.TemporaryDirectory() as cache:
        results.measure("startup", out, {}, {"empty": partial(_seconds, cache, 1), "warm": partial(_seconds, cache, 5)})


def _seconds(cache: str, n_runs: int) -> dict[str, float]:
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    runs = [
        json.loads(subprocess.check_output([sys.executable, "-c", _PROGRAM], env=environment)) for _ in range(n_runs)
    ]
    return {name: round(statistics.median(run[name] for run in runs), 2) for name in runs[0]}
