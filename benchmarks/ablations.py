"""What each part of AQM buys on a stream of several games (the paper's Tables 2 and 5)."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from compressed_replay import StreamMemory
from compressed_replay.arrays import Array
from experiments import results

from .streams import recorded

_GAMES = ("Seaquest", "MsPacman", "Enduro", "Riverraid")
_MAX_MSE = 0.003
_VARIANTS: dict[str, dict[str, Any]] = {
    "whole": {},
    "one level": {"levels": 1},
    "no freezing": {"freeze": False},
    "joint training": {"joint": True},
    "no adaptive level": {"adaptive": False},
    "no self-replay": {"self_replay": False},
}
_BATCH = 250


def ablations(steps: int = 15_000, budget: str = "1.5MB", seeds: int = 3, out: Path = results.FOLDER) -> None:
    """Frames kept and their error at one budget, with each part of AQM taken away in turn."""
    options = {name: {"max_mse": _MAX_MSE, "aqm": aqm} for name, aqm in _VARIANTS.items()}
    options |= {"exact": {}, "max_error=32": {"max_error": 32}}
    jobs = {
        f"{name}/{seed}": partial(_kept, steps, max_bytes=budget, eviction="balanced", seed=seed, **options[name])
        for seed in range(seeds)
        for name in options
    }
    results.measure("ablations", out, {"games": _GAMES, "steps": steps, "budget": budget, "max_mse": _MAX_MSE}, jobs)


def drift(steps: int = 15_000, seeds: int = 3, out: Path = results.FOLDER) -> None:
    """Streaming error and drift along the stream, with and without freezing."""
    jobs = {
        f"{name}/{seed}": partial(_trace, steps, seed=seed, aqm={"levels": 1, "force": True, "freeze": freeze})
        for seed in range(seeds)
        for name, freeze in (("freezing", True), ("no freezing", False))
    }
    results.measure("drift", out, {"games": _GAMES, "steps": steps, "batch": _BATCH}, jobs)


def _stream(steps: int) -> Array:
    return np.concatenate([recorded(game, steps).frames[:steps] for game in _GAMES])


def _kept(steps: int, **options: Any) -> dict[str, Any]:
    frames, memory = _stream(steps), StreamMemory((84, 84), device="cpu", **options)
    memory.add(frames, np.arange(len(frames)))
    stored, positions = memory[:: -(-len(memory) // 4000)]
    errors = np.square((stored.astype(np.float32) - frames[positions]) / 127.5).mean(axis=(1, 2))
    return {
        "kept": len(memory),
        "mse": float(errors.mean()),
        "over_threshold": float((errors > _MAX_MSE).mean()),
        "frames_by_level": memory.stats()["frames_by_level"],
    }


def _trace(steps: int, **options: Any) -> dict[str, Any]:
    frames, memory = _stream(steps), StreamMemory((84, 84), device="cpu", max_mse=_MAX_MSE, **options)
    trace: dict[str, list[float | None]] = {"aqm_streaming_error": [], "aqm_drift": []}
    for start in range(0, len(frames), _BATCH):
        batch = frames[start : start + _BATCH]
        memory.add(batch, np.zeros(len(batch), int))
        stats = memory.stats()
        for name, values in trace.items():
            values.append(round(stats[name], 1) if name in stats else None)
    return {**trace, "frames_by_level": stats["frames_by_level"]}
