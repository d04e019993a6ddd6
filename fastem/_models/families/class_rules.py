"""The mathematics of latent classes between passes, which Python and compiled runs both call."""

import math
from typing import NamedTuple

import numpy as np

from fastem._data.coding import CATEGORICAL, GAUSSIAN, POISSON, Coding
from fastem._data.few_rows import Packed
from fastem._kernels.micro.columns import WIDTH, ColumnSums, ColumnTables
from fastem._kernels.runtime.closures import run_closure
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, routine
from fastem._kernels.runtime.vectors import add_to, aligned_zeros, sum_of
from fastem._models.centred import CentredSums, Values, as_position
from fastem._models.gaussian.blocks import divided
from fastem._models.gaussian.chart import coefficients
from fastem._models.gaussian.floor import floored
from fastem._models.gaussian.moments import Statistics
from fastem._models.gaussian.taper import Limits
from fastem._models.weights import LEAST_COUNT
from fastem._policy import POLICY
from fastem._typing import Array

_HALF_LOG_2PI = math.log(2 * math.pi) / 2


@by_reference
class Columns(NamedTuple):
    """Where each column's parameters lie in `Values`.

    `others` has each category's log probability, and then −λ and log λ for each count. Those are
    the coefficients of the `sums`. Gaussian column j has the means and blocks from j K.
    """

    categorical: Array  # as in `ColumnTables`
    numeric: Array  # the Gaussian columns, and then the counts
    n_categories: int
    n_gaussian: int

    @staticmethod
    def of(coding: Coding) -> "Columns":
        chosen, gaussian = coding.places(CATEGORICAL), coding.places(GAUSSIAN)
        sizes = np.array([len(coding.columns[j].categories) for j in chosen], np.intp)
        categorical = np.column_stack([chosen, sizes.cumsum() - sizes, sizes])
        numeric = np.concatenate([gaussian, coding.places(POISSON)])
        return Columns(categorical, numeric, int(sizes.sum()), len(gaussian))

    @routine
    def tables(self, values: Values, log_weights: Array) -> ColumnTables:
        size, others = len(log_weights), values.others
        logs = aligned_zeros((self.n_categories + 1, -(-size // WIDTH) * WIDTH))
        terms = np.zeros((size, len(self.numeric), 4))
        for k in range(size):
            for i in range(self.n_categories):
                logs[i, k] = others[k, i]
            for j in range(self.n_gaussian):
                root = values.factors[j * size + k, 0, 0]
                terms[k, j, 0], terms[k, j, 3] = values.means[j * size + k, 0], -root * root / 2
                terms[k, j, 1] = math.log(root) - _HALF_LOG_2PI - values.charges[j * size + k]
            for j in range(self.n_gaussian, len(self.numeric)):
                at = self.n_categories + 2 * (j - self.n_gaussian)
                terms[k, j, 1], terms[k, j, 2] = others[k, at], others[k, at + 1]
        return ColumnTables(log_weights, self.categorical, logs, self.numeric, terms)

    @routine
    def by_class(self, origins: Array, size: int) -> Array:
        """The origins as the pass takes them. Those of counts are zero."""
        found = np.zeros((size, len(self.numeric)))
        for i in range(len(origins)):
            found[i % size, i // size] = origins[i, 0]
        return found

    @routine
    def collect(self, objective: float, raw: ColumnSums) -> CentredSums:
        size, n_counted = len(raw.counts), len(self.numeric) - self.n_gaussian
        sums, n_means = np.zeros((size, self.n_categories + 2 * n_counted)), self.n_gaussian * size
        moments = Statistics(np.zeros(n_means), np.zeros((n_means, 1)), np.zeros((n_means, 1, 1)))
        for k in range(size):
            for i in range(self.n_categories):
                sums[k, i] = raw.frequencies[i, k]
            for j in range(self.n_gaussian):
                own, at = raw.powers[k, j], j * size + k
                moments.counts[at], moments.means[at, 0] = sum_of(own[0]), sum_of(own[1])
                moments.scatter[at, 0, 0] = sum_of(own[2])
            for i in range(2 * n_counted):
                sums[k, self.n_categories + i] = sum_of(
                    raw.powers[k, self.n_gaussian + i // 2, i % 2]
                )
        return CentredSums(objective, raw.counts, sums, moments)


@by_reference
class ClassRules(NamedTuple):
    columns: Columns
    limits: Limits  # with an entry for each Gaussian column
    weight_unit: float
    row_weight: float

    @routine
    def hidden(self, moments: Statistics) -> Array:
        found, floors = np.zeros((len(moments.counts), 1)), self.limits.value
        for i in range(len(found)):
            found[i, 0] = moments.counts[i] * floors[i * len(floors) // len(found)]
        return found

    @routine
    def natural(self, values: Values, log_weights: Array, origins: Array) -> Array:
        constants, costs = log_weights.copy(), np.zeros(len(origins))
        for k in range(len(constants)):
            constants[k] = max(constants[k], -700.0)
        add_to(costs, -1.0, values.charges)
        of_moments = coefficients(origins, costs, values.means, values.factors)
        return as_position(constants, values.others, of_moments, 1.0)

    @routine
    def limits_of(self, j: int) -> Limits:
        whole = self.limits
        return Limits(whole.value[j : j + 1], whole.rounding[j : j + 1], True, math.inf)

    @routine
    def update(self, earlier: Values, statistics: CentredSums) -> Values:
        """At a start, `earlier` has no covariances."""
        moments, size = statistics.moments, len(statistics.counts)
        stack = divided(moments.scatter, moments.counts, LEAST_COUNT * self.weight_unit)
        factors, costs = np.zeros(stack.shape), np.zeros(len(stack))
        for j in range(self.columns.n_gaussian):
            start, stop = j * size, (j + 1) * size
            own = Statistics(
                moments.counts[start:stop], moments.means[start:stop], stack[start:stop]
            )
            before = earlier.covariances[start:stop]
            found = floored(None, self.limits_of(j), own, self.row_weight, before, costs[:0])
            for k in range(len(found[1])):
                factors[start + k, 0, 0], costs[start + k] = found[0][k, 0, 0], found[1][k]
        others = _log_parameters(self.columns, statistics.sums)
        return Values(moments.means, stack, factors, costs, others)

    @jitable
    def sums_about(
        self,
        closure: Array,
        rows: Packed,
        values: Values,
        log_weights: Array,
        cutoff: float,
        origins: Array,
    ) -> CentredSums:
        columns, size, cutoffs = self.columns, len(log_weights), log_weights.copy()
        for k in range(size):
            cutoffs[k] = cutoff
        tables, (slab, strips) = columns.tables(values, log_weights), rows.whole()
        objective, counts = np.zeros((1, 1)), np.zeros((1, size))
        powers = aligned_zeros((1, size, len(columns.numeric), 3, WIDTH))
        frequencies = aligned_zeros((1, len(tables.logs), tables.logs.shape[1]))
        given = rows.weights, rows.weights[:0], None, (tables, cutoffs, 0.0)
        adding = tables, columns.by_class(origins, size)
        sums = objective, ColumnSums(counts, frequencies, powers)
        run_closure(closure, (slab, strips, *given, adding, sums))
        return columns.collect(objective[0, 0], ColumnSums(counts[0], frequencies[0], powers[0]))


@jitable
def _log_parameters(columns: Columns, sums: Array) -> Array:
    """A class that has no value in some column takes the parameters of all the rows there."""
    found, pooled = np.zeros(sums.shape), np.zeros(sums.shape[1])
    for k in range(len(sums)):
        add_to(pooled, 1.0, sums[k])
    for k in range(len(sums)):
        for i in range(len(columns.categorical)):
            start = columns.categorical[i, 1]
            stop = start + columns.categorical[i, 2]
            own = sums[k] if sum_of(sums[k, start:stop]) > 1e-280 else pooled
            _log_probabilities(own[start:stop], found[k, start:stop])
        for at in range(columns.n_categories, len(pooled), 2):
            own = sums[k] if sums[k, at] > 1e-280 else pooled
            rate = max(own[at + 1] / max(own[at], 1e-300), POLICY.least_probability)
            found[k, at], found[k, at + 1] = -rate, math.log(rate)
    return found


@jitable
def _log_probabilities(counts: Array, out: Array) -> None:
    """The likeliest of those that are no less than the floor."""
    least, total = POLICY.least_probability, max(sum_of(counts), 1e-300)
    kept, n_floored = 1e-300, 0
    for i in range(len(counts)):
        is_floored = counts[i] < least * total
        kept, n_floored = kept + (0.0 if is_floored else counts[i]), n_floored + is_floored
    for i in range(len(counts)):
        out[i] = math.log(max(counts[i] / kept * (1 - least * n_floored), least))
