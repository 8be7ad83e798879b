"""Put received clips into a buffer, each at most once."""

from collections import Counter, deque

import numpy as np

from ..checks import require
from ..codecs.pnc.decoder import track_of
from ..sb3.buffer import CompressedReplayBuffer
from ..sb3.signature import END_FIELDS
from ..storage.clip import Clip, CodedClip, joined
from ..storage.pages import Format
from ..storage.schema import Schema
from . import records
from .layers import ReceivedClip

MAX_SOURCES = 1 << 16
_MOST_SEGMENT_STEPS = 2048


class Intake:
    """Exact clips are recoded into the buffer's own codebook. Progressive ones are kept as they came.

    ``backlog`` has the records of the transitions that it has made available for sampling, until they are taken.
    """

    def __init__(self, buffer: CompressedReplayBuffer, keeps_backlog: bool = False) -> None:
        self._buffer, self.schema = buffer, Schema(buffer.replay.fields, END_FIELDS)
        self._pending: dict[Format, list[ReceivedClip]] = {}
        self.counts = Counter[str]()
        self.backlog: deque[np.void] = deque(maxlen=None if keeps_backlog else 0)

    def add_exact(self, clip: Clip, source: str | None = None, number: int = 0) -> None:
        """:param source: who may send this clip again. What it has sent is saved with the buffer."""
        self._check(clip)
        last_clips = self._buffer.last_clips
        with self._buffer.replay.lock:
            if source is not None:
                if number <= last_clips.get(source, -1):
                    return
                # Noted first: Ctrl-C in between may lose a clip, but cannot double one.
                last_clips.pop(source, None)
                last_clips[source] = number
                if len(last_clips) > MAX_SOURCES:
                    del last_clips[next(iter(last_clips))]
            self._store(clip)
        self.counts.update(clips_exact=1)

    def add_progressive(self, clip: ReceivedClip) -> None:
        """Clips wait until they make up 1/256 of the buffer, since each segment has a fixed cost."""
        self._check(clip)
        self._pending.setdefault(clip.format, []).append(clip)
        self.counts.update(clips_progressive=1, channels=clip.n_channels)
        n_waiting = sum(len(each.records) for clips in self._pending.values() for each in clips)
        if n_waiting >= min(self._buffer.size() // 256, _MOST_SEGMENT_STEPS):
            self.flush()

    def flush(self) -> None:
        while self._pending:
            format_, clips = self._pending.popitem()
            parts, track = [(clip.records, clip.n_frames) for clip in clips], track_of([clip.data for clip in clips])
            self._store(joined(self.schema, parts, (format_, track)))

    def _store(self, clip: Clip | CodedClip) -> None:
        columns = self.schema.structured(clip.records)
        if not self._buffer.handle_timeout_termination:  # What marks a clip's last step has no done, and stays.
            columns["timeouts"][columns["dones"] != 0] = 0
        self._buffer.replay.add_clip(clip)
        self.backlog.extend(columns)
        self.counts.update(transitions=len(columns))

    def _check(self, clip: Clip | ReceivedClip) -> None:
        fault = records.fault_of(self.schema, clip.records, self._buffer.action_space)
        require(fault is None, str(fault))
