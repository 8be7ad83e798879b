"""What only an actor can know, and tells the learner every second or so."""

import math
import struct
from dataclasses import dataclass, field

from ..checks import require

_COUNTS, _EPISODE = struct.Struct("<3If"), struct.Struct("<fI")
MAX_EPISODES = 1000


@dataclass
class Report:
    """Counts of clips with a deadline, and the return and length of each episode that has ended."""

    on_time: int = 0
    late: int = 0
    dropped: int = 0
    lateness: float = 0  # In seconds, summed over the late ones.
    episodes: list[tuple[float, int]] = field(default_factory=list)

    def add(self, other: Report) -> None:
        self.on_time, self.late = self.on_time + other.on_time, self.late + other.late
        self.dropped, self.lateness = self.dropped + other.dropped, self.lateness + other.lateness
        self.episodes = (self.episodes + other.episodes)[-MAX_EPISODES:]

    def pack(self) -> bytes:
        counts = _COUNTS.pack(self.on_time, self.late, self.dropped, self.lateness)
        return counts + b"".join(_EPISODE.pack(*episode) for episode in self.episodes)

    @classmethod
    def unpack(cls, data: bytes) -> Report:
        on_time, late, dropped, lateness = _COUNTS.unpack_from(data)
        require(math.isfinite(lateness), "a lateness is not a number")
        return cls(on_time, late, dropped, lateness, list(_EPISODE.iter_unpack(data[_COUNTS.size :])))
