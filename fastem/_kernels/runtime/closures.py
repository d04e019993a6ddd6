"""A kernel and its arguments as plain integers, so that one `prange` loop can run any kernel.

Numba compiles whatever a `prange` body names three more times over, and cannot pass nested
tuples into one. Calling by address avoids both.
"""

import zlib
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.callconv import CPUCallConv
from numba.extending import intrinsic

from fastem._errors import unsupported_numba
from fastem._kernels.runtime.compiler import kernel, micro_kernel, uncached_kernel
from fastem._kernels.runtime.simd import Typed, address
from fastem._typing import Array

# A closure is an array of words: its caller's address, its kernel's address, a digest of the types
# of the leading arguments, and the other arguments.
_WORDS = 512
_entry_points: dict[tuple[Any, int], int] = {}


def bind(worker: Any, leading: tuple[Any, ...], arguments: tuple[Any, ...]) -> Array:
    """A closure for `worker(*_, *arguments)`, whose first arguments are typed like `leading`.

    It points into the arrays among `arguments`: keep them alive for as long as it is used.
    """
    closure = np.empty(_WORDS, np.intp)
    freeze = _freeze if worker.stats.cache_path else _freeze_uncached
    closure[0] = caller = freeze(closure[2:], leading, arguments)
    if (worker, caller) not in _entry_points:  # there is one caller for each list of types
        signature = tuple(numba.typeof(argument) for argument in (*leading, *arguments))
        _entry_points[worker, caller] = _entry_point(worker, signature)
    closure[1] = _entry_points[worker, caller]
    return closure


def _entry_point(worker: Any, signature: tuple[Any, ...]) -> int:
    """A call by address is checked by no compiler, so all that it assumes is checked here."""
    worker.compile(signature)
    compiled = worker.overloads[signature]
    description = compiled.fndesc
    convention = getattr(description, "call_conv", None) or compiled.target_context.call_conv
    found = compiled.library.get_pointer_to_function(description.llvm_func_name)
    is_as_assumed = (description.restype, tuple(description.argtypes)) == (types.none, signature)
    if not (found and is_as_assumed and type(convention) is CPUCallConv):
        raise unsupported_numba("calls compiled functions")
    return found


class _Callee(ir.Value):
    """A function's address, with the type that a pointer no longer carries."""

    def __init__(self, pointer: Any, function_type: Any) -> None:
        self.type, self.function_type = pointer.type, function_type
        self.get_reference = pointer.get_reference


def _callee(builder: Any, words: Any, index: int, function_type: Any) -> _Callee:
    word = address(builder, words, cgutils.intp_t(index), cgutils.intp_t)
    return _Callee(builder.load(word, typ=ir.PointerType()), function_type)


def _mark(leading: Any) -> Any:
    return cgutils.intp_t(zlib.crc32(str(leading).encode()))


def _caller_type(context: Any, leading: Any) -> Any:
    return ir.FunctionType(cgutils.bool_t, [ir.PointerType(), context.get_value_type(leading)])


@intrinsic
def _store_and_define_caller(_: Any, words: Any, leading: Any, arguments: Any) -> Typed:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        frame_type = values[2].type
        assert context.get_abi_sizeof(frame_type) <= 8 * (_WORDS - 3)
        start = context.make_array(words)(context, builder, values[0]).data
        for index, value in enumerate((_mark(leading), values[2])):
            builder.store(value, address(builder, start, cgutils.intp_t(index), cgutils.intp_t))

        caller = ir.Function(builder.module, _caller_type(context, leading), "fastem_caller")
        caller.linkage = "internal"
        inner = ir.IRBuilder(caller.append_basic_block())
        frame = address(inner, caller.args[0], cgutils.intp_t(3), cgutils.intp_t)
        stored = cgutils.unpack_tuple(inner, inner.load(frame, typ=frame_type))
        kinds, convention = (*leading, *arguments), context.call_conv
        worker = _callee(inner, caller.args[0], 1, convention.get_function_type(types.none, kinds))
        unpacked = (*cgutils.unpack_tuple(inner, caller.args[1]), *stored)
        inner.ret(convention.call_function(inner, worker, types.none, kinds, unpacked)[0].is_error)
        return builder.ptrtoint(caller, cgutils.intp_t)

    return types.intp(words, leading, arguments), emit


def _store(words: Array, leading: Any, arguments: tuple[Any, ...]) -> int:
    return _store_and_define_caller(words, leading, arguments)


_freeze, _freeze_uncached = kernel(_store), uncached_kernel(_store)


@intrinsic
def call(_: Any, closure: Any, leading: Any) -> Typed:
    """Run a closure from compiled code, and say whether it raised an exception."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        words = context.make_array(closure)(context, builder, values[0]).data
        caller = _callee(builder, words, 0, _caller_type(context, leading))
        return builder.call(caller, [words, values[1]])

    return types.boolean(closure, leading), emit


@intrinsic
def _mark_of(_: Any, leading: Any) -> Typed:
    return types.intp(leading), lambda *_: _mark(leading)


@micro_kernel
def run_closure(closure: Array, leading: tuple[Any, ...]) -> None:
    """`call`, for leading arguments whose types nothing else has checked."""
    if closure[2] != _mark_of(leading) or call(closure, leading):
        raise RuntimeError("A kernel failed, or was called with arguments of the wrong types.")
