"""Decoding on a GPU. Without one, its path runs on the CPU, with the kernels in Triton's interpreter."""

import importlib.util
import io
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN

from agents.recipes import Run
from benchmarks import streams
from benchmarks.gpu import compare
from compressed_replay import CompressedReplayBuffer, DamagedError, PrioritizedReplayBuffer, Replay
from compressed_replay.atari import make_vec_env
from compressed_replay.codecs.base import check_track
from compressed_replay.codecs.blocks.codec import Blocks
from compressed_replay.codecs.layout import Layout
from compressed_replay.codecs.tiles.codebook import Codebook
from compressed_replay.kernels.memory import address_of
from compressed_replay.kernels.parcel import Parcel
from compressed_replay.sampling import gpu, transfer

from .streams import ACTIONS, ATARI, SCENE_SHAPES, assert_identical, atari, fill, flat, recording, scene, synthetic
from .test_blocks import written
from .test_lossy import FORCE, neural_share

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
pytestmark = pytest.mark.filterwarnings("error:Decoding .* on the CPU", "ignore:overflow encountered")


@pytest.fixture(autouse=True)
def parcels(monkeypatch):
    """The sizes of the parcels that are sent."""
    sizes, send = [], Parcel.send
    monkeypatch.setattr(transfer, "DECODING_DEVICES", [DEVICE.type])
    monkeypatch.setattr(gpu, "_failed_kinds", set())
    monkeypatch.setattr(Parcel, "send", lambda parcel: sizes.append(parcel.n_bytes) or send(parcel))
    return sizes


def on_device(codec, track, numbers):
    """Some frames, and whether the kernels found a fault."""
    requests = np.array([[address_of(track), number, slot, 0] for slot, number in enumerate(numbers)])
    parcel, faults = Parcel(DEVICE), torch.zeros(1, dtype=torch.int32, pin_memory=HAS_GPU)
    frames, rows = codec.device_decoder().stage(requests, parcel, faults)
    parcel.send()
    return frames().cpu().numpy()[rows], bool(faults)


@needs_triton
@pytest.mark.parametrize(("shape", "dtype"), [*SCENE_SHAPES, ((134, 16, 3), np.uint8)])
def test_blocks_decode_as_on_the_cpu(shape, dtype):
    frames, numbers = scene(shape, dtype, 7), [1, 2, 0, 6, 2]
    frames[5] = np.frombuffer(np.random.default_rng(0).bytes(frames[0].nbytes), dtype).reshape(shape)
    codec = Blocks(Layout(shape, np.dtype(dtype)), decorrelated=shape[0] != 6)
    decoded, fault = on_device(codec, written(codec, frames), numbers)
    assert_identical(decoded, flat(frames[numbers]))
    assert not fault


@needs_triton
@pytest.mark.parametrize("game", ["Pong", "MsPacman"])
def test_tiles_decode_as_on_the_cpu(game):
    frames, numbers = recording(game).frames[:400, 30:, 4:43].copy(), [0, 399, 398, 200, 201]
    frames[200] = 0
    codec = Codebook(frames[0].size, 39)
    decoded, fault = on_device(codec, written(codec, frames), numbers)
    assert_identical(decoded, flat(frames[numbers]))
    assert not fault


@needs_triton
@pytest.mark.parametrize("kind", [Blocks, Codebook])
def test_damaged_codes_are_refused_or_read_within_their_bounds(kind, monkeypatch):
    frames, rng, n_faults = scene((16, 16), np.uint8, 2) // 64, np.random.default_rng(0), 0
    codec = kind.choices(Layout((16, 16), frames.dtype))[0]
    sound = written(codec, frames)
    if not HAS_GPU:
        check_every_address(monkeypatch)
    for _ in range(25):
        track = sound.copy()
        track[rng.integers(32, len(track) - 40, size=2)] = rng.integers(256, size=2)
        try:
            check_track(track.tobytes())
            n_faults += on_device(codec, track, [1])[1]
        except DamagedError:
            pass
    assert 0 < n_faults < 25


