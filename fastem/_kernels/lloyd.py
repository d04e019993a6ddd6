"""Lloyd's assignment step, with exact pruning.

Each strip remembers a margin for each centre: how much further that centre is, at least, than
the nearest one, for every row of the strip. A margin shrinks by no more than its centre
moved plus the nearest retreated, and a centre is measured again only when that uses it up.
Margins only ever understate, so they are in float32 whatever the precision of the rows.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fastem._kernels.compiler import inlined, kernel
from fastem._kernels.nearest import measure, rank, rounding_slack
from fastem._kernels.packing import MOVE_WORK
from fastem._kernels.processor import REGISTER_BYTES, aligned, strip_rows
from fastem._kernels.simd import (
    fill,
    fma,
    lane_bits,
    lanes_in,
    largest,
    load,
    load_part,
    maximum,
    minimum,
    prefetch,
    smallest,
    sqrt,
    store,
    total,
    where,
)
from fastem._kernels.threads import Schedule, Slab
from fastem._typing import Array, Vector

_SUM_LANES = REGISTER_BYTES // 8
_RANGE = 1e30  # of scaled squares, either side of 1


class Memory(NamedTuple):
    """What one pass leaves for the next."""

    labels: Array  # (strips, lanes), or −1 for a row that is in no cluster's sums yet
    errors: Array  # (strips, lanes): squared distance to the nearest centre
    margins: Array  # (strips, vectors, lanes): 0 for a centre that is some row's nearest
    grouping: int  # centre k shares the margin k >> grouping, which bounds memory for large K
    scale: float  # from distances to margins, which keeps them in float32's range


class Moves(NamedTuple):
    inertia: float
    n_rows: int  # how many changed cluster
    n_measured: int  # pairs of a strip and a centre
    counts: Array  # (K,): the weight that each cluster gained
    first: Array  # (K, D): the Σ w (x − origin) that it gained


@inlined
def _append(bits: int, first: int, grouping: int, n_centres: int, out: Array, length: int) -> int:
    """List the centres of the groups whose bits are set, and return the list's new length."""
    while bits:
        group = first + trailing_zeros(bits)
        bits &= bits - 1
        out[np.uintp(length)] = group << grouping
        length += 1
        if grouping:
            for k in range((group << grouping) + 1, min((group + 1) << grouping, n_centres)):
                out[length] = k
                length += 1
    return length


@inlined
def _measure_within_reach(
    strip: Array, centres: Array, drifts: Array, memory: Memory, s: int, listed: Array, out: Array
) -> tuple[Vector, int]:
    """Measure the centres that were some row's nearest, then those whose margin is now used up.

    Returns each row's least squared distance, and the number of centres `listed`.
    """
    margins, grouping, lanes = memory.margins[s], memory.grouping, lanes_in(drifts)
    # Bits are gathered into whole words, since each loop over them ends in a mispredicted branch.
    each, ahead, n_old = 64 // lanes, strip.size * strip.itemsize, 0
    for first in range(0, len(margins), each):
        was_nearest = 0
        for v in range(min(each, len(margins) - first)):
            was_nearest |= lane_bits(load(margins, first + v) <= 0) << v * lanes
        n_old = _append(was_nearest, first * lanes, grouping, len(centres), listed, n_old)
    best = measure(strip, centres, listed[:n_old], out, ahead)
    retreat = largest(sqrt(best) * (1 + rounding_slack(centres)) - sqrt(load(memory.errors, s)))
    n_listed, retreat = n_old, retreat * memory.scale
    for first in range(0, len(margins), each):
        spent = 0
        for v in range(min(each, len(margins) - first)):
            before = load(margins, first + v)
            after = where(before > 0, maximum(before - load(drifts, first + v) - retreat, 0), 0)
            store(margins, first + v, after)
            spent |= lane_bits(where(before > 0, after, 1) == 0) << v * lanes
        n_listed = _append(spent, first * lanes, grouping, len(centres), listed, n_listed)
    return minimum(measure(strip, centres, listed[n_old:n_listed], out, ahead), best), n_listed


@inlined
def _renew_margins(
    candidates: Array,
    distances: Array,
    best: Vector,
    slack: float,
    gaps: Array,
    memory: Memory,
    s: int,
) -> int:
    """Renew the spent margins. Keep the candidates that could be some row's nearest: how many.

    A row's margin is √(b + g) − √b, where b is its best squared distance and g the gap from that
    to the candidate's. To spare a root for each, gaps are stretched by s = min(√(f / b), most),
    where f is the largest b. The margin is then at least (√(f + most s g) − √f) / most.
    """
    furthest, n_kept, most = largest(best), 0, 1.5
    margins, grouping = memory.margins[s], memory.grouping
    stretch = minimum(sqrt(furthest / best), most) * memory.scale**2
    furthest = furthest * memory.scale**2 + 1 / _RANGE
    offset, tie = 0 - best * stretch, np.float32(2 * slack * furthest)
    for v in range(len(margins)):
        store(gaps, v, fill(gaps, np.inf))
    for index in range(len(candidates)):
        k = candidates[index]
        gap = np.float32(smallest(fma(load(distances, k), stretch, offset)))
        group = k >> np.uintp(grouping)
        gaps[group] = gaps[group] if gaps[group] < gap else gap
        candidates[np.uintp(n_kept)] = k
        n_kept += not gap > tie
    radius = sqrt(fill(gaps, furthest)) * (1 + 4 * slack + 2.0**-21)
    for v in range(len(margins)):
        least = sqrt(fma(minimum(load(gaps, v), _RANGE), most, furthest)) - radius
        renewed = least * (0.99 / most)  # 1% for rounding
        store(margins, v, where(load(margins, v) > 0, load(margins, v), maximum(renewed, 0)))
    return n_kept


