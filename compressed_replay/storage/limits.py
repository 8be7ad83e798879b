"""How large a store lets its parts grow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..codecs.aqm.config import Criterion
from .ladder import most_model_bytes
from .schema import Schema
from .settings import Settings

UNLIMITED = 1 << 62


@dataclass(frozen=True)
class Limits:
    """Under a budget, nothing that is dropped at once is more than a few percent of it, so that it stays 90% used."""

    segment_steps: int
    segment_bytes: int
    long_segment_bytes: int  # For one of few steps, which would waste too much if closed sooner.
    allowance_bytes: int  # How far tiles may fall behind zstd.
    lump_bytes: int  # The most that may be freed at once.

    @classmethod
    def of(
        cls, schema: Schema, n_streams: int, capacity: int, settings: Settings, criteria: Sequence[Criterion | None]
    ) -> "Limits":
        """:param capacity: in transitions."""
        # A ring keeps up to a segment too much, and each segment has a fixed cost; the root balances the two.
        rows = capacity // n_streams
        steps = min(max(rows // 32, max(3 * math.isqrt(rows), 16) if settings.evicts_in_rows else 1), 2048)
        for size, criterion in zip(schema.field_bytes, criteria, strict=True):
            if criterion:  # A segment is recoded in one go.
                steps = min(steps, max(((16 if criterion.distortion else 64) << 20) // size, 16))
        budget, segment_bytes = settings.max_bytes, (256 if any(criteria) else 64) << 10
        if budget is None:
            return cls(steps, segment_bytes, 128 << 20, 512 << 10, UNLIMITED)

        # One step of noise in a fresh codebook takes about five times its two observations.
        least = (32 << 10) * len(schema.fields) + n_streams * (
            10 * sum(schema.field_bytes) + 20 * schema.record.itemsize + 2048
        )
        least += sum(
            most_model_bytes(spec, settings.aqm, each)
            for spec, each in zip(schema.fields, criteria, strict=True)
            if each
        )
        if budget < least:
            raise ValueError(
                f"max_bytes={budget:,} is too small for these observations, envs and options. "
                f"The least that will do is {least} bytes."
            )
        share = budget // n_streams
        longest = min(share // 32, 128 << 20)
        return cls(
            steps,
            min(max(share // 128, 4 << 10), longest, segment_bytes),
            longest,
            min(budget // 4, 512 << 10),
            budget // 36,
        )
