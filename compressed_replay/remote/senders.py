"""Which bytes an actor sends next. All of it runs on the network thread."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ..checks import require
from ..storage.clip import Clip
from ..storage.schema import Schema
from .channel import Channel, Outgoing
from .exact import ExactEncoder
from .layers import LayerEncoder
from .protocol import END, MAX_OPEN_CLIPS, MAX_UNCONFIRMED_CLIPS, NUMBER, Kind, Outcome
from .report import Report

EXACT_SHARE = 0.1  # Of the bytes beyond first channels: fresh exact frames let the learner refresh the codec.
_MAX_OPEN_BYTES = 256 << 20


class Sender(ABC):
    """Holds clips from when they are cut until they are settled, across connections.

    :param on_settled: called with the number of clips that need no more work.
    """

    def __init__(self, schema: Schema, on_settled: Callable[[int], None]) -> None:
        self._schema, self._on_settled = schema, on_settled
        self._n_clips = 0
        self.report = Report()  # Since it was last sent.
        self.codec: LayerEncoder | None = None
        self._exact, self._message = ExactEncoder(schema), Outgoing(Kind.EXACT, b"")

    def disconnect(self) -> None:
        self.codec, self._exact, self._message = None, ExactEncoder(self._schema), Outgoing(Kind.EXACT, b"")

    def _next_number(self) -> int:
        self._n_clips += 1
        return self._n_clips

    def _start_exact(self, number: int, clip: Clip) -> None:
        self._message = Outgoing(Kind.EXACT, NUMBER.pack(number) + self._exact.encode(clip))

    @abstractmethod
    def offer(self, clip: Clip, cut_at: float) -> None: ...

    @abstractmethod
    def send(self, channel: Channel, size: int) -> bool:
        """As ``Channel.on_room``."""

    @abstractmethod
    def confirm(self, number: int) -> None: ...

    def expire(self, channel: Channel | None) -> float | None:
        """Do what is due. Return when to call again, if ever."""
        return None


class PatientSender(Sender):
    """Sends every clip exactly and in order, and again after a reconnection unless the learner has stored it."""

    def __init__(self, schema: Schema, on_settled: Callable[[int], None]) -> None:
        super().__init__(schema, on_settled)
        self._clips: deque[tuple[int, Clip]] = deque()
        self._n_begun = 0

    def disconnect(self) -> None:
        super().disconnect()
        self._n_begun = 0

    def offer(self, clip: Clip, cut_at: float) -> None:
        self._clips.append((self._next_number(), clip))

    def send(self, channel: Channel, size: int) -> bool:
        if self._message.done:
            if self._n_begun == min(len(self._clips), MAX_UNCONFIRMED_CLIPS):
                return False
            self._start_exact(*self._clips[self._n_begun])
            self._n_begun += 1
        channel.send_piece(self._message, size)
        return True

    def confirm(self, number: int) -> None:
        require(self._n_begun and number == self._clips[0][0], "a clip was confirmed out of turn")
        self._clips.popleft()
        self._n_begun -= 1
        self._on_settled(1)


@dataclass(eq=False)
class _Job:
    number: int
    clip: Clip
    due: float
    data: bytes = b""  # Its progressive form,
    ends: list[int] = field(default_factory=list)  # where each channel ends in that,
    sent: int = 0  # and how much has left.
    tried_exact: bool = False
    usable_at: float | None = None  # When the learner acknowledged a first channel or the exact codes.

    @property
    def n_channels_sent(self) -> int:
        return sum(end <= self.sent for end in self.ends)


class DeadlineSender(Sender):
    """Sends the first channel of every open clip, then the second of each, and so on; then exact codes.

    While exact codes keep leaving within half the deadline, they go first and the channels are never
    made. An exact message that has begun is always finished, since later ones build on its words:
    past its deadline it takes a small share of the link, and serves only to fit the codec.
    """

    def __init__(self, schema: Schema, on_settled: Callable[[int], None], deadline: float) -> None:
        super().__init__(schema, on_settled)
        self._deadline = deadline
        self._open: list[_Job] = []
        self._unacknowledged: set[_Job] = set()  # Closed, but the learner may not know.
        self._exact_job: _Job | None = None  # That the exact message under way can still deliver.
        self._exact_credit = 0.0
        self._roomy, self._overloaded = True, False

    def disconnect(self) -> None:
        super().disconnect()
        lost = self._unacknowledged | ({self._exact_job} - {None, *self._open})
        self._open = [_Job(job.number, job.clip, job.due) for job in self._open]
        self._unacknowledged, self._exact_job = set(), None
        self._count_dropped(len(lost))

    def offer(self, clip: Clip, cut_at: float) -> None:
        self._open.append(_Job(self._next_number(), clip, cut_at + self._deadline))
        most = min(MAX_OPEN_CLIPS - 1, max(_MAX_OPEN_BYTES // clip.frames[0].nbytes, 1))
        for job in self._open[:-most]:
            job.due = min(job.due, cut_at)

    def confirm(self, number: int) -> None:
        require(False, "clips with a deadline are not confirmed")

    def expire(self, channel: Channel | None) -> float | None:
        now = time.monotonic()
        while self._open and self._open[0].due <= now:
            job = self._open[0]
            self._overloaded |= not job.n_channels_sent
            if job.n_channels_sent or job is not self._exact_job:
                self._close(channel, job, Outcome.PROGRESSIVE if job.n_channels_sent else Outcome.DROPPED)
            else:  # Late is better than never, when its bytes must go anyway.
                self._open.remove(job)
                self._roomy = False
        if not self._open:
            return None
        halfway = self._open[0].due - self._deadline / 2
        self._roomy &= now < halfway
        return halfway if self._roomy else self._open[0].due

    def send(self, channel: Channel, size: int) -> bool:
        self.expire(channel)
        job = None if self._roomy else self._neediest()
        urgent = job is not None and not job.n_channels_sent
        self._overloaded &= urgent
        if not urgent and (job is None or self._exact_credit > 0) and self._send_exact(channel, size):
            return True
        if job is None:
            return False
        piece = job.data[job.sent : min(job.sent + size, job.ends[job.n_channels_sent])]
        channel.send(Kind.LAYER, NUMBER.pack(job.number) + piece)
        job.sent += len(piece)
        if not urgent:
            self._exact_credit = min(self._exact_credit + EXACT_SHARE * len(piece), size)
        elif job.n_channels_sent:
            self._time_arrival(channel, job)
        return True

    def _neediest(self) -> _Job | None:
        """The job whose next channel is the earliest."""
        codec = self.codec
        jobs = [
            job
            for job in self._open
            if job.sent < len(job.data) or (not job.data and codec and job.clip.layouts[0] == codec.layout)
        ]
        # A link that cannot carry every first channel would finish none if it always took the oldest.
        order = reversed(jobs) if self._overloaded else jobs
        job = min(order, key=lambda job: (job.n_channels_sent, not job.sent), default=None)
        if job and codec and not job.data:
            job.data, job.ends = codec.encode(job.clip)
        return job

    def _send_exact(self, channel: Channel, size: int) -> bool:
        if self._message.done:
            untried = [job for job in self._open if not job.tried_exact]
            if not untried:
                return False
            self._exact_job = first = untried[0 if self._roomy else -1]
            first.tried_exact = True
            self._start_exact(first.number, first.clip)
        self._exact_credit = max(self._exact_credit - channel.send_piece(self._message, size), -size)
        if self._message.done and (job := self._exact_job):
            self._time_arrival(channel, job)
            self._close(channel, job, Outcome.EXACT)
            self._roomy |= time.monotonic() < job.due - self._deadline / 2
        return True

    def _time_arrival(self, channel: Channel, job: _Job) -> None:
        def arrived() -> None:
            job.usable_at = job.usable_at or time.monotonic()

        channel.when_received(arrived)

    def _close(self, channel: Channel | None, job: _Job, outcome: Outcome) -> None:
        self._open = [other for other in self._open if other is not job]
        self._exact_job = None if job is self._exact_job else self._exact_job
        if channel and (job.sent or outcome == Outcome.EXACT):
            channel.send(Kind.END, END.pack(job.number, outcome))
        if channel is None or outcome == Outcome.DROPPED:
            self._count_dropped(1)
            return

        def count() -> None:
            lateness = max((job.usable_at or job.due) - job.due, 0)
            self.report.add(Report(on_time=int(not lateness), late=int(lateness > 0), lateness=lateness))
            self._unacknowledged.remove(job)
            self._on_settled(1)

        self._unacknowledged.add(job)
        channel.when_received(count)

    def _count_dropped(self, count: int) -> None:
        self.report.dropped += count
        self._on_settled(count)
