"""Move a field's pages from their exact codec to a lossy one, where that saves bytes."""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import astuple

import numpy as np

from ..arrays import Array, State
from ..checks import checked, require
from ..codecs.aqm.config import Criterion, mean_squared_error
from ..codecs.aqm.decoder import WordDecoder
from ..codecs.aqm.trainer import Encoder
from ..codecs.base import check_track
from ..codecs.layout import Layout
from ..codecs.rounded import Rounded
from ..storage.pages import Format, Page, Pages, Source, joined_parts
from ..storage.store import Store
from . import recodings, samples
from .contest import CodebookLife, Contest
from .recodings import Recoding
from .settings import Settings
from .teacher import Teacher

_TRIAL_FRAMES = 1024  # Frames that come by between two trials, at the full pace of training.
_HORIZON_FRAMES = 8192  # The most that a newer decoder is expected to serve.
_SERVICE = 8  # Times its own size, which holds decoders to a small share of the memory.
# A model that has stored nothing for so many trials is given up. One that it loses to rounding counts as several,
# since a young exact codebook may keep its pages for long against a model that will win in the end.
_IDLE_TRIALS, _LOST_TRIAL = 12, 3
_WITNESS_BYTES = 16 << 10
_REVISIT_DRAWS = 64


def _kept_share(pages: Pages) -> float:
    """The share that eviction has left of the steps from the oldest kept to the newest."""
    return pages.n_steps / (pages[-1].opened_at + pages[-1].duration - pages[0].opened_at)


