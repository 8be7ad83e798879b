"""Frames from a store, for a model to learn from and for codecs to be tried on."""

import numpy as np

from ..arrays import Array
from ..codecs.base import n_frames
from ..codecs.layout import Layout
from ..kernels import tracks
from ..kernels.memory import address_of
from ..storage.pages import Pages, Source

_RUN_FRAMES = 16
_TRIAL_BYTES, _MOST_TRIAL_FRAMES = 4 << 20, 512


def any_source(pages: Pages, number: int, rng: np.random.Generator) -> Source:
    """A random track of a field."""
    page = pages[int(rng.integers(len(pages)))]
    own = page.track_list(number)
    return page.formats[number], own[rng.integers(len(own))]


def any_frames(source: Source, count: int, rng: np.random.Generator) -> Array:
    """Up to ``count`` frames from anywhere on a track, without the blank ones that pad stacks."""
    (format_, track), total = source, n_frames(source[1])
    requests = np.zeros((min(count, total), tracks.REQUEST_COLUMNS), np.int64)
    requests[:, tracks.FIRST] = np.sort(rng.choice(total, len(requests), replace=False))
    requests[:, tracks.ADDRESS], requests[:, tracks.SLOT] = address_of(track), np.arange(len(requests))
    frames = np.empty((len(requests), format_.codec.frame_bytes), np.uint8)
    format_.codec.read(requests, frames[:, None])
    filled = frames.any(axis=1)
    return frames[filled] if filled.any() else frames


def trial_frames(
    originals: Array, pages: Pages, number: int, layout: Layout, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Runs of frames to fit a codec to, and others to judge it by. Those that judge are all from ``originals``."""
    wanted = min(max(_TRIAL_BYTES // layout.frame_bytes, 2), _MOST_TRIAL_FRAMES)
    length = max(min(_RUN_FRAMES, wanted // 2, len(originals) // 2), 1)
    n_runs = max(min(len(originals), wanted * 2 // 3) // length, 2)
    runs = [originals[start:][:length] for start in np.linspace(0, len(originals) - length, n_runs).astype(int)]
    seen = runs[::2]
    for _ in range(wanted // length - n_runs):
        format_, track = any_source(pages, number, rng)
        if format_.layout == layout and n_frames(track) >= length:
            seen.append(format_.codec.decode(track, int(rng.integers(n_frames(track) - length + 1)), length))
    return np.concatenate(seen), np.concatenate(runs[1::2])
