"""The ``convert`` command's work: tell the formats apart, and show the progress."""

from pathlib import Path

from tqdm import tqdm

from .. import CompressedReplayBuffer, Replay
from ..datasets import dopamine, minari
from ..datasets.writing import write_replay
from . import inspection


def convert(source: Path, target: Path, infos: bool, distortion: str | None) -> int:
    """Return the number of steps written."""
    if not source.exists():
        raise FileNotFoundError(f"There is no file or folder {source}.")
    if target.exists() or target.is_symlink():
        raise FileExistsError(f"{target} exists already. Remove it, or give another name.")
    if source.is_dir():
        return _to_replay(source, target, infos)
    saved = inspection.load(source, distortion, mmap=True)
    replay = saved if isinstance(saved, Replay) else saved.replay
    if len(replay) == 0:
        raise ValueError(f"{source} has no steps.")
    spaces = (saved.observation_space, saved.action_space) if isinstance(saved, CompressedReplayBuffer) else None
    with tqdm(desc="Writing", total=len(replay), leave=False, unit=" steps", disable=None) as bar:
        minari.write_minari(target, replay, spaces, bar.update)
    return len(replay)


def _to_replay(source: Path, target: Path, infos: bool) -> int:
    reader: minari.MinariReader | dopamine.DopamineReader
    if minari.is_folder(source):
        reader = minari.MinariReader(source, infos)
    elif found := next(filter(dopamine.is_folder, [source, source / "replay_logs"]), None):
        reader = dopamine.DopamineReader(found)
    else:
        raise ValueError(
            f"{source} is neither a Minari data set, with data/metadata.json, nor a folder of Dopamine's "
            "checkpoints, with files such as $store$_observation_ckpt.0.gz."
        )
    steps = tqdm(reader.steps(), "Reading", reader.n_steps, leave=False, unit=" steps", disable=None)
    return write_replay(target, steps, reader.metadata)
