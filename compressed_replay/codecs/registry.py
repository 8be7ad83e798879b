"""Every codec, and which exact one suits a stream."""

from ..arrays import Array
from ..checks import require
from .aqm.decoder import WordDecoder
from .base import Codec
from .blocks.codec import Blocks
from .chunks import Chunks
from .layout import Layout
from .legacy.decoder import PatchDecoder
from .plain import Plain, Unshared
from .pnc.decoder import ProgressiveDecoder
from .rounded import Rounded
from .sparse import Sparse
from .tiles.codebook import Codebook

# Among those that a trial finds small enough, the first is taken, so the fastest to read come first.
CODECS: list[type[Codec]] = [
    Plain,
    Sparse,
    Blocks,
    Chunks,
    Codebook,
    Unshared,
    Rounded,
    WordDecoder,
    PatchDecoder,
    ProgressiveDecoder,
]

TRIAL_FRAMES = 16
_LEEWAY_BYTES = 16  # A frame, beside each codec's own leeway.
_LOYALTY = 0.92  # Of the present codec's bytes, since one trial is noisy and each change ends the open segments.


def by_kind(kind: str) -> type[Codec]:
    return {codec.kind: codec for codec in CODECS}[kind]


def by_wire_number(number: int, layout: Layout) -> Codec:
    found = [choice for codec in CODECS for choice in codec.choices(layout) if choice.wire_number == number]
    require(found, "a format is unknown")
    return found[0]


def new_learning_codec(layout: Layout) -> Codec:
    return next(codec for codec in CODECS if codec.learns).choices(layout)[0]


def slow_rate(layout: Layout, frames: Array) -> float:
    """The fewest bytes a frame that a general-purpose compressor takes for these consecutive frames."""
    return min(choice.rate(frames) for codec in CODECS if codec.slow for choice in codec.choices(layout))


def best_fixed_codec(layout: Layout, frames: Array, present: Codec, for_wire: bool) -> tuple[Codec, float]:
    """Of the codecs that do not learn, the fastest that is not much larger than the smallest, and its bytes a frame.

    :param for_wire: whether the frames are to be sent. Speed is then worth few bytes.
    """
    choices = [choice for codec in CODECS if not codec.learns for choice in codec.choices(layout)]
    rates = {choice: choice.rate(frames) for choice in choices if choice.wire_number is not None or not for_wire}
    scores = {choice: rate * _LOYALTY if choice == present else rate for choice, rate in rates.items()}
    least = min(scores.values())
    for codec in CODECS:
        leeway = min(codec.leeway, Plain.leeway) if for_wire else codec.leeway
        best = min((choice for choice in scores if choice.kind == codec.kind), key=scores.__getitem__, default=None)
        if best and scores[best] <= min(leeway * (least + _LEEWAY_BYTES), layout.frame_bytes):
            return best, rates[best]
    raise AssertionError("The smallest codec is always small enough.")
