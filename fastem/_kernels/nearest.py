"""Hard assignment: the softmax at temperature zero."""

from typing import NamedTuple

import numpy as np

from fastem._kernels.compiler import inlined, kernel, micro_kernel
from fastem._kernels.packing import MOVE_WORK, Batch, read_strip, write_column, write_table
from fastem._kernels.processor import WAYS, strip_rows
from fastem._kernels.scores import four_from, share_of, squared_distances
from fastem._kernels.simd import any_lane, fill, load, maximum, minimum, sqrt, store, where
from fastem._kernels.threads import Schedule, Slab, thread_part
from fastem._typing import Array, Vector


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
        found = squared_distances(strip, centres, None, chosen, share_of(ahead, turn))
        for way in range(WAYS):
            store(distances, chosen[way], found[way])
            best = minimum(found[way], best)
    return best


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
                distance = 0.0
                for j in range(centres.shape[1]):
                    error = np.float64(strip[j, lane]) - centres[k, j]
                    distance += error * error
                if distance < least or (distance == least and k < ranks[0, lane]):
                    ranks[0, lane], least = k, distance


@micro_kernel
def rank(strip: Array, centres: Array, candidates: Array, distances: Array, ranks: Array) -> None:
    """Find each row's nearest among the measured `candidates`; the lowest number wins a tie.

    Writes ranks (3, lanes): the nearest centre, its squared distance, and the runner-up's.
    """
    label, best, second = fill(strip, 0), fill(strip, np.inf), fill(strip, np.inf)
    for index in range(len(candidates)):
        distance = load(distances, candidates[index])
        second = minimum(maximum(distance, best), second)
        label = where(distance < best, np.intp(candidates[index]), label)
        best = minimum(distance, best)
    store(ranks, 0, label)
    store(ranks, 1, best)
    store(ranks, 2, second)
    if any_lane(second <= best * (1 + rounding_slack(centres))):
        _settle_ties(strip, centres, candidates, distances, ranks)


class Neighbours(NamedTuple):
    """What `nearest_pass` writes. Those with no rows are skipped."""

    labels: Array  # (N,)
    errors: Array  # (N,): squared distance to the nearest centre
    runner_up: Array  # (N,): squared distance to the next nearest
    distances: Array  # (N, K), not squared


@kernel
def _nearest_pass(
    slab: Slab,
    batch: Batch,
    centres: Array,
    everyone: Array,
    scratch: tuple[Array, Array, Array],
    out: Neighbours,
) -> None:
    strip, table, ranks = thread_part(scratch, slab.thread)
    lanes = strip.shape[1]
    for start in range(slab.start * lanes, slab.stop * lanes, lanes):
        stop = start + read_strip(batch, start, strip)
        measure(strip, centres, everyone, table, 0)
        rank(strip, centres, everyone, table, ranks)
        write_column(load(ranks, 0), strip, out.labels[start:stop])
        write_column(load(ranks, 1), strip, out.errors[start:stop])
        write_column(load(ranks, 2), strip, out.runner_up[start:stop])
        if len(out.distances):
            for k in range(len(centres)):
                store(table, k, sqrt(load(table, k)))
            write_table(table, out.distances[start:stop])


def nearest_pass(batch: Batch, centres: Array, out: Neighbours) -> None:
    """Measure rows, where they lie, against every centre."""
    (n_centres, n_features), lanes = centres.shape, strip_rows(centres.dtype)
    row_work = n_centres * (n_features + 4) + (n_features + out.distances[:1].size) * MOVE_WORK
    schedule = Schedule(-(-batch.n_rows // lanes), batch.n_rows * row_work)
    scratch = tuple(schedule.scratch((n, lanes), centres.dtype) for n in (n_features, n_centres, 3))
    schedule.run(_nearest_pass, batch, centres, np.arange(n_centres, dtype=np.uintp), scratch, out)
