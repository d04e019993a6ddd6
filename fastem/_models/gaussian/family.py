"""The Gaussian mixture by maximum likelihood."""

import math
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._data.in_memory import Rows
from fastem._engine.loop import Model
from fastem._kernels.micro.products import in_quads
from fastem._kernels.passes.sampling import SamplerTables, sampling_pass
from fastem._models.gaussian.components import LEAST_COUNT, Gaussians
from fastem._models.gaussian.floor import NeedsFloat64, Regulariser
from fastem._models.gaussian.layout import SHAPES, Layout
from fastem._models.gaussian.moments import Moments, take_moments
from fastem._starts.split import Start
from fastem._typing import FLOAT64, Array


@dataclass(frozen=True)
class Mixture:
    shape: Layout
    weights: Array
    means: Array
    covariances: Array
    factors: Array  # of the precisions

    def gaussians(self) -> Gaussians:
        return weighted_gaussians(self.shape, self.weights, self.means, self.factors)

    @classmethod
    def of(cls, shape: Layout, weights: Array, means: Array, covariances: Array) -> "Mixture":
        return cls(shape, weights, means, covariances, shape.factor(covariances))

    def marginal(self, features: Array) -> "Mixture":
        covariances = self.shape.select(self.covariances, features)
        return self.of(self.shape, self.weights, self.means[:, features], covariances)

    def given(self, row: Array) -> "Mixture":
        """The mixture of the features that are NaN in `row`: its E-step, seen as a model."""
        gaussians, gaps = self.gaussians(), np.flatnonzero(np.isnan(row))
        weights = gaussians.responsibilities(row[None], FLOAT64)[0]
        block = replace(next(Rows(row[None]).unpacked_blocks(row)), most_missing=len(gaps))
        # A spherical variance would be averaged with the zeros of the given features.
        shape = SHAPES["diag"] if self.shape.name == "spherical" else self.shape
        moments = take_moments(block, shape, gaussians.conditioner(is_even=True), self.means)
        covariances = shape.select(moments.scatter / shape.support(moments.counts), gaps)
        return self.of(
            self.shape,
            weights,
            moments.means[:, gaps],
            covariances if shape is self.shape else self.covariances,
        )


def weighted_gaussians(shape: Layout, weights: Array, means: Array, factors: Array) -> Gaussians:
    with np.errstate(divide="ignore"):
        return Gaussians(shape, np.log(weights), means, factors)


def overall_moments(weights: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """Each feature's mean and variance under a mixture."""
    mean = np.average(means, axis=0, weights=weights)
    return mean, np.average(variances + (means - mean) ** 2, axis=0, weights=weights)


def draw(
    weights: Array,
    means: Array,
    deviations: Array,
    loadings: Array,
    n_rows: int,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Rows, and their components, whose covariances are diag(deviations²) + loadingsᵀ loadings."""
    thresholds = np.cumsum(weights)
    arrays = thresholds / thresholds[-1], means, deviations, in_quads(loadings)
    tables = SamplerTables(*map(np.ascontiguousarray, arrays))
    return sampling_pass(tables, n_rows, int(rng.integers(2**63)))


@dataclass(frozen=True)
class MixtureModel(Model[Mixture]):
    shape: Layout
    regulariser: Regulariser
    least_count: float
    start: Start
    # Starting values that replace those from `start`.
    weights: Array | None = None
    means: Array | None = None
    factors: Array | None = None
    _: KW_ONLY
    fixed: frozenset[str] = frozenset()  # of "weights", "means" and "covariances"

    def initialize(self, data: Dataset, rng: np.random.RandomState) -> Mixture:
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
        weights, means, covariances = self.estimate(
            statistics, params.means if "means" in self.fixed else None
        )
        weights = params.weights if "weights" in self.fixed else weights
        if "covariances" in self.fixed:
            return replace(params, weights=weights, means=means)
        return self._mixture(weights, means, covariances)

    def estimate(self, moments: Moments, means: Array | None = None) -> tuple[Array, Array, Array]:
        """The best weights, means and covariances for these moments, or for given `means`."""
        moments, counts = moments.about(means), moments.counts + self.least_count
        return counts / counts.sum(), moments.means, moments.scatter / self.shape.support(counts)

    def _mixture(self, weights: Array, means: Array, covariances: Array) -> Mixture:
        factors = self.regulariser.apply(covariances, means)
        return Mixture(self.shape, weights, means, covariances, factors)


def plain_model(
    rows: Dataset, shape: Layout, start: Start, floor: Array | float | str = "auto"
) -> MixtureModel:
    regulariser = Regulariser.for_rows(rows, shape, floor)
    return MixtureModel(shape, regulariser, LEAST_COUNT * rows.weight_unit, start)


def checked_moments(gaussians: Gaussians, block: Block, floor: Array | float) -> Moments:
    moments = gaussians.moments(block, floor)
    if not math.isfinite(moments.objective):
        if block.dtype == np.float32:
            raise NeedsFloat64
        raise ValueError("The start gives some row of X a density that overflows float64.")
    return moments
