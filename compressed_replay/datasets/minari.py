"""Read and write Minari's data sets, through Minari itself. Needs the ``minari`` extra."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from ..arrays import Array, State
from ..replay import Replay
from ..sb3.spaces import Space, with_spaces
from ..storage import plain_data
from ..storage.schema import NEXT
from .naming import flattened, leaves, nested, spaces_metadata
from .writing import Step

_OUTCOME = {"reward": "rewards", "terminated": "terminations", "truncated": "truncations"}
_SB3_FIELDS = "actions", "rewards", "dones", "timeouts"
# These entries of a data set's metadata describe its files, and are made anew for other files.
_OF_THE_FILES = "total_episodes", "total_steps", "data_format", "jpeg_encoding", "dataset_size", "minari_version"
_WRITTEN_BYTES = 16 << 20


def _minari() -> Any:
    try:
        import minari.data_collector
        import minari.dataset.minari_dataset
    except ImportError as error:
        raise ImportError('Minari is not installed. Run: pip install "compressed-replay[minari]"') from error
    return minari


def is_folder(folder: Path) -> bool:
    return (folder / "data" / "metadata.json").is_file()


class MinariReader:
    """:param infos: whether to read them."""

    def __init__(self, folder: Path, infos: bool) -> None:
        storage = _minari().dataset.minari_storage.MinariStorage
        described = storage.read_raw_metadata(folder / "data")
        if not {"observation_space", "action_space"} <= described.keys():
            raise ValueError(f"{folder} does not give its spaces. Minari would run the env that it names to find them.")
        self._storage, self._infos = storage.read(folder / "data"), infos
        self.n_steps, self._n_episodes = self._storage.total_steps, self._storage.total_episodes
        self._spaces = self._storage.observation_space, self._storage.action_space
        for space in self._spaces:
            leaves("", space)  # This refuses spaces that cannot be kept.
        self.metadata = spaces_metadata(*self._spaces)
        kept = {key: value for key, value in described.items() if key not in (*_OF_THE_FILES, *self.metadata)}
        self._own: State = {"dataset": kept, "infos": {}}
        self.metadata["minari"] = self._own

    def steps(self) -> Iterator[Step]:
        notes, first_step, expected = {}, 0, None
        numbers = range(self._n_episodes)
        both = zip(self._storage.get_episodes(numbers), self._storage.get_episode_metadata(numbers), strict=True)
        for number, (episode, own_notes) in enumerate(both):
            fields, count = self._fields_of(number, episode), len(episode["rewards"])
            specs = {name: (values.dtype, values.shape[1:]) for name, values in fields.items()}
            expected = expected or specs
            if odd := [name for name in specs | expected if specs.get(name) != expected.get(name)]:
                hint = " Pass --skip-infos to leave infos out." if "info[" in odd[0] else ""
                raise ValueError(f"{odd[0]} of episode {number} is unlike the first episode's, or is missing.{hint}")
            notes[first_step] = {key: value for key, value in own_notes.items() if key not in ("id", "total_steps")}
            for i in range(count):
                yield {name: values[i : i + 1] for name, values in fields.items()}, i == count - 1
            first_step += count
        # As one array, so that the time to open the file does not grow with its episodes.
        self._own["episodes"] = plain_data.packed(plain_data.state_of_named("the episodes' metadata", notes))

    def _fields_of(self, number: int, episode: State) -> dict[str, Array]:
        count = len(episode["rewards"])
        fields = flattened("obs", self._spaces[0], episode["observations"])
        fields |= flattened("action", self._spaces[1], episode["actions"])
        fields |= {name: np.asarray(episode[key]) for name, key in _OUTCOME.items()}
        for keys, values in _info_leaves(episode["infos"] or {}) if self._infos else ():
            name = "info" + "".join(f"[{key!r}]" for key in keys)
            fields[name], self._own["infos"][name] = np.asarray(values), keys
        for name, values in list(fields.items()):
            is_info = name.startswith("info")
            lengths = (count, count + 1) if is_info else (count + name.startswith("obs"),)
            if values.dtype.hasobject or values.ndim == 0 or len(values) not in lengths:
                hint = " Pass --skip-infos to leave infos out." if is_info else ""
                raise ValueError(f"{name} of episode {number} is not an array of numbers for each step.{hint}")
            if len(values) > count:
                fields[name], fields[NEXT + name] = values[:-1], values[1:]
        return fields


def _info_leaves(infos: State, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in infos.items():
        yield from _info_leaves(value, (*keys, key)) if isinstance(value, dict) else [((*keys, key), value)]


def write_minari(
    folder: Path, replay: Replay, known_spaces: tuple[Space, Space] | None, advance: Callable[[int], Any]
) -> None:
    """Write a new folder, whole or not at all, with no image as JPEG.

    :param advance: is told of each so many steps that have been written.
    """
    minari, own = _minari(), replay.metadata.get("minari", {})
    described = own.get("dataset", {}) | {"dataset_id": _dataset_id(folder)}
    exporter = _Exporter(replay, *(known_spaces or _spaces_of(replay)))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as around:
        (partial := Path(around, "whole")).mkdir()
        storage = minari.dataset.minari_storage.MinariStorage.new(
            partial / "data", exporter.observation_space, exporter.action_space, jpeg_encoding=False
        )
        storage.update_episodes(minari.data_collector.EpisodeBuffer(**part) for part in exporter.parts(advance))
        storage.update_episode_metadata(exporter.notes)
        authors = {key: set(described[key]) for key in ("author", "author_email") if key in described}
        storage.update_metadata(described | authors | {"minari_version": minari.__version__})
        partial.rename(folder)


def _dataset_id(folder: Path) -> str:
    """Minari's ids are paths from its own folder of data sets, and end in a version."""
    minari = _minari()
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    name = folder.resolve().relative_to(root).as_posix() if folder.resolve().is_relative_to(root) else folder.name
    try:
        minari.dataset.minari_dataset.parse_dataset_id(name)
    except (ValueError, TypeError) as error:
        raise ValueError(f"Minari needs a folder with a name such as pong-v0, not {name!r}.") from error
    return name


