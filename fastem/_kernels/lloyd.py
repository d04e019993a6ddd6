"""Lloyd's assignment step, with exact pruning.

Each strip remembers a margin for each centre: how much further that centre is, at least, than
the nearest one, for every row of the strip. Moving the centres can shrink a margin by no more
than they moved, so a centre is measured again only when its margin is used up.
"""

import math
from typing import NamedTuple

import numpy as np

from fastem._kernels.compiler import kernel, micro_kernel
from fastem._kernels.nearest import nearest, rounding_slack
from fastem._kernels.packing import MOVE_WORK, prefetch_next
from fastem._kernels.simd import any_lane, load, smallest, store, total
from fastem._kernels.threads import Schedule, Slab
from fastem._typing import Array


class Memory(NamedTuple):
    """What one pass leaves for the next."""

    labels: Array  # (strips, lanes), or −1 for a row that is in no cluster's sums yet
    errors: Array  # (strips, lanes): squared distance to the nearest centre
    margins: Array  # (strips, groups), or 0 where nothing is known
    grouping: int  # centre k shares the margin k >> grouping, which bounds memory for large K


class Moves(NamedTuple):
    inertia: float
    n_rows: int  # how many changed cluster
    counts: Array  # (K,): the weight that each cluster gained
    first: Array  # (K, D): the Σ w (x − origin) that it gained


@micro_kernel
def _spend_margins(labels: Array, margins: Array, grouping: int, drifts: Array, out: Array) -> int:
    """List in `out` the centres whose margin is used up, and return how many."""
    own_drift = drifts[0] * 0
    for lane in range(len(labels)):
        drift = drifts[np.intp(labels[lane])]
        own_drift = drift if drift > own_drift else own_drift
    n_candidates = 0
    for group in range(len(margins)):
        margins[group] -= drifts[group << grouping] + own_drift
    for k in range(len(drifts)):
        out[n_candidates] = k
        n_candidates += margins[k >> grouping] <= 0
    return n_candidates


@micro_kernel
def _renew_margins(
    candidates: Array, distances: Array, best: Array, slack: float, margins: Array, grouping: int
) -> None:
    """A gap between squared distances is least, as a gap between distances, in the furthest row."""
    furthest = -smallest(0 - load(best, 0))
    radius = math.sqrt(furthest) * (1 + 2 * slack)
    for index in range(len(candidates)):
        margins[candidates[index] >> grouping] = np.inf
    for index in range(len(candidates)):
        gap = smallest(load(distances, index) - load(best, 0))
        margin = (math.sqrt(furthest + gap) - radius) * 0.99  # spare for rounding as it is spent
        group = candidates[index] >> grouping
        margins[group] = margins[group] if margins[group] < margin else margin


@micro_kernel
def _transfer(strip: Array, lane: int, weight: float, k: int, origins: Array, sums: Array) -> None:
    origin, row = origins[k], sums[k]
    for j in range(len(origin)):
        row[j] += weight * (strip[j, lane] - origin[j])
    row[len(origin)] += weight


@kernel
def _lloyd_pass(
    slab: Slab,
    strips: Array,
    weights: Array,
    centres: Array,
    drifts: Array,
    origins: Array,
    memory: Memory,
    scratch: tuple[Array, ...],
    tallies: Array,
    sums: Array,
) -> None:
    candidates, distances = scratch[0][slab.thread], scratch[1][slab.thread]
    ranks, slack = scratch[2][slab.thread], rounding_slack(centres)
    inertia, n_moved = 0.0, 0
    for s in range(slab.start, slab.stop):
        prefetch_next(strips, s)
        labels, margins = memory.labels[s], memory.margins[s]
        listed = candidates[: _spend_margins(labels, margins, memory.grouping, drifts, candidates)]
        nearest(strips[s], centres, listed, distances, ranks)
        _renew_margins(listed, distances, ranks[1], slack, margins, memory.grouping)
        store(memory.errors, s, load(ranks, 1))
        inertia += total(load(weights, s) * load(ranks, 1))
        if not any_lane(load(ranks, 0) != load(labels, 0)):
            continue
        for lane in range(len(labels)):
            old, new = np.intp(labels[lane]), np.intp(ranks[0, lane])
            if old != new and weights[s, lane] > 0:
                n_moved += 1
                _transfer(strips[s], lane, weights[s, lane], new, origins, sums[slab.number])
                if old >= 0:
                    _transfer(strips[s], lane, -weights[s, lane], old, origins, sums[slab.number])
        store(labels, 0, load(ranks, 0))
    tallies[slab.number, 0], tallies[slab.number, 1] = inertia, n_moved


class LloydPass:
    """The pass over one set of strips for a fixed number of centres, with its scratch."""

    def __init__(self, strips: Array, weights: Array, n_centres: int, n_features: int) -> None:
        n_strips, _, lanes = strips.shape
        self._strips, self._weights = strips, weights
        work = n_strips * lanes * (n_centres * (n_features + 4) // 2 + n_features * MOVE_WORK)
        self._schedule = Schedule(n_strips, work, 8 * n_centres * (n_features + 1), strips.nbytes)
        self._scratch = (
            self._schedule.scratch((n_centres + 1,), np.uintp),
            self._schedule.scratch((n_centres, lanes), strips.dtype),
            self._schedule.scratch((3, lanes), strips.dtype),
        )
        self._sums = self._schedule.accumulators(n_centres, n_features + 1)
        self._tallies = np.empty((self._schedule.n_slabs, 2))
        # No more margins to a row than it has features, or 16.
        grouping = ((n_centres - 1) // (lanes * max(16, n_features))).bit_length()
        margins = np.zeros((n_strips, ((n_centres - 1) >> grouping) + 1), strips.dtype)
        self.memory = Memory(np.full_like(weights, -1), np.empty_like(weights), margins, grouping)

    def __call__(self, centres: Array, drifts: Array, origins: Array) -> Moves:
        """Reassign the rows. No centre is further than its drift from where it last was."""
        if size := self.memory.grouping and 1 << self.memory.grouping:
            largest = np.maximum.reduceat(drifts, np.arange(0, len(drifts), size))
            drifts = np.repeat(largest, size)[: len(drifts)]
        arguments = centres, drifts, origins, self.memory, self._scratch, self._tallies, self._sums
        self._schedule.run(_lloyd_pass, self._strips, self._weights, *arguments)
        inertia, n_rows = self._tallies.sum(axis=0)
        sums = self._sums.sum(axis=0)
        self._sums.fill(0)
        return Moves(float(inertia), int(n_rows), sums[:, -1], sums[:, :-1])
