"""The messages between an actor and a learner, and their limits. ``docs/remote.md`` describes the exchange."""

import enum
import itertools
import json
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import zstandard

from ..arrays import State
from ..checks import parsing, require
from ..storage import files

VERSION = 1
MAX_CLIP_STEPS = 4096
MAX_OBSERVATION_BYTES = 8 << 20
MAX_UNCONFIRMED_CLIPS = 8  # That an actor without a deadline has sent.
MAX_OPEN_CLIPS = 256  # Whose deadline has not passed.
MAX_TEXT = 1000


class Kind(enum.IntEnum):
    ACK = 0  # u32: the bytes of all other frames received so far, modulo 2**32.
    BYE = 1  # JSON: the reason, and a verdict of "retry", "refused" or "finished".
    # From the actor:
    HELLO = 2  # JSON; see ``greeting``.
    EXACT = 3  # A NUMBER, then a clip as ``ExactEncoder`` codes it.
    LAYER = 4  # A NUMBER, then the next bytes of that clip's progressive form.
    END = 5  # A NUMBER and an ``Outcome``.
    REPORT = 6  # See ``Report``.
    # From the learner:
    STATUS = 7  # f32: the rate of exploration. The first one is the welcome.
    STORED = 8  # The NUMBER of the newest clip that is in the buffer.
    WEIGHTS = 9
    CODEC = 10


class Outcome(enum.IntEnum):
    DROPPED = 0
    PROGRESSIVE = 1
    EXACT = 2


NUMBER, END, STATUS = struct.Struct("<I"), struct.Struct("<IB"), struct.Struct("<f")

# The most bytes that a message of each kind may have, also when decompressed. Other kinds are refused.
BEFORE_HELLO = {Kind.HELLO: 16 << 10}
TO_LEARNER = {Kind.EXACT: 128 << 20, Kind.LAYER: 32 << 10, Kind.END: END.size, Kind.REPORT: 16 << 10}
TO_ACTOR = {Kind.STATUS: STATUS.size, Kind.STORED: NUMBER.size, Kind.WEIGHTS: 512 << 20, Kind.CODEC: 16 << 20}

_MAX_BLOBS = 1 << 12


def compress(blobs: Sequence[bytes], level: int = 6) -> bytes:
    """One zstd frame with the blobs' number and sizes, as u32, and then the blobs."""
    sizes = np.array([len(blobs), *map(len, blobs)], "<u4").tobytes()
    stream = zstandard.ZstdCompressor(level, write_checksum=True).compressobj(len(sizes) + sum(map(len, blobs)))
    out = [stream.compress(sizes)]
    for blob in blobs:  # A long one gets entropy tables of its own.
        if long := len(blob) > 400:
            out.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
        out.append(stream.compress(blob))
        if long:
            out.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join([*out, stream.flush()])


def decompress(data: bytes, most_bytes: int) -> list[bytes]:
    with parsing():
        require(0 < zstandard.frame_content_size(data) <= most_bytes, f"a message is not within {most_bytes:,} bytes")
        plain = zstandard.ZstdDecompressor().decompress(data)
        (count,) = NUMBER.unpack_from(plain)
        require(count <= _MAX_BLOBS, "a message has too many parts")
        ends = np.cumsum([4 + 4 * count, *np.frombuffer(plain, "<u4", count, 4).tolist()]).tolist()
    require(ends[-1] == len(plain), "the parts of a message do not add up")
    return [plain[start:end] for start, end in itertools.pairwise(ends)]


def pack_state(kind: str, state: State) -> bytes:
    packed = files.pack(kind, state)
    return compress([json.dumps(packed["metadata"]).encode(), safetensors.numpy.save(packed["arrays"])], level=19)


@contextmanager
def unpacking_state(kind: str, data: bytes, most_bytes: int) -> Iterator[State]:
    with parsing():
        metadata, arrays = decompress(data, most_bytes)
        with files.unpacking(
            kind, {"metadata": json.loads(metadata), "arrays": safetensors.numpy.load(arrays)}
        ) as state:
            yield state


def pack_json(**entries: Any) -> bytes:
    return json.dumps(entries).encode()
