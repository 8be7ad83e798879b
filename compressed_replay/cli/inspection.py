"""What a saved buffer or stream memory holds, as text and as frames."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from .. import CompressedHerReplayBuffer, CompressedReplayBuffer, PrioritizedReplayBuffer, Replay, StreamMemory
from ..arrays import Array
from ..codecs.images import planes_of
from ..codecs.layout import Layout
from ..policy.settings import Settings
from ..storage import files
from .sheets import Cell

Saved = CompressedReplayBuffer | Replay | StreamMemory

_KINDS: dict[str, Any] = {
    kind.KIND: kind
    for kind in (CompressedReplayBuffer, CompressedHerReplayBuffer, PrioritizedReplayBuffer, Replay, StreamMemory)
}
_MOST_LISTED = 20  # Distinct values of a field.
_MOST_SUMMARISED_BYTES = 512  # Of one step's value.


def load(path: Path, distortion: str | None, mmap: bool = False) -> Saved:
    kind = files.mapped(path)["metadata"].get("kind")
    if kind not in _KINDS:
        raise ValueError(f"{path} is not a saved buffer or stream memory: it holds {kind or 'something else'}.")
    return _KINDS[kind].load(path, "cpu", distortion, mmap=mmap)


def size_text(nbytes: float) -> str:
    """In the units that ``max_bytes`` takes, to three digits."""
    nbytes = float(f"{nbytes:.3g}")
    power = sum(nbytes >= 1000**power for power in range(1, 5))
    return f"{nbytes / 1000**power:g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def describe_space(space: spaces.Space[Any]) -> str:
    if isinstance(space, spaces.Dict):
        return "; ".join(f"{key}: {describe_space(entry)}" for key, entry in space.items())
    return f"{space.dtype} {space.shape}" if isinstance(space, spaces.Box) else str(space)


def describe(saved: Saved) -> dict[str, str]:
    """Lines of text by their headings."""
    replay, stats, defaults = _replay_of(saved), saved.stats(), Settings().state()
    options = {name: value for name, value in replay.settings.state().items() if value != defaults[name]}
    lines, count = {"kind": saved.KIND}, len(replay)
    if isinstance(saved, CompressedReplayBuffer):
        lines["transitions"] = f"{count:,} of at most {replay.capacity:,}; n_envs={replay.n_streams}"
        lines["observations"] = describe_space(saved.observation_space)
        lines["action space"] = describe_space(saved.action_space)
        options.update({"n_steps": saved.n_steps, "gamma": saved.gamma} if saved.n_steps > 1 else {})
    elif isinstance(saved, StreamMemory):
        lines["images"] = f"{count:,} of {replay.fields['images'].dtype} {replay.fields['images'].shape}"
    else:
        lines["steps"] = f"{count:,} in {len(replay.episodes()):,} episodes; n_streams={replay.n_streams}"
        lines["fields"] = "; ".join(f"{name!r}: {field.dtype} {field.shape}" for name, field in replay.fields.items())
    options.update({} if replay.alpha is None else {"alpha": replay.alpha, "epsilon": replay.epsilon})
    lines["options"] = ", ".join(f"{name}={value!r}" for name, value in options.items()) or "the defaults"
    if count:
        parts = {name.removesuffix("_bytes"): size for name, size in stats.items() if name.endswith("_bytes") and size}
        lines["memory"] = (
            f"{size_text(stats['nbytes'])}, or {stats['nbytes'] / count:,.1f} B each; "
            f"{size_text(stats['stock_nbytes'])} uncompressed"
        )
        lines["of which"] = ", ".join(f"{name.replace('_', ' ')} {size_text(size)}" for name, size in parts.items())
        levels = enumerate(stats["frames_by_level"])
        lines["frames"] = ", ".join(f"{n:,} at level {level}" if level else f"{n:,} exact" for level, n in levels)
        for kind in ("rounded", "progressive"):
            lines["frames"] += f", {stats[f'{kind}_frames']:,} {kind}" if f"{kind}_frames" in stats else ""
        ids = replay.ids()
        for name in _summarised_names(replay):
            lines[repr(name) if name in lines or not name.isprintable() else name] = _summary(
                replay.get(ids, [name], as_numpy=True)[name]
            )
    return lines


def _replay_of(saved: Saved) -> Replay:
    return saved if isinstance(saved, Replay) else saved.replay


def _summarised_names(replay: Replay) -> list[str]:
    """The small fields of numbers."""
    coded = [prefix + name for name in replay.layouts for prefix in ("", "next_")]
    return [
        name
        for name, field in replay.fields.items()
        if name not in coded and field.dtype.kind in "buif" and 0 < field.nbytes <= _MOST_SUMMARISED_BYTES
    ]


def _summary(values: Array) -> str:
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= _MOST_LISTED:
        return ", ".join(f"{value:g} ({count:,} times)" for value, count in zip(distinct, counts, strict=True))
    return f"from {distinct[0]:.4g} to {distinct[-1]:.4g}, mean {values.mean(dtype=np.float64):.4g}"


def cells(saved: Saved, count: int) -> list[Cell]:
    """The frames of up to ``count`` observations, evenly spread from oldest to newest; none if they are not images."""
    replay = _replay_of(saved)
    if len(replay) == 0:
        return []
    layouts = {name: layout for name, layout in replay.layouts.items() if planes_of(layout.frame_shape)}
    ids = replay.ids(np.linspace(0, len(replay) - 1, min(count, len(replay))).round().astype(np.int64))
    names = [name for name in _summarised_names(replay) if math.prod(replay.fields[name].shape) == 1]
    batch, found = replay.get(ids, [*layouts, *names], as_numpy=True), []
    for i, step_id in enumerate(ids.tolist() if layouts else []):
        step, stream = divmod(step_id, replay.n_streams)
        caption = [f"step {step:,}", *([f"env {stream}"] if replay.n_streams > 1 else [])]
        values = {name.removesuffix("s"): batch[name][i].item() for name in names}
        caption += [f"{name} {value:g}" for name, value in values.items() if value or name in ("action", "label")]
        frames = [frame for name, layout in layouts.items() for frame in _frames(batch[name][i], layout)]
        found.append(Cell(", ".join(caption), frames))
    return found


def _frames(observation: Array, layout: Layout) -> list[Array]:
    """Each is (height, width, 3) in colour, or (height, width)."""
    frames = []
    planes, height, width, channels = planes_of(layout.frame_shape) or (0, 0, 0, 0)
    for frame in np.split(observation, layout.depth, layout.axis):
        layers = frame.reshape(planes, height, width, channels).transpose(0, 3, 1, 2).reshape(-1, height, width)
        frames += list(layers.reshape(-1, 3, height, width).transpose(0, 2, 3, 1) if len(layers) % 3 == 0 else layers)
    return frames
