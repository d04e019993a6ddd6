"""Rows so few that Python would take longer than the passes, held for a compiled fit."""

from typing import NamedTuple

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._kernels.micro.strips import Strips, View
from fastem._kernels.runtime.processor import strip_rows
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable
from fastem._kernels.runtime.threads import Slab
from fastem._kernels.runtime.vectors import aligned_zeros
from fastem._policy import POLICY
from fastem._typing import Array

LANES = strip_rows(np.float64)
_NOTHING = np.empty(0)
_STEP_WORK = 3e5  # multiply-adds that take as long as the rest of an iteration


def are_few(data: Dataset, row_work: float, n_passes: float = 1) -> bool:
    """Whether passes that take this many multiply-adds a row should run in a compiled loop."""
    work = max(data.n_weighted, LANES) * row_work
    run_work = (work + _STEP_WORK) * n_passes
    is_short = work <= POLICY.small_pass_work and run_work <= POLICY.small_run_work
    return is_short and isinstance(data, InMemory) and not data.is_parted


def as_arrays(rows: Dataset) -> tuple[Array, Array]:
    """Copies of the rows that have weight and of their weights, as routines take them."""
    assert isinstance(rows, InMemory)
    used = slice(None) if rows.n_weighted == rows.n_rows else rows.weights > 0
    return rows.take(used), rows.weights[used].astype(np.float64)


@by_reference
class Packed(NamedTuple):
    """Rows in float64 strips, in their own order. The last one fills the spare lanes."""

    strips: Array  # (strips, D, lanes)
    weights: Array  # (strips, lanes)
    n_rows: int

    @jitable
    def whole(self) -> tuple[Slab, Strips]:
        """The first two arguments of a pass over all of them."""
        return Slab(0, 0, len(self.strips), 0), Strips(self.strips, View(_NOTHING, 0, 0, 0, 0), 0)


@jitable
def packed(X: Array, weights: Array) -> Packed:
    strips = aligned_zeros((-(-len(X) // LANES), X.shape[1], LANES))
    for s in range(len(strips)):
        for lane in range(LANES):
            for j in range(X.shape[1]):
                strips[s, j, lane] = X[min(s * LANES + lane, len(X) - 1), j]
    return Packed(strips, in_lanes(weights), len(X))


@jitable
def in_lanes(values: Array) -> Array:
    """A value for each row, laid out like the strips, and then zeros."""
    found = aligned_zeros((-(-len(values) // LANES), LANES))
    for i in range(len(values)):
        found[i // LANES, i % LANES] = values[i]
    return found
