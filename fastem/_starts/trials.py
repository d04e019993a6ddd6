"""Short runs of EM on a sample, by which a search compares starts within its budget.

Biernacki, Celeux and Govaert (2003), "Choosing starting values for the EM algorithm". The rules for
which of two is better are fastem's own.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.spatial.distance import cdist

from fastem._data.in_memory import InMemory
from fastem._data.statistics import weighted_sum
from fastem._engine.driver import run
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial, Result, Step
from fastem._formulas import per_count
from fastem._models.gaussian.layout import LAYOUTS, Layout
from fastem._policy import POLICY
from fastem._starts.split import natural_units
from fastem._typing import Array

Trial = Result[Any]

# The density is sampled at this many points on the way from a mean to each of its nearest few.
_POINTS_ON_THE_WAY, _NEIGHBOURS = 9, 4


class Builder(ABC):
    """How one kind of mixture is made from a label for each row. That is all that a search needs.

    The parameters that it gives must `infer` "responsibilities" and "evidence".
    """

    model: Any
    # False for a user's family. Its code may assume one size, and its rows may not be points.
    is_built_in: ClassVar[bool] = True

    @property
    def layout(self) -> Layout:
        """That of the Gaussians which are most like its components."""
        return LAYOUTS["diag"]

    @abstractmethod
    def build(self, rows: InMemory, labels: Array, size: int) -> Initial: ...

    @abstractmethod
    def component_size(self, n_features: int) -> int:
        """About how many parameters one component has."""

    def extra_work(self, n_features: int) -> float:
        """The multiply-adds that one component costs to build, besides a pass."""
        return 0.0


@dataclass
class Trials:
    builder: Builder
    size: int
    rows: InMemory
    sample: InMemory  # which stands for them
    steps_left: float  # of the budget, in steps of EM on the sample
    build_steps: float  # what one `build` costs
    _checked: tuple[Trial | None, float] = None, 0.0  # the best trial, and its score on all rows

    def build(self, labels: Array, times: int = 1, rows: InMemory | None = None) -> Initial:
        """A mixture of this many `times` the size."""
        self.steps_left -= times * self.build_steps
        return self.builder.build(rows or self.sample, labels, times * self.size)

    def infer(self, params: Any, wanted: str) -> Array:
        self.steps_left -= 1
        return params.infer(self.sample.X, wanted, self.sample.dtype)

    def run(self, initial: Initial, goal: float = -math.inf, most: int | None = None) -> Trial:
        """A run is given up if it could not reach the `goal`, even at its present pace."""
        n_steps = most or POLICY.trial_steps

        def is_over(step: Step[Any]) -> bool:
            hope = step.bound + step.gain * (n_steps - step.iteration + 1)
            return step.gain < POLICY.trial_tol or hope < goal

        result = run(self.builder.model, self.sample, initial, Loop(n_steps, has_converged=is_over))
        self.steps_left -= len(result.bounds)
        return result

    def noise(self, labels: Array) -> Array:
        """What each component could gain a row by fitting the sample's own noise, if it is one."""
        if self.sample.n_rows >= self.rows.n_weighted:
            return np.zeros(self.size)
        weights = self.sample.weights / self.sample.total_weight
        sums = (np.bincount(labels, each, self.size) for each in (weights**2, weights))
        return per_count(*sums) * self.builder.component_size(self.rows.n_features) / 2

    def better(self, best: Trial, labels: Array) -> Trial | None:
        """The run from these labels, if it beats the `best` so far."""
        # A rare group may be worth less than noise, so close contests are decided on all the rows.
        noise = POLICY.noise_margin * self.noise(labels).max()
        found = self.run(self.build(labels), best.bound - noise)
        gain = found.bound - best.bound
        if gain < POLICY.trial_tol - noise:
            return None
        if gain * self.size > POLICY.clear_gain:
            return found
        # Tails that are not quite Gaussian can be worth a little more than a whole cluster is.
        if self.builder.is_built_in and self._is_clustering(best) > self._is_clustering(found):
            return None
        if noise:
            if self._checked[0] is not best:
                self._checked = best, self._on_all_rows(best)
            if (score := self._on_all_rows(found)) < self._checked[1] + POLICY.trial_tol:
                return None
            self._checked = found, score
        return found

    def _on_all_rows(self, trial: Trial) -> float:
        rows = self.rows
        self.steps_left -= rows.n_rows / self.sample.n_rows / 2
        evidence = trial.params.infer(rows.X, "evidence", rows.dtype)
        return weighted_sum(evidence, rows.relative_weights) / rows.n_weighted

    def _is_clustering(self, trial: Trial) -> bool:
        """Whether each component is large, and the way from its mean to any higher one dips."""
        rows = self.sample
        table = self.infer(trial.params, "responsibilities") * rows.weights[:, None]
        counts = table.sum(axis=0)
        if counts.min() < POLICY.least_cluster * counts.mean():
            return False
        means = per_count(table.T @ rows.X.astype(np.float64), counts[:, None])
        scaled = means / natural_units(self.builder.layout, rows.statistics.scale.variance)
        ends = means[np.argsort(cdist(scaled, scaled), axis=1)[:, 1 : 1 + _NEIGHBOURS]]
        ways = np.linspace(means[:, None], ends, _POINTS_ON_THE_WAY)
        heights = trial.params.infer(ways.reshape(-1, rows.n_features), "evidence")
        heights = heights.reshape(ways.shape[:-1])
        has_dip = heights.min(axis=0) < heights[0] - POLICY.least_dip
        return bool(np.all(has_dip | (heights[-1] <= heights[0])))
