"""Which pages to drop. Each policy is a function of the pages and a seed, so it has no state to save."""

from bisect import bisect_left
from collections.abc import Iterable

import numpy as np

from ..arrays import Array
from ..storage.pages import Pages

_KERNEL_WIDTH = 4  # In mean distances between pages.
_OPENED_AT, _STREAM, _DURATION, _N_STEPS = range(4)  # Columns of the pages' spans.


def _lots(spans: Array, seed: int) -> Array:
    """A number in [0, 1) for each page, random but fixed for life (the SplitMix64 finaliser).

    A reservoir keeps the lowest. As in the AQM paper's Algorithm 4, a newcomer then stays with probability
    kept / seen and replaces a random other; this form also stays uniform when the number kept changes.
    """
    keys = ((spans[:, _OPENED_AT] << 20) + spans[:, _STREAM]).astype(np.uint64)
    keys += np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    return keys / 2.0**64


def _crowding(spans: Array, seed: int) -> Array:
    """A kernel density estimate of the steps kept around each page (the paper's Appendix A)."""
    middles = spans[:, _OPENED_AT] + spans[:, _DURATION] / 2
    bins = ((middles - middles.min()) / (np.ptp(middles) + 1) * len(spans)).astype(np.int64)
    reach = 3 * _KERNEL_WIDTH
    kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) / _KERNEL_WIDTH) ** 2)
    density = np.convolve(np.pad(np.bincount(bins, spans[:, _N_STEPS]), reach, mode="symmetric"), kernel, mode="valid")
    # The lots keep the choice from falling into step with anything periodic in the stream.
    return density[bins] * (1 + _lots(spans, seed) / 4)


POLICIES = ("fifo", "reservoir", "balanced")


def victims(pages: Pages, policy: str, seed: int, n_bytes: int, n_steps: int) -> list[int]:
    """The positions of pages to drop, so as to free at least so many bytes and steps if they can.

    The newest wait their turn, so that the last step added can be read and amended.
    """
    n_older = bisect_left(pages, pages[-1].opened_at, key=lambda page: page.opened_at) or len(pages)
    ranking: Iterable[int] = range(n_older)
    if policy != "fifo":
        spans = np.array([(*page.order, page.duration, page.n_steps) for page in pages][:n_older], np.int64)
        ranking = np.argsort(-(_lots if policy == "reservoir" else _crowding)(spans, seed), kind="stable").tolist()
    chosen = []
    for position in ranking:
        chosen.append(position)
        n_bytes -= sum(pages[position].sizes().values())
        n_steps -= pages[position].n_steps
        # Choosing takes time in proportion to the pages, so the more there are, the more go at once.
        if n_bytes <= 0 and n_steps <= 0 and len(chosen) > len(pages) // 128:
            break
    return chosen
