"""The start of k-means on few rows, as one call of compiled code."""

import math

import numpy as np

from fastem._data.few_rows import LANES, packed
from fastem._kernels.micro.draws import Draws, draw_index, uniform
from fastem._kernels.passes.seeding import count_trials, next_seed, try_candidates
from fastem._kernels.runtime.routines import jitable, long_routine
from fastem._kernels.runtime.vectors import aligned_zeros, integers, take
from fastem._models.small_kmeans import descent
from fastem._policy import POLICY
from fastem._starts.kmeans_search import FewRows, search_locally
from fastem._typing import Array


@jitable
def _plus_plus(given: FewRows, n_seeds: int, draws: Draws) -> Array:
    """As `greedy_seeds`."""
    strips, weights, n_trials = given.rows.strips, given.rows.weights, count_trials(n_seeds)
    places, first = integers(n_trials), draw_index(given.weights, draws)
    closest, uniforms = aligned_zeros(weights.shape), np.zeros(n_trials)
    for t in range(n_trials):
        places[t] = first
    for s in range(len(strips)):
        for lane in range(LANES):
            closest[s, lane] = math.inf
    trials, errors = take(given.X, places), np.zeros((n_trials, len(strips)))
    seeds, masses = integers(n_seeds), np.zeros(LANES)
    for k in range(n_seeds):
        try_candidates(given.rows.whole()[0], strips, weights, trials, closest, errors)
        for t in range(n_trials):
            uniforms[t] = uniform(draws)
        seeds[k] = next_seed(strips, weights, closest, errors, uniforms, masses, trials, places)
    return take(given.X, seeds)


@jitable
def _centres(rows: FewRows, seeds: Array, size: int, refine: bool, draws: Draws) -> Array:
    centres = seeds if len(seeds) else _plus_plus(rows, size, draws)
    return search_locally(rows, centres, draws) if refine else centres


@long_routine
def small_centres(
    X: Array, weights: Array, seeds: Array, size: int, refine: bool, draws: Draws
) -> Array:
    """As `CentreStart.centres`. With no `seeds`, they are drawn by k-means++."""
    return _centres(FewRows(X, weights, packed(X, weights)), seeds, size, refine, draws)


@jitable
def small_split(Z: Array, weights: Array, size: int, draws: Draws) -> Array:
    """As `Split.labels`, for rows whose variance within clusters is about 1."""
    rows = FewRows(Z, weights, packed(Z, weights))
    steps = descent(rows.rows, _centres(rows, Z[:0], size, True, draws))
    steps.run(POLICY.split_steps, -1.0, POLICY.split_tol)
    return steps.assignment().labels
