"""The mathematics of Student-t components between passes, in the form that compiled runs take."""

import math
from typing import NamedTuple

import numpy as np

from fastem._data.few_rows import Packed
from fastem._kernels.micro.moments import Sums
from fastem._kernels.micro.scores import DIAGONAL, TRIANGULAR, GaussianTables
from fastem._kernels.micro.student import N_SUMS, StudentTables, Tails
from fastem._kernels.runtime.closures import run_closure
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, routine
from fastem._kernels.runtime.vectors import sum_of
from fastem._models.centred import CentredSums, Values, as_position
from fastem._models.families.degrees_of_freedom import parabolas, stepped, tails_of
from fastem._models.gaussian.blocks import divided, log_determinant, owner
from fastem._models.gaussian.chart import coefficients
from fastem._models.gaussian.moments import Statistics, hidden_by
from fastem._models.gaussian.rules import Estimate, Likelihood
from fastem._models.gaussian.small_passes import Passes, as_stack, gaussian_tables
from fastem._typing import Array


@by_reference
class StudentRules(NamedTuple):
    """`Values.others` has ν in its first column."""

    gaussian: Likelihood
    df_kind: int
    shares_volume: bool
    is_expanded: bool  # for plain steps only, since the chart's gradient is that of EM's own

    @routine
    def moments(self, statistics: CentredSums) -> Statistics:
        """Those from which a Gaussian's M-step finds the means and scales.

        If `is_expanded`, the scatter is divided by the precisions' mean, which saves many steps
        (Kent, Tyler and Vardi 1994, "A curious likelihood identity for the multivariate
        t-distribution").
        """
        counts, scatter = statistics.counts, statistics.moments.scatter
        pulls = statistics.moments.counts  # each row counts as its expected precision
        divisors, usual = np.ones(len(scatter)), sum_of(pulls) / sum_of(counts)
        for c in range(len(scatter) if self.is_expanded else 0):
            divisors[c] = usual if self.shares_volume or not pulls[c] > 0 else pulls[c] / counts[c]
        return Statistics(counts, statistics.moments.means, divided(scatter, divisors, 0.0))

    @routine
    def hidden(self, moments: Statistics) -> Array:
        return hidden_by(self.gaussian.limits.value, moments.counts, moments.scatter)

    @routine
    def natural(self, values: Values, log_weights: Array, origins: Array) -> Array:
        """A determinant goes with a component's count, and not with the weight of its moments."""
        constants, slopes = log_weights.copy(), np.zeros(values.others.shape)
        found = coefficients(origins, np.zeros(len(constants)), values.means, values.factors)
        for k in range(len(constants)):
            c, inverse = owner(values.factors, k), 1 / values.others[k, 0]
            determinant = log_determinant(values.factors[c], origins.shape[1])
            constants[k] = max(constants[k], -700.0) + determinant - values.charges[c]
            found[k] -= determinant
            slopes[k, 0], slopes[k, 1] = -inverse * inverse / 2, inverse
        return as_position(constants, slopes, found, 1.0)

    @routine
    def update(self, earlier: Values, statistics: CentredSums) -> Values:
        found = self.gaussian.m_step(earlier.covariances, self.moments(statistics))
        df = stepped(_df_in(earlier), statistics.sums, self.df_kind)
        others = earlier.others.copy()
        for k in range(len(df)):
            others[k, 0] = df[k] + found.penalty  # which is 0, or NaN if a scale has no factor
        return Values(found.means, found.covariances, found.factors, found.charges, others)

    @jitable
    def sums_about(
        self,
        kernel: tuple[Array, Passes],
        rows: Packed,
        values: Values,
        log_weights: Array,
        cutoff: float,
        origins: Array,
    ) -> CentredSums:
        (closure, passes), size, df = kernel, len(origins), _df_in(values)
        tables, cutoffs, tails = _tables(passes, values, log_weights, cutoff)
        objective, pulls = np.zeros((1, 1)), np.zeros((1, size))
        slopes = np.zeros((1, size, N_SUMS))
        first, shape = np.zeros((1, size, passes.widths[0])), values.covariances.shape
        second = np.zeros((1, shape[0], passes.widths[1]))
        sums, (slab, strips) = (objective, (Sums(pulls, first, second), slopes)), rows.whole()
        given = rows.weights, rows.weights[:0], None, (tables, cutoffs, 0.0), (origins, tails), sums
        run_closure(closure, (slab, strips, *given))
        moments = Statistics(pulls[0], first[0], as_stack(passes, second[0], shape))
        counts, own = parabolas(slopes[0], df)
        return CentredSums(objective[0, 0], counts, own, moments)


@jitable
def _df_in(values: Values) -> Array:
    found = np.zeros(len(values.others))
    for k in range(len(found)):
        found[k] = values.others[k, 0]
    return found


@jitable
def _tables(
    passes: Passes, values: Values, log_weights: Array, cutoff: float
) -> tuple[StudentTables, Array, Tails]:
    """As `Students.scorer`, with the cutoffs."""
    (size, n_features), df, unread = values.means.shape, _df_in(values), values.charges
    spreads, tails = (values.covariances, values.factors), tails_of(df, n_features, 0)
    found = gaussian_tables(
        passes, Estimate(log_weights, unread, unread, values.means, *spreads, 0.0), cutoff
    )
    exponents, scales, never = df.copy(), df.copy(), df.copy()
    for k in range(size):
        found.constants[k] += tails.normalisers[k, 0, 0] - values.charges[owner(spreads[1], k)]
        exponents[k], scales[k], never[k] = (df[k] + n_features) / 2, 2 / df[k], -math.inf
    form, zeros = TRIANGULAR if spreads[1].shape[2] > 1 else DIAGONAL, np.zeros(size)
    distances = GaussianTables(form, 0.0, zeros, found.means, found.factors, found.origin, never)
    return StudentTables(distances, found.constants, exponents, scales), found.cutoffs, tails
