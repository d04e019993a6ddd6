"""Micro-kernels that score one strip of rows against every Gaussian component.

A strip is (D, lanes). Each row is centred on the component's own mean before anything is
multiplied, so no digits are lost however far apart the components lie.

While one strip is scored, the strip `ahead` bytes on is fetched, a cache line at a time. A burst
of prefetches would stall the core. With `ahead` = 0 nothing new is fetched.
"""

import functools
from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.shortlists import count_listed, listed_at
from fastem._kernels.micro.stages import Scorer
from fastem._kernels.runtime.compiler import Compiled, inlined, micro_kernel
from fastem._kernels.runtime.processor import PARTS, QUAD, REGISTER_BYTES, WAYS
from fastem._kernels.runtime.simd import any_lane, fill, fma, load, maximum, prefetch, store
from fastem._typing import Array, Vector

# How `GaussianTables.factors` is read.
TRIANGULAR = 0  # (K, 1, n), from `pack_triangles`; or (1, 1, n) if all components share one
DIAGONAL = 1  # (K, 1, D)
ISOTROPIC = 2  # (K, 1, 1)
WHITENED = 3  # (1, 1, n), applied once to x − origin; `means` have had the same done to them


class GaussianTables(NamedTuple):
    """score[k] = offset + constants[k] − ‖factors[k] (x − means[k])‖²."""

    form: int
    offset: float  # shared, so that it need not be rounded to float32. Micro-kernels leave it out.
    constants: Array  # (K,)
    means: Array  # (K, D)
    factors: Array
    origin: Array  # (D,)
    cutoffs: Array  # (K,): a score this far from a row's best, or further, counts as −∞


@functools.lru_cache(maxsize=8)
def _reading_order(n_features: int) -> Array:
    head = n_features % QUAD
    parts = [np.dot([n_features, 1], np.tril_indices(head))]
    rows, columns = np.tril_indices(QUAD)
    for j in range(head, n_features, QUAD):
        parts.append((j + rows) * n_features + j + columns)
        parts.append(np.add.outer(range(j), np.arange(j, j + QUAD) * n_features).ravel())
    return np.concatenate(parts).astype(np.intp)


def pack_triangles(triangles: Array) -> Array:
    """Lower triangles (K, D, D) as (K, 1, n), in the order in which scoring reads their entries."""
    return triangles.reshape(len(triangles), 1, -1).take(_reading_order(triangles.shape[1]), axis=2)


@inlined
def select(components: GaussianTables, start: int, stop: int) -> GaussianTables:
    form, offset, constants, means, factors, origin, cutoffs = components
    own = factors[start:stop] if len(factors) > 1 else factors[:]
    return GaussianTables(
        form, offset, constants[start:stop], means[start:stop], own, origin, cutoffs[start:stop]
    )


@inlined
def prefetch_offset(ahead: int, turn: int) -> int:
    """Successive turns over a strip fetch different registers of the one `ahead`."""
    return ahead + (turn & (PARTS - 1)) * REGISTER_BYTES


@inlined
def read_ahead(strip: Array, j: int, ahead: int | None) -> Vector:
    if ahead is not None:
        prefetch(strip, ahead + j * PARTS * REGISTER_BYTES)
    return load(strip, j)


@inlined
def _entry(values: Array, index: int) -> float:
    return values[np.uintp(index)]  # unsigned, so that there is no test for a negative index


@inlined
def _centre(strip: Array, mean: Array, j: int, centred: Array | None, ahead: int | None) -> Vector:
    error = read_ahead(strip, j, ahead) - _entry(mean, j)
    if centred is not None:
        store(centred, j, error)
    return error


@inlined
def _project_head(
    strip: Array, mean: Array, factor: Array, head: int, centred: Array | None, ahead: int | None
) -> tuple[Vector, Vector, Vector]:
    """The first `head` entries of factor (x − mean), up to three, and zeros for the rest.

    Features that do not fill a quad go first, where the triangle is narrow.
    """
    y0 = y1 = y2 = fill(strip, 0)
    if head > 0:
        e0 = _centre(strip, mean, 0, centred, ahead)
        y0 = e0 * factor[0]
        if head > 1:
            e1 = _centre(strip, mean, 1, centred, ahead)
            y1 = fma(e1, factor[2], e0 * factor[1])
            if head > 2:
                e2 = _centre(strip, mean, 2, centred, ahead)
                y2 = fma(e2, factor[5], fma(e1, factor[4], e0 * factor[3]))
    return y0, y1, y2


