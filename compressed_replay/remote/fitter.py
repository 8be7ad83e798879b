"""Fit the progressive codec to the exact frames that arrive, and again as the agent changes."""

import copy
import logging
import threading
from collections import deque

import torch
from torch import nn

from ..codecs.base import n_frames
from ..codecs.layout import Layout
from ..codecs.pnc.decoder import progressive_decoder_of
from ..progressive import ProgressiveCodec
from ..sb3.buffer import CompressedReplayBuffer
from ..storage.clip import CodedClip
from ..storage.pages import Format
from .layers import Version

_FIRST_FRAMES = 1000
_MOST_FRAMES, _MOST_BYTES = 8000, 128 << 20  # The second, of frames once decoded.

log = logging.getLogger("compressed_replay.remote")


class _Teacher(nn.Module):
    """A Q-network that takes stacks of frames. A QR-DQN's quantiles are averaged."""

    def __init__(self, network: nn.Module, axis: int) -> None:
        super().__init__()
        self.network, self._axis = network, axis

    def forward(self, stacks: torch.Tensor) -> torch.Tensor:
        values = self.network(torch.cat(stacks.unbind(1), 1 + self._axis))
        return values.mean(dim=1) if values.ndim == 3 else values


class Fitter:
    """Keeps the newest exact clips, still coded, and fits in a thread so that training goes on.

    It fits once it has enough frames, again whenever they have doubled, and then every ``refresh_every`` transitions.
    """

    def __init__(self, buffer: CompressedReplayBuffer, steps: int, refresh_every: int) -> None:
        self._steps, self._refresh_every = steps, refresh_every
        self._clips: deque[CodedClip] = deque()
        self._n_held = self._n_new = self._n_fitted = self._fitted_at = self.n_fits = 0
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        formats = (page.formats[0] for page in reversed(buffer.replay.pages))
        newest = next((each for each in formats if progressive_decoder_of(each.codec)), None)
        self.codec = Version.of(0, newest) if newest else None  # After a restart, actors need not wait for a fit.

    def offer(self, clip: CodedClip) -> None:
        """:raise DamagedError: if its codes are."""
        layout, count = clip.decoded().layouts[0], n_frames(clip.sources[0][1])
        if self._clips and self._layout != layout:
            self._clips, self._n_held = deque(), 0
        self._clips.append(clip)
        self._n_held, self._n_new = self._n_held + count, self._n_new + count
        while len(self._clips) > 1 and self._n_held > self._most_frames:
            self._n_held -= n_frames(self._clips.popleft().sources[0][1])

    @property
    def _layout(self) -> Layout:
        return self._clips[-1].sources[0][0].layout

    @property
    def _most_frames(self) -> int:
        return min(_MOST_FRAMES, _MOST_BYTES // self._layout.frame_bytes)

    def tend(self, step: int, network: nn.Module | None) -> None:
        """Start a fit if one is due.

        :param network: the teacher, which is copied; None while it is untrained.
        """
        if not self._n_new or (self._thread and self._thread.is_alive()):
            return
        enough = self._n_held >= min(_FIRST_FRAMES, self._most_frames // 2)
        if enough and (self._n_held >= 2 * self._n_fitted or step >= self._fitted_at + self._refresh_every):
            self._n_new, self._n_fitted, self._fitted_at = 0, self._n_held, step
            arguments = list(self._clips), self._layout, copy.deepcopy(network)
            self._thread = threading.Thread(target=self._fit, args=arguments, name="compressed-replay fit")
            self._thread.start()

    def _fit(self, clips: list[CodedClip], layout: Layout, network: nn.Module | None) -> None:
        old = self.codec.format if self.codec else None
        start = None
        if old and old.layout == layout and (decoder := progressive_decoder_of(old.codec)):
            start = ProgressiveCodec(decoder)
        try:
            codec = ProgressiveCodec.fit(
                [clip.decoded().images() for clip in clips],
                self._steps // 3 if start else self._steps,
                network and _Teacher(network, layout.axis),
                history=network and layout.depth,  # type: ignore[arg-type]
                start=start,
                seed=self.n_fits,
                stop=self._stop,
            )
        except ValueError as error:  # A network that has diverged, for one. The last version stays in use.
            log.warning("Could not fit the progressive codec: %s", error)
            return
        self.codec = Version.of(self.n_fits + 1, Format(layout, codec.decoder))
        self.n_fits += 1

    def stop(self) -> None:
        self._stop.set()
        self.wait()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
