"""The micro-kernel of hard assignment: the softmax at temperature zero."""

import numpy as np

from fastem._kernels.compiler import inlined, micro_kernel
from fastem._kernels.scores import squared_distances
from fastem._kernels.simd import any_lane, fill, load, maximum, minimum, store, where
from fastem._typing import Array, Vector


@inlined
def rounding_slack(centres: Array) -> float:
    """A bound on the relative error in comparing two computed squared distances."""
    return (centres.shape[1] + 4) * (2.0**-23 if centres.itemsize == 4 else 2.0**-52)


@inlined
def _rank(
    distance: Vector, k: int, label: Vector, best: Vector, second: Vector
) -> tuple[Vector, Vector, Vector]:
    second = minimum(maximum(distance, best), second)
    return where(distance < best, k, label), minimum(distance, best), second


@micro_kernel
def _settle_ties(
    strip: Array, centres: Array, candidates: Array, distances: Array, ranks: Array
) -> None:
    """Decide again, in float64, the rows whose two nearest centres are within rounding."""
    for lane in range(strip.shape[1]):
        limit, least = ranks[1, lane] * (1 + rounding_slack(centres)), np.inf
        for index in range(len(candidates) if ranks[2, lane] <= limit else 0):
            if distances[index, lane] <= limit:
                distance = 0.0
                for j in range(centres.shape[1]):
                    error = np.float64(strip[j, lane]) - centres[candidates[index], j]
                    distance += error * error
                if distance < least:
                    ranks[0, lane], least = candidates[index], distance


@micro_kernel
def nearest(
    strip: Array, centres: Array, candidates: Array, distances: Array, ranks: Array
) -> None:
    """Find each row's nearest centre among the ascending `candidates`; the first wins a tie.

    Writes their squared distances (candidates, lanes), and in ranks (3, lanes) the nearest centre,
    its squared distance and the runner-up's.
    """
    label, best, second = fill(strip, 0), fill(strip, np.inf), fill(strip, np.inf)
    for i0 in range(0, len(candidates), 2):
        i1 = min(i0 + 1, len(candidates) - 1)
        d0, d1 = squared_distances(strip, centres, None, candidates[i0], candidates[i1])
        store(distances, i0, d0)
        store(distances, i1, d1)
        label, best, second = _rank(d0, candidates[i0], label, best, second)
        if i1 > i0:
            label, best, second = _rank(d1, candidates[i1], label, best, second)
    store(ranks, 0, label)
    store(ranks, 1, best)
    store(ranks, 2, second)
    if any_lane(second <= load(ranks, 1) * (1 + rounding_slack(centres))):
        _settle_ties(strip, centres, candidates, distances, ranks)
