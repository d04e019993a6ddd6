"""Lloyd's assignment step, which keeps the clusters' means by adding only the rows that move.

Lloyd (1982), "Least squares quantization in PCM".
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fastem._kernels.micro.distance_bounds import BoundsState, measure_within_reach, renew_margins
from fastem._kernels.micro.ranking import rank, rounding_slack
from fastem._kernels.micro.strips import MOVE_WORK
from fastem._kernels.runtime.compiler import inlined, kernel
from fastem._kernels.runtime.processor import REGISTER_BYTES, aligned, strip_rows
from fastem._kernels.runtime.scratch import Room, part_of, vectors
from fastem._kernels.runtime.simd import fma, lane_bits, load, load_part, prefetch, store, total
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array, Buffer

_SUM_LANES = REGISTER_BYTES // 8
# With less than this fraction of its greatest weight, a cluster's mean may be mostly rounding.
DEPLETED = 1e-4


class ClusterSums(NamedTuple):
    """The clusters, as the last pass left them."""

    centres: Array  # (K, D), in the precision of the rows
    drifts: Array  # how far the centres of each margin have just moved, at most
    counts: Array  # (K,)
    peak_counts: Array  # (K,)
    means: Array  # (K, D + 1 in whole registers), with zeros after the features


class PassCounts(NamedTuple):
    inertia: float
    n_moved: int  # rows that changed cluster
    n_measured: int  # pairs of a strip and a centre
    n_empty: int
    is_depleted: bool  # whether any cluster is


class _Work(NamedTuple):
    listed: Buffer  # (K,): the centres that are measured
    distances: Buffer  # (K, lanes)
    ranks: Buffer  # (3, lanes)
    excesses: Buffer  # like a strip's margins
    rows: Buffer  # (lanes, as `ClusterSums.means`): those that move, with ones after the features
    gains: Buffer  # as `ClusterSums.means`: the slab's own would be too near another thread's


@inlined
def _add_row(row: Array, weight: float, origin: Array, sums: Array) -> None:
    for v in range(len(origin) // _SUM_LANES):
        store(sums, v, fma(load_part(row, v) - load_part(origin, v), weight, load_part(sums, v)))


@inlined
def _move_rows(
    strip: Array,
    weights: Array,
    old: Array,
    new: Array,
    clusters: ClusterSums,
    rows: Array,
    gains: Array,
) -> int:
    """Add w (x − mean) to the `gains` of each row's new cluster, and take it from the old's."""
    moved = pending = lane_bits(load(new, 0) != load(old, 0)) & lane_bits(load(weights, 0) > 0)
    while pending:  # all are copied first, since a load just after these stores would stall
        lane = np.uintp(trailing_zeros(pending))
        pending &= pending - 1
        for j in range(clusters.centres.shape[1]):
            rows[lane, j] = strip[j, lane]
    n_moved = 0
    while moved:
        lane = np.uintp(trailing_zeros(moved))
        moved &= moved - 1
        n_moved += 1
        source, target = np.intp(old[lane]), np.uintp(new[lane])
        _add_row(rows[lane], weights[lane], clusters.means[target], gains[target])
        if source >= 0:
            _add_row(rows[lane], -weights[lane], clusters.means[source], gains[source])
    store(old, 0, load(new, 0))
    return n_moved


@inlined
def _prefetch_next(array: Array, s: int) -> None:
    for byte in range(0, array.strides[0], 64):
        prefetch(array, (s + 1) * array.strides[0] + byte)


@kernel
def _lloyd_pass(
    slab: Slab,
    strips: Array,
    weights: Array,
    resets: Array,
    clusters: ClusterSums,
    state: BoundsState,
    scratch: _Work,
    slab_counts: Array,
    gains: Array,
) -> None:
    listed, distances, ranks, excesses, rows, own_gains = part_of(scratch, slab.thread)
    centres, drifts, slack = clusters.centres, clusters.drifts, rounding_slack(clusters.centres)
    own_gains = own_gains[: len(centres)]
    own_gains.fill(0)
    inertia, n_moved, n_measured = 0.0, 0, 0
    for s in range(slab.start, slab.stop):
        _prefetch_next(state.margins, s)
        for array in (weights, state.labels, state.errors):
            _prefetch_next(array, s)
        strip = strips[s]
        for v in range(len(resets)):
            store(state.margins[s], v, load(resets, v))
        best, n_listed = measure_within_reach(strip, centres, drifts, state, s, listed, distances)
        n_kept = renew_margins(listed[:n_listed], distances, best, slack, excesses, state, s)
        rank(strip, centres, listed[:n_kept], distances, ranks)
        store(state.errors, s, best)
        inertia += total(load(weights, s) * best)
        n_measured += n_listed
        n_moved += _move_rows(
            strip, weights[s], state.labels[s], ranks[0], clusters, rows, own_gains
        )
    for v in range(own_gains.size // _SUM_LANES):
        store(gains[slab.number], v, load_part(own_gains, v))
    own_counts = slab_counts[slab.number]
    own_counts[0], own_counts[1], own_counts[2] = inertia, n_moved, n_measured


@kernel
def _move_centres(targets: Array, clusters: ClusterSums, grouping: int, scale: float) -> None:
    """Note how far each centre moves. An empty cluster's sums will be taken about its centre."""
    clusters.drifts.fill(0)
    for k in range(len(targets)):
        square, centre = 0.0, clusters.centres[k]
        for j in range(len(centre)):
            before, centre[j] = np.float64(centre[j]), targets[k, j]
            square += (centre[j] - before) ** 2
            clusters.means[k, j] = clusters.means[k, j] if clusters.counts[k] > 0 else centre[j]
        clusters.drifts[k >> grouping] = max(
            clusters.drifts[k >> grouping], np.sqrt(square) * scale
        )


