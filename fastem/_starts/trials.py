"""Short runs of EM on a sample, by which a search compares starts within its budget.

Biernacki, Celeux and Govaert (2003), "Choosing starting values for the EM algorithm". The rules for
which of two is better are fastem's own.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from fastem._data.in_memory import InMemory
from fastem._engine.driver import run
from fastem._engine.evaluation import INVALID
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial
from fastem._kernels.micro.draws import Draws
from fastem._kernels.runtime.lapack import product
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, routine
from fastem._kernels.runtime.vectors import argmax, sum_of
from fastem._policy import POLICY
from fastem._typing import Array

# The density is sampled at this many points on the way from a mean to each of its nearest few.
_POINTS_ON_THE_WAY, _NEIGHBOURS = 9, 4


def best_run(
    model: Any, rows: InMemory, start: Callable[[Array], Initial], choices: Iterable[Array]
) -> Any:
    """Run EM roughly from `start(choice)` for each choice, and give the likeliest parameters.

    A start or a run may fail, as on too few rows. If all do, the first error is raised.
    """
    loop = Loop(POLICY.sample_steps, "auto", slack=POLICY.convergence_margin)
    results, errors = [], []
    for choice in choices:
        try:
            results.append(run(model, rows, start(choice), loop))
        except INVALID as error:
            errors.append(error)
    if not results:
        raise errors[0]
    return max(results, key=lambda each: each.bound).params


class Trial(NamedTuple):
    params: Any
    bound: float
    n_steps: int


@by_reference
class Sample(NamedTuple):
    """The rows of a search, all of which have weight, and what it knows of the model."""

    X: Array
    weights: Array
    centre: Array  # a point among them
    units: Array  # in which distances are measured
    block: tuple[int, ...]  # the shape of the covariances that are most like its components'
    size: int  # the number of components
    is_built_in: bool
    has_peaks: bool
    is_fitted: bool
    build_steps: float  # what it costs to make parameters from labels
    steps_left: Array  # one number: the budget, in steps of EM
    draws: Draws


@jitable
def run_trial(fitter: Any, sample: Sample, labels: Array, goal: float) -> Trial:
    """`fitter` is a `Fitter`, or a compiled one. A run is given up if the `goal` is hopeless."""
    found = fitter.run(labels, sample.size, POLICY.trial_steps, goal)
    sample.steps_left[0] -= sample.build_steps + found.n_steps
    return found


@jitable
def better(fitter: Any, sample: Sample, best: Trial, labels: Array) -> tuple[Trial, bool]:
    """The better of the `best` so far and the run from these labels; and whether it is the run."""
    # A rare group may be worth less than noise, so close contests are decided on all the rows.
    noises = fitter.noise(labels, sample.size)
    noise = POLICY.noise_margin * _largest(noises)
    found = run_trial(fitter, sample, labels, best.bound - noise)
    gain = found.bound - best.bound
    if not gain >= POLICY.trial_tol - noise:
        return best, False
    if gain * sample.size > POLICY.clear_gain:
        return found, True
    # Tails that are not quite Gaussian can be worth a little more than a whole cluster is.
    is_spoilt = (
        sample.has_peaks
        and _is_clustering(fitter, sample, best.params)
        and not _is_clustering(fitter, sample, found.params)
    )
    if is_spoilt or (noise > 0 and not fitter.confirms(best, found, sample.steps_left)):
        return best, False
    return found, True


@routine
def _largest(values: Array) -> float:
    return float(values[argmax(values)])


@jitable
def _is_clustering(fitter: Any, sample: Sample, params: Any) -> bool:
    """Whether each component is large, and the way from its mean to any higher one dips."""
    sample.steps_left[0] -= 1
    ways = _ways(sample.X, sample.weights, sample.units, fitter.infer(params)[0])
    return len(ways) > 0 and _all_dip(fitter.heights(params, ways))


@routine
def _ways(X: Array, weights: Array, units: Array, table: Array) -> Array:
    """Points from each mean to its neighbours; or none, if a component is small."""
    size, n_features = table.shape[1], X.shape[1]
    counts, shares = np.zeros(size), table.copy()
    for i in range(len(X)):
        for k in range(size):
            shares[i, k] *= weights[i]
            counts[k] += shares[i, k]
    means, least = product(shares, X, True, False), POLICY.least_cluster * sum_of(counts) / size
    for k in range(size):
        if not counts[k] >= least:
            return means[:0]
        for j in range(n_features):
            means[k, j] /= counts[k]
    n_ways = min(_NEIGHBOURS, size - 1)
    points, at = np.zeros((size * n_ways * _POINTS_ON_THE_WAY, n_features)), 0
    for k in range(size):
        nearness = np.zeros(size)
        for other in range(size):
            for j in range(n_features):
                gap = (means[other, j] - means[k, j]) / units[j]
                nearness[other] -= gap * gap
        other = k
        for _ in range(n_ways):
            nearness[other] = -math.inf
            other = argmax(nearness)
            for step in range(_POINTS_ON_THE_WAY):
                for j in range(n_features):
                    gap = means[other, j] - means[k, j]
                    points[at, j] = means[k, j] + step / (_POINTS_ON_THE_WAY - 1) * gap
                at += 1
    return points


@routine
def _all_dip(heights: Array) -> bool:
    for start in range(0, len(heights), _POINTS_ON_THE_WAY):
        is_fine = heights[start + _POINTS_ON_THE_WAY - 1] <= heights[start]
        for at in range(start, start + _POINTS_ON_THE_WAY):
            is_fine |= heights[at] < heights[start] - POLICY.least_dip
        if not is_fine:
            return False
    return True
