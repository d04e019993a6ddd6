"""The little of NumPy that routines need, in forms that compile quickly."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from fastem._kernels.runtime.compiler import micro_kernel
from fastem._kernels.runtime.elementary import log
from fastem._kernels.runtime.processor import LINE_BYTES, PARTS
from fastem._kernels.runtime.routines import compiled_as, jitable
from fastem._kernels.runtime.simd import Typed, fill_part, fma, lanes_in, load_part, total
from fastem._kernels.runtime.subroutines import define
from fastem._typing import Array


def dense(array: Array) -> Array:
    """The array or a copy of it, in the one form for which routines are compiled."""
    is_ready = array.flags.carray and array.dtype == np.float64
    return array if is_ready else array.astype(np.float64, order="C")


def dot(a: Array, b: Array) -> float:
    return float(a @ b)


def _dot(a: Array, b: Array) -> float:
    found = 0.0
    for i in range(len(a)):
        found += a[i] * b[i]
    return found


define(dot, _dot, _nrt=False, fastmath={"reassoc", "contract"})  # so that the sum is vectorised


@micro_kernel
def add_to(a: Array, times: float, b: Array) -> None:
    for i in range(len(a)):
        a[i] += times * b[i]


def _plus(a: Array, times: float, b: Array) -> Array:
    found = a.copy()
    add_to(found, times, b)
    return found


@compiled_as(_plus)
def plus(a: Array, times: float, b: Array) -> Array:
    return a + times * b


@micro_kernel
def sum_of(values: Array) -> float:
    found = 0.0
    for i in range(len(values)):
        found += values[i]
    return found


@micro_kernel
def argmax(values: Array) -> int:
    found = 0
    for i in range(len(values)):
        found = i if values[i] > values[found] else found
    return found


@micro_kernel
def squared_distance(a: Array, b: Array) -> float:
    found = 0.0
    for j in range(len(a)):
        found += (a[j] - b[j]) * (a[j] - b[j])
    return found


@intrinsic
def aligned_zeros(_: Any, shape: Any) -> Typed:
    """They start on a cache line. Numba's own may not, and then vectors straddle two."""
    kind = types.Array(types.float64, len(shape), "C")

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        lengths, steps = cgutils.unpack_tuple(builder, values[0]), [cgutils.intp_t(8)]
        for length in lengths[::-1]:
            steps.insert(0, builder.mul(length, steps[0]))
        record = context.nrt.meminfo_alloc_aligned(builder, steps[0], LINE_BYTES)
        data = context.nrt.meminfo_data(builder, record)
        array = context.make_array(kind)(context, builder)
        cgutils.memset(builder, data, steps[0], 0)
        data = builder.bitcast(data, array.data.type)
        populate_array(array, data, lengths, steps[1:], steps[-1], record)
        return array._getvalue()

    return kind(shape), emit


@jitable
def integers(length: int) -> Array:
    """Zeros, for labels or indices."""
    return np.zeros(length, np.intp)


@jitable
def take(X: Array, indices: Array) -> Array:
    found = np.zeros((len(indices), X.shape[1]))
    for i in range(len(indices)):
        for j in range(X.shape[1]):
            found[i, j] = X[indices[i], j]
    return found


@jitable
def take_values(values: Array, indices: Array) -> Array:
    found = np.zeros(len(indices))
    for i in range(len(indices)):
        found[i] = values[indices[i]]
    return found


@micro_kernel
def mean_logs(values: Array, weights: Array, total_weight: float) -> float:
    """For positive values. Whole registers take the vector logarithm, which is far faster."""
    lanes, sums = lanes_in(values) // PARTS, fill_part(values, 0)
    for v in range(len(values) // lanes):
        sums = fma(load_part(weights, v), log(load_part(values, v)), sums)
    found = total(sums)
    for i in range(len(values) // lanes * lanes, len(values)):
        found += weights[i] * math.log(values[i])
    return found / total_weight


@jitable
def sums_by_label(labels: Array, values: Array, n_labels: int) -> Array:
    found = np.zeros(n_labels)
    for i in range(len(labels)):
        found[labels[i]] += values[i]
    return found