def _spaces_of(replay: Replay) -> tuple[Space, Space]:
    """Those in its metadata, or else the widest that suit the fields ``obs`` and ``action``."""
    if {"observation_space", "action_space"} <= replay.metadata.keys():
        built = with_spaces(replay.metadata)
        return built["observation_space"], built["action_space"]
    found: list[Space] = []
    for name in "obs", "action":
        _require_fields(replay, [name])
        shape, dtype = replay.fields[name].spec
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
        if name == "action" and shape == () and dtype.kind in "iu":
            actions = replay.get(replay.ids(), name, as_numpy=True)[name]
            first = min(int(actions.min()), 0)
            found.append(spaces.Discrete(int(actions.max()) + 1 - first, start=first))
        else:
            found.append(spaces.Box(0, 1, shape, bool) if dtype.kind == "b" else spaces.Box(low, high, shape, dtype))
    return found[0], found[1]


def _require_fields(replay: Replay, names: list[str]) -> None:
    if missing := [name for name in names if name not in replay.fields]:
        raise ValueError(f"Minari needs the field {missing[0]!r}, but this replay has {list(replay.fields)}.")


class _Exporter:
    """Cuts a replay into parts of episodes, in the form that Minari appends."""

    def __init__(self, replay: Replay, observation_space: Space, action_space: Space) -> None:
        self._replay, self.observation_space, self.action_space = replay, observation_space, action_space
        self._is_sb3 = all(name in replay.fields for name in _SB3_FIELDS)
        self._obs_names = list(leaves("obs", observation_space))
        needed = [*self._obs_names, *(NEXT + name for name in self._obs_names)]
        needed += _SB3_FIELDS if self._is_sb3 else [*leaves("action", action_space), *_OUTCOME]
        _require_fields(replay, needed)
        own, others = replay.metadata.get("minari", {}), [name for name in replay.fields if name not in needed]
        twins = [NEXT + name for name in others]
        self._infos = {name: own.get("infos", {}).get(name, (name,)) for name in others if name not in twins}
        self._chained = [name for name in (*self._obs_names, *self._infos) if NEXT + name in replay.fields]
        self._saved_notes = plain_data.unpacked(own["episodes"]) if "episodes" in own else {}
        self.notes: list[State] = []  # The metadata of each episode.

    def parts(self, advance: Callable[[int], Any]) -> Iterator[State]:
        size = max(_WRITTEN_BYTES // sum(field.nbytes for field in self._replay.fields.values()), 1)
        for ids in self._replay.episodes():
            expected: dict[str, bytes] = {}  # What the next step must start from.
            for start in range(0, len(ids), size):
                batch = self._replay.get(ids[start : start + size], as_numpy=True)
                # Minari keeps each observation once, so where one is not the last step's next one, an episode starts.
                starts = []
                for i in range(len(batch["id"])):
                    if any(batch[name][i].tobytes() != expected.get(name) for name in self._chained):
                        starts.append(i)
                    expected = {name: batch[NEXT + name][i].tobytes() for name in self._chained}
                for first, end in itertools.pairwise(sorted({0, *starts, len(batch["id"])})):
                    yield self._part({name: values[first:end] for name, values in batch.items()}, first in starts)
                advance(len(batch["id"]))

    def _part(self, batch: dict[str, Array], is_first: bool) -> State:
        if is_first:
            step, stream = divmod(int(batch["id"][0]), self._replay.n_streams)
            self.notes.append({**_flat_notes(self._saved_notes.get(step, {}) if stream == 0 else {}), "total_steps": 0})
        self.notes[-1]["total_steps"] += len(batch["id"])
        if self._is_sb3:
            timeouts = batch["timeouts"] != 0
            batch |= {"action": batch["actions"], "reward": batch["rewards"], "truncated": timeouts}
            batch["terminated"] = (batch["dones"] != 0) & ~timeouts

        def column(name: str, space: Space | None = None) -> Any:
            values = batch[name]
            if name in self._chained:
                values = np.concatenate([values[: int(is_first)], batch[NEXT + name]])
            if space is not None and self._is_sb3:  # It keeps a number as a vector, and actions as float32.
                values = values.reshape(len(values), *(space.shape or ())).astype(space.dtype, copy=False)
            return values.tolist() if values.dtype.kind == "U" else values

        infos: State = {}
        for name, keys in self._infos.items():
            node = infos
            for key in keys[:-1]:
                node = node.setdefault(key, {})
            node[keys[-1]] = column(name)
        return {
            "id": len(self.notes) - 1,
            "observations": nested("obs", self.observation_space, column),
            "actions": nested("action", self.action_space, column),
            **{key: batch[name] for name, key in _OUTCOME.items()},
            "infos": infos,
        }


def _flat_notes(notes: State) -> State:
    """As Minari writes the options of a reset."""
    return {"/".join(keys): value for keys, value in _info_leaves(notes) if value is not None}
