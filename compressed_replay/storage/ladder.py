"""Train a field's model on the stream, and move its segments up the levels (the paper's Algorithms 1 and 3)."""

from collections import Counter
from dataclasses import astuple

import numpy as np
import torch

from ..arrays import Array
from ..codecs.aqm.compressor import Compressor, geometry_for, trial_of
from ..codecs.aqm.config import Config, Criterion
from ..codecs.aqm.decoder import PatchDecoder
from ..codecs.aqm.images import MAX_CHANNELS, MIN_SIDE, Geometry, background_of, planes_of
from ..codecs.aqm.trainer import Trainer
from ..codecs.base import State, checked, n_frames, require
from ..codecs.pnc.decoder import ProgressiveDecoder
from .contest import CodebookLife, Contest
from .layout import Layout
from .schema import Spec
from .segment import Format, Segment, Shelf, Source

TRANSITIONS_AN_UPDATE = 16
_RUN_FRAMES, _RUN_BYTES = 16, 400 << 10  # Of the frames that an update draws on.
_TRIAL_FRAMES = 1024  # Frames moved between two trials of a newer decoder, at the full pace of training.
_HORIZON_FRAMES = 8192  # The most that a newer decoder is expected to serve.
_OBJECT_BYTES = 12 << 10  # The Python objects around a model's arrays, rounded up.
_SERVICE = 12  # Times its own size, which holds decoders to a small share of the memory.
_REVISIT_DRAWS = 64


def most_model_bytes(spec: Spec, config: Config, criterion: Criterion) -> int:
    """What a model and one decoder take at most, however the observations turn out to be stacked."""
    shape, dtype = spec
    geometry = Geometry(shape if planes_of(shape) else (MAX_CHANNELS, MIN_SIDE, MIN_SIDE), dtype, 1.0)
    trainer = Trainer(config, geometry, 1.0, criterion.live, np.random.default_rng(0))
    background_bytes = int(np.prod(shape)) * np.dtype(geometry.image_dtype).itemsize
    decoder_bytes = background_bytes + (0 if criterion.live else trainer.bake().nbytes) + (8 << 10)
    return trainer.nbytes + _OBJECT_BYTES + background_bytes + decoder_bytes


