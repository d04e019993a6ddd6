"""The Gaussian mixture by maximum likelihood."""

import math
from dataclasses import dataclass

import numpy as np

from fastem._data.rows import Block, Rows
from fastem._models.covariance import Shape
from fastem._models.gaussians import Gaussians
from fastem._models.moments import Moments
from fastem._models.regularisation import NeedsFloat64, Regulariser
from fastem._models.starts import Start
from fastem._typing import Array


@dataclass(frozen=True)
class Mixture:
    shape: Shape
    weights: Array
    means: Array
    covariances: Array
    factors: Array  # of the precisions

    def gaussians(self) -> Gaussians:
        return weighted_gaussians(self.shape, self.weights, self.means, self.factors)


def weighted_gaussians(shape: Shape, weights: Array, means: Array, factors: Array) -> Gaussians:
    with np.errstate(divide="ignore"):
        return Gaussians(shape, np.log(weights), means, factors)


def draw(
    shape: Shape, weights: Array, means: Array, covariances: Array, n: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """n rows from a mixture in random order, and the component that each came from."""
    counts = rng.multinomial(n, weights / weights.sum())
    X, labels = np.empty((n, means.shape[1])), np.empty(n, np.intp)
    for k, rows in enumerate(np.split(rng.permutation(n), np.cumsum(counts[:-1]))):
        if len(rows):
            noise = rng.standard_normal((len(rows), means.shape[1]))
            X[rows], labels[rows] = means[k] + shape.colour(noise, covariances, k), k
    return X, labels


@dataclass(frozen=True)
class MixtureModel:
    shape: Shape
    regulariser: Regulariser
    least_count: float
    start: Start
    # Starting values that replace those from `start`.
    weights: Array | None = None
    means: Array | None = None
    factors: Array | None = None

    def initialize(self, data: Rows, rng: np.random.RandomState) -> Mixture:
        weights, means, factors = self.weights, self.means, self.factors
        if weights is not None and means is not None and factors is not None:
            return self.resume(data, weights, means, factors)
        moments = self.start.moments(data, self.shape, rng)
        if weights is None:
            weights = moments.counts / moments.counts.sum()
        if factors is None:
            covariances = self._covariances(moments)
            factors = self.regulariser.apply(covariances, moments.means)
        else:
            covariances = self.shape.covariances(factors)
        return Mixture(self.shape, weights, moments.means, covariances, factors)

    def resume(self, data: Rows, weights: Array, means: Array, factors: Array) -> Mixture:
        """Start from these very parameters."""
        params = Mixture(self.shape, weights, means, self.shape.covariances(factors), factors)
        params.gaussians().sort(data)
        return params

    def e_step(self, params: Mixture, block: Block) -> Moments:
        moments = params.gaussians().moments(block, self.regulariser.floor)
        if not math.isfinite(moments.objective):
            if block.strips.dtype == np.float32:
                raise NeedsFloat64
            raise ValueError("The start gives some row of X a density that overflows float64.")
        return moments

    def m_step(self, params: Mixture, statistics: Moments) -> Mixture:
        counts = statistics.counts + self.least_count
        covariances = self._covariances(statistics)
        factors = self.regulariser.apply(covariances, statistics.means)
        return Mixture(self.shape, counts / counts.sum(), statistics.means, covariances, factors)

    def penalty(self, params: Mixture) -> float:
        return 0.0

    def _covariances(self, moments: Moments) -> Array:
        return moments.scatter / self.shape.support(moments.counts + self.least_count)
