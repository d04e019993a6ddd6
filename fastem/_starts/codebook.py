"""The start of k-means for many centres or wide rows, which costs a few passes at any size.

Each row keeps its nearest centres as candidates, and moves among them by `transfers.py`. Between
sweeps, pairs of clusters are merged and others split, wherever that lowers the inertia: as in Ball
and Hall (1965), "ISODATA", but by the inertia alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._kernels.micro.rows import as_rows, padded
from fastem._kernels.passes.clusters import ClusterMeans, cheapest_partners, halve_clusters
from fastem._kernels.passes.screening import Nearest, ScreeningPass
from fastem._kernels.passes.transfers import N_CANDIDATES, TransferPass, Transfers
from fastem._models.frontier import Frontier
from fastem._models.kmeans import directions_of
from fastem._models.lloyd import Clusters
from fastem._models.neighbours import neighbours
from fastem._policy import POLICY
from fastem._typing import Array


@dataclass(frozen=True)
class CodebookSearch:
    is_spherical: bool
    least_shift: float  # it ends with a sweep in which the centres' squared movement is no more
    report: Callable[[str], None]

    def __call__(self, data: Dataset, centres: Array, rng: np.random.RandomState) -> Array:
        """Better centres. Of chunks, it moves the rows that a few readings find doubtful."""
        if isinstance(data, InMemory):
            return self._settle(_Clustering(data, centres, self.is_spherical), rng)
        for _ in range(POLICY.codebook_readings):
            frontier = Frontier.read(data, centres)
            if not frontier.doubtful:
                break
            state = _Clustering(frontier.doubtful[0], centres, self.is_spherical, frontier.settled)
            before, centres = centres, self._settle(state, None)
            if ((centres - before) ** 2).sum() <= self.least_shift:
                break
        return centres

    def _settle(self, state: "_Clustering", rng: np.random.RandomState | None) -> Array:
        """With no `rng`, clusters are neither merged nor split."""
        may_regroup = True
        for number in range(1, POLICY.codebook_rounds + 1):
            state.state.pull[0] = 1 if number <= POLICY.full_pull_rounds else POLICY.late_pull
            n_renewed, shift, n_moved = state.renew_candidates(), 0.0, 0
            for _ in range(POLICY.codebook_sweeps):
                if (shift := state.sweep()) <= self.least_shift:
                    break
            if rng and may_regroup and number <= POLICY.search_rounds:
                n_moved, is_clear = state.regroup(rng)
                may_regroup = is_clear or (n_moved > 0 and number < POLICY.usual_regroupings)
            self.report(f"round {number}, {n_renewed} rows renewed, {n_moved} centres moved")
            if shift <= self.least_shift and not n_moved and not state.has_stale_rows():
                break
        return state.final_centres()


class _Clustering:
    """Rows in clusters, to which other rows may add fixed sums."""

    def __init__(
        self, data: InMemory, centres: Array, is_spherical: bool, fixed: Clusters | None = None
    ) -> None:
        data = (data.widened() if data.statistics.are_remote() else data).in_row_order()
        used = np.flatnonzero(data.weights) if data.n_weighted < data.n_rows else None
        self.rows = data.by_row() if used is None else data.by_row().only(used)
        self.dtype, self.is_spherical, self._unit = data.dtype, is_spherical, data.weight_unit
        self._fixed = fixed and fixed.scaled(1 / self._unit)
        weights, labels = data.weights / self._unit, neighbours(data, centres, "labels").labels
        weights, labels = (each if used is None else each[used] for each in (weights, labels))
        effect = np.clip(2 / math.sqrt(data.n_features), POLICY.least_travel_effect, 1)
        self.state = Transfers(
            weights,
            np.repeat(labels[:, None], N_CANDIDATES, axis=1),
            np.zeros(len(labels)),
            np.zeros(len(centres)),
            padded(centres, data.dtype),
            *np.zeros((2, len(centres))),
            float(effect),
            np.ones(1),
        )
        self._means = self.state.means[:, : data.n_features]
        self._take_means()
        # The centres' usual travel, summed over the renewals; and for each row, what it will be
        # when a centre that is no candidate may have come near.
        self._travel, self._stale = 0.0, np.full(len(labels), -np.inf)
        self._renewed_at = self._centres()

    def sweep(self) -> float:
        return self._pass.sweep()

    def has_stale_rows(self) -> bool:
        centres = self._centres()
        self._travel += math.sqrt(((centres - self._renewed_at) ** 2).sum() / len(centres))
        self._renewed_at = centres
        return bool(self._stale.min() < self._travel)

    def renew_candidates(self) -> int:
        """Return for how many rows."""
        if not self.has_stale_rows():
            return 0
        indices = np.flatnonzero(self._stale < self._travel)
        found = Nearest.allocate(len(indices), N_CANDIDATES, self.dtype)
        ScreeningPass(self._renewed_at, self.dtype)(self.rows.only(indices), found)
        self._pass.take_candidates(indices, found.labels, found.errors)
        margins = np.sqrt(found.errors[:, -1]) - np.sqrt(found.errors[:, 0])
        self._stale[indices] = self._travel + np.maximum(margins, 0) / POLICY.stranger_effect
        return len(indices)

    def regroup(self, rng: np.random.RandomState) -> tuple[int, bool]:
        """Merge pairs of clusters to free centres for splitting others.

        Return how many, and whether any such move gained clearly more than it cost.
        """
        state, labels = self.state, self.state.candidates[:, 0]
        draws, rules = rng.random_sample(len(labels)), (POLICY.search_split_step, self.is_spherical)
        gains, are_parted = halve_clusters(
            self.rows, state.weights, labels, state.means, draws, *rules
        )
        found = Nearest.allocate(len(gains), N_CANDIDATES, self.dtype)
        ScreeningPass(self._means, self.dtype)(as_rows(self._means.copy()), found)
        costs, partners = np.empty(len(gains)), np.empty(len(gains), np.intp)
        cheapest_partners(state.counts, state.lengths, *found[:2], costs, partners)
        freed, split = _moves(costs, partners, gains)
        if len(freed):
            renamed, halves = np.arange(len(gains)), np.arange(len(gains))
            renamed[freed], halves[split] = partners[freed], freed
            is_changed = (renamed != halves) | np.isin(renamed, partners[freed])
            self._stale[is_changed[state.candidates].any(axis=1)] = -np.inf
            labels[:] = np.where(are_parted, halves[renamed[labels]], renamed[labels])
            self._take_means()
            self._renewed_at[freed] = self._centres()[freed]  # a leap is no part of their travel
        return len(freed), bool((gains[split] > POLICY.clear_move * costs[freed]).any())

    def final_centres(self) -> Array:
        means = self._take_means()
        return directions_of(means, self._renewed_at) if self.is_spherical else means.copy()

    def _centres(self) -> Array:
        lengths = self.state.lengths[:, None]
        return self._means / np.where(lengths > 0, lengths, 1).astype(self.dtype)

    def _take_means(self) -> Array:
        """Afresh, and in float64."""
        state = self.state
        sums = ClusterMeans(self.rows, state.weights, state.candidates[:, 0], self._means)
        found = Clusters(sums.counts, sums.means)
        found = found + self._fixed if self._fixed else found
        state.counts[:], self._means[:] = found.counts, found.means
        state.lengths[:] = np.linalg.norm(found.means, axis=1) if self.is_spherical else np.nan
        self._pass = TransferPass(self.rows, state)
        return found.means


def _moves(costs: Array, partners: Array, gains: Array) -> tuple[list[int], list[int]]:
    """The clusters to merge into their partners, and for each another to split. None is in two."""
    freed: list[int] = []
    split: list[int] = []
    taken: set[int] = set()
    by_gain = iter(np.argsort(-gains, kind="stable").tolist())
    for k in np.argsort(costs, kind="stable").tolist():
        pair = {k, int(partners[k])}
        if pair & taken:
            continue
        best = next((each for each in by_gain if each not in taken and each not in pair), None)
        if best is None or not gains[best] > costs[k]:
            break
        freed.append(k)
        split.append(best)
        taken |= {best, *pair}
    return freed, split
