"""What a saved buffer or stream memory holds, as text and as frames."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from ..arrays import Array
from ..codecs.aqm.images import planes_of
from ..sb3.buffer import CompressedReplayBuffer
from ..sb3.prioritized import PrioritizedReplayBuffer
from ..storage import files
from ..storage.layout import Layout
from ..storage.reader import NOWHERE
from ..storage.settings import Settings
from ..storage.store import Store
from ..stored import Stored
from ..stream_memory import StreamMemory
from .sheets import Cell

_KINDS: dict[str, type[Stored]] = {
    kind._kind: kind for kind in (CompressedReplayBuffer, PrioritizedReplayBuffer, StreamMemory)
}
_MOST_LISTED = 20  # Distinct values of a column.
_BATCH_RECORDS = 1 << 16


def load(path: Path, distortion: str | None) -> Stored:
    kind = files.read(path)["metadata"].get("kind")
    if kind not in _KINDS:
        raise ValueError(f"{path} is not a saved buffer or stream memory: it holds {kind or 'something else'}.")
    return _KINDS[kind].load(path, "cpu", distortion)


def size_text(nbytes: float) -> str:
    """In the units that ``max_bytes`` takes, to three digits."""
    nbytes = float(f"{nbytes:.3g}")
    power = sum(nbytes >= 1000**power for power in range(1, 5))
    return f"{nbytes / 1000**power:g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def describe_space(space: spaces.Space[Any]) -> str:
    if isinstance(space, spaces.Dict):
        return "; ".join(f"{key}: {describe_space(entry)}" for key, entry in space.items())
    return f"{space.dtype} {space.shape}" if isinstance(space, spaces.Box) else str(space)


def describe(saved: Stored) -> dict[str, str]:
    """Lines of text by their headings."""
    store, stats = saved._store, saved.stats()
    count, defaults = _n_written(store), Settings().state()
    options = {name: value for name, value in store.settings.state().items() if value != defaults[name]}
    lines = {"kind": saved._kind}
    if isinstance(saved, CompressedReplayBuffer):
        lines["transitions"] = f"{count:,} of at most {store.capacity:,}; n_envs={store.n_streams}"
        lines["observations"] = describe_space(saved.observation_space)
        lines["action space"] = describe_space(saved.action_space)
        own = [*(("n_steps", "gamma") if saved.n_steps > 1 else ()), *saved._more_options]
        options.update({name: getattr(saved, name) for name in own})
    else:
        lines["images"] = f"{count:,} of {store.schema.fields[0][1]} {store.schema.fields[0][0]}"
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
        lines["frames"] += f", {stats['progressive_frames']:,} progressive" if "progressive_frames" in stats else ""
        batches = np.array_split(np.arange(count), 1 + count // _BATCH_RECORDS)
        records = np.concatenate([store.reader().records(_places(store, batch)) for batch in batches])
        columns = store.schema.structured(records)
        lines.update({name: _summary(columns[name]) for name in _column_names(store)})
    return lines


def _n_written(store: Store) -> int:
    """A ring may hold transitions that have left it, and may have been marked as full of blank rows."""
    return min(store.n_transitions, store.shelf.n_transitions)


def _places(store: Store, positions: Array) -> Array:
    """Of positions among the written transitions, oldest first."""
    return store.reader().locate(positions + store.shelf.n_transitions - _n_written(store))


def _column_names(store: Store) -> list[str]:
    return [name for name in store.schema.record.names or () if name not in store.schema.link_names]


def _summary(values: Array) -> str:
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= _MOST_LISTED:
        return ", ".join(f"{value:g} ({count:,} times)" for value, count in zip(distinct, counts, strict=True))
    return f"from {distinct[0]:.4g} to {distinct[-1]:.4g}, mean {values.mean(dtype=np.float64):.4g}"


def cells(saved: Stored, count: int) -> list[Cell]:
    """The frames of up to ``count`` observations, evenly spread from oldest to newest; none if they are not images."""
    store = saved._store
    layouts = {i: field.layout for i, field in enumerate(store.fields) if planes_of(field.layout.frame_shape)}
    reader, held = store.reader(), _n_written(store)
    places = _places(store, np.linspace(0, held - 1, min(count, held)).round().astype(np.int64))
    records = reader.records(places)
    columns, names = store.schema.structured(records), _column_names(store)
    observations = {i: reader.observations(i, places, records, NOWHERE, records) for i in layouts}
    found = []
    for i, (segment, offset) in enumerate(places.tolist() if layouts else []):
        stream, first_step = store.shelf.segments[segment][:2]
        caption = [f"step {first_step + offset:,}", *([f"env {stream}"] if store.n_streams > 1 else [])]
        values = {name[:-1]: columns[name][i] for name in names if columns[name][i].size == 1}
        caption += [
            f"{name} {value.item():g}" for name, value in values.items() if value or name in ("action", "label")
        ]
        frames = [frame for field, layout in layouts.items() for frame in _frames(observations[field][i], layout)]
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
