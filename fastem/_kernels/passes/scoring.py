"""Scoring under any mixture: reads rows where they lie, and writes only the output asked for."""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastem._kernels.micro.softmax import normalise, softmax
from fastem._kernels.micro.stages import Scorer
from fastem._kernels.micro.strips import (
    MOVE_WORK,
    Strips,
    View,
    as_strips,
    count_strips,
    fetch,
    fetch_rows,
    write_column,
    write_table,
)
from fastem._kernels.runtime.closures import bind
from fastem._kernels.runtime.compiler import Compiled, inlined, specialised
from fastem._kernels.runtime.processor import strip_rows
from fastem._kernels.runtime.scratch import Room, only_wanted, part_of
from fastem._kernels.runtime.simd import any_lane, fill, load, maximum, where
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array, DType, Vector


class Outputs(NamedTuple):
    """What the pass can write. Only one of them has any rows."""

    labels: Array  # (N,): the best component
    evidence: Array  # (N,): the log-sum-exp of the scores
    scores: Array  # (N, K), less the scorer's offset
    responsibilities: Array  # (N, K)

    @classmethod
    def allocate(cls, n_rows: int, n_components: int, dtype: DType, wanted: str = "") -> "Outputs":
        table = Room((n_components,), dtype)
        return only_wanted(cls, (Room((), np.intp), Room((), dtype), table, table), n_rows, wanted)


@inlined
def write_outputs(
    scores: Array, cutoffs: Array, offset: float, live: Array, spare: Array, s: int, out: Outputs
) -> Vector:
    """Write the output for strip `s`. Return a vector that is −∞ where no score is finite."""
    n_components, start, stop = len(cutoffs), s * scores.shape[1], (s + 1) * scores.shape[1]
    if len(out.evidence) + len(out.responsibilities):
        n_live, scale, evidence = softmax(scores, cutoffs, live, None)
        write_column(evidence + offset, spare, out.evidence[start:stop])
        if len(out.responsibilities):
            normalise(scores, n_components, live[:n_live], scale)
            write_table(scores, out.responsibilities[start:stop])
        return evidence
    best, label = fill(scores, -np.inf), fill(scores, 0)
    for k in range(n_components):
        label = where(load(scores, k) > best, k, label)
        best = maximum(load(scores, k), best)
    write_column(label, spare, out.labels[start:stop])
    write_table(scores, out.scores[start:stop])
    return best


@functools.lru_cache(maxsize=128)
def _kernel(read: Compiled, score: Compiled) -> Any:
    def scoring_pass(
        slab: Slab,
        rows: Strips,
        scoring: tuple[Any, Array, float, float],
        out: Outputs,
        flags: Array,
        scratch: tuple[Array, ...],
    ) -> None:
        tables, cutoffs, offset, least = scoring
        spare, scores, live = part_of(scratch, slab.thread)
        favourite = 0
        for s in range(slab.start, slab.stop):
            strip = rows.packed[read(rows, s, 0, slab)]
            favourite = score(strip, tables, favourite, spare, scores, 0, None)
            best = write_outputs(scores, cutoffs, offset, live, spare, s, out)
            if any_lane(best <= least):
                for j in range(rows.unpacked.n_features):  # mark the rows that have NaN with +∞
                    best = where(load(strip, j) == load(strip, j), best, np.inf)
                if any_lane(best <= least):
                    flags[0] = True
                if any_lane(best == np.inf):
                    flags[1] = True

    return specialised(scoring_pass, read, score)


def scoring_pass(
    rows: Array | View, scorer: Scorer, out: Outputs, least: float = -np.inf
) -> tuple[bool, bool]:
    """Fill `out`. Say whether some complete row had no score over `least`, and some had NaN.

    `rows` are a view; or strips, of which all must be complete.
    """
    dtype, n_components = scorer.cutoffs.dtype, len(scorer.cutoffs)
    n_strips, n_moved = count_strips(rows, dtype), rows.n_features if isinstance(rows, View) else 0
    row_work = n_components * (scorer.work + 60) + n_moved * MOVE_WORK
    schedule = Schedule(n_strips, n_strips * strip_rows(dtype) * row_work)
    flags = np.zeros(2, bool)
    worker = _kernel(fetch_rows if scorer.by_row else fetch, scorer.score)
    schedule.run(
        worker,
        as_strips(rows, dtype, schedule, 1, scorer.by_row),
        (scorer.tables, scorer.cutoffs, scorer.offset, least),
        out,
        flags,
        schedule.lasting_scratch(worker, scorer.rooms()),
    )
    return bool(flags[0]), bool(flags[1])


def scoring_closure(scorer: Scorer) -> tuple[Array, Any]:
    """As `mixture_closure`."""
    schedule, dtype = Schedule(1, 0), scorer.cutoffs.dtype
    rows = Slab(0, 0, 0, 0), as_strips(np.empty((0, 0, 0), dtype), dtype, schedule, 1)
    scoring, scratch = (scorer.tables, scorer.cutoffs, 0.0, 0.0), schedule.scratch(scorer.rooms())
    out = Outputs.allocate(0, 0, dtype), np.zeros(2, bool)
    return bind(_kernel(fetch, scorer.score), (*rows, scoring, *out), (scratch,)), scratch
