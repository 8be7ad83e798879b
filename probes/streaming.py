"""The setting that streams a recording through the real replay buffer."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tqdm import tqdm

import compressed_replay
from probes.recording import Recording
from probes.settings import Restored, Setting

READ_BATCH = 512


def buffer_setting(name: str, **options: Any) -> Setting:
    """Frames as a ``CompressedReplayBuffer`` with these options holds them at the end of the stream."""
    return Setting(name, partial(_stream, name=name, options=options), ["buffer", repr(options), _library_digest()])


def _stream(recording: Recording, name: str, options: dict[str, Any]) -> Restored:
    observations = recording.frames[:, None, None]  # Each a batch of one environment's one-channel frame.
    n_frames = len(observations)
    ends = np.append(np.diff(recording.episodes) != 0, True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        buffer = compressed_replay.CompressedReplayBuffer(
            n_frames, spaces.Box(0, 255, observations.shape[2:], np.uint8), spaces.Discrete(1), device="cpu", **options
        )
        action, reward = np.zeros(1, np.int64), np.zeros(1, np.float32)
        for row in tqdm(range(n_frames), f"{recording.game}: storing {name}", unit="frame", leave=False, disable=None):
            following = row if ends[row] else row + 1
            buffer.add(observations[row], observations[following], action, reward, ends[row : row + 1], [{}])
        buffer.flush()
    nbytes, by_level = buffer.nbytes, buffer.stats()["frames_by_level"]
    frames = np.empty_like(recording.frames)
    for start in range(0, n_frames, READ_BATCH):
        rows = np.arange(start, min(start + READ_BATCH, n_frames))
        frames[rows] = buffer.observations[rows, 0][:, 0]
    return Restored(frames, nbytes, sum(by_level[1:]) / sum(by_level))


def _library_digest() -> str:
    """A hash of the library's source, so that a changed codec never meets an earlier one's cached frames."""
    sources = sorted(Path(compressed_replay.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