@inlined
def _add_row(row: Array, weight: float, origin: Array, sums: Array) -> None:
    for v in range(len(origin) // _SUM_LANES):
        store(sums, v, fma(load_part(row, v) - load_part(origin, v), weight, load_part(sums, v)))


@inlined
def _prefetch_next(array: Array, s: int) -> None:
    for byte in range(0, array.strides[0], 64):
        prefetch(array, (s + 1) * array.strides[0] + byte)


@kernel
def _lloyd_pass(
    slab: Slab,
    strips: Array,
    weights: Array,
    centres: Array,
    drifts: Array,
    origins: Array,
    resets: Array,
    memory: Memory,
    scratch: tuple[Array, ...],
    tallies: Array,
    sums: Array,
) -> None:
    thread, slack = slab.thread, rounding_slack(centres)
    listed, distances, ranks = scratch[0][thread], scratch[1][thread], scratch[2][thread]
    gaps, row, gains = scratch[3][thread], scratch[4][thread], sums[slab.number]
    inertia, n_moved, n_measured = 0.0, 0, 0
    for s in range(slab.start, slab.stop):
        _prefetch_next(memory.margins, s)
        for array in (weights, memory.labels, memory.errors):
            _prefetch_next(array, s)
        strip, labels, margins = strips[s], memory.labels[s], memory.margins[s]
        for v in range(len(resets)):
            store(margins, v, load(resets, v))
        best, n_listed = _measure_within_reach(strip, centres, drifts, memory, s, listed, distances)
        n_kept = _renew_margins(listed[:n_listed], distances, best, slack, gaps, memory, s)
        rank(strip, centres, listed[:n_kept], distances, ranks)
        store(memory.errors, s, best)
        inertia += total(load(weights, s) * best)
        n_measured += n_listed
        moved = lane_bits(load(ranks, 0) != load(labels, 0)) & lane_bits(load(weights, s) > 0)
        while moved:
            lane = np.uintp(trailing_zeros(moved))
            moved &= moved - 1
            n_moved += 1
            for j in range(centres.shape[1]):
                row[j] = strip[j, lane]
            old, new = np.intp(labels[lane]), np.intp(ranks[0, lane])
            _add_row(row, weights[s, lane], origins[new], gains[new])
            if old >= 0:
                _add_row(row, -weights[s, lane], origins[old], gains[old])
        store(labels, 0, load(ranks, 0))
    tally = tallies[slab.number]
    tally[0], tally[1], tally[2] = inertia, n_moved, n_measured


class LloydPass:
    """The pass over one set of strips for a fixed number of centres, with its scratch."""

    def __init__(self, strips: Array, weights: Array, n_centres: int, reach: Array) -> None:
        (n_strips, _, lanes), n_features = strips.shape, len(reach)
        self._strips, self._weights = strips, weights
        # No more margins to a row than it has features, or 8.
        grouping = ((n_centres - 1) // (lanes * max(8, n_features))).bit_length()
        self._group_starts = np.arange(0, n_centres, 1 << grouping)
        n_each = strip_rows(np.float32)
        margins = aligned((n_strips, -(-len(self._group_starts) // n_each), n_each), np.float32)
        self._spent = np.zeros(margins.shape[1:], np.float32)
        self._spent.flat[len(self._group_starts) :] = np.inf  # no such centres
        labels, errors = np.full_like(weights, -1), np.zeros(weights.shape, weights.dtype)
        self.memory = Memory(labels, errors, margins, grouping, 1 / (float(reach.max()) or 1))
        self.forget_margins()
        self._drifts = np.zeros(self._spent.size, np.float32)

        # Sums fill whole registers, with a last feature of 1 to count the weight.
        width = (n_features // _SUM_LANES + 1) * _SUM_LANES
        work = n_strips * lanes * (n_centres * (n_features + 4) // 2 + n_features * MOVE_WORK)
        self._schedule = schedule = Schedule(n_strips, work, 8 * n_centres * width, strips.nbytes)
        self._scratch = (
            schedule.scratch((n_centres,), np.uintp),
            schedule.scratch((n_centres, lanes), strips.dtype),
            schedule.scratch((3, lanes), strips.dtype),
            schedule.scratch((self._spent.size,), np.float32),
            schedule.scratch((width,), np.float64),
        )
        self._scratch[-1].fill(1)
        self._origins = np.zeros((n_centres, width))
        self._sums = aligned((schedule.n_slabs, n_centres, width), np.float64)
        self._tallies = np.empty((schedule.n_slabs, 3))

    def forget_margins(self) -> None:
        """Call this after the rows have changed places."""
        self._resets = self._spent  # which the next pass copies to every strip

    def __call__(self, centres: Array, drifts: Array, origins: Array) -> Moves:
        """Reassign the rows. No centre is further than its drift from where it last was."""
        n_features = centres.shape[1]
        self._drifts[: len(self._group_starts)] = np.maximum.reduceat(drifts, self._group_starts)*self.memory.scale
        self._origins[:, :n_features] = origins
        self._sums.fill(0)
        inputs = self._strips, self._weights, centres, self._drifts, self._origins, self._resets
        self._schedule.run(
            _lloyd_pass, *inputs, self.memory, self._scratch, self._tallies, self._sums
        )
        self._resets = self._spent[:0]
        inertia, n_rows, n_measured = self._tallies.sum(axis=0).tolist()
        sums = self._sums.sum(axis=0)
        return Moves(inertia, int(n_rows), int(n_measured), sums[:, -1], sums[:, :n_features])
