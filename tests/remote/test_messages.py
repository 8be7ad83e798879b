"""The wire's codecs, without sockets: pinned bytes, round trips and seeded damage."""

import contextlib
import functools

import numpy as np
import pytest
import torch
import zstandard

from benchmarks.streams import Recording
from benchmarks.wire import clips_of, exact_bytes
from compressed_replay import CompressedReplayBuffer, DamagedError, ProgressiveCodec
from compressed_replay.checks import parsing
from compressed_replay.remote import layers, protocol, weights
from compressed_replay.remote.channel import Window
from compressed_replay.remote.cutter import Cutter
from compressed_replay.remote.exact import ExactDecoder, ExactEncoder
from compressed_replay.remote.intake import Intake
from compressed_replay.remote.report import Report
from compressed_replay.sb3.signature import Signature
from compressed_replay.storage.pages import Format
from experiments.rivals import zstd_bytes

from ..streams import recording, scene
from .world import SPACES, send

SIGNATURE = Signature(*SPACES, 1)
SCHEMA = SIGNATURE.schema


def some_clips(n_steps=120):
    cutter, clips = Cutter(SCHEMA, 1, 30), []

    class Link:
        def add(self, obs, next_obs, *rest):
            clips.extend(cutter.add(SIGNATURE.step(obs, next_obs, *rest)))

    send(Link(), range(1, n_steps + 1))
    return clips


@functools.cache
def version():
    clips = some_clips()
    codec = ProgressiveCodec.fit([clip.images() for clip in clips], steps=30)
    return layers.Version.of(7, Format(clips[0].layouts[0], codec.decoder))


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        if data and rng.random() < 0.8:
            data[rng.integers(len(data))] = rng.choice([0, 1, 127, 128, 255, rng.integers(256)])
        else:
            data = data[: rng.integers(len(data) + 1)] + rng.bytes(rng.choice([0, 0, 2, 8]))
    return bytes(data)


def with_a_damaged_part(message, rng):
    """Damage under the checksum, so that it reaches the parsers behind."""
    parts = protocol.decompress(message, 1 << 30)
    which = rng.integers(len(parts))
    return protocol.compress([damaged(part, rng) if i == which else part for i, part in enumerate(parts)])


def test_the_bytes_of_small_messages_are_pinned():
    report, wire = Report(1, 2, 3, 0.5, [(-21.0, 900)]), "01000000 02000000 03000000 0000003f 0000a8c1 84030000"
    assert report.pack() == bytes.fromhex(wire)
    assert Report.unpack(bytes.fromhex(wire)) == report
    assert zstandard.decompress(protocol.compress([b"ab", b""])) == bytes.fromhex("02000000 02000000 00000000 6162")


def test_a_message_that_would_swell_past_its_limit_is_refused_unopened():
    with pytest.raises(DamagedError, match="within 1,000 bytes"):
        protocol.decompress(protocol.compress([bytes(10**7)]), 1000)


def test_exact_clips_of_a_game_take_less_than_zstd_even_at_first():
    pong = recording("Pong")
    assert exact_bytes(pong, 3000, 256) < 0.7 * zstd_bytes(pong.frames, 40)


def test_exact_clips_of_a_rendered_scene_travel_as_blocks():
    zeros = np.zeros(300, np.float32)
    moving = Recording(scene((48, 48, 3), np.uint8, 301), zeros[:, None], zeros, zeros > 0)
    schema = Signature(*moving.spaces, 1).schema
    encoder, decoder = ExactEncoder(schema), ExactDecoder(schema)
    for clip in clips_of(moving, 300, 30):
        coded = decoder.parse(encoder.encode(clip))
        assert np.array_equal(coded.decoded().frames[0], clip.frames[0])
    assert coded.sources[0][0].codec.kind == "blocks"


def test_a_codebook_that_has_grown_too_large_is_replaced_at_both_ends(monkeypatch):
    monkeypatch.setattr("compressed_replay.remote.exact._RETIRED_BYTES", 20_000)
    encoder, decoder, formats = ExactEncoder(SCHEMA), ExactDecoder(SCHEMA), set()
    clips = some_clips(900)
    for clip, coded in zip(clips, [decoder.parse(encoder.encode(clip)) for clip in clips], strict=True):
        assert np.array_equal(coded.decoded().frames[0], clip.frames[0])
        formats.add(coded.sources[0][0])
    assert len(formats) > 2


