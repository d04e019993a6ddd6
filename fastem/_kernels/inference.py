"""The scoring pass: reads rows where they lie, and writes only the outputs asked for."""

from typing import NamedTuple

import numpy as np

from fastem._kernels.compiler import kernel
from fastem._kernels.packing import MOVE_WORK, Batch, read_strip, write_column, write_table
from fastem._kernels.processor import strip_rows
from fastem._kernels.scores import TRIANGULAR, Components, score, spare_rows
from fastem._kernels.simd import any_lane, fill, load, maximum, where
from fastem._kernels.softmax import normalise, softmax
from fastem._kernels.threads import Schedule, Slab
from fastem._typing import Array


class Outputs(NamedTuple):
    """What the pass writes. Those with no rows are skipped."""

    labels: Array  # (N,): the best component
    evidence: Array  # (N,): the log-sum-exp of the scores
    scores: Array  # (N, K), less the components' offset
    responsibilities: Array  # (N, K)


@kernel
def _scoring_pass(
    slab: Slab,
    batch: Batch,
    components: Components,
    scratch: tuple[Array, ...],
    outputs: Outputs,
    overflowed: Array,
) -> None:
    strip, spare = scratch[0][slab.thread], scratch[1][slab.thread]
    scores, live = scratch[2][slab.thread], scratch[3][slab.thread]
    n_components, lanes = len(components.means), strip.shape[1]
    favourite = 0
    for start in range(slab.start * lanes, slab.stop * lanes, lanes):
        stop = start + read_strip(batch, start, strip)
        favourite = score(strip, components, favourite, spare, scores, 0)
        best, label = fill(strip, -np.inf), fill(strip, 0)
        for k in range(n_components):
            label = where(load(scores, k) > best, k, label)
            best = maximum(load(scores, k), best)
        if any_lane(best == -np.inf):
            overflowed[0] = True
        write_column(label, spare, outputs.labels[start:stop])
        write_table(scores, outputs.scores[start:stop])
        if len(outputs.evidence) + len(outputs.responsibilities) == 0:
            continue
        n_live, scale, evidence = softmax(scores, components.cutoffs, live)
        write_column(evidence + components.offset, spare, outputs.evidence[start:stop])
        if len(outputs.responsibilities):
            normalise(scores, n_components, live[:n_live], scale)
            write_table(scores, outputs.responsibilities[start:stop])


def scoring_scratch(batch: Batch, components: Components) -> tuple[Schedule, tuple[Array, ...]]:
    """A schedule over the batch's strips, and room for a strip, `score` and `softmax`."""
    dtype, n_components = components.means.dtype, len(components.means)
    lanes = strip_rows(dtype)
    factor_size = components.factors[0].size if components.form == TRIANGULAR else batch.n_features
    row_work = n_components * (factor_size + 60) + batch.n_features * MOVE_WORK
    schedule = Schedule(-(-batch.n_rows // lanes), batch.n_rows * row_work)
    scratch = (
        schedule.scratch((batch.n_features, lanes), dtype),
        schedule.scratch((spare_rows(components), lanes), dtype),
        schedule.scratch((n_components, lanes), dtype),
        schedule.scratch((n_components,), np.uintp),
    )
    return schedule, scratch


def scoring_pass(batch: Batch, components: Components, outputs: Outputs) -> bool:
    """Fill `outputs`, and say whether some row is so remote that none of its scores is finite."""
    schedule, scratch = scoring_scratch(batch, components)
    overflowed = np.zeros(1, bool)
    schedule.run(_scoring_pass, batch, components, scratch, outputs, overflowed)
    return bool(overflowed[0])
