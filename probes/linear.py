"""One linear classifier a variable, trained on a schedule close to AtariARI's."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from probes import kernels
from probes.features import Features

Labels = NDArray[np.uint8]

VECTOR_LANES = 16
FLAT_EPOCHS_BEFORE_SLOWING = 5
SLOWING = 0.2


@dataclass(frozen=True)
class Schedule:
    """How probes are trained. These defaults are AtariARI's; ``docs/probes.md`` lists what differs."""

    learning_rate: float = 3e-4
    """Adam's, multiplied by 0.2 after every five epochs without a better validation accuracy."""
    batch_size: int = 64
    """Frames an update."""
    epochs: int = 100
    """The most that a variable trains for."""
    patience: int = 15
    """A variable stops after this many epochs without a better validation accuracy."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, but is {value}.")
        if self.batch_size > 2**16:
            raise ValueError(f"batch_size must be at most {2**16}, but is {self.batch_size}.")


@dataclass(frozen=True)
class Classifier:
    """A linear map from features to the values that a variable took in training.

    :param weights: (columns, at least len(classes)); the rest is padding.
    """

    classes: Labels
    weights: NDArray[np.float32]

    def predict(self, features: Features) -> Labels:
        return self.classes[kernels.classify(*features, self.weights, len(self.classes))]


class Learner:
    """A classifier in training, with Adam's moments and the best weights so far."""

    def __init__(self, labels: Labels, n_columns: int, schedule: Schedule) -> None:
        classes, self.targets = np.unique(labels, return_inverse=True)
        self.state = _aligned_zeros(3, n_columns, math.ceil(len(classes) / VECTOR_LANES) * VECTOR_LANES)
        self.current = Classifier(classes, self.state[0])
        self.best = Classifier(classes, self.state[0].copy())
        self.best_accuracy = -1.0
        self.flat_epochs = 0
        self.learning_rate = schedule.learning_rate

    def judge(self, accuracy: float) -> None:
        """Take in an epoch's validation accuracy."""
        if accuracy > self.best_accuracy:
            self.best_accuracy, self.flat_epochs = accuracy, 0
            self.best.weights[:] = self.current.weights
            return
        self.flat_epochs += 1
        if self.flat_epochs % FLAT_EPOCHS_BEFORE_SLOWING == 0:
            self.learning_rate *= SLOWING


def train(
    features: Features,
    labels: Labels,
    validation_features: Features,
    validation_labels: Labels,
    copies: NDArray[np.int64],
    schedule: Schedule,
    seed: int = 0,
    title: str = "probing",
) -> list[Classifier]:
    """For each column of ``labels``, the classifier from its best epoch.

    All variables share an epoch's batches and the work of laying them out. They then take turns, so that the weights
    in use stay in the processor's cache.

    :param copies: how many equal inputs each column of the features is the sum of.
    """
    rng = np.random.default_rng(seed)
    learners = [Learner(column, len(copies), schedule) for column in labels.T]
    with tqdm(range(schedule.epochs), title, unit="epoch", leave=False, disable=None) as epochs:
        for epoch in epochs:
            live = [(i, learner) for i, learner in enumerate(learners) if learner.flat_epochs < schedule.patience]
            if not live:
                break
            epochs.set_postfix(variables=len(live))
            batches = shuffled_batches(len(labels), schedule.batch_size, rng)
            plan = kernels.plan_epoch(*features, len(copies), batches)
            for i, learner in live:
                kernels.train_epoch(
                    *features,
                    copies,
                    batches,
                    plan,
                    learner.targets,
                    len(learner.current.classes),
                    learner.state,
                    epoch * len(batches),
                    learner.learning_rate,
                )
                learner.judge(np.mean(learner.current.predict(validation_features) == validation_labels[:, i]))
            del plan  # As large as the features: do not hold two.
    return [learner.best for learner in learners]


def shuffled_batches(n_rows: int, batch_size: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Every row once, (steps, batch_size), with -1 to fill out the last batch."""
    return np.append(rng.permutation(n_rows), np.full(-n_rows % batch_size, -1)).reshape(-1, batch_size)


def _aligned_zeros(*shape: int) -> NDArray[np.float32]:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    spare = np.zeros(math.prod(shape) + VECTOR_LANES, np.float32)
    start = -(spare.ctypes.data // spare.itemsize) % VECTOR_LANES
    return spare[start : start + math.prod(shape)].reshape(shape)
