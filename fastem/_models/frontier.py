"""k-means of rows that are dear to read: only those near a boundary between clusters are kept.

The others stay in their clusters until the centres have moved some way, so their sums can stand
for them. The steps are exactly Lloyd's. This is near to the retained and discarded sets of Bradley,
Fayyad and Reina (1998), "Scaling clustering algorithms to large databases".
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.sources import joined
from fastem._data.statistics import weighted_sum
from fastem._kernels.micro.ranking import rounding_slack
from fastem._kernels.passes.clusters import ClusterMeans
from fastem._models.lloyd import Clusters, partition_of
from fastem._models.neighbours import neighbours
from fastem._policy import POLICY
from fastem._typing import Array, T


@dataclass(frozen=True)
class Frontier:
    """What one reading leaves."""

    doubtful: list[InMemory]
    settled: Clusters  # of all the other rows
    margin: float  # each of those is at least this much nearer to its own centre than to any other

    @classmethod
    def read(cls, data: Dataset, centres: Array) -> "Frontier":
        fraction = POLICY.frontier_bytes / (data.n_weighted * data.n_features * data.dtype.itemsize)
        found = data.reduce_chunks(functools.partial(_frontier_of_chunk, centres, fraction))
        rows = replace(joined(found.doubtful), dtype=data.dtype)
        return replace(found, doubtful=[rows.with_statistics(data.statistics)])

    def __add__(self, other: Self) -> Self:
        margin = min(self.margin, other.margin)
        return type(self)(self.doubtful + other.doubtful, self.settled + other.settled, margin)


def _frontier_of_chunk(centres: Array, fraction: float, chunk: InMemory) -> Frontier:
    labels, errors, runner_up, _ = neighbours(chunk, centres, "labels", "errors", "runner_up")
    slack, weights = rounding_slack(chunk.X[:0].astype(chunk.dtype)), chunk.weights
    margins = np.sqrt(runner_up) * (1 - slack) - np.sqrt(errors) * (1 + slack)
    some = np.sort(margins[weights > 0][:: 1 + chunk.n_weighted // 4096])
    margin = some[min(int(fraction * len(some)) + 1, len(some) - 1)] if fraction < 1 else np.inf
    kept = np.flatnonzero((margins < margin) & (weights > 0))
    kept = kept if len(kept) else weights.argmax(keepdims=True)
    others = weights.copy()
    others[kept] = 0
    sums = ClusterMeans(chunk.by_row(), others, labels, centres)
    settled = Clusters(sums.counts, sums.means, -weighted_sum(errors, others))
    return Frontier([chunk.subset(kept, weights[kept])], settled, float(margin))


class FrontierPartition:
    """The block of k-means for chunks. It reads them again only when a margin is used up."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.total_weight = data, data.total_weight
        self._frontier: Frontier | None = None
        self._last: Array | None = None  # the centres of the step before
        self._margin = np.inf  # of the last frontier

    def reduce(self, function: Callable[[Self], T]) -> T:
        return function(self)

    def assign(self, centres: Array) -> Clusters:
        centres = centres.astype(self.data.dtype).astype(np.float64)  # as the passes round them
        last, self._last = self._last, centres
        if self._frontier and not _closing(self._origins, centres) < self._margin:
            self._frontier = self._partition = None
        if self._frontier is None:
            if last is not None and _closing(last, centres) > self._margin:  # it would not last
                return self._read_all(centres)
            self._frontier, self._origins = Frontier.read(self.data, centres), centres
            self._partition = partition_of(self._frontier.doubtful[0], len(centres))
            self._margin = self._frontier.margin
        settled = self._frontier.settled
        before, after = (((settled.means - each) ** 2).sum(1) for each in (self._origins, centres))
        objective = settled.objective - settled.counts @ (after - before)
        assert self._partition is not None
        found = self._partition.assign(centres) + replace(settled, objective=objective)
        # An empty cluster takes the furthest row of all.
        return found if found.counts.all() else self._read_all(centres)

    def _read_all(self, centres: Array) -> Clusters:
        return self.data.reduce_chunks(functools.partial(_assign_chunk, centres))


def _closing(before: Array, after: Array) -> float:
    """The most by which this movement could shrink any row's margin."""
    return float(np.sort(np.linalg.norm(after - before, axis=1))[-2:].sum())


def _assign_chunk(centres: Array, chunk: InMemory) -> Clusters:
    return partition_of(chunk, len(centres)).assign(centres)
