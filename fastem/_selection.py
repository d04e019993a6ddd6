"""Choosing among Gaussian mixtures: fits of growing size on the same rows, and their criteria."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastem import _formulas
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.missing import first_observed
from fastem._data.statistics import weighted_sum
from fastem._engine import driver
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial, Result, Start, given
from fastem._kernels.runtime.side_by_side import side_by_side
from fastem._models.gaussian.borrowing import may_be_weak
from fastem._models.gaussian.components import GaussianParams, count_parameters
from fastem._models.gaussian.family import maximum_likelihood
from fastem._models.gaussian.floor import SingularError
from fastem._models.gaussian.layout import LAYOUTS, Layout
from fastem._models.gaussian.small import is_small
from fastem._policy import POLICY
from fastem._starts.gaussian import GaussianStart
from fastem._starts.growing import grown, in_layout
from fastem._starts.split import Split
from fastem._typing import FLOAT64, Array

Candidate = driver.Fit[GaussianParams]
Key = tuple[str, int]  # a covariance type, and a number of components

# For each type, the largest ones that are nested in it. Each comes after those.
_NESTED = {"spherical": (), "diag": ("spherical",), "tied": (), "full": ("diag", "tied")}
_MOST_AT_ONCE = 16  # fits, of which a callback and Ctrl-C see none until all have ended


@dataclass(frozen=True)
class Grid:
    """Each model is started afresh, and from those nested in it. The likeliest start goes on."""

    data: Dataset
    reg_covar: float | str
    loop: Loop
    rng: np.random.RandomState

    def run(self, names: Sequence[str], sizes: Sequence[int]) -> Iterator[tuple[Key, Any]]:
        """The best `Candidate` for each; or None, if none could be factored."""
        fits: dict[Key, Candidate | None] = {}
        for name in filter(names.__contains__, _NESTED):
            layout, smaller = LAYOUTS[name], None
            twins = [next(filter(None, map(fits.get, self._twins(name, k))), None) for k in sizes]
            own = [size for size, twin in zip(sizes, twins, strict=True) if not twin]
            fresh = self._fresh_fits(layout, own)
            for size, twin in zip(sizes, twins, strict=True):
                nested = [fits.get((other, size)) for other in _within(name, names)]
                if twin:
                    params = in_layout(twin.result.params, layout)
                    best: Any = replace(twin, result=replace(twin.result, params=params))
                else:
                    best = self._best(layout, size, next(fresh), smaller, [*filter(None, nested)])
                fits[name, size], smaller = best, best or smaller
                yield (name, size), best

    def polish(self, result: Result[GaussianParams]) -> Candidate | None:
        """Go on from a rough fit, or from one to other rows, to the full tolerance."""
        found = self._fit(result.params.components.layout, given(result.params), self.loop)
        bounds = result.bounds + (found.result.bounds if found else [])
        return found and replace(found, result=replace(found.result, bounds=bounds))

    def _twins(self, name: str, size: int) -> list[Key]:
        """The other names for this very model."""
        is_narrow, is_single = self.data.n_features == 1, size == 1
        if is_narrow:
            names = [other for other in _NESTED if is_single or "tied" not in (name, other)]
        else:
            names = ["tied"] if is_single and name == "full" else []
        return [(other, size) for other in names]

    @property
    def _hasty(self) -> Loop:
        """For fits that are only to be ranked."""
        loop = replace(self.loop, slack=POLICY.convergence_margin)
        return loop if loop.is_auto else replace(loop, tol=max(float(loop.tol), POLICY.ranking_tol))

    def _fresh_fits(self, layout: Layout, sizes: list[int]) -> Iterator[Candidate | None]:
        """Those that need no other fit. On few rows, several run side by side."""

        def fit(size: int, seed: int) -> Candidate | None:
            start = GaussianStart(Split(size, "kmeans", refine=True))
            seeded = replace(self, rng=np.random.RandomState(seed))
            return seeded._fair_fit(layout, start, self._hasty)

        jobs = list(zip(sizes, self.rng.randint(2**31, size=len(sizes)), strict=True))
        while jobs:
            count = max(1, sum(is_small(self.data, layout, k, 1) for k, _ in jobs[:_MOST_AT_ONCE]))
            yield from side_by_side(fit, jobs[:count])
            del jobs[:count]

    def _best(
        self,
        layout: Layout,
        size: int,
        fresh: Candidate | None,
        smaller: Candidate | None,
        nested: Sequence[Candidate],
    ) -> Candidate | None:
        hasty = self._hasty
        starts = [given(in_layout(each.result.params, layout)) for each in nested if size > 1]
        variance = self.data.statistics.scale.variance
        if smaller:
            starts.append(given(grown(smaller.result.params, size, variance, POLICY.growing_step)))
        rough = [*filter(None, [fresh, *(self._fair_fit(layout, each, hasty) for each in starts)])]
        if smaller and all(each.score < smaller.score for each in rough):
            # Components that coincide are the smaller mixture itself.
            start = given(grown(smaller.result.params, size, variance, 0))
            rough += filter(None, [self._fit(layout, start, hasty)])
        polished = (self.polish(each.result) for each in sorted(rough, key=lambda fit: -fit.score))
        return next(filter(None, polished), None)

    def _fair_fit(self, layout: Layout, start: Start, loop: Loop) -> Candidate | None:
        """A component that grew weak on the way is thin by chance, so it must borrow anew."""
        found, size = self._fit(layout, start, loop), layout.wishart_terms(self.data.n_features)[0]
        n_rows = self.data.total_weight / self.data.row_weight
        if not found or not may_be_weak(found.result.params.weights.min() * n_rows, size):
            return found
        return self._fit(layout, functools.partial(_afresh, found.result.params), loop)

    def _fit(self, layout: Layout, start: Start, loop: Loop) -> Candidate | None:
        build = functools.partial(
            maximum_likelihood, layout=layout, reg_covar=self.reg_covar, is_guarded=True
        )
        with contextlib.suppress(SingularError):
            return driver.fit(driver.Plan(build, [start], loop), self.data, self.rng)
        return None


def _afresh(params: GaussianParams, model: Any, data: Dataset, _: Any) -> Initial:
    """A start from a fit's statistics, which forgets its covariances."""
    rows = model.arrange(data, params, is_once=True)
    return Initial(model.m_step(None, rows.reduce(functools.partial(model.e_step, params))))


