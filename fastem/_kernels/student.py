"""The log density of a mixture of Student-t distributions."""

import numpy as np

from fastem._kernels.compiler import inlined, kernel
from fastem._kernels.elementary import log
from fastem._kernels.inference import scoring_scratch
from fastem._kernels.packing import Batch, read_strip, write_column
from fastem._kernels.scores import DIAGONAL, Components, score
from fastem._kernels.simd import fill, load, store, where
from fastem._kernels.softmax import softmax
from fastem._kernels.threads import Slab, thread_part
from fastem._typing import Array, Vector


@inlined
def _log1p(x: Vector) -> Vector:
    rounded = 1 + x
    return where(x < np.inf, log(rounded) + (x - (rounded - 1)) / rounded, np.inf)


@kernel
def _student_pass(
    slab: Slab,
    batch: Batch,
    distances: Components,
    terms: Array,
    scratch: tuple[Array, ...],
    out: Array,
) -> None:
    strip, spare, scores, live = thread_part(scratch, slab.thread)
    constants, tails, shrink, cutoffs = terms[0], terms[1], terms[2], terms[3]
    lanes = strip.shape[1]
    for start in range(slab.start * lanes, slab.stop * lanes, lanes):
        stop = start + read_strip(batch, start, strip)
        if distances.form != DIAGONAL:
            score(strip, distances, 0, spare, scores, 0)
        for k in range(len(tails)):
            logs = fill(strip, 0)
            if distances.form == DIAGONAL:  # each feature has its own precision, and its own tail
                for j in range(batch.n_features):
                    y = (load(strip, j) - distances.means[k, j]) * distances.factors[k, 0, j]
                    logs += _log1p(y * y * shrink[k])
            else:
                logs = _log1p(load(scores, k) * -shrink[k])
            store(scores, k, constants[k] - logs * tails[k])
        write_column(softmax(scores, cutoffs, live)[2], spare, out[start:stop])


def student_pass(batch: Batch, distances: Components, terms: Array, out: Array) -> None:
    """out = logsumexp(constant − tail · Σ log(1 + shrink · d²)), where −d² is a score.

    `terms` is (4, K): the constants, tails, shrinks and softmax cutoffs.
    """
    schedule, scratch = scoring_scratch(batch, distances)
    schedule.run(_student_pass, batch, distances, terms, scratch, out)
