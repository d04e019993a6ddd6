"""k-means: EM with hard assignments."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastem._data.arrays import weighted_sum
from fastem._data.chunked import StreamedRows
from fastem._data.dataset import Dataset
from fastem._data.in_memory import Rows
from fastem._engine.loop import Loop, Model, Step, add_up
from fastem._kernels.passes.nearest import Neighbours, nearest_pass
from fastem._models.partition import Clusters, Partition
from fastem._typing import Array, DType


@dataclass(frozen=True)
class KMeansModel(Model[Array]):
    """The parameters are the centres, (K, D) in float64."""

    centres: Array  # to start from

    def initialize(self, data: Partition, rng: np.random.RandomState) -> Array:
        return self.centres

    def e_step(self, params: Array, block: Partition) -> Clusters:
        return block.assign(params)

    def m_step(self, params: Array, statistics: Clusters) -> Array:
        """Move each centre to its cluster's mean; an empty cluster takes a row from another."""
        centres, counts = statistics.means.copy(), statistics.counts.copy()
        for k, donor, weight, row in statistics.refills:
            centres[k] = row
            counts[donor] -= weight
            if counts[donor] > 1e-6 * weight:
                centres[donor] += weight / counts[donor] * (centres[donor] - row)
        return centres


def centres_still(rows: Dataset, tol: float) -> Callable[[Step[Array]], bool]:
    """Stop when the centres' squared movement is at most `tol` times the mean variance."""
    is_noisy = not isinstance(rows, Rows)  # a stream's sums are taken afresh, with new rounding
    mean, variance, reach = rows.summary
    rounding = 4e-16 * np.linalg.norm(np.abs(mean) + reach) if is_noisy else 0
    limit = tol * variance.mean() + rounding**2
    return lambda step: ((step.after - step.before) ** 2).sum() <= limit


def labels_or_centres_still(rows: Dataset, tol: float) -> Callable[[Step[Array]], bool]:
    still = centres_still(rows, tol)
    return lambda step: step.statistics.n_moved == 0 or still(step)


@dataclass(frozen=True)
class Clustering:
    """Centres, with the labels and inertia that go with exactly them."""

    centres: Array
    labels: Any  # arbitrary for rows of weight zero; None for a stream
    inertia: float
    n_occupied: int
    n_iter: int


def partitioned(rows: Dataset, n_clusters: int) -> Any:
    """What `KMeansModel` takes. A stream's chunks remember nothing from pass to pass."""
    if isinstance(rows, StreamedRows):
        return rows.viewed(lambda part: [Partition(part, n_clusters, may_sort=False)])
    assert isinstance(rows, Rows)
    return Partition(rows, n_clusters)


def lloyd(rows: Dataset, centres: Array, loop: Loop) -> Clustering:
    model, partition = KMeansModel(centres), partitioned(rows, len(centres))
    result = loop.climb(model, partition, centres)
    centres = result.params
    clusters = add_up(partition, functools.partial(model.e_step, centres))
    for _ in centres:  # a refill can empty another cluster, but never itself again
        if not clusters.refills:
            break
        for k, _, _, row in clusters.refills:
            centres[k] = row
        clusters = add_up(partition, functools.partial(model.e_step, centres))
    occupied = int(np.count_nonzero(clusters.counts))
    return Clustering(
        centres,
        partition.labels() if isinstance(partition, Partition) else None,
        -clusters.objective,
        occupied,
        len(result.bounds),
    )


def all_labels(rows: Dataset, centres: Array) -> Any:
    return rows.map(functools.partial(_labels, centres, rows.dtype))  # it may be lazy, and pickled


def _labels(centres: Array, dtype: DType, X: Array) -> Array:
    return neighbours(Rows(X, dtype=dtype), centres, "labels").labels


def inertia(rows: Dataset, centres: Array) -> float:
    return rows.sum(
        lambda part: weighted_sum(neighbours(part, centres, "errors").errors, part.weights)
    )


def neighbours(rows: Rows, centres: Array, *wanted: str) -> Neighbours:
    """The fields of `Neighbours` that are `wanted`."""
    dtype = rows.dtype
    n_rows = dict.fromkeys(Neighbours._fields, 0) | dict.fromkeys(wanted, len(rows.X))
    out = Neighbours(
        np.empty(n_rows["labels"], np.int32),
        np.empty(n_rows["errors"], dtype),
        np.empty(n_rows["runner_up"], dtype),
        np.empty((n_rows["distances"], len(centres)), dtype),
    )
    centres = centres.astype(dtype, order="C")
    for part, batch in rows.converted_batches():
        nearest_pass(batch, centres, Neighbours(*(array[part] for array in out)))
    return out
