"""How any kind of mixture takes part in the search for a start."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fastem._data.in_memory import InMemory
from fastem._data.statistics import weighted_sum
from fastem._engine.driver import run
from fastem._engine.evaluation import INVALID
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial
from fastem._formulas import per_count
from fastem._models.gaussian.layout import LAYOUTS, Layout
from fastem._policy import POLICY
from fastem._starts.samples import mean_filled
from fastem._starts.split import Split
from fastem._starts.trials import Sample, Trial
from fastem._typing import Array


class Builder(ABC):
    """How one kind of mixture is made from a label for each row. That is all that a search needs.

    The parameters that it gives must `infer` "responsibilities" and "evidence".
    """

    model: Any
    is_built_in: ClassVar[bool] = True  # False for a user's family, whose code may assume one size
    has_peaks: ClassVar[bool] = True  # whether it has a density on the way between `points`
    is_fitted: ClassVar[bool] = True  # whether what it builds is the best fit to the labelled rows

    @property
    def layout(self) -> Layout:
        """That of the Gaussians which are most like its components."""
        return LAYOUTS["diag"]

    def outline(self, rows: InMemory) -> InMemory:
        """Complete rows in place of these, by which to choose a sample of them."""
        return mean_filled(rows)

    def points(self, rows: InMemory, rng: np.random.RandomState) -> InMemory:
        """A complete point for each row, such that rows which are alike lie near one another."""
        return self.outline(rows)

    def other_labels(
        self, split: Split, sample: Sample, rng: np.random.RandomState
    ) -> Iterator[Array]:
        """For a search to try, besides those that k-means gives the points."""
        return iter(())

    def loosened(self, params: Any, rows: InMemory) -> Any:
        """What a search found on these rows, made fit to go on from on others."""
        return params

    def trial_loop(self, rows: InMemory, n_steps: int, goal: float) -> Loop:
        return Loop(n_steps, POLICY.trial_tol, goal=goal)

    @abstractmethod
    def build(self, rows: InMemory, labels: Array, size: int) -> Initial: ...

    @abstractmethod
    def component_size(self, n_features: int) -> int:
        """About how many parameters one component has."""

    def extra_work(self, n_features: int) -> float:
        """The multiply-adds that one component costs to build, besides a pass."""
        return 0.0


@dataclass
class Fitter:
    """What the search asks of a model. Its arrays are in float64, as routines take them."""

    builder: Builder
    rows: InMemory
    sample: InMemory  # which stands for them
    _checked: tuple[Trial | None, float] = None, 0.0  # the best trial, and its score on all rows

    def run(self, labels: Array, size: int, n_steps: int, goal: float) -> Trial:
        initial = self.builder.build(self.sample, labels, size)
        loop = self.builder.trial_loop(self.sample, n_steps, goal)
        result = run(self.builder.model, self.sample, initial, loop)
        return Trial(result.params, result.bound, len(result.bounds))

    def build(self, indices: Array, labels: Array, size: int) -> Any:
        """Parameters from some rows, of which any may come more than once."""
        copies = self.sample.subset(indices, self.sample.weights[indices])
        return self.builder.build(copies, labels, size).params

    def infer(self, params: Any) -> tuple[Array, Array]:
        """The responsibilities and the evidence."""
        table, evidence = (
            params.infer(self.sample.X, wanted, self.sample.dtype).astype(np.float64, copy=False)
            for wanted in ("responsibilities", "evidence")
        )
        return table, evidence

    def heights(self, params: Any, points: Array) -> Array:
        return params.infer(points, "evidence")

    def noise(self, labels: Array, size: int) -> Array:
        """What each component could gain a row by fitting the sample's own noise, if it is one."""
        if self.sample.n_rows >= self.rows.n_weighted and not self.rows.is_sample:
            return np.zeros(size)
        weights = self.sample.weights / self.sample.total_weight
        sums = (np.bincount(labels, each, size) for each in (weights**2, weights))
        return per_count(*sums) * self.builder.component_size(self.rows.n_features) / 2

    def confirms(self, best: Trial, found: Trial, steps_left: Array) -> bool:
        """Whether all the rows prefer what was found."""
        if self._checked[0] is not best:
            self._checked = best, self._on_all_rows(best, steps_left)
        # If even those are a sample of chunks, a spare component gains by fitting their noise.
        noise = self.builder.component_size(self.rows.n_features) / self.rows.n_rows
        least = max(POLICY.trial_tol, POLICY.noise_margin * noise * self.rows.is_sample)
        if (score := self._on_all_rows(found, steps_left)) < self._checked[1] + least:
            return False
        self._checked = found, score
        return True

    def guarded(self, try_moves: Callable[..., Any], sample: Sample, best: Trial) -> Any:
        """A move may leave a component that cannot be fitted, which ends the round."""
        try:
            return try_moves(self, sample, best)
        except INVALID:
            return best, False, True

    def _on_all_rows(self, trial: Trial, steps_left: Array) -> float:
        rows = self.rows
        steps_left -= rows.n_rows / self.sample.n_rows / 2
        evidence = trial.params.infer(rows.X, "evidence", rows.dtype)
        return weighted_sum(evidence, rows.relative_weights) / rows.n_weighted