class LossyRecoder:
    """No stored frame depends on the attributes here, except under the option ``drift``.

    :param number: of the field.
    :param n_lossy: how many fields have a recoder.
    """

    def __init__(self, number: int, criterion: Criterion, settings: Settings, capacity: int, n_lossy: int) -> None:
        self.number, self._config, self._criterion = number, settings.aqm, criterion
        self._is_forced = settings.aqm.force or settings.aqm.drift
        self._life, self._contest = CodebookLife.of(capacity, settings.max_bytes), Contest()
        self._rng = np.random.default_rng([settings.seed, number])
        budget = (settings.max_bytes or math.inf) / n_lossy
        self.teacher = Teacher(number, settings.aqm, criterion, capacity, budget, self._rng)
        self._present: tuple[Format, Recoding] | None = None  # What pages now move to.
        self._cursor = [-1, 0]  # The order of the last page that has had its first turn.
        self._furthest = [-1, 0]  # The same of the newest page that the contest has counted.
        self._frames_to_trial = 0
        self._got_harder = False  # Whether the last page took so many more bytes that a trial is due now.
        self._just_tried = False  # Whether no page has come by since the last trial.
        self._n_trials = self._idle_trials = 0  # Of this model, and since it last stored a page.
        self._debt_bytes = 0  # Of codes that the decoder has yet to serve before a slightly better one may replace it.
        self._rate = 0.0  # Bytes a frame in the present format, lately.
        self._witness: list[Array] = []  # Under ``drift``, some of the first frames stored, and their track.

    @property
    def layout(self) -> Layout | None:
        return self.teacher.layout

    @property
    def format(self) -> Format | None:
        return self._present[0] if self._present and self._present[0].layout == self.layout else None

    @property
    def _is_ready(self) -> bool:
        """Pages wait for the first model, but not for a later one."""
        return self.format is not None or self.teacher.is_ready

    @property
    def beats_codebook(self) -> bool:
        return self._is_forced or self._contest.winning_rate > 0

    def learn(self, new: Source, pages: Pages, device: object) -> None:
        self.teacher.learn(new, pages, device)
        trainer = self.teacher.trainer
        if self._config.drift and self._present and self.format and trainer:
            decoder = self._present[1].codec
            if isinstance(decoder, WordDecoder):
                encoder, decoder.painter = trainer.bake(decoder.painter.level, decoder.painter.steps)
                self._present = self.format, Recoding(decoder, encoder)

    def next_waiting(self, pages: Pages) -> int | None:
        """The position of the oldest page that has not had its first turn, once the model is ready."""
        position = bisect_right(pages, self._cursor, key=lambda page: page.order)
        return position if self._is_ready and position < len(pages) else None

    def any_revisited(self, pages: Pages) -> int | None:
        """The position of a random page that has had its first turn, to try the improved model on."""
        for position in self._rng.integers(len(pages), size=_REVISIT_DRAWS).tolist() if pages else []:
            if pages[position].order <= self._cursor and self._can_move(pages[position]):
                return position
        return None

    def _can_move(self, page: Page) -> bool:
        """Once the original is gone, so is any way to check a criterion."""
        return page.formats[self.number].codec.exact and page.formats[self.number].layout == self.layout

    def move(self, store: Store, position: int) -> int:
        """Recode a page, if that is allowed and saves bytes. Return its number of steps.

        A trial of other codecs takes as long as that, so where one is due it is all that this call does.
        """
        page, cursor = store.pages[position], self._cursor
        self._cursor = max(cursor, page.order)
        if not (self._is_ready and self._can_move(page)):
            return page.n_steps
        codec, count = page.formats[self.number].codec, page.n_frames[self.number]
        is_due = self._frames_to_trial <= 0 and self._debt_bytes <= 0
        if self.format is None or (not self._config.drift and (self._got_harder or is_due)):
            self._hold_trial(
                np.concatenate([codec.decode(track) for track in page.track_list(self.number)]), store.pages
            )
            self._cursor = cursor
            return page.n_steps // 2

        most_bytes = math.inf if self._is_forced else self._contest.most_bytes(page, self.number, store.pages)
        coded, n_bytes = None, int(self._rate * count)
        # A decoder that has been losing is not given the time for a page on which it is likely to lose again.
        is_losing = isinstance(self.format.codec, WordDecoder) and self._idle_trials > 1
        if not (is_losing and n_bytes > 1.25 * most_bytes):
            coded = self._tracks(page)
            n_bytes = sum(map(len, coded)) if coded else count * codec.frame_bytes
            if n_bytes / count > 1.5 * self._rate and not (self._just_tried or self._config.drift):
                self._got_harder, self._cursor = True, cursor
                return page.n_steps // 2
            self._rate = max(n_bytes / count, (n_bytes / count + 3 * self._rate) / 4)
        self._frames_to_trial, self._just_tried = self._frames_to_trial - count, False
        self._debt_bytes -= int(_kept_share(store.pages) * n_bytes)
        if isinstance(self.format.codec, WordDecoder):
            n_bytes += n_bytes // _SERVICE  # Its share of the decoders.
        if self._furthest < page.order and not self._is_forced:
            self._furthest = page.order
            if self._contest.score(page, self.number, n_bytes, self._life):
                self._cursor = [-1, 0]  # The pages that the codebook kept get another turn.
        if coded and n_bytes <= most_bytes:
            store.replace({position: page.changed(coded={self.number: (self.format, joined_parts(coded))})})
            if isinstance(self.format.codec, WordDecoder):
                self._idle_trials = 0
        return page.n_steps

    def _tracks(self, page: Page) -> list[Array] | None:
        assert self._present
        coded = []
        for old in page.track_list(self.number):
            track = self._present[1].track(page.formats[self.number].codec.decode(old), self._criterion, self._config)
            if track is None:
                return None
            coded.append(track)
        return coded

    def _hold_trial(self, frames: Array, pages: Pages) -> None:
        """Take up the best codec for these frames, if it would pay for itself."""
        teacher, layout = self.teacher, self.layout
        assert layout and teacher.geometry
        if self._idle_trials >= _IDLE_TRIALS and not self._is_forced:
            teacher.give_up()
            self._present, self._n_trials, self._idle_trials = None, 0, 0
        self._frames_to_trial = _TRIAL_FRAMES * min(teacher.slowdown, 8)
        self._got_harder, self._just_tried = False, True
        (seen, unseen), tried = samples.trial_frames(frames, pages, self.number, layout, self._rng), []
        if teacher.trainer and teacher.is_ready:
            tried.append(recodings.best_level(teacher.trainer, self._levels_to_try(), self._criterion, seen, unseen))
        if not (tried and self._is_forced):
            tried.append(recodings.best_rounding(teacher.geometry, self._criterion, unseen))
        best, rate = recodings.best_of(tried)
        if tried[0][0].encoder:
            self._n_trials += 1
            self._idle_trials += 1 if best.encoder else _LOST_TRIAL
        if self._present and self.format:
            track, present = self._present[1].track(unseen, self._criterion, self._config), self._present[1]
            self._rate = unseen.shape[1] if track is None else len(track) / len(unseen)
            old, new = self._rate * present.handicap, rate * best.handicap
            # A decoder is paid for only by the frames that stay.
            horizon = min(_kept_share(pages) * _HORIZON_FRAMES, pages.n_steps)
            if best.codec == present.codec or (self._debt_bytes > 0 and old < 1.5 * new):
                return
            if (old - new) * horizon <= best.codec.sizes().total():
                return
        # The first decoder is of a model that has hardly begun, and should not be held on to.
        self._debt_bytes = _SERVICE * best.codec.sizes().total() if self.format else 0
        self._present, self._rate = (Format(layout, best.codec), best), rate
        if self._config.drift:
            first = frames[: max(_WITNESS_BYTES // layout.frame_bytes, 1)].copy()
            track = best.track(first, self._criterion, self._config)
            self._witness = [] if track is None else [first, track]

    def _levels_to_try(self) -> list[int]:
        """All of them at the 1st, 2nd, 4th, ... trial, and else the present one."""
        if not self._config.adaptive:
            return [self._config.levels]
        codec = self.format and self.format.codec
        if isinstance(codec, WordDecoder) and (self._n_trials + 1).bit_count() > 1:
            return [codec.painter.level]
        return list(range(1, self._config.levels + 1))

    def stats(self) -> dict[str, float]:
        if (trainer := self.teacher.trainer) is None:
            return {}
        geometry = trainer.grid.geometry
        stats = {
            "aqm_updates": trainer.model.n_updates,
            "aqm_slowdown": trainer.slowdown,
            "aqm_streaming_error": trainer.streaming_error * geometry.unit**2,
            "aqm_frozen_levels": self._config.levels if trainer.frozen else 0,
        }
        if self._witness and self.format:
            originals, rebuilt = self._witness[0], self.format.codec.decode(self._witness[1])
            stats["aqm_drift"] = float(mean_squared_error(geometry.values(originals), geometry.values(rebuilt)).mean())
        return stats

    def sizes(self) -> Counter[str]:
        encoder = self._present and self._present[1].encoder
        own_bytes = (encoder.nbytes if encoder else 0) + sum(array.nbytes for array in self._witness)
        return Counter(model=self.teacher.nbytes + own_bytes)

    def state(self) -> State:
        encoder = self._present and self.format and self._present[1].encoder
        return {
            "rng": self._rng.bit_generator.state,
            "cursor": self._cursor,
            "furthest": self._furthest,
            "counts": [self._frames_to_trial, self._debt_bytes, self._n_trials, self._idle_trials],
            "trial": [self._got_harder, self._just_tried],
            "rate": self._rate,
            "contest": astuple(self._contest),
            "witness": self._witness if self.format else [],
            "encoder": encoder and encoder.state(),
            "teacher": self.teacher.state(),
        }

    def restore(self, state: State, layout: Layout | None, present: Format | None) -> None:
        if "teacher" not in state:  # An earlier release's model cannot go on, so a new one starts.
            return
        self.teacher.restore(state["teacher"], layout)
        if present:
            codec = present.codec
            require(present.layout == layout and isinstance(codec, Rounded | WordDecoder), "no model fits its decoder")
            assert isinstance(codec, Rounded | WordDecoder)
            encoder = Encoder.from_state(state["encoder"], codec.painter) if isinstance(codec, WordDecoder) else None
            self._present = present, Recoding(codec, encoder)
        if state["witness"] and layout:
            originals, track = state["witness"]
            self._witness = [checked(originals, np.uint8, None, layout.frame_bytes), checked(track, np.uint8, None)]
            check_track(track)
        self._cursor, self._furthest = ([int(value) for value in state[name]] for name in ("cursor", "furthest"))
        self._frames_to_trial, self._debt_bytes, self._n_trials, self._idle_trials = map(int, state["counts"])
        self._got_harder, self._just_tried = map(bool, state["trial"])
        self._rate = float(state["rate"])
        require(0 <= self._rate < 1 << 40, "a rate is impossible")
        neural_rate, track_rate, count, winning_rate = map(float, state["contest"])
        self._contest = Contest(neural_rate, track_rate, int(count), winning_rate)
        self._rng.bit_generator.state = state["rng"]
