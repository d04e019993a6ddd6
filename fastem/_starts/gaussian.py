"""Where a Gaussian mixture starts, whatever form its rows take."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._engine.driver import run
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.family import maximum_likelihood
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.moments import Moments, pooled_moments
from fastem._models.gaussian.priors import unbiased
from fastem._models.gaussian.small import is_small
from fastem._models.gaussian.small_passes import passes_for
from fastem._models.mixture import MixtureParams
from fastem._policy import POLICY
from fastem._starts.builder import Builder
from fastem._starts.filling import filled
from fastem._starts.pseudo_rows import broadened
from fastem._starts.samples import mean_filled
from fastem._starts.search import as_sample, is_searched, search, takes_all_rows
from fastem._starts.small_mixture import small_search
from fastem._starts.split import Cells, Split, cell_moments, viable
from fastem._typing import Array


@dataclass(frozen=True)
class GaussianStart:
    """An M-step from the cells of a split. Any values that the user gave replace what it finds."""

    split: Split | None  # with none, the rest comes from the prior's mode
    weights: Array | None = None
    means: Array | None = None
    factors: Array | None = None  # of the precisions
    is_first_batch: bool = False

    def __call__(self, model: Any, data: Dataset, rng: np.random.RandomState) -> Initial:
        """`model` is a `Mixture` of any of the Gaussian families."""
        layout = model.family.layout
        weights, means, factors = self._given(model)
        if weights is not None and means is not None and factors is not None:
            return Initial(MixtureParams(weights, Gaussians(layout, means, factors)))
        moments, sorted_rows = self._cells(data, layout, rng)
        moments = broadened(moments, data) if self.is_first_batch else moments
        if factors is None:
            gaussians = model.family.update(None, moments)
        else:  # the cells' own covariances are not used, so they need not even be regular
            gaussians = Gaussians(layout, model.family.estimate(moments)[0], factors)
        gaussians = gaussians if means is None else replace(gaussians, means=means)
        proportions = model.weights.update(None, moments.counts) if weights is None else weights
        is_begun = factors is None and not model.family.fixed
        return Initial(MixtureParams(proportions, gaussians), sorted_rows, is_begun)

    def _given(self, model: Any) -> list[Any]:
        given = [self.weights, self.means, self.factors]
        if self.split is not None:
            return given
        means, covariances = model.family.prior.mode()
        mode = model.weights.prior.peak(), means, model.family.layout.factor(covariances)
        return [usual if own is None else own for own, usual in zip(given, mode, strict=True)]

    def _cells(self, data: Dataset, layout: Layout, rng: np.random.RandomState) -> Cells:
        """A random split is made of a filled sample, and a given one of all the rows."""
        assert self.split is not None
        method, size = self.split, self.split.n_components
        if not method.is_random:
            data = method.attach(data)
            if isinstance(data, InMemory) and not data.has_missing:
                return method.cells(data, layout, rng)
            moments = data.reduce_chunks(functools.partial(_moments_of_chunk, method, layout, rng))
            return Cells(viable(moments, method.means, data), None)
        rows = filled(method.rows(data, rng), size, rng)
        cells = refined_cells(method, rows, layout, rng)
        return cells if rows is data else Cells(cells.moments, None)


@dataclass(frozen=True)
class GaussianBuilder(Builder):
    """By maximum likelihood, whatever prior the fit itself has."""

    model: Any

    @property
    def layout(self) -> Layout:
        return self.model.family.layout

    def build(self, rows: InMemory, labels: Array, size: int) -> Initial:
        moments, sorted_rows = cell_moments(rows, self.layout, labels, size)
        return Initial(self.model.m_step(None, viable(moments, None, rows)), sorted_rows, True)

    def component_size(self, n_features: int) -> int:
        return n_features + self.layout.n_parameters(1, n_features)


def refined_cells(
    split: Split, rows: InMemory, layout: Layout, rng: np.random.RandomState
) -> Cells:
    """The split's own cells; or, if it is to be refined, an E-step from what a search finds."""
    if not split.is_searched:
        return split.cells(rows, layout, rng)
    # This floor follows large units too, so that the units cannot change what is found.
    variance = rows.statistics.scale.variance
    floor = POLICY.variance_floor * layout.finest(np.where(variance > 0, variance, 1), variance > 0)
    # A trial may be too thin for float32. Only the fit's own first M-step decides on that.
    model: Any = maximum_likelihood(rows.widened(), layout, floor, is_guarded=True)
    builder, size = GaussianBuilder(model), split.n_components
    if not is_searched(builder, split, rows):
        return split.cells(rows, layout, rng)
    is_compiled = split.method == "kmeans" and takes_all_rows(builder, size, rows)
    if is_compiled and is_small(rows, layout, size, POLICY.trial_steps):
        passes = passes_for(layout, 2 * size, rows.n_features)
        rules = model.family.rules(model, rows)
        spread = layout.natural_variance(variance)[: len(rules.limits.value)]
        statistics, bound = small_search(
            passes, rules, spread, as_sample(builder, size, rows, rows, rng)
        )
        if not math.isnan(bound):
            return Cells(statistics.as_moments(layout), None)
    found = search(builder, split, rows, rng)
    sorted_rows = model.arrange(rows, found)
    return Cells(sorted_rows.reduce(functools.partial(model.e_step, found)), sorted_rows)


def _moments_of_chunk(
    split: Split, layout: Layout, rng: np.random.RandomState, chunk: InMemory
) -> Moments:
    rows = mean_filled(chunk)
    labels = split.labels(rows, layout, rng)[0]
    return cell_moments(rows, layout, labels, split.n_components).moments


def overall_covariance(data: Dataset, layout: Layout) -> Array:
    """The unbiased covariance of all rows, as one component's. Missing values make it take EM."""
    if not data.has_missing:
        return unbiased(pooled_moments(data, layout).scatter / data.total_weight, data.total_weight)
    data = data.unlabelled()
    model, start = maximum_likelihood(data, layout), GaussianStart(Split(1, "kmeans"))
    initial = start(model, data, np.random.RandomState(0))
    result = run(model, data, initial, Loop(POLICY.prior_steps, POLICY.prior_tol))
    return unbiased(result.params.components.covariances, data.total_weight)
