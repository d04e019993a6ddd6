"""The conjugate distribution over Gaussians' parameters, and its one update.

Precisions Λ are Wishart(dof, scale⁻¹), so covariances are inverse Wishart(dof, scale), and
μ ~ N(mean, (mean_precision Λ)⁻¹). For variances these are Wisharts of size one: Gammas.

Variational Bayes reads a posterior as a distribution (`log_density_shortfall`, `divergence`).
MAP holds it to a delta at its mode (`mode`, `log_density`).
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fastem._kernels.runtime.lapack import product
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import routine
from fastem._kernels.runtime.vectors import dense
from fastem._models.distributions import kl_gaussian, kl_wishart, log_multigamma, multidigamma
from fastem._models.gaussian.blocks import diagonal, log_determinant, owner
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.moments import Moments, Statistics
from fastem._typing import Array


@by_reference
class Prior(NamedTuple):
    """A `NormalInverseWishart` as routines take it."""

    rows: Statistics  # its mean precisions, means and scale, which act as more rows do
    dof: Array
    scale_log_det: Array


@dataclass(frozen=True)
class NormalInverseWishart:
    """A prior or a posterior."""

    layout: Layout
    mean_precision: Array  # (K,)
    means: Array  # (K, D)
    dof: Array  # one for each covariance: (K,), or (1,) if tied
    scale: Array  # like the layout's covariances

    def updated(self, moments: Moments) -> Self:
        """The posterior. The prior is pooled with the data, as if it were more rows."""
        pooled = Moments(self.layout, self.mean_precision, self.means, self.scale) + moments
        dof = self.dof + self.layout.pool(moments.counts)
        return type(self)(self.layout, pooled.counts, pooled.means, dof, pooled.scatter)

    @functools.cached_property
    def as_prior(self) -> Prior:
        layout = self.layout
        rows = Moments(self.layout, self.mean_precision, self.means, self.scale)
        log_det = -2 * layout.log_determinants(layout.factor(self.scale), self.means.shape[1])
        return Prior(rows.as_statistics(), dense(self.dof), log_det)

    # As a delta

    def mode(self, means: Array | None = None) -> tuple[Array, Array]:
        """The most probable means and covariances; or the covariances for given `means`."""
        pooled = Moments(self.layout, self.mean_precision, self.means, self.scale).about(means)
        divisor = self.dof + dof_beyond_mode(self.layout, *self.means.shape)
        return pooled.means, pooled.scatter / self.layout.support(divisor)

    def log_density(self, means: Array, factors: Array) -> float:
        """At these parameters, as a density over covariances."""
        n_components, n_features = means.shape
        size, repeats, n_terms = self.layout.wishart_terms(n_features)
        log_det, traces, distances = _measure(
            self.as_prior, dense(means), self.layout.blocks(factors)
        )
        exponent = self.dof + dof_beyond_mode(self.layout, n_components, n_features)
        of_covariances = (
            exponent * log_det
            + self.dof * (self.as_prior.scale_log_det + n_features * math.log(repeats / 2))
            - traces
        ) / 2 - n_terms * np.array([log_multigamma(size, repeats * dof) for dof in self.dof])
        of_means = (
            n_features * np.log(self.mean_precision / (2 * math.pi))
            - self.mean_precision * distances
        ) / 2
        return float(of_covariances.sum() + of_means.sum())

    # As a distribution. `factors` are those of the expected precisions, dof · scale⁻¹.

    def log_density_shortfall(self) -> Array:
        arrays = dense(self.mean_precision), dense(self.dof)
        return shortfalls(*arrays, self.layout.blocks(self.scale), self.means.shape[1])

    def divergence(self, factors: Array, prior: Self) -> float:
        """KL(self ‖ prior)."""
        arrays = dense(self.mean_precision), dense(self.means), dense(self.dof)
        return divergence(prior.as_prior, *arrays, self.layout.blocks(factors))


@routine
def shortfalls(mean_precision: Array, dof: Array, stack: Array, n_features: int) -> Array:
    """E log N(x; μ, Λ⁻¹) less the log density at the expected μ and Λ, which is free of x."""
    found, size, repeats = mean_precision.copy(), stack.shape[2], n_features / stack.shape[1]
    for k in range(len(found)):
        own = repeats * dof[owner(stack, k)]
        # E log det Λ − log det E Λ, for each feature
        of_precision = multidigamma(size, own) / size - math.log(own / 2)
        found[k] = n_features / 2 * (of_precision - 1 / mean_precision[k])
    return found


@routine
def divergence(
    prior: Prior, mean_precision: Array, means: Array, dof: Array, factors: Array
) -> float:
    """That of a posterior from the prior."""
    (_, height, size), n_features, found = factors.shape, means.shape[1], 0.0
    log_dets, traces, distances = _measure(prior, means, factors)
    # The average Wishart term has this fraction of the trace and of the log-determinant.
    fraction, repeats = size / n_features, n_features / height
    for c in range(len(factors)):
        log_det = log_dets[c] - n_features * math.log(dof[c]) + prior.scale_log_det[c]
        trace, q_dof, p_dof = traces[c] / dof[c], repeats * dof[c], repeats * prior.dof[c]
        found += (
            height / size * kl_wishart(size, q_dof, p_dof, fraction * trace, fraction * log_det)
        )
    for k in range(len(means)):
        ratio = prior.rows.counts[k] / mean_precision[k]
        distance = prior.rows.counts[k] * distances[k]
        found += kl_gaussian(n_features, n_features * ratio, n_features * math.log(ratio), distance)
    return found


@routine
def _measure(prior: Prior, means: Array, factors: Array) -> tuple[Array, Array, Array]:
    """For precisions Λ: log det Λ, tr(scale Λ), and the means' squared gaps from the prior's."""
    (_, height, width), n_features = factors.shape, means.shape[1]
    log_dets = np.zeros(len(factors))
    traces = np.zeros(len(factors))
    distances = np.zeros(len(means))
    centres, scale = prior.rows.means, prior.rows.scatter
    for c in range(len(factors)):
        log_dets[c] = 2 * log_determinant(factors[c], n_features)
        scaled = product(scale[c], factors[c], False, False) if width > 1 else scale[c]
        for i in range(height):
            for j in range(width):
                term = scaled[i, j] * factors[c, i, j]
                traces[c] += term if width > 1 else term * factors[c, i, j] * (n_features / height)
    for k in range(len(means)):
        root = factors[owner(factors, k)]
        for j in range(n_features):
            projected = (means[k, j] - centres[k, j]) * diagonal(root, j if height > 1 else 0)
            for i in range(j if width > 1 else 0):
                projected += (means[k, i] - centres[k, i]) * root[i, j]
            distances[k] += projected * projected
    return log_dets, traces, distances


def dof_beyond_mode(layout: Layout, n_components: int, n_features: int) -> Array:
    """The most probable covariance is scale / (dof + this): D + 2 for full ones."""
    size, repeats, _ = layout.wishart_terms(n_features)
    return (size + 1) / repeats + layout.pool(np.ones(n_components))  # one for each mean