@kernel
def _enter_gains(gains: Array, slab_counts: Array, clusters: ClusterSums) -> tuple[Any, ...]:
    """Add up the slabs, bring the counts and means up to date, and return the `PassCounts`."""
    for number in range(1, len(gains)):
        for v in range(gains[0].size // _SUM_LANES):
            store(gains[0], v, load_part(gains[0], v) + load_part(gains[number], v))
    counts, peaks, n_empty, is_depleted = clusters.counts, clusters.peak_counts, 0, False
    for k in range(len(counts)):
        counts[k] += gains[0, k, -1]
        peaks[k] = max(peaks[k], counts[k])
        n_empty += counts[k] == 0
        is_depleted |= counts[k] < DEPLETED * peaks[k]
        for j in range(clusters.centres.shape[1] if counts[k] > 0 else 0):
            clusters.means[k, j] += gains[0, k, j] / counts[k]
    inertia = slab_counts[:, 0].sum()
    n_moved = slab_counts[:, 1].sum()
    n_measured = slab_counts[:, 2].sum()
    return inertia, int(n_moved), int(n_measured), n_empty, is_depleted


class LloydPass:
    """The pass over one set of strips for a fixed number of centres, with all that it keeps.

    `reach` (D,) is about how far the rows spread in each feature.
    """

    def __init__(self, strips: Array, weights: Array, n_centres: int, reach: Array) -> None:
        (n_strips, _, lanes), n_features, dtype = strips.shape, len(reach), strips.dtype
        self._strips, self._weights = strips, weights
        # No more margins to a row than it has features, or 8.
        grouping = ((n_centres - 1) // (lanes * max(8, n_features))).bit_length()
        n_groups, n_each = ((n_centres - 1) >> grouping) + 1, strip_rows(np.float32)
        margins = aligned((n_strips, -(-n_groups // n_each), n_each), np.float32)
        self._spent = np.zeros(margins.shape[1:], np.float32)
        self._spent.ravel()[n_groups:] = np.inf  # no such centres
        self.forget_margins()
        labels, errors = np.full(weights.shape, -1, dtype), np.zeros(weights.shape, dtype)
        self.state = BoundsState(labels, errors, margins, grouping, 1 / (float(reach.max()) or 1))

        # Sums fill whole registers, with a last feature of 1 to count the weight.
        width = (n_features // _SUM_LANES + 1) * _SUM_LANES
        self.clusters = ClusterSums(
            np.zeros((n_centres, n_features), dtype),
            np.zeros(self._spent.size, np.float32),
            np.zeros(n_centres),
            np.zeros(n_centres),
            np.zeros((n_centres, width)),
        )
        work = n_strips * lanes * (n_centres * (n_features + 4) // 2 + n_features * MOVE_WORK)
        self._schedule = schedule = Schedule(n_strips, work, 8 * n_centres * width, strips.nbytes)
        rooms = _Work(
            listed=Room((n_centres,), np.uintp),
            distances=vectors(n_centres, dtype=dtype),
            ranks=vectors(3, dtype=dtype),
            excesses=Room((self._spent.size,), np.float32),
            rows=Room((lanes, width)),
            gains=Room((n_centres, width)),
        )
        self._scratch = schedule.scratch(rooms)
        self._scratch.rows[:, :lanes] = 1
        self._gains = aligned((schedule.n_slabs, n_centres, width), np.float64)
        self._tallies = np.empty((schedule.n_slabs, 3))

    def forget_margins(self) -> None:
        """Call this after the rows have changed places."""
        self._resets = self._spent  # which the next pass copies to every strip

    def forget_clusters(self) -> None:
        """Have the next pass sum every cluster afresh."""
        self.state.labels.fill(-1)
        self.clusters.counts.fill(0)
        self.clusters.peak_counts.fill(0)

    def __call__(self, centres: Array) -> PassCounts:
        """Reassign the rows to these centres, (K, D) in float64, and update the clusters."""
        clusters, state, sums = self.clusters, self.state, (self._tallies, self._gains)
        _move_centres(np.ascontiguousarray(centres), clusters, state.grouping, state.scale)
        inputs = self._strips, self._weights, self._resets
        self._schedule.run(_lloyd_pass, *inputs, clusters, state, self._scratch, *sums)
        self._resets = self._spent[:0]
        return PassCounts(*_enter_gains(self._gains, self._tallies, clusters))
