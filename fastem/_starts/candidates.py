"""Rows in clusters, each with its nearest few centres as the only candidates for its next."""

import math
from typing import NamedTuple

import numpy as np

from fastem._data.in_memory import InMemory
from fastem._formulas import per_count
from fastem._kernels.micro.rows import as_rows, padded
from fastem._kernels.passes.clusters import ClusterMeans, cheapest_partners, halve_clusters
from fastem._kernels.passes.screening import nearest_few
from fastem._kernels.passes.transfers import N_CANDIDATES, TransferPass, Transfers
from fastem._models.kmeans import directions_of
from fastem._models.lloyd import Clusters
from fastem._models.neighbours import neighbours
from fastem._policy import POLICY
from fastem._typing import Array


class Groups(NamedTuple):
    """Sets of rows that might each be given a centre."""

    gains: Array  # the inertia that each is expected to save
    members: Array  # each row's group, or −1


class Candidates:
    """It belongs to one search, and changes in place. Other rows may add `fixed` sums."""

    def __init__(
        self, data: InMemory, centres: Array, is_spherical: bool, fixed: Clusters | None = None
    ) -> None:
        data = (data.widened() if data.statistics.are_remote() else data).in_row_order()
        self._rows, self._dtype, self._is_spherical = data.by_row(), data.dtype, is_spherical
        self._fixed = fixed and fixed.scaled(1 / data.weight_unit)
        weights = data.weights_in_units
        labels = neighbours(data, centres, "labels").labels
        if not weights.all():
            used = np.flatnonzero(weights)
            self._rows, weights, labels = self._rows.only(used), weights[used], labels[used]
        self._state = Transfers(
            weights,
            candidates=np.repeat(labels[:, None], N_CANDIDATES, axis=1),
            due=np.zeros(len(labels)),
            counts=np.zeros(len(centres)),
            means=padded(centres, data.dtype),
            lengths=np.zeros(len(centres)),
            travels=np.zeros(len(centres)),
            pull=1.0,
            effect=1.0,
        )
        self._means = self._state.means[:, : data.n_features]
        self._take_means()
        self.dimension = math.nan  # that the rows fill, once they have candidates
        # A usual centre's travel, up to where they were last seen; and for each row, what that will
        # be when a centre that is no candidate may have come near.
        self._travel, self._seen = 0.0, self._rough_centres()
        self._stale = np.full(len(labels), -np.inf)
        # Each row's least error over its last candidate's, as they were when it was renewed.
        self._doubts = np.zeros(len(labels))

    def sweep(self, pull: float) -> float:
        """As for `TransferPass`."""
        self._state = self._state._replace(pull=pull)
        return self._pass.sweep(self._state)

    def are_any_stale(self) -> bool:
        before, self._seen = self._seen, self._rough_centres()
        self._travel += float(np.linalg.norm(self._seen - before)) / math.sqrt(len(before))
        return bool(self._stale.min() < self._travel)

    def renew(self) -> int:
        """Find new candidates for the rows whose own may be stale. Return how many those are."""
        if not self.are_any_stale():
            return 0
        indices = np.flatnonzero(self._stale < self._travel)
        found = nearest_few(self._rows.only(indices), self._seen, N_CANDIDATES, self._dtype)
        if math.isnan(self.dimension):
            self.dimension = _dimension(found.errors)
            effect = min(1.0, POLICY.travel_effect / math.sqrt(self.dimension))
            self._state = self._state._replace(effect=max(effect, POLICY.least_travel_effect))
        self._pass.take_candidates(self._state, indices, found.labels, found.errors)
        self._doubts[indices] = per_count(found.errors[:, 0], found.errors[:, -1])
        margins = np.maximum(np.sqrt(found.errors[:, -1]) - np.sqrt(found.errors[:, 0]), 0)
        effect = max(self._state.effect, POLICY.least_stranger_effect)
        self._stale[indices] = self._travel + margins / effect
        return len(indices)

    def splits(self, rng: np.random.RandomState) -> Groups:
        """A part of each cluster, with that cluster's number."""
        state, draws = self._state, rng.random_sample(self._rows.n_rows)
        labels, rules = state.candidates[:, 0], (POLICY.search_split_step, self._is_spherical)
        gains, are_parted = halve_clusters(
            self._rows, state.weights, labels, state.means, draws, *rules
        )
        return Groups(gains, np.where(are_parted, labels, -1))

    def strays(self) -> Groups:
        """Groups of the rows that are about as far from all their candidates.

        In many dimensions, a cluster that has no centre gives a row or two to each of dozens of
        others, so no split would find it. The groups are numbered after the clusters.
        """
        size = len(self._means)
        no_gains, members = np.full(size, -np.inf), np.full(len(self._doubts), -1)
        n_strays = int(POLICY.stray_fraction * len(members))
        indices = np.argsort(-self._doubts, kind="stable")[:n_strays]
        n_groups = min(math.ceil(POLICY.stray_fraction * size) + 1, n_strays)
        if n_groups < 2:
            return Groups(no_gains, members)
        rows, weights = self._rows.only(indices), self._state.weights[indices]
        errors = nearest_few(rows, self._rough_centres(), 1, self._dtype).errors[:, 0]
        # Each group starts as one of the most doubtful rows, and first takes all that are nearest.
        places, centres = np.arange(n_strays, dtype=np.int32), self._seen[:n_groups]
        labels, is_taken = places % n_groups, places < n_groups
        for step in range(POLICY.stray_steps):
            means = ClusterMeans(rows, weights * is_taken, labels, centres).means
            centres = directions_of(means, centres) if self._is_spherical else means
            found = nearest_few(rows, centres.astype(self._dtype), 1, self._dtype)
            labels, savings = found.labels[:, 0], np.maximum(errors - found.errors[:, 0], 0)
            is_taken = (savings > 0) | (step == 0)
        members[indices[is_taken]] = size + labels[is_taken]
        gains = np.bincount(labels, weights * savings, n_groups)
        # Most groups are no cluster, so they show what any centre would gain by chance.
        growth = min(POLICY.most_stray_growth, POLICY.stray_growth_per_dimension * self.dimension)
        return Groups(np.r_[no_gains, growth * (gains - np.median(gains))], members)

    def merges(self) -> tuple[Array, Array]:
        """What each cluster's cheapest merge would cost, and with which other that is."""
        state, size = self._state, len(self._means)
        found = nearest_few(as_rows(self._means.copy()), self._means, N_CANDIDATES, self._dtype)
        costs, partners = np.empty(size), np.empty(size, np.intp)
        cheapest_partners(state.counts, state.lengths, found.labels, found.errors, costs, partners)
        return costs, partners

    def regroup(self, freed: Array, partners: Array, chosen: Array, groups: Groups) -> None:
        """The `freed` clusters join their partners, and each takes one `chosen` group instead."""
        candidates, size = self._state.candidates, len(self._means)
        renamed, heirs = np.arange(size), np.full(len(groups.gains) + 1, -1)
        renamed[freed], heirs[chosen] = partners, freed
        # The last heir is no one, for the rows that are in no group.
        taken, is_changed = heirs[groups.members], np.zeros(size, bool)
        is_changed[np.r_[freed, partners, candidates[taken >= 0, 0]]] = True
        self._stale[is_changed[candidates].any(axis=1)] = -np.inf
        candidates[:, 0] = np.where(taken >= 0, taken, renamed[candidates[:, 0]])
        self._take_means(is_changed)
        self._seen[freed] = self._rough_centres()[freed]  # a leap is no part of their travel

    def centres(self) -> Array:
        means = self._take_means()
        return directions_of(means, self._seen) if self._is_spherical else means.copy()

    def _rough_centres(self) -> Array:
        lengths = self._state.lengths[:, None]
        return self._means / np.where(lengths > 1e-30, lengths, 1).astype(self._dtype)

    def _take_means(self, is_taken: Array | None = None) -> Array:
        """Afresh, and in float64: for all clusters, or for some."""
        state, labels = self._state, self._state.candidates[:, 0]
        weights = state.weights if is_taken is None else state.weights * is_taken[labels]
        sums = ClusterMeans(self._rows, weights, labels, self._means)
        found = Clusters(sums.counts, sums.means)
        found = found + self._fixed if self._fixed else found
        np.copyto(state.counts, found.counts, where=True if is_taken is None else is_taken)
        self._means[:] = found.means
        state.lengths[:] = np.linalg.norm(found.means, axis=1) if self._is_spherical else np.nan
        self._pass = TransferPass(self._rows, state.means)
        return found.means


def _dimension(errors: Array) -> float:
    """From the ratio of each row's second and third errors. Its own centre leans towards it.

    Levina and Bickel (2004), "Maximum likelihood estimation of intrinsic dimension".
    """
    logs = np.log(errors[:: 1 + len(errors) // 1024].astype(np.float64) + 1e-300)
    return math.log(2) / max(float(np.median(logs[:, 2] - logs[:, 1])), 1e-6)
