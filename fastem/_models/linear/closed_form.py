"""PPCA and factor analysis on complete rows, for which the mean and covariance say everything."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, optimize
from scipy.sparse.linalg import svds

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.scale import Glimpse
from fastem._data.statistics import ColumnStatistics
from fastem._engine.protocol import Result
from fastem._kernels.runtime.threads import fitting
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.gaussian.moments import Moments, pooled_moments
from fastem._models.linear.model import Noise
from fastem._models.linear.params import LinearParams
from fastem._models.linear.sources import SharedSources
from fastem._typing import Array

MOST_FEATURES = 2048  # beyond this, forming the covariance costs more than Lanczos on the rows
_MOST_DENSE = 100  # beyond this, Lanczos finds a few axes sooner than a whole SVD does


class Spread(NamedTuple):
    """The mean and covariance of some rows."""

    mean: Array  # (D,)
    root: Array  # (any number, D), such that rootᵀ root is the covariance

    @classmethod
    def of(cls, moments: Moments) -> Self:
        """Pivoted Cholesky on correlations takes any rank, and any mix of units."""
        covariance = moments.scatter[0] / moments.weight
        variance = np.diagonal(covariance)
        units = np.sqrt(np.where(variance > 0, variance, np.inf))
        upper, order, rank, _ = linalg.lapack.dpstrf(covariance / units / units[:, None])
        root = np.triu(upper[: max(rank, 1)]).take(order.argsort(), axis=1) * np.sqrt(variance)
        return cls(moments.means[0], root)

    @property
    def variance(self) -> Array:
        return np.einsum("ij,ij->j", self.root, self.root)


def has_spread(data: Dataset) -> bool:
    """Whether `spread_of` can be had."""
    return not data.has_missing and (isinstance(data, InMemory) or data.n_features <= MOST_FEATURES)


def spread_of(data: Dataset) -> Spread:
    if isinstance(data, InMemory) and (
        data.n_weighted <= data.n_features or data.n_features > MOST_FEATURES
    ):
        weights = np.ones(len(data.X)) if data.relative_weights is None else data.relative_weights
        root = data.X[weights > 0].astype(np.float64, copy=False)
        root -= data.statistics.mean
        root *= np.sqrt(weights[weights > 0] / data.n_weighted)[:, None]
        return Spread(data.statistics.mean, root)
    with np.errstate(over="ignore", invalid="ignore"):
        moments = pooled_moments(data, LAYOUTS["full"])
    variance = np.diagonal(moments.scatter[0]) / moments.weight
    if not ((variance > 1e-250) & (variance < 1e250)).all():
        data.statistics  # noqa: B018  This raises if a column is out of range, and not just constant.
    return Spread.of(moments)


class Axes(NamedTuple):
    directions: Array  # (D, q), orthonormal, or zero beyond the root's rows
    variances: Array  # (q,), falling
    leftover: Array  # (D,): each feature's variance about the axes

    def mixing(self, noise: float, least_signal: float = 0) -> Array:
        return self.directions * np.sqrt(np.maximum(self.variances - noise, least_signal * noise))

    def noise(self) -> float:
        """The likeliest isotropic variance. With as many axes as features there is none left."""
        n_features, n_axes = self.directions.shape
        return self.leftover.sum() / (n_features - n_axes) if n_axes < n_features else 0.0

    def log_likelihood(self, noise: float) -> float:
        """Of the mean row, with `mixing(noise)`."""
        n_features, n_axes = self.directions.shape
        modelled = np.maximum(self.variances, noise)
        within = np.sum(np.log(modelled) + self.variances / modelled)
        beyond = (n_features - n_axes) * math.log(noise) + self.leftover.sum() / noise
        return -float(within + beyond + n_features * math.log(2 * math.pi)) / 2


def principal_axes(root: Array, n_axes: int) -> Axes:
    found = None
    if min(root.shape) > max(_MOST_DENSE, 8 * n_axes) and root.any():
        found = _by_lanczos(root / np.abs(root).max(), n_axes)
    if found is None:
        found = np.linalg.svd(root, full_matrices=False)[2][:n_axes]
    directions = np.zeros((root.shape[1], n_axes))
    signs = np.sign(found[np.arange(len(found)), np.abs(found).argmax(axis=1)])  # as in PCA
    directions[:, : len(found)] = found.T * signs
    scores = root @ directions
    residuals = scores @ directions.T
    residuals -= root
    return Axes(directions, (scores**2).sum(axis=0), np.einsum("ij,ij->j", residuals, residuals))


def _by_lanczos(root: Array, n_axes: int) -> Array | None:
    """The axes as rows; or None where this method cannot be trusted.

    It works on squares, which hide axes that are far shorter than the first. It may also find just
    one of several equal axes. What is left of the root then has a longer axis than the last found.
    """
    starts = np.random.default_rng(0).standard_normal((2, min(root.shape)))
    _, values, found = svds(root, n_axes, v0=starts[0], return_singular_vectors="vh")
    if values.min() <= 1e-4 * values.max():
        return None
    rest = root - root @ found.T @ found
    if np.linalg.norm(rest) > values.min():
        longest = svds(rest, 1, tol=0.03, v0=starts[1], return_singular_vectors=False)[0]
        if longest > values.min() * (1 + 1e-9):
            return None
    return found[np.argsort(-values)]


Solver = Callable[[Spread, ColumnStatistics], Result[LinearParams]]


def fit_complete(data: Dataset, solve: Solver) -> tuple[Result[LinearParams], ColumnStatistics]:
    """The likeliest model, and the features' statistics, which the same one pass has found."""
    # BLAS's threads only slow the decomposition of a small matrix.
    with fitting() if data.n_features <= 256 else contextlib.nullcontext():
        spread = spread_of(data)
        if isinstance(data, InMemory):
            moments = data.total_weight, spread.mean, spread.variance, data.n_weighted
            # One Gaussian needs the scale only to tell noise from rounding.
            glimpse = Glimpse.of(data.X, data.relative_weights, is_rough=True)
            columns = ColumnStatistics.from_moments(*moments, glimpse)
        else:
            columns = data.statistics
        return solve(spread, columns), columns


