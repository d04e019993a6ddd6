"""The mathematics between passes, written once for Python and for fits that are compiled whole.

Unlike kernels, these functions may allocate. Array expressions take Numba long to compile, so they
use loops, or the few helpers of `vectors.py`. They see `POLICY` as it was when they were compiled.
"""

import functools
from pathlib import Path
from typing import Any, TypeVar

from numba import types
from numba.extending import typeof_impl

from fastem._kernels.runtime.cache import digest_of_sources
from fastem._kernels.runtime.compiler import Compiled, kernel
from fastem._kernels.runtime.pipeline import RoutinePipeline
from fastem._kernels.runtime.results import as_result
from fastem._kernels.runtime.subroutines import define
from fastem._kernels.runtime.turns import out_of_turn
from fastem._policy import POLICY, Policy

F = TypeVar("F", bound=Compiled)

typeof_impl.register(Policy)(lambda policy, _: types.Module(policy))


def compiled_as(source: Compiled) -> Any:
    """For a function that compiled code cannot run, and replaces by `source`."""

    def decorate(function: F) -> F:
        # Their loops are short, so unrolling and inlining would only take time to compile.
        define(function, source, "optsize", "noinline", error_model="numpy", _nrt=True)
        return function

    return decorate


def jitable(function: F) -> F:
    """It runs as plain Python, on any objects, unless compiled code calls it."""
    return compiled_as(function)(function)


def routine(function: F, nogil: bool = False) -> F:
    """It is always compiled: by itself for Python, and as a part of any compiled caller."""

    @functools.cache
    def entry() -> Any:
        def enter(*arguments: Any) -> Any:
            return as_result(call(*arguments))

        enter.__module__, enter.__qualname__ = function.__module__, function.__qualname__
        options = {"_nrt": True, "nogil": nogil, "pipeline_class": RoutinePipeline}
        sources = digest_of_sources(Path(__file__).parents[2])  # it may call into any module
        return kernel(enter, (sources, POLICY), **options)

    @compiled_as(function)
    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return out_of_turn(entry(), *arguments) if nogil else entry()(*arguments)

    return call


def long_routine(function: F) -> F:
    """Other threads run meanwhile. For a short one, handing over the GIL would cost more."""
    return routine(function, nogil=True)
