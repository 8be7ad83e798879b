"""Arrays kept on disk under a hash of everything that they depend on."""

import hashlib
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from compressed_replay.storage.files import replacing

Arrays = dict[str, NDArray[Any]]

# Raise this when a change to collection or training makes earlier entries wrong.
VERSION = 1


def digest(*arrays: NDArray[Any]) -> str:
    """A hash of the arrays' shapes, types and contents."""
    running = hashlib.sha256()
    for array in arrays:
        running.update(f"{array.shape}{array.dtype}".encode())
        running.update(np.ascontiguousarray(array).data)
    return running.hexdigest()


class Cache:
    """A folder of results. With no folder, nothing is kept."""

    def __init__(self, folder: Path | str | None) -> None:
        self.folder = None if folder is None else Path(folder)

    def fetch(self, kind: str, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """What ``compute`` returns, from disk if it has been run before under the same ``key``.

        :param key: everything that the result depends on, as values that JSON can hold.
        """
        if self.folder is None:
            return compute()
        name = hashlib.sha256(json.dumps([VERSION, key], sort_keys=True).encode()).hexdigest()[:24]
        path = self.folder / f"{kind}-{name}.zst"
        if path.exists():
            try:
                return _read(path)
            except (zstandard.ZstdError, ValueError, EOFError) as error:
                warnings.warn(f"{path} is damaged ({error}); computing it again.", stacklevel=2)
        arrays = compute()
        with replacing(path) as partial:
            _write(partial, arrays)
        return arrays


def _write(path: Path, arrays: Arrays) -> None:
    with zstandard.open(path, "wb", zstandard.ZstdCompressor(level=1, write_checksum=True)) as file:
        for array in (np.array(list(arrays)), *arrays.values()):
            np.lib.format.write_array(file, array, allow_pickle=False)


def _read(path: Path) -> Arrays:
    with zstandard.open(path, "rb") as file:
        arrays = {str(name): np.lib.format.read_array(file) for name in np.lib.format.read_array(file)}
        file.read(1)  # Reaching the end is what verifies the checksum.
    return arrays
