"""Which layout and which exact codec a field's next frames get."""

import functools

import numpy as np

from ..arrays import Array, Spec, State
from ..checks import checked
from ..codecs import registry
from ..codecs.base import Codec, Track, n_frames
from ..codecs.chunks import Chunks
from ..codecs.layout import Layout, find_layout
from ..codecs.plain import Plain
from ..storage.block import OpenTracks
from ..storage.pages import Format
from ..storage.staging import Pair

SMALL_FRAME_BYTES = 256  # Below this, frames are plain until a trial shows that coding them would earn its time.
_MOST_RESERVED_BYTES, _MOST_FORESEEN_BYTES = 32 << 10, 4 << 20
_MAX_PATIENCE = 4096
_SHORT_TRY_FRAMES = 8192
_FRAMES_BETWEEN_TRIALS = 256  # A trial takes as long as many adds.
_MOST_TRIAL_BYTES = 4 << 20

# A batch costs a call for each format in it, so a stream that comes back to a fixed codec gets the same format.
_fixed_format = functools.lru_cache(64)(Format)


def format_of(layout: Layout, codec: Codec) -> Format:
    return _fixed_format(layout, codec) if codec.exact and not codec.learns else Format(layout, codec)


class CodecChooser:
    """Chooses by measured size, between a codec that learns and the best of the fixed ones.

    The one that learns is used while all its bytes, words included, stay under the other's, plus a sixteenth,
    plus an allowance. Comparing chunk by chunk would starve it before it pays. No stored frame depends on
    anything here, so an interrupted update can cost only bytes.

    :param allowance_bytes: how far the codec that learns may fall behind.
    :param retries: whether it gets more tries on a like stream once it has lost. Under a budget, each evicts data.
    :param coded: False keeps frames plain.
    :param for_wire: whether tracks are to be sent, and so will only be read whole.
    """

    def __init__(
        self, spec: Spec, allowance_bytes: int, retries: bool, coded: bool = True, for_wire: bool = False
    ) -> None:
        self._coded, self._for_wire = coded, for_wire
        self.layout = Layout(*spec)
        self.format: Format | None = None  # Chosen when the next block opens, if None.
        self.track_size = 0  # Of the last open tracks, so that the next need not grow again.
        self._looked_at = 0  # When the layout was last sought, in steps of a stream.
        self._misses = 0.0  # How many steps have shared no frame since,
        self._patience = 1  # and how many must before it is sought again.
        self._earlier: tuple[int, Array] | None = None  # A stream and its stack, to compare with its next one.
        self._allowance, self._retries = allowance_bytes, retries
        self._credit = allowance_bytes
        self._unsettled_bytes = self._unsettled_frames = 0
        self._fixed_rate = 0.0  # The fixed codec's bytes a frame when the other lost to it, or was tried again.

    @property
    def learner(self) -> Codec | None:
        """The present codec, if it learns."""
        return self.format.codec if self.format and self.format.codec.learns else None

    def present_format(self) -> Format:
        if self.format is None:
            if self._coded and (self.layout.frame_bytes >= SMALL_FRAME_BYTES or self._fixed_rate > 0):
                self.format = Format(self.layout, registry.new_learning_codec(self.layout))
            else:
                self.format = _fixed_format(self.layout, Plain(self.layout.frame_bytes))
        return self.format

    def open(self, n_streams: int, closed: OpenTracks | None = None) -> OpenTracks:
        """:param closed: tracks that nothing reads any more."""
        format_ = self.present_format()
        writer = format_.codec.writer(n_streams)
        # Where frames hardly shrink, a track gets as long as the last, and growing it would cost more than filling it.
        foreseen = not self._coded or (self._retries and not format_.codec.learns and not format_.codec.slow)
        if foreseen and closed and closed.format is format_:
            writer.reuse(closed.writer.tracks)
        writer.reserve(min(self.track_size, _MOST_FORESEEN_BYTES if foreseen else _MOST_RESERVED_BYTES))
        return OpenTracks(format_, writer)

    def retire(self, successor: Codec | None = None) -> None:
        """Write no more in the present format, but in ``successor`` or in a new codec that learns."""
        learner = self.learner
        self.format = _fixed_format(self.layout, successor) if successor else None
        if learner:
            learner.seal()

    def stop_learning(self) -> None:
        """Go on with a fixed codec, since frames will not stay exact for long enough to pay for a codebook."""
        if self.learner:
            self._credit = 0
            self.retire(Chunks(self.layout.frame_bytes, differenced=False))

    def adopt(self, layout: Layout | None) -> None:
        if layout and layout != self.layout:
            self.retire()  # First, so that a format never outlives its layout.
            self.layout = layout

    def seek_layout(self, pair: Pair, streams: Array) -> Layout | None:
        """The layout that these steps show. A field without a twin shows it only at the stream's next step."""
        values, twins = pair
        if twins is not None:
            return find_layout(values, twins)
        self._earlier = int(streams[0]), values[:1].copy()
        return None

    def note_misses(self, n_missed: int, pair: Pair, streams: Array, step: int) -> None:
        """Count steps that shared no frame, and now and then seek a better layout."""
        if self._earlier and self._earlier[0] in streams:
            (stream, earlier), self._earlier = self._earlier, None
            self.adopt(find_layout(earlier, pair[0][streams == stream]))
        self._misses += n_missed / len(streams)
        if self._misses >= self._patience:
            n_watched = step - self._looked_at
            mostly_missing = n_watched >= 8 and 2 * self._misses > n_watched
            self._patience, self._misses, self._looked_at = min(2 * self._patience, _MAX_PATIENCE), 0.0, step
            unstacked = Layout(self.layout.shape, self.layout.dtype)
            self.adopt(self.seek_layout(pair, streams) or (unstacked if mostly_missing else None))

    def settle(self, spent_bytes: int, new_frames: int, track: Track) -> None:
        """Account for frames written in the present format, and change it if a recent ``track`` says so."""
        self._unsettled_bytes += spent_bytes
        self._unsettled_frames += new_frames
        count = min(n_frames(track), registry.TRIAL_FRAMES, max(_MOST_TRIAL_BYTES // self.layout.frame_bytes, 2))
        is_small = self.layout.frame_bytes < SMALL_FRAME_BYTES
        if not (self.format and self._coded and count) or self._unsettled_bytes < self._allowance // 16:
            return
        too_few = self._unsettled_frames < _FRAMES_BETWEEN_TRIALS or (is_small and count < registry.TRIAL_FRAMES)
        if too_few and not (self._for_wire or self.learner):
            return
        recent = self.format.codec.decode(track, n_frames(track) - count)
        spent, count = self._unsettled_bytes, self._unsettled_frames
        self._unsettled_bytes = self._unsettled_frames = 0
        learner = self.learner
        # The more it has learned, the longer a bad patch it is worth sitting out.
        most_credit = self._allowance + learner.sizes()["codebook"] if learner else 0
        if learner:
            # While it does well, zstd alone is par. That spares games the time of a trial of every codec.
            par = int(registry.slow_rate(self.layout, recent) * count)
            if (credit := min(self._credit + par + par // 16 - spent, most_credit)) > self._allowance // 2:
                self._credit = credit
                return
        fixed, rate = registry.best_fixed_codec(self.layout, recent, self.format.codec, self._for_wire)
        if learner:
            par = int(rate * count)
            self._credit = min(self._credit + par + par // 16 - spent, most_credit)
            if self._credit < -2 * self.layout.frame_bytes:  # Its first whole frames are a fixed cost.
                if self._fixed_rate and learner.n_written < _SHORT_TRY_FRAMES:
                    # After a short try, the stream has to turn simpler than it was when that began.
                    rate = min(rate, self._fixed_rate)
                self._fixed_rate = rate
                self.retire(fixed)
            return
        # Learning gets another try once that would add 3% at worst, or when the stream has turned simpler.
        if self._retries:
            self._credit += spent // 32
        may_pay = fixed.slow or not (is_small or self.layout.is_vector)
        if may_pay and (self._credit >= self._allowance or rate < self._fixed_rate / 3):
            self._credit, self._fixed_rate = self._allowance, rate
            self.retire()
        elif fixed != self.format.codec:
            self.retire(fixed)

    def state(self, step: int) -> State:
        return {
            "watch": [step - self._looked_at, self._misses, self._patience],
            "credit": self._credit,
            "track_size": self.track_size,
            "unsettled": [self._unsettled_bytes, self._unsettled_frames],
            "fallback_rate": self._fixed_rate,
            "earlier": self._earlier and [self._earlier[0], np.frombuffer(self._earlier[1].tobytes(), np.uint8)],
        }

    def restore(self, state: State, layout: Layout, format_: Format | None, step: int) -> None:
        self.layout, self.format = layout, format_
        n_watched, misses, patience = state["watch"]
        self._looked_at, self._misses, self._patience = step - int(n_watched), float(misses), int(patience)
        self._credit, self.track_size = int(state["credit"]), int(state["track_size"])
        self._unsettled_bytes, self._unsettled_frames = map(int, state["unsettled"])
        self._fixed_rate = float(state["fallback_rate"])
        if earlier := state.get("earlier"):
            stack = checked(earlier[1], np.uint8, layout.depth * layout.frame_bytes)
            self._earlier = int(earlier[0]), stack.view(layout.dtype).reshape(1, *layout.shape)
