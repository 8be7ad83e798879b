"""Which frames train, validate and test a probe, and which variables it predicts."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probes.features import Rows
from probes.recording import Recording

LOWEST_ENTROPY_NATS = 0.6


@dataclass(frozen=True)
class Split:
    """Rows of a recording, and the columns of its labels that vary enough to probe."""

    train: Rows
    validation: Rows
    test: Rows
    columns: Rows


def entropy_nats(values: NDArray[np.uint8]) -> float:
    shares = np.unique(values, return_counts=True)[1] / len(values)
    return float(-(shares * np.log(shares)).sum())


def split_recording(recording: Recording, seed: int = 0) -> Split:
    """Deal the episodes 70 / 10 / 20, and remove the test frames that also occur in the other two sets."""
    episodes = np.random.default_rng(seed).permutation(np.unique(recording.episodes))
    parts = np.split(episodes, [len(episodes) * 7 // 10, len(episodes) * 8 // 10])
    if not all(len(part) for part in parts):
        raise ValueError(
            f"{recording.game} gave {len(episodes)} episodes of more than 64 frames, too few to split 70 / 10 / 20. "
            "Collect more steps."
        )
    train, validation, test = (np.flatnonzero(np.isin(recording.episodes, part)) for part in parts)
    hashes = [hashlib.sha256(frame.tobytes()).digest() for frame in recording.frames]
    seen = {hashes[row] for row in (*train, *validation)}
    test = test[[hashes[row] not in seen for row in test]]
    if not len(test):
        raise ValueError(f"Every test frame of {recording.game} also occurs in training. Collect more steps.")
    columns = np.flatnonzero([entropy_nats(values) >= LOWEST_ENTROPY_NATS for values in recording.labels.T])
    if not any(recording.variables[column].categories for column in columns):
        raise ValueError(
            f"No variable of {recording.game} has a category and {LOWEST_ENTROPY_NATS} nats of entropy. "
            "Collect more steps."
        )
    return Split(train, validation, test, columns)
