"""Micro-kernels that measure a strip against some centres, and find each row's nearest."""

import numpy as np

from fastem._kernels.micro.scores import four_from, prefetch_offset, squared_distances
from fastem._kernels.runtime.compiler import inlined, micro_kernel
from fastem._kernels.runtime.processor import WAYS
from fastem._kernels.runtime.simd import any_lane, fill, load, maximum, minimum, store, where
from fastem._typing import Array, Vector


def middle_of(centres: Array) -> Array:
    """An origin for products: the median of some of the centres, which no far one moves."""
    some = np.sort(centres[:: len(centres) // 64 + 1], axis=0)
    return some[len(some) // 2].copy()


@inlined
def rounding_slack(centres: Array) -> float:
    """A bound on the relative error in comparing two computed squared distances."""
    return (centres.shape[1] + 4) * (2.0**-23 if centres.itemsize == 4 else 2.0**-52)


@inlined
def measure(
    strip: Array, centres: Array, candidates: Array, distances: Array, ahead: int
) -> Vector:
    """Write the candidates' squared distances into (K, lanes), and return each row's least."""
    best = fill(strip, np.inf)
    for turn in range((len(candidates) + WAYS - 1) // WAYS):
        i0, i1, i2, i3 = four_from(turn * WAYS, len(candidates))
        chosen = (
            candidates[np.uintp(i0)],
            candidates[np.uintp(i1)],
            candidates[np.uintp(i2)],
            candidates[np.uintp(i3)],
        )
        found = squared_distances(strip, centres, None, chosen, prefetch_offset(ahead, turn))
        for way in range(WAYS):
            store(distances, chosen[way], found[way])
            best = minimum(found[way], best)
    return best


@micro_kernel
def precise_square(row: Array, centre: Array) -> float:
    """Their squared distance, in float64. The row may be scratch, which is longer."""
    found = 0.0
    for j in range(len(centre)):
        found += (np.float64(row[j]) - centre[j]) ** 2
    return found


@micro_kernel
def _settle_ties(
    strip: Array, centres: Array, candidates: Array, distances: Array, ranks: Array
) -> None:
    """Decide again, in float64, the rows whose two nearest centres are within rounding."""
    for lane in range(strip.shape[1]):
        limit, least = ranks[1, lane] * (1 + rounding_slack(centres)), np.inf
        for index in range(len(candidates) if ranks[2, lane] <= limit else 0):
            k = candidates[index]
            if distances[k, lane] <= limit:
                distance = precise_square(strip[:, lane], centres[k])
                if distance < least or (distance == least and k < ranks[0, lane]):
                    ranks[0, lane], least = k, distance


@inlined
def enter_rank(
    ranks: tuple[Vector, Vector, Vector], k: int, distance: Vector
) -> tuple[Vector, Vector, Vector]:
    """The nearest centre so far, its distance and the runner-up's, with centre k among them."""
    label, best, second = ranks
    label = where(distance < best, k, label)
    return label, minimum(distance, best), minimum(maximum(distance, best), second)


@micro_kernel
def rank(strip: Array, centres: Array, candidates: Array, distances: Array, ranks: Array) -> None:
    """Find each row's nearest among the measured `candidates`; the lowest number wins a tie.

    Writes ranks (3, lanes): the nearest centre, its squared distance, and the runner-up's.
    """
    found = fill(strip, 0), fill(strip, np.inf), fill(strip, np.inf)
    for index in range(len(candidates)):
        found = enter_rank(found, np.intp(candidates[index]), load(distances, candidates[index]))
    label, best, second = found
    store(ranks, 0, label)
    store(ranks, 1, best)
    store(ranks, 2, second)
    if any_lane(second <= best * (1 + rounding_slack(centres))):
        _settle_ties(strip, centres, candidates, distances, ranks)
