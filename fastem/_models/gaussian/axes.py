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

# LAPACK's eigenvalues have errors of 1e-16 of the largest. So they serve only within the first
# ratio, and its eigenvectors are a safe start for rotations only within the second.
_MOST_RATIO, _MOST_STARTING_RATIO = 1e10, 1e20
_LEAST_LAPACK_SIZE = 8  # below which rotations are faster too
_MOST_SWEEPS, _LEAST_GAIN = 30, 1e-16


@jitable
def principal_axes(covariance: Array) -> tuple[Array, Array]:
    """Its eigenvalues in rising order, and its eigenvectors as rows."""
    size, axes = len(covariance), covariance.copy()
    values, start, least, most = np.zeros(size), np.zeros((size, size)), math.inf, 0.0
    for i in range(size):
        start[i, i], least, most = 1, min(least, axes[i, i]), max(most, axes[i, i])
    if size >= _LEAST_LAPACK_SIZE and least * _MOST_STARTING_RATIO > most:
        values = eigenvalues(axes, True)
        if values[0] * _MOST_RATIO > values[-1]:
            return values, axes
        start = axes.copy()
    turned, weights, lengths = np.zeros((1, size, size)), np.zeros(1), np.zeros(size)
    to_axes(covariance, start, turned[0])
    weights[0] = 1
    for _ in range(_MOST_SWEEPS):
        if not sweep(turned, weights, start, _LEAST_GAIN) > 0:
            break
    for i in range(size):
        lengths[i] = turned[0, i, i]
    for place in range(size - 1, -1, -1):
        i = argmax(lengths)
        values[place], lengths[i] = lengths[i], -math.inf
        for j in range(size):
            axes[place, j] = start[i, j]
    return values, axes


@jitable
def to_axes(covariance: Array, axes: Array, out: Array) -> None:
    """Write the covariance as it is in these axes."""
    _write_symmetric(product(product(axes, covariance, False, False), axes, False, True), out)


@jitable
def from_axes(variances: Array, axes: Array, out: Array) -> None:
    """Write the covariance that has these `variances` (D, 1) along these axes."""
    scaled = axes.copy()
    for i in range(len(axes)):
        for j in range(len(axes)):
            scaled[i, j] *= variances[i, 0]
    _write_symmetric(product(scaled, axes, True, False), out)


@micro_kernel
def _write_symmetric(matrix: Array, out: Array) -> None:
    for i in range(len(matrix)):
        for j in range(i + 1):
            out[i, j] = out[j, i] = matrix[i, j]


@jitable
def sweep(turned: Array, weights: Array, axes: Array, least: float) -> float:
    """Rotate each pair of `axes` so as to lower Σₖ weights[k] log det diag(turned[k]).

    `turned` are the covariances in those axes, and are rotated with them. The result is about how
    much the sum fell, and rotations that would gain no more than `least` are left out.

    Each angle is the best for the present variances: a step of Flury and Gautschi (1986), "An
    algorithm for simultaneous orthogonal transformation of several positive definite symmetric
    matrices to nearly diagonal form". For one matrix that is Jacobi's method.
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
            if not across * across > least * (abs(along) + abs(across)):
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
