"""A linear model's parameters as a vector, for acceleration.

Its statistics will not do, since they are in the sources' coordinates, which each M-step changes.
"""

import math
from dataclasses import replace

import numpy as np

from fastem._engine.charts import ParameterChart
from fastem._engine.nested import flattened, unflattened
from fastem._models.linear.params import LinearParams
from fastem._models.linear.tables import LinearSums
from fastem._policy import POLICY
from fastem._typing import Array


class LinearChart(ParameterChart[LinearParams]):
    """The means and mixing matrices as they are, the noise's log, and the sources' own."""

    def __init__(self, params: LinearParams, noise_floor: Array, total_weight: float) -> None:
        self.noise_floor, self.total_weight = noise_floor, total_weight
        self.like = self._parts(params)
        is_log = 0, 0, 1, *params.sources.are_logs
        self.is_log = np.repeat(is_log, [part.size for part in self.like]).astype(bool)

    def _parts(self, params: LinearParams) -> tuple[Array, ...]:
        return params.means, params.mixing, np.log(params.noise), *params.sources.free()

    def locate(self, params: LinearParams) -> Array:
        return np.concatenate(self._parts(params), axis=None)

    def read(
        self, params: LinearParams, statistics: LinearSums, after: LinearParams
    ) -> tuple[Array, Array]:
        """By Fisher's identity, the gradient is that of the expected complete log-likelihood."""
        sums = statistics.scaled(1 / self.total_weight)
        slopes = np.concatenate([np.zeros((*params.means.shape, 1)), params.mixing], axis=2)
        errors = (sums.cross - (slopes[:, :, None] @ sums.grams)[:, :, 0]) / params.noise[..., None]
        of_noise = sums.grams[..., 0, 0] * (after.noise / params.noise - 1) / 2
        parts = errors[..., 0], errors[..., 1:], of_noise, *params.sources.gradient(sums.sources)
        return self.locate(after), flattened(parts)

    def params_at(self, position: Array, near: LinearParams) -> LinearParams:
        means, mixing, log_noise, *sources = unflattened(self.like, position)
        noise = np.maximum(np.exp(log_noise), self.noise_floor)
        found = replace(near, means=means, mixing=mixing, noise=noise)
        return found.with_sources(*near.sources.from_free(*sources).standardised())

    def is_too_far(self, position: Array, target: Array, after: LinearParams) -> Array:
        return self.is_log & (np.abs(position - target) > -math.log(POLICY.least_kept))
