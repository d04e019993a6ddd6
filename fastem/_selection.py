"""Choosing among Gaussian mixtures: fits of growing size on the same rows, and their criteria."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fastem import _formulas
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.missing import first_observed
from fastem._data.statistics import weighted_sum
from fastem._engine import driver
from fastem._engine.loop import Loop
from fastem._engine.protocol import Result, Start, given
from fastem._models.gaussian.components import GaussianParams, count_parameters
from fastem._models.gaussian.family import maximum_likelihood
from fastem._models.gaussian.floor import Floor, SingularError
from fastem._models.gaussian.layout import Layout
from fastem._policy import POLICY
from fastem._starts.collapse import afresh, count_flat, has_collapsed
from fastem._starts.gaussian import GaussianStart
from fastem._starts.growing import grown
from fastem._starts.short_runs import ShortRuns
from fastem._typing import FLOAT64, Array


class Candidate(NamedTuple):
    fit: driver.Fit[GaussianParams]
    is_collapsed: bool


@dataclass(frozen=True)
class SizeSearch:
    """Each size is started afresh, and also from the size before. The likeliest start goes on."""

    data: Dataset
    layout: Layout
    reg_covar: float | str
    loop: Loop
    rng: np.random.RandomState

    def run(self, sizes: Sequence[int]) -> Iterator[Candidate | None]:
        """The best fit found for each size, in rising order; None if none could be factored."""
        smaller, hasty = None, replace(self.loop, slack=POLICY.convergence_margin)
        if not hasty.is_auto:
            hasty = replace(hasty, tol=max(float(hasty.tol), POLICY.ranking_tol))
        for size in sizes:
            rough = [self._candidate(start, hasty) for start in self._starts(size, smaller)]
            ranked = sorted(
                filter(None, rough), key=lambda each: (each.is_collapsed, -each.fit.score)
            )
            best = None
            for candidate in ranked:
                if best is not None and candidate.is_collapsed:
                    break
                best = self.polish(candidate.fit.result) or best
                if best is not None and not best.is_collapsed:
                    smaller = best.fit.result.params
                    break
            yield best

    def polish(self, result: Result[GaussianParams]) -> Candidate | None:
        """Go on from a rough fit, or from one to other rows, to the full tolerance."""
        found = self._candidate(given(afresh(result.params)), self.loop)
        if found is None:
            return None
        whole = replace(found.fit.result, bounds=result.bounds + found.fit.result.bounds)
        return found._replace(fit=replace(found.fit, result=whole))

    def _starts(self, size: int, smaller: GaussianParams | None) -> Iterator[Start]:
        yield GaussianStart(ShortRuns(size, "kmeans"))
        if smaller is not None:
            yield from map(given, grown(smaller, size, self.data.statistics.variance, self.rng))

    def _fit(self, start: Start, loop: Loop) -> driver.Fit[GaussianParams]:
        build = functools.partial(maximum_likelihood, layout=self.layout, reg_covar=self.reg_covar)
        return driver.fit(driver.Plan(build, [start], loop), self.data, self.rng)

    def _candidate(self, start: Start, loop: Loop) -> Candidate | None:
        n_flat_anyway = self._n_flat_anyway
        with contextlib.suppress(SingularError):
            fit = self._fit(start, loop)
            return Candidate(
                fit, has_collapsed(fit.result.params, self.data, self._floor, n_flat_anyway)
            )
        return None

    @property
    def _floor(self) -> Array | float:
        return Floor.for_data(self.data, self.layout, self.reg_covar).value

    @functools.cached_property
    def _n_flat_anyway(self) -> int:
        """What is flat for one component is flat in the data, and no sign of collapse."""
        loop = Loop(POLICY.whole_fit_steps, POLICY.ranking_tol)
        whole = self._fit(GaussianStart(ShortRuns(1, "kmeans")), loop).result.params
        return int(count_flat(whole.components, self._floor).max())


def hold_out(
    rows: InMemory, fraction: float, rng: np.random.RandomState
) -> tuple[InMemory, InMemory]:
    """Rows to fit, and rows to score. Weights that are all whole numbers are split as copies."""
    weights = rows.weights
    order, held = rng.permutation(np.flatnonzero(weights)), np.zeros(len(weights))
    counts = np.round(weights)
    if np.allclose(weights, counts, rtol=1e-9, atol=0) and 1 < counts.max() < 2**53:
        held += np.random.default_rng(rng.randint(2**31)).binomial(
            counts.astype(np.int64), fraction
        )
        weights = counts
    if not held.any():
        chosen = order[: math.ceil(fraction * rows.n_weighted)]
        held[chosen] = weights[chosen]
    parts = weights - held, held
    if np.isnan(first_observed(rows.X, parts[0])).any():
        raise ValueError(
            "Too few rows or observed values are left to fit. Lower validation_fraction."
        )
    training, held_out = (
        InMemory.of(rows.X[part > 0], part[part > 0], FLOAT64, rows.has_missing) for part in parts
    )
    return training, held_out


@dataclass(frozen=True)
class Standings:
    """The candidates so far, each with its row of `MixtureSelector.results_`."""

    criterion: str
    held_out: InMemory | None
    candidates: list[Candidate | None] = field(default_factory=list)
    table: list[dict[str, Any]] = field(default_factory=list)

    def fill(self, searches: Sequence[SizeSearch], sizes: Sequence[int]) -> Iterator[None]:
        """Run the searches, pausing after each candidate."""
        for search in searches:
            for size, candidate in zip(sizes, search.run(sizes), strict=True):
                row = _describe(search, size, candidate, self.held_out)
                self.candidates.append(candidate)
                self.table.append(row)
                yield

    def ranked(self) -> Iterator[tuple[int, Candidate]]:
        """Those that have not collapsed, with their places in the table; the best comes first."""
        sign = -1 if self.criterion == "heldout" else 1
        for index in np.argsort([sign * row[self.criterion] for row in self.table], kind="stable"):
            candidate = self.candidates[index]
            if candidate is not None and not candidate.is_collapsed:
                yield int(index), candidate

    def leader(self) -> tuple[int, Candidate] | None:
        return next(self.ranked(), None)


def _describe(
    search: SizeSearch, size: int, candidate: Candidate | None, held_out: InMemory | None
) -> dict[str, Any]:
    data, n_parameters = search.data, count_parameters(search.layout, size, search.data.n_features)
    log_likelihood = surprise = heldout = math.nan
    if candidate is not None:
        params = candidate.fit.result.params
        log_likelihood, surprise = data.reduce_chunks(functools.partial(_totals, params))
        if held_out is not None:
            densities = params.infer(held_out.X, "evidence")
            heldout = weighted_sum(densities, held_out.weights) / held_out.total_weight
    bic = _formulas.bic(log_likelihood, n_parameters, data.total_weight)
    return {
        "covariance_type": search.layout.name,
        "n_components": size,
        "n_parameters": n_parameters,
        "log_likelihood": log_likelihood,
        "bic": bic,
        "icl": _formulas.icl(bic, surprise),
        "aic": _formulas.aic(log_likelihood, n_parameters),
        **({} if held_out is None else {"heldout": heldout}),
        "n_iter": len(candidate.fit.result.bounds) if candidate else 0,
        "converged": bool(candidate and candidate.fit.result.converged),
        "collapsed": not candidate or candidate.is_collapsed,
    }


def _totals(params: GaussianParams, rows: InMemory) -> Array:
    values = params.infer(rows.X, "evidence"), params.surprise(rows.X)
    return np.array([weighted_sum(each, rows.weights) for each in values])
