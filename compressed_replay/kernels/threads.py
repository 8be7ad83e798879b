"""A small pool of threads for kernels, which hold no GIL. All replays of a process share it."""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

MAX_THREADS = 256
_MOST_BY_DEFAULT = 8  # Decoding is then bound by the memory's speed.


def count(worthwhile: int, most: int | None) -> int:
    """How many threads to use for work that would pay for so many.

    :param most: the user's limit. By default it is the cores that the process may use.
    """
    if worthwhile <= 1:
        return 1
    if most is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        most = min(cores or 1, _MOST_BY_DEFAULT)
    return min(worthwhile, most)


class _Task[Result]:
    """Whichever thread takes its lock first runs it."""

    def __init__(self, call: Callable[[], Result]) -> None:
        self.call: Callable[[], Result] | None = call
        self.lock = threading.Lock()
        self.result: Result
        self.error: Exception | None = None

    def run(self) -> None:
        with self.lock:
            call, self.call = self.call, None
            try:
                if call:
                    self.result = call()
            except Exception as error:
                self.error = error


class _Pool:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[list[_Task[Any]]] = queue.SimpleQueue()
        self._n_threads = 0

    def ask(self, tasks: list[_Task[Any]], n_helpers: int) -> None:
        with suppress(RuntimeError):  # The process may start no more threads, and the caller does the work.
            while self._n_threads < n_helpers:
                threading.Thread(target=self._serve, name="compressed_replay", daemon=True).start()
                self._n_threads += 1
        for _ in range(min(n_helpers, self._n_threads)):
            self._jobs.put(tasks)

    def _serve(self) -> None:
        while True:
            _run_free(self._jobs.get()[::-1])


def _run_free(tasks: list[_Task[Any]]) -> None:
    for task in tasks:
        if not task.lock.locked():
            task.run()


def _start_again() -> None:
    """A forked child has none of its parent's threads."""
    global _pool
    _pool = _Pool()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_again)


def run[Result](calls: Sequence[Callable[[], Result]], n_threads: int) -> list[Result]:
    """Make the calls on up to so many threads, this one included, and return their results.

    This thread makes any call that no other has begun, so cores that are busy elsewhere hardly slow it down.
    """
    if n_threads == 1:
        return [call() for call in calls]
    tasks = [_Task(call) for call in calls]
    try:
        _pool.ask(tasks, n_threads - 1)
        _run_free(tasks)
        for task in tasks:
            task.run()
    except BaseException:  # Even after Ctrl-C, no call may go on using the caller's memory.
        for task in tasks:
            task.call = None
        for task in tasks:
            task.run()
        raise
    for task in tasks:
        if task.error:
            raise task.error
    return [task.result for task in tasks]
