"""A Gaussian mixture of few rows, as a value that compiled loops can fit.

It joins the same passes and routines as `Mixture` and `Gaussian` do, without their Python.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.few_rows import LANES, Packed, are_few, as_arrays, in_lanes, packed
from fastem._engine.compiled import Climb, compiled_outcome, plain_climb, quasi_newton_climb
from fastem._engine.evaluation import Point
from fastem._engine.protocol import Outcome, Stop
from fastem._kernels.micro.moments import Sums
from fastem._kernels.micro.scores import (
    GaussianTables,
)
from fastem._kernels.passes.scoring import Outputs
from fastem._kernels.runtime.closures import run_closure
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, long_routine
from fastem._kernels.runtime.vectors import dense, integers
from fastem._models.gaussian.chart import coefficients, joined, moments_at, position_of, too_far
from fastem._models.gaussian.components import GaussianParams, Gaussians
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.moments import Moments, Statistics, hidden_by, recentre
from fastem._models.gaussian.rules import Estimate
from fastem._models.gaussian.small_passes import Passes, as_stack, gaussian_tables, passes_for
from fastem._models.mixture import EPS, MixtureParams, least_cutoff
from fastem._typing import FLOAT64, Array

_SOFTMAX_WORK = 60


def is_small(data: Dataset, layout: Layout, n_components: int, n_passes: float) -> bool:
    size = math.prod(layout.one_component(data.n_features))
    return are_few(data, n_components * (size + 2 * data.n_features + _SOFTMAX_WORK), n_passes)


@by_reference
class SmallMixture(NamedTuple):
    """A model for `_engine/compiled.py`, whose chart is a `GaussianChart`'s."""

    passes: Passes
    rules: Any  # one of those in `rules.py`
    rows: Packed
    trace: Array

    @jitable
    def evaluate(self, params: Estimate) -> Point:
        n_rows = self.rules.total_weight / self.rules.weight_unit
        tables = gaussian_tables(self.passes, params, least_cutoff(n_rows))
        objective, statistics = self.moments(tables, self.rows.weights[:0], params.means)
        after = self.rules.m_step(params.covariances, statistics)
        bound = (objective - params.penalty) / self.rules.total_weight
        is_valid = abs(bound) < math.inf and not self.has_failed(after)
        return Point(params, statistics, bound if is_valid else math.nan, after, math.inf)

    @jitable
    def moments(self, tables: Any, labels: Array, guess: Array) -> tuple[float, Statistics]:
        """The objective, and `take_moments` under the `labels` or else the tables' scores."""
        passes, value, size = self.passes, self.rules.limits.value, len(guess)
        shape = 1 if passes.is_tied else size, len(value), passes.places.shape[1]
        (slab, strips), means, n_tries = self.rows.whole(), guess.copy(), 0
        while True:
            objective, counts = np.zeros((1, 1)), np.zeros((1, size))
            first = np.zeros((1, size, passes.widths[0]))
            second = np.zeros((1, shape[0], passes.widths[1]))
            scoring, sums = (tables, tables.cutoffs, 0.0), (objective, Sums(counts, first, second))
            leading = slab, strips, self.rows.weights, labels, None, scoring, means, sums
            run_closure(passes.summing, leading)
            scatter = as_stack(passes, second[0], shape)
            hidden, n_tries = hidden_by(value, counts[0], scatter), n_tries + 1
            if recentre(counts[0], first[0], means, scatter, hidden, EPS) or n_tries == 2:
                return objective[0, 0], Statistics(counts[0], means, scatter)

    @jitable
    def cell_moments(self, labels: Array, size: int) -> Statistics:
        """Sums are taken about each cell's first row, or about row 0 if it has none."""
        strips, firsts = self.rows.strips, integers(size)
        for i in range(len(labels) - 1, -1, -1):
            firsts[labels[i]] = i
        members, constants = np.zeros((size, strips.shape[1])), np.zeros(size)
        for k in range(size):
            constants[k] = -1  # they serve as the cutoffs, which must be negative
            for j in range(members.shape[1]):
                members[k, j] = strips[firsts[k] // LANES, j, firsts[k] % LANES]
        blank = GaussianTables(0, 0.0, constants, members, strips, constants, constants)
        return self.moments(blank, in_lanes(labels), members)[1]

    @jitable
    def infer(self, params: Estimate, rows: Packed) -> tuple[Array, Array]:
        """The responsibilities and the evidence."""
        tables = gaussian_tables(self.passes, params, least_cutoff(1.0))
        slab, strips = rows.whole()
        table, evidence = np.zeros((rows.n_rows, len(params.means))), np.zeros(rows.n_rows)
        out, flags = Outputs(integers(0), evidence, table[:0], table), np.zeros(2, np.bool_)
        scoring = tables, tables.cutoffs, 0.0, -math.inf
        run_closure(self.passes.scoring, (slab, strips, scoring, out, flags))
        return table, evidence

    @jitable
    def has_failed(self, params: Estimate) -> bool:
        return math.isnan(params.penalty)

    @jitable
    def as_row(self, statistics: Statistics) -> Array:
        return joined(statistics.counts, statistics.means, statistics.scatter, 1.0)

    @jitable
    def chart_origins(self, params: Estimate) -> Array:
        return params.means

    @jitable
    def flatten(self, origins: Array, statistics: Statistics) -> Array:
        return position_of(origins, statistics, self.rules.total_weight)

    @jitable
    def natural(self, origins: Array, params: Estimate) -> Array:
        return coefficients(origins, params.log_weights, params.means, params.factors)

    @jitable
    def params_at(self, origins: Array, position: Array, near: Estimate) -> Estimate:
        statistics = moments_at(origins, position, near.covariances.shape, self.rules.total_weight)
        return self.rules.m_step(near.covariances, statistics)

    @jitable
    def is_too_far(self, origins: Array, position: Array, target: Array, after: Estimate) -> Array:
        return too_far(origins, position, target, after.covariances)


@long_routine
def _plain(parts: tuple[Any, ...], start: Estimate, stop: Stop) -> Climb:
    return plain_climb(small_mixture(*parts), start, stop)


@long_routine
def _accelerated(parts: tuple[Any, ...], start: Estimate, stop: Stop) -> Climb:
    return quasi_newton_climb(small_mixture(*parts), start, stop)


@jitable
def small_mixture(
    passes: Passes, rules: Any, X: Array, weights: Array, trace: Array
) -> SmallMixture:
    return SmallMixture(passes, rules, packed(X, weights), trace)


def compiled_parts(
    model: Any, data: Dataset, params: GaussianParams, stop: Stop
) -> tuple[Any, Estimate] | None:
    """The rules and the start of a compiled run; or None, if there can be none."""
    start, logs, layout = params.components, params.log_weights, params.components.layout
    if start.raised.largest or not is_small(data, layout, len(logs), stop.max_iter):
        return None
    if (rules := model.family.rules(model, data)) is None:
        return None
    stacks = layout.blocks(start.covariances), layout.blocks(start.factors)
    unread = logs  # in place of a start's counts and charges
    return rules, Estimate(logs, unread, unread, dense(start.means), *stacks, model.penalty(params))


def run_small(
    model: Any, data: Dataset, params: GaussianParams, is_accelerated: bool, stop: Stop
) -> Outcome | None:
    """`Fittable.run_compiled` for a `Mixture` of Gaussians."""
    if (found_parts := compiled_parts(model, data, params, stop)) is None:
        return None
    (rules, first), family, start = found_parts, model.family, params.components
    layout, shape, (size, n_features) = start.layout, start.factors.shape, start.means.shape

    def climb(trace: Array) -> Climb:
        parts = passes_for(layout, size, n_features), rules, *as_arrays(data), trace
        return (_accelerated if is_accelerated else _plain)(parts, first, stop)

    def convert(found: Climb) -> tuple[Moments, GaussianParams]:
        last = found.params
        spreads = last.factors.reshape(shape), last.covariances.reshape(shape)
        gaussians = Gaussians(layout, last.means, *spreads, charges=last.charges)
        proportions = model.weights.update(None, last.counts)
        after = MixtureParams(proportions, family.with_counts(gaussians, last.counts))
        return found.statistics.as_moments(layout), after

    def redo_step(row: Array, before: GaussianParams) -> tuple[Moments, GaussianParams]:
        counts, means, scatter = np.split(row, [size, size + start.means.size])
        moments = Moments(layout, counts, means.reshape(size, -1), scatter.reshape(shape))
        wide = replace(family, floor=replace(family.floor, dtype=FLOAT64))
        return moments, replace(model, family=wide).m_step(before, moments)

    row_length = size + start.means.size + start.factors.size
    return compiled_outcome(climb, params, convert, row_length, redo_step)
