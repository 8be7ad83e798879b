"""Every codec, and which exact one suits a stream."""

from ..arrays import Array
from ..checks import require
from .aqm.decoder import PatchDecoder
from .base import Codec
from .chunks import Chunks
from .layout import Layout
from .plain import Plain, Unshared
from .pnc.decoder import ProgressiveDecoder
from .sparse import Sparse
from .tiles.codebook import Codebook

# Among those that a trial finds small enough, the first is taken, so the fastest to read come first.
CODECS: list[type[Codec]] = [
    Plain,
    Sparse,
    Chunks,
    Codebook,
    Unshared,
    PatchDecoder,
    ProgressiveDecoder,
]

TRIAL_FRAMES = 16
_LEEWAY_BYTES = 16  # A frame, beside each codec's own leeway.


def by_kind(kind: str) -> type[Codec]:
    return {codec.kind: codec for codec in CODECS}[kind]


def by_wire_number(number: int, layout: Layout) -> Codec:
    found = [choice for codec in CODECS for choice in codec.choices(layout) if choice.wire_number == number]
    require(found, "a format is unknown")
    return found[0]


def new_learning_codec(layout: Layout) -> Codec:
    return next(codec for codec in CODECS if codec.learns).choices(layout)[0]


def best_fixed_codec(layout: Layout, frames: Array, for_wire: bool) -> tuple[Codec, float]:
    """Of the codecs that do not learn, the fastest that is not much larger than the slow one on these frames.

    :return: that codec, and the slow one's bytes a frame.
    """
    choices = [choice for codec in CODECS if not codec.learns for choice in codec.choices(layout)]
    if for_wire:
        choices = [choice for choice in choices if choice.wire_number is not None]
    slow_rates = {choice: choice.rate(frames) for choice in choices if choice.slow}
    best_slow = min(slow_rates, key=slow_rates.__getitem__)
    slow_rate = min(slow_rates[best_slow], layout.frame_bytes)
    for codec in CODECS:
        rates = {choice: choice.rate(frames) for choice in choices if choice.kind == codec.kind and not codec.slow}
        if rates and min(rates.values()) <= min(codec.leeway * (slow_rate + _LEEWAY_BYTES), layout.frame_bytes):
            return min(rates, key=rates.__getitem__), slow_rate
    return best_slow, slow_rate
