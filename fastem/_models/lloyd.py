"""The E-step of k-means, which remembers its labels from one call to the next."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fastem._data.block import lay_out
from fastem._data.in_memory import InMemory
from fastem._data.pooling import pool_means
from fastem._engine.stepwise import Arrays
from fastem._kernels.passes.lloyd import LloydPass
from fastem._kernels.runtime.vectors import dense
from fastem._typing import Array, T

_LEAST_STRIPS_TO_SORT = 64


class Outlier(NamedTuple):
    error: float  # its squared distance from its centre
    cluster: int
    weight: float
    row: Array


@dataclass(frozen=True)
class Clusters:
    counts: Array  # (K,)
    means: Array  # (K, D)
    objective: float = 0.0  # minus the inertia, or the free energy
    n_moved: int = 0  # the rows that changed cluster
    outliers: tuple[Outlier, ...] = ()  # the furthest rows, up to one for each empty cluster

    @property
    def refills(self) -> list[tuple[int, Outlier]]:
        """Each empty cluster, with a row for it to take."""
        empty = np.flatnonzero(self.counts == 0).tolist() if self.outliers else []
        return list(zip(empty, self.outliers, strict=False))

    def __add__(self, other: Self) -> Self:
        counts = self.counts + other.counts
        means = pool_means(*map(dense, (self.counts, self.means, other.counts, other.means)))[0]
        outliers = sorted(self.outliers + other.outliers, key=lambda outlier: -outlier.error)
        objective, n_moved = self.objective + other.objective, self.n_moved + other.n_moved
        return type(self)(counts, means, objective, n_moved, (*outliers[: np.sum(counts == 0)],))

    def scaled(self, factor: float) -> Self:
        """It drops the outliers, since a cluster that one batch misses is not empty."""
        return type(self)(self.counts * factor, self.means, self.objective * factor)

    @property
    def weight(self) -> float:
        return float(self.counts.sum())

    def arrays(self) -> Arrays:
        return {"counts": self.counts, "means": self.means}


class Partition:
    """The block of k-means: rows with their labels, so that an E-step costs only what has changed.

    It belongs to one run. If the rows come unpacked, it packs a copy of its own, and sorts that
    again as the clusters take shape.
    """

    def __init__(self, data: InMemory, n_clusters: int) -> None:
        self.data, self.total_weight = data, data.total_weight
        self._block = block = data.one_block()
        self._pass = LloydPass(block.rows, block.weights, n_clusters, data.statistics.reach)
        self._may_sort = not data.packed_blocks and len(block.rows) >= _LEAST_STRIPS_TO_SORT
        # Since the last sort: multiply-adds a row, and the fraction of rows that changed cluster.
        self._work = self._disorder = self._patience = 0.0

    def reduce(self, function: Callable[[Self], T]) -> T:
        return function(self)

    def labels(self) -> Array:
        """The last `assign`'s labels, in the dataset's order. Weightless rows get any label."""
        return self._block.in_given_order(self._pass.state.labels.astype(np.int32))

    def assign(self, centres: Array) -> Clusters:
        if self._may_sort and self._sorting_is_due():
            self._sort()
        found = self._pass(centres)
        n_moved, n_features = found.n_moved, self.data.n_features
        self._work += found.n_measured / len(self._block.rows) * (n_features + 4)
        self._disorder += n_moved / self.data.n_weighted
        if found.is_depleted:
            self._pass.forget_clusters()
            found = self._pass(centres)
        sums, unit = self._pass.clusters, self._block.weight_unit
        counts, means = sums.counts * unit, sums.means[:, :n_features].copy()
        return Clusters(
            counts, means, -found.inertia * unit, n_moved, self._outliers(found.n_empty)
        )

    def _sorting_is_due(self) -> bool:
        """Rows sorted by cluster agree within strips, which makes margins wide.

        How much that will save is unknown, so sort once the passes have cost as much as sorting.
        """
        cost = 400 + 40 * self.data.n_features
        return self._disorder > 0.1 and self._work > cost + self._patience

    def _sort(self) -> None:
        # Another sort would gain less and would lose the margins again, so it must wait longer.
        n_clusters, data = len(self._pass.clusters.counts), self.data
        self._patience = 8 * n_clusters * (data.n_features + 4) + 4 * self._work
        self._work = self._disorder = 0.0
        labels = self.labels()
        self._block = data.pack(labels, into=self._block)
        self._pass.forget_margins()
        self._pass.state.labels[:] = lay_out(
            labels, self._block.places, data.n_weighted, data.dtype
        )

    def _outliers(self, n_empty: int) -> tuple[Outlier, ...]:
        """The rows furthest from their centres, one for each empty cluster."""
        n_empty = min(n_empty, self.data.n_weighted)
        if n_empty == 0:
            return ()
        block, state = self._block, self._pass.state
        places = block.places[block.places >= 0]
        errors = state.errors.ravel()[places]
        furthest = np.argpartition(errors, -n_empty)[: -n_empty - 1 : -1]
        furthest = furthest[np.argsort(-errors[furthest], kind="stable")]
        furthest = furthest[errors[furthest] > 0]
        places = places[furthest]
        labels = state.labels.ravel()[places].astype(int)
        weights = block.weights.ravel()[places] * np.float64(block.weight_unit)
        return tuple(map(Outlier, errors[furthest], labels, weights, block.rows_at(places)))
