"""A long fill in a process of its own, to compare ``nbytes`` with what the system sees."""

import itertools
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from compressed_replay import CompressedReplayBuffer
from experiments import results

from . import timing
from .peers import GAMES, warm_up
from .streams import cached, recorded


def million(games: tuple[str, ...] = GAMES, steps: int = 1_000_000, out: Path = results.FOLDER) -> None:
    """Process growth, pauses, sampling, saving and loading, on a fill in which no frame is replayed twice."""

    def isolated(game: str) -> Any:
        cached(game, steps)
        return timing.isolated(_fill, game, steps)

    results.measure("million", out, {"steps": steps}, {game: partial(isolated, game) for game in games})


def _fill(game: str, steps: int) -> dict[str, Any]:
    recording = recorded(game, steps)
    warm_up(recording)
    before, longest = timing.private_bytes(), 0.0
    buffer, stream = CompressedReplayBuffer(steps, *recording.spaces, "cpu"), recording.transitions(steps)
    while times := timing.time_adds(buffer, itertools.islice(stream, 1000)):
        longest = max(longest, *times)
        buffer.sample(32)
    growth, stats = timing.private_bytes() - before, buffer.stats()

    timing.prepare()
    small = CompressedReplayBuffer(steps // 10, *recording.spaces, "cpu")
    timing.time_adds(small, recording.transitions(steps // 10))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "buffer")
        files = timing.in_turns({"save": partial(buffer.save, path), "load": partial(buffer.load, path)}, 3, 1)
    return {
        "stats": stats,
        "process_growth": growth,
        "longest_add_ms": round(longest * 1e3, 1),
        "sample_us": timing.in_turns({"full": partial(buffer.sample, 32), "tenth": partial(small.sample, 32)}),
        "file_us": files,
    }
