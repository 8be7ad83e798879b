"""Damaged files, and saves that fail."""

import contextlib
import json
import multiprocessing
import os
import resource
import signal
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

from compressed_replay import CompressedReplayBuffer, DamagedError, PrioritizedReplayBuffer, Replay, StreamMemory
from compressed_replay.codecs.base import check_track
from compressed_replay.codecs.chunks import Chunks
from compressed_replay.codecs.sparse import Sparse
from compressed_replay.storage import files

from .streams import ACTIONS, assert_same, atari, fill, synthetic, twins
from .test_saving import steps_for_every_codec, use_every_codec


@pytest.mark.parametrize("keep", [0, 5, 100, 0.5, -1])
def test_cut_file(saved, keep):
    data = saved.read_bytes()
    saved.write_bytes(data[: int(keep * len(data)) if isinstance(keep, float) else keep])
    with pytest.raises(DamagedError, match="cut short"):
        CompressedReplayBuffer.load(saved)


def test_any_flipped_bit_is_noticed(saved):
    data, rng = saved.read_bytes(), np.random.default_rng(0)
    for at in [*rng.integers(len(data), size=30), *rng.integers(1500, size=60)]:
        saved.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(ValueError, match=r"damaged|not a saved replay buffer|newer"):
            CompressedReplayBuffer.load(saved)


def test_newer_file(saved):
    packed = files.read(saved)
    packed["metadata"]["version"] = "99"
    files.write(saved, packed)
    with pytest.raises(ValueError, match="format 99, newer"):
        CompressedReplayBuffer.load(saved)


def forged(state, rng):
    """With four wrong bytes in one array, and checksums to match."""
    arrays = dict(state["arrays"])
    name = rng.choice([name for name, array in arrays.items() if array.size and name != "checksums"])
    arrays[name] = arrays[name].copy()
    flat = arrays[name].reshape(-1).view(np.uint8)
    flat[rng.integers(min(len(flat), rng.choice([64, 4096, 1 << 30])), size=4)] = rng.integers(256, size=4)
    return files.signed(state["metadata"]["kind"], files.FORMAT_VERSION, state["metadata"]["header"], arrays)


def test_nonsense_with_a_good_checksum_stays_within_memory(tmp_path):
    """Bounds checks are on, so a kernel that trusted a file would raise IndexError here."""
    ours, _ = twins(300)
    fill(atari("Pong", 150), ours)
    fill(((a & 1, b & 1, *rest) for a, b, *rest in synthetic((1, 84, 84), 4, 0, 150, content="noise")), ours)
    fill(atari("Pong", 100), ours)
    state, rng, refused = ours.__getstate__(), np.random.default_rng(0), 0
    for _ in range(300):
        loaded = CompressedReplayBuffer.__new__(CompressedReplayBuffer)
        try:
            loaded.__setstate__(state | forged(state, rng))
            loaded.sample(64)
            fill(atari("MsPacman", 3), loaded)
        except DamagedError:
            refused += 1
    assert refused > 30


def test_so_does_nonsense_in_open_segments_and_in_a_mapped_file(tmp_path):
    replay, steps, rng, refused = Replay(200, 2), list(steps_for_every_codec(61)), np.random.default_rng(0), 0
    for t, arguments in enumerate(steps[:51]):
        replay.add(*arguments)
        if t == 9:
            use_every_codec(replay)
    kinds = [field.format.codec.kind for field in replay._manager.store.contents.block.fields]
    assert kinds == ["tiles", "blocks", "sparse", "chunks"]
    state = replay.__getstate__()
    for turn in range(120):
        files.write(tmp_path / "saved", forged(state, rng))
        try:
            loaded = Replay.load(tmp_path / "saved", mmap=turn % 2 == 0)
            loaded.sample(20, length=3)
            for arguments in steps[51:] if turn % 2 else ():
                loaded.add(*arguments)
            loaded.flush()
        except DamagedError:
            refused += 1
    assert refused > 10


