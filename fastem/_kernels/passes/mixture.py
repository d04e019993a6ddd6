"""The fused pass: scores, responsibilities and weighted moments, one tile of rows at a time."""

from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.moments import (
    DISTANCES,
    POOLED_PRODUCTS,
    PRODUCTS,
    SQUARES,
    ActiveLists,
    Sums,
    add_distances,
    add_moments,
    enlist,
    panel_room,
    quad_layout,
)
from fastem._kernels.micro.scores import DIAGONAL, ISOTROPIC, GaussianTables, score, spare_rows
from fastem._kernels.micro.softmax import exponentiate, log_sum_exp, normaliser
from fastem._kernels.micro.strips import Strips, View, as_strips, fetch, no_rows, read_strip
from fastem._kernels.runtime.compiler import inlined, kernel, micro_kernel
from fastem._kernels.runtime.processor import HAS_32_REGISTERS, PARTS, QUAD
from fastem._kernels.runtime.simd import any_lane, fill, load, maximum, store, total, where
from fastem._kernels.runtime.threads import Schedule, Slab, part_of
from fastem._typing import Array


@inlined
def _tile_strips(kind: int) -> int:
    """A long tile spreads the cost of summing across lanes; a short one stays near the core."""
    return (64 if kind < PRODUCTS or not HAS_32_REGISTERS else 32) // PARTS


Shares = GaussianTables | View | Array


class RawMoments(NamedTuple):
    objective: float  # Σ w logsumexp(scores)
    counts: Array  # (K,)
    first: Array  # (K, D)
    second: Array  # (K, D, D) products, (1, D, D) pooled ones, or (K, D) with distances first


@micro_kernel
def _read_shares(table: View, s: int, shares: Array, live: Array) -> int:
    read_strip(table, s * shares.shape[1], shares)
    n_live = 0
    for k in range(table.n_features):
        live[n_live] = k
        n_live += any_lane(load(shares, k) > 0)
    return n_live


@kernel
def _mixture_pass(
    slab: Slab,
    rows: Strips,
    weights: Array,
    labels: Array,
    table: View,
    components: GaussianTables,
    origins: Array,
    kind: int,
    scratch: tuple[Array, Array, Array, ActiveLists, Array],
    objectives: Array,
    sums: Sums,
) -> None:
    spare, scores, live, active, panels = part_of(scratch, slab.thread)
    strips, favourite, objective = rows.packed, 0, 0.0
    n_pooled, bests, masses = 0, fill(scores, 0), fill(scores, 1)
    active.lengths[: len(origins)].fill(0)
    for s in range(slab.start, slab.stop):
        slot = (slab.stop - 1 - s) & (_tile_strips(kind) - 1)
        at = fetch(rows, s, slot, slab)
        if table.n_rows:
            n_live = _read_shares(table, s, scores, live)
            best, mass = fill(scores, 0), fill(scores, 1)
        else:
            if len(labels):
                for k in range(len(origins)):
                    store(scores, k, where(load(labels, s) == k, fill(scores, 0), -np.inf))
            else:
                ahead = 0 if rows.unpacked.n_rows else strips.strides[0]
                favourite = score(strips[at], components, favourite, spare, scores, ahead)
            n_live, best, mass = exponentiate(scores, components.cutoffs, live)
        weight = load(weights, s)
        # Strips with the same weights share one logarithm, of the product of their masses.
        n_pooled, bests, masses = n_pooled + 1, bests + best, masses * maximum(mass, 1)
        if slot == 0 or any_lane(load(weights, s + 1) != weight) or any_lane(masses > 1e28):
            objective += total(weight * log_sum_exp(bests, masses))
            objective += n_pooled * components.offset * total(weight)
            n_pooled, bests, masses = 0, fill(scores, 0), fill(scores, 1)
        scale = weight * normaliser(mass)
        enlist(scores, live[:n_live], scale, at * strips.shape[1] * PARTS, active)
        if kind == DISTANCES and components.form == ISOTROPIC:
            add_distances(scores, live[:n_live], scale, spare, sums.second[slab.number])
        if slot == 0:
            add_moments(strips, active, origins, kind, panels, sums, slab.number)
    objectives[slab.number] = objective


def mixture_pass(
    strips: Array | View, weights: Array, source: Shares, origins: Array, kind: int
) -> RawMoments:
    """Each component's moments of one `kind` about its row of `origins` (K, D).

    `strips` is (strips, D, lanes), or a batch to read them from, and `weights` (strips, lanes).
    Responsibilities come from `source`: components to score, labels laid out like the weights,
    or a table of them (N, K) in the order of the strips.
    """
    n_strips, lanes = weights.shape
    (n_components, n_features), dtype = origins.shape, weights.dtype
    labels = source if isinstance(source, np.ndarray) else weights[:0]
    table = source if isinstance(source, View) else no_rows(dtype)
    if isinstance(source, GaussianTables):
        components = source
    else:  # only the cutoffs are read
        cutoffs = np.full(n_components, -1, dtype)
        components = GaussianTables(
            DIAGONAL, 0.0, cutoffs, origins, origins[None], origins[0], cutoffs
        )

    n_panels = 0 if kind < PRODUCTS else -(-n_features // QUAD) + 1
    n_seconds = 1 if kind == POOLED_PRODUCTS else n_components
    second_size = _second_size(n_features, kind)
    work = n_strips * lanes * n_components * (2 * second_size + 60)
    sums_size = n_components * n_features + n_seconds * second_size
    schedule = Schedule(n_strips, work, 8 * sums_size, weights.nbytes * n_features)

    tile = _tile_strips(kind)
    scratch = (
        schedule.scratch((spare_rows(components), lanes), dtype),
        schedule.scratch((n_components, lanes), dtype),
        schedule.scratch((n_components,), np.uintp),
        ActiveLists.room(schedule, n_components, tile, dtype),
        panel_room(schedule, (n_panels,), QUAD, tile, dtype),
    )
    sums = moment_sums(schedule, n_components, n_features, kind)
    objectives = np.empty(schedule.n_slabs)
    schedule.run(
        _mixture_pass,
        as_strips(strips, dtype, schedule, tile),
        weights,
        labels,
        table,
        components,
        origins,
        kind,
        scratch,
        objectives,
        sums,
    )
    return raw_moments(objectives, sums, n_features, kind)


def _second_size(n_features: int, kind: int) -> int:
    n_quads = -(-n_features // QUAD)
    return n_quads * QUAD if kind < PRODUCTS else n_quads * (n_quads + 1) // 2 * QUAD**2


def moment_sums(schedule: Schedule, n_components: int, n_features: int, kind: int) -> Sums:
    n_seconds = min(1, n_components) if kind == POOLED_PRODUCTS else n_components
    return Sums(
        schedule.accumulators(n_components),
        schedule.accumulators(n_components, _second_size(n_features, SQUARES)),
        schedule.accumulators(n_seconds, _second_size(n_features, kind)),
    )


def raw_moments(objectives: Array, sums: Sums, n_features: int, kind: int) -> RawMoments:
    second = sums.second.sum(axis=0)
    return RawMoments(
        float(objectives.sum()),
        sums.counts.sum(axis=0),
        sums.first.sum(axis=0)[:, :n_features],
        second[:, :n_features] if kind < PRODUCTS else second.take(quad_layout(n_features), 1),
    )
