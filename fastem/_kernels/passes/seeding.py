"""Greedy k-means++: each new seed is the best of a few rows drawn by their squared distance.

Arthur and Vassilvitskii (2007), "k-means++: the advantages of careful seeding".
"""

import math

import numpy as np

from fastem._kernels.micro.scores import four_from, prefetch_offset, squared_distances
from fastem._kernels.micro.strips import MOVE_WORK
from fastem._kernels.runtime.compiler import kernel, micro_kernel
from fastem._kernels.runtime.processor import WAYS, aligned
from fastem._kernels.runtime.simd import load, minimum, store, total
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._kernels.runtime.vectors import sum_of
from fastem._typing import Array


@micro_kernel
def try_candidates(
    slab: Slab, strips: Array, weights: Array, trials: Array, closest: Array, errors: Array
) -> None:
    """Fold the newest seed, trials[0], into `closest`. Write each strip's error with each trial."""
    for s in range(slab.start, slab.stop):
        nearest, weight = load(closest, s), load(weights, s)
        for turn in range((len(trials) + WAYS - 1) // WAYS):
            chosen = four_from(turn * WAYS, len(trials))
            ahead = prefetch_offset(strips.strides[0], turn)
            found = squared_distances(strips[s], trials, None, chosen, ahead)
            if turn == 0:
                nearest = minimum(found[0], nearest)
            for way in range(WAYS):
                errors[np.uintp(chosen[way]), s] = total(weight * minimum(found[way], nearest))
        store(closest, s, nearest)


@micro_kernel
def _locate(masses: Array, target: float) -> tuple[int, float]:
    """The item in which the running sum passes `target`, and how far into it."""
    found = 0
    for index in range(len(masses)):
        if masses[index] > 0:
            found = index
            if target < masses[index]:
                break
            target -= masses[index]
    return found, target


@micro_kernel
def next_seed(
    strips: Array,
    weights: Array,
    closest: Array,
    errors: Array,
    uniforms: Array,
    masses: Array,
    trials: Array,
    places: Array,
) -> int:
    """Make the best trial the newest seed, and return its place. Draw the next trials by error."""
    best, least = 1, np.inf
    for t in range(1, len(trials)):
        inertia = sum_of(errors[t])
        if inertia < least:
            best, least = t, inertia
    seed = places[best]
    for j in range(trials.shape[1]):
        trials[0, j] = trials[best, j]
    for t in range(1, len(trials)):
        s, remainder = _locate(errors[best], uniforms[t] * least)
        distance = squared_distances(strips[s], trials, None, (0, 0, 0, 0), 0)[0]
        store(masses, 0, load(weights, s) * minimum(distance, load(closest, s)))
        lane = _locate(masses, remainder)[0]
        places[t] = s * len(masses) + lane
        for j in range(trials.shape[1]):
            trials[t, j] = strips[s, j, lane]
    return seed


_try_candidates, _next_seed = kernel(try_candidates), kernel(next_seed)


@micro_kernel
def count_trials(n_seeds: int) -> int:
    """The usual 2 + log K, after a place for the newest seed."""
    return 1 + 2 + int(math.log(n_seeds))


def greedy_seeds(
    strips: Array, weights: Array, n_features: int, first: int, uniforms: Array
) -> Array:
    """The places of the seeds, from that of the `first` and `uniforms` (seeds, 1 + trials)."""
    n_strips, _, lanes = strips.shape
    n_seeds, n_trials = uniforms.shape
    schedule = Schedule(n_strips, strips.size * (n_trials + MOVE_WORK))
    closest, masses = aligned(weights.shape, weights.dtype), aligned((lanes,), weights.dtype)
    closest.fill(np.inf)
    errors = np.empty((n_trials, n_strips))
    trials = np.tile(strips[first // lanes, :n_features, first % lanes], (n_trials, 1))
    places, seeds = np.full(n_trials, first), np.empty(n_seeds, np.intp)
    for k in range(n_seeds):
        schedule.run(_try_candidates, strips, weights, trials, closest, errors)
        seeds[k] = _next_seed(strips, weights, closest, errors, uniforms[k], masses, trials, places)
    return seeds
