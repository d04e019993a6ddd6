"""The mixture pass for Gaussians and rows with missing values: fill, score, correct.

With precision Λ, each component fills a row's missing features u with their conditional mean,
mᵤ − Λᵤᵤ⁻¹ Λᵤₒ (xₒ − mₒ), and scores the filled row. The marginal density is that score less
½ log det(Λᵤᵤ / 2π), and the filled values have covariance Λᵤᵤ⁻¹. This is the E-step of
Ghahramani and Jordan (1994), "Supervised learning from incomplete data via an EM approach", written
with precisions so that only a matrix as large as the missing part is factored.

Every lane may have its own pattern of missing values. While strips repeat the patterns of the one
before, as they do if rows are sorted and patterns are few, Λᵤᵤ is not factored again.
"""

import math
from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.accumulators import collect_moments, moment_rooms
from fastem._kernels.micro.batched_cholesky import at, back_substitute, factor, invert, solve
from fastem._kernels.micro.moments import (
    PRODUCTS,
    ActiveLists,
    Sums,
    add_products,
    add_squares,
    enlist,
    list_rooms,
    panel_room,
)
from fastem._kernels.micro.products import add_quad, clear, product, whole_quads
from fastem._kernels.micro.regression import TILE_STRIPS
from fastem._kernels.micro.scores import DIAGONAL, GaussianTables, score_triangular, select
from fastem._kernels.micro.softmax import normalise, softmax
from fastem._kernels.micro.stages import RawSums
from fastem._kernels.micro.strips import Strips, View, as_strips, count_strips, fetch, write_table
from fastem._kernels.micro.student import N_SUMS, N_TERMS, Tails, add_incomplete, score_incomplete
from fastem._kernels.passes.scoring import Outputs, write_outputs
from fastem._kernels.runtime.compiler import inlined, kernel, micro_kernel
from fastem._kernels.runtime.processor import PARTS, QUAD
from fastem._kernels.runtime.scratch import Room, add_slabs, part_of, vectors
from fastem._kernels.runtime.simd import any_lane, fill, fma, largest, load, store, total, where
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array, Buffer, Vector

_HALF_LOG_2PI = math.log(2 * math.pi) / 2
_MOST_SCRATCH_BYTES = 2**31


class ConditioningTables(NamedTuple):
    """Feature D stands for "none", in lanes that have fewer missing values than others."""

    components: GaussianTables  # TRIANGULAR or DIAGONAL
    precisions: Array  # (K or 1, D + 1, D + 1), zero for feature D. If diagonal, (K, 2, D): the
    # variances, and what a missing value adds to the score.
    quads: Array  # `precisions[:, :D]` `in_quads`, unless diagonal
    priors: Array  # (K,): the scores of a row with nothing in it


class Fills(NamedTuple):
    """What is written for each row. Those with no rows are skipped."""

    values: Array  # (N, D): conditional means, or draws if there are `randoms`
    variances: Array  # (N, D)
    randoms: Array  # (N, 1 + D), read: a uniform that picks the component, then standard normals


class _Work(NamedTuple):
    mask: Buffer  # (1 + D): 1 where a feature is missing, and last how many are
    missing: Buffer  # (most missing): which features those are
    factors: Buffer  # (K or 1, a lower triangle and the correction to the score)
    matrices: Buffer  # (2, a lower triangle)
    vectors: Buffer  # (4, more than D): named by each function that uses them
    masses: Buffer  # (K): the weighted responsibility since the patterns last changed
    terms: Buffer  # for Student-t components, as `score_incomplete` takes them
    scores: Buffer
    live: Buffer


@inlined
def _is_missing(strip: Array, j: int) -> Vector:
    return where(load(strip, j) == load(strip, j), fill(strip, 0), 1)


@micro_kernel
def _pattern_differs(strip: Array, n_features: int, work: _Work) -> bool:
    for j in range(n_features):  # noqa: SIM110  Numba cannot compile `any` of a generator.
        if any_lane(_is_missing(strip, j) != load(work.mask, j)):
            return True
    return False


@micro_kernel
def _list_missing(strip: Array, n_features: int, n_listed: int, work: _Work) -> int:
    """Mark the missing features, list up to `n_listed` of them, and return any lane's most."""
    mask, missing = work.mask, work.missing[:n_listed]
    store(mask, n_features, fill(strip, 0))
    missing.fill(n_features)
    for j in range(n_features):
        store(mask, j, _is_missing(strip, j))
        for lane in range(strip.shape[1] if len(missing) and any_lane(load(mask, j) > 0) else 0):
            if mask[j, lane]:
                missing[int(mask[n_features, lane]), lane] = j
        store(mask, n_features, load(mask, n_features) + load(mask, j))
    return int(largest(load(mask, n_features)))


