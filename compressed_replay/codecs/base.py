"""What every codec offers. The rest of the package knows codecs only by these classes."""

import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from ..arrays import Array, State
from ..checks import require
from ..kernels import tracks
from ..kernels.memory import address_of
from .layout import Layout

Track = Any  # Bytes, or a uint8 array.

GROWTH_PARTS = 4
_HEADER = struct.Struct("<4q")


class CodecFullError(Exception):
    """A codec that learns cannot take a frame's new words."""


def n_frames(track: Track) -> int:
    return _HEADER.unpack_from(track)[1]


def check_track(track: Track) -> None:
    """Check the header of a track from outside. Decoders check the rest as they read."""
    require(len(track) >= tracks.HEADER_BYTES, "a track has no header")
    size, count, n_groups, end_bit = _HEADER.unpack_from(track)
    used = (end_bit + 7) // 8 + tracks.PADDING_BYTES + tracks.GROUP_BYTES * n_groups
    sound = size == len(track) >= used and min(count, n_groups, end_bit - 8 * tracks.HEADER_BYTES) >= 0
    require(sound, "a track's header does not fit its size")


class DeviceDecoder(Protocol):
    """Decodes one codec's frames on one GPU."""

    def stage(self, requests: Array, parcel: Any, faults: Any) -> tuple[Callable[[], Any], Array]:
        """Put into a ``Parcel`` what some requests for single frames need.

        :param faults: an int32 tensor that the kernels set to 1 if the codes are bad.
        :return: a call that, once the parcel is sent, gives a uint8 tensor of frames; and each request's row in that.
        """


class Codec(ABC):
    """Reads tracks of frames of ``frame_bytes`` bytes. Any number of tracks share one codec."""

    kind: ClassVar[str]  # Its name in saved files.
    exact: ClassVar[bool] = True
    learns: ClassVar[bool] = False  # Whether it grows by words that its tracks share, and that outlive them.
    slow: ClassVar[bool] = False  # Whether reading a frame takes many times as long as copying it.
    overwritable: ClassVar[bool] = False  # Whether its tracks are plain frames that no two steps share.
    thread_bytes: ClassVar[int] = 2 << 20  # Of frames, that take long enough to be worth waking a thread for.
    decodes_on_gpu: ClassVar[bool] = False
    leeway: ClassVar[float] = 1.0  # The multiple of the smallest codec's bytes that its speed is worth.
    frame_bytes: int

    @abstractmethod
    def read(self, requests: Array, out: Array) -> None:
        """Serve ``requests`` (see ``kernels.tracks``) into ``out``, uint8 (slots, depth, frame_bytes)."""

    @abstractmethod
    def state(self) -> State: ...

    @classmethod
    @abstractmethod
    def from_state(cls, layout: Layout, state: State) -> Self: ...

    @classmethod
    def for_reading(cls, layout: Layout, state: State) -> Self:
        """One that need not write, and may keep the state's arrays in place of copies. It never changes them."""
        return cls.from_state(layout, state)

    def sizes(self) -> Counter[str]:
        """The bytes it holds, by the names that ``stats()`` reports."""
        return Counter()

    def frames_by_level(self, track: Track) -> Sequence[int]:
        """How many frames of a track are exact, at the first neural level, and so on. Empty if they have no level."""
        return (n_frames(track),)

    def decode(self, track: Track, first: int = 0, count: int | None = None) -> Array:
        """Some frames of one track, by default all, as a new uint8 (count, frame_bytes)."""
        request = np.zeros((1, tracks.REQUEST_COLUMNS), np.int64)
        request[0, [tracks.ADDRESS, tracks.FIRST]] = address_of(track), first
        out = np.empty((1, n_frames(track) - first if count is None else count, self.frame_bytes), np.uint8)
        self.read(request, out)
        return out[0]

    def device_decoder(self) -> DeviceDecoder:
        """A new one, if it ``decodes_on_gpu``. This imports Triton."""
        raise NotImplementedError

    # An exact codec also writes.

    @classmethod
    def choices(cls, layout: Layout) -> list[Self]:
        """A new codec for each of its settings that suits such frames."""
        return []

    def rate(self, frames: Array) -> float:
        """The bytes a frame that it would take for a stream like these consecutive frames."""
        return len(self.encode(frames)) / len(frames)

    @property
    def writable(self) -> bool:
        return self.exact

    def writer(self, n_streams: int) -> Writer:
        raise NotImplementedError

    def encode(self, frames: Array) -> Array:
        """A track that is meant to be read whole. It may be smaller than a writer's, as one long group."""
        writer, streams = self.writer(1), np.zeros(len(frames), np.int64)
        writer.append(frames[:1], streams[:1])
        writer.prolong_groups()
        writer.append(frames[1:], streams[1:])
        return writer.finish()

    @property
    def wire_number(self) -> int | None:
        """The byte that names it and its setting to a remote learner, if it can be sent."""
        return None

    # A codec that learns also has these.

    n_written = 0  # Frames, to tell how much of what it served is gone,
    track_bytes = 0  # and the bytes of their finished tracks.

    def seal(self) -> None:  # noqa: B027
        """Give up learning and writing, and the memory that they need."""

    def take_new_bytes(self) -> int:
        """What it has grown by since the last call."""
        return 0

    def take_growth(self) -> list[bytes]:
        """What it has learned since the last call, for a copy elsewhere to ``grow`` by."""
        return [b""] * GROWTH_PARTS

    def grow(self, growth: Sequence[bytes]) -> None:  # noqa: B027
        """Follow another codec by its growth, which may come from anywhere. Others may read meanwhile."""


