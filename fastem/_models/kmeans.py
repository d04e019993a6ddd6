"""k-means: EM with hard assignments."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastem._data.rows import Rows
from fastem._kernels.lloyd import LloydPass
from fastem._kernels.seeding import greedy_seeds
from fastem._typing import Array
from fastem.em import Step

# Rows are sorted by cluster before these passes, which makes strips agree and margins wide.
_SORTING_PASSES = (2, 10, 50)
_LEAST_STRIPS_TO_SORT = 64


@dataclass(frozen=True)
class Clusters:
    objective: float  # −inertia
    n_moved: int
    counts: Array  # (K,), in units of the mean weight
    means: Array  # (K, D)
    strays: list[tuple[int, float, Array]]  # for each empty cluster, a row: its label, weight, x


class Partition:
    """Rows with their cluster labels, so that an E-step costs only what has changed."""

    def __init__(self, rows: Rows, n_clusters: int) -> None:
        self.rows, self.total_weight = rows, rows.total_weight
        self._block = next(rows.blocks())
        self._pass = LloydPass(self._block.strips, self._block.weights, n_clusters, rows.n_features)
        self._n_passes = 0
        self._centres = np.zeros((n_clusters, rows.n_features), rows.dtype)
        self._counts = self._peak_counts = np.zeros(n_clusters)
        self._means = np.zeros((n_clusters, rows.n_features))

    def blocks(self) -> Iterator[Self]:
        yield self

    def labels(self) -> Array:
        """The last `assign`'s labels, in the user's order. Weightless rows get any label."""
        return self._block.in_user_order(self._pass.memory.labels).astype(np.intp)

    def assign(self, centres: Array) -> Clusters:
        if self._n_passes in _SORTING_PASSES and len(self._block.strips) >= _LEAST_STRIPS_TO_SORT:
            self._sort()
        self._n_passes += 1
        objective, n_moved = self._update(centres.astype(self.rows.dtype))
        if (self._counts < 1e-4 * self._peak_counts).any():
            # What is left of a sum that lost nearly everything is mostly rounding: start afresh.
            self._pass.memory.labels.fill(-1)
            self._counts = self._peak_counts = np.zeros(len(centres))
            self._update(self._centres)
        return Clusters(objective, n_moved, self._counts, self._means, self._strays())

    def _update(self, centres: Array) -> tuple[float, int]:
        steps = np.subtract(centres, self._centres, dtype=np.float64)
        drifts = np.sqrt(np.einsum("kj,kj->k", steps, steps)).astype(centres.dtype)
        origins = np.where(self._counts[:, None] > 0, self._means, centres)
        moves = self._pass(centres, drifts, origins)
        self._centres, self._counts = centres, self._counts + moves.counts
        self._peak_counts = np.maximum(self._peak_counts, self._counts)
        self._means = origins + moves.first / np.where(self._counts > 0, self._counts, 1)[:, None]
        return -moves.inertia * self.rows.weight_unit, moves.n_rows

    def _sort(self) -> None:
        labels = self.labels()
        self._block = self.rows.pack(labels)
        self._pass = LloydPass(self._block.strips, self._block.weights, *self._centres.shape)
        self._pass.memory.labels[:] = self._block.lay_out(labels)

    def _strays(self) -> list[tuple[int, float, Array]]:
        """The rows furthest from their centres, one for each empty cluster."""
        n_empty = len(self._counts) - np.count_nonzero(self._counts)
        if n_empty == 0:
            return []
        memory, places = self._pass.memory, self._block.places[self._block.places >= 0]
        errors = memory.errors.ravel()[places]
        furthest = np.argpartition(errors, -n_empty)[: -n_empty - 1 : -1]
        places = places[furthest[errors[furthest] > 0]]
        labels, weights = memory.labels.ravel()[places], self._block.weights.ravel()[places]
        return list(zip(labels.astype(int), weights, self._block.rows_at(places), strict=True))


@dataclass(frozen=True)
class KMeansModel:
    """The parameters are the centres, (K, D) in float64."""

    start: Callable[[Rows, np.random.RandomState], Array]

    def initialize(self, data: Partition, rng: np.random.RandomState) -> Array:
        return self.start(data.rows, rng)

    def e_step(self, params: Array, block: Partition) -> Clusters:
        return block.assign(params)

    def m_step(self, params: Array, statistics: Clusters) -> Array:
        """Move each centre to its cluster's mean; an empty cluster takes a row from another."""
        centres, counts = statistics.means.copy(), statistics.counts.copy()
        empty = np.flatnonzero(counts == 0) if statistics.strays else ()
        for k, (donor, weight, row) in zip(empty, statistics.strays, strict=False):
            centres[k] = row
            counts[donor] -= weight
            if counts[donor] > 1e-6 * weight:
                centres[donor] += weight / counts[donor] * (centres[donor] - row)
        return centres

    def penalty(self, params: Array) -> float:
        return 0.0


def centres_settled(rows: Rows, tol: float) -> Callable[[Step[Array]], bool]:
    """Stop when no row changes cluster, or the centres move little beside the data's variance."""
    limit = tol * rows.summary.variance.mean()
    return lambda step: (
        step.statistics.n_moved == 0 or ((step.after - step.before) ** 2).sum() <= limit
    )


def plus_plus_seeds(rows: Rows, n_seeds: int, rng: np.random.RandomState) -> Array:
    """The indices of rows chosen by weighted, greedy k-means++."""
    block = next(rows.blocks())
    first = block.places[random_seeds(rows, 1, rng)[0]]
    uniforms = rng.random_sample((n_seeds, 3 + int(math.log(n_seeds))))
    places = greedy_seeds(block.strips, block.weights, rows.n_features, first, uniforms)
    row_at = np.empty(block.weights.size + 1, np.intp)
    row_at[block.places] = np.arange(len(block.places))
    return row_at[places]


def random_seeds(rows: Rows, n_seeds: int, rng: np.random.RandomState) -> Array:
    """The indices of different rows, drawn in proportion to their weights."""
    weights = rows.relative_weights
    chances = None if weights is None else weights / weights.sum()
    return rng.choice(len(rows.X), n_seeds, replace=n_seeds == 1, p=chances)