@micro_kernel
def _factor_missing(tables: ConditioningTables, n_missing: int, work: _Work) -> None:
    n_features, missing = len(tables.components.origin), work.missing
    counts = load(work.mask, n_features)
    for k in range(len(tables.precisions)):
        precision, matrix = tables.precisions[k], work.factors[k]
        correction = counts * _HALF_LOG_2PI
        if tables.components.form == DIAGONAL:
            for j in range(n_features):
                correction = fma(load(work.mask, j), precision[1, j], correction)
        else:
            for i in range(n_missing):
                for j in range(i + 1):
                    for lane in range(missing.shape[1]):
                        matrix[at(i, j), lane] = precision[missing[i, lane], missing[j, lane]]
                store(matrix, at(i, i), where(counts > i, load(matrix, at(i, i)), 1))
            correction -= factor(matrix, n_missing)
        store(matrix, len(matrix) - 1, correction)


@inlined
def _precision_of(tables: ConditioningTables, k: int) -> int:
    """Which of the precisions is component k's."""
    return min(k, len(tables.precisions) - 1)


@micro_kernel
def _add_at_missing(values: Array, n_missing: int, missing: Array, strip: Array) -> None:
    for i in range(n_missing):
        for lane in range(missing.shape[1]):
            strip[missing[i, lane], lane] += values[i, lane]


@micro_kernel
def _pull_missing(errors: Array, quads: Array, mask: Array, pulls: Array) -> None:
    """Λ times the errors, but only for those quads of features of which some row lacks one."""
    n_features = quads.shape[1]
    clear(pulls, len(quads) * QUAD)
    for b in range(len(quads)):
        lacking = fill(errors, 0)
        for j in range(b * QUAD, min((b + 1) * QUAD, n_features)):
            lacking += load(mask, j)
        if any_lane(lacking > 0):
            add_quad(pulls, b, product(errors, quads[b], None, None, None))


@micro_kernel
def _fill_and_score(
    strip: Array, tables: ConditioningTables, k: int, n_missing: int, work: _Work, filled: Array
) -> Vector:
    components, matrix = tables.components, work.factors[_precision_of(tables, k)]
    mean = components.means[k]
    errors, pulls, steps = work.vectors[0], work.vectors[1], work.vectors[2]
    for j in range(len(mean)):
        x = load(strip, j)
        store(filled, j, where(x == x, x, mean[j]))
    if components.form == DIAGONAL:
        found = fill(strip, components.constants[k])
        for j in range(len(mean)):
            error = (load(filled, j) - mean[j]) * components.factors[k, 0, j]
            found -= error * error
    else:
        for j in range(len(mean)):
            store(errors, j, mean[j] - load(filled, j))
        _pull_missing(errors, tables.quads[_precision_of(tables, k)], work.mask, pulls)
        for i in range(n_missing):
            for lane in range(strip.shape[1]):
                steps[i, lane] = pulls[work.missing[i, lane], lane]
        solve(matrix, n_missing, steps)
        _add_at_missing(steps, n_missing, work.missing, filled)
        score_triangular(filled, select(components, k, k + 1), 0, errors, steps, 0, None)
        found = load(steps, 0)
    found += load(matrix, len(matrix) - 1)
    return where(load(work.mask, len(mean)) < len(mean), found, tables.priors[k])


@micro_kernel
def _find_covariance(matrix: Array, n_missing: int, work: _Work) -> None:
    """Leave it in `work.matrices[1]`."""
    for entry in range(at(n_missing, 0)):
        store(work.matrices[0], entry, load(matrix, entry))
    invert(work.matrices[0], n_missing, work.matrices[1])


@micro_kernel
def _add_corrections(tables: ConditioningTables, n_missing: int, work: _Work, sums: Array) -> None:
    """Add the fills' covariances to sums (K or 1, D + 1 or 1, D + 1), up to the diagonal."""
    for k in range(len(sums)):
        if not any_lane(load(work.masses, k) > 0):
            continue
        if tables.components.form == DIAGONAL:
            for j in range(len(tables.components.origin)):
                mass = total(load(work.masses, k) * load(work.mask, j))
                sums[k, 0, j] += mass * tables.precisions[k, 0, j]
        else:
            _find_covariance(work.factors[k], n_missing, work)
            covariance, missing = work.matrices[1], work.missing
            for lane in range(missing.shape[1]):
                mass = work.masses[k, lane]
                for i in range(int(work.mask[len(sums[k]) - 1, lane]) if mass > 0 else 0):
                    row = sums[k, missing[i, lane]]
                    for j in range(i + 1):
                        row[missing[j, lane]] += mass * covariance[at(i, j), lane]
        store(work.masses, k, fill(work.masses, 0))


