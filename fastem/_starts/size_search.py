"""Mixtures of growing size on the same rows, each started afresh and from the one before."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastem._data.dataset import Dataset
from fastem._engine.loop import Loop, Result, gain_below
from fastem._models.gaussian.family import Mixture, MixtureModel, plain_model
from fastem._models.gaussian.floor import SingularError
from fastem._models.gaussian.layout import Layout
from fastem._starts.filling import OnAnyRows
from fastem._starts.short_runs import Audition
from fastem._starts.split import natural_units
from fastem._typing import Array

_ROUGH_TOL = 1e-4  # enough to rank starts
_N_SPLITS = 2


class Candidate(NamedTuple):
    result: Result[Mixture]
    is_collapsed: bool


@dataclass
class Search:
    rows: Dataset
    shape: Layout
    reg_covar: float | str
    tol: float
    max_iter: int
    rng: np.random.RandomState

    def __post_init__(self) -> None:
        # What is flat for one component is flat in the data, and no sign of collapse.
        model = self._model(1)
        whole = Loop(20, gain_below(_ROUGH_TOL)).fit(model, self.rows, 1, self.rng).params
        self._n_flat_anyway = self._count_flat(whole, model)

    def run(self, sizes: Sequence[int]) -> Iterator[Candidate | None]:
        """The best fit found for each size, in rising order; None if none could be factored."""
        neighbour = None
        for size in sizes:
            rough = [
                self._climb(start, max(self.tol, _ROUGH_TOL))
                for start in self._starts(size, neighbour)
            ]
            best = None
            for rival in sorted(
                filter(None, rough), key=lambda each: (each.is_collapsed, -each.result.bound)
            ):
                if best is not None and rival.is_collapsed:
                    break
                best = self.polish(rival.result, self.tol) or best
                if best is not None and not best.is_collapsed:
                    neighbour = best.result.params
                    break
            yield best

    def polish(self, result: Result[Mixture], tol: float) -> Candidate | None:
        found = self._climb(result.params, tol)
        return found and found._replace(
            result=replace(found.result, bounds=result.bounds + found.result.bounds)
        )

    def _model(self, size: int) -> MixtureModel:
        start = OnAnyRows(Audition(size, "kmeans"))
        return plain_model(self.rows, self.shape, start, self.reg_covar)

    def _starts(self, size: int, neighbour: Mixture | None) -> Iterator[Mixture]:
        with contextlib.suppress(SingularError):
            yield self._model(size).initialize(self.rows, self.rng)
        if neighbour is not None and len(neighbour.weights) < size <= 2 * len(neighbour.weights):
            n_new = size - len(neighbour.weights)
            axes, order = _longest_axes(neighbour, self.rows.summary.variance)
            for first in range(min(_N_SPLITS, len(order) - n_new + 1)):
                # The widest are split first. Then some at random, so that no bad idea is had twice.
                chosen = order[:n_new] if first == 0 else self.rng.permutation(order[1:])[:n_new]
                yield _split(neighbour, chosen, axes)

    def _climb(self, start: Mixture, tol: float) -> Candidate | None:
        model = self._model(len(start.weights))
        start.gaussians().sort(self.rows)
        try:
            result = Loop(self.max_iter, gain_below(tol)).climb(model, self.rows, start)
        except SingularError:
            return None
        params = result.params
        support = self.shape.pool(params.weights) * self.rows.n_weighted
        least = self.shape.wishart_terms(self.rows.n_features)[0] + 0.5 - self._n_flat_anyway
        is_starved = len(params.weights) > 1 and support.min() < least
        return Candidate(
            result, bool(is_starved or self._count_flat(params, model) > self._n_flat_anyway)
        )

    def _count_flat(self, params: Mixture, model: MixtureModel) -> int:
        """The most directions in which one component's variance is little but the floor."""
        variances = self.shape.diagonal(params.covariances)
        floor = (
            model.regulariser.floor + max(2 * model.regulariser.largest_raise, 2e-12) * variances
        )
        if self.shape.is_diagonal:
            return int((floor > 0.9 * variances).sum(axis=1).max())
        roots = np.sqrt(floor)[..., None] * params.factors
        return int((np.linalg.svd(roots, compute_uv=False) ** 2 > 0.9).sum(axis=-1).max())


def _longest_axes(params: Mixture, variance: Array) -> tuple[Array, Array]:
    """Each component's longest axis in standardised features; and their order, widest first."""
    units, features = natural_units(params.shape, variance), np.arange(len(variance))
    if params.shape.is_diagonal:
        variances = params.shape.diagonal(params.covariances) / units**2
        lengths = variances.max(axis=1)
        directions = features == variances.argmax(axis=1)[:, None]
    else:
        matrices = params.shape.matrices(params.covariances, len(params.weights), features)
        values, vectors = np.linalg.eigh(matrices / units / units[:, None])
        lengths, directions = values[:, -1], vectors[..., -1]
    return np.sqrt(lengths)[:, None] * directions * units, np.argsort(-params.weights * lengths)


def _split(params: Mixture, chosen: Array, axes: Array) -> Mixture:
    """Each chosen component becomes two, a little either way along its axis."""
    size = len(params.weights)
    parents, weights, means = np.r_[:size, chosen], params.weights.copy(), params.means.copy()
    weights[chosen] /= 2
    means[chosen] -= axes[chosen] / 2
    means = np.concatenate([means, means[chosen] + axes[chosen]])
    own = parents if len(params.shape.pool(weights[parents])) > 1 else slice(None)
    return Mixture(
        params.shape, weights[parents], means, params.covariances[own], params.factors[own]
    )
