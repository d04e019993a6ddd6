"""A Gaussian mixture's statistics as a vector, for acceleration."""

from typing import Any

import numpy as np

from fastem._engine.charts import StatisticsChart
from fastem._formulas import per_count
from fastem._models.gaussian.components import GaussianParams
from fastem._models.gaussian.moments import Moments
from fastem._policy import POLICY
from fastem._typing import Array

_ROUNDING = 1e-8  # as a fraction of a covariance


class GaussianChart(StatisticsChart[GaussianParams]):
    """Σ r, Σ r e and Σ r e eᵀ, where e = x − origin. The origins are near the means."""

    def __init__(self, model: Any, params: GaussianParams, total_weight: float) -> None:
        self.model, self.total_weight = model, total_weight
        self.layout, self.origins = params.components.layout, params.components.means

    def flatten(self, statistics: Moments) -> Array:
        counts, shifts = statistics.counts, statistics.means - self.origins
        second = statistics.scatter + self.layout.outer(counts, shifts)
        parts = counts, counts[:, None] * shifts, second
        return np.concatenate(parts, axis=None) / self.total_weight

    def natural(self, params: GaussianParams) -> Array:
        layout, gaussians, n_features = self.layout, params.components, params.n_features
        shifts, precisions = gaussians.means - self.origins, layout.precisions(gaussians.factors)
        if layout.is_diagonal:
            linear = layout.diagonal(precisions) * shifts
        else:
            linear = (precisions @ shifts[..., None])[..., 0]
        # An empty component's weight may be zero, but then so is its count.
        constants = np.maximum(params.log_weights, -700) - (linear * shifts).sum(axis=1) / 2
        constants += layout.log_determinants(gaussians.factors, n_features)
        repeats = layout.wishart_terms(n_features)[1]  # a spherical scatter is a mean over features
        return np.concatenate([constants, linear, -repeats / 2 * precisions], axis=None)

    def params_at(self, position: Array, near: GaussianParams) -> GaussianParams:
        return self.model.m_step(near, self._moments(position).scaled(self.total_weight))

    def is_too_far(self, position: Array, target: Array, after: GaussianParams) -> Array:
        """A component may not lose much more of its count, or of any variance, than EM takes.

        Nor may it have far more than all of the weight, where a prior's terms would be rounding.
        """
        layout, size = self.layout, len(self.origins)
        is_lost = (position[:size] <= POLICY.least_kept * target[:size]) | (position[:size] > 2)
        found = self._moments(np.where(self._spread(is_lost, False), target, position))
        margin = self._covariances(found) - POLICY.least_kept * self._covariances(
            self._moments(target)
        )
        # Only rounding may make a flat direction's scatter negative. More would undo the floor.
        margin += _ROUNDING * after.components.covariances
        is_thin = ~layout.are_positive(margin)
        return self._spread(is_lost | is_thin, is_thin.any())

    def _spread(self, flags: Array, shared: Any) -> Array:
        """Each component's flag for each of its entries, and `shared` for a tied covariance's."""
        n_features = self.origins.shape[1]
        n_entries = int(np.prod(self.layout.one_component(n_features)))
        second = (
            np.full(n_entries, shared) if self.layout.name == "tied" else flags.repeat(n_entries)
        )
        return np.concatenate([flags, flags.repeat(n_features), second])

    def _moments(self, position: Array) -> Moments:
        size, end = len(self.origins), len(self.origins) + self.origins.size
        counts, second = position[:size], position[end:]
        shifts = per_count(position[size:end].reshape(size, -1), counts[:, None])
        moved = self.layout.outer(counts, shifts)
        return Moments(
            self.layout, counts, self.origins + shifts, second.reshape(moved.shape) - moved
        )

    def _covariances(self, moments: Moments) -> Array:
        return moments.scatter / (self.layout.support(moments.counts) + 1e-300)
