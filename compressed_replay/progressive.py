"""A codec for clips that may be cut short on their way."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch

from .arrays import Array, State
from .checks import real_number, whole_number
from .codecs.pnc.clips import MAX_CHANNELS
from .codecs.pnc.decoder import ProgressiveDecoder, progressive_decoder_of, track_of
from .codecs.pnc.footage import Footage
from .codecs.pnc.grid import Grid
from .codecs.pnc.teacher import Teacher
from .codecs.pnc.training import Training
from .storage import files

_KIND = "ProgressiveCodec"
_WORD_BYTES = 48_000


class ProgressiveCodec:
    """Codes clips of frames with the most important bytes first, after Wang et al. (2023).

    Make one with ``fit`` or ``load``. It never changes, so threads can share it.

    :param decoder: all that the codec consists of, in the form that a store keeps.
    """

    def __init__(self, decoder: ProgressiveDecoder) -> None:
        if progressive_decoder_of(decoder) is None:
            raise TypeError("Make a codec with ProgressiveCodec.fit(frames) or ProgressiveCodec.load(path).")
        self.decoder = decoder

    @classmethod
    def fit(
        cls,
        frames: Array | Sequence[Array],
        steps: int = 3000,
        teacher: Callable[[torch.Tensor], torch.Tensor] | None = None,
        *,
        temperature: float | None = None,
        history: int | None = None,
        start: ProgressiveCodec | None = None,
        channels: int | None = None,
        word_bytes: int | None = None,
        taildrop: bool = True,
        seed: int = 0,
        stop: threading.Event | None = None,
    ) -> Self:
        """Train a codec on the CPU. No global generator or setting is used, so any thread may call this.

        :param frames: consecutive uint8 frames, (n, height, width) or with channels first or last; or a list
            of such runs.
        :param steps: of training. With a teacher, the last third also distil it.
        :param teacher: gives logits or Q-values, (batch, classes), for float pixels from 0 to 255, and is
            differentiable in them. A module is copied and left as it is.
        :param temperature: divides the teacher's outputs before the softmax. By default it follows their spread.
        :param history: the teacher gets stacks, (batch, history, *frame shape), rather than single frames. One
            with an ``observation_space``, such as SB3's ``q_net``, gets stacks in that shape and needs no history.
        :param start: a codec to go on from. It is not changed, and its background is kept.
        :param channels: 1 to 8. By default 8, or as many as ``start`` has.
        :param word_bytes: the most that the first channel's words may add to the encoder, deflated; by default
            48,000. With 0, or one channel, every channel is a feature of the network, as in the paper.
        :param taildrop: if false, train for whole clips only, as a fixed-rate autoencoder.
        :param stop: once it is set, return the codec as trained so far.
        """
        steps, seed = whole_number("steps", steps, least=0), whole_number("seed", seed, least=0, most=1 << 64)
        history = None if history is None else whole_number("history", history)
        temperature = None if temperature is None else real_number("temperature", temperature, 1e-9, 1e9)
        channels = None if channels is None else whole_number("channels", channels, most=MAX_CHANNELS)
        if teacher is None and (history or temperature):
            raise ValueError("history and temperature describe a teacher, but none was given.")
        if start is not None and not isinstance(start, ProgressiveCodec):
            raise TypeError(f"start must be a ProgressiveCodec, not {type(start).__name__}.")
        if start:
            _check_same_channels(start, channels, word_bytes)
        word_bytes = _WORD_BYTES if word_bytes is None else whole_number("word_bytes", word_bytes, least=0)
        n_channels = start.n_channels if start else channels or MAX_CHANNELS
        n_features = start.decoder.encoder.n_features if start else max(n_channels - bool(word_bytes), 1)
        footage, rng, stop = _footage(frames, start), np.random.default_rng(seed), stop or threading.Event()
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            guide = None if teacher is None else Teacher(teacher, footage, history, temperature)
            if n_features < n_channels:
                footage.fit_words(word_bytes, rng, stop)
            training = Training(footage, start.decoder if start else n_features, taildrop, rng)
            training.run(steps, guide, stop)
            return cls(training.codec(n_channels))

    @property
    def n_channels(self) -> int:
        return self.decoder.encoder.n_channels

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.decoder.encoder.frame_shape

    def encode(self, clip: Array) -> bytes:
        """Code consecutive frames, uint8 (1 to 4,096, *frame_shape), the most important bytes first."""
        return self.decoder.encoder.encode(clip)

    def decode(self, data: bytes) -> Array:
        """All the frames of a clip, as a new array, from its first 32 bytes or more.

        A channel that is cut serves the frames that it reaches. With no channel, frames show the background.
        """
        self.channel_ends(data)
        return self.decoder.decode(track_of([data])).reshape(-1, *self.frame_shape)

    def channel_ends(self, data: bytes) -> list[int]:
        """The offset at which each channel ends, for those that are whole in this prefix of a clip."""
        return self.decoder.encoder.channel_ends(data)

    def state(self) -> State:
        """A tree of arrays and JSON values. It shares memory with the codec: do not change it."""
        return self.decoder.state()

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(ProgressiveDecoder.restored(state))

    def encoder_state(self) -> State:
        """The part of ``state`` that a sender needs, for ``ProgressiveEncoder.from_state``."""
        return self.decoder.encoder.state()

    def save(self, path: files.StrPath) -> None:
        files.write(path, files.pack(_KIND, self.state()))

    @classmethod
    def load(cls, path: files.StrPath) -> Self:
        with files.unpacking(_KIND, files.read(path)) as state:
            return cls.from_state(state)


def _check_same_channels(start: ProgressiveCodec, channels: int | None, word_bytes: int | None) -> None:
    if channels not in (None, start.n_channels):
        raise ValueError(f"channels is {channels}, but the codec to start from has {start.n_channels}.")
    has_words = start.decoder.encoder.n_features < start.n_channels
    if word_bytes is not None and bool(word_bytes) != has_words:
        raise ValueError(
            f"word_bytes is {word_bytes}, but the codec to start from has {'' if has_words else 'no '}words."
        )


def _footage(frames: Any, start: ProgressiveCodec | None) -> Footage:
    given = frames if isinstance(frames, list | tuple) else [frames]
    runs = [run for run in map(np.asarray, given) if run.shape[:1] != (0,)]
    if not runs:
        raise ValueError("There are no frames to fit the codec to.")
    grid = start.decoder.encoder.grid if start else Grid(runs[0].shape[1:])
    return Footage(grid, [grid.flat(run) for run in runs], start.decoder.encoder.words if start else None)
