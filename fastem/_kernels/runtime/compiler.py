"""The one place for Numba's options and its disk cache."""

import contextlib
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.serialize import dumps
from numba.extending import register_jitable

Compiled = Callable[..., Any]

# Kernels allocate nothing, so they need no reference counts, which threads would fight over.
# They have no fastmath: the vector operations say exactly which roundings happen.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:12]


_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
_EDITION = _digest(_SOURCES + repr(numba.config.BOUNDSCHECK).encode())


def micro_kernel(function: Compiled) -> Compiled:
    """Make `function` callable from compiled code."""
    return register_jitable(**_OPTIONS)(function)


def inlined(function: Compiled) -> Compiled:
    """A micro-kernel whose vectors stay in its caller's registers."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def uncached_kernel(function: Compiled, **options: Any) -> Any:
    """For kernels that name users' functions or types, which another process could not find."""
    return numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS | options)(function)


def kernel(function: Compiled, edition: str = _EDITION, **options: bool) -> Any:
    """Compile `function` on its first call from Python, and keep the machine code on disk."""
    # Numba's cache notices edits to the function's own file only. The name is part of its key, so
    # the name gets a digest of all the other sources.
    function.__qualname__ += f"_{edition}"
    compiled = uncached_kernel(function, **options)
    with contextlib.suppress(RuntimeError):  # raised where no folder is writable
        compiled.enable_caching()
    return compiled


def specialised(function: Compiled, *stages: Compiled) -> Any:
    """A kernel that calls `stages`, which are micro-kernels in its closure.

    Its code is cached if another process could import those stages from this package.
    """
    names = [f"{stage.__module__}.{stage.__qualname__}" for stage in stages]
    if not all(name.startswith("fastem.") and "<locals>" not in name for name in names):
        return uncached_kernel(function)
    sources = b"".join(Path(inspect.getfile(stage)).read_bytes() for stage in stages)
    return kernel(function, _digest(sources + repr([_EDITION, *names]).encode()))


def closure_stage(function: Compiled) -> Any:
    """Like `inlined`, for a stage that is made at run time and is freed when no longer in use."""
    return uncached_kernel(function, forceinline=True, no_cpython_wrapper=True)


def user_function(function: Compiled, boundscheck: bool | None = None) -> Any:
    """Compile a user's function, whose sums may be reordered so that they vectorise.

    NaN and ∞ keep their meaning.
    """
    options = {"_nrt": True, "fastmath": {"reassoc", "contract"}, "forceinline": True}
    plain = getattr(function, "py_func", function)
    return numba.njit(nogil=True, boundscheck=boundscheck, **_OPTIONS | options)(plain)


def fingerprint(function: Compiled) -> bytes:
    """Bytes that are the same for two copies of a function, if the values it refers to are too."""
    return dumps(function)
