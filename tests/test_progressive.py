"""Fitting a progressive codec, and what it keeps of real frames."""

import copy
import functools
import threading
import zlib

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from compressed_replay import ProgressiveCodec
from compressed_replay.codecs.pnc.encoder import ProgressiveEncoder
from compressed_replay.storage import files

from .streams import recording

N_FITTED = 1500


def frames():
    return recording("MsPacman").frames


def held_out(count=8):
    return frames()[N_FITTED:][: 36 * count].reshape(count, 36, 84, 84)


@functools.cache
def fitted(steps=300, **options):
    return ProgressiveCodec.fit(frames()[:N_FITTED], steps, **options)


def errors(codec, clips):
    """The mean squared error after each channel."""
    coded = [codec.encode(clip) for clip in clips]
    decoded = [[codec.decode(data[:end]) for end in codec.channel_ends(data)] for data in coded]
    return np.square(np.array(decoded, np.float32) - clips[:, None]).mean(axis=(0, 2, 3, 4))


def sprites(shape, count, seed=0):
    """Frames in which one stretch of bytes at a time differs from a random background."""
    rng = np.random.default_rng(seed)
    out = np.tile(np.random.default_rng(0).integers(1, 100, np.prod(shape), np.uint8), (count, 1))
    for frame in out:
        frame[rng.choice([0, 131, len(frame) - 9]) :][:9] = 250
    return out.reshape(count, *shape)


def arrays_of(codec):
    return [array.tobytes() for array in files.pack("codec", codec.state())["arrays"].values()]


def test_every_channel_lowers_the_error_on_unseen_frames():
    codec, clips = fitted(), held_out()
    by_channel = errors(codec, clips)
    background = np.square(clips - np.median(frames()[:N_FITTED], axis=0)).mean()
    assert len(by_channel) == codec.n_channels == 8
    assert by_channel[0] < background / 3
    assert (by_channel[1:] < 0.995 * by_channel[:-1]).all()
    assert sum(len(codec.encode(clip)) for clip in clips) < 40 * 36 * len(clips)


def test_any_prefix_gives_the_whole_clip_and_error_falls_within_channels():
    codec, clip = fitted(), held_out()[0]
    data = codec.encode(clip)
    ends = codec.channel_ends(data)
    stages = [codec.decode(data[:end]) for end in (4, *ends)]
    assert ends[-1] == len(data)
    assert (stages[0] == codec.state()["encoder"]["words"]["background"]).all()
    reached = []
    for size in range(32, len(data)):
        n_whole, decoded = sum(end <= size for end in ends), codec.decode(data[:size])
        assert codec.channel_ends(data[:size]) == ends[:n_whole]
        # The cut channel serves the first frames, and the others do without it.
        served = np.append((decoded == stages[n_whole + 1]).all(axis=(1, 2)), False).argmin()
        np.testing.assert_array_equal(decoded[served:], stages[n_whole][served:])
        reached.append((n_whole, served))
    assert reached == sorted(reached)
    assert len(set(reached)) > 3 * codec.n_channels


def test_taildrop_puts_the_most_into_the_first_channels():
    ordered, unordered = (errors(fitted(150, word_bytes=0, taildrop=each), held_out()) for each in (True, False))
    assert ordered[1] < 0.8 * unordered[1]


def test_zero_frames_stay_zero_and_cost_next_to_nothing():
    codec, clip = fitted(), held_out()[1]
    padded = np.insert(clip, [0, 0, 0, 20, 20, 20, 36], 0, axis=0)
    blank, data = ~padded.any(axis=(1, 2)), codec.encode(padded)
    np.testing.assert_array_equal(codec.decode(data)[~blank], codec.decode(codec.encode(clip)))
    assert len(data) < len(codec.encode(clip)) + 48
    for size in (32, len(data)):
        np.testing.assert_array_equal(~codec.decode(data[:size]).any(axis=(1, 2)), blank)


