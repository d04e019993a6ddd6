"""Passes that take each cluster's rows together: to keep its mean, and to try splitting it."""

import math

import numpy as np

from fastem._kernels.micro.rows import (
    Rows,
    count_registers,
    move_towards,
    padded,
    prefetch_row,
    read_row,
    squared_distance,
)
from fastem._kernels.micro.strips import MOVE_WORK
from fastem._kernels.passes.packing import members
from fastem._kernels.runtime.compiler import inlined, kernel
from fastem._kernels.runtime.scratch import Room
from fastem._kernels.runtime.simd import fma, load_part, store
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array

_AHEAD = 4  # rows
_HALVING_STEPS = 3


@inlined
def joining_cost(
    count: float, length: float, other_count: float, other_length: float, square: float
) -> float:
    """The inertia that is added by making one cluster of two, whose means are √`square` apart.

    That is the cost of Ward (1963), "Hierarchical grouping to optimize an objective function".
    For spherical k-means, give the means' lengths; and otherwise NaN.
    """
    if length != length:
        return count * other_count / (count + other_count) * square if count else 0.0
    lost = count * other_count * (square - (length - other_length) ** 2)
    both = count * length + other_count * other_length
    return 2 * lost / (both + math.sqrt(max(both * both - lost, 0.0))) if lost else 0.0


@inlined
def length_of(mean: Array, is_spherical: bool) -> float:
    """As `joining_cost` takes it."""
    return math.sqrt(squared_distance(mean, None)) if is_spherical else math.nan


def _schedule(rows: Rows, n_clusters: int, n_readings: int) -> Schedule:
    return Schedule(n_clusters, n_readings * rows.n_rows * (rows.n_features + 16) * MOVE_WORK)


@kernel
def _add_rows(
    slab: Slab,
    rows: Rows,
    weights: Array,
    starts: Array,
    scratch: Array,
    counts: Array,
    means: Array,
) -> None:
    row, sums = scratch[slab.thread, 0], scratch[slab.thread, 1]
    for k in range(slab.start, slab.stop):
        mean, count = means[k], counts[k]
        sums.fill(0)
        for i in range(starts[k], starts[k + 1]):
            prefetch_row(rows, i + _AHEAD)
            read_row(rows, i, row)
            count += weights[i]
            for v in range(count_registers(row)):
                error = load_part(row, v) - load_part(mean, v)
                store(sums, v, fma(error, weights[i], load_part(sums, v)))
        for v in range(count_registers(row) if count > 0 else 0):
            store(mean, v, fma(load_part(sums, v), 1 / count, load_part(mean, v)))
        counts[k] = count


class ClusterMeans:
    """The clusters' weights and means, in float64. An empty one's mean stays at its origin."""

    def __init__(self, rows: Rows, weights: Array, labels: Array, origins: Array) -> None:
        self._rows, self._weights, self._means = rows, weights, padded(origins, np.float64)
        self.counts, self.means = np.zeros(len(origins)), self._means[:, : rows.n_features]
        used = np.flatnonzero(weights)
        self._add(used, labels[used], weights[used])

    def move(self, indices: Array, old: Array, new: Array) -> None:
        """Take these rows from their `old` clusters to their `new` ones."""
        if len(indices):
            weights = self._weights[indices]
            self._add(np.r_[indices, indices], np.r_[new, old], np.r_[weights, -weights])

    def _add(self, indices: Array, labels: Array, weights: Array) -> None:
        if len(indices) == 0:
            return
        order, starts = members(labels, len(self.counts))
        rows = self._rows.only(indices[order])
        schedule = _schedule(rows, len(self.counts), 1)
        scratch = schedule.scratch(Room((2, self._means.shape[1])))
        schedule.run(_add_rows, rows, weights[order], starts, scratch, self.counts, self._means)


@inlined
def _copy(source: Array, target: Array) -> None:
    for v in range(count_registers(source)):
        store(target, v, load_part(source, v))


@kernel
def _halve(
    slab: Slab,
    rows: Rows,
    columns: tuple[Array, Array],
    starts: Array,
    means: Array,
    rules: tuple[float, bool],
    scratch: Array,
    out: tuple[Array, Array],
) -> None:
    (weights, draws), (step, is_spherical), (gains, are_parted) = columns, rules, out
    row, centres, halves = (
        scratch[slab.thread, 0],
        scratch[slab.thread, 1:],
        scratch[slab.thread, 3:],
    )
    for k in range(slab.start, slab.stop):
        strongest = count = other_count = 0.0
        _copy(means[k], halves[0])
        for i in range(starts[k], starts[k + 1]):
            prefetch_row(rows, i + _AHEAD)
            read_row(rows, i, row)
            pull = weights[i] * draws[i] * squared_distance(row, means[k])
            if pull > strongest:
                strongest = pull
                _copy(row, halves[1])
        move_towards(halves[1], means[k], 1 - step)
        for _ in range(_HALVING_STEPS if strongest > 0 else 0):
            _copy(halves[0], centres[0])
            _copy(halves[1], centres[1])
            count = other_count = 0.0
            for i in range(starts[k], starts[k + 1]):
                read_row(rows, i, row)
                is_parted = squared_distance(row, centres[1]) < squared_distance(row, centres[0])
                are_parted[i], weight = is_parted, weights[i]
                count, other_count = (
                    count + weight * (not is_parted),
                    other_count + weight * is_parted,
                )
                fraction = weight / (other_count if is_parted else count)
                move_towards(halves[np.uintp(is_parted)], row, fraction)
        if count > 0 and other_count > 0:
            first, second = length_of(halves[0], is_spherical), length_of(halves[1], is_spherical)
            square = squared_distance(halves[0], halves[1])
            gains[k] = joining_cost(count, first, other_count, second, square)


def halve_clusters(
    rows: Rows, weights: Array, labels: Array, means: Array, draws: Array, *rules: float
) -> tuple[Array, Array]:
    """The inertia that splitting each cluster would save, and whether each row would leave it.

    A few steps of 2-means start from the `padded` mean, and from a point towards the row whose
    error times its draw is greatest. The `rules` are how far, and whether k-means is spherical.
    """
    order, starts = members(labels, len(means))
    gains, (in_order, are_parted) = np.zeros(len(means)), np.zeros((2, len(labels)), bool)
    schedule = _schedule(rows, len(means), 1 + _HALVING_STEPS)
    scratch = schedule.scratch(Room((5, means.shape[1]), means.dtype, is_zeroed=True))
    inputs = rows.only(order), (weights[order], draws), starts, means, rules
    schedule.run(_halve, *inputs, scratch, (gains, in_order))
    are_parted[order] = in_order
    return gains, are_parted


@kernel
def cheapest_partners(
    counts: Array, lengths: Array, neighbours: Array, squares: Array, costs: Array, partners: Array
) -> None:
    """For each cluster, write which of its `neighbours` it could best join, and at what cost."""
    for k in range(len(counts)):
        costs[k], partners[k] = math.inf, k
        for place in range(neighbours.shape[1]):
            other, square = neighbours[k, place], squares[k, place]
            cost = joining_cost(counts[k], lengths[k], counts[other], lengths[other], square)
            if other != k and cost < costs[k] and (counts[other] > 0 or counts[k] == 0):
                costs[k], partners[k] = cost, other if counts[k] > 0 else k
