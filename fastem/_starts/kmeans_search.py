"""A local search over the centres of k-means, in the manner of Fritzke's breathing k-means.

Lloyd's steps cannot carry a centre from a cluster that has two to a pair that shares one. Each
round here adds centres where the error is greatest, and then removes the least useful.
"""

import math
from dataclasses import dataclass

import numpy as np

from fastem._data.in_memory import Rows
from fastem._engine.loop import Loop, Step
from fastem._models.kmeans import KMeansModel, neighbours
from fastem._models.partition import Partition
from fastem._typing import Array

_MOST_ROUNDS = 20
_MOST_LLOYD_STEPS = 10


@dataclass(frozen=True)
class _Survey:
    centres: Array
    labels: Array
    errors: Array  # each row's weighted squared distance from its centre
    uses: Array  # for each centre, how much the inertia would rise without it
    inertia: float


def improve(rows: Rows, centres: Array, rng: np.random.RandomState) -> Array:
    """Centres whose inertia on `rows` is no higher, after a bounded number of rounds."""
    n_clusters = len(centres)
    # Finding one missed cluster gains about a cluster's share of the inertia.
    worthwhile = 0.02 / n_clusters
    best = _settle(rows, centres, worthwhile)
    rows.pack(best.labels)
    depth = min(math.ceil(n_clusters / 2), 4 + n_clusters // 10, rows.n_weighted - n_clusters)
    for _ in range(_MOST_ROUNDS):
        if depth == 0 or best.inertia == 0:
            break
        crowded = _settle(rows, _add_centres(rows, best, depth, rng), worthwhile)
        trial = _settle(rows, _remove_centres(crowded, n_clusters), worthwhile)
        if trial.inertia > best.inertia * (1 - worthwhile):
            depth = depth * 2 // 3
        if trial.inertia < best.inertia * (1 - 1e-6):  # rounding must not reorder the centres
            best = trial
    return best.centres


def _settle(rows: Rows, centres: Array, tol: float) -> _Survey:
    """A few of Lloyd's steps, and a look at the result."""

    def has_settled(step: Step[Array]) -> bool:
        return step.gain <= -tol * step.bound

    partition = Partition(rows, len(centres), may_sort=False)
    loop = Loop(_MOST_LLOYD_STEPS, has_settled)
    centres = loop.climb(KMeansModel(centres), partition, centres).params
    found = neighbours(rows, centres, "labels", "errors", "runner_up")
    weights = np.float64(1) if rows.relative_weights is None else rows.relative_weights
    errors = weights * found.errors
    uses = np.bincount(found.labels, weights * (found.runner_up - found.errors), len(centres))
    return _Survey(centres, found.labels, errors, uses, float(errors.sum()))


def _add_centres(rows: Rows, survey: _Survey, n_new: int, rng: np.random.RandomState) -> Array:
    """Split the clusters of greatest error, each towards one of its outlying rows."""
    labels, n_clusters = survey.labels, len(survey.centres)
    cluster_errors = np.bincount(labels, survey.errors, n_clusters)
    worst = np.argsort(-cluster_errors)[: min(n_new, np.count_nonzero(cluster_errors))]
    pulls, strongest = survey.errors * rng.random_sample(len(labels)), np.zeros(n_clusters)
    np.maximum.at(strongest, labels, pulls)
    winners, outliers = np.flatnonzero(pulls == strongest[labels]), np.zeros(n_clusters, np.intp)
    outliers[labels[winners]] = winners
    parents = survey.centres[worst]
    return np.concatenate([survey.centres, parents + 0.1 * (rows.take(outliers[worst]) - parents)])


def _remove_centres(survey: _Survey, n_kept: int) -> Array:
    """Drop the least useful. Each one's neighbour is spared, since it inherits the rows."""
    centres, uses = survey.centres, survey.uses.copy()
    kept = np.ones(len(centres), bool)
    for _ in range(len(centres) - n_kept):
        k = uses.argmin()
        kept[k] = False
        distances = ((centres - centres[k]) ** 2).sum(axis=1)
        uses[k] = uses[np.where(kept, distances, np.inf).argmin()] = np.inf
    return centres[kept]
