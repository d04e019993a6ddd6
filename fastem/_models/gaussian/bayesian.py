"""MAP-EM and variational Bayes: one update of q(θ), read as a delta or as a distribution."""

from dataclasses import dataclass, replace

import numpy as np

from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._models.gaussian.conjugate import NormalInverseWishart
from fastem._models.gaussian.family import Mixture, MixtureModel, checked_moments
from fastem._models.gaussian.floor import Regulariser
from fastem._models.gaussian.moments import Moments
from fastem._starts.split import Start
from fastem._typing import Array


@dataclass(frozen=True, kw_only=True)
class MapModel(MixtureModel):
    """q(θ) is a delta, so its entropy is a constant and the E-step is that of plain EM."""

    prior: NormalInverseWishart

    def estimate(self, moments: Moments, means: Array | None = None) -> tuple[Array, Array, Array]:
        return self.prior.updated(moments).mode(self.least_count, means)

    def penalty(self, params: Mixture) -> float:
        return -self.prior.log_density(params.weights, params.means, params.factors)


def starting_mode(prior: NormalInverseWishart) -> dict[str, Array]:
    """The prior's mode as starting values, with some weight for every component."""
    weights, means, covariances = prior.mode(least_count=1e-9)
    if prior.weights.concentration.min() == 1:
        weights = prior.weights.mean()
    return {"weights": weights, "means": means, "factors": prior.shape.factor(covariances)}


@dataclass(frozen=True)
class Posterior:
    belief: NormalInverseWishart
    factors: Array  # of the expected precisions

    def plug_in(self) -> Mixture:
        """The mixture with the expected weights, means and precisions."""
        belief, shape = self.belief, self.belief.shape
        covariances = belief.scale / shape.support(belief.dof)
        return Mixture(shape, belief.weights.mean(), belief.means, covariances, self.factors)


@dataclass(frozen=True)
class VariationalModel:
    prior: NormalInverseWishart
    regulariser: Regulariser
    start: Start | Posterior

    def initialize(self, data: Dataset, rng: np.random.RandomState) -> Posterior:
        self.regulariser.restart()
        if isinstance(self.start, Posterior):
            self.start.belief.expected_gaussians(self.start.factors).sort(data)
            return self.start
        return self._posterior(self.start.moments(data, self.prior.shape, rng))

    def e_step(self, params: Posterior, block: Block) -> Moments:
        belief = params.belief
        # The prior's scale is added to every scatter, and hides errors that are small beside it.
        floor = (
            self.regulariser.floor + belief.shape.diagonal(self.prior.scale) / block.total_weight
        )
        return checked_moments(belief.expected_gaussians(params.factors), block, floor)

    def m_step(self, params: Posterior, statistics: Moments) -> Posterior:
        return self._posterior(statistics)

    def penalty(self, params: Posterior) -> float:
        return params.belief.divergence(params.factors, self.prior)

    def _posterior(self, moments: Moments) -> Posterior:
        belief, shape = self.prior.updated(moments), self.prior.shape
        covariances = belief.scale / shape.support(belief.dof)
        # The floor widens the rows' covariance only, not the prior's share.
        factors = self.regulariser.apply(
            covariances, belief.means, shape.pool(moments.counts) / belief.dof
        )
        return Posterior(replace(belief, scale=covariances * shape.support(belief.dof)), factors)
