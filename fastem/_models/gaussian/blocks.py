"""Covariances of every layout in one form, so that each routine is written for all of them.

A *block* is one covariance, precision, factor or scatter: (D, D) for a matrix, (D, 1) for
variances, and (1, 1) for a single one. A *stack* has a block for each component, or one for all.
"""

import math

import numpy as np

from fastem._kernels.runtime.compiler import inlined, micro_kernel
from fastem._kernels.runtime.lapack import cholesky, invert_upper, product
from fastem._kernels.runtime.routines import jitable, routine
from fastem._typing import Array


@inlined
def owner(stack: Array, k: int) -> int:
    """Which block is component k's."""
    return k if len(stack) > 1 else 0


@inlined
def diagonal(block: Array, i: int) -> float:
    return block[i, i if block.shape[1] > 1 else 0]


@inlined
def add_variance(block: Array, i: int, value: float) -> None:
    block[i, i if block.shape[1] > 1 else 0] += value


@micro_kernel
def blend(block: Array, own: float, other: Array, times: float) -> None:
    """Make the block `own` times itself, plus `times` the other."""
    for i in range(block.shape[0]):
        for j in range(block.shape[1]):
            block[i, j] = own * block[i, j] + times * other[i, j]


@micro_kernel
def copy_block(block: Array, out: Array) -> None:
    for i in range(block.shape[0]):
        for j in range(block.shape[1]):
            out[i, j] = block[i, j]


@jitable
def pooled(counts: Array, stack: Array) -> Array:
    """The weight behind each block."""
    found = np.zeros(len(stack))
    for k in range(len(counts)):
        found[owner(stack, k)] += counts[k]
    return found


@jitable
def divided(stack: Array, divisors: Array, extra: float) -> Array:
    """Each block over its divisor plus `extra`."""
    found = stack.copy()
    for c in range(len(stack)):
        blend(found[c], 0.0, stack[c], 1 / (divisors[c] + extra))
    return found


@routine
def add_outers(stack: Array, counts: Array, vectors: Array, sign: float) -> None:
    """Add or subtract the scatter about zero of counts[k] copies of vectors[k]."""
    _, height, width = stack.shape
    n_features = vectors.shape[1]
    for k in range(len(counts)):
        c, count = owner(stack, k), sign * counts[k]
        root = math.sqrt(abs(count))  # so that the result is exactly symmetric, and in range
        signed = math.copysign(1.0, count)
        for i in range(n_features):
            own = root * vectors[k, i]
            if width > 1:
                for j in range(width):
                    stack[c, i, j] += signed * own * (root * vectors[k, j])
            elif height > 1:
                stack[c, i, 0] += signed * own * own
            else:
                stack[c, 0, 0] += signed * own * own / n_features


@jitable
def _take_root(block: Array) -> bool:
    if block.shape[1] > 1:
        return cholesky(block)
    for i in range(len(block)):
        if not block[i, 0] > 0:
            return False
        block[i, 0] = math.sqrt(block[i, 0])
    return True


@jitable
def is_positive(block: Array) -> bool:
    """Whether it is positive definite."""
    return _take_root(block.copy())


@jitable
def factor(covariance: Array, out: Array) -> bool:
    """Write the upper triangular U for which U Uᵀ is the precision. Say whether there is one."""
    height, width = covariance.shape
    for i in range(height):
        for j in range(width):
            out[i, j] = covariance[i, j] if j >= i or width == 1 else 0.0
    if not _take_root(out):
        return False
    if width > 1:
        invert_upper(out)
    else:
        for i in range(height):
            out[i, 0] = 1 / out[i, 0]
    return True


@jitable
def precision(root: Array) -> Array:
    if root.shape[1] > 1:
        return product(root, root, False, True)
    found = root.copy()
    for i in range(len(root)):
        found[i, 0] *= root[i, 0]
    return found


@micro_kernel
def precision_at(root: Array, i: int) -> float:
    """Entry i of the precision's diagonal, from its factor."""
    found = 0.0
    for j in range(root.shape[1]):
        found += root[i, j] * root[i, j]
    return found


@micro_kernel
def log_determinant(root: Array, n_features: int) -> float:
    """That of a factor, which is half that of the precision."""
    found = 0.0
    for i in range(len(root)):
        found += math.log(diagonal(root, i))
    return found * (n_features / len(root))
