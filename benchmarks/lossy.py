"""What ``max_error`` saves and costs, and the AQM paper's Atari setting."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from compressed_replay import CompressedReplayBuffer
from experiments import results

from . import timing
from .peers import GAMES, dqn_step_times, warm_up
from .streams import Recording, recorded

_CHECKED_TRANSITIONS = 2000


def lossy(
    sources: tuple[str, ...] = (*GAMES, "CarRacing", "MsPacman-noisy"),
    steps: int = 100_000,
    max_error: int = 32,
    out: Path = results.FOLDER,
) -> None:
    """Memory, error and time with max_error, beside the exact buffer."""
    timing.prepare()
    jobs = {source: partial(_beside_exact, source, steps, max_error) for source in sources}
    results.measure("lossy", out, {"steps": steps, "max_error": max_error}, jobs)


def bounds(
    sources: tuple[str, ...] = ("MsPacman", "Enduro", "CarRacing"),
    max_errors: tuple[int, ...] = (0, 4, 8, 16, 32, 64),
    steps: int = 30_000,
    out: Path = results.FOLDER,
) -> None:
    """Memory and error against max_error."""
    jobs = {
        f"{source} {bound}": partial(_measured, source, steps, max_error=bound)
        for source in sources
        for bound in max_errors
    }
    results.measure("bounds", out, {"steps": steps}, jobs)


def paper(
    games: tuple[str, ...] = ("Pong", "Pitfall", "MsPacman"), steps: int = 50_000, out: Path = results.FOLDER
) -> None:
    """The AQM paper's setting: 210x160 colour frames under a mean squared error of 0.003."""
    options: dict[str, dict[str, Any]] = {"exact": {}, "aqm": {"max_mse": 0.003, "aqm": {"force": True}}}
    jobs = {
        f"{game} {name}": partial(_measured, f"{game}-rgb", steps, **options[name])
        for game in games
        for name in options
    }
    results.measure("paper", out, {"steps": steps}, jobs)


def filled(recording: Recording, steps: int, **options: Any) -> tuple[CompressedReplayBuffer, list[float]]:
    buffer = CompressedReplayBuffer(steps, *recording.spaces, "cpu", **options)
    return buffer, timing.time_adds(buffer, recording.transitions(steps))


def newest_frames(buffer: CompressedReplayBuffer, recording: Recording, rows: Any) -> tuple[Any, Any]:
    """The frames that these steps led to, as recorded and as the buffer gives them."""
    originals, stacks = recording.frames[recording.frame_before[rows] + 1], buffer.next_observations[rows, 0]
    return originals, stacks[:, -1] if recording.depth > 1 else stacks.transpose(0, 2, 3, 1)


def _summary(buffer: CompressedReplayBuffer, recording: Recording) -> dict[str, Any]:
    rows = np.linspace(0, buffer.size() - 1, _CHECKED_TRANSITIONS).astype(int)
    pairs = (newest_frames(buffer, recording, part) for part in np.array_split(rows, 20))
    errors = [np.abs(originals.astype(np.int32) - stored) for originals, stored in pairs]
    return {
        **{name: buffer.stats()[name] for name in ("nbytes", "model_bytes", "frames_by_level")},
        "frame_bytes": recording.frames[0].nbytes,
        "largest_error": max(int(part.max()) for part in errors),
        "mse": float(np.mean([np.square(part).mean() for part in errors])),
    }


def _measured(source: str, steps: int, **options: Any) -> dict[str, Any]:
    recording = recorded(source, steps)
    return _summary(filled(recording, steps, **options)[0], recording)


def _beside_exact(source: str, steps: int, max_error: int) -> dict[str, Any]:
    recording = recorded(source, steps)
    warm_up(recording, max_error=max_error)
    runs = {"exact": filled(recording, steps), "lossy": filled(recording, steps, max_error=max_error)}
    result = {
        **_summary(runs["lossy"][0], recording),
        "exact_nbytes": runs["exact"][0].nbytes,
        "add_us": {name: round(float(np.mean(times)) * 1e6, 1) for name, (_, times) in runs.items()},
        "longest_add_ms": round(max(runs["lossy"][1]) * 1e3, 1),
        "sample_us": timing.in_turns({name: partial(buffer.sample, 32) for name, (buffer, _) in runs.items()}, 5, 40),
    }
    if source in ("Seaquest", "Enduro"):
        # From empty, which is when the model trains most.
        buffers = {
            "lossy": CompressedReplayBuffer(steps, *recording.spaces, "cpu", max_error=max_error),
            "stock": ReplayBuffer(steps, *recording.spaces, "cpu"),
        }
        result["dqn_step_us"] = dqn_step_times(source, buffers, n_turns=3, turn_steps=700)
    return result
