"""The subspace pass: C subspaces with K Gaussian states each, at O(Dq + Kq²) a row for each.

With the noise whitened and the mixing matrix written Q R, a row is y = Qᵀ(x − mean) and a residual
that no state explains. What is left is the mixture pass on y.
"""

from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.accumulators import collect_moments, moment_rooms
from fastem._kernels.micro.moments import (
    PRODUCTS,
    SQUARES,
    ActiveLists,
    Sums,
    add_products,
    add_squares,
    enlist,
    list_rooms,
    panel_room,
)
from fastem._kernels.micro.products import add_quad, clear, product, whole_quads
from fastem._kernels.micro.regression import (
    CENTRED,
    TILE_STRIPS,
    RowOutputs,
    Subspaces,
    add_cross,
    by_feature,
    lay_columns,
    misfit,
    report,
)
from fastem._kernels.micro.scores import GaussianTables, prefetch_offset, score_triangular, select
from fastem._kernels.micro.shortlists import Shortlists, count_listed, listed_at, note_strip
from fastem._kernels.micro.softmax import softmax
from fastem._kernels.micro.stages import RawSums
from fastem._kernels.micro.strips import Strips, View, as_strips, count_strips, fetch
from fastem._kernels.runtime.compiler import inlined, kernel, micro_kernel
from fastem._kernels.runtime.processor import PARTS, QUAD, REGISTER_BYTES
from fastem._kernels.runtime.scratch import Room, add_slabs, part_of, vectors
from fastem._kernels.runtime.simd import any_lane, fill, fma, load, maximum, prefetch, store, total
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array, Buffer, Vector


class States(NamedTuple):
    """C × K of them, subspace by subspace."""

    densities: GaussianTables  # of y, with no offset
    gains: Array  # (states, q, q) `in_quads`: the sources' mean is offset + gainᵀ y
    offsets: Array  # (states, q in whole quads)
    groups: Array  # (states, G): the entries of `Findings.responsibilities` that each adds to
    # If each subspace has one state, then after each of these runs of features but the last, a row
    # is at least ‖z‖² − ‖screenᵀ y‖² from it, where z and y are summed over the features so far.
    stages: Array  # from 0 to D
    screens: Array  # (C, stages − 2, q, q) `in_quads`


class _Work(NamedTuple):
    ys: Buffer  # (tile × C, q in whole quads, lanes)
    spare: Buffer
    sources: Buffer  # (q in whole quads, lanes): the posterior mean, times the weight in a fit
    scores: Buffer
    live: Buffer  # with a spare place at the end
    totals: Buffer  # of responsibilities: for each subspace, or each column of the output
    by_state: ActiveLists
    by_subspace: ActiveLists
    product_panels: Buffer
    source_panels: Buffer


class SubspaceSums(NamedTuple):
    states: RawSums  # of y about each state's mean
    linear: Array  # (C, D): Σ w z, where z = x − mean and w includes the responsibility
    squares: Array  # (C, D): Σ w z²
    cross: Array  # (C, D, q): Σ w z E[s]ᵀ


@inlined
def _project(
    strip: Array, subspaces: Subspaces, states: States, c: int, reach: Vector, y: Array, ahead: int
) -> Vector:
    """Write y, and return the squared residual: by subtraction, if there are no `loadings`.

    A distance only grows as features are added. So it is given as infinite as soon as the features
    so far put every row beyond its `reach`.
    """
    gains, screens = subspaces.gains[c], states.screens[c]
    norm = fill(strip, 0)
    clear(y, len(gains) * QUAD)
    for stage in range(len(screens) + 1):
        start, stop = states.stages[stage], states.stages[stage + 1]
        part = strip[start:]
        mean = subspaces.means[c, start:]
        precisions = subspaces.precisions[c, start:]
        found = product(part, gains[0, start:stop], mean, precisions, ahead)
        norm += found[4]
        add_quad(y, 0, found)
        for b in range(1, len(gains)):
            fetching = prefetch_offset(ahead, b) if ahead else 0
            add_quad(y, b, product(part, gains[b, start:stop], mean, None, fetching))
        if stage < len(screens):
            least = norm * (1 - 1e-6)  # far more than rounding could be out
            for b in range(len(gains)):
                e0, e1, e2, e3, _ = product(y, screens[stage, b], None, None, None)
                least -= fma(e3, e3, fma(e2, e2, fma(e1, e1, e0 * e0)))
            if not any_lane(least <= reach):
                return fill(strip, np.inf)
    if len(subspaces.loadings):
        return misfit(strip, subspaces, c, y)
    for i in range(len(gains) * QUAD):
        norm -= load(y, i) * load(y, i)
    return norm