def places_in(node):
    """Every (container, key) of a JSON tree."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places_in(node[key])


def reloaded(original, state, header):
    loaded = type(original).__new__(type(original))
    loaded.__setstate__(state | files.signed(original.KIND, files.FORMAT_VERSION, header, state["arrays"]))
    return loaded


@pytest.mark.parametrize("kind", ["exact", "lossy", "prioritized", "memory"])
def test_no_number_in_a_header_crashes_or_takes_much_memory(kind):
    steps = list(synthetic((1, 16, 16), 2, 0, 60))
    if kind == "memory":
        original = StreamMemory((2, 16, 16), max_bytes="1MB")
        original.add(np.concatenate([step[0] for step in steps]), np.arange(len(steps)))
    else:
        options = {"max_error": 9, "aqm": {"force": True, "levels": 1, "words": 4}} if kind == "lossy" else {}
        build = PrioritizedReplayBuffer if kind == "prioritized" else CompressedReplayBuffer
        original = build(50, spaces.Box(0, 255, (2, 16, 16), np.uint8), ACTIONS, "cpu", **options)
        fill(steps, original)
        original.flush()
    original.sample(1)
    state = original.__getstate__()
    tree, n_refused = json.loads(state["metadata"]["header"]), 0
    tracemalloc.start()
    for node, key in list(places_in(tree)):
        kept = node[key]
        for node[key] in (-1, 0, 10**7, 2**40, 1e300, None) if isinstance(kept, int | float) else (None,):
            try:
                loaded = reloaded(original, state, json.dumps(tree))
            except ValueError:
                n_refused += 1
                continue
            with contextlib.suppress(ValueError):
                if sum(field.nbytes for field in loaded.replay.fields.values()) < 10**6:
                    loaded.sample(2)
        node[key] = kept
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert n_refused > 50
    assert peak < 2**28


def test_a_header_cannot_nest_without_end_or_name_an_array_twice(saved):
    buffer = CompressedReplayBuffer.load(saved)
    state = buffer.__getstate__()
    tree = json.loads(state["metadata"]["header"])
    tree["store"]["fields"][0]["formats"] *= 2
    for header in (json.dumps(tree), "[" * 10**5):
        with pytest.raises(DamagedError):
            reloaded(buffer, state, header)


def test_an_observation_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="One observation would take 1,000,000,000,000 bytes"):
        StreamMemory((10**6, 10**6))


def save_into_a_full_disk(path, killed):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
    buffer = CompressedReplayBuffer.load(path)
    buffer.rewards[:] = 5
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    with pytest.raises(OSError, match="too large"):
        buffer.save(path)
    assert buffer.sample(4).rewards.tolist() == [[5]] * 4


@pytest.mark.parametrize("killed", [False, True])
def test_a_kill_or_a_full_disk_in_the_midst_of_a_save_leaves_the_last_file(saved, killed):
    buffer, (_, stock) = CompressedReplayBuffer.load(saved), twins(200)
    fill(atari("Pong", 300), stock)
    assert_same(buffer, stock)  # Also compiles what the child needs, which it could not cache.
    process = multiprocessing.get_context("fork").Process(target=save_into_a_full_disk, args=(saved, killed))
    process.start()
    process.join(120)
    assert process.exitcode == (-signal.SIGXFSZ if killed else 0)
    assert_same(CompressedReplayBuffer.load(saved), stock)

    left = set(saved.parent.iterdir()) - {saved}
    assert [path.stat().st_size for path in left] == [5000] * killed
    buffer.save(saved)
    assert set(saved.parent.iterdir()) == left | {saved}  # Another process may still be writing it.
    for path in left:
        os.utime(path, (0, 0))
    buffer.save(saved)
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("codec", [Sparse(40, 8), Sparse(40, 1), Chunks(40, differenced=True)], ids=str)
def test_a_damaged_track_is_refused_or_read_within_its_bounds(codec):
    rng, writer, n_refused = np.random.default_rng(0), codec.writer(1), 0
    writer.append(rng.integers(2, size=(37, 40), dtype=np.uint8), np.zeros(37, np.int64))
    for _ in range(2000):
        track = writer.finish()
        track[rng.integers(-48, rng.choice([64, len(track)]), size=3)] = rng.integers(256, size=3)
        try:
            check_track(track.tobytes())
            codec.decode(track, 0, 37)
        except DamagedError:
            n_refused += 1
    assert 200 < n_refused < 2000
