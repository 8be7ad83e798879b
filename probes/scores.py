"""Weighted F1 by variable, category and game, with bootstrap intervals over episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probes.labels import CATEGORIES, Variable
from probes.linear import Labels

Draws = NDArray[np.float64]

N_RESAMPLES = 1000
N_VALUES = 256


@dataclass(frozen=True)
class Scores:
    """F1 from 0 to 1. In each array, entry 0 is the test set's and the rest are those of its resamples."""

    variables: dict[str, Draws]
    categories: dict[str, Draws]
    overall: Draws

    def summary(self, baseline: Scores) -> dict[str, Any]:
        """Values for JSON. Changes from ``baseline`` are paired: both sides are scored on the same resamples."""
        change = self.overall - baseline.overall
        return {
            "f1": _rounded(self.overall[0]),
            "f1_interval": _interval(self.overall),
            "change": _rounded(change[0]),
            "change_interval": _interval(change),
            "categories": {name: _rounded(draws[0]) for name, draws in self.categories.items()},
            "category_change_intervals": {
                name: _interval(draws - baseline.categories[name]) for name, draws in self.categories.items()
            },
            "variables": {name: _rounded(draws[0]) for name, draws in self.variables.items()},
        }


def score(
    predictions: Labels,
    labels: Labels,
    episodes: NDArray[np.int64],
    variables: Sequence[Variable],
    equal_episodes: bool = False,
) -> Scores:
    """Average each variable's F1 within its categories, then across them.

    :param predictions: like ``labels``, (frames, variables).
    :param episodes: the episode of each frame. Frames of an episode are alike, so whole episodes are resampled.
    :param equal_episodes: give every episode the same weight, not every frame. ``atariari`` does so by drawing an
        episode and then a frame of it.
    """
    _, episodes, lengths = np.unique(episodes, return_inverse=True, return_counts=True)
    n = len(lengths)
    resamples = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), N_RESAMPLES if n > 1 else 0)
    repeats = np.vstack([np.ones(n), resamples]) * (lengths.max() / lengths if equal_episodes else 1)
    by_variable = {
        variable.name: _weighted_f1(predicted, true, episodes, repeats)
        for variable, predicted, true in zip(variables, predictions.T, labels.T, strict=True)
    }
    by_category = {
        category: np.mean(members, axis=0)
        for category in CATEGORIES
        if (members := [by_variable[variable.name] for variable in variables if category in variable.categories])
    }
    return Scores(by_variable, by_category, np.mean(list(by_category.values()), axis=0))


def _weighted_f1(predicted: Labels, true: Labels, episodes: NDArray[np.int64], repeats: Draws) -> Draws:
    """Each value's F1, weighted by how often it is the true one, with episodes counted ``repeats`` times."""

    def count(values: Labels, weights: NDArray[np.bool_] | None = None) -> Draws:
        cells = np.bincount(episodes * N_VALUES + values, weights, minlength=repeats.shape[1] * N_VALUES)
        return repeats @ cells.reshape(-1, N_VALUES)

    support = count(true)
    f1 = 2 * count(true, predicted == true) / np.maximum(support + count(predicted), 1)
    return (f1 * support).sum(axis=1) / support.sum(axis=1)


def _interval(draws: Draws) -> list[float] | None:
    """The middle 95% of the resamples, or None when there was only one episode to draw."""
    return [_rounded(end) for end in np.percentile(draws[1:], [2.5, 97.5])] if len(draws) > 1 else None


def _rounded(value: float) -> float:
    return round(float(value), 5)
