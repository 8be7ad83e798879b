"""One entry of the observations: which layout and which exact codec its next frames get."""

import functools

import numpy as np

from ..arrays import Array
from ..codecs.base import State, Writer, n_frames
from ..codecs.chunks import Chunks, Plain
from ..codecs.fallback import TRIAL_FRAMES, Fallback, best_fallback
from ..codecs.sparse import Sparse
from ..codecs.tiles.codebook import Codebook
from .layout import Layout, find_layout
from .segment import Format

SMALL_FRAME_BYTES = 256  # Below this, frames are plain until zstd shows that coding them would earn its time.
_MOST_RESERVED_BYTES, _MOST_FORESEEN_BYTES = 32 << 10, 4 << 20
_MAX_PATIENCE = 4096
_SHORT_TRY_FRAMES = 8192
_FALLBACK_FRAMES = 128  # Between trials, which take as long as many adds.

# A batch costs a call for each format in it, so a stream that comes back to a fallback gets the same one.
_fallback_format = functools.lru_cache(64)(Format)


class Field:
    """Chooses by measured size. Tiles are used while all their bytes, codebook included, stay under
    zstd's, plus a sixteenth, plus an allowance; comparing chunk by chunk would starve a codebook before it pays.

    No stored frame depends on anything here, so an interrupted update can cost only bytes.

    :param allowance_bytes: how far tiles may fall behind zstd.
    :param retries: whether tiles that lost get more tries on a like stream. Under a budget, each evicts data.
    :param coded: False keeps frames plain.
    :param sampled: False if tracks will only be read whole.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[np.generic],
        allowance_bytes: int,
        retries: bool,
        coded: bool = True,
        sampled: bool = True,
    ) -> None:
        self.shape, self.dtype, self._coded, self._sampled = shape, dtype, coded, sampled
        self.layout = Layout(shape, dtype)
        self.format: Format | None = None  # Chosen when the next block opens, if None.
        self.track_size = 0  # Of the last open tracks, so that the next need not grow again.
        self.n_watched = 0  # Steps since the layout was last sought,
        self._misses = 0.0  # how many of them shared no frame,
        self._patience = 1  # and how many must before it is sought again.
        self._allowance, self._retries = allowance_bytes, retries
        self._credit = allowance_bytes
        self._unsettled_bytes = self._unsettled_frames = 0
        self._fallback_rate = 0.0  # The fallback's bytes a frame when tiles lost to it, or were tried again.

    @property
    def codebook(self) -> Codebook | None:
        decoder = self.format.decoder if self.format else None
        return decoder if isinstance(decoder, Codebook) else None

    def open(self, n_streams: int) -> tuple[Format, Writer]:
        if self.format is None:
            size, row_bytes = self.layout.frame_bytes, self.layout.row_bytes
            coded = self._coded and (size >= SMALL_FRAME_BYTES or self._fallback_rate > 0)
            self.format = (
                Format(self.layout, Codebook(size, row_bytes)) if coded else _fallback_format(self.layout, Plain(size))
            )
        decoder = self.format.decoder
        assert isinstance(decoder, Codebook | Fallback)
        writer = decoder.writer(n_streams)
        # Where frames hardly shrink, a track gets as long as the last, and growing it would cost more than filling it.
        foreseen = not self._coded or (self._retries and isinstance(decoder, Plain | Sparse))
        writer.reserve(min(self.track_size, _MOST_FORESEEN_BYTES if foreseen else _MOST_RESERVED_BYTES))
        return self.format, writer

    def retire(self, successor: Fallback | None = None) -> None:
        """Write no more in the present format, but in ``successor`` or a new codebook."""
        codebook = self.codebook
        self.format = _fallback_format(self.layout, successor) if successor else None
        if codebook:
            codebook.seal()

    def count_miss(self, share: float, before: Array, after: Array) -> None:
        """Note a step at which this share of the streams shared no frame, and now and then seek a better layout."""
        self._misses += share
        if self._misses >= self._patience:
            mostly_missing = self.n_watched >= 8 and 2 * self._misses > self.n_watched
            self._patience, self._misses, self.n_watched = min(2 * self._patience, _MAX_PATIENCE), 0.0, 0
            self.adopt(find_layout(before, after) or (Layout(self.shape, self.dtype) if mostly_missing else None))

    def adopt(self, layout: Layout | None) -> None:
        if layout and layout != self.layout:
            self.retire()  # First, so that a format never outlives its layout.
            self.layout = layout

    def settle(self, spent_bytes: int, new_frames: int, track: Array) -> None:
        """Account for frames written in the present format, and change it if a recent ``track`` says so."""
        self._unsettled_bytes += spent_bytes
        self._unsettled_frames += new_frames
        count = min(n_frames(track), TRIAL_FRAMES)
        frame_bytes = self.layout.frame_bytes
        if not (self.format and self._coded and count) or self._unsettled_bytes < self._allowance // 16:
            return
        too_few = self._unsettled_frames < _FALLBACK_FRAMES or (
            frame_bytes < SMALL_FRAME_BYTES and count < TRIAL_FRAMES
        )
        if self._sampled and not self.codebook and too_few:
            return
        recent = self.format.decoder.decode(track, n_frames(track) - count, count)
        is_vector = max(self.layout.frame_shape, default=1) * self.dtype.itemsize == frame_bytes
        fallback, rate = best_fallback(recent, self._sampled and is_vector)
        spent, par = self._unsettled_bytes, int(rate * self._unsettled_frames)
        self._unsettled_bytes = self._unsettled_frames = 0
        if self.codebook:
            # The larger the codebook, the longer a bad patch it is worth sitting out.
            self._credit = min(self._credit + par + par // 16 - spent, self._allowance + self.codebook.tape.nbytes)
            if self._credit < -2 * frame_bytes:  # A codebook's first anchors are a fixed cost.
                # After a short try, the stream has to turn simpler than it was when that began.
                short = self._fallback_rate and self.codebook.n_written < _SHORT_TRY_FRAMES
                self._fallback_rate = min(rate, self._fallback_rate) if short else rate
                self.retire(fallback)
            return
        # Tiles get another try once it would add 3% at worst, or when the stream has turned simpler.
        self._credit += spent // 32 if self._retries else 0
        may_pay = isinstance(fallback, Chunks) or (frame_bytes >= SMALL_FRAME_BYTES and not is_vector)
        if may_pay and (self._credit >= self._allowance or rate < self._fallback_rate / 3):
            self._credit, self._fallback_rate = self._allowance, rate
            self.retire()
        elif fallback != self.format.decoder:
            self.retire(fallback)

    def state(self) -> State:
        return {
            "watch": [self.n_watched, self._misses, self._patience],
            "credit": self._credit,
            "track_size": self.track_size,
            "unsettled": [self._unsettled_bytes, self._unsettled_frames],
            "fallback_rate": self._fallback_rate,
        }

    def restore(self, state: State, layout: Layout, format_: Format | None) -> None:
        self.layout, self.format = layout, format_
        n_watched, misses, patience = state["watch"]
        self.n_watched, self._misses, self._patience = int(n_watched), float(misses), int(patience)
        self._credit, self.track_size = int(state["credit"]), int(state["track_size"])
        self._unsettled_bytes, self._unsettled_frames = map(int, state["unsettled"])
        self._fallback_rate = float(state["fallback_rate"])
