"""A Gaussian mixture's search for a start on few rows, as one call of compiled code."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastem._data.few_rows import packed
from fastem._engine.compiled import plain_climb
from fastem._engine.protocol import Stop
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, long_routine
from fastem._kernels.runtime.vectors import take, take_values
from fastem._models.gaussian.blocks import add_variance, owner
from fastem._models.gaussian.moments import Statistics
from fastem._models.gaussian.rules import Estimate, Likelihood
from fastem._models.gaussian.small import SmallMixture, small_mixture
from fastem._models.gaussian.small_passes import Passes
from fastem._policy import POLICY
from fastem._starts.search import after_moves, whitened_for_split
from fastem._starts.small_kmeans import small_split
from fastem._starts.trials import Sample, Trial, better, run_trial
from fastem._typing import Array


@by_reference
class _SmallFitter(NamedTuple):
    """As a `Fitter` whose sample is all the rows. A trial that fails has a bound of NaN."""

    model: SmallMixture
    X: Array
    weights: Array
    variance: Array  # of the pseudo-row that an empty cell gets, for each row of a block

    @jitable
    def run(self, labels: Array, size: int, n_steps: int, goal: float) -> Trial:
        start = _from_labels(self.model, self.variance, labels, size)
        stop = Stop(n_steps, POLICY.trial_tol, False, goal, math.inf)
        params, _, bounds, _ = plain_climb(self.model, start, stop)
        return Trial(params, bounds[-1], len(bounds))

    @jitable
    def build(self, indices: Array, labels: Array, size: int) -> Estimate:
        X, weights, whole = take(self.X, indices), take_values(self.weights, indices), self.model
        model = small_mixture(whole.passes, whole.rules, X, weights, whole.trace)
        return _from_labels(model, self.variance, labels, size)

    @jitable
    def infer(self, params: Estimate) -> tuple[Array, Array]:
        return self.model.infer(params, self.model.rows)

    @jitable
    def heights(self, params: Estimate, points: Array) -> Array:
        return self.model.infer(params, packed(points, np.zeros(len(points))))[1]

    @jitable
    def noise(self, labels: Array, size: int) -> Array:
        return np.zeros(size)

    @jitable
    def confirms(self, best: Trial, found: Trial, steps_left: Array) -> bool:
        return True

    @jitable
    def guarded(self, try_moves: Any, sample: Sample, best: Trial) -> Any:
        return try_moves(self, sample, best)


@jitable
def _from_labels(model: SmallMixture, variance: Array, labels: Array, size: int) -> Estimate:
    statistics, weight = model.cell_moments(labels, size), model.rules.row_weight
    counts, scatter = statistics.counts, statistics.scatter
    for k in range(size):
        if counts[k] <= 0:
            counts[k] = weight
            for i in range(len(variance)):
                add_variance(scatter[owner(scatter, k)], i, weight * variance[i])
    return model.rules.m_step(scatter[:0], statistics)


@long_routine
def small_search(
    passes: Passes, rules: Likelihood, variance: Array, sample: Sample
) -> tuple[Statistics, float]:
    """An E-step from what `search` would find, and its bound, which is NaN if that failed."""
    X, weights, Z = sample.X, sample.weights, sample.X.copy()
    model = small_mixture(passes, rules, X, weights, X[:0])
    fitter = _SmallFitter(model, X, weights, variance)
    for i in range(len(X)):
        for j in range(X.shape[1]):
            Z[i, j] = (X[i, j] - sample.centre[j]) / sample.units[j]
    labels = small_split(Z, weights, sample.size, sample.draws)
    best = run_trial(fitter, sample, labels, -math.inf)
    if best.bound == best.bound:
        Z = whitened_for_split(sample, labels)
        if len(Z):
            labels = small_split(Z, weights, sample.size, sample.draws)
            best = better(fitter, sample, best, labels)[0]
        best = after_moves(fitter, sample, best)
    point = model.evaluate(best.params)
    return point.statistics, point.bound
