"""The E-step of k-means, which remembers its labels from one call to the next."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastem._data.arrays import per_count
from fastem._data.in_memory import Rows
from fastem._kernels.passes.lloyd import LloydPass
from fastem._typing import Array

_LEAST_STRIPS_TO_SORT = 64


@dataclass(frozen=True)
class Clusters:
    objective: float  # −inertia
    n_moved: int
    counts: Array  # (K,)
    means: Array  # (K, D)
    # The rows furthest from their centres, if any cluster is empty: error, cluster, weight and x.
    furthest: list[tuple[float, int, float, Array]]

    @property
    def refills(self) -> list[tuple[int, int, float, Array]]:
        """For each empty cluster: its number, and the cluster, weight and x of a row to take."""
        empty = np.flatnonzero(self.counts == 0).tolist() if self.furthest else []
        return [(k, *row[1:]) for k, row in zip(empty, self.furthest, strict=False)]

    def __add__(self, other: Self) -> Self:
        counts = self.counts + other.counts
        share = per_count(other.counts, counts)
        means = self.means + share[:, None] * (other.means - self.means)
        furthest = sorted(self.furthest + other.furthest, key=lambda row: -row[0])
        objective, n_moved = self.objective + other.objective, self.n_moved + other.n_moved
        return type(self)(objective, n_moved, counts, means, furthest[: np.sum(counts == 0)])


class Partition:
    """Rows with their cluster labels, so that an E-step costs only what has changed."""

    def __init__(self, rows: Rows, n_clusters: int, may_sort: bool = True) -> None:
        self.rows, self.total_weight = rows, rows.total_weight
        self._block = block = next(rows.blocks())
        self._pass = LloydPass(block.strips, block.weights, n_clusters, rows.summary.reach)
        self._may_sort = may_sort and len(self._block.strips) >= _LEAST_STRIPS_TO_SORT
        self._work = self._disorder = self._patience = 0.0

    def blocks(self) -> Iterator[Self]:
        yield self

    def labels(self) -> Array:
        """The last `assign`'s labels, in the user's order. Weightless rows get any label."""
        return self._block.in_user_order(self._pass.state.labels.astype(np.int32))

    def errors(self) -> Array:
        """Likewise, each row's squared distance from its centre."""
        return self._block.in_user_order(self._pass.state.errors).astype(np.float64)

    def assign(self, centres: Array) -> Clusters:
        if self._may_sort and self._sorting_is_due():
            self._sort()
        tally = self._pass(centres)
        n_moved, n_features = tally.n_moved, self.rows.n_features
        self._work += tally.n_measured / len(self._block.strips) * (n_features + 4)
        self._disorder += n_moved / self.rows.n_weighted
        if tally.is_depleted:
            self._pass.forget_clusters()
            tally = self._pass(centres)
        ledger, unit = self._pass.clusters, self.rows.weight_unit
        counts, means = ledger.counts * unit, ledger.means[:, :n_features].copy()
        furthest = self._furthest(tally.n_empty)
        return Clusters(-tally.inertia * unit, n_moved, counts, means, furthest)

    def _sorting_is_due(self) -> bool:
        """Rows sorted by cluster agree within strips, which makes margins wide.

        How much that will save is unknown, so sort once the passes have cost as much as sorting.
        Work is counted in multiply-adds a row.
        """
        cost = 400 + 40 * self.rows.n_features
        return self._disorder > 0.1 and self._work > cost + self._patience

    def _sort(self) -> None:
        # Sorting again would gain less, and would lose the margins.
        n_clusters = len(self._pass.clusters.counts)
        self._patience = 8 * n_clusters * (self.rows.n_features + 4) + 4 * self._work
        self._work = self._disorder = 0.0
        labels = self.labels()
        self._block = self.rows.pack(labels)
        self._pass.forget_margins()
        self._pass.state.labels[:] = self._block.lay_out(labels)

    def _furthest(self, n_empty: int) -> list[tuple[float, int, float, Array]]:
        """The rows furthest from their centres, one for each empty cluster."""
        n_empty = min(n_empty, self.rows.n_weighted)
        if n_empty == 0:
            return []
        memory, places = self._pass.state, self._block.places[self._block.places >= 0]
        errors = memory.errors.ravel()[places]
        furthest = np.argpartition(errors, -n_empty)[: -n_empty - 1 : -1]
        furthest = furthest[np.argsort(-errors[furthest], kind="stable")]
        furthest = furthest[errors[furthest] > 0]
        places = places[furthest]
        labels = memory.labels.ravel()[places]
        weights = self._block.weights.ravel()[places] * np.float64(self.rows.weight_unit)
        return list(
            zip(
                errors[furthest],
                labels.astype(int),
                weights,
                self._block.rows_at(places),
                strict=True,
            )
        )
