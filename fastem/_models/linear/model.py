"""EM for every linear model: the sources get their own update, and x is regressed on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._data.in_memory import Rows
from fastem._engine.loop import Model
from fastem._models.linear.params import Linear
from fastem._models.linear.sources import IndependentSources
from fastem._models.linear.tables import LinearSums
from fastem._typing import Array


@dataclass(frozen=True)
class Noise:
    """Whether the features share one noise variance, and how small one may be."""

    is_diagonal: bool
    variance: Array  # of each feature

    @property
    def resolution(self) -> Array:
        """A smaller share of a feature's variance is lost when the rest is subtracted."""
        return 1e-12 * np.where(self.variance > 0, self.variance, 1 if self.is_diagonal else 0)

    @property
    def floor(self) -> Array:
        found = self.resolution
        least = min(found[found > 0], default=1e-12)
        return found if self.is_diagonal else np.full_like(found, least)

    def estimate(self, unexplained: Array, counts: Array, current: Array) -> Array:
        """The variances (C, D), from each feature's summed squared errors."""
        if not self.is_diagonal:
            # A feature that dwarfs the noise is a source by itself, and its error is the noise's.
            unexplained = np.where(self.resolution > current, counts * current, unexplained)
            unexplained, counts = unexplained.sum(axis=1)[:, None], counts.sum(axis=1)[:, None]
        return np.maximum(unexplained / counts, self.floor)


@dataclass(frozen=True)
class LinearModel(Model[Linear]):
    noise: Noise
    least_count: float
    start: Callable[[Rows, Noise, np.random.RandomState], Linear]
    n_components: int = 1
    has_labels: bool = False  # for the start, one a row

    def initialize(self, data: Dataset, rng: np.random.RandomState) -> Linear:
        rows = data.sample(self.n_components, rng)
        rows = rows if self.has_labels else rows.distinct(max(2, self.n_components))
        return self.start(rows, self.noise, rng)

    def e_step(self, params: Linear, block: Block) -> LinearSums:
        sums = params.sums(block)
        if not np.isfinite(sums.objective):
            raise ValueError("The start gives some row of X a density that overflows float64.")
        return sums

    def m_step(self, params: Linear, statistics: LinearSums) -> Linear:
        # A trace of the current model is mixed in, so that an empty state stays as it is.
        moments = statistics.sources + params.sources.as_moments(self.least_count)
        found = self._regress(params, statistics).with_sources(*params.sources.updated(moments))
        if isinstance(found.sources, IndependentSources) and not found.sources.is_exact:
            step = found.sources.turn(*_slope_within_span(params, statistics))
            return replace(found, mixing=found.mixing + found.mixing @ step)
        return found

    def _regress(self, params: Linear, sums: LinearSums) -> Linear:
        """Least squares of each feature on [1, s]."""
        current = np.concatenate([np.zeros((*params.means.shape, 1)), params.mixing], axis=2)
        grams = sums.grams + self.least_count * np.eye(current.shape[2])
        cross = sums.cross + self.least_count * current
        squares = sums.squares + self.least_count * (params.noise + (current**2).sum(axis=2))
        stacked = cross.reshape(*grams.shape[:2], -1, cross.shape[2])  # features that share a gram
        slopes = np.linalg.solve(grams, stacked.mT).mT.reshape(cross.shape)
        counts = np.broadcast_to(grams[..., 0, 0], squares.shape)
        noise = self.noise.estimate(squares - (slopes * cross).sum(axis=2), counts, params.noise)
        return Linear(slopes[..., 1:], params.means + slopes[..., 0], noise, params.sources)


def _slope_within_span(params: Linear, sums: LinearSums) -> tuple[Array, Array]:
    """The bound's slope, a row, in E for A ← A (I + E); and the diagonal of AᵀΨ⁻¹A."""
    mixing, grams = params.mixing[0], sums.grams[0]
    gains = mixing / params.noise[0, :, None]
    errors = sums.cross[0, :, 1:] - (mixing[:, None] @ grams[:, 1:, 1:])[:, 0]
    total_weight = sums.sources.counts.sum() / mixing.shape[1]
    return gains.T @ errors / total_weight, (gains * mixing).sum(axis=0)
