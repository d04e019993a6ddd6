"""Hard assignment: the softmax at temperature zero."""

from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.ranking import measure, rank
from fastem._kernels.micro.strips import MOVE_WORK, View, read_strip, write_column, write_table
from fastem._kernels.runtime.compiler import kernel
from fastem._kernels.runtime.processor import strip_rows
from fastem._kernels.runtime.simd import load, sqrt, store
from fastem._kernels.runtime.threads import Schedule, Slab, part_of
from fastem._typing import Array


class Neighbours(NamedTuple):
    """What `nearest_pass` writes. Those with no rows are skipped."""

    labels: Array  # (N,)
    errors: Array  # (N,): squared distance to the nearest centre
    runner_up: Array  # (N,): squared distance to the next nearest
    distances: Array  # (N, K), not squared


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
    (n_centres, n_features), lanes = centres.shape, strip_rows(centres.dtype)
    row_work = n_centres * (n_features + 4) + (n_features + out.distances[:1].size) * MOVE_WORK
    schedule = Schedule(-(-view.n_rows // lanes), view.n_rows * row_work)
    scratch = tuple(schedule.scratch((n, lanes), centres.dtype) for n in (n_features, n_centres, 3))
    schedule.run(_nearest_pass, view, centres, np.arange(n_centres, dtype=np.uintp), scratch, out)