@micro_kernel
def _add_noise(
    tables: ConditioningTables, k: int, n_missing: int, work: _Work, normals: Array, filled: Array
) -> None:
    """Turn component k's conditional means into draws."""
    n_features, noise = len(tables.components.origin), work.vectors[2]
    is_diagonal = tables.components.form == DIAGONAL
    clear(noise, n_features)
    for lane in range(len(normals)):
        for i in range(n_features if is_diagonal else n_missing):
            noise[i, lane] = normals[lane, 1 + i]
    if is_diagonal:
        for j in range(n_features):
            deviation = load(work.mask, j) * math.sqrt(tables.precisions[k, 0, j])
            store(filled, j, fma(load(noise, j), deviation, load(filled, j)))
    else:
        back_substitute(work.factors[_precision_of(tables, k)], n_missing, noise)
        _add_at_missing(noise, n_missing, work.missing, filled)


@micro_kernel
def _find_variances(
    tables: ConditioningTables, k: int, n_missing: int, work: _Work, found: Array
) -> None:
    n_features = len(tables.components.origin)
    clear(found, n_features + 1)
    if tables.components.form == DIAGONAL:
        for j in range(n_features):
            store(found, j, load(work.mask, j) * tables.precisions[k, 0, j])
    else:
        _find_covariance(work.factors[_precision_of(tables, k)], n_missing, work)
        for i in range(n_missing):
            store(work.vectors[2], i, load(work.matrices[1], at(i, i)))
        _add_at_missing(work.vectors[2], n_missing, work.missing, found)


@micro_kernel
def _impute(
    tables: ConditioningTables, n_missing: int, work: _Work, filled: Array, start: int, fills: Fills
) -> None:
    """Mix the components' fills. `work.scores` are the responsibilities."""
    (n_components, n_features), stop = tables.components.means.shape, start + filled.shape[2]
    means, variances, randoms = work.vectors[0], work.vectors[1], fills.randoms[start:stop]
    clear(means, n_features)
    clear(variances, n_features)
    for lane in range(len(randoms)):
        left, pick = randoms[lane, 0], 0
        for k in range(n_components):
            pick = k if left >= 0 and work.scores[k, lane] > 0 else pick
            left -= work.scores[k, lane]
            work.scores[k, lane] = 0
        work.scores[pick, lane] = 1
    for k in range(n_components):
        responsibility = load(work.scores, k)
        if any_lane(responsibility > 0):
            if len(randoms):
                _add_noise(tables, k, n_missing, work, randoms, filled[k])
            for j in range(n_features):
                store(means, j, fma(responsibility, load(filled[k], j), load(means, j)))
    for k in range(n_components if len(fills.variances) else 0):
        responsibility = load(work.scores, k)
        if any_lane(responsibility > 0):
            within = work.vectors[3]
            _find_variances(tables, k, n_missing, work, within)
            for j in range(n_features):
                between = load(filled[k], j) - load(means, j)
                variance = fma(between, between, load(within, j))
                store(variances, j, fma(responsibility, variance, load(variances, j)))
    write_table(means, fills.values[start:stop])
    write_table(variances, fills.variances[start:stop])


@kernel
def _incomplete_pass(
    slab: Slab,
    rows: Strips,
    weights: Array,
    tables: ConditioningTables,
    tails: Tails | None,
    origins: Array,
    tile_strips: int,
    n_listed: int,
    scratch: tuple[_Work, ActiveLists, Array, Array],
    sums: tuple[Array, Sums, Array, Array],
    outputs: Outputs,
    fills: Fills,
) -> None:
    work, active, panels, tile = part_of(scratch, slab.thread)
    components = tables.components
    (n_components, n_features), cutoffs = components.means.shape, components.cutoffs
    objectives, moments, corrections, slopes = part_of(sums, slab.number)
    sizes = n_features, work.mask[n_features]
    clear(work.masses, n_components)
    n_missing, objective = 0, 0.0
    for s in range(slab.start, slab.stop):
        slot = (slab.stop - 1 - s) % tile_strips
        strip, filled = rows.packed[fetch(rows, s, 0, slab)], tile[slot * n_components :]
        if s == slab.start or _pattern_differs(strip, n_features, work):
            _add_corrections(tables, n_missing, work, corrections)
            n_missing = _list_missing(strip, n_features, n_listed, work)
            _factor_missing(tables, n_missing, work)
        for k in range(n_components):
            score = _fill_and_score(strip, tables, k, n_missing, work, filled[k])
            if tails is not None:
                matrix = work.factors[_precision_of(tables, k)]
                peak = load(matrix, len(matrix) - 1) + components.constants[k]
                score = score_incomplete(tails, k, (score, peak), sizes, work.terms)
            store(work.scores, k, score)

        if len(weights) == 0:
            best = write_outputs(
                work.scores, cutoffs, components.offset, work.live, work.vectors[0], s, outputs
            )
            if any_lane(best == -np.inf):
                objective = -np.inf
            if len(fills.values):
                n_live, scale, _ = softmax(work.scores, cutoffs, work.live, None)
                normalise(work.scores, n_components, work.live[:n_live], scale)
                _impute(tables, n_missing, work, filled, s * weights.shape[1], fills)
            continue

        n_live, scale, evidence = softmax(work.scores, cutoffs, work.live, None)
        weight = load(weights, s)
        objective += total(weight * (evidence + components.offset))
        for index in range(n_live):
            k = int(np.intp(work.live[index]))
            place = (slot * n_components + k) * tile.shape[1] * PARTS
            which, pull = _precision_of(tables, k), weight * scale
            responsibility = load(work.scores, k) * weight * scale
            if tails is not None:
                pull *= add_incomplete(tails, k, responsibility, sizes, work.terms, slopes)
            enlist(work.scores, work.live[index : index + 1], pull, place, active)
            store(work.masses, which, load(work.masses, which) + responsibility)
        if slot == 0 and components.form == DIAGONAL:
            add_squares(tile, origins, (active, panels), moments)
        elif slot == 0:
            add_products(tile, origins, (active, panels), moments)
    _add_corrections(tables, n_missing, work, corrections)
    objectives[0] = objective


