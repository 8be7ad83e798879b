"""Batches and whole updates on a GPU, beside SB3's buffer and beside uncompressed frames that are kept on the GPU."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
import tyro
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from compressed_replay import CompressedReplayBuffer
from experiments import results, rivals

from . import rendered, timing
from .streams import Transition, recorded

_BATCH_SIZE = 256
_STEPS_BETWEEN_BATCHES = 4


def gpu(
    sources: tuple[str, ...] = ("Pong", "MsPacman", "walker", "cheetah"), steps: int = 8000, out: Path = results.FOLDER
) -> None:
    """sample(256) until it is ready on the GPU, and a whole update: DQN's for discrete actions, and else SAC's."""
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU, and torch finds none.")
    timing.prepare()
    settings = {"steps": steps, "batch_size": _BATCH_SIZE, "gpu": torch.cuda.get_device_name()}
    jobs = {source: partial(compare, source, steps, "cuda") for source in sources}
    jobs[f"{sources[-1]}, max_error=16, conv"] = partial(compare, sources[-1], steps, "cuda", max_error=16)
    results.measure("gpu", out, settings, jobs)


class _KeptOnDevice:
    """A stock buffer's transitions as tensors. Its returns are summed beforehand, and it takes no new steps."""

    def __init__(self, stock: ReplayBuffer) -> None:
        self._columns = stock._get_samples(np.arange(stock.size()))

    def add(self, *transition: Any) -> None:
        pass

    def sample(self, batch_size: int, env: Any = None) -> ReplayBufferSamples:
        rewards = self._columns.rewards
        rows = torch.randint(len(rewards), (batch_size,), device=rewards.device)
        return ReplayBufferSamples._make(None if column is None else column[rows] for column in self._columns)


def compare(
    source: str, steps: int, device: str, batch_size: int = _BATCH_SIZE, n_turns: int = 100, **lossy: Any
) -> dict[str, Any]:
    recording = recorded(source, steps)
    options: dict[str, Any] = {}
    if recording.depth == 1:
        spaces, play = rendered.spaces_of(recording), partial(rendered.stacked, recording, steps)
        options["n_steps"] = rendered.N_STEPS
    else:
        spaces, play = recording.spaces, partial(recording.transitions, steps)
    ours = CompressedReplayBuffer(steps, spaces[0], spaces[1], device, **options, **lossy)
    stock = rivals.stock(steps, *spaces, **options)
    stock.device = torch.device(device)
    timing.time_adds(ours, play())
    timing.time_adds(stock, play())
    buffers = {"ours": ours, "stock": stock, "uncompressed": _KeptOnDevice(stock)}

    env: Any = gymnasium.Env()
    env.observation_space, env.action_space = spaces
    algorithm = DQN if isinstance(env.action_space, gymnasium.spaces.Discrete) else SAC
    model = algorithm("CnnPolicy", env, buffer_size=1, device=device, n_steps=options.get("n_steps", 1))
    model.set_logger(Logger(None, []))

    def update(buffer: Any) -> None:
        model.replay_buffer = buffer
        model.train(1, batch_size)

    return {
        "algorithm": algorithm.__name__,
        "sample_us": _until_ready(lambda buffer: buffer.sample(batch_size), buffers, play(), n_turns),
        "update_us": _until_ready(update, buffers, play(), n_turns),
    }


def _until_ready(
    call: Callable[[Any], Any], buffers: dict[str, Any], stream: Iterator[Transition], n_turns: int
) -> dict[str, float]:
    """Median microseconds until the device has done the call's work. Steps are added in between, as in training."""
    times: dict[str, list[float]] = {name: [] for name in buffers}
    for _ in range(n_turns):
        transitions = list(itertools.islice(stream, _STEPS_BETWEEN_BATCHES))
        for name, buffer in buffers.items():
            timing.time_adds(buffer, transitions)
            start = time.perf_counter()
            call(buffer)
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: round(statistics.median(each) * 1e6, 1) for name, each in times.items()}


if __name__ == "__main__":  # A command of its own, so that it needs none of the other benchmarks' libraries.
    tyro.cli(gpu)
