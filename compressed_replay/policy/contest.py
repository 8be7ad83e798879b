"""Whether a neural track saves bytes over an exact one, which is unclear while the exact one shares a codebook."""

import sys
from dataclasses import dataclass
from typing import NamedTuple

from ..storage.pages import Page, Pages

LEAST_GAIN = 0.8  # Of the exact bytes. Above it, loss is not worth having.
_SURE_GAIN = 0.5  # Of an exact track's own bytes, which no later learning would make up.
_RETRY_AFTER_GAIN = 2.5
_MEMORY_FRAMES = 8192
_YOUTH_FRAMES, _LONGEST_FRAMES = 100_000, 1_000_000


class CodebookLife(NamedTuple):
    """At either of these a codebook is about as good as it will get in its store."""

    frames: int
    size: int

    @classmethod
    def of(cls, capacity: int, max_bytes: int | None) -> CodebookLife:
        """Under a budget, the capacity tells nothing of how many frames will be kept."""
        return cls(min(capacity, _YOUTH_FRAMES if max_bytes else _LONGEST_FRAMES), (max_bytes or sys.maxsize) // 2)

    def final_share(self, size: int, n_written: int) -> float:
        """How much of its whole cost a frame a codebook will have left at the end.

        On Atari that cost falls about as the square root of its age, and after its youth as the fifth root.
        """
        youth = min(max(n_written / min(self.frames, _YOUTH_FRAMES), size / self.size), 1.0)
        return youth**0.5 * min(max(n_written, _YOUTH_FRAMES) / self.frames, 1.0) ** 0.2


@dataclass
class Contest:
    """Moving some pages frees no words, and a young codebook always looks costly: judged by its
    youth it would be emptied, start again and never grow old. So it keeps its pages until the neural
    levels beat what it would cost when mature. That verdict stands until the stream turns much simpler.

    Rates are running means of bytes a frame.
    """

    neural_rate: float = 0.0
    track_rate: float = 0.0
    n_frames: int = 0
    winning_rate: float = 0.0  # The neural rate at the verdict, or 0 while there is none.

    def most_bytes(self, page: Page, number: int, pages: Pages) -> int:
        """The most that neural tracks may take to replace a page's exact ones."""
        format_, n_bytes = page.formats[number], len(page.tracks[number])
        if not format_.codec.learns:
            return int(LEAST_GAIN * n_bytes)
        if not self.winning_rate:
            return int(_SURE_GAIN * n_bytes)
        sharers = format_.codec.n_written if format_.codec.writable else pages.live_frames[format_]
        return int(LEAST_GAIN * (n_bytes + format_.codec.sizes().total() * page.n_frames[number] / max(sharers, 1)))

    def score(self, page: Page, number: int, neural_bytes: int, life: CodebookLife) -> bool:
        """Count a page's sizes both ways. Return whether the neural levels have just won."""
        codec, count = page.formats[number].codec, page.n_frames[number]
        if not codec.learns:
            return False
        self.n_frames = min(self.n_frames + count, max(_MEMORY_FRAMES, count))
        self.neural_rate += (neural_bytes - count * self.neural_rate) / self.n_frames
        self.track_rate += (len(page.tracks[number]) - count * self.track_rate) / self.n_frames
        if self.winning_rate:
            if self.neural_rate <= self.winning_rate / _RETRY_AFTER_GAIN:
                self.winning_rate = 0.0  # The stream has turned so much simpler that the two are compared again.
            return False
        size, written = codec.sizes().total(), max(codec.n_written, 1)
        share = life.final_share(size, written) if codec.writable else 1.0
        if self.neural_rate < LEAST_GAIN * (self.track_rate + size / written) * share:
            self.winning_rate = self.neural_rate
        return bool(self.winning_rate)
