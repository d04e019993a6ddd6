"""The log density of a mixture of Student-t distributions."""

import numpy as np

from fastem._kernels.micro.scores import DIAGONAL, GaussianTables, score
from fastem._kernels.micro.softmax import softmax
from fastem._kernels.micro.strips import View, read_strip, write_column
from fastem._kernels.passes.scoring import scoring_scratch
from fastem._kernels.runtime.compiler import inlined, kernel
from fastem._kernels.runtime.elementary import log
from fastem._kernels.runtime.simd import fill, load, store, where
from fastem._kernels.runtime.threads import Slab, part_of
from fastem._typing import Array, Vector


@inlined
def _log1p(x: Vector) -> Vector:
    rounded = 1 + x
    return where(x < np.inf, log(rounded) + (x - (rounded - 1)) / rounded, np.inf)


@kernel
def _student_pass(
    slab: Slab,
    view: View,
    distances: GaussianTables,
    terms: Array,
    scratch: tuple[Array, ...],
    out: Array,
) -> None:
    strip, spare, scores, live = part_of(scratch, slab.thread)
    constants, tails, shrink, cutoffs = terms[0], terms[1], terms[2], terms[3]
    lanes = strip.shape[1]
    for start in range(slab.start * lanes, slab.stop * lanes, lanes):
        stop = start + read_strip(view, start, strip)
        if distances.form != DIAGONAL:
            score(strip, distances, 0, spare, scores, 0)
        for k in range(len(tails)):
            logs = fill(strip, 0)
            if distances.form == DIAGONAL:  # each feature has its own precision, and its own tail
                for j in range(view.n_features):
                    y = (load(strip, j) - distances.means[k, j]) * distances.factors[k, 0, j]
                    logs += _log1p(y * y * shrink[k])
            else:
                logs = _log1p(load(scores, k) * -shrink[k])
            store(scores, k, constants[k] - logs * tails[k])
        write_column(softmax(scores, cutoffs, live)[2], spare, out[start:stop])


def student_pass(view: View, distances: GaussianTables, terms: Array, out: Array) -> None:
    """out = logsumexp(constant − tail · Σ log(1 + shrink · d²)), where −d² is a score.

    `terms` is (4, K): the constants, tails, shrinks and softmax cutoffs.
    """
    schedule, scratch = scoring_scratch(view, distances)
    schedule.run(_student_pass, view, distances, terms, scratch, out)
