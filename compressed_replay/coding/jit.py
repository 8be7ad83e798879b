"""The decorators that compile this package's functions."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

BOUNDS_CHECKED = bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]


def _fingerprint() -> str:
    digest = hashlib.sha256(bytes([BOUNDS_CHECKED]))
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:8]


_FINGERPRINT = _fingerprint()


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. Ctrl-C cannot land inside one, so each call is atomic."""
    # Numba's cache watches only a kernel's own file, and would serve stale code after a helper
    # in another file changed. It names its files after the qualified name.
    function.__qualname__ += f"_{_FINGERPRINT}"
    try:
        return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))
    except RuntimeError:  # Nowhere to write a cache: compile in every process.
        return cast(Function, numba.njit(nogil=True, error_model="numpy")(function))


def helper(function: Function, inlined: bool = True) -> Function:
    """Compile a function that is inlined into kernels. It counts no references, so it cannot allocate."""
    options: dict[str, Any] = {
        "_nrt": False,
        "forceinline": inlined,
        "no_cpython_wrapper": True,
        "no_cfunc_wrapper": True,
    }
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def routine(function: Function) -> Function:
    """A helper that is called, since it is large and would take long to compile into each of its callers."""
    return helper(function, inlined=False)
