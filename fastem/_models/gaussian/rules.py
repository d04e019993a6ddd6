"""The M-steps of compiled runs, which join the routines that `Gaussian.update` calls one by one."""

import math
from typing import NamedTuple

from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable
from fastem._kernels.runtime.vectors import add_to, plus
from fastem._models import weights
from fastem._models.gaussian import conjugate
from fastem._models.gaussian.blocks import divided, owner, pooled
from fastem._models.gaussian.constraints import Constraint
from fastem._models.gaussian.floor import floored
from fastem._models.gaussian.moments import Statistics
from fastem._models.gaussian.taper import Limits
from fastem._typing import Array


@by_reference
class Estimate(NamedTuple):
    """As `MixtureParams`, with stacks."""

    log_weights: Array  # all that is added to each component's log density
    counts: Array  # of the rows that gave it. Like `charges`, a start need not have true ones.
    charges: Array
    means: Array
    covariances: Array
    factors: Array
    penalty: float  # NaN if a covariance has no factor


@by_reference
class Likelihood(NamedTuple):
    constraint: Constraint | None
    limits: Limits
    weight_unit: float
    total_weight: float
    row_weight: float

    @jitable
    def m_step(self, earlier: Array, statistics: Statistics) -> Estimate:
        """`earlier` are the covariances so far, of which a start has none."""
        counts, scatter = statistics.counts, statistics.scatter
        least = weights.LEAST_COUNT * self.weight_unit * (len(counts) / len(scatter))
        covariances = divided(scatter, pooled(counts, scatter), least)
        found = Statistics(counts, statistics.means, covariances)
        factors, charges, are_regular = floored(
            self.constraint, self.limits, found, self.row_weight, earlier, counts[:0]
        )
        log_weights = weights.likeliest_log_weights(counts, self.weight_unit)
        for k in range(len(counts) if are_regular else 0):
            log_weights[k] -= charges[owner(factors, k)]
        penalty = 0.0 if are_regular else math.nan
        return Estimate(log_weights, counts, charges, found.means, covariances, factors, penalty)


@by_reference
class Variational(NamedTuple):
    limits: Limits
    weight_unit: float
    total_weight: float
    prior: conjugate.Prior
    concentration: Array  # of the prior on the weights, as `Dirichlet.rows`
    is_sticks: bool

    @jitable
    def m_step(self, earlier: Array, statistics: Statistics) -> Estimate:
        counts, posterior = statistics.counts, self.prior.rows.plus(statistics)
        fractions = pooled(counts, posterior.scatter)
        dof = plus(fractions, 1.0, self.prior.dof)
        for c in range(len(dof)):
            fractions[c] /= dof[c]
        means, covariances = posterior.means, divided(posterior.scatter, dof, 0.0)
        found = Statistics(counts, means, covariances)
        factors, charges, are_regular = floored(None, self.limits, found, 0.0, earlier, fractions)
        concentration = weights.add_counts(self.concentration, counts, self.is_sticks)
        log_weights, penalty = weights.expected_logs(concentration, self.is_sticks), math.nan
        if are_regular:
            shortfalls = conjugate.shortfalls(posterior.counts, dof, factors, means.shape[1])
            add_to(log_weights, 1.0, shortfalls)
            for k in range(len(counts)):
                log_weights[k] -= charges[owner(factors, k)]
            penalty = weights.divergence(concentration, self.concentration, self.is_sticks)
            penalty += conjugate.divergence(self.prior, posterior.counts, means, dof, factors)
        return Estimate(log_weights, counts, charges, means, covariances, factors, penalty)
