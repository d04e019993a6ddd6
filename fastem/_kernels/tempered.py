"""The softmax of a table that the user has already scored."""

import numpy as np

from fastem._kernels.compiler import kernel
from fastem._kernels.elementary import exp_limit
from fastem._kernels.packing import MOVE_WORK, Batch, read_strip, write_column, write_table
from fastem._kernels.processor import strip_rows
from fastem._kernels.simd import fill, load, maximum, store, where
from fastem._kernels.softmax import normalise, softmax
from fastem._kernels.threads import Schedule, Slab, thread_part
from fastem._typing import Array


@kernel
def _tempered_pass(
    slab: Slab,
    table: Batch,
    temperature: float,
    cutoffs: Array,
    scratch: tuple[Array, Array],
    responsibilities: Array,
    evidence: Array,
) -> None:
    scores, live = thread_part(scratch, slab.thread)
    n_components, lanes = table.n_features, scores.shape[1]
    for start in range(slab.start * lanes, slab.stop * lanes, lanes):
        stop = start + read_strip(table, start, scores)
        best = fill(scores, -np.inf)
        for k in range(n_components):
            best = maximum(load(scores, k), best)
        # Only gaps are divided, so that no temperature can overflow the best score.
        for k in range(n_components):
            gap = load(scores, k) - best
            if temperature != 1:
                gap = where(gap == 0, gap, gap / temperature)
            store(scores, k, gap)
        n_live, scale, log_mass = softmax(scores, cutoffs, live)
        normalise(scores, n_components, live[:n_live], scale)
        write_table(scores, responsibilities[start:stop])
        write_column(best + maximum(log_mass, 0) * temperature, scores, evidence[start:stop])


def tempered_pass(
    table: Batch, temperature: float, responsibilities: Array, evidence: Array
) -> None:
    """softmax(scores / T) and T logsumexp(scores / T). The table may be its own output."""
    dtype, n_components = table.values.dtype, table.n_features
    lanes = strip_rows(dtype)
    schedule = Schedule(-(-table.n_rows // lanes), table.n_rows * n_components * 4 * MOVE_WORK)
    scratch = (
        schedule.scratch((n_components, lanes), dtype),
        schedule.scratch((n_components,), np.uintp),
    )
    cutoffs = np.full(n_components, exp_limit(dtype), dtype)
    schedule.run(_tempered_pass, table, temperature, cutoffs, scratch, responsibilities, evidence)
