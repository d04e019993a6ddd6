"""The mixture pass for rows with gaps: fill, score, correct.

With precision Λ, each component fills a row's missing features u with their conditional mean,
mᵤ − Λᵤᵤ⁻¹ Λᵤₒ (xₒ − mₒ), and scores the filled row. The marginal density is that score less
½ log det(Λᵤᵤ / 2π), and the filled values have covariance Λᵤᵤ⁻¹.

Every lane may have its own gaps. While strips repeat the gaps of the one before, as they do if rows
are sorted and patterns are few, Λᵤᵤ is not factored again.
"""

import math
from typing import NamedTuple

import numpy as np

from fastem._kernels.compiler import inlined, kernel, micro_kernel
from fastem._kernels.inference import Outputs, write_outputs
from fastem._kernels.lanewise import at, back_substitute, factor, invert, solve
from fastem._kernels.linear import TILE_STRIPS
from fastem._kernels.mixture import RawMoments, moment_sums, raw_moments
from fastem._kernels.moments import PRODUCTS, Claims, Sums, add_moments, claim, panel_room
from fastem._kernels.packing import Batch, Strips, as_strips, fetch, write_table
from fastem._kernels.processor import BLOCK, PARTS
from fastem._kernels.products import clear, multiply, whole_blocks
from fastem._kernels.scores import DIAGONAL, Components, score_triangular, select
from fastem._kernels.simd import any_lane, fill, fma, largest, load, store, total, where
from fastem._kernels.softmax import normalise, softmax
from fastem._kernels.threads import Schedule, Slab, thread_part
from fastem._typing import Array, Vector

_HALF_LOG_2PI = math.log(2 * math.pi) / 2
_MOST_SCRATCH_BYTES = 2**31


class Marginals(NamedTuple):
    """Feature D stands for "none", in lanes that have fewer gaps than others."""

    components: Components  # TRIANGULAR or DIAGONAL
    precisions: Array  # (K or 1, D + 1, D + 1), zero for feature D. If diagonal, (K, 2, D): the
    # variances, and what a gap adds to the score.
    blocks: Array  # `precisions[:, :D]` `in_blocks`, unless diagonal
    priors: Array  # (K,): the scores of a row with nothing in it
    is_even: bool  # whether moments are taken as if every component were equally responsible


class Fills(NamedTuple):
    """What is written for each row. Those with no rows are skipped."""

    values: Array  # (N, D): conditional means, or draws if there are `randoms`
    variances: Array  # (N, D)
    randoms: Array  # (N, 1 + D), read: a uniform that picks the component, then standard normals


class _Work(NamedTuple):
    gaps: Array  # (1 + D): 1 where a feature is missing, and last how many are
    missing: Array  # (most gaps): which features those are
    factors: Array  # (K or 1, a lower triangle and the correction to the score)
    matrices: Array  # (2, a lower triangle)
    vectors: Array  # (4, more than D): named by each function that uses them
    masses: Array  # (K): the weighted responsibility since the gaps last changed
    scores: Array
    live: Array


@inlined
def _is_gap(strip: Array, j: int) -> Vector:
    return where(load(strip, j) == load(strip, j), fill(strip, 0), 1)


@micro_kernel
def _gaps_differ(strip: Array, n_features: int, work: _Work) -> bool:
    for j in range(n_features):  # noqa: SIM110  Numba cannot compile `any` of a generator.
        if any_lane(_is_gap(strip, j) != load(work.gaps, j)):
            return True
    return False


@micro_kernel
def _list_gaps(strip: Array, n_features: int, work: _Work) -> int:
    """Return the most that any lane has."""
    gaps, missing = work.gaps, work.missing
    store(gaps, n_features, fill(strip, 0))
    missing.fill(n_features)
    for j in range(n_features):
        store(gaps, j, _is_gap(strip, j))
        for lane in range(strip.shape[1] if len(missing) and any_lane(load(gaps, j) > 0) else 0):
            if gaps[j, lane]:
                missing[int(gaps[n_features, lane]), lane] = j
        store(gaps, n_features, load(gaps, n_features) + load(gaps, j))
    return int(largest(load(gaps, n_features)))


