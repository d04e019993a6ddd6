"""Small linear algebra with a different matrix in every lane.

A vector is (n, lanes). A matrix is symmetric or triangular, and only its lower triangle is stored,
row after row, as `numpy.tril_indices` lists it.
"""

from fastem._kernels.runtime.compiler import inlined, micro_kernel
from fastem._kernels.runtime.elementary import log
from fastem._kernels.runtime.simd import fill, fma, load, maximum, sqrt, store
from fastem._typing import Array, Vector


@inlined
def at(row: int, column: int) -> int:
    """Where an entry on or below the diagonal is. A matrix of n rows has `at(n, 0)` entries."""
    return (row * (row + 1) >> 1) + column


@inlined
def either(matrix: Array, i: int, j: int) -> Vector:
    """An entry of a symmetric matrix, on either side of the diagonal."""
    return load(matrix, at(max(i, j), min(i, j)))


@micro_kernel
def factor(matrix: Array, n: int) -> Vector:
    """Replace a matrix by its Cholesky factor L, with the diagonal inverted. Return log det L."""
    log_det = fill(matrix, 0)
    for i in range(n):
        for j in range(i + 1):
            known = fill(matrix, 0)
            for k in range(j):
                known = fma(load(matrix, at(i, k)), load(matrix, at(j, k)), known)
            entry = load(matrix, at(i, j))
            if j < i:
                store(matrix, at(i, j), (entry - known) * load(matrix, at(j, j)))
            else:
                # Rounding could leave the difference negative.
                root = sqrt(maximum(entry - known, entry * 1e-16))
                store(matrix, at(i, i), 1 / root)
                log_det += log(root)
    return log_det


@micro_kernel
def solve(factored: Array, n: int, vector: Array) -> None:
    """Replace `vector` by (L Lᵀ)⁻¹ vector."""
    for i in range(n):
        known = fill(vector, 0)
        for k in range(i):
            known = fma(load(factored, at(i, k)), load(vector, k), known)
        store(vector, i, (load(vector, i) - known) * load(factored, at(i, i)))
    back_substitute(factored, n, vector)


@micro_kernel
def back_substitute(factored: Array, n: int, vector: Array) -> None:
    """Replace `vector` by L⁻ᵀ vector."""
    for i in range(n - 1, -1, -1):
        known = fill(vector, 0)
        for k in range(i + 1, n):
            known = fma(load(factored, at(k, i)), load(vector, k), known)
        store(vector, i, (load(vector, i) - known) * load(factored, at(i, i)))


@micro_kernel
def invert(factored: Array, n: int, inverse: Array) -> None:
    """Replace the factor by T = L⁻¹, and write TᵀT: the inverse of the matrix that was factored."""
    for i in range(n):
        for j in range(i):
            known = fill(factored, 0)
            for k in range(j, i):
                known = fma(load(factored, at(i, k)), load(factored, at(k, j)), known)
            store(factored, at(i, j), known * (0 - load(factored, at(i, i))))
    for i in range(n):
        for j in range(i + 1):
            entry = fill(factored, 0)
            for k in range(i, n):
                entry = fma(load(factored, at(k, i)), load(factored, at(k, j)), entry)
            store(inverse, at(i, j), entry)
