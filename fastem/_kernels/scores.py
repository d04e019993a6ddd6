"""Micro-kernels that score one strip of rows against every component.

A strip is (D, lanes). Each row is centred on the component's own mean before anything is
multiplied, so no digits are lost however far apart the components lie.
"""

from typing import NamedTuple

import numpy as np

from fastem._kernels.compiler import inlined, micro_kernel
from fastem._kernels.processor import BLOCK
from fastem._kernels.simd import any_lane, fill, fma, load, maximum, store
from fastem._typing import Array, Vector

# How `Components.factors` is read.
TRIANGULAR = 0  # (K, D, D), lower; or (1, D, D) if all components share one
DIAGONAL = 1  # (K, 1, D)
WHITENED = 2  # (1, D, D), applied once to x − origin; `means` have had the same done to them


class Components(NamedTuple):
    """score[k] = constants[k] − ‖factors[k] (x − means[k])‖²."""

    form: int
    constants: Array  # (K,)
    means: Array  # (K, D)
    factors: Array
    origin: Array  # (D,)
    cutoffs: Array  # (K,): a score this far from a row's best, or further, counts as −∞


@inlined
def _project_one(strip: Array, mean: Array, factor: Array, j: int, centred: Array) -> Vector:
    """Entry j of factor (x − mean). Reads centred[:j] and writes centred[j]."""
    error = load(strip, j) - mean[j]
    store(centred, j, error)
    y = error * factor[j, j]
    for i in range(j):
        y = fma(load(centred, i), factor[j, i], y)
    return y


@inlined
def _project_block(
    strip: Array, mean: Array, factor: Array, j: int, centred: Array
) -> tuple[Vector, Vector, Vector, Vector]:
    """As `_project_one` for entries j to j + 3: the triangle first, then the rectangle."""
    f0, f1, f2, f3 = factor[j], factor[j + 1], factor[j + 2], factor[j + 3]
    error = load(strip, j) - mean[j]
    store(centred, j, error)
    y0, y1, y2, y3 = error * f0[j], error * f1[j], error * f2[j], error * f3[j]
    error = load(strip, j + 1) - mean[j + 1]
    store(centred, j + 1, error)
    y1, y2, y3 = fma(error, f1[j + 1], y1), fma(error, f2[j + 1], y2), fma(error, f3[j + 1], y3)
    error = load(strip, j + 2) - mean[j + 2]
    store(centred, j + 2, error)
    y2, y3 = fma(error, f2[j + 2], y2), fma(error, f3[j + 2], y3)
    error = load(strip, j + 3) - mean[j + 3]
    store(centred, j + 3, error)
    y3 = fma(error, f3[j + 3], y3)
    for i in range(j):
        error = load(centred, i)
        y0, y1 = fma(error, f0[i], y0), fma(error, f1[i], y1)
        y2, y3 = fma(error, f2[i], y2), fma(error, f3[i], y3)
    return y0, y1, y2, y3


@micro_kernel
def _score_triangular(
    strip: Array, components: Components, favourite: int, centred: Array, scores: Array
) -> int:
    """Write scores (K, lanes), and return the component that suits the last row best.

    A distance only grows as features are added, so a component is abandoned once no row can
    reach its cutoff. Trying a `favourite` first makes that happen early.
    """
    n_components, n_features = components.means.shape
    head = n_features & (BLOCK - 1)  # odd features go first, where the triangle is narrow
    best, winner, winning = fill(strip, -np.inf), favourite, -np.inf
    for turn in range(n_components):
        k = 0 if turn == favourite else favourite if turn == 0 else turn
        mean, constant = components.means[k], components.constants[k]
        factor = components.factors[min(k, len(components.factors) - 1)]
        reach = (constant - components.cutoffs[k]) - best
        distance = fill(strip, 0)
        for j in range(head):
            y = _project_one(strip, mean, factor, j, centred)
            distance = fma(y, y, distance)
        for j in range(head, n_features, BLOCK):
            y0, y1, y2, y3 = _project_block(strip, mean, factor, j, centred)
            distance = fma(y3, y3, fma(y2, y2, fma(y1, y1, fma(y0, y0, distance))))
            if not any_lane(distance <= reach):
                distance = fill(strip, np.inf)
                break
        score = constant - distance
        store(scores, k, score)
        best = maximum(score, best)
        if scores[k, -1] > winning:
            winner, winning = k, scores[k, -1]
    return winner


@micro_kernel
def _whiten(strip: Array, origin: Array, factor: Array, centred: Array, out: Array) -> None:
    head = len(origin) & (BLOCK - 1)
    for j in range(head):
        store(out, j, _project_one(strip, origin, factor, j, centred))
    for j in range(head, len(origin), BLOCK):
        y0, y1, y2, y3 = _project_block(strip, origin, factor, j, centred)
        store(out, j, y0)
        store(out, j + 1, y1)
        store(out, j + 2, y2)
        store(out, j + 3, y3)


@inlined
def squared_distances(
    strip: Array, centres: Array, scales: Array | None, k0: int, k1: int
) -> tuple[Vector, Vector]:
    """‖scales[k, 0] (x − centres[k])‖² for two centres: more would not fit in the registers."""
    d0 = d1 = fill(strip, 0)
    c0, c1 = centres[k0], centres[k1]
    if scales is not None:
        u0, u1 = scales[k0, 0], scales[k1, 0]
    for j in range(centres.shape[1]):
        x = load(strip, j)
        e0, e1 = x - c0[j], x - c1[j]
        if scales is not None:
            e0, e1 = e0 * u0[j], e1 * u1[j]
        d0, d1 = fma(e0, e0, d0), fma(e1, e1, d1)
    return d0, d1


@micro_kernel
def _score_diagonal(
    strip: Array, means: Array, scales: Array | None, constants: Array, scores: Array
) -> None:
    for k0 in range(0, len(means), 2):
        k1 = min(k0 + 1, len(means) - 1)
        d0, d1 = squared_distances(strip, means, scales, k0, k1)
        store(scores, k0, constants[k0] - d0)
        store(scores, k1, constants[k1] - d1)


@inlined
def score(strip: Array, components: Components, favourite: int, spare: Array, scores: Array) -> int:
    """Write scores (K, lanes), using spare (2 D, lanes). Returns the next strip's favourite."""
    if components.form == TRIANGULAR:
        return _score_triangular(strip, components, favourite, spare, scores)
    if components.form == DIAGONAL:
        _score_diagonal(strip, components.means, components.factors, components.constants, scores)
    else:
        whitened = spare[len(components.origin) :]
        _whiten(strip, components.origin, components.factors[0], spare, whitened)
        _score_diagonal(whitened, components.means, None, components.constants, scores)
    return favourite
