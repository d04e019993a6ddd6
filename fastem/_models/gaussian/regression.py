"""Some features of a mixture given the others, for many rows at once: mixture regression.

Each component is a linear regression, and the given values weigh them. Bishop (2006), "Pattern
Recognition and Machine Learning", section 2.3.1.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import logsumexp

from fastem._formulas import mixture_moments
from fastem._models.gaussian.background import BackgroundParams
from fastem._models.gaussian.box import Box
from fastem._models.gaussian.components import GaussianParams, Gaussians
from fastem._models.gaussian.layout import LAYOUTS, MOST_ENTRIES, Layout, square_root
from fastem._models.mixture import MixtureParams, draw_labels
from fastem._typing import Array


def marginal(params: GaussianParams, features: Array) -> GaussianParams:
    found = replace(params, components=params.components.marginal(features))
    if isinstance(found, BackgroundParams):
        return replace(found, box=found.box.select(features))
    return found


@dataclass(frozen=True)
class Mixtures:
    """A mixture for each of N rows. They differ in their weights and means alone."""

    layout: Layout
    weights: Array  # (N, K), and one more column if there is a `box`
    means: Array  # (N, K, D)
    covariances: Array
    box: Box | None  # of a background

    @classmethod
    def of(cls, params: GaussianParams) -> "Mixtures":
        """For one row."""
        gaussians, weights, box = params.components, params.weights / params.weights.sum(), None
        if isinstance(params, BackgroundParams):
            weights = np.append(weights * (1 - params.background), params.background)
            box = params.box
        means = gaussians.means[None]
        return cls(gaussians.layout, weights[None], means, gaussians.covariances, box)

    def row(self, index: int) -> GaussianParams:
        weights = self.weights[index]
        gaussians = Gaussians.of(self.layout, self.means[index], self.covariances)
        if self.box is None:
            return MixtureParams(weights, gaussians)
        shares = weights[:-1] + np.finfo(float).tiny  # the background may have taken all
        own = MixtureParams(shares / shares.sum(), gaussians)
        return BackgroundParams.beside(own, weights[-1], self.box)

    @property
    def variances(self) -> Array:
        """(K, D)"""
        return np.broadcast_to(self.layout.diagonal(self.covariances), self.means.shape[1:])

    def moments(self) -> tuple[Array, Array]:
        """Each row's mean and variances."""
        means, variances = self.means, self.variances
        if self.box is not None:
            centres = np.broadcast_to(self.box.centre, means[:, :1].shape)
            means = np.hstack([means, centres])
            variances = np.vstack([variances, self.box.variances])
        return mixture_moments(self.weights.T, means.swapaxes(0, 1), variances[:, None])

    def log_densities(self, Y: Array) -> Array:
        """Of each row of Y, under its own mixture."""
        size, features = self.means.shape[1], np.arange(self.means.shape[2])
        scores = np.zeros(self.weights.shape)
        for k, covariance in enumerate(self.layout.matrices(self.covariances, size, features)):
            alone = Gaussians.of(LAYOUTS["tied"], np.zeros((1, len(features))), covariance)
            scores[:, k] = MixtureParams(np.ones(1), alone).infer(Y - self.means[:, k], "evidence")
        if self.box is not None:
            scores[:, -1] = self.box.log_densities(Y)
        with np.errstate(divide="ignore"):
            return logsumexp(scores + np.log(self.weights), axis=1)

    def draw(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """A row from each mixture, and its component."""
        (n_rows, size, n_features), labels = self.means.shape, draw_labels(self.weights, rng)
        found = rng.standard_normal((n_rows, n_features))
        roots = square_root(self.layout.matrices(self.covariances, size, np.arange(n_features)))
        for k in range(size):
            found[labels == k] = self.means[labels == k, k] + found[labels == k] @ roots[k]
        if self.box is not None:
            found[labels == size] = self.box.draw((labels == size).sum(), rng)
        return found, np.where(labels == size, -1, labels)


def conditionals(params: GaussianParams, given: Array, values: Array) -> Mixtures:
    """The mixtures of the other features, where those that are `given` have these `values`."""
    gaussians, layout = params.components, params.components.layout
    rest = np.setdiff1d(np.arange(gaussians.n_features), given)
    if len(values) * len(gaussians.means) * len(rest) > MOST_ENTRIES:
        raise ValueError(
            f"The means for {len(values):,} rows are over the limit of 2**28 numbers. Give fewer "
            "rows at a time, or use impute, which keeps only the whole mixture's mean."
        )
    weights = marginal(params, given).infer(values, "responsibilities")
    means = np.tile(gaussians.means[:, rest], (len(values), 1, 1))
    covariances, n_given = layout.select(gaussians.covariances, rest), len(given)
    if not layout.is_diagonal:
        roots = np.linalg.cholesky(layout.select(gaussians.covariances, np.r_[given, rest]))
        covariances = roots[..., n_given:, n_given:] @ roots[..., n_given:, n_given:].mT
        for k, root in enumerate(np.broadcast_to(roots, (means.shape[1], *roots.shape[-2:]))):
            slopes = solve_triangular(root[:n_given, :n_given].T, root[n_given:, :n_given].T)
            means[:, k] += (values - gaussians.means[k, given]) @ slopes
    box = params.box.select(rest) if isinstance(params, BackgroundParams) else None
    return Mixtures(layout, weights, means, covariances, box)
