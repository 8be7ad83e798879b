import numpy as np
import pytest
import torch

from probes import Pixels, Recording, Schedule
from probes.features import Features
from probes.linear import Learner, shuffled_batches, train


def sprite_recording(rng, n_frames):
    """A 2x2 sprite on a textured background, with pixels that never change and pixels that change together."""
    frames = np.tile(rng.integers(50, 100, (6, 40), np.uint8), (n_frames, 1, 1))
    places = rng.integers(20, size=n_frames)
    for frame, place in zip(frames, places, strict=True):
        frame[2:4, 2 * place : 2 * place + 2] += np.uint8(120)
        frame[5, rng.integers(40)] = rng.integers(256)
    labels = np.column_stack([places * 7, places % 3]).astype(np.uint8)
    return Recording("Pong", [], frames, labels, np.zeros(n_frames, np.int64))


def dense_adam(inputs, labels, schedule, seed):
    classes, targets = np.unique(labels, return_inverse=True)
    layer = torch.nn.Linear(inputs.shape[1], len(classes))
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.Adam(layer.parameters(), schedule.learning_rate, eps=1e-5)
    rng = np.random.default_rng(seed)
    for _ in range(schedule.epochs):
        for batch in shuffled_batches(len(inputs), schedule.batch_size, rng):
            rows = batch[batch >= 0]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(layer(inputs[rows]), torch.from_numpy(targets[rows])).backward()
            optimizer.step()
    return layer.weight.detach().numpy().T, layer.bias.detach().numpy()


@pytest.mark.parametrize("batch_size", [4, 64])
def test_sparse_training_follows_torchs_dense_adam_on_every_pixel(batch_size, monkeypatch):
    monkeypatch.setattr(Learner, "judge", lambda self, _: np.copyto(self.best.weights, self.current.weights))
    recording, rows = sprite_recording(np.random.default_rng(0), 203), np.arange(203)
    schedule = Schedule(learning_rate=3e-3, batch_size=batch_size, epochs=3)
    fitted = Pixels().fit(recording, rows)
    features, labels, columns = Pixels().features(fitted, recording, rows), recording.labels, fitted["pixel_columns"]
    assert fitted["copies"].max() == 4

    classifiers = train(features, labels, features, labels, fitted["copies"], schedule, seed=5)

    flat = recording.frames.reshape(203, -1)
    inputs = torch.from_numpy((flat - np.median(flat, axis=0)) / 255).float()
    for classifier, column in zip(classifiers, labels.T, strict=True):
        weights, bias = dense_adam(inputs, column, schedule, seed=5)
        ours = classifier.weights[:, : len(bias)]
        tolerance = 0.01 * np.abs(weights).max()
        np.testing.assert_allclose(np.where(columns[:, None] >= 0, ours[columns], 0), weights, atol=tolerance)
        np.testing.assert_allclose(ours[-1], bias, atol=tolerance)


def test_pixels_that_share_a_column_still_count_separately_in_new_frames():
    rng = np.random.default_rng(1)
    recording, rows = sprite_recording(rng, 100), np.arange(100)
    fitted = Pixels().fit(recording, rows)
    recording.frames[0] = rng.integers(256, size=(6, 40))
    _, columns, values = Pixels().features(fitted, recording, rows[:1])
    weights = rng.normal(size=len(fitted["copies"]))
    per_pixel = np.where(fitted["pixel_columns"] >= 0, weights[fitted["pixel_columns"]], 0)
    expected = (recording.frames[0].ravel().astype(int) - fitted["background"]) / 255 @ per_pixel + weights[-1]
    assert values @ weights[columns] == pytest.approx(expected, abs=1e-5)


def test_blank_frames_leave_only_the_commonest_value():
    rows, labels = np.arange(90), np.repeat(np.uint8([[4], [9], [9]]), 30, axis=0)
    recording = Recording("Pong", [], np.zeros((90, 5, 5), np.uint8), labels, rows)
    fitted = Pixels().fit(recording, rows)
    features = Pixels().features(fitted, recording, rows)
    (classifier,) = train(features, labels, features, labels, fitted["copies"], Schedule(epochs=3))
    assert set(classifier.predict(features)) == {9}


def test_the_rate_falls_after_five_flat_epochs_and_the_best_weights_are_kept():
    learner = Learner(np.uint8([1, 2]), 3, Schedule(learning_rate=1))
    rates = []
    for epoch, accuracy in enumerate([0.1, 0.5] + [0.5, 0.4] * 5):
        learner.current.weights[:] = epoch
        learner.judge(accuracy)
        rates.append(learner.learning_rate)
    assert rates == pytest.approx([1] * 6 + [0.2] * 5 + [0.04])
    assert (learner.best.weights == 1).all()


def test_training_stops_when_patience_runs_out(monkeypatch):
    judged, judge = [], Learner.judge
    monkeypatch.setattr(Learner, "judge", lambda self, accuracy: (judged.append(accuracy), judge(self, accuracy)))
    features, labels = Features.from_dense(np.eye(2, dtype=np.float32)), np.uint8([[3], [8]])
    train(features, labels, features, labels, np.ones(3, np.int64), Schedule(patience=4))
    assert judged == [1.0] * 5


@pytest.mark.parametrize("bad", [{"epochs": 0}, {"learning_rate": float("nan")}, {"batch_size": 70_000}])
def test_a_bad_schedule_names_its_field(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Schedule(**bad)
