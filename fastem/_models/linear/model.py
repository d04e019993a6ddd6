"""EM for every linear model: the sources get their own update, and x is regressed on them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.statistics import ColumnStatistics
from fastem._engine.stepwise import Stepwise, surviving_memory
from fastem._errors import TOO_FAR
from fastem._formulas import per_count
from fastem._models.gaussian.borrowing import Loan, borrow
from fastem._models.gaussian.floor import rounding_variance
from fastem._models.gaussian.layout import LAYOUTS, Layout
from fastem._models.gaussian.moments import Moments
from fastem._models.linear.chart import LinearChart
from fastem._models.linear.params import LinearParams
from fastem._models.linear.sources import IndependentSources, SharedSources, Sources
from fastem._models.linear.tables import LinearSums
from fastem._models.rarity import rarity
from fastem._models.weights import LEAST_COUNT
from fastem._policy import POLICY
from fastem._typing import Array, DType


@dataclass(frozen=True)
class Noise:
    """Whether the features share one noise variance, and how small one may be."""

    is_diagonal: bool
    variance: Array  # of each feature
    rounding: Array | float = 0.0  # the variance that its grid adds, if the noise may not be less

    @classmethod
    def of(cls, columns: ColumnStatistics, is_diagonal: bool, n_subspaces: int = 1) -> Self:
        least = POLICY.least_resolved * columns.variance if n_subspaces == 1 else 0
        return cls(is_diagonal, np.maximum(columns.scale.variance, least))

    @property
    def layout(self) -> Layout:
        return LAYOUTS["diag" if self.is_diagonal else "spherical"]

    @property
    def resolution(self) -> Array:
        """The least noise that can be told from rounding, in each feature."""
        return POLICY.noise_floor * np.where(
            self.variance > 0, self.variance, 1 if self.is_diagonal else 0
        )

    @property
    def floor(self) -> Array:
        found = self.resolution
        least = min(found[found > 0], default=POLICY.noise_floor)
        found = found if self.is_diagonal else np.full_like(found, least)
        return np.maximum(found, self.rounding)

    def estimate(self, unexplained: Array, counts: Array, current: Array) -> Array:
        """The variances (C, D), from each feature's summed squared errors."""
        if not self.is_diagonal:
            # A feature that dwarfs the noise is a source by itself, and its error is the noise's.
            unexplained = np.where(self.resolution > current, counts * current, unexplained)
            unexplained, counts = unexplained.sum(axis=1)[:, None], counts.sum(axis=1)[:, None]
        return np.maximum(unexplained / counts, self.floor)


