"""k-means: EM with hard assignments."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.statistics import weighted_sum
from fastem._data.validation import check_parameter
from fastem._engine.loop import Loop
from fastem._engine.protocol import Result
from fastem._engine.stepwise import Arrays, Stepwise, surviving_memory
from fastem._errors import NeedsFloat64
from fastem._kernels.passes.nearest import Neighbours, nearest_pass
from fastem._models.lloyd import Clusters, Partition
from fastem._typing import FLOAT32, FLOAT64, Array, DType, Params


@dataclass(frozen=True)
class Clustering:
    """Centres, with the inertia and labels that go with exactly them."""

    centres: Array
    inertia: float
    labels: Callable[[], Any]  # for chunks this is another reading, which only the best run needs
    n_empty: int = 0  # clusters that no row could be found for

    @classmethod
    def of(cls, data: Dataset, centres: Array) -> Self:
        """By measuring every row against every centre."""
        if isinstance(data, InMemory):  # one pass gives both
            found = neighbours(data, centres, "labels", "errors")
            return cls(centres, weighted_sum(found.errors, data.weights), lambda: found.labels)
        inertia = data.reduce_chunks(functools.partial(_inertia, centres))
        return cls(centres, inertia, functools.partial(_all_labels, data, centres))


class CentreModel(Stepwise[Params]):
    """What hard and soft k-means share: their statistics are `Clusters`."""

    def centres(self, params: Any) -> Array:
        return params

    def implied_statistics(self, params: Params) -> Clusters:
        """Centres do not say how large their clusters are, so all count as equal."""
        centres = self.centres(params)
        return Clusters(np.full(len(centres), 1 / len(centres)), centres)

    def least_memory(self, params: Params, statistics: Clusters) -> float:
        return surviving_memory(statistics.counts)

    def restore(self, params: Params, arrays: Arrays) -> Clusters:
        shape = self.centres(params).shape
        counts = check_parameter(arrays["counts"], "running_statistics_", shape[:1])
        return Clusters(counts, check_parameter(arrays["means"], "running_statistics_", shape))


@dataclass(frozen=True)
class KMeansModel(CentreModel[Array]):
    """The parameters are the centres, (K, D) in float64. The bound is minus the inertia."""

    n_clusters: int

    def arrange(self, data: Dataset, params: Array, is_once: bool = False) -> Any:
        if is_once and data.dtype == FLOAT32:  # a batch may lie anywhere, unlike a fit's own rows
            distance = np.abs(params - data.statistics.mean).max()
            if distance > 1e10 or 0 < distance < 1e-10:
                raise NeedsFloat64
        return data.seen_as(functools.partial(Partition, n_clusters=self.n_clusters))

    def e_step(self, params: Array, block: Partition) -> Clusters:
        return block.assign(params)

    def m_step(self, params: Array, statistics: Clusters) -> Array:
        """Move each centre to its cluster's mean; an empty cluster takes a row from another."""
        centres, counts = statistics.means.copy(), statistics.counts.copy()
        for k, outlier in statistics.refills:
            donor, weight = outlier.cluster, outlier.weight
            centres[k] = outlier.row
            counts[donor] -= weight
            if counts[donor] > 1e-6 * weight:
                centres[donor] += weight / counts[donor] * (centres[donor] - outlier.row)
        return centres

    def conclude(self, blocks: Any, result: Result[Array]) -> tuple[float, Clustering]:
        """Assign the rows once more, so that the labels and inertia go with the final centres."""
        centres, data = result.params.copy(), blocks.data
        clusters = blocks.reduce(functools.partial(self.e_step, centres))
        for _ in centres:  # a refill can empty another cluster, but never itself again
            if not clusters.refills:
                break
            for k, outlier in clusters.refills:
                centres[k] = outlier.row
            clusters = blocks.reduce(functools.partial(self.e_step, centres))
        if isinstance(blocks, Partition):
            labels = functools.partial(
                _labels_with_weightless, blocks.data, blocks.labels(), centres
            )
        else:
            labels = functools.partial(_all_labels, data, centres)
        found = Clustering(centres, -clusters.objective, labels, int(np.sum(clusters.counts == 0)))
        return clusters.objective / data.total_weight, found


def lloyd_loop(data: Dataset, max_iter: int, tol: float, is_given: bool = False) -> Loop:
    """Stop when no row changes cluster, or the centres are as still as `centres_still` asks."""
    are_still = centres_still(data, tol, is_given)
    return Loop(
        max_iter,
        has_converged=lambda step: (
            step.statistics.n_moved == 0 or are_still(step.before, step.after)
        ),
    )


def centres_still(
    data: Dataset, tol: float, is_given: bool = False
) -> Callable[[Array, Array], bool]:
    """Whether the centres' squared movement is at most `tol` times the features' mean variance.

    That is their variance within clusters; or, if the start `is_given`, scikit-learn's whole one.
    """
    columns = data.statistics
    limit = tol * (columns.variance if is_given else columns.scale.variance).mean()
    # On chunks the sums are taken afresh each time, with new rounding.
    rounding = 0.0 if isinstance(data, InMemory) else 1e-15

    def are_still(before: Array, after: Array) -> bool:
        noise = rounding * (np.abs(after) + np.sqrt(columns.scale.variance)) if rounding else 0
        return (np.maximum(np.abs(after - before) - noise, 0) ** 2).sum() <= limit

    return are_still


def lloyd(data: Dataset, centres: Array, loop: Loop) -> Clustering:
    """A whole run of k-means, as other models' starts make."""
    model = KMeansModel(len(centres))
    blocks = model.arrange(data, centres)
    return model.conclude(blocks, loop.run(model, blocks, centres))[1]


def neighbours(rows: InMemory, centres: Array, *wanted: str) -> Neighbours:
    """The fields of `Neighbours` that are `wanted`."""
    out = Neighbours.allocate(rows.n_rows, len(centres), rows.dtype, *wanted)
    centres = centres.astype(rows.dtype, order="C")
    for part, view in rows.views():
        nearest_pass(view, centres, Neighbours(*(array[part] for array in out)))
    return out


def measure(centres: Array, wanted: str, dtype: DType, X: Array) -> Array:
    """One field of `Neighbours`. It is found again in float64 if a square overflowed float32."""
    found = getattr(neighbours(InMemory.of(X, dtype=dtype), centres, wanted), wanted)
    if dtype == FLOAT32 and wanted != "labels" and found.max() == np.inf:
        return measure(centres, wanted, FLOAT64, X)
    return found


def _all_labels(data: Dataset, centres: Array) -> Any:
    return data.label(functools.partial(measure, centres, "labels", data.dtype), len(centres))


def _inertia(centres: Array, rows: InMemory) -> float:
    return weighted_sum(neighbours(rows, centres, "errors").errors, rows.weights)


def _labels_with_weightless(rows: InMemory, labels: Array, centres: Array) -> Array:
    """A partition holds no rows of weight zero, so those are measured apart."""
    if rows.n_weighted < rows.n_rows:
        weightless = rows.weights == 0
        labels[weightless] = neighbours(rows.subset(weightless, None), centres, "labels").labels
    return labels
