"""A local search over the centres of k-means.

Lloyd's steps cannot carry a centre from a cluster that has two to a pair that shares one. Each
round here adds centres where the error is greatest, and then removes the least useful. It follows
Fritzke (2020), "The breathing k-means algorithm".
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastem._data.few_rows import Packed
from fastem._data.in_memory import InMemory
from fastem._engine.driver import run
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial
from fastem._kernels.micro.draws import Draws, uniform
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, routine
from fastem._kernels.runtime.vectors import argmax, dot, integers, squared_distance, take
from fastem._models.kmeans import KMeansModel
from fastem._models.neighbours import neighbours
from fastem._models.small_kmeans import Assignment, descent
from fastem._policy import POLICY
from fastem._typing import Array


@dataclass(frozen=True)
class ManyRows:
    """What the search asks of rows, all of which have weight."""

    rows: InMemory
    weights: Array
    report: Callable[[str], None]

    def note_round(self, number: int, inertia: float) -> None:
        self.report(f"round {number}, inertia {inertia * self.rows.weight_unit}")

    def settle(self, centres: Array, tol: float) -> Assignment:
        """Take Lloyd's steps until one gains under `tol` of the inertia."""
        loop = Loop(POLICY.search_steps, has_converged=lambda step: step.gain <= -tol * step.bound)
        centres = run(KMeansModel(len(centres)), self.rows, Initial(centres), loop).params
        labels, errors, runner_up, _ = neighbours(
            self.rows, centres, "labels", "errors", "runner_up"
        )
        return Assignment(
            centres, labels.astype(np.intp), errors.astype(float), runner_up.astype(float)
        )

    def sorted_by(self, labels: Array) -> Self:
        return replace(self, rows=self.rows.packed(labels))

    def take(self, indices: Array) -> Array:
        return self.rows.take(indices)


@by_reference
class FewRows(NamedTuple):
    """The same, for a search that is compiled whole."""

    X: Array
    weights: Array
    rows: Packed

    @jitable
    def note_round(self, number: int, inertia: float) -> None:
        pass

    @jitable
    def settle(self, centres: Array, tol: float) -> Assignment:
        steps = descent(self.rows, centres)
        steps.run(POLICY.search_steps, tol, -1.0)
        return steps.assignment()

    @jitable
    def sorted_by(self, labels: Array) -> Self:
        return self

    @jitable
    def take(self, indices: Array) -> Array:
        return take(self.X, indices)


@jitable
def search_locally(given: Any, centres: Array, draws: Draws) -> Array:
    """Centres whose inertia on the given rows is no higher, after a bounded number of rounds."""
    n_clusters, weights = len(centres), given.weights
    worthwhile = POLICY.search_least_gain / n_clusters
    best = given.settle(centres, worthwhile)
    rows, least = given.sorted_by(best.labels), dot(weights, best.errors)
    usual = POLICY.search_first_moves + n_clusters // POLICY.search_clusters_per_move
    n_moved = min(min(usual, (n_clusters + 1) // 2), len(weights) - n_clusters)
    for number in range(POLICY.search_rounds):
        if n_moved <= 0 or least == 0:
            break
        outliers = _outliers(best, weights, n_moved, draws)
        crowded = rows.settle(_with_children(best, outliers, rows.take(outliers)), worthwhile)
        trial = rows.settle(_most_useful(crowded, weights, n_clusters), worthwhile)
        inertia = dot(weights, trial.errors)
        if inertia > least * (1 - worthwhile):
            n_moved = int(n_moved * POLICY.search_shrinkage)
        if inertia < least * (1 - 1e-6):  # rounding must not reorder the centres
            best, least = trial, inertia
        given.note_round(number + 1, least)
    return best.centres


@routine
def _outliers(found: Assignment, weights: Array, most: int, draws: Draws) -> Array:
    """For each of the clusters of greatest error, the row whose error times a draw is greatest."""
    size = len(found.centres)
    totals, strongest, winners = np.zeros(size), np.zeros(size), integers(size)
    for i in range(len(weights)):
        k, error = found.labels[i], weights[i] * found.errors[i]
        totals[k], pull = totals[k] + error, error * uniform(draws)
        if pull > strongest[k]:
            strongest[k], winners[k] = pull, i
    chosen = integers(most)
    for count in range(most):
        k = argmax(totals)
        if not totals[k] > 0:
            return chosen[:count]
        chosen[count], totals[k] = winners[k], 0
    return chosen


@routine
def _with_children(found: Assignment, outliers: Array, rows: Array) -> Array:
    """The centres, and a new one a little way from its own towards each of these rows."""
    size, n_features = found.centres.shape
    centres = np.zeros((size + len(rows), n_features))
    for k in range(len(centres)):
        parent = k if k < size else found.labels[outliers[k - size]]
        for j in range(n_features):
            centres[k, j] = found.centres[parent, j]
            if k >= size:
                centres[k, j] += POLICY.search_split_step * (rows[k - size, j] - centres[k, j])
    return centres


@routine
def _most_useful(found: Assignment, weights: Array, n_kept: int) -> Array:
    """Drop the centres that cost least. Each one's neighbour stays, since it inherits the rows."""
    centres, size = found.centres, len(found.centres)
    changes, is_dropped = np.zeros(size), integers(size)  # of the bound, without each centre
    for i in range(len(weights)):
        changes[found.labels[i]] -= weights[i] * (found.runner_up[i] - found.errors[i])
    for _ in range(size - n_kept):
        k, heir, nearest = -1, 0, math.inf
        for other in range(size):
            if not is_dropped[other] and (k < 0 or changes[other] > changes[k]):
                k = other
        is_dropped[k] = 1
        for other in range(size):
            distance = squared_distance(centres[other], centres[k])
            if distance < nearest and not is_dropped[other]:
                heir, nearest = other, distance
        changes[heir] = -math.inf
    kept, count = integers(size), 0
    for k in range(size):
        kept[count], count = k, count + 1 - is_dropped[k]
    return take(centres, kept[:n_kept])