def test_damaged_exact_clips_are_refused_or_leave_a_sound_buffer():
    rng, encoder, buffer = np.random.default_rng(0), ExactEncoder(SCHEMA), CompressedReplayBuffer(300, *SPACES, "cpu")
    messages, refused = [encoder.encode(clip) for clip in some_clips(60)], 0
    for trial in range(1200):
        decoder = ExactDecoder(SCHEMA)
        try:
            for i, message in enumerate(messages):
                message = (with_a_damaged_part if trial % 8 else damaged)(message, rng) if i == trial % 2 else message
                Intake(buffer).add_exact(decoder.parse(message).decoded())
                buffer.sample(4)
        except DamagedError:
            refused += 1
    assert 300 < refused < 1200


def test_a_progressive_clip_is_usable_from_its_first_whole_channel():
    clip = some_clips()[1]
    data, ends = layers.LayerEncoder.from_message(SCHEMA, version().message).encode(clip)
    for size in range(len(data) + 1):
        received = layers.parse(SCHEMA, data[:size], {7: version().format})
        assert (received.n_channels if received else 0) == sum(end <= size for end in ends)
    assert np.array_equal(received.records[:-1], clip.records[:-1])
    assert layers.parse(SCHEMA, data, {8: version().format}) is None


def test_damaged_progressive_clips_and_codecs_are_refused_or_leave_a_sound_buffer():
    rng, buffer = np.random.default_rng(0), CompressedReplayBuffer(300, *SPACES, "cpu")
    data, _ = layers.LayerEncoder.from_message(SCHEMA, version().message).encode(some_clips()[0])
    for _ in range(1500):
        with contextlib.suppress(DamagedError), parsing():
            if clip := layers.parse(SCHEMA, damaged(data, rng), {7: version().format}):
                Intake(buffer).add_progressive(clip)
        if buffer.size():
            buffer.sample(4)
    assert buffer.full
    for _ in range(100):
        with contextlib.suppress(DamagedError):
            layers.LayerEncoder.from_message(SCHEMA, with_a_damaged_part(version().message, rng))


def test_weights_stay_within_half_a_step_through_many_differences():
    torch.manual_seed(0)
    source, copy = (torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.BatchNorm1d(200)) for _ in range(2))
    sizes, sent, received, lengths = weights.code_counts(copy), None, None, []
    for scale in (1, 1, 1, 3, 1e-9, 1e12, 0):
        with torch.no_grad():
            source[0].weight.add_(torch.randn(200, 300) * source[0].weight.std() / 100).mul_(scale)
        snapshot = weights.Snapshot.of(source, 8)
        message, sent = weights.encode(snapshot, sent), snapshot
        received = weights.decode(message, received, sizes)
        received.load_into(copy)
        for ours, theirs in zip(source.state_dict().values(), copy.state_dict().values(), strict=True):
            assert (ours - theirs).abs().max() <= ours.double().square().mean().sqrt() / 16
        lengths.append(len(message))
    assert lengths[1] < lengths[0] / 4 < sum(sizes) / 4
    rng = np.random.default_rng(0)
    for _ in range(100):
        with contextlib.suppress(DamagedError):
            weights.decode(with_a_damaged_part(message, rng), received, sizes).load_into(copy)


def test_only_parameters_are_rounded():
    def network(seed):
        torch.manual_seed(seed)
        module = torch.nn.Sequential(torch.nn.Linear(30, 21), torch.nn.BatchNorm1d(21))
        module.register_buffer("indices", torch.arange(1000) * seed)
        module.register_buffer("mask", torch.rand(7) < 0.5)
        module.register_buffer("limits", torch.tensor([-torch.inf, seed / 3], dtype=torch.bfloat16))
        module.register_buffer("nothing", torch.zeros(0))
        return module

    source, copy, sent, received = network(1), network(0), None, None
    for _ in range(3):
        source(torch.randn(50, 30) * torch.logspace(-3, 3, 30))
        snapshot = weights.Snapshot.of(source, 8)
        received, sent = weights.decode(weights.encode(snapshot, sent), received, weights.code_counts(copy)), snapshot
        received.load_into(copy)
        torch.testing.assert_close(dict(copy.named_buffers()), dict(source.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize("rate", [2_000, 50_000, 2_000_000])
@pytest.mark.parametrize("round_trip", [0.01, 0.3])
def test_the_window_fills_any_link_and_keeps_its_queue_short(rate, round_trip):
    window, under_way, free_at, waits = Window(slack=0.1), [], 0.0, []
    for now in np.arange(0, 40, 0.005).tolist():
        while under_way and under_way[0][0] <= now:
            window.acknowledge(under_way.pop(0)[1], now)
        while size := window.room(now):
            window.send(size, now)
            waits.append(free_at - now)
            free_at = max(free_at, now) + size / rate
            under_way.append((free_at + round_trip, size))
    assert window.acknowledged > 0.6 * 40 * rate
    assert max(waits[len(waits) // 2 :]) < 0.15 + 512 / rate