class Writer(ABC):
    """Appends frames to one track for each stream.

    ``tracks`` is replaced when it grows. Whenever an append is interrupted, the frames of earlier
    appends stay readable.
    """

    max_threads: int | None = 1  # As for ``kernels.threads.count``.

    def __init__(self, n_streams: int) -> None:
        self.tracks = empty_tracks(n_streams, 256)

    def append(self, frames: Array, streams: Array) -> bool:
        """Append uint8 ``frames[i]`` to track ``streams[i]``. Return whether its size is worth a new look."""
        done, grew, before = 0, False, self.tracks
        while (done := self._write(frames, streams, done)) < len(streams):
            self._make_room(frames.shape[1])
            grew = True
        return grew or self.tracks is not before

    @abstractmethod
    def _write(self, frames: Array, streams: Array, start: int) -> int:
        """Append from ``start`` on. Return the first frame for which there was no room."""

    def memory(self) -> list[Array]:
        """What it remembers beside its tracks, to be saved and filled in again."""
        return []

    def check(self) -> None:  # noqa: B027
        """Check all that writing trusts, once the tracks and the memory have come from outside."""

    def prolong_groups(self) -> None:  # noqa: B027
        """Let no group end, where the codec allows that."""

    def _make_room(self, n_bytes: int) -> None:
        size = self.tracks.shape[1]
        needed = int(self._used_bytes().max()) + n_bytes + 2 * tracks.PADDING_BYTES
        self.reserve(max(needed, size + size // 4 + 1024))

    def reserve(self, size: int) -> None:
        """Make every track at least this long."""
        if size > self.tracks.shape[1]:
            larger = np.zeros((len(self.tracks), size + 7 & ~7), np.uint8)
            tracks.copy_tracks(self.tracks, np.arange(len(larger)), np.full(len(larger), larger.shape[1]), larger)
            self.tracks = larger

    def reuse(self, old_tracks: Array) -> None:
        """Start in the memory of other tracks. For thousands of streams, new memory costs more than filling it."""
        self.tracks = _emptied(old_tracks)

    def finished_sizes(self) -> Array:
        """End the tracks, which take no more frames after this. Return each one's size without its free room."""
        return finished_sizes(self.tracks)

    def finish(self, streams: Array | None = None, sizes: Array | None = None) -> Array:
        """Copies of some streams' tracks, by default all, one after another. ``sizes`` are their finished ones."""
        if streams is None or sizes is None:
            streams, sizes = np.arange(len(self.tracks)), self.finished_sizes()
        out = np.empty(sizes.sum(), np.uint8)
        tracks.copy_tracks(self.tracks, streams, sizes, out)
        return out

    def coded_bytes(self) -> Array:
        """For each stream, the bytes of the frames that have their final form."""
        return self._used_bytes()

    def _used_bytes(self) -> Array:
        return header_entries(self.tracks, tracks.END_BIT) // 8

    @property
    def nbytes(self) -> int:
        return self.tracks.nbytes


def empty_tracks(count: int, size: int) -> Array:
    return _emptied(np.zeros((count, size + 7 & ~7), np.uint8))


def _emptied(out: Array) -> Array:
    out.view(np.int64)[:, :4] = out.shape[1], 0, 0, 8 * tracks.HEADER_BYTES
    return out


def header_entries(open_tracks: Array, offset: int) -> Array:
    return open_tracks.view(np.int64)[:, offset // 8]


def finished_sizes(open_tracks: Array) -> Array:
    code_bytes = (header_entries(open_tracks, tracks.END_BIT) + 7) // 8
    return code_bytes + tracks.PADDING_BYTES + tracks.GROUP_BYTES * header_entries(open_tracks, tracks.N_GROUPS)
