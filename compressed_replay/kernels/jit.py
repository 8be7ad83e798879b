"""The decorators that compile this package's functions."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache

BOUNDS_CHECKED = bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]


def _fingerprint() -> str:
    """A digest of every file of the package that has compiled code."""
    digest = hashlib.sha256(bytes([BOUNDS_CHECKED]))
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        source = path.read_bytes()
        if b"jit import" in source or path.parent.name == "kernels":
            digest.update(source)
    return digest.hexdigest()[:8]


_FINGERPRINT = _fingerprint()


class _OptionalCache(FunctionCache):
    """A full disk costs only the time to compile again in the next process."""

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def kernel[Function: Callable[..., Any]](function: Function, allocates: bool = True) -> Function:
    """Compile a function that Python calls. Ctrl-C cannot land inside one, so each call is atomic.

    It must not return an array inside a tuple: numba runs Python code to wrap each array, and if Ctrl-C
    lands there it raises ``SystemError`` in place of ``KeyboardInterrupt``.
    """
    # Numba's cache watches only a kernel's own file, and would serve stale code after a helper
    # in another file changed. It names its files after the qualified name.
    function.__qualname__ += f"_{_FINGERPRINT}"
    compiled: Any = numba.njit(nogil=True, error_model="numpy", _nrt=allocates)(function)  # type: ignore[call-overload]
    with suppress(RuntimeError):  # There is nowhere to write a cache, so every process compiles.
        compiled._cache = _OptionalCache(function)  # All that cache=True does, with our class.
    return cast(Function, compiled)


def lean_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """A kernel that counts no references, so it cannot allocate. A call of it costs half as much."""
    return kernel(function, allocates=False)


def helper[Function: Callable[..., Any]](function: Function, inlined: bool = True) -> Function:
    """Compile a function that is inlined into kernels. It counts no references, so it cannot allocate."""
    options: dict[str, Any] = {
        "_nrt": False,
        "forceinline": inlined,
        "no_cpython_wrapper": True,
        "no_cfunc_wrapper": True,
    }
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def routine[Function: Callable[..., Any]](function: Function) -> Function:
    """A helper that is called, since it is large and would take long to compile into each of its callers."""
    return helper(function, inlined=False)


def view_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """A helper that returns a view of memory. Numba allows that only if it pastes the source into each caller."""
    return cast(Function, numba.njit(inline="always")(function))