def test_clips_from_one_frame_to_the_limit():
    codec, clip = fitted(), np.resize(frames(), (4097, 84, 84))
    long = codec.decode(codec.encode(clip[:4096]))
    np.testing.assert_array_equal(long[:1], codec.decode(codec.encode(clip[:1])))
    assert np.square(long[-50:] - clip[-51:-1].astype(float)).mean() < 30
    for count in (0, 4097):
        with pytest.raises(ValueError, match="from 1 to 4,096 frames"):
            codec.encode(clip[:count])


def test_files_and_the_small_encoder_give_the_same_codec(tmp_path):
    codec, clip = fitted(), held_out()[0]
    codec.save(tmp_path / "codec")
    loaded, data = ProgressiveCodec.load(tmp_path / "codec"), codec.encode(clip)
    encoder = ProgressiveEncoder.from_state(codec.encoder_state())
    assert loaded.encode(clip) == encoder.encode(clip) == encoder.encode(np.asfortranarray(clip)) == data
    np.testing.assert_array_equal(loaded.decode(data), codec.decode(data))
    arrays = files.pack("encoder", codec.encoder_state())["arrays"].values()
    assert len(zlib.compress(b"".join(array.tobytes() for array in arrays))) < 64_000


def test_words_keep_to_their_bytes():
    words = ProgressiveCodec.fit(frames()[:300], 0, word_bytes=3000).encoder_state()["words"]["changes"]
    assert 2700 < len(zlib.compress(words.tobytes())) <= 3000


@pytest.mark.parametrize("shape", [(16, 16), (17, 23), (1, 19, 16), (21, 18, 1), (3, 20, 27), (27, 20, 3), (130, 70)])
def test_frames_that_the_words_cover_come_back_exactly_in_any_layout(shape):
    codec = ProgressiveCodec.fit([sprites(shape, 30), sprites(shape, 0), sprites(shape, 9, seed=1)], 2)
    clip = sprites(shape, 12, seed=2)
    assert codec.frame_shape == shape
    np.testing.assert_array_equal(codec.decode(codec.encode(clip)), clip)


@pytest.mark.parametrize("value", [0, 7])
def test_one_flat_frame_is_enough_to_fit(value):
    clip = np.full((1, 16, 16), value, np.uint8)
    codec = ProgressiveCodec.fit(clip, 6, lambda batch: batch[:, 0, :2])
    np.testing.assert_array_equal(codec.decode(codec.encode(clip)), clip)


def test_a_refresh_learns_new_frames_and_leaves_the_old_codec_alone():
    old, before = fitted(), arrays_of(fitted())
    mirrored, clips = frames()[:400, ::-1], held_out(2)[:, :, ::-1]
    new = ProgressiveCodec.fit(mirrored, 20, start=old)
    assert errors(new, clips)[-1] < errors(old, clips)[-1] / 4
    assert arrays_of(old) == before
    with pytest.raises(ValueError, match="another codec"):
        new.decode(old.encode(clips[0]))


def test_stage_2_keeps_what_the_teacher_looks_at():
    rng = np.random.default_rng(0)
    noise = rng.normal(128, 40, (1200, 16, 16))
    noise[:, ::8] = rng.normal(128, 20, (1200, 2, 16))  # Too faint for squared error to care about.
    noise = noise.clip(0, 255).astype(np.uint8)

    def teacher(batch):
        return (batch[:, ::8, :2] / 1000).sum(1)  # As flat as Q-values.

    def agreement(**options):
        # Half as many steps end before stage 2 has taken hold on one seed in six, and rounding decides which.
        codec = ProgressiveCodec.fit(noise[:1000], 600, channels=1, **options)
        return np.mean(teacher(codec.decode(codec.encode(noise[1000:]))).argmax(1) == teacher(noise[1000:]).argmax(1))

    assert agreement(teacher=teacher) > agreement() + 0.25


