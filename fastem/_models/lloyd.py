"""The E-step of k-means, which remembers its labels from one call to the next."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fastem._data.block import lay_out
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.pooling import pool_means
from fastem._data.statistics import weighted_sum
from fastem._engine.protocol import OneBlock
from fastem._engine.stepwise import Arrays
from fastem._kernels.passes.clusters import ClusterMeans
from fastem._kernels.passes.lloyd import DEPLETED, LloydPass
from fastem._kernels.passes.screening import Nearest, ScreeningPass
from fastem._kernels.runtime.vectors import dense
from fastem._models.neighbours import measure_all, neighbours
from fastem._typing import Array

_LEAST_STRIPS_TO_SORT = 64
# Rows of this many features are wide. So are those of the next, if the centres have many numbers.
_WIDE, _LEAST_WIDE, _MANY_NUMBERS = 128, 32, 2**18
_LEAST_WIDE_CELLS = 2**18
# With fewer centres than this, a packed copy is faster, and is made unless it would be this large.
_FEW_CENTRES, _LARGE_COPY_BYTES = 32, 2**28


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


class Partition(OneBlock):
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
        if n_empty == 0:
            return ()
        errors = self._block.in_given_order(self._pass.state.errors)
        return _furthest(self.data, self.labels(), errors, n_empty)


class WidePartition(OneBlock):
    """The same for wide rows, which are read where they lie, and screened in few bits."""

    def __init__(self, data: InMemory) -> None:
        data = data.in_row_order()
        self.data, self.total_weight = data, data.total_weight
        self._rows, self._weights = data.by_row(), data.weights_in_units
        self._found = Nearest.allocate(data.n_rows, 1, data.dtype, has_rivals=True)
        self._centres: Array | None = None
        self._sums: ClusterMeans
        self._peaks: Array  # of its counts

    def labels(self) -> Array:
        return self._found.labels[:, 0].copy()

    def assign(self, centres: Array) -> Clusters:
        data, earlier, old = self.data, self._centres, self.labels()
        self._centres = centres.astype(data.dtype)
        labels, errors = self._found.labels[:, 0], self._found.errors[:, 0]
        screen = ScreeningPass(self._centres, data.dtype, self._rows, 1)
        if not screen.is_blunt:
            screen(self._rows, self._found, earlier)
        else:
            labels[:], errors[:], *_ = measure_all(data, self._centres, "labels", "errors")
            self._found.rivals.fill(0)
        moved = np.flatnonzero(((labels != old) | (earlier is None)) & (self._weights > 0))
        is_afresh = earlier is None or 2 * len(moved) > data.n_weighted
        if not is_afresh:
            self._sums.move(moved, old[moved], labels[moved])
            self._peaks = np.maximum(self._peaks, self._sums.counts)
        if is_afresh or (self._sums.counts < DEPLETED * self._peaks).any():
            self._sums = ClusterMeans(self._rows, self._weights, labels, centres)
            self._peaks = self._sums.counts.copy()
        return _clusters_of(data, self._sums, centres, labels, errors, len(moved))


class Batch(OneBlock):
    """The block for rows that are assigned only once, which would not repay packing or margins."""

    def __init__(self, data: InMemory) -> None:
        self.data, self.total_weight = data.in_row_order(), data.total_weight

    def assign(self, centres: Array) -> Clusters:
        data = self.data
        labels, errors, *_ = neighbours(data, centres, "labels", "errors")
        sums = ClusterMeans(data.by_row(), data.weights_in_units, labels, centres)
        return _clusters_of(data, sums, centres, labels, errors, data.n_weighted)


def _clusters_of(
    data: InMemory, sums: ClusterMeans, centres: Array, labels: Array, errors: Array, n_moved: int
) -> Clusters:
    counts, means = sums.counts * data.weight_unit, sums.means.copy()
    means[counts == 0] = centres[counts == 0]
    outliers = _furthest(data, labels, errors, int(np.sum(counts == 0)))
    inertia = weighted_sum(errors, data.relative_weights) * data.weight_unit
    return Clusters(counts, means, -inertia, n_moved, outliers)


def is_wide(data: Dataset, n_clusters: int) -> bool:
    width = data.n_features
    is_enough = width >= _WIDE or (width >= _LEAST_WIDE and width * n_clusters >= _MANY_NUMBERS)
    return is_enough and data.n_rows * width >= _LEAST_WIDE_CELLS


def is_fitted_in_place(data: InMemory, n_clusters: int) -> bool:
    is_large = data.X.size * data.dtype.itemsize >= _LARGE_COPY_BYTES
    is_worthwhile = is_wide(data, n_clusters) and (n_clusters >= _FEW_CENTRES or is_large)
    return is_worthwhile and data.packed_blocks is None


def partition_of(data: InMemory, n_clusters: int) -> Partition | WidePartition:
    is_in_place = is_fitted_in_place(data, n_clusters)
    return WidePartition(data) if is_in_place else Partition(data, n_clusters)


def _furthest(data: InMemory, labels: Array, errors: Array, n_empty: int) -> tuple[Outlier, ...]:
    """The rows furthest from their centres, one for each empty cluster."""
    if n_empty == 0:
        return ()
    weights, n_empty = data.weights, min(n_empty, data.n_weighted)
    used = np.flatnonzero(weights)
    furthest = used[np.argpartition(errors[used], -n_empty)[: -n_empty - 1 : -1]]
    furthest = furthest[np.argsort(-errors[furthest], kind="stable")]
    furthest = furthest[errors[furthest] > 0]
    rows = data.take(furthest).astype(data.dtype).astype(np.float64)  # as the passes read them
    return tuple(map(Outlier, errors[furthest], labels[furthest].tolist(), weights[furthest], rows))
