"""A kernel and its arguments as plain integers, so that one `prange` loop can run any kernel.

Numba compiles whatever a `prange` body names three more times over, and cannot pass nested
tuples into one. Calling by address avoids both.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastem._kernels.runtime.compiler import kernel, uncached_kernel
from fastem._kernels.runtime.simd import Typed
from fastem._typing import Array

# A closure is an array of words: its caller's address, its kernel's address, the arguments.
_WORDS = 512
_entry_points: dict[tuple[Any, int], int] = {}


def bind(worker: Any, leading: Any, arguments: tuple[Any, ...]) -> Array:
    """A closure for `worker(_, *arguments)`, whose first argument is typed like `leading`.

    It points into the arrays among `arguments`: keep them alive for as long as it is used.
    """
    closure = np.empty(_WORDS, np.intp)
    freeze = _freeze if worker.stats.cache_path else _freeze_uncached
    closure[0] = caller = freeze(closure[2:], leading, arguments)
    if (worker, caller) not in _entry_points:  # there is one caller for each list of types
        signature = tuple(numba.typeof(argument) for argument in (leading, *arguments))
        worker.compile(signature)
        compiled = worker.overloads[signature]
        name = compiled.fndesc.llvm_func_name
        _entry_points[worker, caller] = compiled.library.get_pointer_to_function(name)
    closure[1] = _entry_points[worker, caller]
    return closure


def _caller_type(context: Any, leading: Any) -> Any:
    return ir.FunctionType(
        cgutils.bool_t, [cgutils.intp_t.as_pointer(), context.get_value_type(leading)]
    )


@intrinsic
def _store_and_define_caller(_: Any, words: Any, leading: Any, arguments: Any) -> Typed:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        frame_type = values[2].type.as_pointer()
        assert context.get_abi_sizeof(values[2].type) <= 8 * (_WORDS - 2)
        frame = context.make_array(words)(context, builder, values[0]).data
        builder.store(values[2], builder.bitcast(frame, frame_type))

        caller = ir.Function(builder.module, _caller_type(context, leading), "fastem_caller")
        caller.linkage = "internal"
        inner = ir.IRBuilder(caller.append_basic_block())
        entry, frame = (inner.gep(caller.args[0], [cgutils.intp_t(word)]) for word in (1, 2))
        stored = cgutils.unpack_tuple(inner, inner.load(inner.bitcast(frame, frame_type)))
        kinds, convention = (leading, *arguments), context.call_conv
        worker_type = convention.get_function_type(types.none, kinds).as_pointer()
        worker = inner.inttoptr(inner.load(entry), worker_type)
        unpacked = (caller.args[1], *stored)
        inner.ret(convention.call_function(inner, worker, types.none, kinds, unpacked)[0].is_error)
        return builder.ptrtoint(caller, cgutils.intp_t)

    return types.intp(words, leading, arguments), emit


@kernel
def _freeze(words: Array, leading: Any, arguments: tuple[Any, ...]) -> int:
    return _store_and_define_caller(words, leading, arguments)


_freeze_uncached = uncached_kernel(_freeze.py_func)


@intrinsic
def call(_: Any, closure: Any, leading: Any) -> Typed:
    """Run a closure from compiled code, and say whether it raised an exception."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        words = context.make_array(closure)(context, builder, values[0]).data
        caller = builder.inttoptr(builder.load(words), _caller_type(context, leading).as_pointer())
        return builder.call(caller, [words, values[1]])

    return types.boolean(closure, leading), emit