@pytest.mark.parametrize(
    ("shape", "space", "history", "arrange"),
    [
        ((16, 18), None, None, lambda stack: stack[0]),
        ((1, 16, 18), None, 3, lambda stack: stack[:3]),
        ((16, 18), (4, 16, 18), None, lambda stack: stack),
        ((1, 16, 18), (4, 16, 18), 4, lambda stack: stack[:, 0]),
        ((16, 18, 3), (6, 16, 18), None, lambda stack: np.concatenate(stack[:2].transpose(0, 3, 1, 2))),
        ((16, 18, 3), (2, 16, 18, 3), None, lambda stack: stack[:2]),
        ((16, 18), (16, 18, 4), None, lambda stack: stack.transpose(1, 2, 0)),
    ],
)
def test_the_teacher_gets_consecutive_frames_in_its_own_layout(shape, space, history, arrange):
    run, seen = np.random.default_rng(0).integers(256, size=(9, *shape), dtype=np.uint8), []

    def teacher(batch):
        seen.append(batch.detach().numpy())
        return batch.flatten(1)[:, :3]

    teacher.observation_space = space and spaces.Box(0, 255, space, np.uint8)
    ProgressiveCodec.fit(run, 3, teacher, history=history)
    np.testing.assert_array_equal(seen[0][0], arrange(run[:4]))
    assert {batch.shape[1:] for batch in seen} == {arrange(run[:4]).shape}


def test_fitting_repeats_and_disturbs_nothing():
    teacher = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(256, 3), nn.BatchNorm1d(3))
    weights, torch_state, numpy_state = (
        copy.deepcopy(teacher.state_dict()),
        torch.get_rng_state(),
        np.random.get_state(),
    )
    codecs = []
    for mode, seed in ((torch.no_grad, 0), (torch.inference_mode, 0), (torch.enable_grad, 1)):
        with mode():
            codecs.append(arrays_of(ProgressiveCodec.fit(sprites((16, 16), 40), 9, teacher, seed=seed)))
    assert codecs[0] == codecs[1] != codecs[2]
    assert teacher.training
    assert all(weight.requires_grad and weight.grad is None for weight in teacher.parameters())
    torch.testing.assert_close(teacher.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)


def test_stop_ends_a_fit_with_a_codec_that_works():
    stop, clip = threading.Event(), sprites((16, 16), 40)

    def teacher(batch):
        stop.set()
        return batch[:, 0]

    codec = ProgressiveCodec.fit(clip, 10**9, teacher, stop=stop)
    assert codec.decode(codec.encode(clip)).shape == clip.shape


GOOD = sprites((16, 16), 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": GOOD.astype(float)}, "must be uint8"),
        ({"frames": GOOD[0]}, "not images"),
        ({"frames": GOOD[:, :8]}, "not images"),
        ({"frames": []}, "no frames"),
        ({"frames": [GOOD, sprites((16, 17), 3)]}, r"frames of shape \(16, 16\)"),
        ({"steps": -1}, "steps must be"),
        ({"channels": 9}, "channels must be"),
        ({"word_bytes": 0.5}, "word_bytes must be"),
        ({"history": 4}, "none was given"),
        ({"start": "codec"}, "start must be"),
        ({"teacher": "model"}, "torch module or a function"),
        ({"teacher": nn.Flatten(), "temperature": 0}, "temperature must be"),
        ({"teacher": nn.Flatten(), "history": 4}, "longest run has 3"),
        ({"teacher": nn.Identity()}, "logits or Q-values"),
        ({"teacher": lambda batch: batch[:, 0].detach()}, "differentiable"),
        ({"teacher": lambda batch: batch[:, 0] / 0}, "not finite"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ProgressiveCodec.fit(**{"frames": GOOD, "steps": 1, **options})


@pytest.mark.parametrize("options", [{"channels": 3}, {"word_bytes": 0}])
def test_a_refresh_cannot_change_the_channels(options):
    with pytest.raises(ValueError, match="the codec to start from has"):
        ProgressiveCodec.fit(frames()[:3], 1, start=fitted(), **options)
