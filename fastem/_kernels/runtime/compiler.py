"""The one place for Numba's options and its disk cache."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.extending import register_jitable

Compiled = Callable[..., Any]

# Kernels allocate nothing, so they need no reference counts, which threads would fight over.
# They have no fastmath: the vector operations say exactly which roundings happen.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
_EDITION = hashlib.sha256(_SOURCES + repr(numba.config.BOUNDSCHECK).encode()).hexdigest()[:12]


def micro_kernel(function: Compiled) -> Compiled:
    """Make `function` callable from compiled code."""
    return register_jitable(**_OPTIONS)(function)


def inlined(function: Compiled) -> Compiled:
    """A micro-kernel whose vectors stay in its caller's registers."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def uncached_kernel(function: Compiled, **options: Any) -> Any:
    """For kernels that name users' functions or types, which another process could not find."""
    return numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS | options)(function)


def kernel(function: Compiled, **options: bool) -> Any:
    """Compile `function` on its first call from Python, and keep the machine code on disk."""
    # Numba's cache notices edits to the function's own file only. The name is part of its key.
    function.__qualname__ += f"_{_EDITION}"
    compiled = uncached_kernel(function, **options)
    with contextlib.suppress(RuntimeError):  # raised where no folder is writable
        compiled.enable_caching()
    return compiled


def user_function(function: Compiled, boundscheck: bool | None = None) -> Any:
    """Its sums may be reordered, so that loops over features vectorise. NaN and ∞ stay exact."""
    options = {"_nrt": True, "fastmath": {"reassoc", "contract"}, "forceinline": True}
    plain = getattr(function, "py_func", function)
    return numba.njit(nogil=True, boundscheck=boundscheck, **_OPTIONS | options)(plain)
