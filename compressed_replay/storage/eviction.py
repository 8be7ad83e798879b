"""Which segment to drop. Each policy is a function of the segments and a seed, so it has no state to save."""

from collections.abc import Sequence

import numpy as np

from ..arrays import Array
from .segment import Segment

_KERNEL_WIDTH = 4  # In mean distances between segments.


def _lots(spans: Array, seed: int) -> Array:
    """A number in [0, 1) for each segment, random but fixed for life (the SplitMix64 finaliser)."""
    keys = ((spans[:, 1] << 20) + spans[:, 0]).astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    return keys / 2.0**64


def _reservoir(spans: Array, seed: int) -> int:
    """Keep the lowest lots. As in the AQM paper's Algorithm 4, a newcomer stays with probability
    kept / seen and replaces a random other; this form also stays uniform when the number kept changes."""
    return int(_lots(spans, seed).argmax())


def _balanced(spans: Array, seed: int) -> int:
    """Thin out the part of the stream where a kernel density estimate finds most transitions (Appendix A)."""
    middles = spans[:, 1] + spans[:, 2] / 2
    bins = ((middles - middles.min()) / (np.ptp(middles) + 1) * len(spans)).astype(np.int64)
    reach = 3 * _KERNEL_WIDTH
    kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) / _KERNEL_WIDTH) ** 2)
    density = np.convolve(np.pad(np.bincount(bins, spans[:, 2]), reach, mode="symmetric"), kernel, mode="valid")
    # The lots keep the choice from falling into step with anything periodic in the stream.
    return int((density[bins] * (1 + _lots(spans, seed) / 4)).argmax())


POLICIES = ("fifo", "reservoir", "balanced")


def choose_victim(segments: Sequence[Segment], policy: str, seed: int) -> int:
    """A position in ``segments``. The newest wait their turn, so that the last step added can be read and amended."""
    if policy == "fifo":
        return 0
    older = [segment[:3] for segment in segments if segment.first_step != segments[-1].first_step]
    choose = _reservoir if policy == "reservoir" else _balanced
    return choose(np.array(older or [segment[:3] for segment in segments], np.int64), seed)
