"""The ways to keep a field's frames with loss, and a trial of which is smallest."""

from bisect import bisect_left
from typing import NamedTuple

from ..arrays import Array
from ..codecs.aqm.compressor import Compressor, Fit, bound_in_units, steps_for
from ..codecs.aqm.config import Config, Criterion
from ..codecs.aqm.decoder import WordDecoder
from ..codecs.aqm.syntax import FIRST_STEP
from ..codecs.aqm.trainer import Encoder, Trainer
from ..codecs.images import Geometry
from ..codecs.rounded import Rounded

_CHECKED_BYTES = 1 << 20  # At once.
# A decoder's frames are slower to read than rounded ones, so they must be this much smaller. Whoever has chosen
# a network has put bytes first.
TABLE_HANDICAP, _CONV_HANDICAP = 1.25, 1.05
_SLOW_HANDICAP = 1.03  # The same, for zstd against blocks.
_RESIDUAL_SHARE = 0.08  # Of their bytes, at which frames under a distortion are about smallest.
_PRICE_FACTOR, _PRICE_TRIES = 1.5, 3


class Recoding(NamedTuple):
    codec: Rounded | WordDecoder
    encoder: Encoder | None = None  # Of a decoder.

    @property
    def handicap(self) -> float:
        if isinstance(self.codec, Rounded):
            return _SLOW_HANDICAP if self.codec.inner.slow else 1.0
        return _CONV_HANDICAP if self.codec.painter.layers else TABLE_HANDICAP

    def track(self, frames: Array, criterion: Criterion, config: Config) -> Array | None:
        """Of uint8 (n, frame bytes), or None if one would not be good enough.

        Whatever the encoder believes, the track is decoded and every frame checked.
        """
        codec = self.codec
        if isinstance(codec, Rounded):
            track, geometry = codec.encode(frames), codec.geometry
        else:
            assert self.encoder
            compressor = Compressor(self.encoder, codec.painter, criterion, _corrects(config))
            track, geometry = (
                codec.track_of(compressor.codes(frames, codec.coder.group > 1)),
                codec.painter.grid.geometry,
            )
        at_once = max(_CHECKED_BYTES // frames.shape[1], 1)
        for start in range(0, len(frames) if _corrects(config) else 0, at_once):
            originals = frames[start : start + at_once]
            rebuilt = codec.decode(track, start, len(originals))
            if not criterion.holds(geometry.values(originals), geometry.values(rebuilt)).all():
                return None
        return track


def _corrects(config: Config) -> bool:
    """Only the paper's ablation without an adaptive level stores frames however far off they are."""
    return config.adaptive or not config.drift


def rounding_step(geometry: Geometry, criterion: Criterion, frames: Array) -> int:
    """The largest step to which frames like these may be rounded."""
    if not criterion.distortion:
        return 2 * bound_in_units(geometry, criterion.limit) + 1
    steps = steps_for(geometry, criterion)[FIRST_STEP:].tolist()

    def fails(step: int) -> bool:
        rounded = Rounded.candidates(geometry, step)[0].rounded(frames)
        return not criterion.holds(geometry.values(frames), geometry.values(rounded)).all()

    return steps[max(bisect_left(steps, True, key=fails) - 2, 0)]  # One less, for frames that are a little harder.


def best_rounding(geometry: Geometry, criterion: Criterion, frames: Array) -> tuple[Recoding, float]:
    """And its bytes a frame."""
    codecs = Rounded.candidates(geometry, rounding_step(geometry, criterion, frames))
    return best_of([(Recoding(codec), len(codec.encode(frames)) / len(frames)) for codec in codecs])


def best_level(
    trainer: Trainer, levels: list[int], criterion: Criterion, seen: Array, unseen: Array
) -> tuple[Recoding, float]:
    """The model as it is now at the best of some levels, and its bytes a frame. This may reprice its bits."""
    config, steps = trainer.config, steps_for(trainer.grid.geometry, criterion)

    def fitted(level: int) -> tuple[Fit, Encoder]:
        encoder, painter = trainer.bake(level, steps)
        compressor = Compressor(encoder, painter, criterion, _corrects(config))
        return compressor.fitted(seen, unseen, may_shrink=not config.drift), encoder

    fit, encoder = min(map(fitted, levels), key=lambda entry: entry[0].rate)
    # Under a distortion, dearer bits pay until frames begin to need residuals.
    for _ in range(_PRICE_TRIES if criterion.distortion and _corrects(config) else 0):
        trainer.price = encoder.price * (_PRICE_FACTOR if fit.residual_share < _RESIDUAL_SHARE else 1 / _PRICE_FACTOR)
        other = fitted(fit.decoder.painter.level)
        # While residuals do most of the work, the price hardly matters, so no gain shows yet.
        if other[0].rate > 0.98 * fit.rate and fit.residual_share < 0.4:
            break
        fit, encoder = other
    trainer.price = encoder.price
    return Recoding(fit.decoder, encoder), fit.rate


def best_of(tried: list[tuple[Recoding, float]]) -> tuple[Recoding, float]:
    return min(tried, key=lambda entry: entry[0].handicap * entry[1])
