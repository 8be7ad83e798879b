"""How large a store lets its parts grow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..codecs.aqm.config import Criterion
from ..storage.progress import UNLIMITED
from ..storage.schema import Schema
from .settings import Settings

_MOST_SEGMENT_STEPS, _MOST_PAGE_STEPS = 2048, 4096
# Of exact codes, and of their frames, that move to a neural level at once, which holds up an add.
_MOST_RECODED_BYTES, _MOST_RECODED_FRAME_BYTES = 2 << 20, 16 << 20


@dataclass(frozen=True)
class Limits:
    """Under a budget, nothing that is dropped at once is more than a few percent of it, so that it stays 90% used."""

    segment_steps: int
    segment_bytes: int
    long_segment_bytes: int  # For one of few steps, which would waste too much if closed sooner.
    page_steps: int  # Segments share a page up to these two.
    page_bytes: int
    allowance_bytes: int  # How far a codec that learns may fall behind.
    waste_bytes: int  # The most that dead words may take, since they are freed at once.

    @classmethod
    def of(
        cls, schema: Schema, n_streams: int, capacity: int, settings: Settings, criteria: Sequence[Criterion | None]
    ) -> Limits:
        rows = capacity // n_streams
        if settings.keeps_a_window:
            # A window keeps up to a segment too much, and each segment has a fixed cost; the root balances the two.
            steps, page_steps = max(rows // 32, 3 * math.isqrt(rows), 16), _MOST_PAGE_STEPS
        else:
            steps, page_steps = max(rows // 32, 1), min(capacity // 512, _MOST_PAGE_STEPS)
        steps, segment_bytes, longest, page_bytes = min(steps, _MOST_SEGMENT_STEPS), 64 << 10, 128 << 20, 2 << 20
        for size, criterion in zip(schema.coded_bytes, criteria, strict=True):
            if criterion:  # A page is decoded and recoded in one go.
                most_steps = max(_MOST_RECODED_FRAME_BYTES // size, 4)
                steps, page_steps = min(steps, most_steps), min(page_steps, most_steps)
                segment_bytes, longest, page_bytes = 256 << 10, _MOST_RECODED_BYTES, 512 << 10
        budget = settings.max_bytes
        if budget is None:
            return cls(steps, segment_bytes, longest, page_steps, page_bytes, 512 << 10, UNLIMITED)

        least = _least_budget(schema, n_streams)
        if budget < least:
            raise ValueError(
                f"max_bytes={budget:,} is too small for these observations, envs and options. "
                f"The least that will do is {least} bytes."
            )
        share = budget // n_streams
        # Recoding shrinks a segment, but not its fixed cost.
        longest = min(share // (20 if any(criteria) else 32), longest)
        segment_bytes = min(max(share // 128, 4 << 10), longest, segment_bytes)
        page_bytes = min(budget // 512, page_bytes)
        return cls(steps, segment_bytes, longest, page_steps, page_bytes, min(budget // 4, 512 << 10), budget // 36)


def _least_budget(schema: Schema, n_streams: int) -> int:
    # One step of noise in a fresh codebook takes about five times its two observations.
    stream_bytes = 10 * sum(schema.coded_bytes) + 20 * schema.record.itemsize + 2048
    return (32 << 10) * len(schema.coded) + n_streams * stream_bytes
