"""Moving single rows between clusters, each among its few candidates, while that lowers inertia.

A row's pull on its own cluster's mean is allowed for, as in Hartigan (1975), "Clustering
Algorithms". So the optima are among Lloyd's, and are the better ones. The rest is fastem's own: a
row is looked at again only when its clusters have travelled far enough to put its margin in doubt.
"""

import math
from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.rows import (
    Rows,
    move_towards,
    prefetch_later,
    read_row,
    squared_distance,
)
from fastem._kernels.micro.strips import MOVE_WORK
from fastem._kernels.passes.clusters import joining_cost, length_of
from fastem._kernels.runtime.compiler import inlined, kernel
from fastem._kernels.runtime.scratch import Room
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array

N_CANDIDATES = 4
_ROUNDING = 1e-5  # a smaller part of a row's cost is no reason to move it


class Transfers(NamedTuple):
    """The state of the rows and of the clusters, which the kernels change in place."""

    weights: Array  # (N,), all positive
    candidates: Array  # (N, 4): a row's own cluster, its nearest rival, and two more
    due: Array  # (N,): the sum of the first two's `travels` at which to look at it again
    counts: Array  # (K,)
    means: Array  # (K, D), `padded`
    lengths: Array  # (K,), as `joining_cost` takes them
    travels: Array  # (K,): how far each centre has moved, summed over the sweeps
    effect: float  # the part of that travel by which a margin is taken to shrink
    pull: float  # the part of a row's pull on a mean that is allowed for


@inlined
def _judge(state: Transfers, i: int, squares: Array) -> bool:
    """Put row i's best rival second, and set when it is due. Say whether it should move there."""
    candidates = state.candidates[i]
    weight = state.weights[i]
    counts = state.counts
    lengths = state.lengths
    own, best, least = np.uintp(candidates[0]), np.uintp(1), math.inf
    pull = weight * state.pull
    for place in range(1, N_CANDIDATES):
        k = np.uintp(candidates[place])
        cost = joining_cost(counts[k], lengths[k], pull, 1.0, squares[place])
        best, least = np.uintp(place) if cost < least else best, min(cost, least)
    saving = 0.0
    if counts[own] > (1 + _ROUNDING) * weight:  # a cluster's last row stays
        saving = -(1 - _ROUNDING) * joining_cost(counts[own], lengths[own], -pull, 1.0, squares[0])
    rival = candidates[best]
    candidates[best], candidates[1] = candidates[1], rival
    margin = math.sqrt(max(least, 0.0) / pull) - math.sqrt(max(saving, 0.0) / pull)
    state.due[i] = state.travels[own] + state.travels[np.uintp(rival)] + abs(margin) / state.effect
    return margin < 0


@inlined
def _wants_to_move(rows: Rows, state: Transfers, i: int, row: Array, squares: Array) -> bool:
    read_row(rows, i, row)
    for place in range(N_CANDIDATES):
        squares[place] = squared_distance(row, state.means[np.uintp(state.candidates[i, place])])
    return _judge(state, i, squares)


@kernel
def _review(
    slab: Slab,
    rows: Rows,
    state: Transfers,
    scratch: tuple[Array, Array],
    listed: Array,
    runs: Array,
) -> None:
    """List the slab's rows that are due, and keep those that would move if nothing else did."""
    row, squares, travels = scratch[0][slab.thread, 0], scratch[1][slab.thread], state.travels
    n_due = n_kept = np.uintp(slab.start)
    for i in range(np.uintp(slab.start), np.uintp(slab.stop)):
        own, rival = np.uintp(state.candidates[i, 0]), np.uintp(state.candidates[i, 1])
        listed[n_due] = i
        n_due += np.uintp(travels[own] + travels[rival] > state.due[i])
    for at in range(slab.start, np.intp(n_due)):
        prefetch_later(rows, listed, at, np.intp(n_due))
        listed[n_kept] = i = listed[at]
        n_kept += np.uintp(_wants_to_move(rows, state, i, row, squares))
    runs[slab.number, 0], runs[slab.number, 1] = slab.start, n_kept


