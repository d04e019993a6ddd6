"""Micro-kernels that multiply a strip by a matrix, a quad of its columns at a time."""

import numpy as np

from fastem._kernels.micro.scores import read_ahead
from fastem._kernels.runtime.compiler import inlined, micro_kernel
from fastem._kernels.runtime.processor import QUAD
from fastem._kernels.runtime.simd import fill, fma, load, store
from fastem._typing import Array, Vector


def whole_quads(count: int) -> int:
    return -(-count // QUAD) * QUAD


def in_quads(matrices: Array) -> Array:
    """(…, m, n) as (…, quads, m, QUAD), padded with columns of zeros."""
    *leading, n_columns = matrices.shape
    padded = np.zeros((*leading, whole_quads(n_columns)))
    padded[..., :n_columns] = matrices
    return np.ascontiguousarray(
        padded.reshape(*leading, padded.shape[-1] // QUAD, QUAD).swapaxes(-2, -3)
    )


@inlined
def product(
    strip: Array, quad: Array, mean: Array | None, precisions: Array | None, ahead: int | None
) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """quadᵀ (x − mean) for a quad (D, QUAD), and Σ precisions (x − mean)² if they are given."""
    y0 = y1 = y2 = y3 = norm = fill(strip, 0)
    for j in range(len(quad)):
        error = read_ahead(strip, j, ahead)
        if mean is not None:
            error = error - mean[j]
        if precisions is not None:
            norm = fma(error * precisions[j], error, norm)
        y0, y1 = fma(error, quad[j, 0], y0), fma(error, quad[j, 1], y1)
        y2, y3 = fma(error, quad[j, 2], y2), fma(error, quad[j, 3], y3)
    return y0, y1, y2, y3, norm


@inlined
def add_quad(out: Array, b: int, found: tuple[Vector, ...]) -> None:
    store(out, b * QUAD, load(out, b * QUAD) + found[0])
    store(out, b * QUAD + 1, load(out, b * QUAD + 1) + found[1])
    store(out, b * QUAD + 2, load(out, b * QUAD + 2) + found[2])
    store(out, b * QUAD + 3, load(out, b * QUAD + 3) + found[3])


@micro_kernel
def clear(vectors: Array, count: int) -> None:
    for i in range(count):
        store(vectors, i, fill(vectors, 0))


@micro_kernel
def multiply(strip: Array, quads: Array, out: Array) -> None:
    clear(out, len(quads) * QUAD)
    for b in range(len(quads)):
        add_quad(out, b, product(strip, quads[b], None, None, None))
