import io

import numpy as np
import pytest
import torch
from PIL import Image
from stable_baselines3 import DQN

from compressed_replay.atari import make_vec_env
from probes import DOWNSCALE, JPEG, Cache, Encoder, Schedule, Setting, Study, buffer_setting, dqn_encoder, random_cnn

NO_CACHE = Cache(None)


def erase_ball(frames):
    court = frames[:, 34:194]
    court[court == 236] = 87
    return frames


def test_erasing_pongs_ball_collapses_the_small_object_score_and_spares_the_paddles(pong):
    study = Study(pong, schedule=Schedule(learning_rate=0.03, epochs=8))
    original = study.original().row["categories"]
    erased = study.probe(Setting.from_function("no ball", erase_ball)).row
    assert erased["psnr_db"] > 35  # An error that the paper's MSE rule would let through.
    retrained, transferred = erased["categories"], erased["trained_on_originals"]["categories"]
    assert transferred["small_object"] < original["small_object"] / 3
    assert min(retrained["agent"], transferred["agent"]) > original["agent"] - 0.03 > 0.4
    # The opponent chases the ball, so each tells a retrained probe something of the other.
    assert retrained["small_object"] < original["small_object"] - 0.3
    assert retrained["other"] > 0.75 * original["other"]


def test_inverted_frames_defeat_only_the_probe_trained_on_originals(small_study):
    row = small_study.probe(Setting.from_function("inverted", lambda frames: (255 - frames, 5000))).row
    assert row["f1"] == pytest.approx(small_study.original().row["f1"], abs=0.01)
    assert row["trained_on_originals"]["f1"] < row["f1"] / 2
    assert row["bytes_per_frame"] == 5


def test_the_majority_score_is_that_of_one_constant_guess(small_study):
    scores = small_study.majority().row["variables"]
    for variable, labels in zip(small_study.variables, small_study.labels.T, strict=True):
        share = np.mean(labels[small_study.split.test] == np.bincount(labels[small_study.split.train]).argmax())
        assert scores[variable.name] == pytest.approx(2 * share**2 / (1 + share), abs=1e-5)


@pytest.mark.parametrize("wrong", [lambda frames: frames / 255, lambda frames: frames[1:], lambda frames: None])
def test_a_function_must_return_frames_like_its_input(small_study, wrong):
    with pytest.raises(ValueError, match=r"'mine' returned .* must return a uint8 array"):
        small_study.probe(Setting.from_function("mine", wrong))


def test_the_exact_buffer_returns_every_frame(small_pong):
    restored = buffer_setting("exact").restore(small_pong, NO_CACHE)
    np.testing.assert_array_equal(restored.frames, small_pong.frames)
    assert restored.neural_share == 0
    assert 0 < restored.nbytes < small_pong.frames.nbytes / 4


def test_forced_neural_levels_return_other_frames_within_the_bound(small_pong):
    restored = buffer_setting("lossy", max_error=32, aqm={"force": True}).restore(small_pong, NO_CACHE)
    assert 0 < np.abs(restored.frames.astype(int) - small_pong.frames).max() <= 32
    assert restored.neural_share > 0.5


def test_jpeg_gives_pillows_pixels_in_fewer_bytes_than_its_files(small_pong):
    restored = JPEG.setting(30).restore(small_pong, NO_CACHE)
    file = io.BytesIO()
    Image.fromarray(small_pong.frames[77]).save(file, "JPEG", quality=30, optimize=True)
    np.testing.assert_array_equal(restored.frames[77], Image.open(file))
    assert restored.nbytes / len(restored.frames) < len(file.getvalue())


def test_downscaling_averages_blocks(small_pong):
    means = small_pong.frames.reshape(-1, 21, 4, 21, 4).mean(axis=(2, 4))
    restored = DOWNSCALE.setting(4).restore(small_pong, NO_CACHE)
    assert np.abs(restored.frames - means.repeat(4, axis=1).repeat(4, axis=2)).max() <= 0.5


def test_a_baseline_is_fitted_to_a_size(small_pong):
    size = DOWNSCALE.setting(4).restore(small_pong, NO_CACHE).nbytes / len(small_pong.frames)
    assert DOWNSCALE.fitting(small_pong.frames, 1.05 * size).name == "downscale=4"
    assert DOWNSCALE.fitting(small_pong.frames, 1e6).name == "downscale=1"
    assert DOWNSCALE.fitting(small_pong.frames, 0).name == "downscale=32"


def test_an_encoder_sees_stacks_that_stop_at_the_episodes_start(small_pong):
    module = torch.nn.Dropout(0.5)
    start = np.flatnonzero(small_pong.episodes == 1)[0]
    outputs = Encoder("stack", module, history=3, white=255).encode(small_pong, np.array([start + 1]))
    expected = [np.zeros((84, 84)), *small_pong.frames[start : start + 2]]
    np.testing.assert_array_equal(outputs.reshape(3, 84, 84), expected)
    assert module.training


def test_encoders_with_one_name_do_not_share_cached_probes(small_pong, probe_cache):
    def f1(encoder):
        return Study(small_pong, encoder, Schedule(0.03, epochs=10), cache=probe_cache).original().row["f1"]

    seeing, blind = random_cnn((84, 84)), random_cnn((84, 84))
    torch.nn.init.zeros_(blind.module[0].weight)
    assert f1(seeing) > f1(blind) + 0.05


def test_a_saved_dqn_gives_the_features_that_its_q_values_come_from(small_pong, tmp_path):
    options = {"features_extractor_kwargs": {"features_dim": 8}}
    model = DQN("CnnPolicy", make_vec_env("Pong"), buffer_size=1, policy_kwargs=options, device="cpu", seed=0)
    model.save(tmp_path / "dqn.zip")
    features = dqn_encoder(tmp_path / "dqn.zip", (84, 84)).encode(small_pong, np.array([50]))
    expected = model.q_net(torch.from_numpy(small_pong.frames[None, 47:51]))
    torch.testing.assert_close(model.q_net.q_net(torch.from_numpy(features)), expected)
    with pytest.raises(ValueError, match="--size 84x84"):
        dqn_encoder(tmp_path / "dqn.zip", (210, 160))