@micro_kernel
def _factor_gaps(marginals: Marginals, n_gaps: int, work: _Work) -> None:
    n_features, missing = len(marginals.components.origin), work.missing
    counts = load(work.gaps, n_features)
    for k in range(len(marginals.precisions)):
        precision, matrix = marginals.precisions[k], work.factors[k]
        correction = counts * _HALF_LOG_2PI
        if marginals.components.form == DIAGONAL:
            for j in range(n_features):
                correction = fma(load(work.gaps, j), precision[1, j], correction)
        else:
            for i in range(n_gaps):
                for j in range(i + 1):
                    for lane in range(missing.shape[1]):
                        matrix[at(i, j), lane] = precision[missing[i, lane], missing[j, lane]]
                store(matrix, at(i, i), where(counts > i, load(matrix, at(i, i)), 1))
            correction -= factor(matrix, n_gaps)
        store(matrix, len(matrix) - 1, correction)


@inlined
def _precision_of(marginals: Marginals, k: int) -> int:
    """Which of the precisions is component k's."""
    return min(k, len(marginals.precisions) - 1)


@micro_kernel
def _add_at_gaps(values: Array, n_gaps: int, missing: Array, strip: Array) -> None:
    for i in range(n_gaps):
        for lane in range(missing.shape[1]):
            strip[missing[i, lane], lane] += values[i, lane]


@micro_kernel
def _fill_and_score(
    strip: Array, marginals: Marginals, k: int, n_gaps: int, work: _Work, filled: Array
) -> Vector:
    components, matrix = marginals.components, work.factors[_precision_of(marginals, k)]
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
        multiply(errors, marginals.blocks[_precision_of(marginals, k)], pulls)
        for i in range(n_gaps):
            for lane in range(strip.shape[1]):
                steps[i, lane] = pulls[work.missing[i, lane], lane]
        solve(matrix, n_gaps, steps)
        _add_at_gaps(steps, n_gaps, work.missing, filled)
        score_triangular(filled, select(components, k, k + 1), 0, errors, steps, 0)
        found = load(steps, 0)
    found += load(matrix, len(matrix) - 1)
    return where(load(work.gaps, len(mean)) < len(mean), found, marginals.priors[k])


@micro_kernel
def _find_covariance(matrix: Array, n_gaps: int, work: _Work) -> None:
    """Leave it in `work.matrices[1]`."""
    for entry in range(at(n_gaps, 0)):
        store(work.matrices[0], entry, load(matrix, entry))
    invert(work.matrices[0], n_gaps, work.matrices[1])


@micro_kernel
def _add_corrections(marginals: Marginals, n_gaps: int, work: _Work, sums: Array) -> None:
    """Add the fills' covariances to sums (K or 1, D + 1 or 1, D + 1), up to the diagonal."""
    for k in range(len(sums)):
        if not any_lane(load(work.masses, k) > 0):
            continue
        if marginals.components.form == DIAGONAL:
            for j in range(len(marginals.components.origin)):
                mass = total(load(work.masses, k) * load(work.gaps, j))
                sums[k, 0, j] += mass * marginals.precisions[k, 0, j]
        else:
            _find_covariance(work.factors[k], n_gaps, work)
            covariance, missing = work.matrices[1], work.missing
            for lane in range(missing.shape[1]):
                mass = work.masses[k, lane]
                for i in range(int(work.gaps[len(sums[k]) - 1, lane]) if mass > 0 else 0):
                    row = sums[k, missing[i, lane]]
                    for j in range(i + 1):
                        row[missing[j, lane]] += mass * covariance[at(i, j), lane]
        store(work.masses, k, fill(work.masses, 0))


