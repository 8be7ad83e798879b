"""What ``max_error`` saves and costs, beside exact codes and beside rounding with zstd."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from compressed_replay import CompressedReplayBuffer
from experiments import results

from . import timing
from .rendered import env_step_us
from .streams import Recording, recorded

SCENES = "walker", "cheetah", "ViZDoom", "Crafter", "CarRacing", "Enduro"
_CHECKED_TRANSITIONS = 2000
_ZSTD_FRAMES, _ZSTD_CHUNKS = 8, 400


def bounds(
    sources: tuple[str, ...] = SCENES,
    max_errors: tuple[int, ...] = (2, 8, 16, 32),
    steps: int = 30_000,
    out: Path = results.FOLDER,
) -> None:
    """Memory and error against max_error, with each decoder."""
    timing.prepare()
    jobs: dict[str, Any] = {}
    for source in sources:
        jobs[f"{source}/exact"] = partial(measured, source, steps)
        for bound in max_errors:
            jobs[f"{source}/{bound}/zstd"] = partial(_rounded_zstd, source, steps, bound)
            for decoder in ("table", "conv"):
                options = {"max_error": bound, "aqm": {"decoder": decoder}}
                jobs[f"{source}/{bound}/{decoder}"] = partial(measured, source, steps, **options)
    results.measure("bounds", out, {"steps": steps}, jobs)


def lossy_speed(
    sources: tuple[str, ...] = ("walker", "Crafter", "Enduro"),
    max_error: int = 16,
    steps: int = 4000,
    out: Path = results.FOLDER,
) -> None:
    """The time of add and sample with max_error, beside the exact buffer's and a step of the env."""
    timing.prepare()
    jobs = {source: partial(_timed, source, steps, max_error) for source in sources}
    results.measure("lossy_speed", out, {"steps": steps, "max_error": max_error}, jobs)


def filled(recording: Recording, steps: int, **options: Any) -> tuple[CompressedReplayBuffer, list[float]]:
    buffer = CompressedReplayBuffer(steps, *recording.spaces, "cpu", **options)
    return buffer, timing.time_adds(buffer, recording.transitions(steps))


def newest_frames(buffer: CompressedReplayBuffer, recording: Recording, rows: Any) -> tuple[Any, Any]:
    """The frames that these steps led to, as recorded and as the buffer gives them."""
    originals, stacks = recording.frames[recording.frame_before[rows] + 1], buffer.next_observations[rows, 0]
    return originals, stacks[:, -1] if recording.depth > 1 else stacks.transpose(0, 2, 3, 1)


def measured(source: str, steps: int, **options: Any) -> dict[str, Any]:
    recording = recorded(source, steps)
    buffer, _ = filled(recording, steps, **options)
    rows, stats = np.linspace(0, steps - 1, _CHECKED_TRANSITIONS).astype(int), buffer.stats()
    pairs = (newest_frames(buffer, recording, part) for part in np.array_split(rows, 20))
    errors = np.concatenate([np.abs(originals.astype(np.int16) - stored) for originals, stored in pairs])
    squares = [np.square(frame, dtype=np.float32).mean(dtype=float) for frame in errors]
    return {
        **{name: stats[name] for name in ("nbytes", "model_bytes", "metadata_bytes", "frames_by_level")},
        "rounded_frames": stats.get("rounded_frames", 0),
        "largest_error": int(errors.max()),
        "mse": float(np.mean(squares)),
        "largest_mse": float(np.max(squares)),
    }


def _rounded_zstd(source: str, steps: int, bound: int) -> dict[str, float]:
    """Bytes a frame of rounded frames in chunks, in the smallest of four layouts."""
    frames, compressor, totals = recorded(source, steps).frames, zstandard.ZstdCompressor(level=3), np.zeros(4)
    for start in np.linspace(0, len(frames) - _ZSTD_FRAMES, _ZSTD_CHUNKS).astype(int):
        counts = ((frames[start : start + _ZSTD_FRAMES].astype(np.int16) + bound) // (2 * bound + 1)).astype(np.uint8)
        planar = np.moveaxis(counts, -1, 1) if counts.ndim == 4 else counts
        layouts = [each for plain in (counts, planar) for each in (plain, np.diff(plain, axis=0, prepend=np.uint8(0)))]
        totals += [len(compressor.compress(layout.tobytes())) for layout in layouts]
    return {"nbytes": float(totals.min() / (_ZSTD_FRAMES * _ZSTD_CHUNKS) * len(frames))}


def _timed(source: str, steps: int, max_error: int) -> dict[str, Any]:
    recording = recorded(source, steps)
    variants: dict[str, Any] = {"rounding": {"levels": 0}, "table": {"decoder": "table"}, "conv": {"decoder": "conv"}}
    warm, _ = filled(recording, 300, max_error=max_error, aqm={"force": True})
    warm.flush()
    warm.sample(2)
    filled(recording, 600, max_error=max_error, aqm=variants["rounding"])[0].sample(2)
    runs = {"exact": filled(recording, steps)}
    runs |= {name: filled(recording, steps, max_error=max_error, aqm=aqm) for name, aqm in variants.items()}
    samplers = {name: partial(buffer.sample, 256) for name, (buffer, _) in runs.items()}
    return {
        "env_step_us": env_step_us(source),
        "add_us": {name: round(float(np.mean(times)) * 1e6, 1) for name, (_, times) in runs.items()},
        "longest_add_ms": {name: round(max(times) * 1e3) for name, (_, times) in runs.items()},
        "sample_us": timing.in_turns(samplers, 5, 2),
    }
