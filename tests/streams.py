"""Streams of transitions, and comparison with SB3's buffers as the oracle."""

import functools
import itertools

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from benchmarks.streams import play
from compressed_replay import CompressedReplayBuffer
from compressed_replay.codecs.base import check_track
from compressed_replay.storage.pages import Pages

ATARI = spaces.Box(0, 255, (4, 84, 84), np.uint8)
ACTIONS = spaces.Discrete(18)
ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


@functools.cache
def recording(game):
    return play(game, 3000)


def atari(game, n_steps=3000, n_envs=1):
    return recording(game).transitions(n_steps, n_envs)


def synthetic(frame_shape, depth, axis, n_steps, n_envs=1, dtype=np.uint8, content="sprites", padding="zeros", seed=0):
    """Stacks along ``axis``, with dones, time limits, and jumps that no done announces."""
    rng = np.random.default_rng(seed)
    background = rng.integers(0, 3, frame_shape).astype(dtype)

    def frame():
        if content == "noise":
            return np.frombuffer(rng.bytes(background.nbytes), dtype).reshape(frame_shape)
        new = background.copy()
        if content == "sprites" or rng.random() < 0.1:
            new.reshape(-1)[rng.integers(new.size) :][:5] = rng.integers(100)
        return new

    def start():
        first = frame()
        return [np.zeros_like(first) if padding == "zeros" else first] * (depth - 1) + [first]

    stacks = [start() for _ in range(n_envs)]
    for _ in range(n_steps):
        following = [[*stack[1:], frame()] if rng.random() > 0.02 else start() for stack in stacks]
        done = rng.random(n_envs) < 0.08
        infos = [{"TimeLimit.truncated": bool(ended and rng.random() < 0.5)} for ended in done]
        obs, next_obs = (np.stack([np.concatenate(stack, axis) for stack in each]) for each in (stacks, following))
        yield obs, next_obs, rng.integers(18, size=n_envs), rng.normal(size=n_envs).round(), done, infos
        restarts = (done & (rng.random(n_envs) < 0.7)) | (rng.random(n_envs) < 0.02)
        stacks = [start() if restart else stack for restart, stack in zip(restarts, following, strict=True)]


SCENE_SHAPES = [
    ((18, 21, 3), np.uint8),
    ((3, 17, 22), np.uint8),
    ((6, 18, 16), np.int8),
    ((16, 17, 4), np.uint8),
    ((1, 19, 37), np.uint8),
    ((18, 19), np.uint16),
    ((16, 16), np.int32),
]


def scene(shape, dtype, count, seed=0):
    """A smooth texture that slides under changing light, beside a part that stands still and one that repeats."""
    rng, channels_last = np.random.default_rng(seed), len(shape) == 3 and shape[-1] < 16
    height, width, n_channels = shape if channels_last else (*shape[-2:], int(np.prod(shape[:-2])))
    steps = rng.integers(-2, 3, (height + 8, width + 2 * count, 1)) * (9 if np.dtype(dtype).itemsize > 1 else 1)
    texture = steps.cumsum(axis=1) + rng.integers(2, size=(*steps.shape[:2], n_channels))
    frames = np.stack(
        [texture[t % 3 :, 2 * t :][:height, :width] + rng.integers(5, size=n_channels) for t in range(count)]
    )
    frames[:, :4] = frames[0, :4]
    frames[:, -4:] = frames[:, -4:, np.arange(width) % 5]
    frames[np.arange(count), rng.integers(height, size=count), rng.integers(width, size=count)] = 0x7BCD
    return (
        np.ascontiguousarray(frames if channels_last else frames.transpose(0, 3, 1, 2))
        .astype(dtype)
        .reshape(count, *shape)
    )


def flat(frames):
    return frames.reshape(len(frames), -1).view(np.uint8)


def twins(size, space=ATARI, actions=ACTIONS, **options):
    stock = DictReplayBuffer if isinstance(space, spaces.Dict) else ReplayBuffer
    stock = NStepReplayBuffer if "n_steps" in options else stock
    return tuple(cls(size, space, actions, "cpu", **options) for cls in (CompressedReplayBuffer, stock))


def fill(stream, *buffers):
    for transition in stream:
        for buffer in buffers:
            buffer.add(*transition)


def assert_identical(ours, expected):
    if isinstance(expected, dict):
        assert list(ours) == list(expected)
        for key in expected:
            assert_identical(ours[key], expected[key])
    elif expected is None:
        assert ours is None
    else:
        ours, expected = np.asarray(ours), np.asarray(expected)
        assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
        identical = ours.tobytes() == expected.tobytes()
        assert identical


def assert_same_batch(ours, stock, size=32, seed=0, env=None):
    batches, draws = [], []
    for buffer in (ours, stock):
        np.random.seed(seed)
        batches.append(buffer.sample(size, env))
        draws.append(np.random.random())
    assert type(batches[0]) is type(batches[1])
    assert draws[0] == draws[1]
    assert_identical(batches[0]._asdict(), batches[1]._asdict())


def assert_same(ours, stock):
    assert (ours.pos, ours.full, ours.size()) == (stock.pos, stock.full, stock.size())
    for name in ARRAYS:
        assert_identical(getattr(ours, name), getattr(stock, name))
    if stock.size():
        assert_same_batch(ours, stock)


def assert_sound(replay):
    """The invariants of its store."""
    manager = replay._manager
    pages, block, progress = manager.store.contents
    assert vars(pages) == vars(Pages(pages))
    assert all(earlier.order < later.order for earlier, later in itertools.pairwise(pages))
    assert block is None or block.is_sound
    ends = np.zeros(replay.n_streams, int)
    for page in pages:
        for stream, first_step, count in page.rows[:, :3]:
            assert first_step >= ends[stream] and count > 0
            ends[stream] = first_step + count
        for number in range(len(page.formats)):
            for track in page.track_list(number):
                check_track(track)
    assert (ends <= progress.steps[0]).all()
    learning = {each for each in pages.live_frames if each.codec.learns and each.codec.writable}
    assert learning <= {chooser.format for chooser in manager.appender.choosers}
