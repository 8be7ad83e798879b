"""Write any number of steps to a replay's file, with only the last few of them in memory."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..arrays import Array
from ..replay import Replay

Step = tuple[dict[str, Array], bool]  # Its fields, each with a first axis of 1, and whether it ends an episode.

PART_BYTES = 256 << 20


def write_replay(path: Path, steps: Iterable[Step], metadata: dict[str, Any]) -> int:
    """Return the number of steps. Parts wait in files beside the target, and each ends with an episode.

    :param metadata: is read after the last step.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}-parts-", dir=path.parent) as folder:
        whole, part, looked_at = Replay(), Replay(), 0
        for step, ends in steps:
            part.add(step, [ends])
            if ends and len(part) > looked_at + looked_at // 64:  # Asking for nbytes takes longer than an add.
                looked_at = len(part)
                if part.nbytes >= PART_BYTES:
                    _move(part, whole, Path(folder))
                    part, looked_at = Replay(), 0
        _move(part, whole, Path(folder))
        if len(whole) == 0:
            raise ValueError("The data set has no steps.")
        whole.metadata |= metadata
        whole.save(path)
        return len(whole)


def _move(part: Replay, whole: Replay, folder: Path) -> None:
    part.flush()
    part.save(file := folder / str(len(whole)))
    whole.extend(Replay.load(file, mmap=True))
