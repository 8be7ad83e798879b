"""Read the checkpoints of Dopamine's circular replay buffer, such as those of the DQN Replay data set.

A checkpoint has a gzipped ``.npy`` file for each of the ring's arrays. A row is one frame, with the action taken after
it and what that brought. Before each episode come rows of zeros, one fewer than the frames in a stack.
"""

import gzip
import math
import re
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ..arrays import Array
from .writing import Step

Row = dict[str, Array]

_FILE = re.compile(r"\$store\$_(.+)_ckpt\.(\d+)\.gz")
_NEEDED = "observation", "action", "reward", "terminal"
_READ_BYTES = 4 << 20


def is_folder(folder: Path) -> bool:
    return folder.is_dir() and any(_FILE.fullmatch(path.name) for path in folder.iterdir())


class _Checkpoint(NamedTuple):
    files: dict[str, Path]
    capacity: int
    depth: int  # The frames in a stack.
    rows: range  # Those that no earlier checkpoint had, counted from the ring's first.
    follows: bool  # Whether they go on from that checkpoint's.
    has_time_limits: bool  # Whether an episode may end with no terminal flag.


class DopamineReader:
    def __init__(self, folder: Path) -> None:
        self._checkpoints = list(_checkpoints_in(folder))
        self.n_steps = sum(len(each.rows) for each in self._checkpoints)  # With the rows of zeros, which are not steps.
        self.metadata: dict[str, Any] = {}

    def steps(self) -> Iterator[Step]:
        """A step waits for the next, since only that shows whether its episode was cut short."""
        waiting: Row | None = None
        for step in self._transitions():
            if waiting:
                yield waiting | {"truncated": np.array([step is None])}, step is None
            waiting = step
            if step and step["terminated"][0]:
                yield step | {"truncated": np.array([False])}, True
                waiting = None

    def _transitions(self) -> Iterator[Row | None]:
        """With None where the frame that a row led to is unknown."""
        depth, has_time_limits = self._checkpoints[0].depth, self._checkpoints[0].has_time_limits
        window: deque[Row] = deque(maxlen=depth + 1)  # Rows of one episode and its padding.
        blanks: list[Row] = []  # Rows of zeros that may turn out to be padding.
        n_padding = 0  # The rows that must be zeros, after a terminal one.
        for row in self._rows():
            if row is None:
                window.clear()
                blanks, n_padding = [], 0
                yield None
                continue
            is_blank = (has_time_limits or n_padding) and not any(values.any() for values in row.values())
            if n_padding:
                if not is_blank:
                    raise ValueError(f"An episode does not begin with {depth - 1} rows of zeros, as Dopamine's do.")
                window.append(row)
                n_padding -= 1
                continue
            if is_blank and depth > 1:
                blanks.append(row)
                if len(blanks) == depth - 1:
                    window, blanks = deque(blanks, depth + 1), []
                    yield None
                continue
            for each in *blanks, row:
                window.append(each)
                if len(window) > depth:
                    yield _transition(list(window))
            blanks = []
            if row["terminal"][0]:
                if len(window) >= depth:
                    yield _transition([*list(window)[-depth:], {"observation": np.zeros_like(row["observation"])}])
                window.clear()
                n_padding = depth - 1
        yield None

    def _rows(self) -> Iterator[Row | None]:
        """With None where some are missing."""
        for checkpoint in self._checkpoints:
            if not checkpoint.follows:
                yield None
            first, count = checkpoint.rows.start % checkpoint.capacity, len(checkpoint.rows)
            n_before_wrap = min(count, checkpoint.capacity - first)
            yield from _read_rows(checkpoint.files, first, n_before_wrap)
            yield from _read_rows(checkpoint.files, 0, count - n_before_wrap)


def _transition(rows: list[Row]) -> Row:
    frames, row = np.concatenate([each["observation"] for each in rows])[None], rows[-2]
    others = {name: values for name, values in row.items() if name not in ("observation", "terminal")}
    return {"obs": frames[:, :-1], "next_obs": frames[:, 1:], **others, "terminated": row["terminal"] != 0}


def _checkpoints_in(folder: Path) -> Iterator[_Checkpoint]:
    found: dict[int, dict[str, Path]] = {}
    for path in sorted(folder.iterdir()):
        if match := _FILE.fullmatch(path.name):
            found.setdefault(int(match[2]), {})[match[1]] = path
    n_read = None
    for number, files in sorted(found.items()):
        if missing := [name for name in _NEEDED if name not in files]:
            raise ValueError(f"Checkpoint {number} in {folder} has no file of its {missing[0]}s.")
        with _opened(files["terminal"]) as file:
            capacity = _header(file)[0][0]
        n_added, invalid = (
            _whole_array(folder / f"{name}_ckpt.{number}.gz") for name in ("add_count", "invalid_range")
        )
        if (end := int(n_added)) == 0:
            continue
        # The rows that Dopamine may not sample reach as far past its cursor as a stack is deep.
        depth = (int(invalid[-1]) - end) % capacity + 1
        if n_read is not None and end <= n_read:
            if end < capacity and number - 1 in found and (n_read + 1) % capacity == 0:
                # A log is written one row short of each lap, and the last counts from the start of its own lap.
                # A lap has no log if padding took that row, and then this ring has nothing of the last one left.
                old, new = (_whole_array(each["action"])[end:-1] for each in (found[number - 1], files))
                end += n_read + 1 + (0 if np.array_equal(old, new) else capacity)
            else:
                n_read = None  # It is of another run.
        first = max(end - capacity, n_read or 0)
        has_time_limits = (folder / f"episode_end_indices_ckpt.{number}.gz").exists()
        if has_time_limits and depth == 1:
            raise ValueError(
                f"Without stacks, {folder} marks time limits only in a pickle, which is not opened here since it could "
                "run any code. If no episode ended by a time limit, move its episode_end_indices files elsewhere."
            )
        yield _Checkpoint(files, capacity, depth, range(first, end), first == n_read, has_time_limits)
        n_read = end
    if n_read is None:
        raise ValueError(f"The checkpoints in {folder} have no steps.")


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with gzip.open(path, "rb") as file:
            yield file  # type: ignore[misc]
    except (EOFError, gzip.BadGzipFile, zlib.error, ValueError) as error:
        raise OSError(f"{path} is cut short, damaged, or not an array of plain values ({error}).") from error


def _whole_array(path: Path) -> Array:
    with _opened(path) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if is_fortran or dtype.hasobject or not shape or 0 in shape:
        raise ValueError("it has no rows of numbers")
    return shape, dtype


def _read_rows(files: dict[str, Path], first: int, count: int) -> Iterator[Row]:
    with ExitStack() as stack:
        columns = [_read_column(path, first, count) for path in files.values()] if count else []
        for column in columns:
            stack.callback(column.close)
        for values in zip(*columns, strict=True):
            yield dict(zip(files, values, strict=True))


def _read_column(path: Path, first: int, count: int) -> Any:
    """Each row, with a first axis of 1."""
    with _opened(path) as file:
        (_, *shape), dtype = _header(file)
        row_bytes = math.prod(shape) * dtype.itemsize
        file.seek(file.tell() + first * row_bytes)
        n_at_once = max(_READ_BYTES // row_bytes, 1)
        for start in range(0, count, n_at_once):
            n_rows = min(n_at_once, count - start)
            yield from np.frombuffer(file.read(n_rows * row_bytes), dtype).reshape(n_rows, 1, *shape)
        while file.read(_READ_BYTES):  # Gzip compares its checksum only at the end.
            pass
