"""The Gaussian family, by maximum likelihood.

Bishop (2006), "Pattern Recognition and Machine Learning", section 9.2.
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._data.validation import check_parameter
from fastem._engine.protocol import Outcome, Stop
from fastem._engine.stepwise import Arrays
from fastem._models.family import ComponentFamily
from fastem._models.gaussian.chart import GaussianChart
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.floor import Floor, fits_float32
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.moments import Moments, take_moments
from fastem._models.gaussian.rules import Likelihood
from fastem._models.gaussian.small import run_small
from fastem._models.gaussian.taper import Limits
from fastem._models.mixture import Mixture
from fastem._models.weights import LEAST_COUNT, Held, MaximumLikelihood, WeightRule
from fastem._typing import FLOAT64, Array

# In deviations. Further from zero, a mean's last steps are lost in float32's rounding.
_MOST_FLOAT32_OFFSET = 1000


@dataclass(frozen=True)
class Gaussian(ComponentFamily[Gaussians]):
    floor: Floor
    least_count: float = 0.0  # `LEAST_COUNT` times the weight of one row
    _: KW_ONLY
    row_weight: float = 0.0  # that of one row, if a component of too few is to borrow a covariance
    fixed: frozenset[str] = frozenset()  # "means" or "covariances", to stay at their start

    implies_statistics = True

    @property
    def layout(self) -> Layout:
        return self.floor.layout

    def e_step(
        self, components: Gaussians, log_weights: Array, cutoffs: Array, block: Block
    ) -> Moments:
        layout, elsewhere = self.layout, np.zeros(())
        if not block.holds_most:
            # A block of a sorted file has little scatter of its own, but others will add theirs.
            n_rows = block.total_weight / block.weight_unit
            expected = layout.pool(np.exp(np.minimum(log_weights, 0)) * n_rows)[:, None]
            elsewhere = 0.1 * expected / layout.precision_diagonal(components.factors)
        prepare = components.conditioner if block.most_missing else components.tables
        source, resolution = prepare(log_weights, cutoffs), self.resolution(block)
        return take_moments(block, layout, source, components.means, resolution, elsewhere)

    def resolution(self, block: Block) -> Array | float:
        """The M-step adds this much to a variance, which hides errors that are small beside it."""
        return self.floor.value

    def update(self, components: Gaussians | None, statistics: Moments) -> Gaussians:
        held = components.means if components and "means" in self.fixed else None
        means, covariances = self.estimate(statistics, held)
        if components and "covariances" in self.fixed:
            return replace(components, means=means)
        counts, fractions = statistics.counts, self.floor_fractions(statistics.counts)
        return self.floor.apply(means, covariances, components, counts, self.row_weight, fractions)

    def floor_fractions(self, counts: Array) -> Array:
        """How much of each covariance comes from its rows, and so gets the floor; empty for all."""
        return np.empty(0)

    def begin(self, components: Gaussians) -> Gaussians:
        fresh = replace(components, charges=0.0)
        return fresh if "covariances" in self.fixed else self.floor.charged(fresh)

    def estimate(self, moments: Moments, means: Array | None = None) -> tuple[Array, Array]:
        """The best means and covariances for these moments, or covariances for given `means`."""
        moments = moments.about(means)
        return moments.means, moments.scatter / self.layout.support(
            moments.counts + self.least_count
        )

    def implied_statistics(self, components: Gaussians, weights: Array) -> Moments:
        """The M-step will add the floor again, so it is taken off, if that leaves a covariance."""
        covariances = components.covariances.copy()
        self.layout.diagonal(covariances)[...] -= self.floor.value * (1 - 1e-9)
        try:
            self.layout.factor(covariances)
        except np.linalg.LinAlgError:
            covariances = components.covariances
        return Moments(
            self.layout, weights, components.means, covariances * self.layout.support(weights)
        )

    def chart(self, model: Any, params: Any, total_weight: float) -> GaussianChart:
        return GaussianChart(model, params, total_weight)

    def rules(self, model: Any, data: Dataset) -> Any:
        """The M-step for a compiled run, which is in float64; or None, if there is no such step."""
        if self.has_prior or self.fixed:
            return None
        weights = self.least_count / LEAST_COUNT, data.total_weight, self.row_weight
        return Likelihood(self.layout.constraint, self._limits(data), *map(float, weights))

    def _limits(self, data: Dataset) -> Limits:
        height = self.layout.block_shape(self.layout.dimensions(1, data.n_features))[1]
        return self.floor.limits(height, FLOAT64)

    def with_counts(self, gaussians: Gaussians, counts: Array) -> Gaussians:
        """The components that a compiled M-step found, from rows of these counts."""
        return gaussians

    def run_compiled(
        self, model: Any, data: Dataset, params: Any, loop: Any, stop: Stop
    ) -> Outcome | None:
        return run_small(model, data, params, loop.is_accelerated, stop)

    def suits_float32(self, components: Gaussians) -> bool:
        offsets = components.means**2 * self.layout.precision_diagonal(components.factors)
        return offsets.max() < _MOST_FLOAT32_OFFSET**2 and fits_float32(components)

    def n_spanned(self, components: Gaussians) -> int:
        return self.layout.n_spanned(components.n_features)

    def restore(self, components: Gaussians, n_components: int, arrays: Arrays) -> Moments:
        return restore_moments(self.layout, components.means.shape, arrays)


def restore_moments(layout: Layout, size: tuple[int, ...], arrays: Arrays) -> Moments:
    """For means of this size."""
    shapes = {"counts": size[:1], "means": size, "scatter": layout.dimensions(*size)}
    checked = (
        check_parameter(arrays[name], "running_statistics_", shapes[name]) for name in shapes
    )
    counts, means, scatter = checked
    return Moments(layout, counts, means, scatter)


def with_weights(family: Gaussian, rule: WeightRule) -> Mixture[Gaussians]:
    return Mixture(family, Held(rule) if "weights" in family.fixed else rule)


def maximum_likelihood(
    data: Dataset,
    layout: Layout,
    reg_covar: Array | float | str = "auto",
    fixed: frozenset[str] = frozenset(),
    is_guarded: bool = False,
) -> Mixture[Gaussians]:
    """`is_guarded` is as for `Floor.for_data`."""
    floor = Floor.for_data(data, layout, reg_covar, is_guarded)
    least_count = LEAST_COUNT * data.weight_unit
    family = Gaussian(floor, least_count, row_weight=data.row_weight, fixed=fixed)
    return with_weights(family, MaximumLikelihood(least_count))
