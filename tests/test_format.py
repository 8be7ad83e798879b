"""The formats, pinned. A round trip would still pass if writer and reader changed together."""

import base64
import lzma
import struct
from pathlib import Path

import numpy as np
from gymnasium import spaces

from compressed_replay import CompressedReplayBuffer
from compressed_replay.codecs.chunks import Chunks
from compressed_replay.codecs.sparse import Sparse

from .streams import ACTIONS, assert_identical, fill, twins

IMAGE = spaces.Box(0, 255, (2, 16, 16), np.uint8)
SPACE = spaces.Dict(chunks=IMAGE, lossy=IMAGE, tiles=IMAGE, vector=spaces.Box(0, 99, (2,)))


def stream(first, last):
    def observation(step):
        rows, columns = np.indices((16, 16))
        frames = [np.where(abs(rows - at % 13) + abs(columns - at % 7) < 3, 200, rows * 4) for at in (step, step + 1)]
        return dict.fromkeys(("chunks", "lossy", "tiles"), np.uint8([frames])) | {"vector": np.float32([[step, 1]])}

    for step in range(first, last):
        yield observation(step), observation(step + 1), np.array([step % 3]), [step % 10 == 0], [step == 20], [{}]


def write_format_1(path):
    """How ``format_1.b64`` was made, before xz and base64. It must never be made again."""
    options = {"max_error": {"lossy": 9}, "aqm": {"force": True, "levels": 1, "words": 4, "patch": 2}}
    buffer = CompressedReplayBuffer(60, SPACE, ACTIONS, "cpu", **options)
    fill(stream(0, 1), buffer)
    buffer._store.fields[0].retire(Chunks(256, differenced=True))
    fill(stream(1, 50), buffer)
    buffer.flush()
    ladder = buffer._store.ladders[0]
    ladder._compressor = ladder.format = ladder.layout = None  # No weights go into the repository.
    buffer.save(path)


def test_a_file_of_format_1_opens_whole_and_goes_on(tmp_path):
    (tmp_path / "saved").write_bytes(
        lzma.decompress(base64.b64decode(Path(__file__).with_name("format_1.b64").read_text()))
    )
    ours, (_, stock) = CompressedReplayBuffer.load(tmp_path / "saved", "cpu"), twins(60, SPACE)
    assert ours.stats()["frames_by_level"][1] > 50
    fill(stream(0, 50), stock)
    fill(stream(50, 70), ours, stock)
    for name in ("observations", "next_observations"):
        for key, bound in [("chunks", 0), ("lossy", 9), ("tiles", 0), ("vector", 0)]:
            assert np.abs(getattr(ours, name)[key][:].astype(int) - getattr(stock, name)[key]).max() <= bound
    for name in ("actions", "rewards", "dones", "timeouts"):
        assert_identical(getattr(ours, name), getattr(stock, name))


def test_the_bytes_of_a_sparse_track_of_format_2():
    codec, frames = Sparse(12, word_bytes=4), np.uint32([[1, 2, 3], [1, 7, 3], [9, 2, 8]]).view(np.uint8)
    header = struct.pack("<4q", 128, 3, 1, 8 * 88)
    group = struct.pack("<15H3I", 1, 2, *[0] * 13, 1, 2, 3) + struct.pack("<BIB2I", 0b010, 7, 0b101, 9, 8)
    track = header + group + bytes(32) + struct.pack("<2I", 0, 32)
    writer = codec.writer(1)
    writer.append(frames, np.zeros(3, np.int64))
    assert writer.finish(0) == track
    assert_identical(codec.decode(track, 0, 3), frames)
