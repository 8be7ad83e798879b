"""Frames to fit a codec to, later clips to test it on, and what a receiver of them gets right."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import torch
from stable_baselines3 import DQN

from agents.folder import RunFolder
from compressed_replay.arrays import Array

from .streams import Recording, recorded

HISTORY = 4
CLIP_STEPS = 32
CLIP_FRAMES = CLIP_STEPS + HISTORY

Coder = Callable[[Array], tuple[Array, int]]  # From a clip to the frames that arrive, and the bytes that were sent.


class Trial:
    """The first ``n_fitted`` frames of a recording are for fitting, and the ``n_clips`` after them for testing."""

    def __init__(self, recording: Recording, n_fitted: int, n_clips: int, teacher: Any = None) -> None:
        self.recording, self.teacher = recording, teacher
        self.fitted, later = recording.frames[:n_fitted], recording.frames[n_fitted:]
        self.clips = np.array(later[: n_clips * CLIP_FRAMES]).reshape(n_clips, CLIP_FRAMES, *later.shape[1:])

    @classmethod
    def of_random_play(cls, source: str, n_fitted: int, n_clips: int) -> Self:
        return cls(recorded(source, n_fitted + n_clips * CLIP_FRAMES), n_fitted, n_clips)

    @staticmethod
    def teacher_of(run: Path) -> Any:
        """The Q-network of a ``python -m agents train`` folder, in float32."""
        teacher: Any = DQN.load(RunFolder(run).model, device="cpu").q_net.requires_grad_(False)
        teacher.features_extractor._half = False
        return teacher

    @classmethod
    def of_agent(cls, run: Path, n_fitted: int, n_clips: int) -> Self:
        """A run's agent plays, and is the teacher."""
        folder, teacher = RunFolder(run), cls.teacher_of(run)
        name = hashlib.sha256(folder.model.read_bytes()).hexdigest()[:8]
        player = name, lambda obs: int(teacher(torch.from_numpy(obs)).argmax())
        return cls(recorded(folder.run.game, n_fitted + n_clips * CLIP_FRAMES, player), n_fitted, n_clips, teacher)

    def _values(self, clips: Array) -> Array:
        return np.concatenate([self.teacher(torch.from_numpy(_stacks(clip))).numpy() for clip in clips])[self.unseen]

    @cached_property
    def unseen(self) -> Array:
        """Which stacks of the test clips are not among those fitted to. Only they are scored."""

        def keys(frames: Array) -> list[tuple[bytes, ...]]:
            digests = [hashlib.sha256(frame.tobytes()).digest() for frame in frames]
            return [tuple(digests[first : first + HISTORY]) for first in range(len(frames) - HISTORY + 1)]

        seen = set(keys(self.fitted))
        return np.array([key not in seen for clip in self.clips for key in keys(clip)])

    @cached_property
    def _true_values(self) -> Array:
        return self._values(self.clips)

    def score(self, coder: Coder) -> dict[str, float]:
        """Bytes a frame and squared error. With a teacher, also how often its action stays, and the Q that it loses."""
        frames, sizes = zip(*map(coder, self.clips), strict=True)
        error = sum(cv2.norm(a.ravel(), b.ravel(), cv2.NORM_L2SQR) for a, b in zip(frames, self.clips, strict=True))
        row = {"bytes": sum(sizes) / (len(sizes) * CLIP_FRAMES), "mse": error / self.clips.size}
        if self.teacher:
            true, actions = self._true_values, self._values(np.stack(frames)).argmax(axis=1)
            row["agreement"] = np.mean(actions == true.argmax(axis=1))
            row["regret"] = np.mean(true.max(axis=1) - true[np.arange(len(true)), actions])
        return {name: float(f"{value:.4g}") for name, value in row.items()}


def _stacks(clip: Array) -> Array:
    return clip[np.arange(len(clip) - HISTORY + 1)[:, None] + np.arange(HISTORY)]
