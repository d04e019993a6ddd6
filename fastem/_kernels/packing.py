"""Kernels that move numbers between the user's rows and strips."""

from typing import NamedTuple

import numpy as np

from fastem._kernels.compiler import inlined, kernel, micro_kernel
from fastem._kernels.simd import prefetch, store
from fastem._kernels.threads import Schedule, Slab
from fastem._typing import Array, Vector

# Moving a number to or from a strided place takes about as long as this many multiply-adds.
MOVE_WORK = 20


class Batch(NamedTuple):
    """Rows in C or Fortran order, in one form, so that each kernel is compiled once."""

    values: Array  # flat and read-only
    n_rows: int
    n_features: int
    row_step: int
    feature_step: int


@micro_kernel
def read_strip(batch: Batch, first_row: int, strip: Array) -> int:
    """Transpose rows into strip (D, lanes), and return how many. The last fills spare lanes."""
    lanes = strip.shape[1]
    n_rows = min(lanes, batch.n_rows - first_row)
    for j in range(batch.n_features):
        feature, column = (
            strip[j],
            batch.values[first_row * batch.row_step + j * batch.feature_step :],
        )
        for lane in range(n_rows):
            feature[lane] = column[np.uintp(lane * batch.row_step)]
        for lane in range(n_rows, lanes):
            feature[lane] = feature[n_rows - 1]
    return n_rows


@inlined
def write_column(vector: Vector, buffer: Array, out: Array) -> None:
    """Copy the first lanes to `out`, of any dtype, by way of buffer (1 or more, lanes)."""
    store(buffer, 0, vector)
    for lane in range(len(out)):
        out[lane] = buffer[0, lane]


@micro_kernel
def write_table(table: Array, out: Array) -> None:
    """Transpose table (K, lanes) into out (rows, K)."""
    for lane in range(len(out)):
        for k in range(out.shape[1]):
            out[lane, k] = table[k, lane]


@inlined
def prefetch_next(strips: Array, s: int) -> None:
    """Ask for the strip after s, or as much of it as can be in flight at once."""
    strip_bytes = strips.strides[0]
    for byte in range(0, min(strip_bytes, 8192), 64):
        prefetch(strips, (s + 1) * strip_bytes + byte)


@kernel
def _pack(
    slab: Slab, batch: Batch, places: Array, shift: Array, scale: Array, strips: Array
) -> None:
    lanes = np.uintp(strips.shape[2])
    for row in range(slab.start, slab.stop):
        if places[row] < 0:
            continue
        strip, lane = strips[np.uintp(places[row]) // lanes], np.uintp(places[row]) % lanes
        for j in range(batch.n_features):
            value = batch.values[np.uintp(row * batch.row_step + j * batch.feature_step)]
            strip[j, lane] = (value - shift[j]) * scale[j]


def pack(batch: Batch, places: Array, shift: Array, scale: Array, strips: Array) -> None:
    """Put (row − shift) · scale at each row's place in the strips, unless that is negative."""
    schedule = Schedule(batch.n_rows, batch.n_rows * batch.n_features * MOVE_WORK)
    schedule.run(_pack, batch, places, shift, scale, strips)


@kernel
def sort_places(labels: Array, starts: Array, places: Array) -> None:
    """A stable counting sort of the rows whose place is not negative.

    `starts` is zeroed scratch, one longer than the number of different labels.
    """
    for row in range(len(labels)):
        starts[labels[row] + 1] += places[row] >= 0
    for label in range(1, len(starts)):
        starts[label] += starts[label - 1]
    for row in range(len(labels)):
        if places[row] >= 0:
            places[row] = starts[labels[row]]
            starts[labels[row]] += 1


@kernel
def _summarise(slab: Slab, batch: Batch, weights: Array, origin: Array, sums: Array) -> None:
    first, second, reach = sums[slab.number, 0], sums[slab.number, 1], sums[slab.number, 2]
    for start in range(slab.start, slab.stop, 128):  # rows that stay in cache for all features
        for j in range(batch.n_features):
            column = batch.values[j * batch.feature_step :]
            linear = square = furthest = 0.0
            for row in range(start, min(start + 128, slab.stop)):
                weight = weights[np.uintp(row)] if len(weights) else 1.0
                error = column[np.uintp(row * batch.row_step)] - origin[j] if weight else 0.0
                linear += weight * error
                square += weight * error * error
                furthest = abs(error) if abs(error) > furthest else furthest
            first[j] += linear
            second[j] += square
            reach[j] = max(reach[j], furthest)


def summarise(batch: Batch, weights: Array, origin: Array) -> tuple[Array, Array, Array]:
    """Per feature, Σ w e, Σ w e² and the largest |e|, where e = x − origin.

    Empty `weights` count as ones. Rows of weight zero are left out.
    """
    schedule = Schedule(batch.n_rows, batch.n_rows * batch.n_features * MOVE_WORK)
    sums = schedule.accumulators(3, batch.n_features)
    schedule.run(_summarise, batch, weights, origin, sums)
    return sums[:, 0].sum(axis=0), sums[:, 1].sum(axis=0), sums[:, 2].max(axis=0)
