"""Exact pruning for k-means: which centres a strip need not be measured against.

Each strip remembers a margin for each centre: how much further that centre is, at least, than
the nearest one, for every row of the strip. A margin shrinks by no more than its centre
moved plus the nearest retreated, and a centre is measured again only when that uses it up.
Margins only ever understate, so they are in float32 whatever the precision of the rows.

These are the bounds of Elkan (2003), "Using the triangle inequality to accelerate k-means". Keeping
one for a whole strip, in place of one for each row, is fastem's own.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fastem._kernels.micro.ranking import measure, rounding_slack
from fastem._kernels.runtime.compiler import inlined
from fastem._kernels.runtime.simd import (
    fill,
    fma,
    lane_bits,
    lanes_in,
    largest,
    load,
    maximum,
    minimum,
    smallest,
    sqrt,
    store,
    where,
)
from fastem._typing import Array, Vector

_RANGE = 1e30  # of scaled squares, either side of 1
_SLACK = 2.0**-18  # for the margins' own rounding


class BoundsState(NamedTuple):
    """What one pass leaves for the next."""

    labels: Array  # (strips, lanes), or −1 for a row that is in no cluster's sums yet
    errors: Array  # (strips, lanes): squared distance to the nearest centre
    margins: Array  # (strips, vectors, lanes): 0 for a centre that is some row's nearest
    grouping: int  # centre k shares the margin k >> grouping, which bounds memory for large K
    scale: float  # from distances to margins, which keeps them in float32's range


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
def measure_within_reach(
    strip: Array,
    centres: Array,
    drifts: Array,
    state: BoundsState,
    s: int,
    listed: Array,
    out: Array,
) -> tuple[Vector, int]:
    """Measure the centres that were some row's nearest, then those whose margin is now used up.

    Returns each row's least squared distance, and the number of centres `listed`.
    """
    margins, grouping, lanes = state.margins[s], state.grouping, lanes_in(drifts)
    # Bits are gathered into whole words, since each loop over them ends in a mispredicted branch.
    each, ahead, n_old = 64 // lanes, strip.size * strip.itemsize, 0
    for first in range(0, len(margins), each):
        was_nearest = 0
        for v in range(min(each, len(margins) - first)):
            was_nearest |= lane_bits(load(margins, first + v) <= 0) << v * lanes
        n_old = _append(was_nearest, first * lanes, grouping, len(centres), listed, n_old)
    best = measure(strip, centres, listed[:n_old], out, ahead)
    retreat = largest(sqrt(best) * (1 + rounding_slack(centres)) - sqrt(load(state.errors, s)))
    # The cap spends every margin but the infinite ones that pad the last vector.
    retreat = retreat * state.scale if retreat * state.scale < _RANGE else _RANGE
    n_listed = n_old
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
def renew_margins(
    candidates: Array,
    distances: Array,
    best: Vector,
    slack: float,
    excesses: Array,
    state: BoundsState,
    s: int,
) -> int:
    """Renew the spent margins. Keep the candidates that could be some row's nearest: how many.

    A row's margin is √(b + g) − √b, where b is its best squared distance and g the excess of the
    candidate's over that. To spare a root for each, g is stretched by s = min(√(f / b), most),
    where f is the largest b. The margin is then at least (√(f + most s g) − √f) / most.
    """
    furthest, n_kept, most = largest(best), 0, 1.5
    margins, grouping = state.margins[s], state.grouping
    stretch = minimum(sqrt(furthest / best), most) * state.scale**2
    furthest = furthest * state.scale**2 + 1 / _RANGE
    offset, tie = 0 - best * stretch, np.float32(2 * slack * furthest)
    for v in range(len(margins)):
        store(excesses, v, fill(excesses, np.inf))
    for index in range(len(candidates)):
        k = candidates[index]
        excess = np.float32(smallest(fma(load(distances, k), stretch, offset)))
        group = k >> np.uintp(grouping)
        excesses[group] = excesses[group] if excesses[group] < excess else excess
        candidates[np.uintp(n_kept)] = k
        n_kept += not excess > tie
    radius = sqrt(fill(excesses, furthest)) * (1 + 4 * slack + _SLACK)
    for v in range(len(margins)):
        least = sqrt(fma(minimum(load(excesses, v), _RANGE), most, furthest)) - radius
        renewed = least * (0.99 / most)  # 1% for rounding
        store(margins, v, where(load(margins, v) > 0, load(margins, v), maximum(renewed, 0)))
    return n_kept
