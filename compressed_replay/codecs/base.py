"""What every codec offers: a writer of tracks, and a decoder that any number of tracks share."""

import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import safetensors
import zstandard

from ..arrays import Array
from ..kernels import tracks
from ..kernels.memory import address_of

Track = Any  # Bytes once finished, and a uint8 array while it is written.
State = dict[str, Any]  # A tree of dicts and lists whose leaves are arrays and JSON values.

_HEADER = struct.Struct("<4q")


class DamagedError(ValueError):
    """Saved or received data is not what this library wrote."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise DamagedError(f"The data is damaged: {what}.")


@contextmanager
def parsing(*passed: type[Exception]) -> Iterator[None]:
    """Report as damage whatever malformed data makes a parser raise, but for the ``passed`` errors."""
    passed = (DamagedError, *passed)
    try:
        yield
    except passed:
        raise
    except (
        *(LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError, RecursionError),
        *(struct.error, zstandard.ZstdError, safetensors.SafetensorError),
    ) as error:
        raise DamagedError(f"The data is damaged: {error!r:.200}.") from error


def checked(array: Array, dtype: Any, *shape: int | None) -> Array:
    """A private copy of an array from outside, if it has this dtype and shape. ``None`` is any length."""
    fits = isinstance(array, np.ndarray) and array.dtype == dtype and array.ndim == len(shape)
    fits = fits and all(wanted in (None, length) for wanted, length in zip(shape, array.shape, strict=True))
    require(fits, f"an array is not {np.dtype(dtype)} of shape {shape}")
    return array.copy()


def n_frames(track: Track) -> int:
    return _HEADER.unpack_from(track)[1]


def check_track(track: bytes) -> None:
    """Check the header of a track from outside. Decoders check the rest as they read."""
    require(len(track) >= tracks.HEADER_BYTES, "a track has no header")
    size, count, n_groups, end_bit = _HEADER.unpack_from(track)
    used = (end_bit + 7) // 8 + tracks.PADDING_BYTES + tracks.GROUP_BYTES * n_groups
    sound = size == len(track) >= used and min(count, n_groups, end_bit - 8 * tracks.HEADER_BYTES) >= 0
    require(sound, "a track's header does not fit its size")


class Decoder(ABC):
    """Reads tracks of frames of ``frame_bytes`` bytes."""

    kind: ClassVar[str]  # Its name in saved files.
    frame_bytes: int

    @abstractmethod
    def read(self, requests: Array, segment_tracks: Sequence[Track], out: Array) -> None:
        """Serve ``requests`` (see ``kernels.tracks``) into ``out``, uint8 (slots, depth, frame_bytes)."""

    @abstractmethod
    def state(self) -> State: ...

    @classmethod
    @abstractmethod
    def from_state(cls, shape: tuple[int, ...], dtype: np.dtype[np.generic], state: State) -> Self: ...

    def sizes(self) -> Counter[str]:
        """The bytes it holds, by the names that ``stats()`` reports."""
        return Counter()

    def frames_by_level(self, track: Track) -> Sequence[int]:
        return (n_frames(track),)

    def decode(self, track: Track, first: int, count: int) -> Array:
        """Frames ``first`` to ``first + count`` of one track, as a new uint8 (count, frame_bytes)."""
        request = np.zeros((1, tracks.REQUEST_COLUMNS), np.int64)
        request[0, [tracks.ADDRESS, tracks.FIRST]] = address_of(track), first
        out = np.empty((1, count, self.frame_bytes), np.uint8)
        self.read(request, [track], out)
        return out[0]


class Writer(ABC):
    """Appends frames to one track for each stream.

    ``tracks`` is replaced when it grows. Whenever an append is interrupted, the frames of earlier
    appends stay readable.
    """

    def __init__(self, n_streams: int) -> None:
        self.tracks = empty_tracks(n_streams, 256)

    @abstractmethod
    def append(self, frames: Array, streams: Array) -> bool:
        """Append uint8 ``frames[i]`` to track ``streams[i]``. Return whether its size is worth a new look."""

    def finish(self, stream: int) -> bytes:
        """A copy of a stream's track without its free room."""
        return trimmed(self.tracks[stream])

    def coded_bytes(self) -> Array:
        """For each stream, the bytes of the frames that have their final form."""
        return self._used_bytes()

    def _used_bytes(self) -> Array:
        return self.tracks.view(np.int64)[:, tracks.END_BIT // 8] // 8

    @property
    def nbytes(self) -> int:
        return self.tracks.nbytes

    def _grow(self, wanted: int) -> None:
        size = self.tracks.shape[1]
        needed = int(self._used_bytes().max()) + wanted + 2 * tracks.PADDING_BYTES
        self.reserve(max(needed, size + size // 4 + 1024))

    def reserve(self, size: int) -> None:
        """Make every track at least this long."""
        self.tracks = tracks.resized(self.tracks, max(size + 7 & ~7, self.tracks.shape[1]))


def empty_tracks(count: int, size: int) -> Array:
    out = np.zeros((count, size + 7 & ~7), np.uint8)
    out.view(np.int64)[:, :4] = out.shape[1], 0, 0, 8 * tracks.HEADER_BYTES
    return out


def trimmed(track: Track) -> bytes:
    _, _, n_groups, end_bit = _HEADER.unpack_from(track)
    size = (end_bit + 7) // 8 + tracks.PADDING_BYTES + tracks.GROUP_BYTES * n_groups
    return tracks.resized(track[None], size).tobytes()
