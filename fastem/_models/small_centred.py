"""A mixture of any `CentredFamily` on few rows, as a value that compiled loops can fit."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastem._data.block import ROW_TERMS
from fastem._data.dataset import Dataset
from fastem._data.few_rows import Packed, are_few, as_arrays, packed
from fastem._data.in_memory import InMemory
from fastem._data.statistics import weighted_sum
from fastem._engine.compiled import Climb, plain_climb, quasi_newton_climb
from fastem._engine.evaluation import Point
from fastem._engine.protocol import Outcome, Result, Step, Stop, replayed
from fastem._engine.quasi_newton import Located
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, long_routine
from fastem._kernels.runtime.vectors import add_to, sum_of
from fastem._models.centred import (
    CentredSums,
    Values,
    beyond_reach,
    locate,
    recentred,
    statistics_at,
)
from fastem._models.gaussian.small import least_cutoff
from fastem._models.mixture import MixtureParams
from fastem._models.weights import LEAST_COUNT
from fastem._typing import Array

_EPS = float(np.finfo(np.float64).eps)


@by_reference
class _Params(NamedTuple):
    log_weights: Array
    counts: Array  # of the rows that gave them
    values: Values


@by_reference
class _Model(NamedTuple):
    """It is its own `Surface` too."""

    rules: Any
    kernel: Any
    rows: Packed
    origins: Array  # of the chart
    total_weight: float
    weight_unit: float
    row_terms: float  # their weighted sum
    trace: Array  # a row for each iteration's statistics, if anyone is to see them

    @jitable
    def note(self, count: int, statistics: CentredSums) -> None:
        if count < len(self.trace):
            add_to(self.trace[count], 1.0, locate(self.origins, statistics, 1.0))

    @jitable
    def e_step(self, params: _Params) -> CentredSums:
        rules, values, n_tries = self.rules, params.values, 1
        origins, cutoff = values.means, least_cutoff(self.total_weight / self.weight_unit)
        while True:
            raw = rules.sums_about(
                self.kernel, self.rows, values, params.log_weights, cutoff, origins
            )
            found, is_accurate = recentred(raw, origins, rules.hidden(raw.moments), _EPS)
            if is_accurate or n_tries == 2:
                return found
            origins, n_tries = found.moments.means, n_tries + 1

    @jitable
    def m_step(self, earlier: _Params, statistics: CentredSums) -> _Params:
        counts, least = statistics.counts, LEAST_COUNT * self.weight_unit
        log_weights, total = counts.copy(), sum_of(counts) + len(counts) * least
        for k in range(len(counts)):
            log_weights[k] = math.log((counts[k] + least) / total)
        return _Params(log_weights, counts, self.rules.update(earlier.values, statistics))

    @jitable
    def evaluate(self, params: _Params) -> Point:
        statistics = self.e_step(params)
        after = self.m_step(params, statistics)
        bound = (statistics.objective + self.row_terms) / self.total_weight
        is_valid = abs(bound) < math.inf and not _has_failed(after.values)
        return Point(params, statistics, bound if is_valid else math.nan, after, math.inf)

    @jitable
    def surface(self, params: _Params) -> "_Model":
        return self

    @jitable
    def is_float32(self) -> bool:
        return False

    @jitable
    def is_too_far(self, position: Array, target: Array, after: _Params) -> Array:
        return beyond_reach(self.origins, position, target, after.values)

    @jitable
    def locate(self, point: Point, position: Array) -> Located:
        after, before = point.after, point.params
        gradient = self.rules.natural(after.values, after.log_weights, self.origins)
        add_to(gradient, -1.0, self.rules.natural(before.values, before.log_weights, self.origins))
        target = locate(self.origins, point.statistics, self.total_weight)
        return Located(point, position, target, gradient)

    @jitable
    def attempt(self, position: Array, here: Located) -> tuple[Located, bool]:
        near = here.point.after
        params = self.m_step(
            near, statistics_at(self.origins, position, near.values, self.total_weight)
        )
        if not _has_failed(params.values):
            point = self.evaluate(params)
            if point.bound >= here.point.bound:
                return self.locate(point, position), True
        return here, False

    @jitable
    def em_step(self, here: Located, tol: float) -> Located:
        return self.locate(self.evaluate(here.point.after), here.target)


@jitable
def _has_failed(values: Values) -> bool:
    return values.others.size > 0 and math.isnan(values.others[0, 0])


@long_routine
def _climb(parts: Any, trace: Array, start: _Params, stop: Stop, is_accelerated: bool) -> Climb:
    rules, kernel, X, weights, (total, unit, terms) = parts
    model = _Model(rules, kernel, packed(X, weights), start.values.means, total, unit, terms, trace)
    if is_accelerated:
        return quasi_newton_climb(model, start, stop)
    return plain_climb(model, start, stop)


def run_centred(
    model: Any, data: Dataset, params: Any, loop: Any, stop: Stop, work: float
) -> Outcome | None:
    """`Fittable.run_compiled`, where a row takes this much `work` for each component."""
    if not isinstance(data, InMemory) or (stop.is_auto and not loop.is_accelerated):
        return None
    family, logs, unparted = model.family, params.log_weights, model.readable(None, data)
    if loop.has_converged or not are_few(unparted, len(logs) * work, stop.max_iter):
        return None
    terms = model.readable(params.components, unparted).extras.get(ROW_TERMS)
    of_rows = 0.0 if terms is None else weighted_sum(terms, data.weights)
    start = _Params(logs, logs, family.values(params.components))

    def climb(trace: Array) -> Climb:
        kernel, _scratch = family.kernel(params.components, len(logs))
        totals = float(data.total_weight), float(data.weight_unit), of_rows
        parts = family.rules, kernel, *as_arrays(data), totals
        return _climb(parts, trace, start, stop, loop.is_accelerated)

    def replay() -> Iterator[Step[Any]]:
        def step(index: int, before: Any) -> tuple[CentredSums, Any]:
            statistics = statistics_at(start.values.means, trace[index], start.values, 1.0)
            values = family.rules.update(family.values(before.components), statistics)
            return statistics, as_params(statistics.counts, values)

        length = len(locate(start.values.means, found.statistics, 1.0))
        climb(trace := np.zeros((len(bounds), length)))
        return replayed(params, bounds, step)

    def as_params(counts: Array, values: Values) -> MixtureParams[Any]:
        return MixtureParams(model.weights.update(None, counts), family.components(values))

    found = climb(np.empty((0, 0)))
    bounds = found.bounds.tolist()
    if math.isnan(bounds[-1]):
        return None
    after = as_params(found.params.counts, found.params.values)
    result = Result(after, bounds, "converged" if found.has_stopped else "max_iter")
    return Outcome(result, found.statistics, lambda: (bounds[-1], None), replay)
