"""What prioritised replay costs beside uniform replay, in memory and in time."""

import itertools
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from compressed_replay import CompressedReplayBuffer
from compressed_replay.sb3.prioritized import PrioritizedReplayBuffer
from experiments import results

from . import timing
from .streams import recorded

_TURNS, _UPDATES_A_TURN, _ADDS_AN_UPDATE = 9, 512, 4


def prioritized(game: str = "Pong", sizes: tuple[int, ...] = (10_000, 1_000_000), out: Path = results.FOLDER) -> None:
    """Fill both buffers, then add and sample as DQN does."""
    timing.prepare()
    results.measure("prioritized", out, {"game": game}, {str(size): partial(_measured, game, size) for size in sizes})


def _measured(game: str, size: int) -> dict[str, Any]:
    recording = recorded(game, size)
    uniform, weighted = (
        kind(size, *recording.spaces, "cpu") for kind in (CompressedReplayBuffer, PrioritizedReplayBuffer)
    )
    assert isinstance(weighted, PrioritizedReplayBuffer)
    stream = recording.transitions(size + _TURNS * _UPDATES_A_TURN * _ADDS_AN_UPDATE)
    for transition in itertools.islice(stream, size):
        uniform.add(*transition)
        weighted.add(*transition)
    nbytes = {"uniform": uniform.nbytes, "prioritized": weighted.nbytes}

    rng = np.random.default_rng(0)
    weighted.update_priorities(np.arange(size), rng.exponential(size=size))
    errors = rng.exponential(size=32).astype(np.float32)
    calls = {
        "uniform": (uniform, lambda: uniform.sample(32)),
        "prioritized": (weighted, lambda: weighted.update_priorities(weighted.sample(32).keys, errors)),
    }
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_TURNS):
        runs = [list(itertools.islice(stream, _ADDS_AN_UPDATE)) for _ in range(_UPDATES_A_TURN)]
        for name, (buffer, call) in calls.items():
            seconds = 0.0
            for run in runs:  # Adding in between makes both buffers pay for catching up.
                for transition in run:
                    buffer.add(*transition)
                start = time.process_time()
                call()
                seconds += time.process_time() - start
            turns[name].append(seconds / _UPDATES_A_TURN * 1e6)
    return {"nbytes": nbytes, "sample_us": {name: round(statistics.median(each), 1) for name, each in turns.items()}}