def incomplete_pass(
    strips: Array | View,
    weights: Array,
    most_missing: int,
    tables: ConditioningTables,
    tails: Tails | None,
    origins: Array,
    kind: int,
    outputs: Outputs,
    fills: Fills,
) -> RawSums:
    """As `mixture_pass`, in float64. With no `weights`, it writes a view's outputs instead.

    The objective is then −∞ if some row has no finite score. With `tails`, the components are
    Student-t's, and the sums are as `student_accumulator` gives them.
    """
    (n_components, n_features), n_factors = origins.shape, len(tables.precisions)
    dtype, lanes, is_fit = weights.dtype, weights.shape[1], len(weights) > 0
    n_strips = count_strips(strips, dtype)
    is_diagonal = tables.components.form == DIAGONAL
    n_listed, height = 0 if is_diagonal else most_missing, whole_quads(n_features + 1) + 1
    triangle, strip_bytes = at(n_listed, 0), lanes * dtype.itemsize
    if (n_factors + 2) * triangle * strip_bytes > _MOST_SCRATCH_BYTES:
        raise ValueError(
            f"A row with {most_missing} missing values needs over 2 GiB for {n_factors} full "
            "covariances. Use diagonal ones or a mixture of subspaces, or drop the emptiest rows."
        )
    corrections = (1 if is_diagonal else n_features + 1, n_features + 1)
    size = n_components * math.prod(corrections)
    work = n_strips * lanes * (4 * size + n_components * (200 + n_listed**3))
    schedule = Schedule(
        n_strips, work, 16 * size * is_fit or 1, n_strips * strip_bytes * n_features
    )

    # Each component has its own filled copy of a strip, and a tile of them should stay in cache.
    tile = int(
        np.clip(2**19 // (n_components * height * strip_bytes), 1, TILE_STRIPS if is_fit else 1)
    )
    work_rooms = _Work(
        mask=vectors(1 + n_features),
        missing=Room((n_listed, lanes), np.uintp),
        factors=vectors(n_factors, triangle + 1),
        matrices=vectors(2, triangle + 1),
        vectors=vectors(4, height),
        masses=vectors(n_components),
        terms=vectors(N_TERMS * n_components * (tails is not None) + 1),
        scores=vectors(n_components),
        live=Room((n_components,), np.uintp),
    )
    n_panels = height // QUAD + 1 if kind >= PRODUCTS else 0
    lists = list_rooms(n_components, tile, dtype)
    panels = panel_room((n_panels,), QUAD, tile, dtype)
    scratch = schedule.scratch((work_rooms, lists, panels, vectors(tile * n_components, height)))
    # The feature that stands for "none" is added to, and must not be subnormal.
    scratch[-1][:, : tile * n_components, n_features] = 0
    moments = moment_rooms(n_components * is_fit, n_features, kind)
    others = Room((n_factors * is_fit, *corrections)), Room((n_components, N_SUMS))
    sums = schedule.accumulators((Room((1,)), moments, *others))
    rows = as_strips(strips, dtype, schedule, 1)
    schedule.run(
        _incomplete_pass,
        rows,
        weights,
        tables,
        tails,
        origins,
        tile,
        n_listed,
        scratch,
        sums,
        outputs,
        fills,
    )
    objective, moments, lower, slopes = add_slabs(sums)
    found = collect_moments(n_features, kind, float(objective[0]), moments)
    lower = lower[:, :n_features, :n_features]
    found.values[1][:] += lower[:, 0] if is_diagonal else lower + np.tril(lower, -1).mT
    return found if tails is None else found._replace(values=(*found.values, slopes))