def check_every_address(monkeypatch):
    """Make the interpreter refuse any load or store outside the tensors that a kernel was given."""
    from triton.runtime import interpreter

    spans, convert = [], interpreter._implicit_cvt

    def note(argument):
        if isinstance(argument, torch.Tensor):
            spans.append((argument.data_ptr(), argument.data_ptr() + argument.nbytes))
        return convert(argument)

    def checked(access, mask_position):
        def call(builder, *arguments, **options):
            addresses, mask = np.broadcast_arrays(arguments[0].data, arguments[mask_position].data)
            starts, ends = np.array(spans[-16:], np.uint64).T[:, :, None]
            used = addresses[mask.astype(bool)]
            assert ((starts <= used) & (used < ends)).any(axis=0).all()
            return access(builder, *arguments, **options)

        return call

    monkeypatch.setattr(interpreter, "_implicit_cvt", note)
    for name, position in [("create_masked_load", 1), ("create_masked_store", 2)]:
        monkeypatch.setattr(
            interpreter.InterpreterBuilder, name, checked(getattr(interpreter.InterpreterBuilder, name), position)
        )


@needs_triton
def test_the_kernels_compile_for_a100_and_h100(tmp_path):
    variables = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-m", "tests.compile_kernels"], env=variables, text=True)
    assert [int(size) > 0 for size in printed.split()] == [True] * 10


@pytest.mark.parametrize("n_threads", [1, 2, 5])
def test_pieces_arrive_in_order_on_any_number_of_threads(n_threads):
    rng, parcel = np.random.default_rng(0), Parcel(DEVICE, n_threads)
    pieces = [rng.integers(256, size=size, dtype=np.uint8) for size in (0, 3 << 20, 1, 0, 1 << 20, 2 << 20, 77)]
    arrival = parcel.add_pieces(np.array([[address_of(piece), len(piece)] for piece in pieces]))
    parcel.send()
    assert_identical(arrival().cpu(), np.concatenate(pieces))


def assert_same_on_device(replay, ids, **options):
    expected = replay.get(ids, as_numpy=True, **options)
    with torch.device("meta"):  # As under torch.set_default_device.
        batch = replay.get(ids, **options)
    assert batch.keys() == expected.keys()
    for name, tensor in batch.items():
        assert tensor.device.type == DEVICE.type and tensor.is_contiguous()
        assert_identical(tensor.cpu(), expected[name])
    return batch


@needs_triton
@pytest.mark.parametrize(("frame_shape", "depth", "axis"), [((1, 16, 16), 3, 0), ((16, 16, 3), 2, 2)])
def test_steps_returns_and_sequences_arrive_in_one_copy_while_the_codebook_grows(frame_shape, depth, axis, parcels):
    replay, steps = Replay(device=DEVICE), synthetic(frame_shape, depth, axis, 12)
    for number, (obs, next_obs, action, reward, done, _) in enumerate(steps):
        replay.add({"image": obs, "next_image": next_obs, "action": action, "reward": reward}, done)
        if number == 0:
            assert_same_on_device(replay, [0])
            assert len(parcels) == 2  # The first is the check.
    assert_same_on_device(replay, [7])
    assert_same_on_device(replay, [2], n_steps=3)
    batch = assert_same_on_device(replay, [[10, 11, 12]], missing_ok=True)
    assert len(parcels) == 5
    torch.save(batch, io.BytesIO())


@needs_triton
def test_a_batch_may_mix_codecs_and_layouts(parcels):
    frames, replay = scene((16, 16), np.uint16, 12), Replay(device=DEVICE)
    for step in range(9):
        if step == 5:
            chooser = replay._manager.appender.choosers[0]
            chooser.retire(Blocks(chooser.layout, True))
        replay.add({"depth": frames[None, step : step + 3], "name": ["text"]})
    replay.flush()
    assert [page.formats[0].codec.kind for page in replay.pages] == ["chunks", "tiles", "blocks"]
    assert_same_on_device(replay, [6, 0, 2], fields=["depth"])
    assert replay.get([0])["name"].tolist() == ["text"]


