"""The codec for rendered scenes, and threads."""

import hashlib
import multiprocessing
import threading

import numpy as np
import pytest
from gymnasium import spaces

from benchmarks import rendered
from benchmarks.streams import play
from compressed_replay import CompressedReplayBuffer, DamagedError, Replay
from compressed_replay.codecs.base import check_track
from compressed_replay.codecs.blocks.codec import Blocks
from compressed_replay.codecs.layout import Layout
from compressed_replay.kernels import threads
from experiments.rivals import zstd_bytes

from .streams import SCENE_SHAPES, assert_identical, assert_same, fill, flat, scene, twins


def written(codec, frames):
    writer = codec.writer(1)
    writer.append(flat(frames), np.zeros(len(frames), np.int64))
    return writer.finish()


@pytest.mark.parametrize(("shape", "dtype"), [*SCENE_SHAPES, ((3, 150, 290), np.uint8)])
def test_any_run_of_frames_comes_back(shape, dtype):
    frames, rng = scene(shape, dtype, 40), np.random.default_rng(0)
    frames[20], frames[25] = 0, np.frombuffer(rng.bytes(frames[0].nbytes), dtype).reshape(shape)
    for codec in Blocks.choices(Layout(shape, np.dtype(dtype))):
        assert_identical(codec.decode(codec.encode(flat(frames))), flat(frames))
        track = written(codec, frames)
        assert len(track) < 0.7 * frames.nbytes
        for first in range(38):
            assert_identical(codec.decode(track, first, 3), flat(frames[first : first + 3]))


def test_colour_takes_the_same_codes_with_channels_first_or_last():
    last = scene((20, 24, 3), np.uint8, 10)
    tracks = [
        written(Blocks(Layout(frames.shape[1:], frames.dtype), True), frames)
        for frames in (last, last.transpose(0, 3, 1, 2).copy())
    ]
    assert_identical(*tracks)


def test_a_damaged_track_is_refused_or_read_within_its_bounds():
    frames, rng, n_refused = scene((16, 20, 3), np.uint8, 9), np.random.default_rng(0), 0
    codec = Blocks(Layout(frames.shape[1:], frames.dtype), True)
    sound = written(codec, frames)
    for _ in range(4000):
        track = sound.copy()
        track[rng.integers(-24, rng.choice([100, len(track)]), size=3)] = rng.integers(256, size=3)
        try:
            check_track(track.tobytes())
            codec.decode(track, 0, 9)
        except DamagedError:
            n_refused += 1
    assert 400 < n_refused < 4000


def kinds_of(replay):
    replay.flush()
    return [page.formats[0].codec.kind for page in replay.pages for _ in range(page.n_steps)]


def test_a_rendered_game_moves_to_blocks_and_gives_sb3s_batches(tmp_path):
    recording = play("CarRacing", 300)
    noise = np.random.default_rng(0).integers(3, size=recording.frames.shape, dtype=np.uint8)
    recording.frames[...] += noise  # So that tiles give up sooner.
    ours, stock = twins(280, *rendered.spaces_of(recording), n_steps=3)
    fill(rendered.stacked(recording, 300), ours, stock)
    assert_same(ours, stock)
    assert kinds_of(ours.replay)[-200:] == ["blocks"] * 200
    ours.save(tmp_path / "saved")
    assert_same(CompressedReplayBuffer.load(tmp_path / "saved"), stock)


def test_depth_takes_fewer_bytes_than_under_zstd():
    frames, replay = scene((64, 64), np.uint16, 1500), Replay()
    for frame in frames:
        replay.add({"depth": frame[None]})
    assert kinds_of(replay)[-1] == "blocks"
    assert replay.nbytes < zstd_bytes(frames, 8)
    assert_identical(replay.get(replay.ids())["depth"], frames)


def many_streams(n_threads):
    frames = np.stack([scene((3, 48, 48), np.uint8, 40, seed) for seed in range(32)], axis=1)
    replay = Replay(n_streams=32, threads=n_threads)
    for step in frames:
        replay.add({"image": step})
    return replay, frames.reshape(-1, 3, 48, 48)


def test_codes_and_batches_do_not_depend_on_the_number_of_threads():
    digests = set()
    for n_threads in (1, 2, 5):
        replay, expected = many_streams(n_threads)
        assert_identical(replay.get(replay.ids())["image"], expected)
        assert "blocks" in kinds_of(replay)
        digests.add(hashlib.sha256(b"".join(page.tracks[0].tobytes() for page in replay.pages)).digest())
    assert len(digests) == 1
    assert sum(thread.name == "compressed_replay" for thread in threading.enumerate()) >= 4


def test_a_forked_child_starts_threads_of_its_own():
    replay, expected = many_streams(3)

    def read():
        assert_identical(replay.get(replay.ids())["image"], expected)
        assert sum(thread.name == "compressed_replay" for thread in threading.enumerate()) == 2

    child = multiprocessing.get_context("fork").Process(target=read)
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_an_error_on_another_thread_reaches_the_caller():
    has_begun = threading.Event()

    def fail():
        has_begun.set()
        raise DamagedError("on purpose")

    with pytest.raises(DamagedError, match="on purpose"):
        threads.run([lambda: has_begun.wait(60), fail], 2)


def test_after_ctrl_c_no_call_is_running_and_none_starts():
    has_begun, log = threading.Event(), []

    def interrupt():
        has_begun.wait(60)
        raise KeyboardInterrupt

    def slow():
        has_begun.set()
        threading.Event().wait(0.3)
        log.append("ended")

    with pytest.raises(KeyboardInterrupt):
        threads.run([interrupt, lambda: log.append("started"), slow], 2)
    assert log == ["ended"]


@pytest.mark.parametrize("count", [0, 2.5, "two", 1000])
def test_a_bad_number_of_threads_is_refused(count):
    with pytest.raises((TypeError, ValueError), match="threads"):
        CompressedReplayBuffer(10, spaces.Discrete(2), spaces.Discrete(2), threads=count)
