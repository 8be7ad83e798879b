"""Locks that survive ``fork``.

A child inherits a lock in whatever state it was, but not the thread that holds it. So a fork waits for every
lock, which also means that the child never sees a call half done.
"""

import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_guard = threading.RLock()  # Of ``_locks``.
_forking = threading.local()


def new_lock() -> threading.RLock:
    with _guard:
        _locks.add(lock := threading.RLock())
    return lock


def _take_all() -> None:
    """It waits for one lock at a time while holding no other, since a thread may itself hold one and want another."""
    _forking.held = held = []
    busy: Any = _guard
    while busy is not None:
        _release_all()
        busy.acquire()
        held.append(busy)
        busy = _try_the_rest(held)


def _try_the_rest(held: list[Any]) -> Any:
    """Return the first lock that another thread has, if any."""
    if not _guard.acquire(blocking=False):
        return _guard
    held.append(_guard)
    for lock in list(_locks):
        if not lock.acquire(blocking=False):
            return lock
        held.append(lock)
    return None


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