def _within(name: str, names: Sequence[str]) -> Iterator[str]:
    """The largest of `names` that are nested in this type."""
    for other in _NESTED[name]:
        yield from [other] if other in names else _within(other, names)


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

    def fill(self, grid: Grid, names: Sequence[str], sizes: Sequence[int]) -> Iterator[None]:
        """Fit the grid, pausing after each candidate. The table keeps to the order of `names`."""
        for (name, size), candidate in grid.run(names, sizes):
            earlier = names[: names.index(name) + 1]
            place = sum(row["covariance_type"] in earlier for row in self.table)
            self.table.insert(place, _describe(grid.data, name, size, candidate, self.held_out))
            self.candidates.insert(place, candidate)
            yield

    def ranked(self) -> Iterator[tuple[int, Candidate]]:
        """The candidates with their places in the table. The best comes first."""
        sign = -1 if self.criterion == "heldout" else 1
        # Of models that coincide, the first wins, whatever rounding did to their values.
        values = [float(f"{sign * row[self.criterion]:.12g}") for row in self.table]
        for index in np.argsort(values, kind="stable"):
            if (candidate := self.candidates[index]) is not None:
                yield int(index), candidate

    def leader(self) -> tuple[int, Candidate] | None:
        return next(self.ranked(), None)


def _describe(
    data: Dataset, name: str, size: int, candidate: Candidate | None, held_out: InMemory | None
) -> dict[str, Any]:
    n_parameters = count_parameters(LAYOUTS[name], size, data.n_features)
    log_likelihood = surprise = heldout = math.nan
    if candidate is not None:
        params = candidate.result.params
        log_likelihood, surprise = data.reduce_chunks(functools.partial(_totals, params))
        if held_out is not None:
            densities = params.infer(held_out.X, "evidence")
            heldout = weighted_sum(densities, held_out.weights) / held_out.total_weight
    bic = _formulas.bic(log_likelihood, n_parameters, data.total_weight)
    return {
        "covariance_type": name,
        "n_components": size,
        "n_parameters": n_parameters,
        "log_likelihood": log_likelihood,
        "bic": bic,
        "icl": _formulas.icl(bic, surprise),
        "aic": _formulas.aic(log_likelihood, n_parameters),
        **({} if held_out is None else {"heldout": heldout}),
        "n_iter": len(candidate.result.bounds) if candidate else 0,
        "converged": bool(candidate and candidate.result.converged),
        "collapsed": candidate is None,
    }


def _totals(params: GaussianParams, rows: InMemory) -> Array:
    values = params.infer(rows.X, "evidence"), params.surprise(rows.X)
    return np.array([weighted_sum(each, rows.weights) for each in values])
