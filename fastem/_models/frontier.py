"""k-means of rows that are dear to read: only those near a boundary between clusters are kept.

The others stay in their clusters until the centres have moved some way, so their sums can stand
for them. The steps are exactly Lloyd's. This is near to the retained and discarded sets of Bradley,
Fayyad and Reina (1998), "Scaling clustering algorithms to large databases".
"""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastem._data.block import WEIGHTS
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.sources import joined
from fastem._data.statistics import add
from fastem._engine.protocol import OneBlock
from fastem._kernels.micro.ranking import rounding_slack
from fastem._kernels.passes.clusters import ClusterMeans, set_doubtful_apart
from fastem._models.lloyd import Clusters, Partition, WidePartition, partition_of
from fastem._models.neighbours import neighbours
from fastem._policy import POLICY
from fastem._typing import Array


@dataclass(frozen=True)
class Frontier:
    """What one reading leaves."""

    centres: Array
    doubtful: list[InMemory]  # joined into one, or none, once all the chunks have been read
    settled: Clusters  # of all the other rows
    margin: float  # each of those is at least this much nearer to its own centre than to any other

    @classmethod
    def read(cls, data: Dataset, centres: Array, keeps_rows: bool = True) -> "Frontier":
        affordable = POLICY.frontier_bytes / (data.n_rows * data.n_features * data.dtype.itemsize)
        fraction = 1 if affordable >= 1 else min(affordable, POLICY.most_frontier)
        found = data.reduce_chunks(
            functools.partial(_frontier_of_chunk, centres, fraction if keeps_rows else 0)
        )
        rows = replace(joined(found.doubtful), dtype=data.dtype).with_statistics(data.statistics)
        return replace(found, doubtful=[rows] if rows.n_rows else [])

    def __add__(self, other: Self) -> Self:
        margin = min(self.margin, other.margin)
        return type(self)(
            self.centres, self.doubtful + other.doubtful, self.settled + other.settled, margin
        )

    def settled_at(self, centres: Array) -> Clusters | None:
        """None if other centres could take a settled row, or the inertia would lose its digits."""
        if not _closing(self.centres, centres) < self.margin:
            return None
        settled = self.settled
        before, after = (((settled.means - each) ** 2).sum(1) for each in (self.centres, centres))
        objective = settled.objective - settled.counts @ (after - before)
        return replace(settled, objective=objective) if 2 * objective <= settled.objective else None


def _frontier_of_chunk(centres: Array, fraction: float, chunk: InMemory) -> Frontier:
    labels, errors, runner_up, _ = neighbours(chunk, centres, "labels", "errors", "runner_up")
    others, kept = chunk.weights_in_units.copy(), np.empty(chunk.n_rows, np.intp)
    margin = _quantile_of_margins(errors, runner_up, fraction)
    count, inertia, largest = set_doubtful_apart(errors, runner_up, margin, others, kept)
    sums = ClusterMeans(chunk.by_row(), others, labels, centres)
    weights = chunk.extras.get(WEIGHTS)
    doubtful = chunk.subset(kept[:count], None if weights is None else weights[kept[:count]])
    # The margins were rounded, by no more than this for the furthest row.
    slack = rounding_slack(chunk.X[:0].astype(chunk.dtype))
    sure = margin * (1 - slack) - 2 * slack * largest**0.5
    return Frontier(
        centres,
        [doubtful],
        Clusters(sums.counts, sums.means, -inertia).scaled(chunk.weight_unit),
        sure,
    )


def _quantile_of_margins(errors: Array, runner_up: Array, fraction: float) -> float:
    """Under which about this fraction of the rows lie."""
    if not 0 < fraction < 1:
        return np.inf if fraction else -np.inf
    some = slice(None, None, 1 + len(errors) // 2048)
    with np.errstate(invalid="ignore"):  # a weightless row may be infinitely far from all
        margins = np.sort(np.nan_to_num(np.sqrt(runner_up[some]) - np.sqrt(errors[some])))
    return float(margins[int(fraction * len(margins))])


class FrontierPartition(OneBlock):
    """The block of k-means for chunks. It reads them again only when a frontier no longer holds."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.total_weight = data, data.total_weight
        self._frontier: Frontier | None = None
        self._partitions: list[Partition | WidePartition] = []  # of its doubtful rows
        self._last: Array | None = None  # the centres of the step before
        self._margin = np.inf  # of the last frontier that kept rows

    def assign(self, centres: Array) -> Clusters:
        centres = centres.astype(self.data.dtype).astype(np.float64)  # as the passes round them
        settled = (self._frontier and self._frontier.settled_at(centres)) or self._read(centres)
        found = add(*(each.assign(centres) for each in self._partitions), settled)
        self._last = centres
        if found.counts.all():
            return found
        return self.data.reduce_chunks(functools.partial(_assign_chunk, centres))  # for the refills

    def _read(self, centres: Array) -> Clusters:
        """No rows are kept if another step like the last would use up their margin."""
        is_lasting = self._last is None or _closing(self._last, centres) < self._margin
        self._frontier, self._partitions = None, []  # so that only one is held at a time
        self._frontier = frontier = Frontier.read(self.data, centres, is_lasting)
        self._partitions = [partition_of(rows, len(centres)) for rows in frontier.doubtful]
        self._margin = frontier.margin if is_lasting else self._margin
        return replace(frontier.settled, n_moved=self.data.n_weighted)  # for all that is known


def _closing(before: Array, after: Array) -> float:
    """The most by which this movement could shrink any row's margin."""
    return float(np.sort(np.linalg.norm(after - before, axis=1))[-2:].sum())


def _assign_chunk(centres: Array, chunk: InMemory) -> Clusters:
    return partition_of(chunk, len(centres)).assign(centres)
