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
from fastem._models.frontier import Frontier
from fastem._policy import POLICY
from fastem._starts.candidates import Candidates
from fastem._typing import Array


@dataclass(frozen=True)
class CodebookSearch:
    is_spherical: bool
    least_shift: float  # it ends with a sweep in which the centres' squared movement is no more
    report: Callable[[str], None]

    def __call__(self, data: Dataset, centres: Array, rng: np.random.RandomState | None) -> Array:
        """Better centres. Clusters are merged and split only in memory, and only with an `rng`."""
        if isinstance(data, InMemory):
            return self._settle(Candidates(data, centres, self.is_spherical), rng)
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
        for number in range(1, POLICY.codebook_rounds + 1):
            n_renewed, shift, n_moved = rows.renew(), 0.0, 0
            for _ in range(POLICY.codebook_sweeps):
                shift = rows.sweep(1.0 if number <= POLICY.full_pull_rounds else POLICY.late_pull)
                if shift <= self.least_shift:
                    break
            if rng and number <= POLICY.search_rounds:
                n_moved, is_worth_repeating = _regroup(rows, number, rng)
                rng = rng if is_worth_repeating else None
            self.report(f"round {number}, {n_renewed} rows renewed, {n_moved} centres moved")
            if shift <= self.least_shift and not n_moved and not rows.are_any_stale():
                break
        return rows.centres()


def _regroup(rows: Candidates, number: int, rng: np.random.RandomState) -> tuple[int, bool]:
    """Merge clusters to free centres for splitting others. Say how many, and whether to go on."""
    gains, are_parted = rows.splits(rng)
    costs, partners = rows.merges()
    # Neighbours will close up around a merge, and the fewer the dimensions the more that saves.
    discount = max(POLICY.least_discount, rows.dimension / POLICY.undiscounted_dimension)
    discount = min(1, discount * POLICY.discount_growth ** (number - 1))
    freed, split = _moves(discount * costs, partners, gains)
    if not freed:
        return 0, False
    rows.regroup(np.array(freed), partners[freed], np.array(split), are_parted)
    is_clear = (gains[split] > POLICY.clear_move * costs[freed]).any()
    is_early = discount < 1 or number < POLICY.usual_regroupings
    return len(freed), bool(is_clear) or (is_early and len(freed) > POLICY.few_moves * len(costs))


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
