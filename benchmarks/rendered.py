"""Rendered scenes as continuous control stores them: three stacked colour frames, and 3-step returns."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from compressed_replay import CompressedReplayBuffer
from experiments import results, rivals

from . import timing
from .streams import Recording, Transition, make, recorded

TUNED_ON = {
    **dict.fromkeys(("walker", "cheetah", "quadruped"), 10_000),  # Without a GPU they take minutes to render.
    **dict.fromkeys(("ViZDoom", "Crafter", "CarRacing"), 30_000),
}
OTHERS = {"finger": 5000, "ViZDoom-line": 30_000, "HalfCheetah-pixels": 1500, "walker-depth": 3000}
DEPTH, N_STEPS = 3, 3
_STOCK_BYTES = 1 << 30  # Far more than the processor's caches.


def rendered(only: str = "", out: Path = results.FOLDER) -> None:
    """Memory beside zstd's, sample beside SB3's, and add beside a step of the env.

    Args:
        only: Measure just the scenes whose names contain this.
    """
    scenes = TUNED_ON | OTHERS
    jobs = {name: partial(timing.isolated, compare, name, steps) for name, steps in scenes.items() if only in name}
    results.measure("rendered", out, {"depth": DEPTH, "n_steps": N_STEPS}, jobs)


def stacked(recording: Recording, n_steps: int) -> Iterator[Transition]:
    """With channels first and in C order. As in DrQ-v2, an episode starts with its first frame repeated."""
    starts = True
    for step, position in enumerate(recording.frame_before[:n_steps]):
        frame, following = recording.frames[position : position + 2].transpose(0, 3, 1, 2)
        if starts:
            next_obs = np.concatenate([frame] * DEPTH)[None].copy()
        obs, next_obs = next_obs, np.concatenate([next_obs[0, len(frame) :], following])[None].copy()
        starts = recording.dones[step]
        yield obs, next_obs, recording.actions[step, None], recording.rewards[step, None], starts[None], [{}]


def spaces_of(recording: Recording) -> tuple[Any, Any]:
    (height, width, channels), dtype = recording.frames.shape[1:], recording.frames.dtype
    return spaces.Box(0, np.iinfo(dtype).max, (DEPTH * channels, height, width), dtype), recording.spaces[1]


def compare(scene: str, steps: int) -> dict[str, Any]:
    timing.prepare()
    recording = recorded(scene, steps)
    both = spaces_of(recording)
    warm = CompressedReplayBuffer(steps, *both, "cpu", n_steps=N_STEPS)
    timing.time_adds(warm, stacked(recording, 1000))
    warm.sample(64)

    stock_size = _STOCK_BYTES // (2 * DEPTH * recording.frames[0].nbytes)
    ours, stock = (
        CompressedReplayBuffer(steps, *both, "cpu", n_steps=N_STEPS),
        rivals.stock(stock_size, *both, n_steps=N_STEPS),
    )
    adds = timing.time_adds(ours, stacked(recording, steps))
    while not stock.full:
        timing.time_adds(stock, stacked(recording, stock_size))
    nbytes, alone = ours.nbytes, timing.with_one_thread(ours)
    buffers: dict[str, Any] = {"ours": ours, "one_thread": alone, "stock": stock}
    return {
        "transitions": steps,
        "nbytes": nbytes,
        "zstd_nbytes": rivals.zstd_bytes(recording.frames, 8) + steps * (recording.actions[0].nbytes + 12),
        "add_us": round(float(np.mean(adds)) * 1e6, 1),
        "env_step_us": env_step_us(scene),
        "sample_us": {
            str(count): timing.in_turns(
                {name: partial(each.sample, count) for name, each in buffers.items()}, 15, 1024 // count
            )
            for count in (32, 256)
        },
    }


def env_step_us(scene: str, n_steps: int = 100) -> float:
    env = make(scene)
    env.reset()
    actions, start = [np.array([env.action_space.sample()]) for _ in range(n_steps)], time.perf_counter()
    for action in actions:
        env.step(action)
    elapsed = time.perf_counter() - start
    env.close()
    return round(elapsed / n_steps * 1e6)
