"""A Gaussian mixture's statistics as a vector, for acceleration.

They are Σ r, Σ r e and Σ r e eᵀ, where e = x − origin. The origins are near the means.
"""

from typing import Any

import numpy as np

from fastem._engine.charts import StatisticsChart
from fastem._kernels.runtime.compiler import micro_kernel
from fastem._kernels.runtime.routines import jitable, routine
from fastem._kernels.runtime.vectors import dense
from fastem._models.gaussian.blocks import (
    add_outers,
    blend,
    divided,
    is_positive,
    log_determinant,
    owner,
    pooled,
    precision,
)
from fastem._models.gaussian.components import GaussianParams
from fastem._models.gaussian.moments import Moments, Statistics
from fastem._policy import POLICY
from fastem._typing import Array

_ROUNDING = 1e-8  # as a fraction of a covariance


class GaussianChart(StatisticsChart[GaussianParams]):
    def __init__(self, model: Any, params: GaussianParams, total_weight: float) -> None:
        self.model, self.total_weight = model, float(total_weight)
        self.layout, self.origins = params.components.layout, params.components.means.copy()

    def flatten(self, statistics: Moments) -> Array:
        return position_of(self.origins, statistics.as_statistics(), self.total_weight)

    def natural(self, params: GaussianParams) -> Array:
        gaussians = params.components
        factors = self.layout.blocks(gaussians.factors)
        return coefficients(self.origins, params.log_weights, dense(gaussians.means), factors)

    def params_at(self, position: Array, near: GaussianParams) -> GaussianParams:
        shape = self.layout.block_shape(near.components.factors.shape)
        found = moments_at(self.origins, position, shape, self.total_weight)
        return self.model.m_step(near, found.as_moments(self.layout))

    def is_too_far(self, position: Array, target: Array, after: GaussianParams) -> Array:
        covariances = self.layout.blocks(after.components.covariances)
        return too_far(self.origins, position, target, covariances)


@jitable
def joined(counts: Array, first: Array, second: Array, divisor: float) -> Array:
    """All three as one vector."""
    found = np.zeros(len(counts) + first.size + second.size)
    at = len(counts)
    for k in range(len(counts)):
        found[k] = counts[k] / divisor
        for j in range(first.shape[1]):
            found[at], at = first[k, j] / divisor, at + 1
    for c in range(len(second)):
        for i in range(second.shape[1]):
            for j in range(second.shape[2]):
                found[at], at = second[c, i, j] / divisor, at + 1
    return found


@jitable
def _shifts(means: Array, origins: Array) -> Array:
    found = means.copy()
    blend(found, 1.0, origins, -1.0)
    return found


@routine
def position_of(origins: Array, statistics: Statistics, weight: float) -> Array:
    """For moments of this total weight."""
    counts, second = statistics.counts, statistics.scatter.copy()
    first = _shifts(statistics.means, origins)
    add_outers(second, counts, first, 1.0)
    for k in range(len(counts)):
        for j in range(first.shape[1]):
            first[k, j] *= counts[k]
    return joined(counts, first, second, weight)


@routine
def moments_at(
    origins: Array, position: Array, shape: tuple[int, ...], weight: float
) -> Statistics:
    """The inverse of `position_of`, where `shape` is that of a stack."""
    counts, means, scatter = np.zeros(len(origins)), np.zeros(origins.shape), np.zeros(shape)
    at = len(counts)
    for k in range(len(counts)):
        counts[k] = position[k] * weight
        for j in range(origins.shape[1]):
            means[k, j], at = position[at] / (position[k] if position[k] > 0 else 1.0), at + 1
    for c in range(len(scatter)):
        for i in range(scatter.shape[1]):
            for j in range(scatter.shape[2]):
                scatter[c, i, j], at = position[at] * weight, at + 1
    add_outers(scatter, counts, means, -1.0)
    blend(means, 1.0, origins, 1.0)
    return Statistics(counts, means, scatter)


@routine
def coefficients(origins: Array, log_weights: Array, means: Array, factors: Array) -> Array:
    """`StatisticsChart.natural`."""
    (n_components, n_features), (_, height, width) = means.shape, factors.shape
    shifts, constants = _shifts(means, origins), np.zeros(n_components)
    linear, quadratic = np.zeros(means.shape), np.zeros(factors.shape)
    repeats = n_features / height  # a spherical scatter is a mean over the features
    for c in range(len(factors)):
        blend(quadratic[c], 0.0, precision(factors[c]), -repeats / 2)
    for k in range(n_components):
        c = owner(factors, k)
        # An empty component's weight may be zero, but then so is its count.
        constants[k] = max(log_weights[k], -700.0) + log_determinant(factors[c], n_features)
        for i in range(n_features):
            row, total = i if height > 1 else 0, 0.0
            for j in range(width):
                total += quadratic[c, row, j] * shifts[k, j if width > 1 else i]
            linear[k, i] = -2 / repeats * total
            constants[k] -= linear[k, i] * shifts[k, i] / 2
    return joined(constants, linear, quadratic, 1.0)


@routine
def too_far(origins: Array, position: Array, target: Array, covariances: Array) -> Array:
    """A component may not lose much more of its count, or of any variance, than EM takes.

    Nor may it have far more than all of the weight, where a prior's terms would be rounding.
    """
    is_far, size = np.zeros(len(position), np.bool_), len(origins)
    for k in range(size):
        if position[k] <= POLICY.least_kept * target[k] or position[k] > 2:
            _mark(is_far, k, origins, covariances, len(covariances) == size)
    tried = position.copy()
    for i in range(len(tried)):
        tried[i] = target[i] if is_far[i] else position[i]
    margins = _covariances(origins, tried, covariances)
    aimed = _covariances(origins, target, covariances)
    for c in range(len(margins)):
        blend(margins[c], 1.0, aimed[c], -POLICY.least_kept)
        # Only rounding may make a flat direction's scatter negative. More would undo the floor.
        blend(margins[c], 1.0, covariances[c], _ROUNDING)
        if not is_positive(margins[c]):
            for k in range(c, c + 1 if len(margins) > 1 else size):
                _mark(is_far, k, origins, covariances, True)
    return is_far


@micro_kernel
def _mark(flags: Array, k: int, origins: Array, stack: Array, has_block: bool) -> None:
    """Set component k's entries."""
    (size, n_features), n_entries = origins.shape, stack.shape[1] * stack.shape[2]
    flags[k] = True
    for j in range(n_features):
        flags[size + k * n_features + j] = True
    for j in range(n_entries if has_block else 0):
        flags[size + origins.size + owner(stack, k) * n_entries + j] = True


@jitable
def _covariances(origins: Array, position: Array, like: Array) -> Array:
    found = moments_at(origins, position, like.shape, 1.0)
    return divided(found.scatter, pooled(found.counts, like), 1e-300)
