"""A mixture of any `CentredFamily` on few rows, as a value that compiled loops can fit."""

import math
from typing import Any, NamedTuple

from fastem._data.block import ROW_TERMS
from fastem._data.dataset import Dataset
from fastem._data.few_rows import Packed, are_few, as_arrays, packed
from fastem._data.in_memory import InMemory
from fastem._data.statistics import weighted_sum
from fastem._engine.compiled import Climb, compiled_outcome, plain_climb, quasi_newton_climb
from fastem._engine.evaluation import Point
from fastem._engine.protocol import Outcome, Stop
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, long_routine
from fastem._models.centred import (
    CentredSums,
    Values,
    beyond_reach,
    locate,
    recentred,
    statistics_at,
)
from fastem._models.mixture import EPS, MixtureParams, least_cutoff
from fastem._models.weights import likeliest_log_weights
from fastem._typing import Array


@by_reference
class _Params(NamedTuple):
    log_weights: Array
    counts: Array  # of the rows that gave them
    values: Values


@by_reference
class _Model(NamedTuple):
    """A model for `_engine/compiled.py`, whose chart is a `CentredChart`'s."""

    rules: Any
    kernel: Any
    rows: Packed
    origins: Array  # of the chart
    total_weight: float
    weight_unit: float
    row_terms: float  # their weighted sum
    trace: Array

    @jitable
    def e_step(self, params: _Params) -> CentredSums:
        """As `CentredFamily.e_step`."""
        rules, values, n_tries = self.rules, params.values, 1
        origins, cutoff = values.means, least_cutoff(self.total_weight / self.weight_unit)
        while True:
            raw = rules.sums_about(
                self.kernel, self.rows, values, params.log_weights, cutoff, origins
            )
            found, is_accurate = recentred(raw, origins, rules.hidden(raw.moments), EPS)
            if is_accurate or n_tries == 2:
                return found
            origins, n_tries = found.moments.means, n_tries + 1

    @jitable
    def m_step(self, earlier: _Params, statistics: CentredSums) -> _Params:
        counts = statistics.counts
        log_weights = likeliest_log_weights(counts, self.weight_unit)
        return _Params(log_weights, counts, self.rules.update(earlier.values, statistics))

    @jitable
    def evaluate(self, params: _Params) -> Point:
        statistics = self.e_step(params)
        after = self.m_step(params, statistics)
        bound = (statistics.objective + self.row_terms) / self.total_weight
        is_valid = abs(bound) < math.inf and not self.has_failed(after)
        return Point(params, statistics, bound if is_valid else math.nan, after, math.inf)

    @jitable
    def has_failed(self, params: _Params) -> bool:
        return params.values.others.size > 0 and math.isnan(params.values.others[0, 0])

    @jitable
    def as_row(self, statistics: CentredSums) -> Array:
        return locate(self.origins, statistics, 1.0)

    @jitable
    def chart_origins(self, params: _Params) -> Array:
        return self.origins

    @jitable
    def flatten(self, origins: Array, statistics: CentredSums) -> Array:
        return locate(origins, statistics, self.total_weight)

    @jitable
    def natural(self, origins: Array, params: _Params) -> Array:
        return self.rules.natural(params.values, params.log_weights, origins)

    @jitable
    def params_at(self, origins: Array, position: Array, near: _Params) -> _Params:
        return self.m_step(near, statistics_at(origins, position, near.values, self.total_weight))

    @jitable
    def is_too_far(self, origins: Array, position: Array, target: Array, after: _Params) -> Array:
        return beyond_reach(origins, position, target, after.values)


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
    if not isinstance(data, InMemory):
        return None
    family, logs, unparted = model.family, params.log_weights, model.readable(None, data)
    if not are_few(unparted, len(logs) * work, stop.max_iter):
        return None
    terms = model.readable(params.components, unparted).extras.get(ROW_TERMS)
    of_rows = 0.0 if terms is None else weighted_sum(terms, data.weights)
    first = family.values(params.components)

    def climb(trace: Array) -> Climb:
        kernel, _scratch = family.kernel(params.components, len(logs))
        totals = float(data.total_weight), float(data.weight_unit), of_rows
        parts = family.rules, kernel, *as_arrays(data), totals
        return _climb(parts, trace, _Params(logs, logs, first), stop, loop.is_accelerated)

    def as_params(counts: Array, values: Values) -> MixtureParams[Any]:
        return MixtureParams(model.weights.update(None, counts), family.components(values))

    def convert(found: Climb) -> tuple[CentredSums, Any]:
        return found.statistics, as_params(found.params.counts, found.params.values)

    def redo_step(row: Array, before: Any) -> tuple[CentredSums, Any]:
        statistics = statistics_at(first.means, row, first, 1.0)
        values = family.rules.update(family.values(before.components), statistics)
        return statistics, as_params(statistics.counts, values)

    of_moments = len(first.means) + first.means.size + first.covariances.size
    row_length = len(logs) + first.others.size + of_moments
    return compiled_outcome(climb, params, convert, row_length, redo_step)
