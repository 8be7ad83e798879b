"""The processor time that the progressive codec takes, and what its entropy coder saves."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from compressed_replay import ProgressiveCodec
from compressed_replay.arrays import Array
from compressed_replay.codecs.pnc.decoder import track_of
from compressed_replay.kernels import prefix, rans, tracks
from compressed_replay.kernels.memory import address_of
from experiments import results

from . import timing
from .lossy import filled
from .progressive_trial import CLIP_FRAMES, CLIP_STEPS, Trial
from .streams import make

_BATCH, _MAX_APART = 32, 5


def _reader(codec: ProgressiveCodec, coded: list[bytes], n_channels: int, depth: int) -> Callable[[], None]:
    """Reads a batch of transitions, each two stacks a few frames apart."""
    track = track_of([data[: codec.channel_ends(data)[n_channels - 1]] for data in coded])
    requests, rng = np.zeros((2 * _BATCH, tracks.REQUEST_COLUMNS), np.int64), np.random.default_rng(0)
    requests[:, tracks.ADDRESS], requests[:, tracks.SLOT] = address_of(track), np.arange(len(requests))
    out = np.empty((len(requests), depth, codec.decoder.frame_bytes), np.uint8)

    def read() -> None:
        firsts = CLIP_FRAMES * rng.integers(len(coded), size=_BATCH)
        firsts += rng.integers(CLIP_FRAMES - depth - _MAX_APART + 1, size=_BATCH)
        requests[::2, tracks.FIRST] = firsts
        requests[1::2, tracks.FIRST] = firsts + rng.integers(1, _MAX_APART + 1, _BATCH)
        codec.decoder.read(requests, out)

    return read


def _huffman_bytes(codec: ProgressiveCodec, clips: Array) -> int:
    """Of the same symbols under Huffman codes for the same tables, with no headers and no padding."""
    encoder = codec.decoder.encoder
    slots = encoder.tables[..., 1, :].reshape(-1, rans.N_SYMBOLS).tolist()
    codes = [prefix._huffman_lengths(dict(enumerate(row))) for row in slots]
    lengths = np.array([code[symbol] for code in codes for symbol in range(rans.N_SYMBOLS)])
    symbols = (encoder.symbols(encoder.grid.flat(clip), encoder.words)[1] for clip in clips)
    return sum(int(lengths[np.concatenate(channels)].sum()) for channels in symbols) // 8


def _timed(source: str, fitted: int, n_clips: int, steps: int) -> dict[str, Any]:
    trial, env, rng = Trial.of_random_play(source, fitted, n_clips), make(source), np.random.default_rng(0)
    codec, (exact, _) = ProgressiveCodec.fit(trial.fitted, steps), filled(trial.recording, fitted)
    coded = [codec.encode(clip) for clip in trial.clips]
    env.reset()
    times = timing.in_turns(
        {
            "env_step": lambda: env.step(rng.integers(int(env.action_space.n), size=1)),  # type: ignore[attr-defined]
            "encode_clip": lambda: codec.encode(trial.clips[rng.integers(n_clips)]),
            "check_clip": lambda: codec.decoder.check_clip(coded[rng.integers(n_clips)]),
            "read_first": _reader(codec, coded, 1, trial.recording.depth),
            "read_all": _reader(codec, coded, codec.n_channels, trial.recording.depth),
            "exact_sample": lambda: exact.sample(_BATCH),
        },
        n_turns=7,
        n_calls=40,
        clock=time.process_time,
    )
    env.close()
    sizes = {"rans_bytes": sum(map(len, coded)), "huffman_bytes": _huffman_bytes(codec, trial.clips)}
    return {"us": times, "clip_steps": CLIP_STEPS, "codec_bytes": codec.decoder.sizes().total(), **sizes}


def progressive_speed(
    sources: tuple[str, ...] = ("Pong", "MsPacman", "Enduro", "CarRacing"),
    fitted: int = 8000,
    clips: int = 100,
    steps: int = 1000,
    out: Path = results.FOLDER,
) -> None:
    """Encoding beside an env step, and reading a batch beside the exact buffer's ``sample``."""
    timing.prepare()
    jobs = {source: partial(_timed, source, fitted, clips, steps) for source in sources}
    results.measure("progressive_speed", out, {"fitted": fitted, "clips": clips, "steps": steps}, jobs)
