"""A refined start for a Gaussian mixture: candidate splits get short runs, and the likeliest wins.

The idea is from Biernacki, Celeux and Govaert (2003), "Choosing starting values for the EM
algorithm". The candidates and the penalties are fastem's own. The best k-means split is often not
the best start, since it depends on how the features are scaled, so each candidate scales them in
its own way.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fastem._data.in_memory import InMemory
from fastem._data.statistics import weighted_sum
from fastem._engine.driver import run
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial, Step
from fastem._errors import NeedsFloat64
from fastem._models.gaussian.components import GaussianParams
from fastem._models.gaussian.family import maximum_likelihood
from fastem._models.gaussian.floor import Floor
from fastem._models.gaussian.layout import LAYOUTS, Layout
from fastem._policy import POLICY
from fastem._starts.collapse import afresh, collapse_penalty
from fastem._starts.samples import representatives, sample_size
from fastem._starts.split import Cells, Split, natural_units
from fastem._typing import Array

_SOFTMAX_WORK = 20  # multiply-adds for one row and component


@dataclass(frozen=True)
class ShortRuns:
    n_components: int
    method: str

    def cells(self, rows: InMemory, layout: Layout, rng: np.random.RandomState) -> Cells:
        """The moments of the winner's E-step on all the rows."""
        component_size = layout.n_parameters(1, rows.n_features) + rows.n_features
        rows_each = max(POLICY.candidate_rows_per_component, 2 * component_size)
        n_candidates = self._count_candidates(rows.n_weighted, rows_each, component_size)
        if n_candidates < 2:
            return Split(self.n_components, self.method, refine=True).cells(rows, layout, rng)
        standardised = rows.rescaled(natural_units(layout, rows.statistics.variance))
        chosen = representatives(standardised, self.n_components, rows_each, rng)
        sample = rows if chosen is None else rows.subset(*chosen)

        model = maximum_likelihood(sample, layout)
        floor = Floor.for_data(rows, layout, "auto").value
        candidates: list[GaussianParams] = []
        merits, to_beat = [], -np.inf
        for split in self._splits(sample, layout, n_candidates, rng):
            moments, sorted_sample = split.cells(sample, layout, rng)
            loop = Loop(POLICY.candidate_steps, has_converged=_settled_or_beaten(to_beat))
            try:
                result = run(
                    model, sample, Initial(model.m_step(None, moments), sorted_sample), loop
                )
            except NeedsFloat64:
                if not candidates:  # only the plain split may decide the whole fit's precision
                    raise
                continue
            finally:
                del sorted_sample  # it may be a copy of all the rows
            candidates.append(result.params)
            merits.append(_penalised_log_likelihood(result.params, rows, floor))
            to_beat = result.bound if merits[-1] == max(merits) else to_beat
            tie = POLICY.candidate_tie * rows.n_weighted
            leaders = np.flatnonzero(np.array(merits) >= max(merits) - tie)
            if len(leaders) == POLICY.enough_agreeing:
                break

        loop = Loop(POLICY.candidate_steps, POLICY.winner_tol)
        for index in dict.fromkeys([leaders[0], *np.argsort(merits)[::-1]]):
            winner = run(model, sample, Initial(afresh(candidates[index])), loop).params
            before, now = (
                collapse_penalty(each, rows, floor) for each in (candidates[index], winner)
            )
            if now <= POLICY.collapse_growth * before:
                break
        sorted_rows = model.arrange(rows, winner)
        return Cells(sorted_rows.reduce(functools.partial(model.e_step, winner)), sorted_rows)

    def _count_candidates(self, n_rows: int, rows_each: int, component_size: int) -> int:
        if self.n_components == 1:
            return 1
        n_sampled = sample_size(n_rows, self.n_components, rows_each)
        free_rows = POLICY.free_work / (self.n_components * (component_size + _SOFTMAX_WORK))
        affordable = int((POLICY.candidate_budget * n_rows + free_rows) / n_sampled)
        useful = 2 * self.n_components - 3 + n_rows // POLICY.rows_per_extra_candidate
        return min(POLICY.most_candidates, affordable, useful)

    def _splits(
        self, sample: InMemory, layout: Layout, n_candidates: int, rng: np.random.RandomState
    ) -> Iterator[Split]:
        """Splits in units of the whole spread, of the spread within clusters, and at random."""
        split = functools.partial(Split, self.n_components, max_iter=POLICY.candidate_split_steps)
        variance = sample.statistics.variance
        yield split(self.method, refine=True)
        if len(variance) > 1 and layout.name != "spherical":  # or units would make no difference
            within = variance
            for _ in range(POLICY.unit_rounds):
                rough = split("kmeans", units=natural_units(layout, within))
                scatter = rough.cells(sample, LAYOUTS["diag"], rng).moments.scatter.sum(axis=0)
                within = np.maximum(scatter / sample.total_weight, POLICY.variance_floor * variance)
            yield split(self.method, refine=True, units=natural_units(layout, within))
        for _ in range(n_candidates - 2):
            stretched = variance * rng.lognormal(0, POLICY.unit_stretch, len(variance))
            yield split(self.method, units=natural_units(layout, stretched))


def _settled_or_beaten(to_beat: float) -> Callable[[Step[GaussianParams]], bool]:
    """A candidate is given up when it could not catch the leader even if its gains never shrank."""

    def is_over(step: Step[GaussianParams]) -> bool:
        hope = step.bound + step.gain * (POLICY.candidate_steps - step.iteration)
        return abs(step.gain) < POLICY.candidate_tol or hope < to_beat

    return is_over


def _penalised_log_likelihood(
    params: GaussianParams, rows: InMemory, floor: Array | float
) -> float:
    """The log-likelihood of all rows, less what overfitting and collapse have added to it.

    The first of those is about what new rows would lose to each covariance's sampling error: one
    nat for each parameter, and more as the component's rows become as few as its dimensions.
    """
    layout = params.components.layout
    n_parameters = layout.n_parameters(1, rows.n_features)
    n_rows = layout.pool(params.weights * rows.n_weighted)
    n_spare = np.maximum(n_rows - 2 * n_parameters / rows.n_features - 1, 1)
    optimism = np.sum(n_parameters * n_rows / n_spare)
    log_likelihood = weighted_sum(
        params.infer(rows.X, "evidence", rows.dtype), rows.relative_weights
    )
    return log_likelihood - optimism - collapse_penalty(params, rows, floor)
