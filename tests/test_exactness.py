"""Whatever goes in, every array and every batch equals the stock buffer's."""

import itertools
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.streams import play
from compressed_replay.codecs.sparse import Sparse
from compressed_replay.codecs.tiles import encoder as tile_encoder

from .streams import assert_same, assert_same_batch, atari, fill, synthetic, twins


def box(shape, dtype=np.uint8):
    return spaces.Box(0, 100, shape, dtype)


@pytest.mark.parametrize(("game", "n_envs"), [("Pong", 1), ("MsPacman", 3), ("Enduro", 1)])
def test_atari_across_wraps(game, n_envs):
    ours, stock = twins(1100, n_envs=n_envs)
    for step, transition in enumerate(atari(game, 3000 // n_envs, n_envs)):
        fill([transition], ours, stock)
        if step % 97 == 0:
            assert_same_batch(ours, stock, seed=step)
    assert_same(ours, stock)


@given(
    frame_shape=st.lists(st.sampled_from([1, 2, 3, 7, 20]), min_size=1, max_size=3),
    depth=st.integers(1, 5),
    axis=st.integers(0, 2),
    size=st.integers(1, 90),
    n_envs=st.integers(1, 3),
    dtype=st.sampled_from([np.uint8, np.uint8, np.int16, np.float32, np.float64]),
    content=st.sampled_from(["sprites", "still", "noise"]),
    padding=st.sampled_from(["zeros", "repeat"]),
    order=st.sampled_from(["C", "F", "channels last"]),
)
def test_any_stream(frame_shape, depth, axis, size, n_envs, dtype, content, padding, order):
    frame_shape, axis = (*frame_shape, 19)[-3:], axis % min(len(frame_shape) + 1, 3)
    stream = list(synthetic(frame_shape, depth, axis, 120, n_envs, dtype, content, padding))
    ours, stock = twins(size, box(stream[0][0].shape[1:], dtype), n_envs=n_envs)
    for step, (*pair, action, reward, done, infos) in enumerate(stream):
        if order == "channels last":
            pair = [np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) for array in pair]
        else:
            pair = [array.copy(order) for array in pair]
        fill([(*pair, action, reward, done, infos)], ours, stock)
        if step % 39 == 0:
            assert_same(ours, stock)


@pytest.mark.parametrize(
    ("frame_shape", "axis"),
    [((3, 84, 84), 0), ((1, 84, 84, 3), 0), ((1, 84, 84, 1), 0), ((84, 84), 1), ((84, 84, 1), 2), ((84, 84, 3), 2)],
)
@pytest.mark.parametrize(("content", "padding"), [("sprites", "zeros"), ("still", "repeat")])
def test_stack_depth_is_found_on_any_axis(frame_shape, axis, content, padding):
    stream = list(synthetic(frame_shape, 4, axis, 300, content=content, padding=padding))
    ours, stock = twins(300, box(stream[0][0].shape[1:]))
    fill(stream, ours, stock)
    assert_same(ours, stock)
    layout = ours.replay.layouts["obs"]
    assert (layout.axis, layout.depth) == (axis, 4)


@pytest.mark.parametrize("depth", [2, 3, 4])
def test_colour_stacks_with_channels_last_come_back_to_the_last_byte(depth):
    stream = list(synthetic((5, 7, 3), depth, 2, 30, content="noise"))
    ours, stock = twins(30, box(stream[0][0].shape[1:]))
    fill(stream, ours, stock)
    assert_same(ours, stock)
    assert ours.replay.layouts["obs"].depth == depth


def test_frames_too_large_for_16_bit_positions():
    ours, stock = twins(40, box((500, 400, 3)))
    fill(synthetic((500, 400, 3), 1, 0, 50), ours, stock)
    assert_same(ours, stock)


@pytest.mark.parametrize("n_steps", [2, 5, 70])
@pytest.mark.parametrize("timeouts", [True, False])
def test_n_step_returns(n_steps, timeouts):
    options = {"n_envs": 2, "n_steps": n_steps, "gamma": 0.9, "handle_timeout_termination": timeouts}
    ours, stock = twins(100, box((3, 20, 20)), **options)
    for step, (obs, next_obs, action, reward, *rest) in enumerate(synthetic((1, 20, 20), 3, 0, 170, n_envs=2)):
        fill([(obs, next_obs, action, reward + 0.1, *rest)], ours, stock)
        assert_same_batch(ours, stock, seed=step)


@pytest.mark.parametrize(
    "actions",
    [spaces.Box(-1, 1, (2, 3), np.float64), spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(5), spaces.Discrete(4)],
)
def test_dict_spaces_and_every_kind_of_action(actions):
    small = {
        "flag": spaces.Discrete(5),
        "bits": spaces.MultiBinary([2, 3]),
        "dials": spaces.MultiDiscrete([4, 9]),
        "scalar": spaces.Box(0, 1, (1,)),
        "mask": spaces.Box(0, 1, (300,), bool),
    }
    ours, stock = twins(64, spaces.Dict(image=box((2, 20, 20)), **small), actions, n_envs=2)
    for space in (actions, *small.values()):
        space.seed(0)
    for *images, _, reward, done, infos in synthetic((1, 20, 20), 2, 0, 80, n_envs=2):
        pair = [
            {"image": image} | {k: np.array([s.sample(), s.sample()]) for k, s in small.items()} for image in images
        ]
        fill([(*pair, np.array([actions.sample(), actions.sample()]), reward, done, infos)], ours, stock)
    assert_same(ours, stock)


def test_stream_that_changes_from_sprites_to_noise_and_back():
    ours, stock = twins(1500)
    noise = synthetic((1, 84, 84), 4, 0, 300, content="noise")
    dim = (
        (obs & 3, next_obs & 3, *rest) for obs, next_obs, *rest in synthetic((1, 84, 84), 4, 0, 300, content="noise")
    )
    fill(itertools.chain(atari("Pong", 300), noise, dim, atari("Pong", 600)), ours, stock)
    assert {format_.codec.kind for format_ in ours.replay.pages.live_frames} == {"tiles", "plain", "blocks"}
    assert ours.replay._manager.appender.choosers[0].learner
    assert_same(ours, stock)


def test_a_full_codebook_loses_nothing(monkeypatch):
    monkeypatch.setattr(tile_encoder, "MAX_WORDS", 4000)
    ours, stock = twins(600)
    fill(atari("Enduro", 900), ours, stock)
    assert_same(ours, stock)


def test_caller_may_reuse_its_arrays_and_keep_batches():
    ours, stock = twins(50)
    for transition in atari("Pong", 60):
        copies = [np.array(part) for part in transition[:5]]
        fill([(*copies, [{}])], ours, stock)
        for array in copies:
            array[...] = 0
    batch = ours.sample(8)
    kept = batch.observations.clone()
    ours.sample(8).observations.zero_()
    assert batch.observations.equal(kept)
    assert_same(ours, stock)


def test_reset_and_extend():
    ours, stock = twins(50)
    fill(atari("Pong", 70), ours)
    ours.reset()
    assert_same(ours, stock)
    columns = list(zip(*atari("MsPacman", 30), strict=True))
    for buffer in (ours, stock):
        buffer.extend(*[np.concatenate(column) for column in columns[:5]], columns[5])
    assert_same(ours, stock)


@pytest.mark.parametrize(("source", "kinds"), [("MsPacman-ram", {"sparse", "chunks", "tiles"}), ("CartPole", set())])
def test_small_frames_are_coded_only_where_that_pays(source, kinds):
    played = play(source, 3000)
    ours, stock = twins(3000, *played.spaces)
    fill(played.transitions(3000), ours, stock)
    assert_same(ours, stock)
    used = {format_.codec.kind for format_ in ours.replay.pages.live_frames} - {"plain"}
    assert used <= kinds and bool(used) == bool(kinds)


@pytest.mark.parametrize(("dtype", "length"), [(np.float64, 300), (np.float32, 77), (np.uint8, 131)])
def test_vectors_that_change_in_a_few_entries_are_kept_sparse(dtype, length):
    rng, (ours, stock) = np.random.default_rng(0), twins(4000, box((length,), dtype), n_envs=2)
    vectors = np.frombuffer(rng.bytes(2501 * 2 * length * np.dtype(dtype).itemsize), dtype).reshape(2501, 2, length)
    vectors = np.where(rng.random(length) < 0.5, vectors, dtype(0))
    fill(((*vectors[i : i + 2], np.zeros(2), [0, 0], [0, 0], [{}]) for i in range(2500)), ours, stock)
    assert ours.replay._manager.appender.choosers[0].format.codec == Sparse(vectors[0, 0].nbytes, vectors.itemsize)
    assert_same(ours, stock)
    assert_same(pickle.loads(pickle.dumps(ours)), stock)
