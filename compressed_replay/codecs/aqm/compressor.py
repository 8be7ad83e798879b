"""Choose each frame's level and code it (the paper's Algorithm 2)."""

import math

import numpy as np

from ...arrays import Array
from . import patches
from .config import Criterion
from .decoder import PatchDecoder, Table, Usage
from .images import MAX_VALUE, Geometry, background_of, residuals
from .trainer import Trainer

_TRIAL_BYTES = 1_800_000
_BATCH_BYTES = 1 << 20
_BACKGROUND_FRAMES = 15


class Compressor:
    """Codes frames with a trainer's model so that each meets a criterion."""

    def __init__(self, trainer: Trainer, criterion: Criterion) -> None:
        self.trainer, self.criterion, self.geometry = trainer, criterion, trainer.geometry

    def new_decoder(self, frames: Array, background: Array) -> PatchDecoder:
        """A decoder of the model as it is now, with the background and the codes that suit these frames.

        :param background: of other frames. It serves if these are so few that their own would flatter them.
        """
        if len(frames) >= _BACKGROUND_FRAMES or background.shape != self.geometry.image_shape:
            background = background_of(self.geometry.images(frames[:: -(-len(frames) // _BACKGROUND_FRAMES)]))
        trial = trial_of(frames)
        usable, config = self.trainer.usable_levels, self.trainer.config
        if self.criterion.distortion:
            choices = [list(range(1, config.levels + 1))]
        else:  # Under a bound any level will do for any frame, so real bytes choose one for all.
            choices = [[level] for level in (usable if config.adaptive else usable[-1:])]
        tried = []
        for levels in choices:
            decoder, size = self._untuned(background, levels), 0
            for _ in range(2):
                coded = self._code(decoder, trial)
                decoder, size = decoder.tuned(coded[1]), len(coded[0])
            tried.append((size, decoder))
        return min(tried, key=lambda entry: entry[0])[1]

    def _untuned(self, background: Array, levels: list[int]) -> PatchDecoder:
        trainer, n_books, n_words = self.trainer, self.trainer.config.codebooks, self.trainer.config.words + 1
        # Floats have already moved by up to half a unit, and rounding needs a little room too.
        bound = min(
            math.floor(self.criterion.limit / self.geometry.unit - 0.75 * (self.geometry.dtype.kind == "f")),
            MAX_VALUE // 4,
        )
        grids, start = [[*self.geometry.patch_shape(trainer.sides[0])[1:], 0, 0, 1]], 0
        for level, side in enumerate(trainer.sides, 1):
            shape, books = self.geometry.patch_shape(side), n_books * (level in levels)
            grids.append([*shape[1:], start, books, 1 if self.criterion.distortion else 2 * bound + 1])
            start += books * n_words * math.prod(shape)
        table = trainer.live_table or Table(trainer.bake(levels))
        return PatchDecoder.untuned(self.geometry, background, table, np.array(grids, np.int64), n_words)

    def compress(self, decoder: PatchDecoder, frames: Array) -> Array | None:
        """A track of uint8 (n, frame bytes), or None if one would not be good enough.

        Whatever the encoder believes, the track is decoded and every frame checked.
        """
        coded = self._code(decoder, frames)
        if self.criterion.distortion and not self.trainer.config.adaptive:
            return coded[0]
        batch = max(_BATCH_BYTES // frames.shape[1], 1)
        for start in range(0, len(frames), batch):
            originals = frames[start : start + batch]
            if not self._good(originals, decoder.decode(coded[0], start, len(originals))).all():
                return None
        return coded[0]

    def _code(self, decoder: PatchDecoder, frames: Array) -> tuple[Array, Usage]:
        images = self.geometry.images(frames)
        if not self.criterion.distortion:
            return decoder.write(images, np.full(len(images), decoder.grids[:, patches.N_BOOKS].argmax()))
        batch, usable = max(_BATCH_BYTES // frames.shape[1], 1), self.trainer.usable_levels
        chosen = [self._choose_levels(decoder, frames[i : i + batch], usable) for i in range(0, len(frames), batch)]
        levels, proposals = (np.concatenate(parts) for parts in zip(*chosen, strict=True))
        return decoder.write(images, levels, proposals)

    def _choose_levels(self, decoder: PatchDecoder, frames: Array, allowed: list[int]) -> tuple[Array, Array]:
        """Each frame's highest good level, or 0, and its words there."""
        levels, proposals = np.zeros(len(frames), np.int64), None
        for level, (words, good) in enumerate(self._attempts(decoder, frames), 1):
            proposals = words.copy() if proposals is None else proposals
            take = (good | (not self.trainer.config.adaptive)) & (level in allowed)
            levels[take], proposals[take, : words.shape[1]] = level, words[take]
        assert proposals is not None
        return levels, proposals

    def _attempts(self, decoder: PatchDecoder, frames: Array) -> list[tuple[Array, Array]]:
        """For each level, the frames' words, (n, patches, codebooks), and whether each frame is then good."""
        images, attempts = self.geometry.images(frames), []
        wanted = residuals(images, decoder.background)
        for level, grid in enumerate(self.trainer.encode(wanted), 1):
            # A patch may also stay bare background, if that is nearer than its words.
            cut = self.geometry.patches(wanted, self.trainer.sides[level - 1])
            busy = np.nonzero(grid[..., 0])
            target = cut[busy].astype(np.float32)
            misses = target - decoder.words(level)[np.arange(grid.shape[3]), grid[busy]].sum(axis=1, dtype=np.float32)
            grid[busy] *= (np.einsum("ij,ij->i", misses, misses) < np.einsum("ij,ij->i", target, target))[:, None]
            words = np.ascontiguousarray(grid.reshape(len(images), -1, grid.shape[3]))
            coded = decoder.write(images, np.full(len(images), level), words)
            attempts.append((words, self._good(frames, decoder.decode(coded[0], 0, len(frames)))))
        return attempts

    def measure_pass_rates(self, frames: Array, background: Array) -> None:
        """Tell the trainer how many of these frames each level would do for."""
        decoder = self._untuned(background, list(range(1, self.trainer.config.levels + 1)))
        for level, (_, good) in enumerate(self._attempts(decoder, frames), 1):
            self.trainer.note_passes(level, float(good.mean()))

    def _good(self, frames: Array, rebuilt: Array) -> Array:
        originals, others = self.geometry.values(frames), self.geometry.values(rebuilt)
        if self.criterion.distortion:
            distortions = np.asarray(self.criterion.distortion(originals, others))
            if distortions.shape != (len(frames),):
                raise ValueError(
                    f"The distortion function gave shape {distortions.shape} for {len(frames)} frames. "
                    "It must give one number for each."
                )
            return distortions <= self.criterion.limit
        if originals.dtype == np.uint8:
            return (np.maximum(frames, rebuilt) - np.minimum(frames, rebuilt)).max(axis=1) <= self.criterion.limit
        with np.errstate(invalid="ignore"):
            near = np.abs(np.subtract(originals, others, dtype=np.float64)) <= self.criterion.limit
        return (
            (near | (originals == others) | (np.isnan(originals) & np.isnan(others)))
            .reshape(len(frames), -1)
            .all(axis=1)
        )


def trial_of(frames: Array) -> Array:
    """A few runs of consecutive frames from all over ``frames``, to compare decoders on."""
    count = min(max(_TRIAL_BYTES // frames.shape[1], 1), 256)
    if len(frames) <= count:
        return frames
    run = max(count // 4, min(count, 2))
    starts = np.linspace(0, len(frames) - run, count // run).astype(int)
    return frames[(starts[:, None] + np.arange(run)).ravel()]


def geometry_for(
    shape: tuple[int, ...], dtype: np.dtype[np.generic], criterion: Criterion, frames: Array
) -> tuple[Geometry, float]:
    """How to turn frames like these into images, and the size of a large residual in them."""
    if dtype == np.uint8:
        return Geometry(shape, dtype, 1.0), 128.0
    values = frames.view(dtype).astype(np.float64)
    values = values[np.isfinite(values)]
    spread = float(np.ptp(np.percentile(values, [1, 99]))) if values.size else 0.0
    unit = 1.0 if dtype.kind != "f" else (spread or 1.0) / 4096 if criterion.distortion else criterion.limit / 32
    return Geometry(shape, dtype, unit), min(max(spread / 2 / unit, 128.0), MAX_VALUE)