@micro_kernel
def _add_noise(
    marginals: Marginals, k: int, n_gaps: int, work: _Work, normals: Array, filled: Array
) -> None:
    """Turn component k's conditional means into draws."""
    n_features, noise = len(marginals.components.origin), work.vectors[2]
    is_diagonal = marginals.components.form == DIAGONAL
    clear(noise, n_features)
    for lane in range(len(normals)):
        for i in range(n_features if is_diagonal else n_gaps):
            noise[i, lane] = normals[lane, 1 + i]
    if is_diagonal:
        for j in range(n_features):
            deviation = load(work.gaps, j) * math.sqrt(marginals.precisions[k, 0, j])
            store(filled, j, fma(load(noise, j), deviation, load(filled, j)))
    else:
        back_substitute(work.factors[_precision_of(marginals, k)], n_gaps, noise)
        _add_at_gaps(noise, n_gaps, work.missing, filled)


@micro_kernel
def _find_variances(marginals: Marginals, k: int, n_gaps: int, work: _Work, found: Array) -> None:
    n_features = len(marginals.components.origin)
    clear(found, n_features + 1)
    if marginals.components.form == DIAGONAL:
        for j in range(n_features):
            store(found, j, load(work.gaps, j) * marginals.precisions[k, 0, j])
    else:
        _find_covariance(work.factors[_precision_of(marginals, k)], n_gaps, work)
        for i in range(n_gaps):
            store(work.vectors[2], i, load(work.matrices[1], at(i, i)))
        _add_at_gaps(work.vectors[2], n_gaps, work.missing, found)


@micro_kernel
def _impute(
    marginals: Marginals, n_gaps: int, work: _Work, filled: Array, start: int, fills: Fills
) -> None:
    """Mix the components' fills. `work.scores` are the responsibilities."""
    (n_components, n_features), stop = marginals.components.means.shape, start + filled.shape[2]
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
        share = load(work.scores, k)
        if any_lane(share > 0):
            if len(randoms):
                _add_noise(marginals, k, n_gaps, work, randoms, filled[k])
            for j in range(n_features):
                store(means, j, fma(share, load(filled[k], j), load(means, j)))
    for k in range(n_components if len(fills.variances) else 0):
        share = load(work.scores, k)
        if any_lane(share > 0):
            within = work.vectors[3]
            _find_variances(marginals, k, n_gaps, work, within)
            for j in range(n_features):
                between = load(filled[k], j) - load(means, j)
                variance = fma(between, between, load(within, j))
                store(variances, j, fma(share, variance, load(variances, j)))
    write_table(means, fills.values[start:stop])
    write_table(variances, fills.variances[start:stop])


@kernel
def _gap_pass(
    slab: Slab,
    rows: Strips,
    weights: Array,
    marginals: Marginals,
    origins: Array,
    kind: int,
    tile_strips: int,
    scratch: tuple[_Work, Claims, Array, Array],
    sums: tuple[Array, Sums, Array],
    outputs: Outputs,
    fills: Fills,
) -> None:
    work, claims, panels, tile = thread_part(scratch, slab.thread)
    components = marginals.components
    (n_components, n_features), lanes = components.means.shape, weights.shape[1]
    objectives, moments, corrections = sums[0], sums[1], sums[2][slab.number]
    claims.lengths[:n_components].fill(0)
    clear(work.masses, n_components)
    n_gaps, objective = 0, 0.0
    for s in range(slab.start, slab.stop):
        slot = (slab.stop - 1 - s) % tile_strips
        strip, filled = rows.packed[fetch(rows, s, 0, slab)], tile[slot * n_components :]
        if s == slab.start or _gaps_differ(strip, n_features, work):
            _add_corrections(marginals, n_gaps, work, corrections)
            n_gaps = _list_gaps(strip, n_features, work)
            _factor_gaps(marginals, n_gaps, work)
        for k in range(n_components):
            store(work.scores, k, _fill_and_score(strip, marginals, k, n_gaps, work, filled[k]))

        if len(weights) == 0:
            best = write_outputs(
                work.scores, components, work.live, work.vectors[0], s * lanes, outputs
            )
            if any_lane(best == -np.inf):
                objective = -np.inf
            if len(fills.values):
                n_live, scale, _ = softmax(work.scores, components.cutoffs, work.live)
                normalise(work.scores, n_components, work.live[:n_live], scale)
                _impute(marginals, n_gaps, work, filled, s * lanes, fills)
            continue

        clear(work.scores, n_components if marginals.is_even else 0)
        n_live, scale, evidence = softmax(work.scores, components.cutoffs, work.live)
        weight = load(weights, s)
        objective += total(weight * (evidence + components.offset))
        for index in range(n_live):
            k = int(np.intp(work.live[index]))
            place = (slot * n_components + k) * tile.shape[1] * PARTS
            which = _precision_of(marginals, k)
            claim(work.scores, work.live[index : index + 1], weight * scale, place, claims)
            share = load(work.scores, k) * weight * scale
            store(work.masses, which, load(work.masses, which) + share)
        if slot == 0:
            add_moments(tile, claims, origins, kind, panels, moments, slab.number)
    _add_corrections(marginals, n_gaps, work, corrections)
    objectives[slab.number] = objective


