"""Hard assignment: the softmax at temperature zero."""

import functools
from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.ranking import measure, rank
from fastem._kernels.micro.strips import (
    MOVE_WORK,
    View,
    count_strips,
    read_strip,
    write_column,
    write_table,
)
from fastem._kernels.runtime.compiler import kernel
from fastem._kernels.runtime.scratch import Room, only_wanted, part_of, vectors
from fastem._kernels.runtime.simd import load, sqrt, store
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array, DType


class Neighbours(NamedTuple):
    """What `nearest_pass` writes. Those with no rows are skipped."""

    labels: Array  # (N,)
    errors: Array  # (N,): squared distance to the nearest centre
    runner_up: Array  # (N,): squared distance to the next nearest
    distances: Array  # (N, K), not squared

    @classmethod
    def allocate(cls, n_rows: int, n_centres: int, dtype: DType, *wanted: str) -> "Neighbours":
        rows = Room((), np.int32), Room((), dtype), Room((), dtype), Room((n_centres,), dtype)
        return only_wanted(cls, rows, n_rows, *wanted)


@kernel
def _nearest_pass(
    slab: Slab,
    view: View,
    centres: Array,
    everyone: Array,
    scratch: tuple[Array, Array, Array],
    out: Neighbours,
) -> None:
    strip, table, ranks = part_of(scratch, slab.thread)
    lanes = strip.shape[1]
    for start in range(slab.start * lanes, slab.stop * lanes, lanes):
        stop = start + read_strip(view, start, strip)
        measure(strip, centres, everyone, table, 0)
        rank(strip, centres, everyone, table, ranks)
        write_column(load(ranks, 0), strip, out.labels[start:stop])
        write_column(load(ranks, 1), strip, out.errors[start:stop])
        write_column(load(ranks, 2), strip, out.runner_up[start:stop])
        if len(out.distances):
            for k in range(len(centres)):
                store(table, k, sqrt(load(table, k)))
            write_table(table, out.distances[start:stop])


def nearest_pass(view: View, centres: Array, out: Neighbours) -> None:
    """Measure rows, where they lie, against every centre."""
    n_centres, n_features = centres.shape
    row_work = n_centres * (n_features + 4) + (n_features + out.distances[:1].size) * MOVE_WORK
    schedule = Schedule(count_strips(view, centres.dtype), view.n_rows * row_work)
    scratch = schedule.scratch(
        [vectors(n, dtype=centres.dtype) for n in (n_features, n_centres, 3)]
    )
    schedule.run(_nearest_pass, view, centres, np.arange(n_centres, dtype=np.uintp), scratch, out)


@functools.partial(kernel, fastmath={"reassoc", "contract"})  # so that the sum is vectorised
def _lone_distances(rows: Array, centres: Array, out: Array) -> None:
    for k in range(len(centres)):
        for i in range(len(rows)):
            total = 0.0
            for j in range(centres.shape[1]):
                error = rows[i, j] - centres[k, j]
                total += error * error
            out[i, k] = total


def lone_distances(rows: Array, centres: Array) -> Array:
    """Squared distances (N, K) for a few float64 rows. Here a vector's lanes are features."""
    out = np.empty((len(rows), len(centres)))
    _lone_distances(rows, centres, out)
    return out
