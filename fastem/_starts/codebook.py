"""The start of k-means for many centres or wide rows, which costs a few passes at any size.

Rows move among their nearest few centres. Between sweeps, pairs of clusters are merged and others
split: as in Ball and Hall (1965), "ISODATA, a novel method of data analysis and pattern
classification", but judged by the inertia alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.statistics import weighted_sum
from fastem._models.frontier import Frontier
from fastem._models.neighbours import neighbours
from fastem._policy import POLICY
from fastem._starts.candidates import Candidates, Groups
from fastem._typing import Array


@dataclass(frozen=True)
class CodebookSearch:
    is_spherical: bool
    least_shift: float  # it ends with a sweep in which the centres' squared movement is no more
    report: Callable[[str], None]

    def __call__(self, data: Dataset, centres: Array, rng: np.random.RandomState | None) -> Array:
        """Better centres. Clusters are merged and split only in memory, and only with an `rng`."""
        if isinstance(data, InMemory):
            rows = Candidates(data, centres, self.is_spherical)
            centres = self._settle(rows, rng)
            return self._with_strays(data, rows, centres, rng) if rng else centres
        for _ in range(POLICY.codebook_readings):
            frontier = Frontier.read(data, centres)
            if not frontier.doubtful:
                break
            rows = Candidates(frontier.doubtful[0], centres, self.is_spherical, frontier.settled)
            before, centres = centres, self._settle(rows, None)
            if ((centres - before) ** 2).sum() <= self.least_shift:
                break
        return centres

    def _settle(self, rows: Candidates, rng: np.random.RandomState | None) -> Array:
        regroup = rng and _Regrouping(rows, rng)
        for number in range(1, POLICY.codebook_rounds + 1):
            n_renewed, shift = rows.renew(), 0.0
            for _ in range(POLICY.codebook_sweeps):
                shift = rows.sweep(1.0 if number <= POLICY.full_pull_rounds else POLICY.late_pull)
                if shift <= self.least_shift:
                    break
            n_moved = regroup(number) if regroup and not regroup.is_over else 0
            self.report(f"round {number}, {n_renewed} rows renewed, {n_moved} centres moved")
            if shift <= self.least_shift and not n_moved and not rows.are_any_stale():
                break
        return rows.centres()

    def _with_strays(
        self, data: InMemory, rows: Candidates, best: Array, rng: np.random.RandomState
    ) -> Array:
        """Give centres to groups of strays. Their gains are guesses, so each try is measured."""
        least = None
        for _ in range(POLICY.stray_tries):
            if not _move(rows, *rows.merges(), rows.strays())[0]:
                break
            least = _inertia(data, best) if least is None else least
            centres = self._settle(rows, rng)
            gain = least - _inertia(data, centres)
            if gain <= POLICY.search_least_gain * least / len(best):
                return centres if gain > 0 else best
            best, least = centres, least - gain
        return best


def _inertia(data: InMemory, centres: Array) -> float:
    return weighted_sum(neighbours(data, centres, "errors").errors, data.relative_weights)


@dataclass
class _Regrouping:
    """Merges clusters, to free centres for splitting others.

    Neighbours close up around a merge, and the fewer the dimensions the more that saves. So merges
    are at first charged a part of their cost. Rounds at the whole cost undo any that were wrong.
    """

    rows: Candidates
    rng: np.random.RandomState
    discount: float = 1.0
    has_gambled: bool = False
    is_over: bool = False

    def __call__(self, number: int) -> int:
        """One round. Return how many centres it moved."""
        rows = self.rows
        if number == 1:
            wanted = rows.dimension / POLICY.undiscounted_dimension
            self.discount = float(np.clip(wanted, POLICY.least_discount, 1))
        groups, (costs, partners) = rows.splits(self.rng), rows.merges()
        freed, split = _move(rows, self.discount * costs, partners, groups)
        are_many = len(freed) > POLICY.few_moves * len(costs)
        self.has_gambled |= self.discount < 1
        self.discount = min(1, self.discount * POLICY.discount_growth) if are_many else 1
        is_clear = (groups.gains[split] > POLICY.clear_move * costs[freed]).any()
        is_promising = (
            is_clear or self.has_gambled or (are_many and number < POLICY.usual_regroupings)
        )
        self.is_over = not (freed and is_promising) or number == POLICY.most_regroupings
        return len(freed)


def _move(
    rows: Candidates, costs: Array, partners: Array, groups: Groups
) -> tuple[list[int], list[int]]:
    """Merge some clusters into their partners, and give each a group instead. None is in two."""
    freed: list[int] = []
    chosen: list[int] = []
    taken: set[int] = set()
    by_gain = iter(np.argsort(-groups.gains, kind="stable").tolist())
    for k in np.argsort(costs, kind="stable").tolist():
        pair = {k, int(partners[k])}
        if pair & taken:
            continue
        best = next((each for each in by_gain if each not in taken and each not in pair), None)
        if best is None or not groups.gains[best] > costs[k]:
            break
        freed.append(k)
        chosen.append(best)
        taken |= {best, *pair}
    if freed:
        rows.regroup(np.array(freed), partners[freed], np.array(chosen), groups)
    return freed, chosen
