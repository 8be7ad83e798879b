"""Train a field's model on the stream, and move its pages up the levels (the paper's Algorithms 1 and 3)."""

from bisect import bisect_right
from collections import Counter
from dataclasses import astuple
from typing import Any

import numpy as np

from ..arrays import Array, Spec, State
from ..checks import checked, require
from ..codecs.aqm.compressor import Compressor, geometry_for, trial_of
from ..codecs.aqm.config import Config, Criterion
from ..codecs.aqm.decoder import PatchDecoder, patch_decoder_of
from ..codecs.aqm.images import MAX_CHANNELS, MIN_SIDE, Geometry, background_of, planes_of
from ..codecs.aqm.trainer import Trainer
from ..codecs.base import n_frames
from ..codecs.layout import Layout
from ..storage.pages import Format, Page, Pages, Source, joined_parts
from ..storage.store import Store
from .contest import CodebookLife, Contest

_MOST_WARM_UP_UPDATES = 2048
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


def _kept_share(pages: Pages) -> float:
    """The share that eviction has left of the steps from the oldest kept to the newest."""
    return pages.n_steps / (pages[-1].opened_at + pages[-1].duration - pages[0].opened_at)


class LossyRecoder:
    """No stored frame depends on the attributes here, except through a live table."""

    def __init__(self, number: int, config: Config, criterion: Criterion, seed: int, life: CodebookLife) -> None:
        """:param number: of the field."""
        self.number, self._config, self._criterion = number, config, criterion
        self._life, self._contest = life, Contest()
        self._rng = np.random.default_rng([seed, number])
        self.layout: Layout | None = None
        self._compressor: Compressor | None = None
        self._background: Array = np.zeros(0, np.uint8)
        self.format: Format | None = None  # The neural one that pages now move to.
        self._cursor = [-1, 0]  # The order of the last page that has had its first turn.
        self._furthest = [-1, 0]  # The same of the newest page that the contest has counted.
        self._frames_to_trial = 0
        self._got_harder = False  # Whether the last page took so many more bytes that a trial is due now.
        self._just_tried = False  # Whether no page has moved since the last trial.
        self._debt_bytes = 0  # Of codes that it has yet to serve before a slightly better one may replace it.
        self._rate = 0.0  # Bytes a frame in that format, lately.

    @property
    def trainer(self) -> Trainer | None:
        return self._compressor.trainer if self._compressor else None

    @property
    def _decoder(self) -> PatchDecoder:
        decoder = self.format and patch_decoder_of(self.format.codec)
        assert decoder
        return decoder

    @property
    def slowdown(self) -> int:
        return self.trainer.slowdown if self.trainer else 1

    def warm_up(self, pages: Pages, layout: Layout, device: Any) -> None:
        """Train on stored frames of this layout until every level is usable."""
        for turn in range(_MOST_WARM_UP_UPDATES if pages and planes_of(layout.frame_shape) else 0):
            if self.trainer and self.layout == layout and len(self.trainer.usable_levels) == self._config.levels:
                return
            source = self._any_track(pages[-1 - turn % len(pages)])
            if source[0].layout == layout:
                self.learn(source, pages, device, at_end=False)

    def _any_track(self, page: Page) -> Source:
        tracks = page.track_list(self.number)
        return page.formats[self.number], tracks[self._rng.integers(len(tracks))]

    def learn(self, new: Source, pages: Pages, device: Any, at_end: bool = True) -> None:
        """One update, on the last frames of a track (or any of them) and on frames replayed from closed pages."""
        format_ = new[0]
        if not planes_of(format_.layout.frame_shape):
            return
        frames = self._run(new, at_end)
        compressor = self._compressor_for(format_.layout, frames)
        trainer, geometry = compressor.trainer, compressor.geometry
        if trainer.n_updates % 8 == 0 or self._background.shape != geometry.image_shape:
            longest = max([new, self._any_track(pages[-1])] if pages else [new], key=self._usable_frames)
            spread = np.unique(np.linspace(0, n_frames(longest[1]) - 1, 15).astype(int)).tolist()
            self._background = background_of(
                geometry.images(np.concatenate([longest[0].codec.decode(longest[1], i, 1) for i in spread]))
            )
        replayed = None
        if self._config.self_replay and pages:
            source = self._any_track(pages[int(self._rng.integers(len(pages)))])
            if self._usable_frames(source):
                own = patch_decoder_of(source[0].codec)
                replayed = geometry.images(self._run(source, at_end=False)), own.background if own else self._background
        if self._criterion.live and not all(trainer.frozen) and trainer.n_updates % 8 == 7:
            compressor.measure_pass_rates(frames, self._background)
        trainer.learn((geometry.images(frames), self._background), replayed, device or "cpu")

    def _usable_frames(self, source: Source) -> int:
        return n_frames(source[1]) if source[0].layout == self.layout else 0

    def _run(self, source: Source, at_end: bool) -> Array:
        """Some consecutive frames, without the blank ones that pad stacks."""
        decoder, total = source[0].codec, n_frames(source[1])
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

    def next_waiting(self, pages: Pages) -> int | None:
        """The position of the oldest page that has not had its first turn, once the model is ready."""
        position = bisect_right(pages, self._cursor, key=lambda page: page.order)
        return position if self.trainer and self.trainer.usable_levels and position < len(pages) else None

    def any_revisited(self, pages: Pages) -> int | None:
        """The position of a random page that has had its first turn, to try the improved model on."""
        for position in self._rng.integers(len(pages), size=_REVISIT_DRAWS).tolist() if pages else []:
            if pages[position].order <= self._cursor and self._can_move(pages[position]):
                return position
        return None

    def _can_move(self, page: Page) -> bool:
        format_ = page.formats[self.number]
        if format_.layout != self.layout or format_.codec.exact:
            return format_.layout == self.layout
        # The original is gone, and with it any way to check a bound. Only the paper's rule goes on.
        if not (self._criterion.live and patch_decoder_of(format_.codec)):
            return False
        return any(format_.codec.frames_by_level(track)[-1] < n_frames(track) for track in page.track_list(self.number))

    def move(self, store: Store, position: int) -> int:
        """Put a page at a higher level, if that is allowed and saves bytes. Return its number of steps.

        A trial of a newer decoder takes as long as that, so where one is due it is all that this call does.
        """
        page, compressor, cursor = store.pages[position], self._compressor, self._cursor
        self._cursor = max(cursor, page.order)
        if compressor is None or not compressor.trainer.usable_levels or not self._can_move(page):
            return page.n_steps
        codec, count = page.formats[self.number].codec, page.n_frames[self.number]
        runs, kept_share = [codec.decode(track) for track in page.track_list(self.number)], _kept_share(store.pages)
        if self.format is None or self._got_harder or (self._frames_to_trial <= 0 and self._debt_bytes <= 0):
            # A decoder is paid for only by the frames that stay, and a short page proves little.
            horizon = min(kept_share * _HORIZON_FRAMES, kept_share * 16 * count, store.pages.n_steps / 2)
            self._renew(compressor, np.concatenate(runs), int(horizon))
            self._cursor = cursor
            return page.n_steps // 2
        coded = [track for run in runs if (track := compressor.compress(self._decoder, run)) is not None]
        if len(coded) < len(runs):
            coded = []
        n_bytes = sum(map(len, coded)) if coded else count * codec.frame_bytes
        if n_bytes / count > 1.5 * self._rate and not self._just_tried:
            self._got_harder, self._cursor = True, cursor
            return page.n_steps // 2
        self._frames_to_trial -= count
        self._just_tried = False
        self._debt_bytes -= int(kept_share * n_bytes) if coded else 0
        self._rate = max(n_bytes / count, (n_bytes / count + 3 * self._rate) / 4)

        if not codec.exact:
            most_bytes = len(page.tracks[self.number]) - 1
        elif self._config.force:
            most_bytes = n_bytes
        else:
            is_new = self._furthest < page.order
            self._furthest = max(self._furthest, page.order)
            if is_new and self._contest.score(page, self.number, n_bytes, self._life):
                self._cursor = [-1, 0]  # The pages that the codebook kept get another turn.
            most_bytes = self._contest.most_bytes(page, self.number, store.pages)
        is_neural = any(any(self._decoder.frames_by_level(track)[1:]) for track in coded)
        if coded and self.format and is_neural and n_bytes <= most_bytes:
            store.replace({position: page.changed(coded={self.number: (self.format, joined_parts(coded))})})
        return page.n_steps

    def _renew(self, compressor: Compressor, frames: Array, horizon: int) -> None:
        """Take up a decoder of the present model and background, if it would pay for itself in ``horizon`` frames."""
        self._frames_to_trial = _TRIAL_FRAMES * min(self.slowdown, 8)
        self._got_harder, self._just_tried = False, True
        candidate, trial = compressor.new_decoder(frames, self._background), trial_of(frames)
        if self.format:
            coded = [compressor.compress(decoder, trial) for decoder in (self._decoder, candidate)]
            old, new = (trial.size if track is None else len(track) for track in coded)
            if self._debt_bytes > 0 and old < 1.5 * new:
                return
            # The candidate was tuned on these very frames, which flatters it.
            if (old - 1.05 * new) / len(trial) * horizon < candidate.sizes().total():
                return
        # The first decoder is of a model that has hardly begun, and should not be held on to.
        self._debt_bytes = _SERVICE * candidate.sizes().total() if self.format else 0
        assert self.layout
        self.format = Format(self.layout, candidate)

    def stats(self) -> dict[str, float]:
        if (trainer := self.trainer) is None:
            return {}
        squared_unit, drift = trainer.geometry.unit**2, trainer.drift()
        return {
            "aqm_updates": trainer.n_updates,
            "aqm_slowdown": trainer.slowdown,
            "aqm_streaming_error": trainer.streaming_error * squared_unit,
            "aqm_frozen_levels": sum(trainer.frozen),
            **({} if drift is None else {"aqm_drift": drift * squared_unit}),
        }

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
            "trial": [self._got_harder, self._just_tried],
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
            if (decoder := patch_decoder_of(format_.codec)) and decoder.table.live:
                assert self.trainer and self.trainer.live_table and format_.layout == layout
                decoder.table = self.trainer.live_table
                decoder.check()
        fits = present is None or (present.layout == layout and patch_decoder_of(present.codec))
        require(fits, "the model does not fit its decoder")
        self.format, self._rate = present, float(state["rate"])
        self._cursor, self._frames_to_trial = [int(value) for value in state["cursor"]], int(state["frames_to_trial"])
        self._furthest = [int(value) for value in state["furthest"]]
        self._debt_bytes = int(state["debt_bytes"])
        self._got_harder, self._just_tried = map(bool, state.get("trial", (False, False)))
        neural_rate, track_rate, count, winning_rate = map(float, state["contest"])
        self._contest = Contest(neural_rate, track_rate, int(count), winning_rate)
        self._rng.bit_generator.state = state["rng"]
