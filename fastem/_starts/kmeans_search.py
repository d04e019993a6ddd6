"""A local search over the centres of k-means.

Lloyd's steps cannot carry a centre from a cluster that has two to a pair that shares one. Each
round here adds centres where the error is greatest, and then removes the least useful. It follows
Fritzke (2020), "The breathing k-means algorithm".
"""

import math
from dataclasses import dataclass

import numpy as np

from fastem._data.in_memory import InMemory
from fastem._engine.driver import run
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial
from fastem._models.kmeans import KMeansModel, neighbours
from fastem._policy import POLICY
from fastem._typing import Array


@dataclass(frozen=True)
class _Solution:
    centres: Array
    labels: Array
    errors: Array  # each row's weighted squared distance from its centre
    removal_costs: Array  # for each centre, how much the inertia would rise without it
    inertia: float


def search_locally(rows: InMemory, centres: Array, rng: np.random.RandomState) -> Array:
    """Centres whose inertia on `rows` is no higher, after a bounded number of rounds."""
    n_clusters = len(centres)
    worthwhile = POLICY.search_least_gain / n_clusters
    best = _settle(rows, centres, worthwhile)
    rows = rows.packed(best.labels)
    usual = POLICY.search_first_moves + n_clusters // POLICY.search_clusters_per_move
    n_moved = min(usual, math.ceil(n_clusters / 2), rows.n_weighted - n_clusters)
    for _ in range(POLICY.search_rounds):
        if n_moved == 0 or best.inertia == 0:
            break
        crowded = _settle(rows, _add_centres(rows, best, n_moved, rng), worthwhile)
        trial = _settle(rows, _remove_centres(crowded, n_clusters), worthwhile)
        if trial.inertia > best.inertia * (1 - worthwhile):
            n_moved = int(n_moved * POLICY.search_shrinkage)
        if trial.inertia < best.inertia * (1 - 1e-6):  # rounding must not reorder the centres
            best = trial
    return best.centres


def _settle(rows: InMemory, centres: Array, tol: float) -> _Solution:
    """Take Lloyd's steps until one gains under `tol` of the inertia, and assess the result."""
    loop = Loop(POLICY.search_steps, has_converged=lambda step: step.gain <= -tol * step.bound)
    centres = run(KMeansModel(len(centres)), rows, Initial(centres), loop).params
    found = neighbours(rows, centres, "labels", "errors", "runner_up")
    weights = np.float64(1) if rows.relative_weights is None else rows.relative_weights
    errors = weights * found.errors
    costs = np.bincount(found.labels, weights * (found.runner_up - found.errors), len(centres))
    return _Solution(centres, found.labels, errors, costs, float(errors.sum()))


def _add_centres(rows: InMemory, found: _Solution, n_new: int, rng: np.random.RandomState) -> Array:
    """Split the clusters of greatest error, each towards one of its outlying rows."""
    labels, n_clusters = found.labels, len(found.centres)
    cluster_errors = np.bincount(labels, found.errors, n_clusters)
    worst = np.argsort(-cluster_errors)[: min(n_new, np.count_nonzero(cluster_errors))]
    # In each cluster, the row whose error times a random number is greatest.
    pulls, strongest = found.errors * rng.random_sample(len(labels)), np.zeros(n_clusters)
    np.maximum.at(strongest, labels, pulls)
    winners, outliers = np.flatnonzero(pulls == strongest[labels]), np.zeros(n_clusters, np.intp)
    outliers[labels[winners]] = winners
    parents = found.centres[worst]
    children = parents + POLICY.search_split_step * (rows.take(outliers[worst]) - parents)
    return np.concatenate([found.centres, children])


def _remove_centres(found: _Solution, n_kept: int) -> Array:
    """Drop the centres that cost least. Each one's neighbour stays, since it inherits the rows."""
    centres, costs = found.centres, found.removal_costs.copy()
    kept = np.ones(len(centres), bool)
    for _ in range(len(centres) - n_kept):
        k = costs.argmin()
        kept[k] = False
        distances = ((centres - centres[k]) ** 2).sum(axis=1)
        costs[k] = costs[np.where(kept, distances, np.inf).argmin()] = np.inf
    return centres[kept]