@inlined
def _score(
    strip: Array,
    subspaces: Subspaces,
    states: States,
    favourite: int,
    ys: Array,
    spare: Array,
    scores: Array,
    ahead: int,
    listed: Array | None,
) -> int:
    """Write each subspace's y and every state's score. Return the state that suits the last row.

    Only subspaces of one state each are ever `listed`, and then the result is a place in that list.
    """
    constants, cutoffs = states.densities.constants, states.densities.cutoffs
    n_subspaces, best, winner, winning = len(subspaces.means), fill(strip, -np.inf), 0, -np.inf
    n_each = len(constants) // n_subspaces
    n_listed = count_listed(listed, n_subspaces)
    for turn in range(n_listed):
        index = (favourite // n_each + turn) % n_listed
        c = listed_at(listed, index)
        start, stop = c * n_each, (c + 1) * n_each
        reach = 2 * ((constants[start] - cutoffs[start]) - best)
        fetching = (
            prefetch_offset(ahead, turn * len(subspaces.gains[0])) if ahead and turn < PARTS else 0
        )
        residual = _project(strip, subspaces, states, c, reach, ys[c], fetching)
        if not any_lane(residual < np.inf):
            for k in range(start, stop):
                store(scores, k, fill(scores, -np.inf))
            continue
        own = select(states.densities, start, stop)
        score_triangular(ys[c], own, favourite % n_each, spare, scores[start:], 0, None)
        for k in range(start, stop):
            score = fma(residual, -0.5, load(scores, k))
            store(scores, k, score)
            best = maximum(score, best)
            if scores[k, -1] > winning:
                winner, winning = index * n_each + k - start, scores[k, -1]
    return winner


@micro_kernel
def _add_sources(
    y: Array, states: States, odds: Array, live: Array, scale: Vector, sources: Array
) -> Vector:
    """Add these states' posterior means, each times its responsibility. Return the sum of those."""
    mass = fill(y, 0)
    for index in range(len(live)):
        k = live[index]
        responsibility, offsets = load(odds, k) * scale, states.offsets[k]
        mass += responsibility
        for b in range(len(offsets) // QUAD):
            s0, s1, s2, s3, _ = product(y, states.gains[k, b], None, None, None)
            i = b * QUAD
            store(sources, i, fma(responsibility, s0 + offsets[i], load(sources, i)))
            store(sources, i + 1, fma(responsibility, s1 + offsets[i + 1], load(sources, i + 1)))
            store(sources, i + 2, fma(responsibility, s2 + offsets[i + 2], load(sources, i + 2)))
            store(sources, i + 3, fma(responsibility, s3 + offsets[i + 3], load(sources, i + 3)))
    return mass


@kernel
def _subspace_pass(
    slab: Slab,
    rows: Strips,
    weights: Array,
    subspaces: Subspaces,
    states: States,
    scratch: _Work,
    sums: tuple[Array, Sums, Sums, Array],
    out: RowOutputs,
    shortlists: Shortlists | None,
) -> None:
    work, strips, densities = part_of(scratch, slab.thread), rows.packed, states.densities
    ys, spare, sources, scores, live, totals, by_state, by_subspace = work[:8]
    only = live[-1:]
    objectives, of_states, of_features, cross = part_of(sums, slab.number)
    n_subspaces, n_padded = len(subspaces.means), ys.shape[1]
    n_each, is_fit = len(densities.means) // n_subspaces, len(weights) > 0
    objective, favourite, ahead = 0.0, 0, 0 if rows.unpacked.n_rows else strips.strides[0]
    for s in range(slab.start, slab.stop):
        slot = (slab.stop - 1 - s) & (TILE_STRIPS - 1) if is_fit else 0
        at = fetch(rows, s, slot, slab)
        for part in range(PARTS):
            prefetch(weights, (s * PARTS + part) * REGISTER_BYTES)
        own = ys[slot * n_subspaces :]
        strip = strips[at]
        if shortlists is None:
            favourite = _score(strip, subspaces, states, favourite, own, spare, scores, ahead, None)
            n_live, scale, evidence = softmax(scores, densities.cutoffs, live, None)
        else:
            length = shortlists.lengths[s]
            listed = shortlists.lists[s, :length] if length > 0 else shortlists.everyone
            favourite = _score(
                strip, subspaces, states, favourite, own, spare, scores, ahead, listed
            )
            n_live, scale, evidence = softmax(scores, densities.cutoffs, live, listed)
            note_strip(shortlists, s, scores, live[:n_live], scale)
        if is_fit:
            objective += total(load(weights, s) * evidence)
            scale *= load(weights, s)

        stop = 0
        for c in range(n_subspaces if is_fit or len(out.sources) else 0):
            start, place = stop, slot * n_subspaces + c
            while stop < n_live and np.intp(live[stop]) < (c + 1) * n_each:
                stop += 1
            if start == stop and (is_fit or c > 0):
                continue
            clear(sources, n_padded if is_fit or c == 0 else 0)
            store(
                totals, c, _add_sources(ys[place], states, scores, live[start:stop], scale, sources)
            )
            if is_fit:
                enlist(scores, live[start:stop], scale, place * n_padded * PARTS, by_state)
                lay_columns(sources, n_padded, by_subspace, c, work.source_panels)
                only[0] = c
                enlist(totals, only, fill(totals, 1), at * strips.shape[1] * PARTS, by_subspace)

        if not is_fit:
            clear(totals, out.responsibilities.shape[1])
            for k in live[:n_live]:
                for entry in states.groups[k]:
                    store(totals, entry, fma(load(scores, k), scale, load(totals, entry)))
            report(evidence, sources, totals, spare, s, out)
        elif slot == 0:
            for c in range(n_subspaces):
                places, mean = by_subspace.places[c, : by_subspace.lengths[c]], subspaces.means[c]
                if len(places):
                    add_cross(
                        strips,
                        places,
                        mean,
                        CENTRED,
                        work.source_panels[c],
                        cross[c],
                        ahead * TILE_STRIPS,
                    )
            add_squares(strips, subspaces.means, (by_subspace, work.product_panels), of_features)
            add_products(ys, densities.means, (by_state, work.product_panels), of_states)
    objectives[0] = objective


def subspace_pass(
    strips: Array | View,
    weights: Array,
    subspaces: Subspaces,
    states: States,
    out: RowOutputs,
    shortlists: Shortlists | None = None,
) -> SubspaceSums | None:
    """The sums for rows that have `weights` (strips, lanes). With none, a view's outputs.

    The subspaces' `gains` are Q over the noise's deviation, and their `loadings` Q times it.
    """
    n_subspaces, n_features = subspaces.means.shape
    n_states, n_sources = states.densities.means.shape
    dtype, lanes, is_fit = weights.dtype, weights.shape[1], len(weights) > 0
    n_strips = count_strips(strips, dtype)
    padded, width = whole_quads(n_sources), whole_quads(n_features)
    n_products = padded * (padded + QUAD) // 2
    size = n_subspaces * width * (padded + 2) + n_states * (n_products + padded)
    work = n_strips * lanes * (2 * size + 60 * n_states)
    schedule = Schedule(n_strips, work, 8 * size * is_fit or 1, 8 * n_strips * lanes * n_features)

    tile = TILE_STRIPS if is_fit else 1
    scratch = _Work(
        ys=vectors(tile * n_subspaces, padded),
        spare=vectors(padded),
        sources=vectors(padded),
        scores=vectors(n_states),
        live=Room((n_states + 1,), np.uintp),
        totals=vectors(max(n_subspaces, out.responsibilities.shape[1])),
        by_state=list_rooms(n_states, tile, dtype),
        by_subspace=list_rooms(n_subspaces, tile, dtype),
        product_panels=panel_room((padded // QUAD + 1,), QUAD, tile, dtype),
        source_panels=panel_room((n_subspaces, padded // PARTS), PARTS, tile, dtype),
    )
    sums = schedule.accumulators(
        (
            Room((1,)),
            moment_rooms(n_states * is_fit, n_sources, PRODUCTS),
            moment_rooms(n_subspaces * is_fit, n_features, SQUARES),
            Room((n_subspaces * is_fit, width // QUAD, padded, QUAD)),
        )
    )
    rows = as_strips(strips, dtype, schedule, tile)
    work_arrays = schedule.lasting_scratch(_subspace_pass, scratch)
    schedule.run(
        _subspace_pass, rows, weights, subspaces, states, work_arrays, sums, out, shortlists
    )
    if not is_fit:
        return None
    objective, of_states, of_features, cross = add_slabs(sums)
    linear, squares = collect_moments(n_features, SQUARES, 0, of_features).values
    found = collect_moments(n_sources, PRODUCTS, float(objective[0]), of_states)
    return SubspaceSums(found, linear, squares, by_feature(cross, n_features, n_sources))
