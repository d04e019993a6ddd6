"""Copying rows: into strips, in an order of our choosing, or into a table of floats."""

import numpy as np

from fastem._kernels.micro.rows import Rows, padded_width, read_row
from fastem._kernels.micro.strips import MOVE_WORK, View
from fastem._kernels.runtime.compiler import kernel
from fastem._kernels.runtime.scratch import Room
from fastem._kernels.runtime.simd import lanes_in
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array, DType


@kernel
def _pack(
    slab: Slab,
    view: View,
    weights: Array,
    places: Array,
    shift: Array,
    scale: Array,
    out: tuple[Array, Array],
) -> None:
    lanes = np.uintp(lanes_in(out[0]))
    for row in range(slab.start, slab.stop):
        if places[row] < 0:
            continue
        s, lane = np.uintp(places[row]) // lanes, np.uintp(places[row]) % lanes
        strip, out[1][s, lane] = out[0][s], weights[row] if len(weights) else 1
        for j in range(view.n_features):
            value = view.values[np.uintp(row * view.row_step + j * view.feature_step)]
            if len(shift):
                strip[j, lane] = (value - shift[j]) * scale[j]
            else:
                strip[j, lane] = value


def pack(
    view: View, weights: Array, places: Array, shift: Array, scale: Array, *out: Array
) -> None:
    """Put each row and its weight at its place in `out`, unless the place is negative.

    Empty `weights` count as ones. Unless `shift` is empty, a row becomes (row − shift) · scale.
    """
    schedule = Schedule(view.n_rows, view.n_rows * (1 + view.n_features) * MOVE_WORK)
    schedule.run(_pack, view, weights, places, shift, scale, out)


@kernel
def _copy_rows(slab: Slab, rows: Rows, scratch: Array, out: Array) -> None:
    row = scratch[slab.thread, 0]
    for i in range(slab.start, slab.stop):
        read_row(rows, i, row)
        own = out[i]
        for j in range(len(own)):
            own[j] = row[j]


def copy_rows(rows: Rows, dtype: DType) -> Array:
    """The rows as `read_row` gives them."""
    out = np.empty((rows.n_rows, rows.n_features), dtype)
    schedule = Schedule(rows.n_rows, (out.size + 8 * len(out)) * MOVE_WORK / 2)
    scratch = schedule.scratch(Room((1, padded_width(rows.n_features, dtype)), dtype))
    schedule.run(_copy_rows, rows, scratch, out)
    return out


@kernel
def _count_labels(slab: Slab, labels: Array, places: Array, counts: Array) -> None:
    for row in range(np.uintp(slab.start), np.uintp(slab.stop)):
        counts[slab.number, np.uintp(labels[row])] += places[row] >= 0


@kernel
def _assign_places(slab: Slab, labels: Array, places: Array, next_places: Array) -> None:
    for row in range(np.uintp(slab.start), np.uintp(slab.stop)):
        if places[row] >= 0:
            places[row] = next_places[slab.number, np.uintp(labels[row])]
            next_places[slab.number, np.uintp(labels[row])] += 1


def sort_places(labels: Array, places: Array) -> None:
    """A stable counting sort of the rows whose place is not negative."""
    labels, n_labels = labels.astype(np.int32, copy=False), int(labels.max()) + 1
    schedule = Schedule(len(labels), len(labels) * 4 * MOVE_WORK, 8 * n_labels, labels.nbytes)
    n_labels += 32  # that no row has, to keep threads' counts off each other's cache lines
    counts = np.zeros((schedule.n_slabs, n_labels), np.intp)
    schedule.run(_count_labels, labels, places, counts)
    ends = counts.T.cumsum().reshape(n_labels, -1).T
    schedule.run(_assign_places, labels, places, np.subtract(ends, counts, order="C"))


def members(labels: Array, n_labels: int) -> tuple[Array, Array]:
    """The rows' numbers sorted by label, and where each label's run starts and the last ends."""
    places, order = np.zeros((2, len(labels)), np.intp)
    sort_places(labels, places)
    order[places] = np.arange(len(labels))
    return order, np.cumsum(np.r_[0, np.bincount(labels, minlength=n_labels)])
