"""The Gaussian mixture by maximum likelihood."""

import math
from dataclasses import dataclass

import numpy as np

from fastem._data.rows import Block, Rows
from fastem._loop import Model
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
class MixtureModel(Model[Mixture]):
    shape: Shape
    regulariser: Regulariser
    least_count: float
    start: Start
    # Starting values that replace those from `start`.
    weights: Array | None = None
    means: Array | None = None
    factors: Array | None = None

    def initialize(self, data: Rows, rng: np.random.RandomState) -> Mixture:
        self.regulariser.restart()
        weights, means, factors = self.weights, self.means, self.factors
        if weights is not None and means is not None and factors is not None:
            weighted_gaussians(self.shape, weights, means, factors).sort(data)
        else:
            found = self.estimate(self.start.moments(data, self.shape, rng))
            weights = found[0] if weights is None else weights
            means = found[1] if means is None else means
            if factors is None:
                return self._mixture(weights, means, found[2])
        return Mixture(self.shape, weights, means, self.shape.covariances(factors), factors)

    def e_step(self, params: Mixture, block: Block) -> Moments:
        return checked_moments(params.gaussians(), block, self.regulariser.floor)

    def m_step(self, params: Mixture, statistics: Moments) -> Mixture:
        return self._mixture(*self.estimate(statistics))

    def estimate(self, moments: Moments) -> tuple[Array, Array, Array]:
        """The best weights, means and covariances for these moments."""
        counts = moments.counts + self.least_count
        return counts / counts.sum(), moments.means, moments.scatter / self.shape.support(counts)

    def _mixture(self, weights: Array, means: Array, covariances: Array) -> Mixture:
        factors = self.regulariser.apply(covariances, means)
        return Mixture(self.shape, weights, means, covariances, factors)


def checked_moments(gaussians: Gaussians, block: Block, floor: Array | float) -> Moments:
    moments = gaussians.moments(block, floor)
    if not math.isfinite(moments.objective):
        if block.dtype == np.float32:
            raise NeedsFloat64
        raise ValueError("The start gives some row of X a density that overflows float64.")
    return moments
