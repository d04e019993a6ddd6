"""MAP-EM and variational Bayes: one update of q(θ), read as a delta or as a distribution."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.conjugate import NormalInverseWishart, dof_beyond_mode
from fastem._models.gaussian.family import Gaussian, with_weights
from fastem._models.gaussian.moments import Moments
from fastem._models.gaussian.priors import PartialPrior
from fastem._models.gaussian.rules import Variational
from fastem._models.mixture import Mixture
from fastem._models.weights import LEAST_COUNT, PosteriorMode, WholePosterior
from fastem._typing import Array


@dataclass(frozen=True, kw_only=True)
class MapGaussian(Gaussian):
    """q(θ) is a delta, so its entropy is a constant and the E-step is that of plain EM.

    Fraley and Raftery (2007), "Bayesian regularization for normal mixture estimation and
    model-based clustering".
    """

    prior: NormalInverseWishart

    has_prior = True

    def estimate(self, moments: Moments, means: Array | None = None) -> tuple[Array, Array]:
        return self.prior.updated(moments).mode(means)

    def floor_fractions(self, counts: Array) -> Array:
        if self.floor.rounding is None:  # a number is added whole
            return super().floor_fractions(counts)
        behind, layout = self.layout.pool(counts), self.layout
        return behind / (behind + self.prior.dof + dof_beyond_mode(layout, *self.prior.means.shape))

    def penalty(self, components: Gaussians) -> float:
        return -self.prior.log_density(components.means, components.factors)


@dataclass(frozen=True, kw_only=True)
class Posterior(Gaussians):
    """q(θ), with the Gaussians that have its expected means and precisions."""

    distribution: NormalInverseWishart

    @classmethod
    def around(cls, expected: Gaussians, mean_precision: Array, dof: Array) -> "Posterior":
        layout, means, covariances = expected.layout, expected.means, expected.covariances
        found = NormalInverseWishart(
            layout, mean_precision, means, dof, covariances * layout.support(dof)
        )
        floored = covariances, expected.raised, expected.charges
        return cls(layout, means, expected.factors, *floored, distribution=found)

    @functools.cached_property
    def log_bias(self) -> Array:
        return self.distribution.log_density_shortfall() - self.charges


@dataclass(frozen=True, kw_only=True)
class VariationalGaussian(Gaussian):
    """Bishop (2006), "Pattern Recognition and Machine Learning", section 10.2."""

    prior: NormalInverseWishart

    has_prior = True

    def resolution(self, block: Block) -> Array:
        return self.floor.value + self.layout.diagonal(self.prior.scale) / block.total_weight

    def update(self, components: Gaussians | None, statistics: Moments) -> Posterior:
        found = self.prior.updated(statistics)
        support = self.layout.support(found.dof)
        # The floor widens only the rows' part of each covariance, and not the prior's.
        fractions = self.layout.pool(statistics.counts) / found.dof
        floored = self.floor.apply(
            found.means, found.scale / support, components, fractions=fractions
        )
        return Posterior.around(floored, found.mean_precision, found.dof)

    def rules(self, model: Any, data: Dataset) -> Variational:
        weights, totals = model.weights.prior, (float(data.weight_unit), float(data.total_weight))
        return Variational(
            self._limits(data), *totals, self.prior.as_prior, weights.rows, weights.is_sticks
        )

    def with_counts(self, gaussians: Gaussians, counts: Array) -> Posterior:
        dof = self.prior.dof + self.layout.pool(counts)
        return Posterior.around(gaussians, self.prior.mean_precision + counts, dof)

    def penalty(self, components: Gaussians) -> float:
        assert isinstance(components, Posterior)
        return components.distribution.divergence(components.factors, self.prior)


def posterior_mode(
    data: Dataset,
    prior: PartialPrior,
    covariance: Callable[[], Array],
    reg_covar: float | str,
    fixed: frozenset[str],
) -> Mixture[Gaussians]:
    """The mixture for MAP-EM. `covariance` is as for `PartialPrior.complete`."""
    completed, floor = prior.complete(data, covariance, reg_covar)
    family = MapGaussian(floor, prior=completed, fixed=fixed)
    return with_weights(family, PosteriorMode(prior.weights, LEAST_COUNT * data.weight_unit))


def variational_bayes(
    data: Dataset, prior: PartialPrior, covariance: Callable[[], Array], reg_covar: float | str
) -> Mixture[Gaussians]:
    completed, floor = prior.complete(data, covariance, reg_covar)
    return Mixture(VariationalGaussian(floor, prior=completed), WholePosterior(prior.weights))
