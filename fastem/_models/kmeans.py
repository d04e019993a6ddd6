"""k-means: EM with hard assignments."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.few_rows import as_arrays
from fastem._data.in_memory import InMemory
from fastem._data.statistics import weighted_sum
from fastem._data.validation import check_parameter
from fastem._engine.driver import finish
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial, Outcome, Result, Step, Stop, replayed
from fastem._engine.stepwise import Arrays, Stepwise, surviving_memory
from fastem._errors import NeedsFloat64
from fastem._kernels.runtime.vectors import dense
from fastem._models.frontier import FrontierPartition
from fastem._models.lloyd import Batch, Clusters, partition_of
from fastem._models.neighbours import measure, neighbours
from fastem._models.small_kmeans import is_small, small_lloyd
from fastem._typing import FLOAT32, Array, DType, Params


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
    """The parameters are the centres, (K, D) in float64. The bound is minus the inertia.

    If it `is_spherical`, the rows and the centres have length 1. See Dhillon and Modha (2001),
    "Concept decompositions for large sparse text data using clustering".
    """

    n_clusters: int
    is_spherical: bool = False

    def arrange(self, data: Dataset, params: Array, is_once: bool = False) -> Any:
        if is_once and data.dtype == FLOAT32:  # a batch may lie anywhere, unlike a fit's own rows
            distance = np.abs(params - data.statistics.mean).max()
            if distance > 1e10 or 0 < distance < 1e-10:
                raise NeedsFloat64
        if isinstance(data, InMemory):
            return Batch(data) if is_once else partition_of(data, self.n_clusters)
        return FrontierPartition(data)

    def e_step(self, params: Array, block: Any) -> Clusters:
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
        return directions_of(centres, params) if self.is_spherical else centres

    def run_compiled(self, data: Dataset, params: Array, loop: Loop, stop: Stop) -> Outcome | None:
        """An empty cluster is left to the general loop, which refills it."""
        rule = loop.has_converged
        if self.is_spherical or not isinstance(rule, Settled):
            return None
        if not is_small(data, len(params), stop.max_iter):
            return None
        assert isinstance(data, InMemory)
        (X, weights), limits = as_arrays(data), (stop.max_iter, rule.are_still.limit)
        found, (inertias, has_stopped, is_strict, was_empty) = small_lloyd(
            X, weights, dense(params), *limits, data.dtype == FLOAT32
        )
        if was_empty:
            return None
        labels = np.zeros(data.n_rows, np.int32)
        labels[slice(None) if data.n_weighted == data.n_rows else data.weights > 0] = found.labels
        labeller = functools.partial(_labels_with_weightless, data, labels, found.centres)
        clustering = Clustering(found.centres, float(weights @ found.errors), labeller)
        bounds = (inertias / -data.total_weight).tolist()

        def step(index: int, before: Array) -> tuple[Clusters, Array]:
            after = small_lloyd(X, weights, dense(before), 1, 0.0, False)[0].centres
            has_moved = index + 1 < len(bounds) or not is_strict
            inertia = inertias[index] if has_moved else clustering.inertia
            return Clusters(np.empty(0), after, -inertia, has_moved), after

        return Outcome(
            Result(found.centres, bounds, "converged" if has_stopped else "max_iter"),
            None,
            lambda: (-clustering.inertia / data.total_weight, clustering),
            lambda: replayed(params, bounds, step),
        )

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
        if isinstance(data, InMemory):
            labels = functools.partial(
                _labels_with_weightless, blocks.data, blocks.labels(), centres
            )
        else:
            labels = functools.partial(_all_labels, data, centres)
        found = Clustering(centres, -clusters.objective, labels, int(np.sum(clusters.counts == 0)))
        return clusters.objective / data.total_weight, found


@dataclass(frozen=True)
class Stillness:
    """Whether the centres' squared movement is at most the limit."""

    limit: float
    spread: Array | None  # of each feature, if every pass takes its sums afresh, with new rounding

    def __call__(self, before: Array, after: Array) -> bool:
        steps = after - before
        if self.spread is not None:
            steps = np.maximum(np.abs(steps) - 1e-15 * (np.abs(after) + self.spread), 0)
        return np.vdot(steps, steps) <= self.limit


@dataclass(frozen=True)
class Settled:
    """Whether no row changed cluster, or the centres are as still as they need be."""

    are_still: Stillness

    def __call__(self, step: Step[Array]) -> bool:
        return step.statistics.n_moved == 0 or self.are_still(step.before, step.after)


def lloyd_loop(data: Dataset, max_iter: int, tol: float, is_given: bool = False) -> Loop:
    return Loop(max_iter, has_converged=Settled(centres_still(data, tol, is_given)))


def centres_still(data: Dataset, tol: float, is_given: bool = False) -> Stillness:
    """The limit is `tol` times the features' mean variance.

    That is their variance within clusters; or, if the start `is_given`, scikit-learn's whole one.
    """
    columns = data.statistics
    variance = columns.variance if is_given else columns.scale.variance
    spread = None if isinstance(data, InMemory) else np.sqrt(columns.scale.variance)
    return Stillness(float(tol * variance.sum() / len(variance)), spread)


def lloyd(data: Dataset, centres: Array, loop: Loop) -> Clustering:
    """A whole run of k-means, as other models' starts make."""
    return finish(KMeansModel(len(centres)), data, Initial(centres), loop).conclude()[1]


def directions_of(means: Array, fallbacks: Array) -> Array:
    """The means over their lengths. Rows that cancel have no direction, and any will do."""
    lengths = np.sqrt(np.vecdot(means, means))[:, None]
    return np.where(lengths > 1e-100, means / np.maximum(lengths, 1e-100), fallbacks)


def _all_labels(data: Dataset, centres: Array) -> Any:
    return data.label(functools.partial(_labels, centres, data.dtype), len(centres))


def _labels(centres: Array, dtype: DType, X: Array) -> Array:
    return measure(InMemory.of(X, dtype=dtype), centres, "labels")


def _inertia(centres: Array, rows: InMemory) -> float:
    return weighted_sum(neighbours(rows, centres, "errors").errors, rows.weights)


def _labels_with_weightless(rows: InMemory, labels: Array, centres: Array) -> Array:
    """A partition holds no rows of weight zero, so those are measured apart."""
    if rows.n_weighted < rows.n_rows:
        weightless = rows.weights == 0
        labels[weightless] = neighbours(rows.subset(weightless, None), centres, "labels").labels
    return labels
