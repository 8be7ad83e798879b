"""Safetensors files that are written and read a block at a time, so that they may be larger than memory.

Every array is cut into blocks. One more array, ``checksums``, has a CRC-32 of each, in the order of the arrays' names.
"""

import bisect
import functools
import io
import itertools
import json
import math
import mmap
import os
import threading
import types
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from ..arrays import Array
from ..checks import require
from ..kernels.memory import address_of

CHECKSUMS = "checksums"
BLOCK_BYTES = 256 << 10
_METADATA = "__metadata__"
_MOST_HEADER_BYTES = 100_000_000  # The limit of safetensors.
_DTYPES = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8,)}.items()
    for size in sizes
}


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def checksums_of(array: Array) -> list[int]:
    data = bytes_of(array)
    return [zlib.crc32(data[at : at + BLOCK_BYTES].data) for at in range(0, len(data), BLOCK_BYTES)]


def _shares(checksums: Array, arrays: Mapping[str, Any]) -> dict[str, Array]:
    """Each array's part of the checksums."""
    names = sorted(arrays)
    ends = list(itertools.accumulate((-(-arrays[name].nbytes // BLOCK_BYTES) for name in names), initial=0))
    require(checksums.shape == (ends[-1],), "its checksums are not those of its arrays")
    return {name: checksums[start:stop] for name, (start, stop) in zip(names, itertools.pairwise(ends), strict=True)}


# Writing.


class StreamedArray:
    """A flat array that is never in memory whole. ``read(start, stop)`` gives a piece of it as a new array."""

    def __init__(self, dtype: Any, length: int, read: Callable[[int, int], Array]) -> None:
        self.dtype, self.shape, self._read = np.dtype(dtype), (length,), read
        self.nbytes = length * self.dtype.itemsize

    def read(self, start: int, stop: int) -> Array:
        return self._read(start, stop)


class JoinedBytes(StreamedArray):
    """Arrays of bytes, one after another. Whoever is about to change one must call ``release`` first."""

    def __init__(self, parts: Sequence[Array]) -> None:
        self._parts, self._ends = parts, list(itertools.accumulate(map(len, parts), initial=0))
        self.dtype, self.shape, self.nbytes = np.dtype(np.uint8), (self._ends[-1],), self._ends[-1]
        self.write_now: Callable[[int, int], None] | None = None  # Set while a file is being written.

    def read(self, start: int, stop: int) -> Array:
        numbers = range(bisect.bisect_right(self._ends, start) - 1, bisect.bisect_left(self._ends, stop))
        pieces = [self._parts[i][max(start - self._ends[i], 0) : stop - self._ends[i]] for i in numbers]
        return np.concatenate(pieces) if pieces else np.zeros(0, np.uint8)

    @functools.cached_property
    def _numbers(self) -> dict[int, list[int]]:
        numbers: dict[int, list[int]] = {}
        for number, part in enumerate(self._parts):
            numbers.setdefault(id(part), []).append(number)
        return numbers

    def release(self, part: Array) -> None:
        if write_now := self.write_now:
            for number in self._numbers.get(id(part), ()):
                write_now(self._ends[number], self._ends[number + 1])


class FileWriter:
    """Writes each block once, at its own place. So a thread that is about to change one can write it first.

    :param sign: gives the file's metadata, at the same length whatever the checksums are.
    """

    def __init__(
        self,
        file: io.FileIO,
        arrays: Mapping[str, Array | StreamedArray],
        sign: Callable[[Mapping[str, Any]], dict[str, str]],
    ) -> None:
        self._file, self._sign, self._process, self._lock = file, sign, os.getpid(), threading.RLock()
        self._error: OSError | None = None
        checksums = np.zeros(sum(-(-array.nbytes // BLOCK_BYTES) for array in arrays.values()), np.uint32)
        self._checksums, self._is_written = _shares(checksums, arrays), _shares(checksums.astype(bool), arrays)
        # With the widest items first, every array starts at a multiple of its item's size.
        ordered = sorted(
            {**arrays, CHECKSUMS: checksums}.items(), key=lambda item: (-item[1].dtype.itemsize, _can_wait(item[1]))
        )
        self._arrays = dict(ordered)
        starts = itertools.accumulate((array.nbytes for _, array in ordered), initial=0)
        self._starts = dict(zip(self._arrays, starts, strict=False))
        self._header_bytes = 0

    def start(self) -> None:
        """Write all but what cannot change unannounced: ``JoinedBytes``, and arrays that are read-only."""
        header = self._header()
        self._header_bytes = len(header)
        put(self._file, 0, header)
        self._write_all(lambda array: not _can_wait(array))
        for name, array in self._arrays.items():
            if isinstance(array, JoinedBytes):
                array.write_now = functools.partial(self._write_early, name)

    def finish(self) -> None:
        self._write_all(_can_wait)
        with self._lock:
            if self._error:
                raise self._error
            checksums = self._piece(CHECKSUMS, 0, self._arrays[CHECKSUMS].nbytes)
            put(self._file, self._header_bytes + self._starts[CHECKSUMS], checksums)
            put(self._file, 0, self._header())

    def close(self) -> None:
        """Let other threads write no more."""
        with self._lock:
            self._error = OSError("The save has ended.")
            for array in self._arrays.values():
                if isinstance(array, JoinedBytes):
                    array.write_now = None

    def _header(self) -> bytes:
        names = {dtype: name for name, dtype in _DTYPES.items()}
        entries: dict[str, Any] = {_METADATA: self._sign(self._arrays)}
        for name, array in self._arrays.items():
            if array.dtype not in names:
                raise TypeError(f"Cannot save an array of {array.dtype}.")
            offsets = self._starts[name], self._starts[name] + array.nbytes
            entries[name] = {"dtype": names[array.dtype], "shape": array.shape, "data_offsets": offsets}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > _MOST_HEADER_BYTES:
            raise ValueError(f"Cannot save: the file's header would take over {_MOST_HEADER_BYTES:,} bytes.")
        return len(text).to_bytes(8, "little") + text

    def _write_all(self, is_chosen: Callable[[Array | StreamedArray], bool]) -> None:
        for name, array in self._arrays.items():
            if name != CHECKSUMS and is_chosen(array):
                self._write(name, 0, array.nbytes)

    def _write_early(self, name: str, start: int, stop: int) -> None:
        """A failure is the save's to report, and a forked child has no part in the save."""
        if self._process == os.getpid():
            with self._lock:
                try:
                    self._write(name, start, stop)
                except OSError as error:
                    self._error = error

    def _write(self, name: str, start: int, stop: int) -> None:
        for block in range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)):
            with self._lock:
                if self._error:
                    raise self._error
                if not self._is_written[name][block]:
                    at = block * BLOCK_BYTES
                    data = self._piece(name, at, min(at + BLOCK_BYTES, self._arrays[name].nbytes))
                    put(self._file, self._header_bytes + self._starts[name] + at, data)
                    self._checksums[name][block] = zlib.crc32(data)
                    self._is_written[name][block] = True

    def _piece(self, name: str, start: int, stop: int) -> memoryview:
        array = self._arrays[name]
        if isinstance(array, np.ndarray):
            return bytes_of(array)[start:stop].data
        return bytes_of(array.read(start // array.dtype.itemsize, stop // array.dtype.itemsize)).data


def put(file: io.FileIO, at: int, data: bytes | memoryview) -> None:
    file.seek(at)
    rest = memoryview(data)
    while len(rest):
        rest = rest[file.write(rest) :]


def _can_wait(array: Array | StreamedArray) -> bool:
    return not array.flags.writeable if isinstance(array, np.ndarray) else isinstance(array, JoinedBytes)


# Reading.


def mapped(file: BinaryIO) -> tuple[dict[str, str], dict[str, Array]]:
    """A file's metadata, and its arrays as unchecked views that must never be written to."""
    options: dict[str, Any] = {"trackfd": False} if os.name == "posix" else {}
    memory = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, **options), np.uint8)
    # Numba would compile each kernel again for an array that is marked as read-only.
    interface = memory.__array_interface__ | {"data": (address_of(memory), False)}
    data = np.asarray(types.SimpleNamespace(__array_interface__=interface, memory=memory))
    at = 8 + int.from_bytes(data[:8].tobytes(), "little")
    require(at <= min(len(data), 8 + _MOST_HEADER_BYTES), "its header is longer than it is")
    entries, first, arrays = json.loads(data[8:at].tobytes()), at, {}
    metadata = entries.pop(_METADATA, {})
    require(all(isinstance(value, str) for value in metadata.values()), "its metadata is not text")
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape = _DTYPES[entry["dtype"]], [int(length) for length in entry["shape"]]
        end = at + math.prod(shape) * dtype.itemsize
        require(entry["data_offsets"] == [at - first, end - first] and at <= end <= len(data), "an array is cut")
        arrays[name], at = data[at:end].view(dtype).reshape(shape), end
    require(at == len(data), "it is longer than its arrays")
    return metadata, arrays


class StoredArray:
    """An array from outside, each block of which is checked when it is first asked for.

    :param checksums: None if it has been checked already.
    """

    def __init__(self, array: Array, checksums: Array | None = None) -> None:
        self.unchecked, self._checksums = array, checksums
        self._bytes = bytes_of(array)
        self._is_checked = bytearray(0 if checksums is None else len(checksums))

    def bytes(self, start: int, stop: int) -> Array:
        """A view of some of its bytes."""
        for block in range(start // BLOCK_BYTES, min(-(-stop // BLOCK_BYTES), len(self._is_checked))):
            if self._checksums is not None and not self._is_checked[block]:
                checksum = zlib.crc32(self._bytes[block * BLOCK_BYTES :][:BLOCK_BYTES].data)
                require(checksum == self._checksums[block], "its checksum does not match")
                self._is_checked[block] = True
        return self._bytes[start:stop]

    def view(self) -> Array:
        self.bytes(0, len(self._bytes))
        return self.unchecked


def with_checksums(arrays: Mapping[str, Array]) -> dict[str, StoredArray]:
    others = {name: array for name, array in arrays.items() if name != CHECKSUMS}
    return {name: StoredArray(others[name], own) for name, own in _shares(arrays[CHECKSUMS].copy(), others).items()}


def as_stored(array: Array | StoredArray) -> StoredArray:
    return array if isinstance(array, StoredArray) else StoredArray(array)


def viewed(state: Any) -> Any:
    """A tree with each stored array as a checked view."""
    return _converted(state, lambda leaf: leaf.view() if isinstance(leaf, StoredArray) else leaf)


def copied(state: Any) -> Any:
    """A tree with every kind of array as a new, plain one."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, StreamedArray):
            return leaf.read(0, leaf.shape[0])
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return _converted(viewed(state), copy)


def _converted(node: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(node, dict):
        return {key: _converted(value, convert) for key, value in node.items()}
    if type(node) in (list, tuple):
        return type(node)(_converted(item, convert) for item in node)
    return convert(node)