class Ladder:
    """No stored frame depends on the attributes here, except through a live table."""

    def __init__(self, number: int, config: Config, criterion: Criterion, seed: int, life: CodebookLife) -> None:
        """:param number: of the field."""
        self.number, self._config, self._criterion = number, config, criterion
        self._life, self._contest = life, Contest()
        self._rng = np.random.default_rng([seed, number])
        self.layout: Layout | None = None
        self._compressor: Compressor | None = None
        self._background: Array = np.zeros(0, np.uint8)
        self.format: Format | None = None  # The neural one that segments now move to.
        self._cursor = [-1, 0]  # The order of the last segment that has had its first turn.
        self._furthest = [-1, 0]  # The same of the newest segment that the contest has counted.
        self._frames_to_trial = 0
        self._debt_bytes = 0  # Of codes that it has yet to serve before a slightly better one may replace it.
        self._rate = 0.0  # Bytes a frame in that format, lately.

    @property
    def trainer(self) -> Trainer | None:
        return self._compressor.trainer if self._compressor else None

    @property
    def slowdown(self) -> int:
        return self.trainer.slowdown if self.trainer else 1

    def is_warming_up(self, layout: Layout) -> bool:
        """Whether frames of this layout will get a neural level, but only after more training."""
        ready = self.trainer and self.layout == layout and len(self.trainer.usable_levels) == self._config.levels
        return bool(planes_of(layout.frame_shape)) and not ready

    def learn(self, new: Source, shelf: Shelf, device: torch.device, at_end: bool = True) -> None:
        """One update, on the last frames of a track (or any of them) and on frames replayed from the shelf."""
        format_ = new[0]
        if not planes_of(format_.layout.frame_shape):
            return
        frames = self._run(new, at_end)
        compressor = self._compressor_for(format_.layout, frames)
        trainer, geometry = compressor.trainer, compressor.geometry
        if trainer.n_updates % 8 == 0 or self._background.shape != geometry.image_shape:
            longest = max([new, *(last.source(self.number) for last in shelf.segments[-1:])], key=self._usable_frames)
            spread = np.linspace(0, n_frames(longest[1]) - 1, 15).astype(int).tolist()
            self._background = background_of(
                geometry.images(np.concatenate([longest[0].decoder.decode(longest[1], i, 1) for i in spread]))
            )
        replayed = None
        if self._config.self_replay and shelf.segments:
            source = shelf.segments[self._rng.integers(len(shelf.segments))].source(self.number)
            if self._usable_frames(source):
                decoder = source[0].decoder
                background = decoder.background if isinstance(decoder, PatchDecoder) else self._background
                replayed = geometry.images(self._run(source, at_end=False)), background
        if self._criterion.live and not all(trainer.frozen) and trainer.n_updates % 8 == 7:
            compressor.measure_pass_rates(frames, self._background)
        trainer.learn((geometry.images(frames), self._background), replayed, device)

    def _usable_frames(self, source: Source) -> int:
        return n_frames(source[1]) if source[0].layout == self.layout else 0

    def _run(self, source: Source, at_end: bool) -> Array:
        """Some consecutive frames, without the blank ones that pad stacks."""
        decoder, total = source[0].decoder, n_frames(source[1])
        count = min(total, _RUN_FRAMES, max(_RUN_BYTES // decoder.frame_bytes, 2))
        frames = decoder.decode(
            source[1], total - count if at_end else int(self._rng.integers(total - count + 1)), count
        )
        filled = frames.max(axis=1) > 0
        return frames[filled] if 0 < filled.sum() < count else frames

    def _compressor_for(self, layout: Layout, frames: Array) -> Compressor:
        if self._compressor is None or layout != self.layout:
            if self.trainer and self.trainer.live_table:
                self.trainer.live_table.live = False
            self._compressor = self.format = None
            self.layout = layout
            self._compressor = self._new_compressor(
                *geometry_for(layout.frame_shape, layout.dtype, self._criterion, frames)
            )
        return self._compressor

    def _new_compressor(self, geometry: Geometry, scale: float) -> Compressor:
        return Compressor(Trainer(self._config, geometry, scale, self._criterion.live, self._rng), self._criterion)

    def next_waiting(self, shelf: Shelf) -> int | None:
        """The position of the oldest segment that has not had its first turn, once the model is ready."""
        if not (self.trainer and self.trainer.usable_levels):
            return None
        position = len(shelf.segments)
        while position and shelf.segments[position - 1].order > self._cursor:
            position -= 1
        if position == len(shelf.segments):
            return None
        self._cursor = shelf.segments[position].order
        return position

    def any_revisited(self, shelf: Shelf) -> int | None:
        """The position of a random segment that has had its first turn, to try the improved model on."""
        segments = shelf.segments
        for position in self._rng.integers(len(segments), size=_REVISIT_DRAWS).tolist() if segments else []:
            segment = segments[position]
            if segment.order <= self._cursor and self._can_move(*segment.source(self.number)):
                return position
        return None

    def _can_move(self, format_: Format, track: bytes) -> bool:
        if isinstance(format_.decoder, PatchDecoder):
            # The original is gone, and with it any way to check a bound. Only the paper's rule goes on.
            below_top = format_.decoder.frames_by_level(track)[-1] < n_frames(track)
            return format_.layout == self.layout and self._criterion.live and below_top
        return format_.layout == self.layout and not isinstance(format_.decoder, ProgressiveDecoder)

    def moved(self, segment: Segment, shelf: Shelf) -> Segment | None:
        """The segment at a higher level, if that is allowed and saves bytes."""
        (format_, track), compressor = segment.source(self.number), self._compressor
        if compressor is None or not compressor.trainer.usable_levels or not self._can_move(format_, track):
            return None
        frames = format_.decoder.decode(track, 0, n_frames(track))
        coded = self._coded(compressor, format_.layout, frames, shelf)
        if isinstance(format_.decoder, PatchDecoder):
            most_bytes = len(track) - 1
        elif self._config.force:
            most_bytes = len(coded or b"")
        else:
            is_new = self._furthest < segment.order
            self._furthest = max(self._furthest, segment.order)
            if is_new and self._contest.score(format_, track, len(coded) if coded else frames.size, self._life):
                self._cursor = [-1, 0]  # The segments that the codebook kept get another turn.
            most_bytes = self._contest.most_bytes(format_, track, shelf)
        if (
            not (coded and self.format)
            or len(coded) > most_bytes
            or not any(self.format.decoder.frames_by_level(coded)[1:])
        ):
            return None
        return segment.with_track(self.number, self.format, coded)

    def _coded(self, compressor: Compressor, layout: Layout, frames: Array, shelf: Shelf) -> bytes | None:
        """A track in ``self.format``, after trying a newer one if that is due or the stream has got harder."""

        def attempt() -> tuple[bytes | None, float]:
            assert self.format and isinstance(self.format.decoder, PatchDecoder)
            coded = compressor.compress(self.format.decoder, frames)
            return coded, (len(coded) if coded else frames.size) / len(frames)

        # A decoder is paid for only by the frames that stay. Its background comes from the frames
        # of its trial, so in a short segment that proves little.
        kept_share = shelf.kept_share
        horizon = int(min(kept_share * _HORIZON_FRAMES, kept_share * 16 * len(frames), shelf.n_transitions / 2))
        self._frames_to_trial -= len(frames)
        due = self.format is None or (self._frames_to_trial <= 0 and self._debt_bytes <= 0)
        if due:
            self._renew(compressor, layout, frames, horizon)
        coded, rate = attempt()
        if not due and rate > 1.5 * self._rate and self._renew(compressor, layout, frames, horizon):
            coded, rate = attempt()
        self._debt_bytes -= int(kept_share * len(coded or b""))
        self._rate = max(rate, (rate + 3 * self._rate) / 4)
        return coded

    def _renew(self, compressor: Compressor, layout: Layout, frames: Array, horizon: int) -> bool:
        """Take up a decoder of the present model and background, if it would pay for itself in ``horizon`` frames."""
        self._frames_to_trial = _TRIAL_FRAMES * min(self.slowdown, 8)
        candidate, trial = compressor.new_decoder(frames), trial_of(frames)
        if self.format and isinstance(self.format.decoder, PatchDecoder):
            old, new = (
                len(compressor.compress(each, trial) or trial.tobytes()) for each in (self.format.decoder, candidate)
            )
            if self._debt_bytes > 0 and old < 1.5 * new:
                return False
            # The candidate was tuned on these very frames, which flatters it.
            if (old - 1.05 * new) / len(trial) * horizon < candidate.sizes().total():
                return False
        # The first decoder is of a model that has hardly begun, and should not be held on to.
        self._debt_bytes = _SERVICE * candidate.sizes().total() if self.format else 0
        self.format = Format(layout, candidate)
        return True

    def sizes(self) -> Counter[str]:
        return Counter(model=self._background.nbytes + (self.trainer.nbytes + _OBJECT_BYTES if self.trainer else 0))

    def state(self) -> State:
        trainer = self.trainer
        return {
            "rng": self._rng.bit_generator.state,
            "cursor": self._cursor,
            "furthest": self._furthest,
            "frames_to_trial": self._frames_to_trial,
            "debt_bytes": self._debt_bytes,
            "rate": self._rate,
            "contest": astuple(self._contest),
            "background": self._background,
            "trainer": trainer and {"unit": trainer.geometry.unit, "scale": trainer.scale, **trainer.state()},
        }

    def restore(self, state: State, layout: Layout | None, present: Format | None, formats: list[Format]) -> None:
        """:param formats: all of the field's, so that the live ones read the model's table again."""
        if saved := state["trainer"]:
            assert layout is not None
            geometry = Geometry(layout.frame_shape, layout.dtype, float(saved["unit"]))
            self.layout, self._compressor = layout, self._new_compressor(geometry, float(saved["scale"]))
            self._compressor.trainer.restore(saved)
            self._background = checked(state["background"], state["background"].dtype, *state["background"].shape)
        for format_ in formats:
            if isinstance(format_.decoder, PatchDecoder) and format_.decoder.table.live:
                assert self.trainer and self.trainer.live_table and format_.layout == layout
                format_.decoder.table = self.trainer.live_table
                format_.decoder.check()
        require(present is None or present.layout == layout, "the model does not fit its decoder")
        self.format, self._rate = present, float(state["rate"])
        self._cursor, self._frames_to_trial = [int(value) for value in state["cursor"]], int(state["frames_to_trial"])
        self._furthest = [int(value) for value in state["furthest"]]
        self._debt_bytes = int(state["debt_bytes"])
        neural_rate, track_rate, count, winning_rate = map(float, state["contest"])
        self._contest = Contest(neural_rate, track_rate, int(count), winning_rate)
        self._rng.bit_generator.state = state["rng"]
