"""The formats, pinned. A round trip would still pass if writer and reader changed together."""

import base64
import hashlib
import io
import lzma
import pickle
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from compressed_replay import CompressedReplayBuffer, PrioritizedReplayBuffer, Replay, StreamMemory
from compressed_replay.codecs.sparse import Sparse

from .pinned.steps import FORMAT_1_SPACE, IMAGE, MIXED_SPACE, VECTOR, format_3_steps, lossy_steps, stack, transitions
from .streams import assert_identical, assert_same, fill, twins


def unpacked(name):
    return lzma.decompress(base64.b64decode((Path(__file__).parent / "pinned" / name).read_text()))


@pytest.fixture(scope="module")
def format_2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format_2")
    with tarfile.open(fileobj=io.BytesIO(unpacked("format_2.b64"))) as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def assert_same_but_for_loss(ours, stock):
    assert (ours.pos, ours.full) == (stock.pos, stock.full)
    for name in ("observations", "next_observations"):
        for key, array in getattr(stock, name).items():
            assert np.abs(getattr(ours, name)[key][:].astype(int) - array).max() <= (9 if key == "lossy" else 0)
    for name in ("actions", "rewards", "dones", "timeouts"):
        assert_identical(getattr(ours, name), getattr(stock, name))


def test_a_file_of_format_1_opens_whole_and_goes_on(tmp_path):
    (tmp_path / "saved").write_bytes(unpacked("format_1.b64"))
    ours, (_, stock) = CompressedReplayBuffer.load(tmp_path / "saved", "cpu"), twins(60, FORMAT_1_SPACE)
    assert ours.stats()["frames_by_level"][1] > 50
    fill(transitions(FORMAT_1_SPACE, 0, 50), stock)
    fill(transitions(FORMAT_1_SPACE, 50, 70), ours, stock)
    assert_same_but_for_loss(ours, stock)


@pytest.mark.parametrize("pickled", [False, True])
def test_every_codec_of_format_2_opens_and_a_new_model_starts(format_2, pickled):
    if pickled:
        ours = pickle.loads((format_2 / "mixed.pkl").read_bytes())
        assert ours.note == "mine"
    else:
        ours = CompressedReplayBuffer.load(format_2 / "mixed", "cpu")
    stats, (_, stock) = ours.stats(), twins(120, MIXED_SPACE, n_envs=2)
    assert (ours.n_steps, ours.gamma, stats["frames_by_level"]) == (3, 0.5, [672, 172])
    fill(transitions(MIXED_SPACE, 0, 100, 2), stock)
    assert_same_but_for_loss(ours, stock)
    fill(transitions(MIXED_SPACE, 100, 150, 2), ours, stock)
    assert_same_but_for_loss(pickle.loads(pickle.dumps(ours)), stock)
    assert ours.stats()["aqm_updates"] > 0


def test_priorities_and_keys_of_format_2(format_2):
    ours, (_, stock) = PrioritizedReplayBuffer.load(format_2 / "prioritized", "cpu"), twins(40, VECTOR, n_envs=2)
    fill(transitions(VECTOR, 0, 33, 2), stock)
    assert_identical(ours.observations, stock.observations)
    batch = ours.sample(46)  # The priorities add up to 46, so each is drawn as often as it is high.
    assert sorted(batch.keys) == sorted([*range(40, 80), 54, 54, 79, 79, 79, 79])
    steps, envs = np.divmod(batch.keys - 14, 2)  # Fourteen keys were used before a reset.
    assert batch.observations[:, 0].tolist() == (steps + 1000 * envs).tolist()


def test_a_buffer_of_format_2_with_gaps(format_2):
    ours = CompressedReplayBuffer.load(format_2 / "listed", "cpu")
    assert_identical(ours.observations, np.load(format_2 / "listed.npy"))
    fill(transitions(VECTOR, 100, 120, 3), ours)
    assert ours.observations[-3:, 0, 0].tolist() == [119, 1119, 2119]


def test_a_buffer_of_format_2_that_was_marked_as_full(format_2):
    ours, (_, stock) = CompressedReplayBuffer.load(format_2 / "blank", "cpu"), twins(10, VECTOR)
    stock.full = True
    fill(transitions(VECTOR, 1, 4), stock)
    assert_same(ours, stock)
    fill(transitions(VECTOR, 4, 30), ours, stock)
    assert_same(ours, stock)


def test_keys_of_format_2_that_are_not_text(format_2):
    space = spaces.Dict([(("arm", 0), VECTOR), (7, IMAGE)])
    ours, (_, stock) = CompressedReplayBuffer.load(format_2 / "odd_keys", "cpu"), twins(10, space)
    fill(transitions(space, 0, 5), stock)
    assert_same(ours, stock)


