"""Timing that is fair to every contestant."""

import ctypes
import itertools
import multiprocessing
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import torch

from compressed_replay import CompressedReplayBuffer

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare() -> None:
    """Give torch one thread, and stop glibc from returning each batch's memory to the system.

    Faulting those pages in again can take the stock buffer longer than its own work does.
    """
    torch.set_num_threads(1)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 25)


def with_one_thread(buffer: CompressedReplayBuffer) -> CompressedReplayBuffer:
    """A twin that decodes on the caller's thread alone."""
    arguments = buffer.replay.capacity, buffer.observation_space, buffer.action_space, "cpu", buffer.n_envs
    twin = CompressedReplayBuffer(*arguments, n_steps=buffer.n_steps, threads=1)
    twin.replay.load_state_dict(buffer.replay.state_dict())
    return twin


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a fresh process, so that no measurement inherits another's heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def in_turns(
    calls: Mapping[str, Callable[[], Any]],
    n_turns: int = 9,
    n_calls: int = 100,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Microseconds a call: the median over turns, taken in rotation so that drift hits all alike."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(n_turns):
        for name, call in calls.items():
            start = clock()
            for _ in range(n_calls):
                call()
            turns[name].append((clock() - start) / n_calls * 1e6)
    return {name: round(statistics.median(times), 1) for name, times in turns.items()}


def time_adds(buffer: Any, transitions: Iterable[tuple[Any, ...]]) -> list[float]:
    """The seconds that each ``add`` took."""
    times = []
    for transition in transitions:
        start = time.perf_counter()
        buffer.add(*transition)
        times.append(time.perf_counter() - start)
    return times


def adds_in_turns(
    fills: Mapping[str, tuple[Any, Iterator[tuple[Any, ...]], int]], n_turns: int = 25
) -> dict[str, list[float]]:
    """``time_adds`` for each buffer, stream and number of steps, taken in rotation."""
    times: dict[str, list[float]] = {name: [] for name in fills}
    for _ in range(n_turns):
        for name, (buffer, stream, n_steps) in fills.items():
            times[name] += time_adds(buffer, itertools.islice(stream, -(-n_steps // n_turns)))
    return times


def private_bytes() -> int:
    """The memory of this process that no other shares."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared
