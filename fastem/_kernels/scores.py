"""Micro-kernels that score one strip of rows against every component.

A strip is (D, lanes). Each row is centred on the component's own mean before anything is
multiplied, so no digits are lost however far apart the components lie.

While one strip is scored, the strip `ahead` bytes on is fetched, a cache line at a time. A burst
of prefetches would stall the core. With `ahead` = 0 nothing new is fetched.
"""

from typing import NamedTuple

import numpy as np

from fastem._kernels.compiler import inlined, micro_kernel
from fastem._kernels.processor import BLOCK, PARTS, REGISTER_BYTES
from fastem._kernels.simd import any_lane, fill, fma, load, maximum, prefetch, store
from fastem._typing import Array, Vector

# How `Components.factors` is read.
TRIANGULAR = 0  # (K, D, D), lower; or (1, D, D) if all components share one
DIAGONAL = 1  # (K, 1, D)
ISOTROPIC = 2  # (K, 1, 1)
WHITENED = 3  # (1, D, D), applied once to x − origin; `means` have had the same done to them


class Components(NamedTuple):
    """score[k] = offset + constants[k] − ‖factors[k] (x − means[k])‖²."""

    form: int
    offset: float  # shared, so that it need not be rounded to float32. Micro-kernels leave it out.
    constants: Array  # (K,)
    means: Array  # (K, D)
    factors: Array
    origin: Array  # (D,)
    cutoffs: Array  # (K,): a score this far from a row's best, or further, counts as −∞


@inlined
def select(components: Components, start: int, stop: int) -> Components:
    form, offset, constants, means, factors, origin, cutoffs = components
    own = factors[start:stop] if len(factors) > 1 else factors[:]
    return Components(
        form, offset, constants[start:stop], means[start:stop], own, origin, cutoffs[start:stop]
    )


def spare_rows(components: Components) -> int:
    n_components, n_features = components.means.shape
    return n_components if components.form == ISOTROPIC else 2 * n_features


@inlined
def share_of(ahead: int, turn: int) -> int:
    """Successive turns over a strip fetch different registers of the one `ahead`."""
    return ahead + (turn & (PARTS - 1)) * REGISTER_BYTES


@inlined
def read_ahead(strip: Array, j: int, ahead: int) -> Vector:
    prefetch(strip, ahead + j * PARTS * REGISTER_BYTES)
    return load(strip, j)


@inlined
def _centre(strip: Array, mean: Array, j: int, centred: Array | None, ahead: int) -> Vector:
    error = read_ahead(strip, j, ahead) - mean[j]
    if centred is not None:
        store(centred, j, error)
    return error


@inlined
def _project_head(
    strip: Array, mean: Array, factor: Array, head: int, centred: Array | None, ahead: int
) -> tuple[Vector, Vector, Vector]:
    """The first `head` entries of factor (x − mean), up to three, and zeros for the rest.

    Features that do not fill a block go first, where the triangle is narrow.
    """
    y0 = y1 = y2 = fill(strip, 0)
    if head > 0:
        e0 = _centre(strip, mean, 0, centred, ahead)
        y0 = e0 * factor[0, 0]
        if head > 1:
            e1 = _centre(strip, mean, 1, centred, ahead)
            y1 = fma(e1, factor[1, 1], e0 * factor[1, 0])
            if head > 2:
                e2 = _centre(strip, mean, 2, centred, ahead)
                y2 = fma(e2, factor[2, 2], fma(e1, factor[2, 1], e0 * factor[2, 0]))
    return y0, y1, y2


@inlined
def _project_block(
    strip: Array, mean: Array, factor: Array, j: int, centred: Array, ahead: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """Entries j to j + 3 of factor (x − mean). Reads centred[:j], and writes the next four."""
    f0, f1, f2, f3 = factor[j], factor[j + 1], factor[j + 2], factor[j + 3]
    error = _centre(strip, mean, j, centred, ahead)
    y0, y1, y2, y3 = error * f0[j], error * f1[j], error * f2[j], error * f3[j]
    error = _centre(strip, mean, j + 1, centred, ahead)
    y1, y2, y3 = fma(error, f1[j + 1], y1), fma(error, f2[j + 1], y2), fma(error, f3[j + 1], y3)
    error = _centre(strip, mean, j + 2, centred, ahead)
    y2, y3 = fma(error, f2[j + 2], y2), fma(error, f3[j + 2], y3)
    error = _centre(strip, mean, j + 3, centred, ahead)
    y3 = fma(error, f3[j + 3], y3)
    for i in range(j):
        error = load(centred, i)
        y0, y1 = fma(error, f0[i], y0), fma(error, f1[i], y1)
        y2, y3 = fma(error, f2[i], y2), fma(error, f3[i], y3)
    return y0, y1, y2, y3


@micro_kernel
def score_triangular(
    strip: Array, components: Components, favourite: int, centred: Array, scores: Array, ahead: int
) -> int:
    """Write scores (K, lanes), and return the component that suits the last row best.

    A distance only grows as features are added, so a component is abandoned once no row can
    reach its cutoff. Trying a `favourite` first makes that happen early.
    """
    n_components, n_features = components.means.shape
    head = n_features & (BLOCK - 1)
    best, winner, winning = fill(strip, -np.inf), favourite, -np.inf
    for turn in range(n_components):
        k = np.uintp(0 if turn == favourite else favourite if turn == 0 else turn)
        mean, constant = components.means[k], components.constants[k]
        factor = components.factors[k * np.uintp(len(components.factors) > 1)]
        reach, fetch = (constant - components.cutoffs[k]) - best, share_of(ahead, turn)
        y0, y1, y2 = _project_head(strip, mean, factor, head, centred, fetch)
        distance = fma(y2, y2, fma(y1, y1, y0 * y0))
        for block in range(n_features // BLOCK):
            y0, y1, y2, y3 = _project_block(
                strip, mean, factor, head + block * BLOCK, centred, fetch
            )
            distance = fma(y3, y3, fma(y2, y2, fma(y1, y1, fma(y0, y0, distance))))
            if not any_lane(distance <= reach):
                distance = fill(strip, np.inf)
                break
        score = constant - distance
        store(scores, k, score)
        best = maximum(score, best)
        if scores[k, -1] > winning:
            winner, winning = int(np.intp(k)), scores[k, -1]
    return winner


@micro_kernel
def _score_narrow(strip: Array, components: Components, scores: Array, ahead: int) -> None:
    """`score_triangular` for less than a block of features, where pruning could save nothing."""
    n_components, n_features = components.means.shape
    for k in range(n_components):
        factor = components.factors[k if len(components.factors) > 1 else 0]
        y0, y1, y2 = _project_head(
            strip, components.means[k], factor, n_features, None, share_of(ahead, k)
        )
        store(scores, k, components.constants[k] - fma(y2, y2, fma(y1, y1, y0 * y0)))


@micro_kernel
def _whiten(strip: Array, origin: Array, factor: Array, centred: Array, out: Array) -> None:
    head = len(origin) & (BLOCK - 1)
    first = _project_head(strip, origin, factor, head, centred, 0)
    for j in range(head):
        store(out, j, first[j])
    for j in range(head, len(origin), BLOCK):
        y0, y1, y2, y3 = _project_block(strip, origin, factor, j, centred, 0)
        store(out, j, y0)
        store(out, j + 1, y1)
        store(out, j + 2, y2)
        store(out, j + 3, y3)


@inlined
def squared_distances(
    strip: Array, centres: Array, scales: Array | None, k0: int, k1: int, ahead: int
) -> tuple[Vector, Vector]:
    """‖scales[k, 0] (x − centres[k])‖² for two centres: more would not fit in the registers."""
    d0 = d1 = fill(strip, 0)
    c0, c1 = centres[k0], centres[k1]
    if scales is not None:
        u0, u1 = scales[k0, 0], scales[k1, 0]
    for j in range(centres.shape[1]):
        x = read_ahead(strip, j, ahead)
        e0, e1 = x - c0[j], x - c1[j]
        if scales is not None:
            e0, e1 = e0 * u0[j], e1 * u1[j]
        d0, d1 = fma(e0, e0, d0), fma(e1, e1, d1)
    return d0, d1


@micro_kernel
def _score_diagonal(
    strip: Array,
    components: Components,
    scales: Array | None,
    distances: Array,
    scores: Array,
    ahead: int,
) -> None:
    means, constants, factors = components.means, components.constants, components.factors
    for k0 in range(0, len(means), 2):
        k1 = min(k0 + 1, len(means) - 1)
        d0, d1 = squared_distances(strip, means, scales, k0, k1, share_of(ahead, k0 // 2))
        if components.form == ISOTROPIC:
            store(distances, k0, d0)
            store(distances, k1, d1)
            u0, u1 = factors[k0, 0, 0], factors[k1, 0, 0]
            d0, d1 = d0 * (u0 * u0), d1 * (u1 * u1)
        store(scores, k0, constants[k0] - d0)
        store(scores, k1, constants[k1] - d1)


@inlined
def score(
    strip: Array, components: Components, favourite: int, spare: Array, scores: Array, ahead: int
) -> int:
    """Write scores (K, lanes), and return the next strip's favourite.

    `spare` is (`spare_rows`, lanes). Isotropic components leave their squared distances in it.
    """
    if components.form == TRIANGULAR and len(components.origin) < BLOCK:
        _score_narrow(strip, components, scores, ahead)
    elif components.form == TRIANGULAR:
        favourite = score_triangular(strip, components, favourite, spare, scores, ahead)
    elif components.form == DIAGONAL:
        _score_diagonal(strip, components, components.factors, spare, scores, ahead)
    else:
        if components.form == WHITENED:
            whitened = spare[len(components.origin) :]
            _whiten(strip, components.origin, components.factors[0], spare, whitened)
            ahead += int(np.intp(strip.ctypes.data - whitened.ctypes.data)) if ahead else 0
            strip = whitened
        _score_diagonal(strip, components, None, spare, scores, ahead)
    return favourite
