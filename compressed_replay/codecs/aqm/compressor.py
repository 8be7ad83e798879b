"""Code frames with a frozen model so that each meets a criterion, and fit such a codec to a stream."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...arrays import Array
from ...kernels.jit import kernel
from ..images import MAX_VALUE, Geometry
from ..patches import difference, merged
from . import codebooks, syntax
from .config import Criterion
from .decoder import WordDecoder
from .entropy import Codes, EntropyCoder
from .painter import Painter
from .trainer import Encoder

_BYTES_AT_ONCE = 256 << 10  # Of frames.
_GROUP_LENGTHS = 1, 4, 16
# The frames of a longer group take longer to reach, so it must save this much. Beside a network, that time is little.
_TABLE_HANDICAP, _CONV_HANDICAP = 1.25, 1.03
_RARE_BOOK = 0.002  # A last codebook that fewer patches use is left out.
_STEPS_AN_OCTAVE = 4


def bound_in_units(geometry: Geometry, limit: float) -> int:
    """How far a value of an image may move. Floats have already moved by up to half a unit, and need a little room."""
    room = 0.75 if geometry.dtype.kind == "f" else 0
    return min(math.floor(limit / geometry.unit - room), 255 if geometry.dtype == np.uint8 else MAX_VALUE // 4)


def steps_for(geometry: Geometry, criterion: Criterion) -> Array:
    """A painter's steps. A bound needs one. Under a distortion, each frame gets the largest that will do."""
    if criterion.distortion:
        n_octaves = 8 if geometry.dtype == np.uint8 else 20
        steps = np.unique(np.rint(2 ** np.linspace(0, n_octaves, n_octaves * _STEPS_AN_OCTAVE + 1)))
    else:
        steps = np.array([2 * bound_in_units(geometry, criterion.limit) + 1])
    return np.concatenate([np.zeros(syntax.FIRST_STEP), steps]).astype(geometry.signed_dtype)


class Fit(NamedTuple):
    decoder: WordDecoder
    rate: float  # Bytes a frame,
    residual_share: float  # and how much of them is for residuals.


class Compressor(NamedTuple):
    """:param corrects: whether frames get the residuals that the criterion needs."""

    encoder: Encoder
    painter: Painter
    criterion: Criterion
    corrects: bool

    def codes(self, frames: Array, follows_frames: bool) -> Codes:
        """Of uint8 (n, frame bytes)."""
        grid, at_once = self.painter.grid, max(_BYTES_AT_ONCE // frames.shape[1], 1)
        parts: list[Codes] = []
        for start in range(0, len(frames), at_once):
            some = frames[start : start + at_once]
            patches = grid.cut(grid.geometry.images(some))
            before = parts[-1].words[-1] if parts and follows_frames else None
            parts.append(self._with_residuals(some, patches, self._words(patches, follows_frames, before)))
        return Codes(*map(np.concatenate, zip(*parts, strict=True)))

    def _words(self, patches: Array, follows_frames: bool, before: Array | None) -> Array:
        encoder, painter = self.encoder, self.painter
        wanted = difference(patches, painter.background).astype(np.float32)
        latents = merged(wanted + painter.correction(encoder.layers, wanted), painter.level)
        words = painter.words.astype(np.float32)
        return codebooks.choose(latents, words, encoder.bits[: len(words)], encoder.price, follows_frames, before).words

    def _with_residuals(self, frames: Array, patches: Array, words: Array) -> Codes:
        predicted = self.painter.predict(words)
        errors = (patches - predicted) * self.painter.grid.inside

        def codes_at(heads: Array, chosen: Array | slice) -> Codes:
            steps = self.painter.steps[heads]
            # Under a bound, a residual rounds to the nearest step. Under a mean, one is not worth its bits so soon.
            slack = steps // 3 if self.criterion.distortion else steps // 2
            residual = _counts(errors[chosen].reshape(len(heads), -1), steps, slack).reshape(-1, *errors.shape[1:])
            return Codes(heads, words[chosen], residual, residual.any(axis=3))

        def are_good(heads: Array, chosen: Array) -> Array:
            geometry = self.painter.grid.geometry
            rebuilt = geometry.frames(self.painter.corrected(predicted[chosen], codes_at(heads, chosen)))
            return self.criterion.holds(geometry.values(frames[chosen]), geometry.values(rebuilt))

        heads = np.full(len(frames), syntax.FIRST_STEP if self.corrects else syntax.BARE)
        if self.criterion.distortion and self.corrects:
            are_bare = are_good(np.full(len(frames), syntax.BARE), np.arange(len(frames)))
            too_large = np.where(are_bare, heads, len(self.painter.steps))
            while len(open_ := np.flatnonzero(too_large - heads > 1)):
                middle = (heads[open_] + too_large[open_]) // 2
                good = are_good(middle, open_)
                heads[open_[good]], too_large[open_[~good]] = middle[good], middle[~good]
            heads[are_bare] = syntax.BARE
        heads[~frames.any(axis=1)] = syntax.BLANK  # As pad the first stacks of an episode.
        return codes_at(heads, slice(None))

    def fitted(self, seen: Array, unseen: Array, may_shrink: bool) -> Fit:
        """A codec whose tables suit two runs of frames. Tables flatter what they have seen, so the second judges them.

        :param may_shrink: whether to leave out codebooks that are hardly used.
        """
        codes, painter = self.codes(np.concatenate([seen, unseen]), follows_frames=True), self.painter
        n_books = len(painter.words)
        while may_shrink and n_books > 1 and np.mean(codes.words[..., n_books - 1] != 0) < _RARE_BOOK:
            n_books -= 1
        codes = codes._replace(words=np.ascontiguousarray(codes.words[..., :n_books]))
        painter = replace(painter, words=painter.words[:n_books].copy())
        known, new = codes.part(slice(len(seen))), codes.part(slice(len(seen), None))
        coder = EntropyCoder.untuned(painter.grid, painter.level, *painter.words.shape[:2]).with_habits_of(known)
        handicap, best = _CONV_HANDICAP if painter.layers else _TABLE_HANDICAP, None
        for group in _GROUP_LENGTHS:
            decoder = WordDecoder(painter, coder.with_tables_of(known, group))
            n_bytes = len(decoder.track_of(new))
            if best and n_bytes * handicap > best[1]:
                break
            best = decoder, n_bytes
        assert best
        decoder, n_bytes = best
        word_bytes = len(decoder.track_of(new._replace(heads=np.minimum(new.heads, syntax.BARE))))
        final = WordDecoder(painter, coder.with_habits_of(codes).with_tables_of(codes, decoder.coder.group))
        return Fit(final, n_bytes / len(unseen), 1 - word_bytes / n_bytes)


@kernel
def _counts(errors: Array, steps: Array, slack: Array) -> Array:
    """How many whole steps fit in each error and its frame's slack. A step of 0 stands for no residual."""
    counts = np.zeros_like(errors)
    for frame in np.flatnonzero(steps):
        own, out, step, extra = errors[frame], counts[frame], np.float64(steps[frame]), np.float64(slack[frame])
        for i in range(len(own)):
            out[i] = np.int32((own[i] + math.copysign(extra, own[i])) / step)
    return counts
