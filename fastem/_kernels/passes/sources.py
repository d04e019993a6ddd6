"""The source pass: linear models for which no projection of a row is enough.

That is so for incomplete rows, and for mean field. Both work from what the observed features say of
the sources: a curvature J = AᵀΨ⁻¹A and a pull h = AᵀΨ⁻¹(x − mean).
"""

from typing import NamedTuple

import numpy as np

from fastem._kernels.micro import mean_field
from fastem._kernels.micro.batched_cholesky import at, either, factor, invert, solve
from fastem._kernels.micro.mean_field import Scratch, SourceMixtures
from fastem._kernels.micro.moments import ActiveLists, enlist, list_rooms, panel_room
from fastem._kernels.micro.products import clear, multiply, whole_quads
from fastem._kernels.micro.regression import (
    FILLED,
    SEEN,
    SQUARED,
    TILE_STRIPS,
    RowOutputs,
    Subspaces,
    add_cross,
    by_feature,
    lay_columns,
    misfit,
    report,
)
from fastem._kernels.micro.softmax import softmax
from fastem._kernels.micro.strips import Strips, View, as_strips, count_strips, fetch
from fastem._kernels.runtime.compiler import inlined, kernel, micro_kernel
from fastem._kernels.runtime.processor import PARTS, QUAD
from fastem._kernels.runtime.scratch import Room, add_slabs, part_of, vectors
from fastem._kernels.runtime.simd import fill, fma, load, store, total, where
from fastem._kernels.runtime.threads import SLAB_WORK, Schedule, Slab
from fastem._typing import Array, Buffer, Vector


class Priors(NamedTuple):
    """C × K Gaussian states of the sources, subspace by subspace."""

    constants: Array  # (states,): log weight + ½ log det precision
    means: Array  # (states, q)
    precisions: Array  # (states, lower triangle)
    cutoffs: Array  # (states,)
    groups: Array  # (states, G): the entries of `Findings.responsibilities` that each adds to


class SourceSums(NamedTuple):
    """The *columns* are w [1, E s, E s sᵀ as a lower triangle]; w includes the responsibility."""

    objective: float
    states: Array  # each one's columns, about its own mean
    squares: Array  # (C, D): Σ w z², where z is x − mean, or 0 if x is missing
    cross: Array  # (C, D, 1 + q): Σ z × the first columns
    columns: Array  # (C, D, columns): over the rows that have each feature; (C, 1, …) if all do


class _Work(NamedTuple):
    """Some arrays hold two things, since each array makes calls of a micro-kernel dearer."""

    features: Buffer  # (2, D)
    pulls: Buffer  # (C, q): h
    curvatures: Buffer  # (C, J as a lower triangle and the noise's log normaliser)
    matrices: Buffer  # (2, a lower triangle), of one state's posterior
    vectors: Buffer  # (2, q), likewise
    columns: Buffer  # (2, columns)
    scores: Buffer
    totals: (
        Buffer  # of the responsibilities, for each subspace or each entry of the responsibilities
    )
    live: Buffer  # with a spare place at the end


_CENTRED, _IS_SEEN = range(2)  # of `features`
_FACTOR, _COVARIANCE = range(2)  # of `matrices`
_MEAN, _SHIFT = range(2)  # of `vectors`. The shift is from the prior's mean.
_OF_SUBSPACE, _OF_STATE = range(2)  # of `columns`


@micro_kernel
def _observe(strip: Array, subspaces: Subspaces, c: int, outers: Array, work: _Work) -> None:
    """Find h, and J unless `outers` is empty."""
    mean = subspaces.means[c]
    for j in range(len(mean)):
        x = load(strip, j)
        store(work.features[_CENTRED], j, where(x == x, x - mean[j], 0))
        store(work.features[_IS_SEEN], j, where(x == x, fill(x, 1), 0))
    multiply(work.features[_CENTRED], subspaces.gains[c], work.pulls[c])
    multiply(work.features[_IS_SEEN], outers, work.curvatures[c])


