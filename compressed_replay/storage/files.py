"""Saved state: named plain arrays and a JSON header, versioned and checksummed, in safetensors files."""

import functools
import hashlib
import io
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import safetensors.numpy

from ..arrays import Array, State
from ..checks import DamagedError, parsing, require
from . import tensors
from .tensors import CHECKSUMS, FileWriter, StoredArray, StreamedArray

FORMAT_VERSION = 4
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
    header, arrays = _split(state)
    whole = {name: each if isinstance(each, np.ndarray) else tensors.copied(each) for name, each in arrays.items()}
    return signed(kind, version, header, whole)


def _split(state: State) -> tuple[str, dict[str, Array | StreamedArray]]:
    """The header, and the arrays that it names."""
    arrays: dict[str, Array | StreamedArray] = {}

    def name_array(array: Any) -> dict[str, str]:
        if not isinstance(array, np.ndarray | StreamedArray):
            raise TypeError(f"Cannot save a {type(array).__name__}.")
        name = str(len(arrays))
        arrays[name] = np.asarray(array, order="C") if isinstance(array, np.ndarray) else array
        return {_ARRAY: name}

    return json.dumps(state, default=name_array), arrays


def signed(kind: str, version: int, header: str, arrays: dict[str, Array]) -> Packed:
    """With checksums. From format 3 on, any part of an array can be checked without reading the rest."""
    arrays = dict(arrays)
    if version >= 3:
        arrays.pop(CHECKSUMS, None)
        checksums = [each for _, array in sorted(arrays.items()) for each in tensors.checksums_of(array)]
        arrays[CHECKSUMS] = np.array(checksums, np.uint32)
    return {"metadata": _metadata(kind, version, header, arrays), "arrays": arrays}


def _metadata(kind: str, version: int, header: str, arrays: Mapping[str, Any]) -> dict[str, str]:
    digest = hashlib.sha256(header.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        if version < 3 or name == CHECKSUMS:
            digest.update(tensors.bytes_of(array).data)
    return {"kind": kind, "version": str(version), "header": header, "sha256": digest.hexdigest()}


@contextmanager
def unpacking(kind: str, packed: Packed) -> Iterator[State]:
    """Give the state; while it is being used, a missing or mistyped entry is reported as damage."""
    with unpacking_in_place(kind, packed, check_later=False) as state:
        yield tensors.viewed(state)


@contextmanager
def unpacking_in_place(kind: str, packed: Packed, check_later: bool) -> Iterator[State]:
    """The same, with a ``StoredArray`` for each array."""
    metadata, arrays = packed["metadata"], packed["arrays"]
    if metadata.get("kind") != kind:
        raise ValueError(f"This is not a saved {kind}: it holds {metadata.get('kind', 'something else')}.")
    with parsing(RefusedError):
        if (version := int(metadata["version"])) > FORMAT_VERSION:
            raise RefusedError(
                f"This {kind} was saved in format {version}, newer than this release's "
                f"{FORMAT_VERSION}. Upgrade compressed-replay to load it."
            )
        require(version >= 1, "its format version never existed")
        expected = _metadata(kind, version, metadata["header"], arrays)
        require(metadata["sha256"] == expected["sha256"], "its checksum does not match")
        if version >= 3:
            unused = tensors.with_checksums(arrays)
        else:
            unused = {name: StoredArray(array) for name, array in arrays.items()}
        if not check_later:
            tensors.viewed(unused)
        # Each array serves once, or a small file could fill the memory with copies of one.
        yield json.loads(
            metadata["header"], object_hook=lambda node: unused.pop(node[_ARRAY]) if _ARRAY in node else node
        )


class RefusedError(ValueError):
    """The data is sound, but cannot be loaded here."""


def write(path: StrPath, packed: Packed) -> None:
    """Replace the file at ``path`` whole or not at all."""
    with _writing(path) as file:
        tensors.put(file, 0, safetensors.numpy.save(packed["arrays"], packed["metadata"]))


@contextmanager
def streaming(path: StrPath) -> Iterator[Callable[[str, State], None]]:
    """The same in little memory. Call what this gives with a kind and a state, under the lock that guards the state.

    That call writes what may change. The rest is written when the block ends.
    """
    writers: list[FileWriter] = []

    def begin(kind: str, state: State) -> None:
        header, arrays = _split(state)
        writer = FileWriter(file, arrays, functools.partial(_metadata, kind, FORMAT_VERSION, header))
        writers.append(stack.enter_context(closing(writer)))
        writer.start()

    with _writing(path) as file, ExitStack() as stack:
        yield begin
        writers[0].finish()


@contextmanager
def _writing(path: StrPath) -> Iterator[io.FileIO]:
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Give a file's name.")
    with replacing(target) as partial, partial.open("xb", buffering=0) as file:
        if target.exists():
            shutil.copymode(target, partial)
        yield file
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
    return tensors.copied(mapped(path))


def mapped(path: StrPath) -> Packed:
    """Its arrays are views of the file, which must never be written to."""
    with Path(path).expanduser().open("rb") as file:
        start = file.read(9)
        try:
            with parsing():
                metadata, arrays = tensors.mapped(file)
        except DamagedError as error:
            if start[8:] != b"{" and start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
                raise RefusedError(
                    f"{path} is a pickle, which is not opened here since it could run any code. If you trust it, "
                    "open it with SB3's load_replay_buffer, and call the buffer's save()."
                ) from error
            raise DamagedError(f"{path} is cut short, damaged, or was not written by save().") from error
    return {"metadata": metadata, "arrays": arrays}
