import numpy as np
import pytest

from probes.labels import Variable
from probes.scores import score

BALL = [Variable("ball_x", 0, ("small_object",))]


def weighted_f1(predicted, true):
    total = 0.0
    for value in set(true):
        hits = np.sum((predicted == value) & (true == value))
        if hits:
            precision, recall = hits / np.sum(predicted == value), hits / np.sum(true == value)
            total += 2 * precision * recall / (precision + recall) * np.mean(true == value)
    return total


def test_f1_is_averaged_within_categories_and_then_across_them():
    rng = np.random.default_rng(0)
    labels = rng.choice(np.uint8([0, 0, 3, 200, 255]), (400, 4))
    predictions = np.where(rng.random((400, 4)) < [0.9, 0.6, 0.3, 0], labels, rng.integers(5, size=(400, 4)))
    categories = [("agent",), ("agent", "misc"), ("agent",), ()]
    variables = [Variable(f"v{i}", i, member_of) for i, member_of in enumerate(categories)]
    scores = score(predictions.astype(np.uint8), labels, np.arange(400) // 50, variables)
    expected = [weighted_f1(*pair) for pair in zip(predictions.T, labels.T, strict=True)]
    assert [draws[0] for draws in scores.variables.values()] == pytest.approx(expected)
    assert scores.overall[0] == pytest.approx((np.mean(expected[:3]) + expected[1]) / 2)


def test_intervals_resample_whole_episodes_and_changes_are_paired():
    labels, episodes = np.ones((1000, 1), np.uint8), np.repeat([3, 7], 500)
    scores = score(np.uint8(episodes == 3)[:, None], labels, episodes, BALL)
    summary = scores.summary(scores)
    assert summary["f1_interval"] == [0, 1]
    assert summary["change_interval"] == [0, 0]


def test_equal_episodes_score_as_if_the_short_one_were_repeated():
    predictions, labels = np.random.default_rng(0).integers(3, size=(2, 40, 1), dtype=np.uint8)
    scores = score(predictions, labels, np.repeat([0, 1], [30, 10]), BALL, equal_episodes=True)
    rows = np.r_[0:40, 30:40, 30:40]
    assert scores.overall[0] == pytest.approx(weighted_f1(predictions[rows, 0], labels[rows, 0]))


def test_one_episode_gives_no_interval():
    labels = np.ones((10, 1), np.uint8)
    scores = score(labels, labels, np.zeros(10, np.int64), BALL)
    assert scores.summary(scores)["f1_interval"] is None