def test_a_stream_memory_of_format_2_with_a_live_decoder(format_2):
    memory, expected = StreamMemory.load(format_2 / "memory", "cpu"), np.load(format_2 / "memory.npz")
    assert_identical(memory[:][0], expected["images"])
    assert_identical(memory[:][1], np.arange(20, 70))
    assert_identical(memory.sample(8)[1], expected["next_labels"])
    memory.add([stack(step)[0] for step in range(40)], np.arange(70, 110))
    assert_identical(memory[:][1], np.arange(60, 110))


def test_received_clips_of_format_2(format_2):
    ours = CompressedReplayBuffer.load(format_2 / "received", "cpu")
    assert ours.stats()["progressive_frames"] == 12
    assert_identical(ours.next_observations[:20], np.load(format_2 / "received.npy"))


def test_old_files_can_be_mapped(format_2, tmp_path):
    (tmp_path / "1").write_bytes(unpacked("format_1.b64"))
    (tmp_path / "3").write_bytes(unpacked("format_3.b64"))
    paths = [tmp_path / "1", format_2 / "mixed", format_2 / "received", format_2 / "memory", tmp_path / "3"]
    for path, cls in zip(paths, [*[CompressedReplayBuffer] * 3, StreamMemory, Replay], strict=True):
        whole, mapped = (getattr(each := cls.load(path, "cpu", mmap=mmap), "replay", each) for mmap in (False, True))
        assert_identical(mapped.get(mapped.ids()), whole.get(whole.ids()))
    with pytest.raises(ValueError, match="only its own class opens it"):
        Replay.load(format_2 / "mixed")


def test_the_bytes_of_a_sparse_track_of_format_2():
    codec, frames = Sparse(12, word_bytes=4), np.uint32([[1, 2, 3], [1, 7, 3], [9, 2, 8]]).view(np.uint8)
    header = struct.pack("<4q", 128, 3, 1, 8 * 88)
    group = struct.pack("<15H3I", 1, 2, *[0] * 13, 1, 2, 3) + struct.pack("<BIB2I", 0b010, 7, 0b101, 9, 8)
    track = header + group + bytes(32) + struct.pack("<2I", 0, 32)
    writer = codec.writer(1)
    writer.append(frames, np.zeros(3, np.int64))
    assert writer.finish().tobytes() == track
    assert_identical(codec.decode(track, 0, 3), frames)


@pytest.mark.parametrize("version", [3, 4])
def test_a_replay_with_blocks_opens_whole_and_goes_on(version, tmp_path):
    (tmp_path / "saved").write_bytes(unpacked(f"format_{version}.b64"))
    replay, closed = Replay.load(tmp_path / "saved"), Replay.load(tmp_path / "saved")
    assert replay.pages.n_steps == {3: 14, 4: 7}[version]  # The rest are open.
    if version == 4:
        closed.flush()
    assert [format_.codec.kind for format_ in closed.pages[-1].formats] == ["blocks"] * 3 + ["tiles"]
    assert [ids.tolist() for ids in replay.episodes()] == [[0, 2, 4, 6, 8], [1, 3, 5], [7, 9, 11], [10, 12, 14]]
    assert (replay.sample(22)["id"] == 14).sum() == 9  # The priorities add up to 22.
    for arguments in format_3_steps(8, 12):
        replay.add(*arguments)
    for stream in range(2):
        steps = [step for step, _, streams in format_3_steps(0, 12) if stream in streams]
        if stream == 0:
            steps[7]["reward"][0] = -1
        batch = replay.get(stream + 2 * np.arange(len(steps)))
        for name in replay.fields:
            assert_identical(batch[name], np.stack([step[name][stream] for step in steps]))


@pytest.mark.parametrize("mmap", [False, True])
def test_words_and_rounded_frames_of_format_4_open_whole_and_go_on(mmap, tmp_path):
    (tmp_path / "saved").write_bytes(unpacked("format_4_lossy.b64"))
    replay, count = Replay.load(tmp_path / "saved", mmap=mmap), 40 if mmap else 60
    assert hashlib.sha256(replay.get(replay.ids())["ramp"].tobytes()).hexdigest()[:16] == "64310d4b7bbd5376"
    assert [format_.codec.kind for format_ in replay.pages[-1].formats] == ["words", "rounded"]
    for step in lossy_steps(40, count):
        replay.add(step)
    if not mmap:
        replay.flush()
        assert replay.stats()["frames_by_level"][0] == 0
    for name, values in replay.get(replay.ids(), ["ramp", "noise"]).items():
        if name != "id":
            assert np.abs(values.astype(int) - [step[name][0] for step in lossy_steps(0, count)]).max() == 9
