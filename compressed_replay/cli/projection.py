"""From the first steps of a stream to the size of a full buffer.

Scaling ``nbytes`` up would overstate it several times: open segments and models are fixed costs, and
a codebook grows ever more slowly while the codes that name its words get shorter. So each part is
projected by itself. ``docs/results/estimate.md`` gives the error.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..codecs.base import Codec
from ..policy.contest import LEAST_GAIN, CodebookLife
from ..policy.recodings import TABLE_HANDICAP
from ..replay import Replay
from ..sb3.buffer import CompressedReplayBuffer

# Powers of a codebook's age, fitted to ten Atari games: of its size, and of its codes' mean size.
_CODEBOOK_GROWTH, _CODES_GROWTH = 0.5, -0.07
LEAST_STEPS = 2000  # With fewer, neither a codebook's growth nor a model's gain shows yet.
_MARGIN = 1.25  # About how far off a ratio of two projections may be.


class Trend(NamedTuple):
    """How a store of one stream has been growing. Rates are in bytes a step."""

    n_steps: int
    nbytes: int
    model_bytes: int
    codebook_bytes: float  # Of those that are still growing.
    tile_rate: float
    steady_rate: float  # Of all other codes, and of records.

    @classmethod
    def of(cls, replay: Replay) -> Trend:
        """From the later half of its steps. This flushes it."""
        open_bytes = replay.stats()["open_groups_bytes"]
        replay.flush()
        recent = [page for page in replay.pages if page.opened_at + page.duration > replay.n_added // 2]
        n_recent, steady_bytes, tile_bytes = sum(page.n_steps for page in recent), 0, 0
        steps_served: Counter[Codec] = Counter()
        for page in recent:
            steady_bytes += len(page.records) + page.overhead_bytes
            for format_, tracks in zip(page.formats, page.tracks, strict=True):
                if format_.codec.learns:
                    tile_bytes += len(tracks)
                    steps_served[format_.codec] += page.n_steps
                else:
                    steady_bytes += len(tracks)
        # A codebook goes on growing only as far as recent frames have stayed with it.
        growing = sum(codebook.sizes().total() * steps for codebook, steps in steps_served.items())
        rates = growing / n_recent, tile_bytes / n_recent, steady_bytes / n_recent
        return cls(replay.n_added, replay.nbytes + open_bytes, replay.stats()["model_bytes"], *rates)

    def nbytes_at(self, n_steps: int) -> float:
        age = n_steps / self.n_steps
        rate = self.steady_rate + self.tile_rate * age**_CODES_GROWTH
        return self.nbytes + rate * (n_steps - self.n_steps) + self.codebook_bytes * (age**_CODEBOOK_GROWTH - 1)


class Projection(NamedTuple):
    name: str
    nbytes: float | None  # When the buffer is first full, unless there is too little evidence.
    note: str = ""


class Projector:
    """Fills an exact buffer, and lossy ones for each bound that suits the observations, from one env."""

    def __init__(self, buffer_size: int, observation_space: Any, action_space: Any, bounds: Sequence[float]) -> None:
        arguments = buffer_size, observation_space, action_space
        self._exact = CompressedReplayBuffer(*arguments, "cpu")
        self._lossy: dict[str, list[CompressedReplayBuffer]] = {}  # With a model, and with rounding alone.
        self.refusals: list[str] = []  # Why bounds were left out.
        for bound in bounds:
            try:
                # Left to itself, a buffer would still be giving its young codebook time to prove itself.
                forced = {"force": True}, {"force": True, "levels": 0}
                buffers = [CompressedReplayBuffer(*arguments, "cpu", max_error=bound, aqm=aqm) for aqm in forced]
            except ValueError as error:
                self.refusals.append(str(error))
                continue
            if len(buffers[0].stats()["frames_by_level"]) == 1:
                self.refusals.append("These observations hold no images, so max_error would change nothing.")
                break
            self._lossy[f"max_error={bound:g}"] = buffers

    @property
    def n_steps(self) -> int:
        return self._exact.size()

    def add(self, *transition: Any) -> None:
        for buffer in itertools.chain([self._exact], *self._lossy.values()):
            buffer.add(*transition)

    def projections(self) -> list[Projection]:
        """SB3's buffer, the exact one, then the lossy ones. Call it once, after the last ``add``."""
        size, exact = self._exact.buffer_size, Trend.of(self._exact.replay)
        plain_bytes = sum(field.nbytes for field in self._exact.replay.fields.values())
        rows = [Projection("SB3", plain_bytes * size), Projection("exact", exact.nbytes_at(size))]
        return rows + [self._lossy_projection(name, exact) for name in self._lossy]

    def _lossy_projection(self, name: str, exact: Trend) -> Projection:
        size = self._exact.buffer_size
        if self.n_steps < min(LEAST_STEPS, size):
            return Projection(name, None, f"too early to tell: it needs {LEAST_STEPS:,} steps")
        neural, rounded = (Trend.of(buffer.replay) for buffer in self._lossy[name])
        lossy = neural if TABLE_HANDICAP * neural.steady_rate < rounded.steady_rate else rounded
        mature = max(CodebookLife.of(size, None).frames, self.n_steps)  # The age at which a store weighs loss.
        ratio = (lossy.nbytes_at(mature) - lossy.model_bytes) / (LEAST_GAIN * exact.nbytes_at(mature))
        if ratio < 1 / _MARGIN:
            return Projection(name, lossy.nbytes_at(size))
        if ratio > _MARGIN:
            return Projection(name, exact.nbytes_at(size), "saves too little: stays exact")
        return Projection(name, max(lossy.nbytes_at(size), exact.nbytes_at(size)), "too close to call: may stay exact")
