"""The conjugate distribution over a mixture's parameters, and its one update.

Precisions Λ are Wishart(dof, scale⁻¹), so covariances are inverse Wishart(dof, scale), and
μ ~ N(mean, (mean_precision Λ)⁻¹). A shape of variances is many Wisharts of size one: Gammas.

Variational Bayes reads a posterior as a distribution (`expected_gaussians`, `divergence`).
MAP holds it to a delta at its mode (`mode`, `log_density`).
"""

import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import gammaln

from fastem._formulas import kl_gaussian, kl_wishart, log_multigamma, multidigamma
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.moments import Moments
from fastem._models.weights import Dirichlet
from fastem._typing import Array


@dataclass(frozen=True)
class NormalInverseWishart:
    """A prior or a posterior."""

    shape: Layout
    weights: Dirichlet
    mean_precision: Array  # (K,)
    means: Array  # (K, D)
    dof: Array  # one for each covariance: (K,), or (1,) if tied
    scale: Array  # like the shape's covariances

    def updated(self, moments: Moments) -> Self:
        """The posterior. The prior is pooled with the data, as if it were more rows."""
        pooled = Moments(self.shape, self.mean_precision, self.means, self.scale) + moments
        dof = self.dof + self.shape.pool(moments.counts)
        weights = self.weights.updated(moments.counts)
        return type(self)(self.shape, weights, pooled.counts, pooled.means, dof, pooled.scatter)

    @functools.cached_property
    def _scale_log_det(self) -> Array:
        return -2 * self.shape.log_determinants(self.shape.factor(self.scale), self.means.shape[1])

    # As a delta

    def mode(self, least_count: float, means: Array | None = None) -> tuple[Array, Array, Array]:
        """The most probable weights, means and covariances; or those for given `means`."""
        pooled = Moments(self.shape, self.mean_precision, self.means, self.scale).about(means)
        counts = self.weights.concentration - 1 + least_count
        divisor = self.dof + dof_beyond_mode(self.shape, *self.means.shape)
        return counts / counts.sum(), pooled.means, pooled.scatter / self.shape.support(divisor)

    def log_density(self, weights: Array, means: Array, factors: Array) -> float:
        """At these parameters, as a density over covariances."""
        n_components, n_features = means.shape
        size, repeats, n_quads = self.shape.wishart_terms(n_features)
        log_det = 2 * self.shape.log_determinants(factors, n_features)
        exponent = self.dof + dof_beyond_mode(self.shape, n_components, n_features)
        of_covariances = (
            exponent * log_det
            + self.dof * (self._scale_log_det + n_features * math.log(repeats / 2))
            - self.shape.trace(self.scale, factors, n_features)
        ) / 2 - n_quads * log_multigamma(size, repeats * self.dof)
        of_means = (
            n_features * np.log(self.mean_precision / (2 * math.pi))
            - self.mean_precision * self.shape.distances(means - self.means, factors)
        ) / 2
        return self.weights.log_density(weights) + float(of_covariances.sum() + of_means.sum())

    # As a distribution. `factors` are those of the expected precisions, dof · scale⁻¹.

    def expected_gaussians(self, factors: Array) -> Gaussians:
        """Scores equal to E log π + E log N(x; μ, Λ⁻¹)."""
        n_features = self.means.shape[1]
        size, repeats, _ = self.shape.wishart_terms(n_features)
        dof = repeats * self.dof
        # E log det Λ − log det E Λ, for each feature
        jensen_gap = multidigamma(size, dof) / size - np.log(dof / 2)
        doubt = n_features / 2 * (jensen_gap - 1 / self.mean_precision)
        log_weights = self.weights.expected_logs() + doubt
        log_priors = np.log(np.maximum(self.weights.mean(), 1e-300))
        return Gaussians(self.shape, log_weights, self.means, factors, log_priors)

    def divergence(self, factors: Array, prior: Self) -> float:
        """KL(self ‖ prior)."""
        shape, n_features = self.shape, self.means.shape[1]
        size, repeats, n_quads = shape.wishart_terms(n_features)
        trace = shape.trace(prior.scale, factors, n_features) / self.dof
        log_det = 2 * shape.log_determinants(factors, n_features) - n_features * np.log(self.dof)
        share = size / n_features  # of the trace and log-determinant, in the average block
        dofs = repeats * self.dof, repeats * prior.dof
        of_precisions = kl_wishart(
            size, *dofs, share * trace, share * (log_det + prior._scale_log_det)
        )
        ratio = prior.mean_precision / self.mean_precision
        distance = prior.mean_precision * shape.distances(self.means - prior.means, factors)
        of_means = kl_gaussian(n_features, n_features * ratio, n_features * np.log(ratio), distance)
        of_gaussians = n_quads * of_precisions.sum() + of_means.sum()
        return self.weights.divergence(prior.weights) + float(of_gaussians)

    def predictive(self, factors: Array) -> tuple[Array, Array, Array]:
        """The Student-t density of a new row, as log p = constant − tail · Σ log(1 + shrink · d²).

        d² is the squared distance under `factors`, and the sum is over the Wishart blocks.
        """
        n_features = self.means.shape[1]
        size, repeats, n_quads = self.shape.wishart_terms(n_features)
        block_features = n_features // n_quads
        dof = repeats * self.dof - size + 1
        tails = (dof + block_features) / 2 * np.ones(len(self.means))
        shrink = self.mean_precision / (self.mean_precision + 1) / (repeats * self.dof)
        constants = (
            n_quads * (gammaln(tails) - gammaln(dof / 2))
            + n_features / 2 * np.log(shrink / math.pi)
            + self.shape.log_determinants(factors, n_features)
        )
        return constants, tails, shrink


def dof_beyond_mode(shape: Layout, n_components: int, n_features: int) -> Array:
    """The most probable covariance is scale / (dof + this): D + 2 for full ones."""
    size, repeats, _ = shape.wishart_terms(n_features)
    return (size + 1) / repeats + shape.pool(np.ones(n_components))  # one for each mean
