"""k-means of few rows, in a compiled loop. Bounds would save nothing, so all rows are measured."""

import math
from typing import NamedTuple

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.few_rows import LANES, Packed, are_few, packed
from fastem._kernels.micro.ranking import measure, rank
from fastem._kernels.runtime.compiler import micro_kernel
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, long_routine
from fastem._kernels.runtime.simd import any_lane, fill, fma, load, store, total, where
from fastem._kernels.runtime.vectors import aligned_zeros, integers
from fastem._typing import Array


def is_small(data: Dataset, n_clusters: int, n_passes: float) -> bool:
    # The general pass skips most of this work, so it wins sooner than a mixture's.
    return are_few(data, 4 * n_clusters * (data.n_features + 4), n_passes)


@by_reference
class Assignment(NamedTuple):
    centres: Array
    labels: Array
    errors: Array  # each row's squared distance from its centre
    runner_up: Array  # and from the next nearest


class Record(NamedTuple):
    inertias: Array  # before each step
    has_stopped: bool  # by a rule, and not for want of steps
    is_strict: bool  # whether no row moved in the last step
    was_empty: bool  # whether any cluster ever was


@by_reference
class Descent(NamedTuple):
    """Lloyd's steps on some rows. It moves its `centres` in place."""

    rows: Packed
    centres: Array
    everyone: Array  # the centres' numbers
    distances: Array  # (K, lanes)
    ranks: Array  # (strips, 3, lanes), as `rank` writes them
    sums: Array  # (K, D + 1, lanes): Σ w (x − centre), and then Σ w

    @jitable
    def run(self, max_steps: int, least_gain: float, least_shift: float) -> Record:
        """Take steps until no row moves, or one of the limits is reached.

        `least_gain` is a fraction of the inertia, and `least_shift` the centres' squared movement.
        """
        inertias, earlier, count = np.zeros(max_steps), math.inf, 0
        has_stopped = is_strict = was_empty = False
        while count < max_steps and not has_stopped:
            inertia, has_moved = self.assign()
            shift, has_empty = self.move()
            inertias[count], count, was_empty = inertia, count + 1, was_empty or has_empty
            is_strict = count > 1 and not has_moved
            is_level = earlier - inertia <= least_gain * inertia
            has_stopped, earlier = is_strict or is_level or shift <= least_shift, inertia
        return Record(inertias[:count], has_stopped, is_strict, was_empty)

    @micro_kernel
    def assign(self) -> tuple[float, bool]:
        """The inertia, and whether any row changed cluster."""
        strips, weights, centres = self.rows.strips, self.rows.weights, self.centres
        everyone, distances, ranks, sums = self.everyone, self.distances, self.ranks, self.sums
        inertia, has_moved, n_features = fill(strips, 0), False, centres.shape[1]
        for v in range(sums.size // LANES):
            store(sums, v, fill(strips, 0))
        for s in range(len(strips)):
            strip, own, weight = strips[s], ranks[s], load(weights, s)
            earlier = load(own, 0)
            measure(strip, centres, everyone, distances, 0)
            rank(strip, centres, everyone, distances, own)
            label, inertia = load(own, 0), fma(weight, load(own, 1), inertia)
            has_moved |= any_lane(label != earlier)
            for k in range(len(centres)):
                share, at = where(label == k, weight, 0), k * (n_features + 1)
                for j in range(n_features):
                    store(
                        sums, at + j, fma(share, load(strip, j) - centres[k, j], load(sums, at + j))
                    )
                store(sums, at + n_features, share + load(sums, at + n_features))
        return total(inertia), has_moved

    @micro_kernel
    def move(self) -> tuple[float, bool]:
        """The squared movement, and whether a cluster is empty. Its centre then stays."""
        centres, shift, has_empty = self.centres, 0.0, False
        for k in range(len(centres)):
            count = total(load(self.sums[k], centres.shape[1]))
            if count == 0:
                has_empty = True
                continue
            for j in range(centres.shape[1]):
                before = centres[k, j]
                centres[k, j] += total(load(self.sums[k], j)) / count
                shift += (centres[k, j] - before) * (centres[k, j] - before)
        return shift, has_empty

    @jitable
    def assignment(self) -> Assignment:
        self.assign()
        n_rows, ranks = self.rows.n_rows, self.ranks
        labels, errors, runner_up = integers(n_rows), np.zeros(n_rows), np.zeros(n_rows)
        for i in range(n_rows):
            s, lane = i // LANES, i % LANES
            labels[i] = ranks[s, 0, lane]
            errors[i] = ranks[s, 1, lane]
            runner_up[i] = ranks[s, 2, lane]
        return Assignment(self.centres, labels, errors, runner_up)


@jitable
def descent(rows: Packed, centres: Array) -> Descent:
    (size, n_features), everyone = centres.shape, integers(len(centres))
    for k in range(size):
        everyone[k] = k
    ranks = aligned_zeros((len(rows.strips), 3, LANES))
    distances, sums = aligned_zeros((size, LANES)), aligned_zeros((size, n_features + 1, LANES))
    return Descent(rows, centres.copy(), everyone, distances, ranks, sums)


@long_routine
def small_lloyd(
    X: Array, weights: Array, centres: Array, max_iter: int, least_shift: float, is_float32: bool
) -> tuple[Assignment, Record]:
    """Where a whole run ends, and what `Descent.run` says of it."""
    steps = descent(packed(X, weights), centres)
    inertias, has_stopped, is_strict, was_empty = steps.run(max_iter, -1.0, least_shift)
    if is_float32:  # so that the labels go with what is reported
        for k in range(len(centres)):
            for j in range(X.shape[1]):
                steps.centres[k, j] = np.float32(steps.centres[k, j])
    found = steps.assignment()
    for k in range(len(centres)):
        was_empty |= total(load(steps.sums[k], X.shape[1])) == 0
    return found, Record(inertias, has_stopped, is_strict, was_empty)