def ppca(spread: Spread, columns: ColumnStatistics, n_sources: int) -> Result[LinearParams]:
    """From Tipping and Bishop (1999), "Probabilistic principal component analysis"."""
    axes = principal_axes(spread.root, n_sources)
    noise = max(axes.noise(), Noise.of(columns, False).floor[0])
    params = _gaussian(axes.mixing(noise), spread.mean, np.full(len(spread.mean), noise))
    return Result(params, [axes.log_likelihood(noise)], "converged")


def factor_analysis(
    spread: Spread, columns: ColumnStatistics, n_sources: int, max_iter: int, tol: float
) -> Result[LinearParams]:
    """Given the noise, the mixing matrix is PPCA's on whitened rows. So only the noise is sought.

    EM crawls where a variance tends to zero, so this ascends by L-BFGS, from three starts. The
    method is that of Jöreskog (1967), "Some contributions to maximum likelihood factor analysis".
    """
    variance, floor = spread.variance, Noise.of(columns, True).floor
    units = np.maximum(variance, floor)

    def whitened(log_fractions: Array) -> Axes:
        return principal_axes(spread.root / np.sqrt(units * np.exp(log_fractions)), n_sources)

    def loss(log_fractions: Array) -> tuple[float, Array]:
        axes = whitened(log_fractions)
        # How much of each whitened feature's variance the model misses, or has in excess.
        missed = axes.leftover - 1 + axes.directions**2 @ np.minimum(axes.variances, 1)
        return log_fractions.sum() / 2 - axes.log_likelihood(1), -missed / 2

    def ascend(fractions: Array) -> Result[LinearParams]:
        limits = np.log(floor / units), np.zeros(len(units))
        start, bounds = np.clip(np.log(np.maximum(fractions, 1e-300)), *limits), []
        found = optimize.minimize(
            loss,
            start,
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(*limits),
            callback=lambda intermediate_result: bounds.append(-intermediate_result.fun),
            options={"maxiter": max_iter, "ftol": 0, "gtol": tol, "maxcor": 20},
        )
        noise, offset = units * np.exp(found.x), np.log(units).sum() / 2
        params = _gaussian(
            whitened(found.x).mixing(1) * np.sqrt(noise)[:, None], spread.mean, noise
        )
        history = [float(bound - offset) for bound in bounds or [-found.fun]]
        return Result(params, history, "max_iter" if found.get("status") == 1 else "converged")

    standardised, plain = whitened(0 * units), principal_axes(spread.root, n_sources)
    starts = np.full(len(units), 0.5), standardised.leftover + 1e-6, (plain.noise() + floor) / units
    return max((ascend(fractions) for fractions in starts), key=lambda result: result.bound)


def _gaussian(mixing: Array, mean: Array, noise: Array) -> LinearParams:
    return LinearParams(
        mixing[None], mean[None], noise[None], SharedSources.standard(np.ones(1), mixing.shape[1])
    )
