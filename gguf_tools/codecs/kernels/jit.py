"""Compile functions with numba, with the settings that every kernel shares."""

import contextlib
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from .cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

# No fastmath: it would let the bytes that we write depend on the CPU.
_OPTIONS = {"nogil": True, "error_model": "numpy"}


def _sources_digest() -> str:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sources)):08x}"


_DIGEST = _sources_digest()


def kernel(function: F) -> F:
    """Compile on first call and keep the result on disk. There are no bounds checks: callers validate sizes."""
    # numba's cache watches only the kernel's own file, so the name carries the state of the helpers too.
    function.__qualname__ += f"_{_DIGEST}"
    compiled = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError, OSError):  # neither the install folder nor the user's cache is writable
        compiled._cache = KernelCache(function)
    return cast(F, compiled)


def helper(function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))