@dataclass(frozen=True)
class LinearModel(Stepwise[LinearParams]):
    """Rubin and Thayer (1982), "EM algorithms for ML factor analysis", with mixtures as sources."""

    noise: Noise
    least_count: float
    row_weight: float = 1.0

    keeps_statistics = False  # they are in the sources' coordinates, which each M-step changes

    takes_samples = True

    @classmethod
    def for_data(
        cls, data: Dataset, is_diagonal: bool, n_subspaces: int = 1, n_states: int = 1
    ) -> "LinearModel":
        noise = Noise.of(data.statistics, is_diagonal, n_subspaces)
        if n_subspaces * n_states > 1:  # only a mixture can collapse onto rounded values
            noise = replace(noise, rounding=rounding_variance(data, noise.layout))
        return cls(noise, LEAST_COUNT * data.weight_unit, data.row_weight)

    def arrange(self, data: Dataset, params: LinearParams, is_once: bool = False) -> Dataset:
        if is_once:
            return data
        n_labels, n_values = params.sources.label_shape
        return data.ordered_by(params.rough_labels if n_labels == 1 and n_values > 1 else None)

    def implied_statistics(self, params: LinearParams) -> LinearSums:
        """What one row from the model would add, on average."""
        grams = params.sources.grams()
        cross = params.mixing @ grams[:, 1:]
        squares = grams[:, :1, 0] * params.noise + (cross[..., 1:] * params.mixing).sum(axis=2)
        return LinearSums(0.0, 1.0, params.sources.as_moments(0, 1), squares, cross, grams[:, None])

    def least_memory(self, params: LinearParams, statistics: LinearSums) -> float:
        return max(params.mixing.size, surviving_memory(params.sources.weights.ravel()))

    def e_step(self, params: LinearParams, block: Block) -> LinearSums:
        if block.label >= 0:
            weights = params.sources.weights
            weights = weights * block.allows(weights.size).reshape(weights.shape)
            params = replace(params, sources=replace(params.sources, weights=weights))
        sums = params.sums(block)
        if not np.isfinite(sums.objective):
            raise ValueError(TOO_FAR)
        return sums

    def m_step(self, params: LinearParams, statistics: LinearSums) -> LinearParams:
        # A trace of the current model is mixed in, so that an empty state stays as it is.
        moments = statistics.sources + params.sources.as_moments(self.least_count)
        moments = self._without_collapse(params.sources, moments)
        found = self._regress(params, statistics).with_sources(*params.sources.updated(moments))
        if isinstance(found.sources, IndependentSources) and not found.sources.is_exact:
            step = found.sources.turn(*_slope_within_span(params, statistics))
            return replace(found, mixing=found.mixing + found.mixing @ step)
        counts = statistics.grams[..., 0, 0]
        if loan := self.borrow(found.noise, counts.max(axis=1), params.mixing.shape[2]):
            errors = statistics.cross[..., 0]
            if counts.shape[1] > 1:  # with gaps, a plain mean is not the likeliest one
                errors = errors - (params.mixing * statistics.grams[..., 0, 1:]).sum(axis=2)
            means = params.means + per_count(errors, counts + self.least_count)
            return LinearParams(
                np.where(loan.is_weak[:, None, None], params.mixing, found.mixing),
                np.where(loan.is_weak[:, None], means, found.means),
                np.where(loan.is_weak[:, None], params.noise, found.noise),
                found.sources,
            )
        return found

    def borrow(self, variances: Array, counts: Array, n_sources: int) -> Loan | None:
        """As for Gaussians, from (C, D) variances. Each source uses up one of the rows."""
        if len(counts) == 1:
            return None
        layout, n_rows = self.noise.layout, np.maximum(counts / self.row_weight - n_sources, 1e-9)
        return borrow(layout, layout.from_second_moments(variances), n_rows)

    def _without_collapse(self, sources: Sources, moments: Moments) -> Moments:
        """A weak state of shared sources keeps its covariance."""
        if not isinstance(sources, SharedSources) or sources.weights.shape[1] == 1:
            return moments
        counts, current = moments.counts[:, None, None], sources.covariances[0]
        n_rows = moments.counts / self.row_weight
        if loan := borrow(moments.layout, moments.scatter / counts, n_rows):
            scatter = np.where(loan.is_weak[:, None, None], counts * current, moments.scatter)
            return replace(moments, scatter=scatter)
        return moments

    def is_exact(self, params: LinearParams) -> bool:
        return params.sources.is_exact

    def count_parameters(self, params: LinearParams) -> int:
        return params.count_parameters(self.noise.is_diagonal)

    def chart(self, params: LinearParams, total_weight: float) -> LinearChart:
        return LinearChart(params, self.noise.floor, total_weight)

    def count_components(self, params: LinearParams) -> int:
        """Only subspaces are listed, and only if they have one state each."""
        return len(params.means) if params.sources.weights.size == len(params.means) else 1

    def shortlisted(self, data: InMemory, params: LinearParams) -> InMemory:
        return data.shortlisted(params.rough_labels, params.sources.weights.ravel())

    def rarity(self, params: LinearParams, X: Array, dtype: DType) -> Array:
        is_mixture = params.sources.label_shape[0] == 1
        weights = params.sources.weights.ravel() if is_mixture else np.ones(1)
        evidence = params.infer(X, "evidence")
        return rarity(evidence, X.shape[1], weights, lambda: params.rough_labels(X))

    def _regress(self, params: LinearParams, sums: LinearSums) -> LinearParams:
        """Least squares of each feature on [1, s]."""
        current = np.concatenate([np.zeros((*params.means.shape, 1)), params.mixing], axis=2)
        grams = sums.grams + self.least_count * np.eye(current.shape[2])
        cross = sums.cross + self.least_count * current
        squares = sums.squares + self.least_count * (params.noise + (current**2).sum(axis=2))
        stacked = cross.reshape(*grams.shape[:2], -1, cross.shape[2])  # features that share a gram
        slopes = np.linalg.solve(grams, stacked.mT).mT.reshape(cross.shape)
        counts = np.broadcast_to(grams[..., 0, 0], squares.shape)
        noise = self.noise.estimate(squares - (slopes * cross).sum(axis=2), counts, params.noise)
        return LinearParams(slopes[..., 1:], params.means + slopes[..., 0], noise, params.sources)


def _slope_within_span(params: LinearParams, sums: LinearSums) -> tuple[Array, Array]:
    """The bound's slope for each row, in E for A ← A (I + E); and the diagonal of AᵀΨ⁻¹A."""
    mixing, grams = params.mixing[0], sums.grams[0]
    gains = mixing / params.noise[0, :, None]
    errors = sums.cross[0, :, 1:] - (mixing[:, None] @ grams[:, 1:, 1:])[:, 0]
    total_weight = sums.sources.counts.sum() / mixing.shape[1]
    return gains.T @ errors / total_weight, (gains * mixing).sum(axis=0)
