"""Where the linear models start. All begin with PPCA, which costs one pass."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.decomposition import fastica
from sklearn.exceptions import ConvergenceWarning

from fastem._data.in_memory import Rows
from fastem._engine.loop import Loop, gain_below
from fastem._models.gaussian.components import LEAST_COUNT
from fastem._models.gaussian.family import Mixture, plain_model
from fastem._models.gaussian.layout import SHAPES, Layout
from fastem._models.linear.closed_form import Spread, principal_axes, spread_of
from fastem._models.linear.model import LinearModel, Noise
from fastem._models.linear.params import Linear
from fastem._models.linear.sources import Coordinates, IndependentSources, SharedSources
from fastem._starts.centres import draw_rows
from fastem._starts.filling import filled
from fastem._starts.split import Split, Start, natural_units
from fastem._typing import Array

_ROWS_FOR_ICA = 20_000
_ROWS_FOR_A_SOURCE = 4096


@dataclass(frozen=True)
class GaussianStart:
    n_sources: int
    is_polished: bool = False  # by some EM, where gaps made the closed form rough

    def __call__(self, rows: Rows, noise: Noise, rng: np.random.RandomState) -> Linear:
        spread = spread_of(filled(rows, 1, rng))
        params = _principal_subspaces([spread], np.ones(1), self.n_sources, noise)
        if not (rows.has_missing and self.is_polished):
            return params
        model = LinearModel(noise, LEAST_COUNT * rows.weight_unit, self)
        return Loop(20, gain_below(1e-3)).climb(model, rows, params).params


@dataclass(frozen=True)
class SubspacesStart:
    """PPCA in each cell of a split of the rows."""

    n_sources: int
    split: Split

    def __call__(self, rows: Rows, noise: Noise, rng: np.random.RandomState) -> Linear:
        complete = filled(
            rows, self.split.n_components if isinstance(self.split.method, str) else 1, rng
        )
        labels = self.split.labels(complete, _noise_shape(noise), rng)[0]
        weights = rows.weights / rows.weight_unit
        spreads = []
        for k in range(self.split.n_components):
            members = np.flatnonzero((labels == k) & (weights > 0))
            members = members if len(members) else draw_rows(rows, 1, rng)
            members = members[:: max(1, len(members) // max(512, 20 * self.n_sources))]
            spreads.append(spread_of(Rows(complete.X[members], weights[members], rows.dtype)))
        counts = np.bincount(labels, weights, self.split.n_components) + LEAST_COUNT
        del complete
        rows.sort(labels)
        return _principal_subspaces(spreads, counts / counts.sum(), self.n_sources, noise)


@dataclass(frozen=True)
class SharedStart:
    """A Gaussian mixture's own start, on PPCA's sources."""

    n_sources: int
    start: Start

    def __call__(self, rows: Rows, noise: Noise, rng: np.random.RandomState) -> Linear:
        params = GaussianStart(self.n_sources, is_polished=True)(rows, noise, rng)
        scores = Rows(params.infer(rows.X, "sources"), rows.relative_weights)
        scores.indices = rows.indices
        mixture = plain_model(scores, SHAPES["full"], self.start).initialize(scores, rng)
        rows.sort(mixture.gaussians().rough_labels(scores.X, scores.dtype))
        # A little of the whole spread, so that no state starts flat.
        covariances = mixture.covariances + 1e-6 * np.eye(self.n_sources)
        sources = SharedSources(mixture.weights[None], mixture.means[None], covariances[None])
        return params.with_sources(*sources.standardised())


@dataclass(frozen=True)
class IndependentStart:
    """PPCA's sources turned by FastICA, each with the likelier of two short mixture fits."""

    n_sources: int
    n_components: int
    is_exact: bool

    def __call__(self, rows: Rows, noise: Noise, rng: np.random.RandomState) -> Linear:
        params = GaussianStart(self.n_sources, is_polished=True)(rows, noise, rng)
        is_small = len(rows.X) <= _ROWS_FOR_ICA and rows.relative_weights is None
        chosen = rng.permutation(len(rows.X)) if is_small else draw_rows(rows, _ROWS_FOR_ICA, rng)
        scores = params.infer(rows.X[chosen], "sources")
        # Sources beyond the data's rank are constant, and FastICA cannot take that.
        scores += 1e-6 * rng.standard_normal(scores.shape)
        scores = (scores - scores.mean(axis=0)) / scores.std(axis=0)
        turn = np.eye(self.n_sources)
        if len(scores) > self.n_sources:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                turn = fastica(scores, whiten=False, tol=1e-3, max_iter=100, random_state=rng)[1]
        columns = turn @ scores[:_ROWS_FOR_A_SOURCE].T
        found = [self._mixture(column, rng) for column in columns]
        sources = IndependentSources(
            np.array([each.weights for each in found]),
            np.array([each.means[:, 0] for each in found]),
            np.array([each.covariances[:, 0] for each in found]),
            self.is_exact,
        )
        params = params.with_sources(sources, Coordinates(np.zeros((1, len(turn))), turn.T[None]))
        return params.with_sources(*sources.standardised())

    def _mixture(self, values: Array, rng: np.random.RandomState) -> Mixture:
        """States side by side suit a source with modes, and nested ones a source with tails."""
        fits, rows = [], Rows(values[:, None])
        for key in (values, np.abs(values - np.median(values))):
            labels = key.argsort().argsort() * self.n_components // len(values)
            model = plain_model(rows, SHAPES["diag"], Split(self.n_components, labels), 1e-3)
            fits.append(Loop(50, gain_below(1e-4)).fit(model, rows, 1, rng))
        return max(fits, key=lambda fit: fit.bound).params


def _noise_shape(noise: Noise) -> Layout:
    return SHAPES["diag" if noise.is_diagonal else "spherical"]


def _principal_subspaces(
    spreads: list[Spread], weights: Array, n_sources: int, noise: Noise
) -> Linear:
    """All get the same noise, since a small cell's own could be zero."""
    units = natural_units(_noise_shape(noise), noise.variance)
    axes = [principal_axes(spread.root / units, n_sources) for spread in spreads]
    # With no room left for noise, its size is free: neither so small that EM stalls, nor large.
    variance = weights @ [each.noise() or 0.02 * each.variances[-1] for each in axes]
    variance = max(variance, (noise.floor / units**2).min())
    # A column of zeros would stay so for ever.
    mixing = np.array([each.mixing(variance, least_signal=0.01) for each in axes]) * units[:, None]
    means = np.array([spread.mean for spread in spreads])
    variances = np.broadcast_to(np.maximum(variance * units**2, noise.floor), means.shape)
    return Linear(mixing, means, variances, SharedSources.standard(weights, n_sources))