def gap_pass(
    strips: Array | Batch,
    weights: Array,
    most_gaps: int,
    marginals: Marginals,
    origins: Array,
    kind: int,
    outputs: Outputs,
    fills: Fills,
) -> RawMoments:
    """As `mixture_pass`, in float64. With no `weights`, it writes a batch's outputs instead.

    The objective is then −∞ if some row has no finite score.
    """
    (n_components, n_features), n_factors = origins.shape, len(marginals.precisions)
    dtype, lanes, is_fit = weights.dtype, weights.shape[1], len(weights) > 0
    n_strips = -(-strips.n_rows // lanes) if isinstance(strips, Batch) else len(strips)
    is_diagonal = marginals.components.form == DIAGONAL
    n_listed, height = 0 if is_diagonal else most_gaps, whole_blocks(n_features + 1) + 1
    triangle, strip_bytes = at(n_listed, 0), lanes * dtype.itemsize
    if (n_factors + 2) * triangle * strip_bytes > _MOST_SCRATCH_BYTES:
        raise ValueError(
            f"A row with {most_gaps} gaps needs over 2 GiB for {n_factors} full covariances. Use "
            'covariance_type="diag", or MixtureOfPPCA, or drop the emptiest rows.'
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
    room = _Work(
        gaps=schedule.scratch((1 + n_features, lanes), dtype),
        missing=np.empty((schedule.n_threads, n_listed and n_listed + 16, lanes), np.uintp),
        factors=schedule.scratch((n_factors, triangle + 1, lanes), dtype),
        matrices=schedule.scratch((2, triangle + 1, lanes), dtype),
        vectors=schedule.scratch((4, height, lanes), dtype),
        masses=schedule.scratch((n_components, lanes), dtype),
        scores=schedule.scratch((n_components, lanes), dtype),
        live=schedule.scratch((n_components,), np.uintp),
    )
    filled = schedule.scratch((tile * n_components, height, lanes), dtype)
    filled[:, : tile * n_components, n_features] = 0  # it is added to, and must not be subnormal
    n_panels = height // BLOCK + 1 if kind >= PRODUCTS else 0
    panels = panel_room(schedule, (n_panels,), BLOCK, tile, dtype)
    scratch = room, Claims.room(schedule, n_components, tile, dtype), panels, filled
    sums = (
        schedule.accumulators(),
        moment_sums(schedule, n_components * is_fit, n_features, kind),
        schedule.accumulators(n_factors * is_fit, *corrections),
    )
    rows = as_strips(strips, dtype, schedule, 1)
    schedule.run(
        _gap_pass, rows, weights, marginals, origins, kind, tile, scratch, sums, outputs, fills
    )
    found = raw_moments(sums[0], sums[1], n_features, kind)
    lower = sums[2].sum(axis=0)[:, :n_features, :n_features]
    found.second[:] += lower[:, 0] if is_diagonal else lower + np.tril(lower, -1).mT
    return found
