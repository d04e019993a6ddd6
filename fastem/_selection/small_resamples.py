"""Many resamples of a small table, fitted by Gaussian mixtures in a few calls of compiled code.

Such a fit is so short that setting it up in Python would take most of the time.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastem._data.few_rows import as_arrays
from fastem._data.in_memory import InMemory
from fastem._engine.compiled import quasi_newton_climb
from fastem._engine.loop import Loop
from fastem._engine.protocol import Stop
from fastem._kernels.runtime.routines import long_routine
from fastem._kernels.runtime.vectors import add_to
from fastem._models.gaussian.chart import joined
from fastem._models.gaussian.family import Gaussian
from fastem._models.gaussian.rules import Estimate, Likelihood
from fastem._models.gaussian.small import compiled_parts, small_mixture
from fastem._models.gaussian.small_passes import Passes, passes_for
from fastem._models.mixture import Mixture
from fastem._starts.gaussian import GaussianBuilder
from fastem._starts.search import as_sample
from fastem._starts.small_mixture import small_search
from fastem._starts.trials import Sample
from fastem._typing import Array


@dataclass(frozen=True)
class SmallResamples:
    """Every run starts from one fit to the `rows`, and has their floor."""

    model: Any
    rows: InMemory
    rules: Likelihood
    start: Estimate
    stop: Stop

    @classmethod
    def of(cls, model: Any, rows: InMemory, params: Any, loop: Loop) -> Self | None:
        """None unless the rows are few, and the model is plain maximum likelihood."""
        if type(model) is not Mixture or type(model.family) is not Gaussian:
            return None
        stop = loop.stop(model, params, rows.total_weight / rows.row_weight)
        parts = compiled_parts(model, rows, model.begin(params), stop)
        return parts and cls(model, rows, *parts, stop)

    def reweighted(self, weights: Array) -> dict[str, Array]:
        """The estimates for each row of `weights`, or NaN where a run failed."""
        (size, n_features), layout = self.start.means.shape, self.model.family.layout
        found = np.zeros((len(weights), size + self.start.means.size + self.start.factors.size))
        passes, X = passes_for(layout, size, n_features), self.rows.take(slice(None))
        _reweighted((passes, self.rules, self.start, self.stop), X, weights, found)
        counts, means, covariances = np.split(found, [size, size * (1 + n_features)], axis=1)
        return {
            "weights": counts / counts.sum(axis=1, keepdims=True),
            "means": means.reshape(-1, size, n_features),
            "covariances": covariances.reshape(-1, *layout.dimensions(size, n_features)),
        }

    def gains(self, tables: Array | None, rng: np.random.RandomState) -> Array:
        """What one more component adds to the log-likelihood of each table, or of the rows.

        The search for a start leaves out split and merge, which is its slowest part.
        """
        size, n_features = self.start.means.shape
        layout, rows = self.model.family.layout, self.rows
        X, weights = as_arrays(rows)
        if tables is None:
            tables = X[None]
        else:
            weights = np.ones(len(tables[0]))
        sample = as_sample(GaussianBuilder(self.model), size + 1, rows, rows, rng)
        sample = sample._replace(weights=weights, steps_left=np.zeros(1))
        spread = layout.natural_variance(rows.statistics.scale.variance)
        parts = passes_for(layout, 2 * size + 2, n_features), self.rules, self.start, self.stop
        return _gains(parts, tables, spread[: len(self.rules.limits.value)], sample)


Parts = tuple[Passes, Likelihood, Estimate, Stop]


@long_routine
def _reweighted(parts: Parts, X: Array, weights: Array, out: Array) -> None:
    passes, rules, start, stop = parts
    for b in range(len(weights)):
        found = quasi_newton_climb(small_mixture(passes, rules, X, weights[b], X[:0]), start, stop)
        last, is_sound = found.params, found.bounds[-1] == found.bounds[-1] and found.has_stopped
        estimates = joined(last.counts, last.means, last.covariances, 1.0)
        add_to(out[b], 1.0 if is_sound else math.nan, estimates)


@long_routine
def _gains(parts: Parts, tables: Array, variance: Array, like: Sample) -> Array:
    (passes, rules, start, stop), found = parts, np.zeros(len(tables))
    for b in range(len(tables)):
        X, weights = tables[b], like.weights
        model = small_mixture(passes, rules, X, weights, X[:0])
        sample = Sample(
            X,
            weights,
            like.centre,
            like.units,
            like.block,
            like.size,
            like.is_built_in,
            like.has_peaks,
            like.is_fitted,
            like.build_steps,
            like.steps_left,
            like.draws,
        )
        statistics, bound = small_search(passes, rules, variance, sample)
        if bound == bound:
            larger = rules.m_step(statistics.scatter[:0], statistics)
            bound = quasi_newton_climb(model, larger, stop).bounds[-1]
        found[b] = (bound - quasi_newton_climb(model, start, stop).bounds[-1]) * rules.total_weight
    return found
