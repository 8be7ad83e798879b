"""From the first steps of a stream to the size of a full buffer.

Scaling ``nbytes`` up would overstate it several times: open segments and models are fixed costs, and
a codebook grows ever more slowly while the codes that name its words get shorter. So each part is
projected by itself. ``docs/results/estimate.md`` gives the error.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..codecs.base import Decoder
from ..codecs.tiles.codebook import Codebook
from ..sb3.buffer import CompressedReplayBuffer
from ..storage.contest import LEAST_GAIN, CodebookLife
from ..storage.store import Store

# Powers of a codebook's age, fitted to ten Atari games: of its size, and of its codes' mean size.
_CODEBOOK_GROWTH, _CODES_GROWTH = 0.5, -0.07


class Trend(NamedTuple):
    """How a store of one stream has been growing. Rates are in bytes a step."""

    n_steps: int
    nbytes: int
    model_bytes: int
    codebook_bytes: float  # Of those that are still growing.
    tile_rate: float
    steady_rate: float  # Of all other codes, and of records.

    @classmethod
    def of(cls, store: Store) -> "Trend":
        """From the later half of its steps. This flushes it."""
        open_bytes = store.sizes()["open_groups"]
        store.flush()
        recent = [each for each in store.shelf.segments if each.first_step + each.length > store.n_steps // 2]
        n_recent, steady_bytes, tile_bytes = sum(segment.length for segment in recent), 0, 0
        steps_served: Counter[Decoder] = Counter()
        for segment in recent:
            steady_bytes += len(segment.records) + segment.overhead_bytes
            for format_, track in zip(segment.formats, segment.tracks, strict=True):
                if isinstance(format_.decoder, Codebook):
                    tile_bytes += len(track)
                    steps_served[format_.decoder] += segment.length
                else:
                    steady_bytes += len(track)
        # A codebook goes on growing only as far as recent frames have stayed with it.
        growing = sum(codebook.sizes().total() * steps for codebook, steps in steps_served.items())
        rates = growing / n_recent, tile_bytes / n_recent, steady_bytes / n_recent
        return cls(store.n_steps, store.nbytes + open_bytes, store.sizes()["model"], *rates)

    def nbytes_at(self, n_steps: int) -> float:
        age = n_steps / self.n_steps
        rate = self.steady_rate + self.tile_rate * age**_CODES_GROWTH
        return self.nbytes + rate * (n_steps - self.n_steps) + self.codebook_bytes * (age**_CODEBOOK_GROWTH - 1)


class Projection(NamedTuple):
    name: str
    nbytes: float  # When the buffer is first full.
    note: str = ""


class Projector:
    """Fills an exact buffer, and a lossy one for each bound that suits the observations, from one env."""

    def __init__(self, buffer_size: int, observation_space: Any, action_space: Any, bounds: Sequence[float]) -> None:
        arguments = buffer_size, observation_space, action_space
        self._exact = CompressedReplayBuffer(*arguments, "cpu")
        self._lossy: dict[str, CompressedReplayBuffer] = {}
        self.refusals: list[str] = []  # Why bounds were left out.
        for bound in bounds:
            try:
                # Left to itself, a buffer would still be giving its young codebook time to prove itself.
                buffer = CompressedReplayBuffer(*arguments, "cpu", max_error=bound, aqm={"force": True})
            except ValueError as error:
                self.refusals.append(str(error))
                continue
            if not buffer._store.ladders:
                self.refusals.append("These observations hold no images, so max_error would change nothing.")
                break
            self._lossy[f"max_error={bound:g}"] = buffer

    @property
    def n_steps(self) -> int:
        return self._exact.size()

    def add(self, *transition: Any) -> None:
        for buffer in (self._exact, *self._lossy.values()):
            buffer.add(*transition)

    def projections(self) -> list[Projection]:
        """SB3's buffer, the exact one, then the lossy ones. Call it once, after the last ``add``."""
        size, exact = self._exact.buffer_size, Trend.of(self._exact._store)
        rows = [Projection("SB3", self._exact._plain_bytes * size), Projection("exact", exact.nbytes_at(size))]
        mature = max(CodebookLife.of(size, None).frames, self.n_steps)  # The age at which a store weighs loss.
        for name, buffer in self._lossy.items():
            lossy = Trend.of(buffer._store)
            if lossy.nbytes_at(mature) - lossy.model_bytes < LEAST_GAIN * exact.nbytes_at(mature):
                rows.append(Projection(name, lossy.nbytes_at(size)))
            else:
                rows.append(Projection(name, rows[1].nbytes + lossy.model_bytes, "saves too little: stays exact"))
        return rows