@inlined
def _log_likelihood(
    strip: Array, subspaces: Subspaces, c: int, n_sources: int, work: _Work
) -> Vector:
    """log p(x | s) at the posterior mean."""
    normaliser = load(work.curvatures[c], at(n_sources, 0))
    return fma(misfit(strip, subspaces, c, work.vectors[_MEAN]), -0.5, normaliser)


@micro_kernel
def _condition(priors: Priors, c: int, k: int, work: _Work) -> Vector:
    """Find state k's posterior mean and factor its precision. Return its score less log p(x|s)."""
    prior_mean, precision, curvature = priors.means[k], priors.precisions[k], work.curvatures[c]
    n_sources, matrix, shift = len(prior_mean), work.matrices[_FACTOR], work.vectors[_SHIFT]
    for entry in range(len(precision)):
        store(matrix, entry, load(curvature, entry) + precision[entry])
    for i in range(n_sources):
        pull = load(work.pulls[c], i)
        for j in range(n_sources):
            pull = fma(either(curvature, i, j), -prior_mean[j], pull)
        store(shift, i, pull)
    found = priors.constants[k] - factor(matrix, n_sources)
    solve(matrix, n_sources, shift)
    for i in range(n_sources):
        row = load(shift, i) * (0.5 * precision[at(i, i)])
        for j in range(i):
            row = fma(load(shift, j), precision[at(i, j)], row)
        found -= row * load(shift, i)
        store(work.vectors[_MEAN], i, load(shift, i) + prior_mean[i])
    return found


@micro_kernel
def _add_columns(
    weight: Vector, mean: Array, n_sources: int, spread: Array, columns: Array
) -> None:
    """Add w [1, mean, mean meanᵀ + spread]. An empty `spread` counts as zero."""
    store(columns, 0, load(columns, 0) + weight)
    products = columns[1 + n_sources :]
    for i in range(n_sources):
        weighted = weight * load(mean, i)
        store(columns, 1 + i, load(columns, 1 + i) + weighted)
        for j in range(i + 1):
            entry = fma(weighted, load(mean, j), load(products, at(i, j)))
            if len(spread):
                entry = fma(weight, load(spread, at(i, j)), entry)
            store(products, at(i, j), entry)


@micro_kernel
def _add_state(priors: Priors, c: int, k: int, weight: Vector, work: _Work, sums: Array) -> None:
    n_sources, spread = priors.means.shape[1], work.matrices[_COVARIANCE]
    about_prior = work.columns[_OF_STATE]
    _condition(priors, c, k, work)  # again, since keeping every state's could take much room
    invert(work.matrices[_FACTOR], n_sources, spread)
    _add_columns(weight, work.vectors[_MEAN], n_sources, spread, work.columns[_OF_SUBSPACE])
    clear(about_prior, len(sums))
    _add_columns(weight, work.vectors[_SHIFT], n_sources, spread, about_prior)
    for entry in range(len(sums)):
        sums[entry] += total(load(about_prior, entry))


@micro_kernel
def _enter(c: int, place: int, work: _Work, active: ActiveLists, panels: Array) -> None:
    """List the strip at `place`, with its columns, for subspace c's regression."""
    lay_columns(work.columns[_OF_SUBSPACE], work.columns.shape[1], active, c, panels)
    store(work.totals, c, load(work.columns[_OF_SUBSPACE], 0))
    work.live[-1] = c
    enlist(work.totals, work.live[-1:], fill(work.totals, 1), place, active)


