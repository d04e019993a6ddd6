"""The E-step of any mixture, fused: read a strip, score it, take the softmax, and accumulate.

No N × K array exists. The family's stages are compiled into the pass, as `stages.py` describes.
"""

import functools
from typing import Any

import numpy as np

from fastem._kernels.micro.shortlists import Shortlists, note_strip
from fastem._kernels.micro.softmax import exponentiate, log_sum_exp, normaliser
from fastem._kernels.micro.stages import Accumulator, RawSums, Scorer
from fastem._kernels.micro.strips import Strips, View, as_strips, fetch, fetch_rows, read_strip
from fastem._kernels.runtime.closures import bind
from fastem._kernels.runtime.compiler import Compiled, micro_kernel, specialised
from fastem._kernels.runtime.scratch import Room, add_slabs, bytes_in, part_of
from fastem._kernels.runtime.simd import any_lane, fill, load, maximum, store, total, where
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array


@micro_kernel
def _read_responsibilities(given: View, s: int, odds: Array, live: Array) -> int:
    read_strip(given, s * odds.shape[1], odds)
    n_live = 0
    for k in range(given.n_features):
        live[n_live] = k
        n_live += any_lane(load(odds, k) > 0)
    return n_live


@functools.lru_cache(maxsize=128)
def _kernel(read: Compiled, score: Compiled, add: Compiled, flush: Compiled, tile: int) -> Any:
    def mixture_pass(
        slab: Slab,
        rows: Strips,
        weights: Array,
        labels: Array,
        given: View | None,
        scoring: tuple[Any, Array, float],
        adding: Any,
        all_sums: tuple[Array, Any],
        scratch: tuple[Any, ...],
        shortlists: Shortlists | None,
    ) -> None:
        tables, cutoffs, offset = scoring
        spare, scores, live, own = part_of(scratch, slab.thread)
        objectives, sums = part_of(all_sums, slab.number)
        strips, favourite, objective = rows.packed, 0, 0.0
        ahead = 0 if rows.unpacked.n_rows else strips.strides[0]
        n_pooled, bests, masses = 0, fill(scores, 0), fill(scores, 1)
        for s in range(slab.start, slab.stop):
            slot = (slab.stop - 1 - s) & (tile - 1)
            place = read(rows, s, slot, slab)
            if given is not None:
                n_live = _read_responsibilities(given, s, scores, live)
                best, mass = fill(scores, 0), fill(scores, 1)
            elif shortlists is not None:
                length = shortlists.lengths[s]
                listed = shortlists.lists[s, :length] if length > 0 else shortlists.everyone
                favourite = score(strips[place], tables, favourite, spare, scores, ahead, listed)
                n_live, best, mass = exponentiate(scores, cutoffs, live, listed)
                note_strip(shortlists, s, scores, live[:n_live], normaliser(mass))
            else:
                if len(labels):
                    for k in range(len(cutoffs)):
                        store(scores, k, where(load(labels, s) == k, fill(scores, 0), -np.inf))
                else:
                    favourite = score(strips[place], tables, favourite, spare, scores, ahead, None)
                n_live, best, mass = exponentiate(scores, cutoffs, live, None)
            weight = load(weights, s)
            # Logarithms are slow, so a run of strips with the same weights takes only one: that of
            # the product of their masses.
            n_pooled, bests, masses = n_pooled + 1, bests + best, masses * maximum(mass, 1)
            if slot == 0 or any_lane(load(weights, s + 1) != weight) or any_lane(masses > 1e28):
                objective += total(weight * log_sum_exp(bests, masses))
                objective += n_pooled * offset * total(weight)
                n_pooled, bests, masses = 0, fill(scores, 0), fill(scores, 1)
            scale = weight * normaliser(mass)
            add(strips, place, scores, live[:n_live], scale, spare, adding, own, sums)
            if slot == 0:
                flush(strips, adding, own, sums)
        objectives[0] = objective

    return specialised(mixture_pass, read, score, add, flush, constants=tile)


def mixture_pass(
    rows: Array | View,
    weights: Array,
    scorer: Scorer,
    accumulator: Accumulator,
    given: Array | View | None = None,
    shortlists: Shortlists | None = None,
) -> RawSums:
    """Sum the accumulator's statistics, weighted by each component's responsibilities.

    `rows` are strips (strips, D, lanes), or a view to read them from, and `weights` are
    (strips, lanes). The responsibilities come from the scores unless they are `given`: as labels
    that are laid out like the weights, or as a table (N, K) in the order of the strips.
    """
    (n_strips, lanes), dtype, n_components = weights.shape, weights.dtype, len(scorer.cutoffs)
    n_features = rows.n_features if isinstance(rows, View) else rows.shape[1]
    work = n_strips * lanes * n_components * (scorer.work + accumulator.work + 60)
    schedule = Schedule(n_strips, work, bytes_in(accumulator.sums), weights.nbytes * n_features)
    worker, scratch = _prepare(scorer, accumulator)
    sums = schedule.accumulators((Room((1,)), accumulator.sums))
    schedule.run(
        worker,
        as_strips(rows, dtype, schedule, accumulator.tile, scorer.by_row),
        weights,
        given if isinstance(given, np.ndarray) else weights[:0],
        given if isinstance(given, View) else None,
        (scorer.tables, scorer.cutoffs, scorer.offset),
        accumulator.tables,
        sums,
        schedule.lasting_scratch(worker, scratch),
        shortlists,
    )
    objective, totals = add_slabs(sums)
    return accumulator.collect(float(objective[0]), totals)


def mixture_closure(scorer: Scorer, accumulator: Accumulator) -> tuple[Array, Any]:
    """The pass for compiled code to call with all but its scratch; and that, which must be kept."""
    (worker, rooms), schedule = _prepare(scorer, accumulator), Schedule(1, 0)
    weights, scratch = np.empty((0, 0), scorer.cutoffs.dtype), schedule.scratch(rooms)
    rows = Slab(0, 0, 0, 0), as_strips(weights[None], weights.dtype, schedule, 1), weights
    scoring = weights, None, (scorer.tables, scorer.cutoffs, scorer.offset)
    adding = accumulator.tables, schedule.accumulators((Room((1,)), accumulator.sums))
    return bind(worker, (*rows, *scoring, *adding), (scratch, None)), scratch


def _prepare(scorer: Scorer, accumulator: Accumulator) -> tuple[Any, tuple[Any, ...]]:
    """The kernel, and the rooms for its scratch."""
    read = fetch_rows if scorer.by_row else fetch
    worker = _kernel(read, scorer.score, accumulator.add, accumulator.flush, accumulator.tile)
    return worker, (*scorer.rooms(), accumulator.scratch)
