"""The scoring pass: reads rows where they lie, and writes only the outputs asked for."""

from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.scores import TRIANGULAR, GaussianTables, score, spare_rows
from fastem._kernels.micro.softmax import normalise, softmax
from fastem._kernels.micro.strips import MOVE_WORK, View, read_strip, write_column, write_table
from fastem._kernels.runtime.compiler import inlined, kernel
from fastem._kernels.runtime.processor import strip_rows
from fastem._kernels.runtime.simd import any_lane, fill, load, maximum, where
from fastem._kernels.runtime.threads import Schedule, Slab, part_of
from fastem._typing import Array, DType, Vector


class Outputs(NamedTuple):
    """What the pass can write. Only one of them has any rows."""

    labels: Array  # (N,): the best component
    evidence: Array  # (N,): the log-sum-exp of the scores
    scores: Array  # (N, K), less the components' offset
    responsibilities: Array  # (N, K)

    @classmethod
    def room(cls, n_rows: int, n_components: int, dtype: DType, wanted: str = "") -> "Outputs":
        length = dict.fromkeys(cls._fields, 0) | {wanted: n_rows}
        return cls(
            np.empty(length["labels"], np.intp),
            np.empty(length["evidence"], dtype),
            np.empty((length["scores"], n_components), dtype),
            np.empty((length["responsibilities"], n_components), dtype),
        )


@inlined
def write_outputs(
    scores: Array,
    components: GaussianTables,
    live: Array,
    spare: Array,
    start: int,
    outputs: Outputs,
) -> Vector:
    """Write one strip's one kind of output. Return what is −∞ for a row with no finite score."""
    n_components, stop = len(components.means), start + scores.shape[1]
    if len(outputs.evidence) + len(outputs.responsibilities):
        n_live, scale, evidence = softmax(scores, components.cutoffs, live)
        write_column(evidence + components.offset, spare, outputs.evidence[start:stop])
        if len(outputs.responsibilities):
            normalise(scores, n_components, live[:n_live], scale)
            write_table(scores, outputs.responsibilities[start:stop])
        return evidence
    best, label = fill(scores, -np.inf), fill(scores, 0)
    for k in range(n_components):
        label = where(load(scores, k) > best, k, label)
        best = maximum(load(scores, k), best)
    write_column(label, spare, outputs.labels[start:stop])
    write_table(scores, outputs.scores[start:stop])
    return best


@kernel
def _scoring_pass(
    slab: Slab,
    view: View,
    components: GaussianTables,
    scratch: tuple[Array, ...],
    outputs: Outputs,
    flags: Array,
) -> None:
    strip, spare, scores, live = part_of(scratch, slab.thread)
    favourite, lanes = 0, strip.shape[1]
    for start in range(slab.start * lanes, slab.stop * lanes, lanes):
        read_strip(view, start, strip)
        favourite = score(strip, components, favourite, spare, scores, 0)
        best = write_outputs(scores, components, live, spare, start, outputs)
        if any_lane(best == -np.inf):
            for j in range(view.n_features):
                best = where(load(strip, j) == load(strip, j), best, np.inf)
            if any_lane(best == -np.inf):
                flags[0] = True
            if any_lane(best == np.inf):
                flags[1] = True


def scoring_scratch(view: View, components: GaussianTables) -> tuple[Schedule, tuple[Array, ...]]:
    """A schedule over the batch's strips, and room for a strip, `score` and `softmax`."""
    dtype, n_components = components.means.dtype, len(components.means)
    lanes = strip_rows(dtype)
    factor_size = components.factors[0].size if components.form == TRIANGULAR else view.n_features
    row_work = n_components * (factor_size + 60) + view.n_features * MOVE_WORK
    schedule = Schedule(-(-view.n_rows // lanes), view.n_rows * row_work)
    scratch = (
        schedule.scratch((view.n_features, lanes), dtype),
        schedule.scratch((spare_rows(components), lanes), dtype),
        schedule.scratch((n_components, lanes), dtype),
        schedule.scratch((n_components,), np.uintp),
    )
    return schedule, scratch


def scoring_pass(view: View, components: GaussianTables, outputs: Outputs) -> tuple[bool, bool]:
    """Fill `outputs`. Say whether some row has no finite score for being remote, and for a gap."""
    schedule, scratch = scoring_scratch(view, components)
    flags = np.zeros(2, bool)
    schedule.run(_scoring_pass, view, components, scratch, outputs, flags)
    return bool(flags[0]), bool(flags[1])
