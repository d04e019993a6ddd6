"""The axes in which covariances are diagonal, or as nearly so as one set of axes can make them.

Plane rotations keep a small variance's digits beside a huge one (Demmel and Veselić 1992, "Jacobi's
method is more accurate than QR"), so the columns may be in any mix of units.
"""

import math

import numpy as np

from fastem._kernels.runtime.compiler import micro_kernel
from fastem._kernels.runtime.lapack import eigenvalues, product
from fastem._kernels.runtime.routines import jitable
from fastem._kernels.runtime.vectors import argmax
from fastem._typing import Array

# LAPACK's eigenvalues have errors of 1e-16 of the largest, so they serve only within this ratio.
_MOST_RATIO = 1e7
_LEAST_LAPACK_SIZE = 8  # below which rotations are faster too
_MOST_SWEEPS, _LEAST_GAIN = 30, 1e-14


@jitable
def principal_axes(covariance: Array) -> tuple[Array, Array]:
    """Its eigenvalues in rising order, and its eigenvectors as rows."""
    size, axes = len(covariance), covariance.copy()
    values = eigenvalues(axes, True) if size >= _LEAST_LAPACK_SIZE else np.zeros(size)
    if values[0] * _MOST_RATIO > abs(values[-1]):
        return values, axes
    turned, unsorted, weights = np.zeros((1, size, size)), np.zeros((size, size)), np.zeros(1)
    weights[0], lengths = 1, np.zeros(size)
    for i in range(size):
        unsorted[i, i] = 1
        for j in range(size):
            turned[0, i, j] = covariance[i, j]
    for _ in range(_MOST_SWEEPS):
        if not sweep(turned, weights, unsorted) > _LEAST_GAIN:
            break
    for i in range(size):
        lengths[i] = turned[0, i, i]
    for place in range(size - 1, -1, -1):
        i = argmax(lengths)
        values[place], lengths[i] = lengths[i], -math.inf
        for j in range(size):
            axes[place, j] = unsorted[i, j]
    return values, axes


@jitable
def in_axes(covariances: Array, axes: Array) -> Array:
    found = np.zeros(covariances.shape)
    for k in range(len(found)):
        turned = product(product(axes, covariances[k], False, False), axes, False, True)
        for i in range(len(axes)):
            for j in range(i + 1):
                found[k, i, j] = found[k, j, i] = turned[i, j]
    return found


@jitable
def from_axes(variances: Array, axes: Array, out: Array) -> None:
    """Write the covariance that has these `variances` (D, 1) along these axes."""
    scaled = axes.copy()
    for i in range(len(axes)):
        for j in range(len(axes)):
            scaled[i, j] *= variances[i, 0]
    found = product(scaled, axes, True, False)
    for i in range(len(axes)):
        for j in range(i + 1):
            out[i, j] = out[j, i] = found[i, j]


@jitable
def sweep(turned: Array, weights: Array, axes: Array) -> float:
    """Rotate each pair of `axes` so as to lower Σₖ weights[k] log det diag(turned[k]).

    `turned` are the covariances in those axes, and are rotated with them. The result is about how
    much the sum fell. Each angle is the best for the present variances: a step of Flury and
    Gautschi (1986), "An algorithm for simultaneous orthogonal transformation of several positive
    definite symmetric matrices to nearly diagonal form". For one matrix that is Jacobi's method.
    """
    gain = 0.0
    for i in range(len(axes)):
        for j in range(i):
            along = across = 0.0
            for k in range(len(turned)):
                first, second = abs(turned[k, i, i]) + 1e-300, abs(turned[k, j, j]) + 1e-300
                gap = turned[k, j, j] - turned[k, i, i]
                pull = weights[k] * ((gap if gap != 0 else 1e-20 * first) / first)
                along += pull * (gap / second) / 2
                across += pull * (turned[k, i, j] / second)
            if across == 0:
                continue
            ratio = along / abs(across)
            tangent = -math.copysign(1 / (ratio + math.sqrt(ratio * ratio + 1)), across)
            gain -= across * tangent
            cosine = 1 / math.sqrt(1 + tangent * tangent)
            _rotate_rows(axes, i, j, cosine, cosine * tangent)
            for k in range(len(turned)):
                _rotate_both_ways(turned[k], i, j, cosine, cosine * tangent)
    return gain


@micro_kernel
def _rotate_rows(matrix: Array, i: int, j: int, cosine: float, sine: float) -> None:
    first, second = matrix[i], matrix[j]
    for n in range(len(first)):
        a, b = first[n], second[n]
        first[n], second[n] = cosine * a + sine * b, cosine * b - sine * a


@micro_kernel
def _rotate_both_ways(matrix: Array, i: int, j: int, cosine: float, sine: float) -> None:
    """The matrix is symmetric, so its columns are mostly copies of its rows."""
    _rotate_rows(matrix, i, j, cosine, sine)
    first, second = matrix[i], matrix[j]
    first[i], first[j] = cosine * first[i] + sine * first[j], cosine * first[j] - sine * first[i]
    second[i], second[j] = first[j], cosine * second[j] - sine * second[i]
    for n in range(len(first)):
        matrix[n, np.uintp(i)], matrix[n, np.uintp(j)] = first[n], second[n]
