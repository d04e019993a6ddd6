"""Where the linear models start. All begin with PPCA, which costs one pass."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from sklearn.decomposition import fastica
from sklearn.exceptions import ConvergenceWarning

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._engine.driver import run
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial
from fastem._models.gaussian.components import GaussianParams
from fastem._models.gaussian.family import maximum_likelihood
from fastem._models.gaussian.layout import LAYOUTS, Layout
from fastem._models.linear.closed_form import Spread, principal_axes, spread_of
from fastem._models.linear.model import LinearModel, Noise
from fastem._models.linear.params import LinearParams
from fastem._models.linear.sources import Coordinates, IndependentSources, SharedSources
from fastem._policy import POLICY
from fastem._starts.builder import Builder
from fastem._starts.filling import filled
from fastem._starts.gaussian import GaussianStart, refined_cells
from fastem._starts.samples import mean_filled
from fastem._starts.search import is_searched, search
from fastem._starts.seeds import draw_rows
from fastem._starts.split import Split, natural_units
from fastem._typing import Array

_WHOLE = Split(1, "kmeans")


@dataclass(frozen=True)
class PrincipalStart:
    """PPCA's closed form, on rows whose missing values are filled with the columns' means."""

    n_sources: int

    def __call__(self, model: LinearModel, data: Dataset, rng: np.random.RandomState) -> Initial:
        return Initial(_ppca(_WHOLE.rows(data, rng), self.n_sources, model.noise))


@dataclass(frozen=True)
class SubspacesStart:
    """PPCA in each cell of a split of the rows."""

    n_sources: int
    split: Split

    def __call__(self, model: LinearModel, data: Dataset, rng: np.random.RandomState) -> Initial:
        split, builder = self.split, SubspacesBuilder(model, self.n_sources)
        rows = split.rows(data, rng)
        complete = _filled_for(split, rows, rng)
        if is_searched(builder, split, complete):
            return Initial(search(builder, split, complete, rng))
        labels = split.labels(complete, builder.layout, rng)[0]
        params = builder.build(complete, labels, split.n_components).params
        del complete  # so that it does not exist beside the packed copy
        return Initial(params, rows.packed(labels) if rows is data else None)


@dataclass(frozen=True)
class SubspacesBuilder(Builder):
    model: LinearModel
    n_sources: int

    @property
    def layout(self) -> Layout:
        return self.model.noise.layout

    @property
    def _rows_each(self) -> int:
        return max(POLICY.subspace_rows, POLICY.subspace_rows_per_source * self.n_sources)

    def build(self, rows: InMemory, labels: Array, size: int) -> Initial:
        weights, noise, spreads = rows.weights, self.model.noise, []
        for k in range(size):
            members = np.flatnonzero((labels == k) & (weights > 0))
            members = members if len(members) else np.array([weights.argmax()])
            members = members[:: max(1, len(members) // self._rows_each)]
            spreads.append(spread_of(InMemory.of(rows.X[members], weights[members], rows.dtype)))
        counts = np.bincount(labels, weights, size) + self.model.least_count
        params = _principal_subspaces(spreads, counts / counts.sum(), self.n_sources, noise)
        if loan := self.model.borrow(np.array([each.variance for each in spreads]), counts, 0):
            lent = np.maximum(self.layout.diagonal(loan.covariances), noise.floor)
            params = replace(params, noise=np.where(loan.is_weak[:, None], lent, params.noise))
        return Initial(params)

    def component_size(self, n_features: int) -> int:
        return n_features * (2 + self.n_sources)

    def extra_work(self, n_features: int) -> float:
        """For the decomposition, and for the Python around it."""
        return 20 * n_features * min(n_features, self._rows_each) ** 2 + 1e7


@dataclass(frozen=True)
class SharedStart:
    """A Gaussian mixture's own start, on PPCA's sources."""

    n_sources: int
    split: Split

    def __call__(self, model: LinearModel, data: Dataset, rng: np.random.RandomState) -> Initial:
        rows = self.split.rows(data, rng)
        layout = LAYOUTS["full"]
        params = _polished_ppca(model, rows, self.n_sources)
        split = self.split
        # Gaps would shrink each row's sources by another amount, and so blur the clusters.
        complete = _filled_for(split, rows, rng)
        scores = InMemory(params.infer(complete.X, "sources"), rows.extras, dtype=rows.dtype)
        if split.is_searched and self.n_sources == rows.n_features:
            # The sources are then only the features turned, which would hide their grids.
            moments = refined_cells(split, complete, layout, rng).moments
            found = maximum_likelihood(complete, layout).m_step(None, moments)
            split = Split(split.n_components, found.rough_labels(complete.X, complete.dtype))
            scores = split.attach(scores)
        moments = refined_cells(split, scores, layout, rng).moments
        mixture = maximum_likelihood(scores, layout).m_step(None, moments)
        covariances = mixture.components.covariances
        sources = SharedSources(
            mixture.weights[None], mixture.components.means[None], covariances[None]
        )
        sorted_rows = (
            rows.packed(mixture.rough_labels(scores.X, scores.dtype)) if rows is data else None
        )
        return Initial(params.with_sources(*sources.standardised()), sorted_rows)


@dataclass(frozen=True)
class IndependentStart:
    """PPCA's sources turned by FastICA, each with the likelier of two short mixture fits.

    Hyvärinen (1999), "Fast and robust fixed-point algorithms for independent component analysis".
    """

    n_sources: int
    n_components: int
    is_exact: bool

    def __call__(self, model: LinearModel, data: Dataset, rng: np.random.RandomState) -> Initial:
        rows = _WHOLE.rows(data, rng)
        params = _polished_ppca(model, rows, self.n_sources)
        is_small = rows.n_rows <= POLICY.ica_rows and rows.relative_weights is None
        chosen = rng.permutation(rows.n_rows) if is_small else draw_rows(rows, POLICY.ica_rows, rng)
        scores = params.infer(rows.X[chosen], "sources")
        # Sources beyond the data's rank are constant, and FastICA cannot take that.
        scores += 1e-6 * rng.standard_normal(scores.shape)
        scores = (scores - scores.mean(axis=0)) / scores.std(axis=0)
        turn = np.eye(self.n_sources)
        if len(scores) > self.n_sources:
            limits = {"tol": POLICY.ica_tol, "max_iter": POLICY.ica_steps}
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                turn = fastica(scores, whiten=False, random_state=rng, **limits)[1]
        found = [self._mixture(values, rng) for values in turn @ scores[: POLICY.source_rows].T]
        sources = IndependentSources(
            np.array([each.weights for each in found]),
            np.array([each.components.means[:, 0] for each in found]),
            np.array([each.components.covariances[:, 0] for each in found]),
            self.is_exact,
        )
        params = params.with_sources(sources, Coordinates(np.zeros((1, len(turn))), turn.T[None]))
        return Initial(params.with_sources(*sources.standardised()))

    def _mixture(self, values: Array, rng: np.random.RandomState) -> GaussianParams:
        """States side by side suit a source with modes, and nested ones a source with tails."""
        rows, fits = InMemory.of(values[:, None]), []
        model = maximum_likelihood(rows, LAYOUTS["diag"], POLICY.source_floor)
        for key in (values, np.abs(values - np.median(values))):
            labels = key.argsort().argsort() * self.n_components // len(values)
            initial = GaussianStart(Split(self.n_components, labels))(model, rows, rng)
            fits.append(run(model, rows, initial, Loop(POLICY.source_steps, POLICY.source_tol)))
        return max(fits, key=lambda fit: fit.bound).params


def _filled_for(split: Split, rows: InMemory, rng: np.random.RandomState) -> InMemory:
    return filled(rows, 1 if split.has_labels else split.n_components, rng)


def _ppca(rows: InMemory, n_sources: int, noise: Noise) -> LinearParams:
    return _principal_subspaces([spread_of(mean_filled(rows))], np.ones(1), n_sources, noise)


def _polished_ppca(model: LinearModel, rows: InMemory, n_sources: int) -> LinearParams:
    params = _ppca(rows, n_sources, model.noise)
    if not rows.has_missing:
        return params
    return run(model, rows, Initial(params), Loop(POLICY.ppca_steps, POLICY.ppca_tol)).params


def _principal_subspaces(
    spreads: list[Spread], weights: Array, n_sources: int, noise: Noise
) -> LinearParams:
    """PPCA for each spread. All get the same noise, since a small cell's own could be zero."""
    units = natural_units(noise.layout, noise.variance)
    axes = [principal_axes(spread.root / units, n_sources) for spread in spreads]
    variance = weights @ [
        each.noise() or POLICY.free_noise_fraction * each.variances[-1] for each in axes
    ]
    variance = max(variance, (noise.floor / units**2).min())
    mixing = (
        np.array([each.mixing(variance, POLICY.least_signal) for each in axes]) * units[:, None]
    )
    means = np.array([spread.mean for spread in spreads])
    variances = np.broadcast_to(np.maximum(variance * units**2, noise.floor), means.shape)
    return LinearParams(mixing, means, variances, SharedSources.standard(weights, n_sources))
