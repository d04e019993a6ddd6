"""Random numbers in compiled code. Each is a hash of a seed and of its place in a sequence."""

import numpy as np

from fastem._kernels.runtime.compiler import inlined
from fastem._kernels.runtime.vectors import sum_of
from fastem._typing import Array

Draws = Array  # a seed, and how many numbers have been drawn


def draws_from(rng: np.random.RandomState) -> Draws:
    return np.array([int(rng.random_sample() * 2**53), 0], np.uint64)


@inlined
def uniform_at(seed: np.uint64, place: int) -> float:
    """Strictly between 0 and 1, by the SplitMix64 generator of Steele, Lea and Flood (2014)."""
    bits = seed + np.uint64(place) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(12)) + 0.5) * 2.0**-52


@inlined
def uniform(draws: Draws) -> float:
    draws[1] += np.uint64(1)
    return uniform_at(draws[0], draws[1])


@inlined
def draw_index(odds: Array, draws: Draws) -> int:
    """An index, with chances in proportion to the odds."""
    target, found = uniform(draws) * sum_of(odds), 0
    for i in range(len(odds) - 1):  # with no branch, since none could be predicted
        target -= odds[i]
        found += target >= 0
    return found
