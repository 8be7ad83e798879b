"""Saved state: named plain arrays and a JSON header, versioned and checksummed, in safetensors files."""

import hashlib
import json
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import safetensors
import safetensors.numpy

from ..arrays import Array, State
from ..checks import DamagedError, parsing, require

FORMAT_VERSION = 3
_CHECKSUMS = "checksums"  # From format 3 on, the array that has a CRC-32 of every block of every other array.
_BLOCK_BYTES = 256 << 10
_ARRAY = "$array"
_PARTIAL = ".compressed-replay-partial"
_ABANDONED_SECONDS = 3600

StrPath = str | os.PathLike[str]


class Packed(TypedDict):
    """What a file or a pickle holds."""

    metadata: dict[str, str]
    arrays: dict[str, Array]


def pack(kind: str, state: State, version: int = 1) -> Packed:
    """:param version: the oldest format that has this kind of state."""
    arrays: dict[str, Array] = {}

    def name_array(array: Any) -> dict[str, str]:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"Cannot save a {type(array).__name__}.")
        name = str(len(arrays))
        arrays[name] = np.asarray(array, order="C")
        return {_ARRAY: name}

    return signed(kind, version, json.dumps(state, default=name_array), arrays)


def signed(kind: str, version: int, header: str, arrays: dict[str, Array]) -> Packed:
    """With checksums. From format 3 on, any part of an array can be checked without reading the rest."""
    arrays, digest = dict(arrays), hashlib.sha256(header.encode())
    if version >= 3:
        arrays.pop(_CHECKSUMS, None)
        blocks = [
            _bytes_of(array)[at:][:_BLOCK_BYTES]
            for _, array in sorted(arrays.items())
            for at in range(0, array.nbytes, _BLOCK_BYTES)
        ]
        arrays[_CHECKSUMS] = np.array([zlib.crc32(block) for block in blocks], np.uint32)
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        if version < 3 or name == _CHECKSUMS:
            digest.update(_bytes_of(array))
    metadata = {"kind": kind, "version": str(version), "header": header, "sha256": digest.hexdigest()}
    return {"metadata": metadata, "arrays": arrays}


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


@contextmanager
def unpacking(kind: str, packed: Packed) -> Iterator[State]:
    """Give the state; while it is being used, a missing or mistyped entry is reported as damage."""
    metadata, arrays = packed["metadata"], packed["arrays"]
    if metadata.get("kind") != kind:
        raise ValueError(f"This is not a saved {kind}: it holds {metadata.get('kind', 'something else')}.")
    with parsing(RefusedError):
        if int(metadata["version"]) > FORMAT_VERSION:
            raise RefusedError(
                f"This {kind} was saved in format {metadata['version']}, newer than this release's "
                f"{FORMAT_VERSION}. Upgrade compressed-replay to load it."
            )
        require(int(metadata["version"]) >= 1, "its format version never existed")
        expected = signed(kind, int(metadata["version"]), metadata["header"], arrays)
        same_blocks = np.array_equal(arrays.get(_CHECKSUMS, ()), expected["arrays"].get(_CHECKSUMS, ()))
        require(same_blocks and metadata["sha256"] == expected["metadata"]["sha256"], "its checksum does not match")
        unused = dict(arrays)  # Each serves once, or a small file could fill the memory with copies of one.
        yield json.loads(
            metadata["header"], object_hook=lambda node: unused.pop(node[_ARRAY]) if _ARRAY in node else node
        )


class RefusedError(ValueError):
    """The data is sound, but cannot be loaded here."""


def write(path: StrPath, packed: Packed) -> None:
    """Replace the file at ``path`` whole or not at all."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Give a file's name.")
    with replacing(target) as partial, partial.open("xb") as file:
        if target.exists():
            shutil.copymode(target, partial)
        file.write(safetensors.numpy.save(packed["arrays"], packed["metadata"]))
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of ``path`` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    partial = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}{path.suffix[:16]}")  # Writers choose formats by suffix.
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """Remove what saves left when they were killed."""
    for partial in folder.glob(f".*{_PARTIAL}*"):
        with suppress(OSError):
            if partial.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                partial.unlink()


def read(path: StrPath) -> Packed:
    source = Path(path).expanduser()
    with source.open("rb") as stream:  # Also for Python's own errors about a missing or unreadable file.
        start = stream.read(9)
    try:
        with safetensors.safe_open(source, framework="numpy") as file:
            names = file.keys()
            return {"metadata": file.metadata() or {}, "arrays": {name: file.get_tensor(name) for name in names}}
    except (safetensors.SafetensorError, TypeError) as error:
        if start[8:] != b"{" and start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
            raise RefusedError(
                f"{path} is a pickle, which is not opened here since it could run any code. If you trust it, "
                "open it with SB3's load_replay_buffer, and call the buffer's save()."
            ) from error
        raise DamagedError(f"{path} is cut short, damaged, or was not written by save() ({error}).") from error