@micro_kernel
def _report_states(
    priors: Priors, n_each: int, n_live: int, scale: Vector, work: _Work, out: RowOutputs
) -> None:
    """Leave the outputs in `work.columns[_OF_SUBSPACE]` and `work.totals`."""
    n_sources, sources = priors.means.shape[1], work.columns[_OF_SUBSPACE]
    clear(sources, n_sources)
    clear(work.totals, out.responsibilities.shape[1])
    for k in work.live[:n_live]:
        responsibility = load(work.scores, k) * scale
        for entry in priors.groups[k]:
            store(work.totals, entry, load(work.totals, entry) + responsibility)
        if len(out.sources):
            _condition(priors, np.intp(k) // n_each, np.intp(k), work)
            for i in range(n_sources):
                store(
                    sources, i, fma(responsibility, load(work.vectors[_MEAN], i), load(sources, i))
                )


@kernel
def _source_pass(
    slab: Slab,
    rows: Strips,
    weights: Array,
    subspaces: Subspaces,
    outers: Array,
    has_missing: bool,
    priors: Priors | None,
    mixtures: SourceMixtures | None,
    scratch: tuple[_Work, Scratch, ActiveLists, Array],
    sums: tuple[Array, ...],
    out: RowOutputs,
) -> None:
    work, of_mean_field, active, panels = part_of(scratch, slab.thread)
    objectives, of_states, squares, cross, of_features = part_of(sums, slab.number)
    strips, is_fit, objective = rows.packed, len(weights) > 0, 0.0
    columns, means, spare = work.columns[_OF_SUBSPACE], work.vectors[_MEAN], work.vectors[_SHIFT]
    n_subspaces = len(subspaces.means)
    n_sources = out.sources.shape[1]
    n_columns = work.columns.shape[1]
    for s in range(slab.start, slab.stop):
        slot = (slab.stop - 1 - s) & (TILE_STRIPS - 1) if is_fit else 0
        strip_number = fetch(rows, s, slot, slab)
        strip, place = strips[strip_number], strip_number * strips.shape[1] * PARTS
        is_new = has_missing or s == slab.start
        for c in range(n_subspaces):
            _observe(strip, subspaces, c, outers[c] if is_new else outers[c, :0], work)
        weight = load(weights, s) if is_fit else fill(strip, 0)
        evidence = fill(strip, 0)

        if priors is not None:
            n_each = len(priors.means) // n_subspaces
            for k in range(len(priors.means)):
                c = k // n_each
                found = _condition(priors, c, k, work)
                store(work.scores, k, found + _log_likelihood(strip, subspaces, c, n_sources, work))
            n_live, scale, evidence = softmax(work.scores, priors.cutoffs, work.live, None)
            if not is_fit:
                _report_states(priors, n_each, n_live, scale, work, out)
                report(evidence, columns, work.totals, spare, s, out)
                continue
            clear(columns, n_columns)
            for index in range(n_live):
                k = int(np.intp(work.live[index]))
                c, responsibility = k // n_each, load(work.scores, k) * scale * weight
                _add_state(priors, c, k, responsibility, work, of_states[k])
                if index == n_live - 1 or np.intp(work.live[index + 1]) // n_each != c:
                    _enter(c, place, work, active, panels)
                    clear(columns, n_columns)

        if mixtures is not None:
            if is_new:
                mean_field.prepare(work.curvatures[0], mixtures, of_mean_field)
            evidence = mean_field.infer(work.pulls[0], mixtures, of_mean_field, means)
            evidence += _log_likelihood(strip, subspaces, 0, n_sources, work)
            if not is_fit:
                responsibilities = of_mean_field.tables[mean_field.RESPONSIBILITIES]
                report(evidence, means, responsibilities, spare, s, out)
                continue
            mean_field.add_state_moments(weight, mixtures, of_mean_field, of_states)
            clear(columns, n_columns)
            _add_columns(weight, means, n_sources, of_mean_field.root[:0], columns)
            if has_missing or s == slab.stop - 1:
                mean_field.add_covariance(of_mean_field, n_sources, columns[1 + n_sources :])
            _enter(0, place, work, active, panels)

        objective += total(weight * evidence)
        for c in range(n_subspaces if slot == 0 else 0):
            places, mean = active.places[c, : active.lengths[c]], subspaces.means[c]
            add_cross(strips, places, mean, SQUARED, panels[c], squares[c], 0)
            add_cross(strips, places, mean, FILLED, panels[c], cross[c], 0)
            add_cross(strips, places, mean, SEEN, panels[c], of_features[c], 0)
            active.lengths[c] = 0
    objectives[0] = objective


def source_pass(
    strips: Array | View,
    weights: Array,
    subspaces: Subspaces,
    outers: Array,
    has_missing: bool,
    sources: Priors | SourceMixtures,
    out: RowOutputs,
) -> SourceSums | None:
    """The sums for rows that have `weights` (strips, lanes). With none, a view's outputs.

    The subspaces' `gains` are Ψ⁻¹A, and their `loadings` Aᵀ. `outers` is (C, D, …) `in_quads`:
    each feature's term of J as a lower triangle, and then of the noise's log normaliser.
    """
    (n_subspaces, n_features), n_sources = subspaces.means.shape, out.sources.shape[1]
    dtype, lanes, is_fit = weights.dtype, weights.shape[1], len(weights) > 0
    n_strips = count_strips(strips, dtype)
    n_products, n_quads = at(n_sources, 0), whole_quads(n_features) // QUAD
    n_columns, is_exact = 1 + n_sources + n_products, isinstance(sources, Priors)
    states = (len(sources.means), n_columns) if is_exact else (sources.means.size, 3)
    crosses = (
        (n_quads, PARTS),
        (n_quads, whole_quads(1 + n_sources)),
        (n_quads if has_missing else 1, whole_quads(n_columns)),
    )
    size = states[0] * states[1] + n_subspaces * QUAD * sum(a * b for a, b in crosses)
    work = n_strips * lanes * (2 * size + states[0] * (200 + is_exact * n_sources * n_features))
    if not has_missing:  # each slab finds J, which must be a small part of its work
        work = min(work, n_strips / n_sources * SLAB_WORK / 2)
    schedule = Schedule(n_strips, work, 8 * size * is_fit or 1, 8 * n_strips * lanes * n_features)

    tile, width = TILE_STRIPS if is_fit else 1, whole_quads(n_columns)
    scratch = (
        _Work(
            features=vectors(2, n_features),
            pulls=vectors(n_subspaces, whole_quads(n_sources)),
            curvatures=vectors(n_subspaces, whole_quads(n_products + 1)),
            matrices=vectors(2, n_products),
            vectors=vectors(2, n_sources),
            columns=vectors(2, width),
            scores=vectors(states[0]),
            totals=vectors(max(n_subspaces, out.responsibilities.shape[1])),
            live=Room((states[0] + 1,), np.uintp),
        ),
        mean_field.rooms(*((1, 1) if is_exact else sources.means.shape)),
        list_rooms(n_subspaces, tile, dtype),
        panel_room((n_subspaces, width // PARTS), PARTS, tile, dtype),
    )
    sums = schedule.accumulators(
        (
            Room((1,)),
            Room((states[0] * is_fit, states[1])),
            *(Room((n_subspaces * is_fit, *shape, QUAD)) for shape in crosses),
        )
    )
    inputs = as_strips(strips, dtype, schedule, tile), weights, subspaces, outers, has_missing
    kinds = (sources, None) if is_exact else (None, sources)
    work_arrays = schedule.lasting_scratch(_source_pass, scratch)
    schedule.run(_source_pass, *inputs, *kinds, work_arrays, sums, out)
    if not is_fit:
        return None
    objective, of_states, squares, cross, of_features = add_slabs(sums)
    return SourceSums(
        float(objective[0]),
        of_states,
        by_feature(squares, n_features, 1)[..., 0],
        by_feature(cross, n_features, 1 + n_sources),
        by_feature(of_features, n_features if has_missing else 1, n_columns),
    )
