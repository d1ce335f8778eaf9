"""Numba, for the few inner loops. Importing this module loads the compiler, so only code that samples does.

Set NUMBA_DISABLE_JIT=1 to step through a kernel as plain Python, or NUMBA_BOUNDSCHECK=1 to check every index.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile a function at its first call, and keep the machine code on disk for later processes.

    A kernel does not check its indexes, so it must check every number that comes from a file before using it as one.
    """
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # no cache folder is writable, so each process compiles for itself
        return numba.njit(function, **options)


def inlined(function: Function) -> Function:
    """Compile a small function into each kernel that calls it, where a call would cost more than its work."""
    return numba.njit(function, forceinline=True, error_model="numpy")