@inlined
def _enter(state: Transfers, k: int, row: Array, weight: float) -> None:
    state.counts[k] += weight
    move_towards(state.means[k], row, weight / state.counts[k])
    state.lengths[k] = length_of(state.means[k], state.lengths[k] == state.lengths[k])


@kernel
def _transfer(
    rows: Rows,
    state: Transfers,
    scratch: tuple[Array, Array],
    listed: Array,
    runs: Array,
    earlier: Array,
    are_touched: Array,
) -> float:
    """Move those of the listed rows that still gain by it. Return the centres' squared movement."""
    row, squares, shift = scratch[0][0, 0], scratch[1][0], 0.0
    for run in runs:
        for at in range(run[0], run[1]):
            prefetch_later(rows, listed, at, run[1])
            i = listed[at]
            if _wants_to_move(rows, state, i, row, squares):
                source, target = state.candidates[i, 0], state.candidates[i, 1]
                state.candidates[i, 0], state.candidates[i, 1] = target, source
                _enter(state, source, row, -state.weights[i])
                _enter(state, target, row, state.weights[i])
                are_touched[source] = are_touched[target] = True
    for k in range(len(earlier)):
        if are_touched[k]:
            square = squared_distance(state.means[k], earlier[k])
            square /= state.lengths[k] ** 2 if state.lengths[k] > 0 else 1.0
            state.travels[k] += math.sqrt(square)
            shift, are_touched[k] = shift + square, False
            move_towards(earlier[k], state.means[k], 1.0)
    return shift


@kernel
def _take_candidates(
    slab: Slab, state: Transfers, indices: Array, labels: Array, errors: Array, scratch: Array
) -> None:
    squares = scratch[slab.thread]
    for at in range(slab.start, slab.stop):
        i = indices[at]
        own, found = state.candidates[i, 0], labels[at]
        for place in range(N_CANDIDATES):
            state.candidates[i, place], length = found[place], state.lengths[found[place]]
            error = errors[at, place]  # from the mean, or from its direction
            squares[place] = error if length != length else (1 - length) ** 2 + length * error
        if found[0] != own:
            place = 1 if found[1] == own else 2 if found[2] == own else 3
            state.candidates[i, 0], state.candidates[i, place] = own, found[0]
        if found[0] != own or _judge(state, i, squares):
            state.due[i] = -math.inf


class TransferPass:
    """For these rows, and clusters that have these `padded` means now."""

    def __init__(self, rows: Rows, means: Array) -> None:
        self._rows, width = rows, means.shape[1]
        self._schedule = Schedule(rows.n_rows, rows.n_rows * (width + 100) * MOVE_WORK / 8)
        rooms = Room((1, width), means.dtype), Room((N_CANDIDATES,))
        self._scratch = self._schedule.scratch(rooms)
        self._lists = np.empty(rows.n_rows, np.intp), np.empty((self._schedule.n_slabs, 2), np.intp)
        self._earlier = means.copy(), np.zeros(len(means), bool)

    def sweep(self, state: Transfers) -> float:
        """Rows are reviewed on all threads and moved on one. Return the centres' squared shift."""
        arguments = self._rows, state, self._scratch, *self._lists
        self._schedule.run(_review, *arguments)
        return _transfer(*arguments, *self._earlier)

    def take_candidates(
        self, state: Transfers, indices: Array, labels: Array, errors: Array
    ) -> None:
        """Give these rows their nearest centres as candidates. None changes cluster yet."""
        schedule = Schedule(len(indices), len(indices) * 50 * MOVE_WORK)
        scratch = schedule.scratch(Room((N_CANDIDATES,)))
        schedule.run(_take_candidates, state, indices, labels, errors, scratch)
