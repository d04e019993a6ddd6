"""Gaussian mixtures of growing size in several families, each of which helps to start the others.

A search for a start costs many runs of EM, and families mostly agree on where the clusters
are. So only those that might win are searched, and the rest start from what those found.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.thinning import without_repeats
from fastem._engine import driver
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial, Start, given
from fastem._formulas import per_count
from fastem._kernels.runtime.side_by_side import side_by_side
from fastem._models.gaussian.borrowing import borrow
from fastem._models.gaussian.components import GaussianParams, count_parameters
from fastem._models.gaussian.constraints import is_nested, simplest_code
from fastem._models.gaussian.covariance_types import COVARIANCE_TYPES, FAMILIES
from fastem._models.gaussian.family import maximum_likelihood
from fastem._models.gaussian.floor import SingularError
from fastem._models.gaussian.layout import LAYOUTS, Layout
from fastem._models.gaussian.moments import Moments
from fastem._models.gaussian.small import is_small
from fastem._policy import POLICY
from fastem._selection.standings import Candidate
from fastem._starts.gaussian import GaussianStart
from fastem._starts.growing import grown, in_layout
from fastem._starts.samples import sample_size, standing_for, starting_rows
from fastem._starts.split import Split, natural_units

Fit = driver.Fit[GaussianParams]
Fits = dict[Layout, Fit]  # of one size. Those that collapsed are left out.


@dataclass(frozen=True)
class Grid:
    data: Dataset
    reg_covar: float | str
    loop: Loop
    rng: np.random.RandomState
    price: float  # of a parameter, in the criterion by which families are judged to have a chance
    _models: dict[Layout, Any] = field(default_factory=dict)

    def run(self, names: Sequence[Any], sizes: Sequence[int]) -> Iterator[Candidate]:
        smaller: Fits = {}
        layouts, least = [COVARIANCE_TYPES[name] for name in names], math.inf
        for size in sizes:
            twins = self._twins(layouts, size)
            fits = self._of_size([*dict.fromkeys(twins.values())], size, smaller, least)
            least = min([least, *map(self._cost, fits.values())])
            for name, layout in zip(names, layouts, strict=True):
                if (fit := fits.get(twins[layout])) and twins[layout] is not layout:
                    params = in_layout(fit.result.params, layout)
                    fit = replace(fit, result=replace(fit.result, params=params))
                smaller |= {layout: fit} if fit else {}
                n_parameters = count_parameters(layout, size, self.data.n_features)
                yield Candidate(name, size, n_parameters, fit)

    def refit(self, candidate: Candidate) -> Fit | None:
        """Go on from a fit to other rows."""
        assert candidate.fit is not None
        return self._polished(candidate.fit)

    def _twins(self, layouts: list[Layout], size: int) -> dict[Layout, Layout]:
        """For each family, the first that is the very same model, in the order of nesting."""
        firsts: dict[str, Layout] = {}
        return {
            each: firsts.setdefault(simplest_code(each.code, size, self.data.n_features), each)
            for each in filter(layouts.__contains__, FAMILIES.values())
        }

    def _of_size(self, layouts: list[Layout], size: int, smaller: Fits, least: float) -> Fits:
        """`smaller` are each family's latest fits, and `least` is the least cost so far."""
        search = GaussianStart(Split(size, "kmeans", refine=True))
        sample = self._sample(layouts, size)
        if sample is self.data:  # haste would save less than a second run costs
            fits = self._best_starts(layouts, size, smaller, least, search)
        else:
            on_sample = replace(self, data=sample, loop=self._hasty, _models={})
            on_all_rows = functools.partial(_start_on, self.data, search)
            fits = on_sample._best_starts(layouts, size, smaller, least, on_all_rows)
            fits = {each: found for each in fits if (found := self._polished(fits[each]))}
        for layout in layouts:
            nested = [fits[each] for each in fits if is_nested(each.code, layout.code)]
            if fit := self._no_worse(layout, size, fits.get(layout), nested, smaller.get(layout)):
                fits[layout] = fit
        return fits

    def _sample(self, layouts: list[Layout], size: int) -> Dataset:
        """Rows enough to tell a good start from a poor one."""
        data = self.data
        most = max(count_parameters(each, 1, data.n_features) for each in layouts)
        rows_each = max(POLICY.search_rows_per_component, POLICY.ranking_rows_per_parameter * most)
        if sample_size(data.n_weighted, size, rows_each) == data.n_weighted:
            return data
        units = natural_units(LAYOUTS["diag"], data.statistics.scale.variance)
        return standing_for(starting_rows(data, size, self.rng), units, size, rows_each, self.rng)

    def _best_starts(
        self, layouts: list[Layout], size: int, smaller: Fits, least: float, search: Start
    ) -> Fits:
        fits: Fits = {}
        are_small = is_small(self.data, LAYOUTS["full"], size, 1)
        each_of: Callable[..., Any] = side_by_side if are_small else itertools.starmap

        def attempt(starts: list[tuple[Layout, Start]]) -> None:
            seeds = self.rng.randint(2**31, size=len(starts))
            jobs = [
                (layout, start, fits.get(layout), seed if start is search else None)
                for (layout, start), seed in zip(starts, seeds, strict=True)
            ]
            for (layout, _), fit in zip(starts, each_of(self._challenge, jobs), strict=True):
                if fit and (layout not in fits or fit.score > fits[layout].score):
                    fits[layout] = fit

        attempt([(each, self._grown(smaller[each], size)) for each in layouts if each in smaller])
        searched = [each for each in layouts if each not in fits]
        costs = self._costs(fits)
        searched += self._contenders(costs, least) or [*costs][:1]
        attempt([(each, search) for each in searched])
        takers = layouts
        for giver in [*self._costs(fits)][: POLICY.most_giving_families * (size > 1)]:
            if others := [each for each in takers if each is not giver]:
                start = functools.partial(_from_moments, self._moments(fits[giver], others))
                attempt([(each, start) for each in others])
            takers = self._contenders(self._costs(fits), least)
        return fits

    def _cost(self, fit: Fit) -> float:
        """Its BIC or AIC, according to the `price`."""
        return self.price * fit.result.params.n_parameters - 2 * fit.score * self.data.total_weight

    def _costs(self, fits: Fits) -> dict[Layout, float]:
        """Each family's cost, with the lowest first."""
        pairs = [(layout, self._cost(fit)) for layout, fit in fits.items()]
        return dict(sorted(pairs, key=lambda pair: pair[1]))

    def _contenders(self, costs: dict[Layout, float], least: float) -> list[Layout]:
        """The best few, if a better start might give them the least cost of all."""
        nats = POLICY.search_reach * self.data.total_weight
        nats += POLICY.search_reach_per_feature * self.data.n_features
        reach = min([least, *costs.values()]) + 2 * nats
        return [each for each in costs if costs[each] < reach][: POLICY.most_searched_families]

    def _grown(self, fit: Fit, size: int, step: float = POLICY.growing_step) -> Start:
        return given(grown(fit.result.params, size, self.data.statistics.scale.variance, step))

    def _moments(self, fit: Fit, layouts: list[Layout]) -> Moments:
        """Those of its components, from which any of these families can start."""
        widest = LAYOUTS["diag" if all(each.is_diagonal for each in layouts) else "full"]
        model = self._model(widest, without_repeats(self.data))
        params = in_layout(fit.result.params, widest)
        rows = model.arrange(self.data, params, is_once=True)
        return rows.reduce(functools.partial(model.e_step, params))

    def _no_worse(
        self, layout: Layout, size: int, fit: Fit | None, nested: list[Fit], smaller: Fit | None
    ) -> Fit | None:
        """If a model that this one contains is likelier, EM goes on from that instead."""
        rival = max([*nested, *filter(None, [smaller])], key=lambda each: each.score, default=None)
        if rival is None or (fit and fit.score >= rival.score):
            return fit
        if rival is smaller:  # components that coincide are the smaller mixture itself
            start = self._grown(rival, size, 0)
        else:
            start = given(in_layout(rival.result.params, layout))
        found = filter(None, [fit, self._fit(layout, start, self.loop, self.rng)])
        return max(found, key=lambda each: each.score, default=None)

    @property
    def _hasty(self) -> Loop:
        """For fits that are only to be ranked."""
        loop = replace(self.loop, slack=POLICY.convergence_margin)
        return loop if loop.is_auto else replace(loop, tol=max(float(loop.tol), POLICY.ranking_tol))

    def _challenge(
        self, layout: Layout, start: Start, rival: Fit | None, seed: int | None
    ) -> Fit | None:
        """A fit that beats its `rival`, or None. A run is given up once that seems unlikely."""
        loop, rng = self.loop, self.rng if seed is None else np.random.RandomState(seed)
        goal = rival.score if rival else -math.inf
        found = self._fit(
            layout, start, replace(loop, goal=goal, patience=POLICY.pruning_hope), rng
        )
        if not found or found.score <= goal:
            return None
        moments, counts = found.statistics, found.statistics.counts
        own = per_count(moments.scatter, layout.support(counts))
        if borrow(layout, own, counts / self.data.row_weight) is None:
            return found
        # A component that grew weak on the way is thin by chance, so it must borrow anew.
        return self._fit(layout, functools.partial(_from_moments, moments), loop, rng)

    def _polished(self, fit: Fit) -> Fit | None:
        """A fit to other rows, carried on to convergence on these."""
        params, bounds = fit.result.params, fit.result.bounds
        found = self._fit(params.components.layout, given(params), self.loop, self.rng)
        return found and replace(
            found, result=replace(found.result, bounds=bounds + found.result.bounds)
        )

    def _model(self, layout: Layout, data: Dataset) -> Any:
        if layout not in self._models:
            self._models[layout] = maximum_likelihood(data, layout, self.reg_covar, is_guarded=True)
        return self._models[layout]

    def _fit(
        self, layout: Layout, start: Start, loop: Loop, rng: np.random.RandomState
    ) -> Fit | None:
        plan = driver.Plan(functools.partial(self._model, layout), [start], loop)
        with contextlib.suppress(SingularError):
            return driver.fit(plan, self.data, rng)
        return None


def _start_on(data: Dataset, start: Start, model: Any, _: Dataset, rng: Any) -> Initial:
    """A search draws a sample of its own, and checks what it finds on all the rows."""
    return start(model, data, rng)._replace(sorted_data=None)


def _from_moments(moments: Moments, model: Any, data: Dataset, _: Any) -> Initial:
    """A start from another fit's statistics, which knows nothing of its covariances."""
    return Initial(model.m_step(None, moments.in_layout(model.family.layout)), is_begun=True)
