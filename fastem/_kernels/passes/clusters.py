"""Passes that take each cluster's rows together: to keep its mean, and to try splitting it."""

import math

import numpy as np

from fastem._kernels.micro.rows import (
    Rows,
    count_registers,
    move_towards,
    padded,
    prefetch_later,
    read_row,
    squared_distance,
)
from fastem._kernels.micro.strips import MOVE_WORK
from fastem._kernels.passes.packing import members
from fastem._kernels.runtime.compiler import inlined, kernel
from fastem._kernels.runtime.processor import LINE_BYTES, aligned
from fastem._kernels.runtime.scratch import Room, part_of
from fastem._kernels.runtime.simd import fma, load_part, store
from fastem._kernels.runtime.threads import SLAB_WORK, Schedule, Slab, usable_threads
from fastem._typing import Array

_RUN = 1024  # rows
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
        return count / (count + other_count) * other_count * square if count else 0.0
    lost = count * other_count * (square - (length - other_length) ** 2)
    both = count * length + other_count * other_length
    return 2 * lost / (both + math.sqrt(max(both * both - lost, 0.0))) if lost else 0.0


@inlined
def length_of(mean: Array, is_spherical: bool) -> float:
    """As `joining_cost` takes it."""
    return math.sqrt(squared_distance(mean, None)) if is_spherical else math.nan


@kernel
def _add_rows(
    slab: Slab,
    rows: Rows,
    columns: tuple[Array, Array],
    scratch: tuple[Array, Array],
    counts: Array,
    means: Array,
    sums: Array,
) -> None:
    """A slab is some of the clusters. It goes through all of the labels, and takes its own rows."""
    (labels, weights), (row, listed) = columns, part_of(scratch, slab.thread)
    row, width = row[0], count_registers(row[0])
    sums[slab.start : slab.stop].fill(0)
    for start in range(0, len(labels), _RUN):
        n_own = np.uintp(0)
        stop = min(start + _RUN, len(labels))
        for i in range(np.uintp(start), np.uintp(stop)):
            listed[n_own] = i
            n_own += np.uintp(
                (labels[i] >= slab.start) & (labels[i] < slab.stop) & (weights[i] != 0)
            )
        for at in range(np.intp(n_own)):
            prefetch_later(rows, listed, at, np.intp(n_own))
            number = np.uintp(listed[np.uintp(at)])
            read_row(rows, np.intp(number), row)
            label, weight = np.uintp(labels[number]), weights[number]
            mean, own = means[label], sums[label]
            own[np.uintp(len(own) - 1)] += weight
            for v in range(width):
                store(
                    own, v, fma(load_part(row, v) - load_part(mean, v), weight, load_part(own, v))
                )
    for k in range(slab.start, slab.stop):
        counts[k] += sums[k, -1]
        for v in range(width if counts[k] > 0 else 0):
            store(means[k], v, fma(load_part(sums[k], v), 1 / counts[k], load_part(means[k], v)))


class ClusterMeans:
    """The clusters' weights and means, in float64. An empty one's mean stays at its origin."""

    def __init__(self, rows: Rows, weights: Array, labels: Array, origins: Array) -> None:
        self._rows, self._weights, self._means = rows, weights, padded(origins, np.float64)
        self.counts, self.means = np.zeros(len(origins)), self._means[:, : rows.n_features]
        self._add(rows, np.ascontiguousarray(labels), weights)

    def move(self, indices: Array, old: Array, new: Array) -> None:
        """Take these rows from their `old` clusters to their `new` ones."""
        if len(indices):
            rows, weights = self._rows.only(indices.repeat(2)), self._weights[indices]
            self._add(rows, np.c_[new, old].ravel(), np.c_[weights, -weights].ravel())

    def _add(self, rows: Rows, labels: Array, weights: Array) -> None:
        # Each cluster's rows are added in order, so here the slabs may follow the threads.
        n_clusters, width = self._means.shape
        work = min(rows.n_rows * (width + 16) * MOVE_WORK, usable_threads() * SLAB_WORK)
        schedule = Schedule(n_clusters, work)
        scratch = schedule.scratch((Room((1, width)), Room((_RUN,), np.intp)))
        sums = aligned((n_clusters, width + LINE_BYTES // 8), np.float64)  # the last is the weight
        schedule.run(_add_rows, rows, (labels, weights), scratch, self.counts, self._means, sums)


@kernel
def set_doubtful_apart(
    errors: Array, runner_up: Array, margin: float, weights: Array, doubtful: Array
) -> tuple[int, float, float]:
    """List the rows whose two nearest centres differ by under `margin`, and zero their weights.

    Return how many those are, and the inertia and the largest error of the others.
    """
    count, inertia, largest = np.uintp(0), 0.0, 0.0
    for i in range(len(errors)):
        is_sure = math.sqrt(runner_up[i]) - math.sqrt(errors[i]) >= margin
        doubtful[count], weight = i, weights[i]
        count += np.uintp((weight > 0) & (not is_sure))
        weights[i] = weight = weight * is_sure
        error = min(errors[i], 1e300) * (weight > 0)  # a weightless row's may be infinite
        inertia, largest = inertia + weight * error, error if error > largest else largest
    return int(np.intp(count)), inertia, largest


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
    row = scratch[slab.thread, 0]
    centres = scratch[slab.thread, 1:]
    halves = scratch[slab.thread, 3:]
    for k in range(slab.start, slab.stop):
        strongest = count = other_count = 0.0
        _copy(means[k], halves[0])
        for i in range(starts[k], starts[k + 1]):
            prefetch_later(rows, None, i, rows.n_rows)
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
                count += weight * (not is_parted)
                other_count += weight * is_parted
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
    work = (1 + _HALVING_STEPS) * rows.n_rows * (rows.n_features + 16) * MOVE_WORK
    schedule = Schedule(len(means), work)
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
