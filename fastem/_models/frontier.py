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

from fastem._data.block import WEIGHTS
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.sources import joined
from fastem._data.statistics import add
from fastem._kernels.micro.ranking import rounding_slack
from fastem._kernels.passes.clusters import ClusterMeans, set_doubtful_apart
from fastem._models.lloyd import Clusters, partition_of
from fastem._models.neighbours import neighbours
from fastem._policy import POLICY
from fastem._typing import Array, T


@dataclass(frozen=True)
class Frontier:
    """What one reading leaves."""

    doubtful: list[InMemory]  # joined into one, or none, once all the chunks have been read
    settled: Clusters  # of all the other rows
    margin: float  # each of those is at least this much nearer to its own centre than to any other

    @classmethod
    def read(cls, data: Dataset, centres: Array, keeps_rows: bool = True) -> "Frontier":
        affordable = POLICY.frontier_bytes / (data.n_rows * data.n_features * data.dtype.itemsize)
        fraction = np.inf if affordable >= 1 else min(affordable, POLICY.most_frontier)
        found = data.reduce_chunks(
            functools.partial(_frontier_of_chunk, centres, fraction if keeps_rows else 0)
        )
        rows = replace(joined(found.doubtful), dtype=data.dtype).with_statistics(data.statistics)
        return replace(found, doubtful=[rows] if rows.n_rows else [])

    def __add__(self, other: Self) -> Self:
        margin = min(self.margin, other.margin)
        return type(self)(self.doubtful + other.doubtful, self.settled + other.settled, margin)


def _frontier_of_chunk(centres: Array, fraction: float, chunk: InMemory) -> Frontier:
    labels, errors, runner_up, _ = neighbours(chunk, centres, "labels", "errors", "runner_up")
    others, kept = chunk.weights.astype(np.float64), np.empty(chunk.n_rows, np.intp)
    some = slice(None, None, 1 + chunk.n_rows // 2048)
    with np.errstate(invalid="ignore"):  # a weightless row may be infinitely far from all
        margins = np.sort(np.nan_to_num(np.sqrt(runner_up[some]) - np.sqrt(errors[some])))
    margin = (
        np.inf
        if fraction >= 1
        else float(margins[int(fraction * len(margins))])
        if fraction
        else -np.inf
    )
    count, inertia, largest = set_doubtful_apart(errors, runner_up, margin, others, kept)
    sums = ClusterMeans(chunk.by_row(), others, labels, centres)
    weights = chunk.extras.get(WEIGHTS)
    doubtful = chunk.subset(kept[:count], None if weights is None else weights[kept[:count]])
    # The margins were rounded, by no more than this for the furthest row.
    slack = rounding_slack(chunk.X[:0].astype(chunk.dtype))
    sure = margin * (1 - slack) - 2 * slack * largest**0.5
    return Frontier([doubtful], Clusters(sums.counts, sums.means, -inertia), sure)


class FrontierPartition:
    """The block of k-means for chunks. It reads them again only when a margin is used up."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.total_weight = data, data.total_weight
        self._frontier: Frontier | None = None
        self._origins: Array  # the centres for which it was read
        self._last: Array | None = None  # the centres of the step before
        self._margin = np.inf  # of the last frontier

    def reduce(self, function: Callable[[Self], T]) -> T:
        return function(self)

    def assign(self, centres: Array) -> Clusters:
        centres = centres.astype(self.data.dtype).astype(np.float64)  # as the passes round them
        last, self._last = self._last, centres
        if self._frontier and not _closing(self._origins, centres) < self._frontier.margin:
            self._frontier, self._partitions = None, []
        if self._frontier is None:
            # No rows are kept if another step like the last would use up their margin.
            is_lasting = last is None or _closing(last, centres) < self._margin
            self._frontier, self._origins = Frontier.read(self.data, centres, is_lasting), centres
            self._partitions = [
                partition_of(rows, len(centres)) for rows in self._frontier.doubtful
            ]
            self._margin = self._frontier.margin if is_lasting else self._margin
            n_moved = self.data.n_weighted  # for all that is known
        else:
            n_moved = 0
        settled = self._frontier.settled
        before, after = (((settled.means - each) ** 2).sum(1) for each in (self._origins, centres))
        objective = settled.objective - settled.counts @ (after - before)
        settled = replace(settled, objective=objective, n_moved=n_moved)
        found = add(*(each.assign(centres) for each in self._partitions), settled)
        # An empty cluster takes the furthest row of all.
        return found if found.counts.all() else self._read_all(centres)

    def _read_all(self, centres: Array) -> Clusters:
        return self.data.reduce_chunks(functools.partial(_assign_chunk, centres))


def _closing(before: Array, after: Array) -> float:
    """The most by which this movement could shrink any row's margin."""
    return float(np.sort(np.linalg.norm(after - before, axis=1))[-2:].sum())


def _assign_chunk(centres: Array, chunk: InMemory) -> Clusters:
    return partition_of(chunk, len(centres)).assign(centres)
