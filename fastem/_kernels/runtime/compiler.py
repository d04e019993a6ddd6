"""The one place for Numba's options."""

import functools
import inspect
from pathlib import Path
from typing import Any

import numba
from numba.core.serialize import dumps

from fastem._kernels.runtime.cache import Cache, digest
from fastem._kernels.runtime.subroutines import Compiled as Compiled
from fastem._kernels.runtime.subroutines import define

# Kernels allocate nothing, so they need no reference counts, which threads would fight over.
# They have no fastmath: the vector operations say exactly which roundings happen.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def micro_kernel(function: Compiled) -> Compiled:
    """Make `function` callable from compiled code."""
    define(function, function, **_OPTIONS)
    return function


def inlined(function: Compiled) -> Compiled:
    """A micro-kernel whose vectors stay in its caller's registers."""
    define(function, function, forceinline=True, **_OPTIONS)
    return function


def uncached_kernel(function: Compiled, **options: Any) -> Any:
    """For kernels that name users' functions or types, which another process could not find."""
    return _jit(function, no_cfunc_wrapper=True, **options)


def kernel(function: Compiled, depends_on: Any = (), **options: Any) -> Any:
    """Compile `function` on its first call from Python, and keep the machine code on disk.

    That code serves for as long as `_kernels/` is unchanged, and the text of `depends_on` too.
    """
    compiled = uncached_kernel(function, **options)
    if not numba.config.DISABLE_JIT:
        Cache(f"{function.__module__}.{function.__qualname__}{depends_on}").attach(compiled)
    return compiled


def _jit(function: Compiled, **options: Any) -> Any:
    if not numba.config.DISABLE_JIT:
        return numba.njit(**_OPTIONS | {"nogil": True} | options)(function)

    @functools.wraps(function)
    def refuse(*arguments: Any) -> None:
        raise RuntimeError("fastem's kernels cannot run as Python. Unset NUMBA_DISABLE_JIT.")

    return refuse


def specialised(function: Compiled, *stages: Compiled, constants: Any = ()) -> Any:
    """A kernel that calls `stages`, which are micro-kernels in its closure, as are any `constants`.

    Its code is cached if another process could import those stages from this package.
    """
    names = [f"{stage.__module__}.{stage.__qualname__}" for stage in stages]
    if not all(name.startswith("fastem.") and "<locals>" not in name for name in names):
        return uncached_kernel(function)
    sources = [Path(inspect.getfile(stage)).read_bytes() for stage in stages]
    function.__qualname__ += f"_{digest(names, sources, constants)}"
    return kernel(function)


def closure_stage(function: Compiled) -> Any:
    """Like `inlined`, for a stage that is made at run time and is freed when no longer in use."""
    return uncached_kernel(function, forceinline=True, no_cpython_wrapper=True)


def user_function(function: Compiled, boundscheck: bool) -> Any:
    """Compile a user's function, whose sums may be reordered so that they vectorise.

    NaN and ∞ keep their meaning.
    """
    options = {"_nrt": True, "fastmath": {"reassoc", "contract"}, "forceinline": True}
    plain = getattr(function, "py_func", function)
    return _jit(plain, boundscheck=boundscheck, **options)


def fingerprint(function: Compiled) -> bytes:
    """Bytes that are the same for two copies of a function, if the values it refers to are too."""
    return dumps(function)
