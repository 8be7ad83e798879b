"""Probes of one recording, under any number of settings."""

import dataclasses
import math
import time
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from probes.cache import Arrays, Cache, digest
from probes.features import Pixels, View
from probes.linear import Classifier, Labels, Schedule, train
from probes.recording import Frames, Recording
from probes.report import Row
from probes.scores import Scores, score
from probes.settings import ORIGINAL, Setting
from probes.split import split_recording


class Result(NamedTuple):
    """A setting's entry in ``probes.json``, and the test frame that it changed most, before and after."""

    row: Row
    example: tuple[Frames, Frames] | None = None


class Study:
    """Every setting is probed with the same split, variables and order of batches, all decided on the originals.

    :param view: ``Pixels()``, or an ``Encoder``.
    :param cache: keeps reconstructions and probes.
    """

    def __init__(
        self,
        recording: Recording,
        view: View | None = None,
        schedule: Schedule | None = None,
        seed: int = 0,
        cache: Cache | None = None,
    ) -> None:
        self.recording = recording
        self.view = view or Pixels()
        self.schedule = schedule or Schedule()
        self.seed = seed
        self.cache = cache or Cache(None)
        self.split = split_recording(recording, seed)
        self.variables = [recording.variables[column] for column in self.split.columns]
        self.labels = recording.labels[:, self.split.columns]

    def majority(self) -> Result:
        """The floor: always guess the value that was commonest in training."""
        commonest = np.array([np.bincount(values).argmax() for values in self.labels[self.split.train].T], np.uint8)
        guesses = np.tile(commonest, (len(self.split.test), 1))
        return Result(self._row("majority", 0.0, 0.0, guesses, guesses))

    def original(self) -> Result:
        """The ceiling: the frames as the game drew them."""
        return Result(self.probe(ORIGINAL).row)

    def reshuffled(self) -> Result:
        """The originals again, in another order of batches: a change this large is no sign of lost state."""
        probe = self._train(self.recording, "reshuffled", self.seed + 1)
        size, original = self.recording.frames[0].nbytes, self._original_probe
        return Result(self._row("reshuffled", size, 0.0, probe["predictions"], original["predictions"]))

    def probe(self, setting: Setting) -> Result:
        """Score a probe trained on the setting's reconstructions, and the originals' probe tested on them."""
        restored = setting.restore(self.recording, self.cache)
        changed = dataclasses.replace(self.recording, frames=restored.frames)
        pairs = list(zip(self.recording.frames, changed.frames, strict=True))
        squared_errors = np.array([cv2.norm(*pair, cv2.NORM_L2SQR) for pair in pairs])
        probe = self._train(changed, setting.name, self.seed) if squared_errors.any() else self._original_probe
        row = self._row(
            setting.name,
            restored.nbytes / len(pairs),
            restored.neural_share,
            probe["predictions"],
            self._predict(self._original_probe, changed),
        )
        mse = squared_errors.sum() / changed.frames.size
        row["psnr_db"] = round(10 * math.log10(255**2 / mse), 2) if mse else None
        row["largest_error"] = int(max(cv2.norm(*pair, cv2.NORM_INF) for pair in pairs))
        row["cpu_seconds"] = {
            "coding": round(restored.cpu_seconds, 1),
            "probing": round(probe["cpu_seconds"].item(), 1),
        }
        before, after = pairs[self.split.test[squared_errors[self.split.test].argmax()]]
        return Result(row, (before.copy(), after.copy()))

    @cached_property
    def _original_probe(self) -> Arrays:
        return self._train(self.recording, "original", self.seed, keep_weights=True)

    def _train(self, recording: Recording, title: str, order_seed: int, keep_weights: bool = False) -> Arrays:
        def compute() -> Arrays:
            start, split = time.process_time(), self.split
            fitted = self.view.fit(recording, split.train)
            classifiers = train(
                self.view.features(fitted, recording, split.train),
                self.labels[split.train],
                self.view.features(fitted, recording, split.validation),
                self.labels[split.validation],
                fitted["copies"],
                self.schedule,
                order_seed,
                f"{recording.game}: probing {title}",
            )
            probe = dict(fitted)
            for i, classifier in enumerate(classifiers):
                probe[f"classes_{i}"], probe[f"weights_{i}"] = classifier.classes, classifier.weights
            outcome = {"predictions": self._predict(probe, recording)}
            return {**(probe if keep_weights else {}), **outcome, "cpu_seconds": np.array(time.process_time() - start)}

        data = digest(recording.frames, self.labels, self.split.train, self.split.validation, self.split.test)
        key = [data, self.view.key(recording), dataclasses.asdict(self.schedule), order_seed, keep_weights]
        return self.cache.fetch("probe", key, compute)

    def _predict(self, probe: Arrays, recording: Recording) -> Labels:
        features = self.view.features(probe, recording, self.split.test)
        classifiers = (Classifier(probe[f"classes_{i}"], probe[f"weights_{i}"]) for i in range(len(self.variables)))
        return np.column_stack([classifier.predict(features) for classifier in classifiers])

    def _score(self, predictions: Labels, equal_episodes: bool = False) -> Scores:
        test = self.split.test
        return score(predictions, self.labels[test], self.recording.episodes[test], self.variables, equal_episodes)

    def _row(self, name: str, bytes_per_frame: float, neural_share: float, own: Labels, transferred: Labels) -> Row:
        baseline = self._score(self._original_probe["predictions"])
        by_episode = self._score(own, True).summary(self._score(self._original_probe["predictions"], True))
        return {
            "game": self.recording.game,
            "setting": name,
            "bytes_per_frame": round(bytes_per_frame, 2),
            "neural_share": round(neural_share, 4),
            **self._score(own).summary(baseline),
            "trained_on_originals": self._score(transferred).summary(baseline),
            "equal_episodes": {part: by_episode[part] for part in ("f1", "f1_interval", "categories")},
            "features": self.view.name,
            "shape": list(self.recording.frames.shape[1:]),
            "frames": len(self.recording.frames),
            "test_frames": len(self.split.test),
            "test_episodes": len(np.unique(self.recording.episodes[self.split.test])),
            "seed": self.seed,
            "schedule": dataclasses.asdict(self.schedule),
        }