@pytest.mark.parametrize("kind", [CompressedReplayBuffer, PrioritizedReplayBuffer])
@pytest.mark.parametrize("options", [{"n_steps": 2}, {"max_error": 9, "aqm": {"force": True, "levels": 1, "words": 4}}])
def test_without_triton_it_says_so_once_and_sends_each_frame_once(kind, options, parcels, monkeypatch):
    monkeypatch.setitem(sys.modules, "compressed_replay.codecs.tiles.cuda", None)
    space = spaces.Dict(image=spaces.Box(0, 255, (4, 20, 20), np.uint8), vector=spaces.Box(0, 255, (2,)))
    buffer = kind(100, space, ACTIONS, DEVICE, **options)
    for *pair, action, reward, done, infos in synthetic((1, 20, 20), 4, 0, 150):
        buffer.add(*[{"image": each, "vector": each.ravel()[:2]} for each in pair], action, reward, done, infos)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same_on_device(
                buffer.replay, buffer.replay.ids()[::-1], n_steps=options.get("n_steps"), reward="rewards"
            )
            buffer.flush()
    assert [str(each.message)[:25] for each in caught] == ["Decoding tiles on the CPU"]
    assert max(parcels) < 0.9 * 100 * 8 * 400
    assert buffer.sample(3).dones.device.type == DEVICE.type


@needs_triton
def test_a_decoder_that_differs_from_the_cpu_is_not_used(monkeypatch):
    replay, frames = Replay(device=DEVICE), scene((16, 16), np.uint8, 1)
    replay.add({"image": frames})
    parts = Codebook._used_parts
    monkeypatch.setattr(Codebook, "_used_parts", lambda book: (parts(book)[0], parts(book)[1] ^ 1, parts(book)[2]))
    with pytest.warns(UserWarning, match="differed from the CPU's"):
        assert_identical(replay.get([0])["image"].cpu(), frames)


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"n_steps": 3}])
def test_dqn_on_a_gpu_ends_with_stocks_weights(options, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    weights = []
    for kind in (None, CompressedReplayBuffer):
        model = DQN(
            "CnnPolicy",
            make_vec_env("Pong"),
            buffer_size=500,
            replay_buffer_class=kind,
            seed=0,
            device="cuda",
            **options,
        )
        weights.append(torch.nn.utils.parameters_to_vector(model.learn(800).policy.parameters()))
    assert torch.equal(*weights)


@needs_gpu
def test_a_batch_does_not_wait_for_the_gpu():
    buffer = PrioritizedReplayBuffer(1000, ATARI, ACTIONS, "cuda", n_steps=3)
    fill(atari("MsPacman", 1000), buffer)
    buffer.sample(256)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert buffer.sample(256).observations.is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_cuda_tensors_are_added_and_files_open_on_either_device(tmp_path):
    frames, replay = scene((3, 84, 84), np.uint8, 600), Replay(device="cuda")
    for frame in torch.from_numpy(frames).cuda():
        replay.add({"image": frame[None]}, torch.zeros(1, device="cuda"))
    for device in ("cuda", "cpu", "cuda"):
        replay.save(tmp_path / "saved")
        replay = Replay.load(tmp_path / "saved", device)
        images = replay.get(replay.ids())["image"]
        assert images.device.type == device
        assert_identical(images.cpu(), frames)


@needs_gpu
def test_frames_coded_beside_a_gpu_read_alike_without_one(tmp_path):
    ours = CompressedReplayBuffer(1500, ATARI, ACTIONS, "cuda", max_error=32, aqm=FORCE)
    fill(atari("MsPacman", 1500), ours)
    ours.save(tmp_path / "buffer")
    assert neural_share(ours) > 0.3
    assert_identical(CompressedReplayBuffer.load(tmp_path / "buffer", "cpu").observations, ours.observations)
    assert_same_on_device(ours.replay, ours.replay.ids())


@pytest.mark.parametrize(("source", "algorithm"), [("Pong", "DQN"), ("camera", "SAC")])
def test_the_benchmark_times_every_buffer(source, algorithm, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "DECODING_DEVICES", ["cuda"])  # The interpreter would take minutes.
    monkeypatch.setattr(streams, "CACHE", tmp_path)
    zeros = np.zeros(30, np.float32)
    streams.Recording(scene((48, 48, 3), np.uint8, 31), zeros[:, None], zeros, zeros > 0).save(
        tmp_path / "camera-30.zst"
    )
    row = compare(source, 30, DEVICE.type, batch_size=2, n_turns=2)
    assert row["algorithm"] == algorithm
    assert all(row["sample_us"][name] > 0 and row["update_us"][name] > 0 for name in ("ours", "stock", "uncompressed"))


@needs_gpu
def test_the_zoo_recipe_trains():
    agent = Run("Pong", recipe="zoo").make_agent()
    agent.learning_starts = 200
    assert agent.learn(400)._n_updates == 50
    assert all(parameter.is_cuda and parameter.isfinite().all() for parameter in agent.policy.parameters())
