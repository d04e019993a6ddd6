"""Micro-kernels that multiply a strip by a matrix, a block of its columns at a time."""

import numpy as np

from fastem._kernels.compiler import inlined, micro_kernel
from fastem._kernels.processor import BLOCK
from fastem._kernels.scores import read_ahead
from fastem._kernels.simd import (
    fill,
    fma,
    load,
    store,
)
from fastem._typing import Array, Vector


def whole_blocks(count: int) -> int:
    return -(-count // BLOCK) * BLOCK


def in_blocks(matrices: Array) -> Array:
    """(…, m, n) as (…, blocks, m, BLOCK), padded with columns of zeros."""
    *leading, n_columns = matrices.shape
    padded = np.zeros((*leading, whole_blocks(n_columns)))
    padded[..., :n_columns] = matrices
    return np.ascontiguousarray(
        padded.reshape(*leading, padded.shape[-1] // BLOCK, BLOCK).swapaxes(-2, -3)
    )


@inlined
def product(
    strip: Array, block: Array, mean: Array | None, precisions: Array | None, ahead: int | None
) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """blockᵀ (x − mean) for a block (D, BLOCK), and Σ precisions (x − mean)² if they are given."""
    y0 = y1 = y2 = y3 = norm = fill(strip, 0)
    for j in range(len(block)):
        error = read_ahead(strip, j, ahead)
        if mean is not None:
            error = error - mean[j]
        if precisions is not None:
            norm = fma(error * precisions[j], error, norm)
        y0, y1 = fma(error, block[j, 0], y0), fma(error, block[j, 1], y1)
        y2, y3 = fma(error, block[j, 2], y2), fma(error, block[j, 3], y3)
    return y0, y1, y2, y3, norm


@inlined
def add_block(out: Array, b: int, found: tuple[Vector, ...]) -> None:
    store(out, b * BLOCK, load(out, b * BLOCK) + found[0])
    store(out, b * BLOCK + 1, load(out, b * BLOCK + 1) + found[1])
    store(out, b * BLOCK + 2, load(out, b * BLOCK + 2) + found[2])
    store(out, b * BLOCK + 3, load(out, b * BLOCK + 3) + found[3])


@micro_kernel
def clear(vectors: Array, count: int) -> None:
    for i in range(count):
        store(vectors, i, fill(vectors, 0))


@micro_kernel
def multiply(strip: Array, blocks: Array, out: Array) -> None:
    clear(out, len(blocks) * BLOCK)
    for b in range(len(blocks)):
        add_block(out, b, product(strip, blocks[b], None, None, None))
