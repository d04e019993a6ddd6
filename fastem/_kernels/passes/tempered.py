"""The softmax of a table that the user has already scored."""

import numpy as np

from fastem._kernels.micro.softmax import normalise, softmax
from fastem._kernels.micro.strips import (
    MOVE_WORK,
    View,
    count_strips,
    read_strip,
    write_column,
    write_table,
)
from fastem._kernels.runtime.compiler import kernel
from fastem._kernels.runtime.elementary import exp_limit
from fastem._kernels.runtime.scratch import Room, part_of, vectors
from fastem._kernels.runtime.simd import fill, load, maximum, store, where
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array


@kernel
def _tempered_pass(
    slab: Slab,
    table: View,
    temperature: float,
    cutoffs: Array,
    scratch: tuple[Array, Array],
    responsibilities: Array,
    evidence: Array,
) -> None:
    scores, live = part_of(scratch, slab.thread)
    n_components, lanes = table.n_features, scores.shape[1]
    for start in range(slab.start * lanes, slab.stop * lanes, lanes):
        stop = start + read_strip(table, start, scores)
        best = fill(scores, -np.inf)
        for k in range(n_components):
            best = maximum(load(scores, k), best)
        # Only differences from the best are divided, so that no temperature can overflow.
        for k in range(n_components):
            exponent = load(scores, k) - best
            if temperature != 1:
                exponent = where(exponent == 0, exponent, exponent / temperature)
            store(scores, k, exponent)
        n_live, scale, log_mass = softmax(scores, cutoffs, live, None)
        normalise(scores, n_components, live[:n_live], scale)
        write_table(scores, responsibilities[start:stop])
        write_column(best + maximum(log_mass, 0) * temperature, scores, evidence[start:stop])


def tempered_pass(
    table: View, temperature: float, responsibilities: Array, evidence: Array
) -> None:
    """softmax(scores / T) and T logsumexp(scores / T). The table may be its own output."""
    dtype, n_components = table.values.dtype, table.n_features
    schedule = Schedule(count_strips(table, dtype), table.n_rows * n_components * 4 * MOVE_WORK)
    scratch = schedule.scratch(
        (vectors(n_components, dtype=dtype), Room((n_components,), np.uintp))
    )
    cutoffs = np.full(n_components, exp_limit(dtype), dtype)
    schedule.run(_tempered_pass, table, temperature, cutoffs, scratch, responsibilities, evidence)
