"""SciPy's BLAS and LAPACK for routines, on matrices in C order, which Fortran sees transposed.

Numba's own `numpy.linalg` takes seconds to compile, and raises an error where these give a flag.
Tiny matrices get plain loops, since OpenBLAS takes a lock for which fits on other threads wait.
"""

import math
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from fastem._kernels.runtime.routines import jitable
from fastem._kernels.runtime.simd import Typed, call_named
from fastem._typing import Array

_LOWER, _PLAIN, _TRANSPOSED, _VECTORS = map(np.uint8, b"LNTV")
_MOST_LOOPED_SIZE, _MOST_LOOPED_WORK = 16, 256


def _fortran(library: str, name: str) -> Any:
    """It takes a tuple, and passes each entry by reference. LAPACK's `info` is returned."""
    symbol = f"fastem_{name}"  # unlike an address, a name means the same in the next process
    llvmlite.binding.add_symbol(
        symbol, get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    )

    @intrinsic
    def call(_: Any, arguments: Any) -> Typed:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            def reference(kind: Any, value: Any) -> Any:
                if isinstance(kind, types.Array):
                    assert (kind.layout, kind.dtype) == ("C", types.float64)
                    return context.make_array(kind)(context, builder, value).data
                is_size = value.type == cgutils.intp_t
                value = builder.trunc(value, cgutils.int32_t) if is_size else value
                return cgutils.alloca_once_value(builder, value)

            info = cgutils.alloca_once_value(builder, cgutils.int32_t(0))
            pointers = [*map(reference, arguments, cgutils.unpack_tuple(builder, values[0]))]
            pointers += [info] * (library == "lapack")
            call_named(builder, symbol, ir.VoidType(), *pointers)
            return builder.load(info)

        return types.int32(arguments), emit

    return call


_dgemm = _fortran("blas", "dgemm")
_dpotrf, _dtrtri, _dsyev = (_fortran("lapack", name) for name in ("dpotrf", "dtrtri", "dsyev"))


@jitable
def product(a: Array, b: Array, turn_a: bool, turn_b: bool) -> Array:
    """a b, with either transposed if it is to be turned."""
    n_rows, depth = (a.shape[1], a.shape[0]) if turn_a else a.shape
    width = b.shape[0] if turn_b else b.shape[1]
    found = np.zeros((n_rows, width))
    if n_rows * width * depth <= _MOST_LOOPED_WORK:
        for i in range(n_rows):
            for j in range(width):
                total = 0.0
                for n in range(depth):
                    total += (a[n, i] if turn_a else a[i, n]) * (b[j, n] if turn_b else b[n, j])
                found[i, j] = total
        return found
    first, second = _TRANSPOSED if turn_b else _PLAIN, _TRANSPOSED if turn_a else _PLAIN
    steps = b.shape[1], a.shape[1]
    _dgemm((first, second, width, n_rows, depth, 1.0, b, steps[0], a, steps[1], 0.0, found, width))
    return found


@jitable
def cholesky(matrix: Array) -> bool:
    """Put R in the upper triangle, where Rᵀ R is the matrix. Say if it is positive definite."""
    size = len(matrix)
    if size > _MOST_LOOPED_SIZE:
        return _dpotrf((_LOWER, size, matrix, size)) == 0 and matrix[-1, -1] > 0
    for i in range(size):
        for j in range(i, size):
            rest = matrix[i, j]
            for n in range(i):
                rest -= matrix[n, i] * matrix[n, j]
            if j == i and not rest > 0:
                return False
            matrix[i, j] = rest / matrix[i, i] if j > i else math.sqrt(rest)
    return True


@jitable
def invert_upper(matrix: Array) -> None:
    """Only the upper triangle is read and written."""
    size = len(matrix)
    if size > _MOST_LOOPED_SIZE:
        _dtrtri((_LOWER, _PLAIN, size, matrix, size))
        return
    for j in range(size):
        matrix[j, j] = 1 / matrix[j, j]
        for i in range(j):
            total = 0.0
            for n in range(i, j):
                total += matrix[i, n] * matrix[n, j]
            matrix[i, j] = -total * matrix[j, j]


@jitable
def eigenvalues(matrix: Array, wants_vectors: bool) -> Array:
    """Those of a symmetric matrix, which is overwritten; if wanted, by an eigenvector a row."""
    size = len(matrix)
    values, work, job = np.zeros(size), np.zeros(34 * size), _VECTORS if wants_vectors else _PLAIN
    _dsyev((job, _LOWER, size, matrix, size, values, work, len(work)))
    return values
