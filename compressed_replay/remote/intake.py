"""Put received clips into a buffer, each at most once."""

from collections import Counter

from ..codecs.base import require
from ..codecs.pnc.decoder import track_of
from ..sb3.buffer import CompressedReplayBuffer
from ..storage.clip import Clip, joined
from ..storage.segment import Format
from . import records
from .layers import ReceivedClip

MAX_SOURCES = 1 << 16
_MOST_SEGMENT_STEPS = 2048


class Intake:
    """Exact clips are recoded into the buffer's own codebook. Progressive ones are kept as they came.

    Each method returns the number of transitions that it made available for sampling.
    """

    def __init__(self, buffer: CompressedReplayBuffer) -> None:
        self._buffer, self._store = buffer, buffer._store
        self._pending: dict[Format, list[ReceivedClip]] = {}
        self.counts = Counter[str]()

    def add_exact(self, clip: Clip, source: str | None = None, number: int = 0) -> int:
        """:param source: who may send this clip again. What it has sent is saved with the buffer."""
        self._check(clip)
        store = self._store
        with store.lock:
            if source is not None:
                if number <= store.last_clips.get(source, -1):
                    return 0
                # Noted first: Ctrl-C in between may lose a clip, but cannot double one.
                store.last_clips.pop(source, None)
                store.last_clips[source] = number
                if len(store.last_clips) > MAX_SOURCES:
                    del store.last_clips[next(iter(store.last_clips))]
            store.extend(clip)
        self.counts.update(clips_exact=1, transitions=len(clip.records))
        return len(clip.records)

    def add_progressive(self, clip: ReceivedClip) -> int:
        """Clips wait until they make up 1/256 of the buffer, since each segment has a fixed cost."""
        self._check(clip)
        self._pending.setdefault(clip.format, []).append(clip)
        self.counts.update(clips_progressive=1, channels=clip.n_channels)
        n_waiting = sum(len(each.records) for clips in self._pending.values() for each in clips)
        return self.flush() if n_waiting >= min(self._buffer.size() // 256, _MOST_SEGMENT_STEPS) else 0

    def flush(self) -> int:
        count = 0
        while self._pending:
            format_, clips = self._pending.popitem()
            parts, track = [(clip.records, clip.n_frames) for clip in clips], track_of([clip.data for clip in clips])
            segment = joined(self._store.schema, parts, format_, track)
            with self._store.lock:
                self._store.append(segment)
            count += segment.length
        self.counts.update(transitions=count)
        return count

    def _check(self, clip: Clip | ReceivedClip) -> None:
        fault = records.fault_of(self._store.schema, clip.records, self._buffer.action_space)
        require(fault is None, str(fault))
