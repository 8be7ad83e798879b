"""Thousands of envs, large cameras, sequences and rewriting."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from compressed_replay import CompressedReplayBuffer, PrioritizedReplayBuffer, Replay
from compressed_replay.arrays import Array
from experiments import results, rivals

from . import timing
from .streams import recorded

_VECTOR, _ACTIONS = spaces.Box(-np.inf, np.inf, (48,), np.float32), spaces.Box(-1, 1, (12,), np.float32)
_EPISODE_STEPS = 500


def scale(only: str = "", out: Path = results.FOLDER) -> None:
    """Many envs under a budget, with loss and beside SB3; a large camera; and Replay's sequences and updates.

    Args:
        only: Measure just the cases whose names contain this, such as budget/ or lossy/.
    """
    timing.prepare()
    kinds = {"reservoir": partial(CompressedReplayBuffer, eviction="reservoir"), "prioritised": PrioritizedReplayBuffer}
    jobs: dict[str, Callable[[], Any]] = {
        **{f"budget/{name}/{n}": partial(_under_a_budget, kind, n) for name, kind in kinds.items() for n in (16, 1024)},
        **{f"vectors/{n}": partial(_beside_sb3, n) for n in (16, 4096)},
        **{f"lossy/{n}": partial(_noisy, n) for n in (16, 128, 1024)},
        "camera": _camera,
        **{f"sequences/{game}": partial(_sequences, game) for game in ("Pong", "MsPacman", "Enduro")},
        **{f"update/{shape}": partial(_update, shape) for shape in ((1024,), (32, 32))},
    }
    results.measure("scale", out, {}, {key: job for key, job in jobs.items() if only in key})


def _steps(observe: Callable[[], Array], n_envs: int, n_transitions: int) -> Iterator[tuple[Any, ...]]:
    rng, following = np.random.default_rng(0), observe()
    for _ in range(n_transitions // n_envs):
        obs, following = following, observe()
        actions, rewards = rng.random((n_envs, 12), np.float32), rng.random(n_envs, np.float32)
        yield obs, following, actions, rewards, rng.random(n_envs) < 1 / _EPISODE_STEPS, [{} for _ in range(n_envs)]


def _vectors(n_envs: int, n_transitions: int) -> Iterator[tuple[Any, ...]]:
    rng = np.random.default_rng(1)
    return _steps(lambda: rng.random((n_envs, 48), np.float32), n_envs, n_transitions)


def _summary(times: list[float], n_envs: int) -> dict[str, float]:
    return {"add_us": round(float(np.mean(times)) * 1e6 / n_envs, 3), "longest_add_ms": round(max(times) * 1e3, 1)}


def _under_a_budget(kind: Any, n_envs: int) -> dict[str, Any]:
    for n_transitions in (400_000, 2_000_000):  # The first turn compiles the kernels.
        buffer = kind(10**8, _VECTOR, _ACTIONS, "cpu", n_envs, max_bytes="64MB")
        times = timing.time_adds(buffer, _vectors(n_envs, n_transitions))
    return _summary(times, n_envs) | {"transitions": buffer.size(), "nbytes": buffer.nbytes}


def _beside_sb3(n_envs: int) -> dict[str, Any]:
    """Both are timed once they have wrapped, and so need no new memory."""
    size = count = 1_000_000
    buffers: dict[str, Any] = {
        "ours": CompressedReplayBuffer(size, _VECTOR, _ACTIONS, "cpu", n_envs),
        "stock": rivals.stock(size, _VECTOR, _ACTIONS, n_envs=n_envs),
    }
    for buffer in buffers.values():
        timing.time_adds(buffer, _vectors(n_envs, size * 3 // 2))
        buffer.sample(1)
    adds = timing.adds_in_turns(
        {name: (each, _vectors(n_envs, count), count // n_envs) for name, each in buffers.items()}
    )
    samples: dict[str, dict[str, float]] = {}
    for batch in (256, 32_768):  # With an add before each, as in training, where a buffer has to take it in.
        times: dict[str, list[float]] = {name: [] for name in buffers}
        for transition in _vectors(n_envs, 200 * n_envs):
            for name, buffer in buffers.items():
                buffer.add(*transition)
                start = time.perf_counter()
                buffer.sample(batch)
                times[name].append(time.perf_counter() - start)
        samples[str(batch)] = {name: round(float(np.mean(each)) * 1e6, 1) for name, each in times.items()}
    return {"add_us": {name: _summary(times, n_envs)["add_us"] for name, times in adds.items()}, "sample_us": samples}


def _lossy(shape: tuple[int, ...], n_envs: int) -> CompressedReplayBuffer:
    return CompressedReplayBuffer(10**6, spaces.Box(0, 255, shape, np.uint8), _ACTIONS, "cpu", n_envs, max_error=8)


def _noisy(n_envs: int) -> dict[str, Any]:
    """A square that wanders over a ramp, under noise of up to 3. Actions and rewards are left at zero."""
    rng, buffer = np.random.default_rng(0), _lossy((1, 32, 32), n_envs)
    peaks = {100_000: 0, 400_000: 0}  # Of nbytes, over the half of the run before each count.
    corners, pixels = rng.integers(26, size=(2, n_envs, 1)), np.arange(32)

    def observe() -> Array:
        corners[...] = (corners + rng.integers(-1, 2, corners.shape)).clip(0, 26)
        rows, columns = (pixels >= corners) & (pixels < corners + 6)
        scene = np.where(rows[:, :, None] & columns[:, None, :], 220, 40 + 3 * pixels)
        return (scene + rng.integers(-3, 4, scene.shape)).astype(np.uint8)[:, None]

    times, nothing = [], np.zeros((n_envs, 12))
    for obs, next_obs, _, _, done, infos in _steps(observe, n_envs, 400_000):
        times += timing.time_adds(buffer, [(obs, next_obs, nothing, 0, done, infos)])
        count = len(times) * n_envs
        for mark in peaks:
            if mark // 2 < count <= mark and count % 1024 == 0:
                peaks[mark] = max(peaks[mark], buffer.nbytes)
    return _summary(times[len(times) // 10 :], n_envs) | {"peak_bytes": peaks}


def _camera() -> dict[str, Any]:
    """CarRacing, enlarged to 480x640 with some noise, as from a camera."""
    rng, frames = np.random.default_rng(0), recorded("CarRacing", 2000).frames
    rows, columns = np.arange(480) // 5, np.arange(640) * 96 // 640
    for n_transitions in (1100, 2000):  # The first turn compiles the kernels.
        buffer, pictures = _lossy((480, 640, 3), 1), iter(frames)
        if n_transitions < 2000:
            buffer = _lossy((96, 96, 3), 1)

        def observe(shape: tuple[int, ...] = buffer.observation_space.shape or (), pictures: Any = pictures) -> Array:
            picture = next(pictures)
            picture = picture if picture.shape == shape else picture[rows][:, columns]
            return (np.minimum(picture, 252) + rng.integers(4, size=shape, dtype=np.uint8))[None]

        times = timing.time_adds(buffer, _steps(observe, 1, n_transitions))
    return _summary(times, 1) | {"nbytes": buffer.nbytes, "frames_by_level": buffer.stats()["frames_by_level"]}


def _sequences(game: str) -> dict[str, Any]:
    """``sample(16, length=64)`` of single frames and of stacks, beside the same gather from plain arrays."""
    count, rng, outcome = 30_000, np.random.default_rng(0), {}
    steps = [
        (obs, action, reward, done) for obs, _, action, reward, done, _ in recorded(game, count).transitions(count)
    ]
    stacks, actions, rewards, dones = (
        np.ascontiguousarray(np.concatenate(column)) for column in zip(*steps, strict=True)
    )
    for name, images in [("frames", stacks[:, -1].copy()), ("stacks", stacks)]:
        replay, arrays = Replay(count), {"image": images, "action": actions, "reward": rewards}
        for i in range(count):
            replay.add({key: array[i : i + 1] for key, array in arrays.items()}, dones[i : i + 1])

        def gather(arrays: dict[str, Array] = arrays) -> Any:
            rows = rng.integers(count - 64, size=(16, 1)) + np.arange(64)
            return {key: array[rows] for key, array in arrays.items()}

        outcome[name] = timing.in_turns({"ours": partial(replay.sample, 16, 64), "plain": gather}, 9, 20)
    return outcome


def _update(shape: tuple[int, ...]) -> dict[str, Any]:
    """Rewrite 16 sequences of 64 latents, in a small replay and in one ten times as large."""
    rng, outcome = np.random.default_rng(0), {}
    latents = rng.random((16, 64, *shape), np.float32)
    for count in (10_000, 100_000):
        replay, plain = Replay(count), np.ones((count, *shape), np.float32)
        for _ in range(count):
            replay.add({"latent": rng.random((1, *shape), np.float32)})

        def ours(replay: Replay = replay) -> None:
            replay.update(replay.draw(16, 64)[0], latent=latents)

        def assign(replay: Replay = replay, plain: Array = plain) -> None:
            plain[replay.draw(16, 64)[0]] = latents

        outcome[str(count)] = timing.in_turns({"ours": ours, "plain": assign}, 15, 40)
    return outcome