@inlined
def _project_quad(
    strip: Array, mean: Array, factor: Array, j: int, centred: Array, ahead: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """Entries j to j + 3 of factor (x − mean). Reads centred[:j], and writes the next four."""
    at = j * (j + 1) >> 1
    error = _centre(strip, mean, j, centred, ahead)
    y0, y1 = error * _entry(factor, at), error * _entry(factor, at + 1)
    y2, y3 = error * _entry(factor, at + 3), error * _entry(factor, at + 6)
    error = _centre(strip, mean, j + 1, centred, ahead)
    y1, y2 = fma(error, _entry(factor, at + 2), y1), fma(error, _entry(factor, at + 4), y2)
    y3 = fma(error, _entry(factor, at + 7), y3)
    error = _centre(strip, mean, j + 2, centred, ahead)
    y2, y3 = fma(error, _entry(factor, at + 5), y2), fma(error, _entry(factor, at + 8), y3)
    error = _centre(strip, mean, j + 3, centred, ahead)
    y3 = fma(error, _entry(factor, at + 9), y3)
    for i in range(j):
        error, place = load(centred, i), at + 10 + i * QUAD
        y0, y1 = fma(error, _entry(factor, place), y0), fma(error, _entry(factor, place + 1), y1)
        y2 = fma(error, _entry(factor, place + 2), y2)
        y3 = fma(error, _entry(factor, place + 3), y3)
    return y0, y1, y2, y3


@micro_kernel
def score_triangular(
    strip: Array,
    components: GaussianTables,
    favourite: int,
    centred: Array,
    scores: Array,
    ahead: int,
    listed: Array | None,
) -> int:
    """Write scores (K, lanes), and return which of those `listed` suits the last row best.

    A distance only grows as features are added, so a component is abandoned once no row can
    reach its cutoff. Trying a `favourite` first makes that happen early.
    """
    n_listed, n_features = count_listed(listed, len(components.means)), components.means.shape[1]
    favourite = min(favourite, n_listed - 1)
    head = n_features & (QUAD - 1)
    best, winner, winning = fill(strip, -np.inf), favourite, -np.inf
    for turn in range(n_listed):
        index = 0 if turn == favourite else favourite if turn == 0 else turn
        k = np.uintp(listed_at(listed, index))
        mean, constant = components.means[k], components.constants[k]
        factor = components.factors[k * np.uintp(len(components.factors) > 1), 0]
        reach, fetch = (constant - components.cutoffs[k]) - best, prefetch_offset(ahead, turn)
        y0, y1, y2 = _project_head(strip, mean, factor, head, centred, fetch)
        distance = fma(y2, y2, fma(y1, y1, y0 * y0))
        for quad in range(n_features // QUAD):
            y0, y1, y2, y3 = _project_quad(strip, mean, factor, head + quad * QUAD, centred, fetch)
            distance = fma(y3, y3, fma(y2, y2, fma(y1, y1, fma(y0, y0, distance))))
            if not any_lane(distance <= reach):
                distance = fill(strip, np.inf)
                break
        score = constant - distance
        store(scores, k, score)
        best = maximum(score, best)
        if scores[k, -1] > winning:
            winner, winning = index, scores[k, -1]
    return winner


def _narrow_scorer(n_features: int) -> Compiled:
    """`score_triangular` for less than a quad of features, where pruning could save nothing."""

    @inlined
    def score_narrow(
        strip: Array, components: GaussianTables, scores: Array, listed: Array | None
    ) -> None:
        _, _, constants, means, factors, _, _ = components
        for index in range(count_listed(listed, len(means))):
            k = np.uintp(listed_at(listed, index))
            factor = factors[k * np.uintp(len(factors) > 1), 0]
            y = _project_head(strip, means[k], factor, n_features, None, None)
            distance = y[0] * y[0]
            for j in range(1, n_features):
                distance = fma(y[j], y[j], distance)
            store(scores, k, constants[k] - distance)

    return score_narrow


_score_one, _score_two, _score_three = map(_narrow_scorer, range(1, QUAD))


@micro_kernel
def _whiten(strip: Array, origin: Array, factor: Array, centred: Array, out: Array) -> None:
    head = len(origin) & (QUAD - 1)
    first = _project_head(strip, origin, factor, head, centred, 0)
    for j in range(head):
        store(out, j, first[j])
    for j in range(head, len(origin), QUAD):
        y0, y1, y2, y3 = _project_quad(strip, origin, factor, j, centred, 0)
        store(out, j, y0)
        store(out, j + 1, y1)
        store(out, j + 2, y2)
        store(out, j + 3, y3)


@inlined
def four_from(first: int, count: int) -> tuple[int, int, int, int]:
    """Successive numbers below `count`, with the last repeated if they run out."""
    return first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)


@inlined
def _four_listed(listed: Array | None, first: int, count: int) -> tuple[int, int, int, int]:
    a, b, c, d = four_from(first, count)
    return listed_at(listed, a), listed_at(listed, b), listed_at(listed, c), listed_at(listed, d)


@inlined
def _add_square(error: Vector, distance: Vector) -> Vector:
    return fma(error, error, distance)


@inlined
def squared_distances(
    strip: Array, centres: Array, scales: Array | None, chosen: tuple[int, ...], ahead: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """‖scales[k, 0] (x − centres[k])‖² for four centres, of which `WAYS` fit in the registers.

    Only the first two are scaled. The compiler drops the work for any that the caller leaves.
    """
    d0 = d1 = d2 = d3 = fill(strip, 0)
    c0, c1 = centres[np.uintp(chosen[0])], centres[np.uintp(chosen[1])]
    c2, c3 = centres[np.uintp(chosen[2])], centres[np.uintp(chosen[3])]
    if scales is not None:
        u0, u1 = scales[np.uintp(chosen[0]), 0], scales[np.uintp(chosen[1]), 0]
    for j in range(centres.shape[1]):
        x = read_ahead(strip, j, ahead)
        d0 = _add_square((x - c0[j]) * (1 if scales is None else u0[j]), d0)
        d1 = _add_square((x - c1[j]) * (1 if scales is None else u1[j]), d1)
        d2 = _add_square(x - c2[j], d2)
        d3 = _add_square(x - c3[j], d3)
    return d0, d1, d2, d3


@micro_kernel
def _score_diagonal(
    strip: Array,
    components: GaussianTables,
    scales: Array | None,
    distances: Array,
    scores: Array,
    ahead: int,
    listed: Array | None,
) -> None:
    means, constants, factors = components.means, components.constants, components.factors
    ways, n_listed = WAYS if scales is None else 2, count_listed(listed, len(means))
    for turn in range((n_listed + ways - 1) // ways):
        chosen = _four_listed(listed, turn * ways, n_listed)
        found = squared_distances(strip, means, scales, chosen, prefetch_offset(ahead, turn))
        for way in range(ways):
            k, distance = np.uintp(chosen[way]), found[way]
            if scales is None and components.form == ISOTROPIC:
                store(distances, k, distance)
                distance *= factors[k, 0, 0] * factors[k, 0, 0]
            store(scores, k, constants[k] - distance)


# The `score` stages, one for each form.


@inlined
def score_matrices(
    strip: Array,
    tables: GaussianTables,
    favourite: int,
    spare: Array,
    scores: Array,
    ahead: int,
    listed: Array | None,
) -> int:
    if len(tables.origin) == 1:
        _score_one(strip, tables, scores, listed)
    elif len(tables.origin) == 2:
        _score_two(strip, tables, scores, listed)
    elif len(tables.origin) == 3:
        _score_three(strip, tables, scores, listed)
    else:
        favourite = score_triangular(strip, tables, favourite, spare, scores, ahead, listed)
    return favourite


@inlined
def score_diagonal(
    strip: Array,
    tables: GaussianTables,
    favourite: int,
    spare: Array,
    scores: Array,
    ahead: int,
    listed: Array | None,
) -> int:
    _score_diagonal(strip, tables, tables.factors, spare, scores, ahead, listed)
    return 0


@inlined
def score_isotropic(
    strip: Array,
    tables: GaussianTables,
    favourite: int,
    spare: Array,
    scores: Array,
    ahead: int,
    listed: Array | None,
) -> int:
    """This leaves the squared distances in `spare`, from which the variances can be summed."""
    _score_diagonal(strip, tables, None, spare, scores, ahead, listed)
    return 0


@inlined
def score_whitened(
    strip: Array,
    tables: GaussianTables,
    favourite: int,
    spare: Array,
    scores: Array,
    ahead: int,
    listed: Array | None,
) -> int:
    whitened = spare[len(tables.origin) :]
    _whiten(strip, tables.origin, tables.factors[0, 0], spare, whitened)
    ahead += int(np.intp(strip.ctypes.data - whitened.ctypes.data)) if ahead else 0
    _score_diagonal(whitened, tables, None, spare, scores, ahead, listed)
    return 0


_STAGES = {
    TRIANGULAR: score_matrices,
    DIAGONAL: score_diagonal,
    ISOTROPIC: score_isotropic,
    WHITENED: score_whitened,
}


def gaussian_scorer(tables: GaussianTables) -> Scorer:
    (n_components, n_features), form = tables.means.shape, tables.form
    n_spare = n_components if form == ISOTROPIC else 2 * n_features
    work = tables.factors[0].size if form == TRIANGULAR else n_features
    return Scorer(_STAGES[form], tables, tables.cutoffs, tables.offset, n_spare, work)
