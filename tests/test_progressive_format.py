"""The bytes of progressive clips, tracks of them, and damage to either."""

import contextlib
import copy

import numpy as np
import pytest

from compressed_replay import ProgressiveCodec
from compressed_replay.checks import DamagedError
from compressed_replay.codecs.base import check_track, n_frames
from compressed_replay.codecs.layout import Layout
from compressed_replay.codecs.pnc import clips
from compressed_replay.codecs.pnc.decoder import ProgressiveDecoder, track_of
from compressed_replay.kernels import tracks
from compressed_replay.kernels.memory import address_of

BACKGROUND, WORD = 100, 50


def state(height=16, width=20):
    """Each cell has one word, which is flat. The two features are the patch's first two pixels over 4."""
    n_cells, take = -(-height // 8) * -(-width // 8), np.eye(64, dtype=np.int8)
    steps, open_units = np.ones(64, np.float32), np.full(64, 1024, np.float32)
    tables = np.broadcast_to(
        np.maximum(26 - 3 * np.minimum(np.arange(64), 64 - np.arange(64)), 0), (3, clips.N_TABLES, 64)
    )
    encoder = {
        "words": {
            "background": np.full((height, width), BACKGROUND, np.uint8),
            "counts": np.ones(n_cells, np.uint8),
            "changes": np.full((n_cells, 64), WORD, np.uint8),
        },
        "matrices": [
            {"multiples": take, "steps": steps},
            {"multiples": take[:, :2], "steps": steps[:2] / 4},
            {"multiples": np.ones((64, 1), np.int8), "steps": open_units[:1]},
        ],
        "tables": (tables * (1 + np.arange(clips.N_TABLES)[:, None] % 5) // 5).astype(np.uint8),
    }
    network = {"weights": [4 * take[:2].astype(np.float32), take.astype(np.float32)], "biases": open_units}
    return {"encoder": encoder, "network": network, "log_prices": np.zeros(2, np.float32)}


def codable(count, seed, height=16, width=20, share=0.3):
    """Frames that the codec above holds exactly, and the same after each channel."""
    rng, cells = np.random.default_rng(seed), (-(-height // 8), -(-width // 8))
    levels = np.zeros((count, 3, *cells), int)
    for frame in range(count):
        drawn = rng.integers([[[0]], [[-25]], [[-25]]], [[[2]], [[26]], [[26]]], levels.shape[1:])
        drawn *= rng.random(drawn.shape) < 0.7
        levels[frame] = np.where(rng.random(drawn.shape) < share, drawn, levels[frame - 1])
    stages = [(BACKGROUND + WORD * levels[:, 0]).repeat(8, axis=1).repeat(8, axis=2)[:, :height, :width]]
    for feature in range(2):
        stages.append(stages[-1].copy())
        stages[-1][:, ::8, feature::8] += 4 * levels[:, 1 + feature]
    return [stage.astype(np.uint8) for stage in stages]


CODEC = ProgressiveCodec.from_state(state())


def test_the_bytes_of_a_clip():
    clip = np.full((5, 16, 20), BACKGROUND, np.uint8)
    clip[0] = 0
    clip[2:, :8, 8:16] += WORD
    clip[3:, 8, 16:18] = 112, 20
    clip[4, 8, 16] = BACKGROUND
    # The tag; 5 frames; 2 runs, of 0 shown and 1 zero; then three channels, each after its size.
    data = bytes.fromhex("b236 05 020001 03114116 06336107004744 043d41a201")
    assert CODEC.encode(clip).hex() == data.hex()
    np.testing.assert_array_equal(CODEC.decode(data), clip)
    assert CODEC.decoder.check_clip(data) == 5


@pytest.mark.parametrize(("height", "width", "share"), [(16, 20, 0.3), (16, 16, 1), (120, 131, 0.005), (92, 92, 0.1)])
def test_levels_come_back_exactly_channel_by_channel(height, width, share):
    codec, stages = ProgressiveCodec.from_state(state(height, width)), codable(40, 0, height, width, share)
    data = codec.encode(stages[-1])
    for end, stage in zip(codec.channel_ends(data), stages, strict=True):
        assert codec.decoder.check_clip(data[:end]) == 40
        np.testing.assert_array_equal(codec.decode(data[:end]), stage)


def test_blank_runs_beyond_a_short_prefix_show_the_background():
    clip = codable(80, 0)[-1]
    clip[::2] = 0
    data = CODEC.encode(clip)
    np.testing.assert_array_equal(CODEC.decode(data), clip)
    assert CODEC.decode(data[:32])[:, 0, 0].tolist() == [0, BACKGROUND] * 13 + [0] + [BACKGROUND] * 53


def some_tracks():
    """Tracks of clips with different lengths and numbers of channels, each with its frames."""
    for first in (0, 1):
        coded, frames = [], []
        for seed, count in enumerate((9, 1, 14, 2, 6)[first:], first):
            stages = codable(count, seed)
            for stage in stages:
                stage[: seed % 3] = 0
            data = CODEC.encode(stages[-1])
            coded.append(data[: CODEC.channel_ends(data)[seed % 3]])
            frames.append(stages[seed % 3])
        yield track_of(coded), np.concatenate(frames)


@pytest.mark.parametrize("depth", [1, 4])
def test_requests_in_any_order_and_across_clips(depth):
    decoder = ProgressiveDecoder.from_state(Layout((1, 16, 20), np.dtype(np.uint8)), CODEC.decoder.state())
    rng, both = np.random.default_rng(0), list(some_tracks())
    requests, expected = np.zeros((300, tracks.REQUEST_COLUMNS), np.int64), np.empty((300, depth, 320), np.uint8)
    for request, slot, (track, frames) in zip(
        requests, rng.permutation(300), (both[row // 7 % 2] for row in range(300)), strict=True
    ):
        check_track(track)
        first = rng.integers(n_frames(track) - depth + 1)
        request[[tracks.ADDRESS, tracks.FIRST, tracks.SLOT]] = address_of(track), first, slot
        expected[slot] = frames[first : first + depth].reshape(depth, -1)
    out = np.empty_like(expected)
    decoder.read(requests, out)
    np.testing.assert_array_equal(out, expected)
    with pytest.raises(DamagedError):
        decoder.decode(both[0][0], len(both[0][1]), 1)


def damaged(data, rng):
    out = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at = rng.integers(len(out) if rng.random() < 0.7 else min(len(out), 12))
        out[at : at + rng.integers(1, 3)] = rng.bytes(rng.integers(1, 3)) if rng.random() < 0.8 else b"\xff" * 6
    return bytes(out[: rng.integers(len(out))] if rng.random() < 0.3 else out)


def test_a_damaged_clip_is_refused_or_gives_frames_and_one_that_passes_the_check_can_be_read():
    rng, data, outcomes = np.random.default_rng(0), CODEC.encode(codable(20, 0)[-1]), []
    for _ in range(3000):
        bad, count = damaged(data, rng), None
        with contextlib.suppress(DamagedError):
            count = CODEC.decoder.check_clip(bad)
        try:
            decoded = CODEC.decode(bad)
        except DamagedError:
            assert count is None
            outcomes.append("refused")
        else:
            assert count in (None, len(decoded))
            assert 1 <= len(decoded) <= clips.MAX_FRAMES
            outcomes.append("passed" if count else "decoded")
    assert min(outcomes.count("refused"), outcomes.count("decoded")) > 300 > outcomes.count("passed")


def test_the_check_refuses_a_clip_that_ends_inside_a_channel():
    data = CODEC.encode(codable(20, 0)[-1])
    for size in set(range(8, len(data) + 3)) - set(CODEC.channel_ends(data)):
        with pytest.raises(DamagedError):
            CODEC.decoder.check_clip((data + bytes(3))[:size])


def test_a_damaged_track_is_refused_or_read_within_its_bounds():
    rng, (track, frames), n_refused = np.random.default_rng(0), next(some_tracks()), 0
    for _ in range(2000):
        bad = np.frombuffer(track, np.uint8).copy()
        bad[rng.integers(len(bad), size=2)] = rng.integers(256, size=2)
        try:
            check_track(bad.tobytes())
            CODEC.decoder.decode(bad.tobytes(), 0, len(frames))
        except DamagedError:
            n_refused += 1
    assert 100 < n_refused < 1900


def leaves(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield [key]
        if isinstance(value, dict | list):
            yield from ([key, *path] for path in leaves(value))


@pytest.mark.parametrize("path", list(leaves(state())), ids=str)
def test_every_entry_of_a_state_is_checked(path):
    def spoiled(change):
        whole = node = copy.deepcopy(state())
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = change(node[path[-1]])
        return whole, node[path[-1]]

    changes = [lambda _: None, lambda _: "text", lambda _: [], lambda _: {}]
    value = spoiled(lambda value: value)[1]
    if isinstance(value, np.ndarray):
        changes += [lambda array: array[:0], lambda array: array.astype(np.float64), lambda array: array[..., :-5]]
        changes += [lambda array: array * np.float32("nan")] * (value.dtype == np.float32)
        changes += [lambda array: array + 64] * (path[-1] in ("counts", "tables"))
    for change in changes:
        with pytest.raises(DamagedError):
            ProgressiveCodec.from_state(spoiled(change)[0])


@pytest.mark.parametrize(("shape", "dtype"), [((20, 16), np.uint8), ((16, 20), np.int8)])
def test_a_store_cannot_take_a_codec_for_other_frames(shape, dtype):
    with pytest.raises(DamagedError, match="does not fit the frames"):
        ProgressiveDecoder.from_state(Layout(shape, np.dtype(dtype)), state())
