"""The conjugate distribution over Gaussians' parameters, and its one update.

Precisions Λ are Wishart(dof, scale⁻¹), so covariances are inverse Wishart(dof, scale), and
μ ~ N(mean, (mean_precision Λ)⁻¹). For variances these are Wisharts of size one: Gammas.

Variational Bayes reads a posterior as a distribution (`log_density_shortfall`, `divergence`).
MAP holds it to a delta at its mode (`mode`, `log_density`).
"""

import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastem._formulas import kl_gaussian, kl_wishart, log_multigamma, multidigamma
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.moments import Moments
from fastem._typing import Array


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
    def _scale_log_det(self) -> Array:
        return -2 * self.layout.log_determinants(
            self.layout.factor(self.scale), self.means.shape[1]
        )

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
        log_det = 2 * self.layout.log_determinants(factors, n_features)
        exponent = self.dof + dof_beyond_mode(self.layout, n_components, n_features)
        of_covariances = (
            exponent * log_det
            + self.dof * (self._scale_log_det + n_features * math.log(repeats / 2))
            - self.layout.trace(self.scale, factors, n_features)
        ) / 2 - n_terms * log_multigamma(size, repeats * self.dof)
        of_means = (
            n_features * np.log(self.mean_precision / (2 * math.pi))
            - self.mean_precision * self.layout.distances(means - self.means, factors)
        ) / 2
        return float(of_covariances.sum() + of_means.sum())

    # As a distribution. `factors` are those of the expected precisions, dof · scale⁻¹.

    def log_density_shortfall(self) -> Array:
        """E log N(x; μ, Λ⁻¹) less the log density at the expected μ and Λ, which is free of x."""
        n_features = self.means.shape[1]
        size, repeats, _ = self.layout.wishart_terms(n_features)
        dof = repeats * self.dof
        # E log det Λ − log det E Λ, for each feature
        of_precision = multidigamma(size, dof) / size - np.log(dof / 2)
        return n_features / 2 * (of_precision - 1 / self.mean_precision)

    def divergence(self, factors: Array, prior: Self) -> float:
        """KL(self ‖ prior)."""
        layout, n_features = self.layout, self.means.shape[1]
        size, repeats, n_terms = layout.wishart_terms(n_features)
        trace = layout.trace(prior.scale, factors, n_features) / self.dof
        log_det = 2 * layout.log_determinants(factors, n_features) - n_features * np.log(self.dof)
        fraction = (
            size / n_features
        )  # of the trace and log-determinant, in the average Wishart term
        dofs = repeats * self.dof, repeats * prior.dof
        of_precisions = kl_wishart(
            size, *dofs, fraction * trace, fraction * (log_det + prior._scale_log_det)
        )
        ratio = prior.mean_precision / self.mean_precision
        distance = prior.mean_precision * layout.distances(self.means - prior.means, factors)
        of_means = kl_gaussian(n_features, n_features * ratio, n_features * np.log(ratio), distance)
        return float(n_terms * of_precisions.sum() + of_means.sum())


def dof_beyond_mode(layout: Layout, n_components: int, n_features: int) -> Array:
    """The most probable covariance is scale / (dof + this): D + 2 for full ones."""
    size, repeats, _ = layout.wishart_terms(n_features)
    return (size + 1) / repeats + layout.pool(np.ones(n_components))  # one for each mean
