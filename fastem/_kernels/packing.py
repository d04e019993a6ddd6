"""Kernels that move numbers between the user's rows and strips."""

import functools
from typing import NamedTuple

import numpy as np

from fastem._kernels.compiler import inlined, kernel
from fastem._kernels.processor import PARTS, REGISTER_BYTES, strip_height, strip_rows
from fastem._kernels.simd import (
    gather,
    lanes_in,
    load,
    prefetch,
    scatter,
    store,
    transpose,
)
from fastem._kernels.threads import Schedule, Slab
from fastem._typing import Array, DType, Vector

# Moving a number to or from a strided place takes about as long as this many multiply-adds.
MOVE_WORK = 20


class Batch(NamedTuple):
    """Rows in C or Fortran order, in one form, so that each kernel is compiled once."""

    values: Array  # flat and read-only
    n_rows: int
    n_features: int
    row_step: int
    feature_step: int


@functools.cache
def no_rows(dtype: DType) -> Batch:
    return Batch(np.frombuffer(b"", dtype), 0, 0, 0, 0)


@inlined
def read_strip(batch: Batch, first_row: int, strip: Array) -> int:
    """Transpose rows into strip (D, lanes), and return how many. The last fills spare lanes."""
    lanes, width = lanes_in(strip), lanes_in(strip) // PARTS
    n_rows = min(lanes, batch.n_rows - first_row)
    if n_rows == lanes and batch.feature_step == 1 and batch.n_features >= width:
        for part in range(PARTS):
            start = (first_row + part * width) * batch.row_step
            later = (start + lanes * batch.row_step) * batch.values.itemsize
            for next_feature in range(0, batch.n_features, width):
                j = min(next_feature, batch.n_features - width)  # the last square may overlap
                for line in range(width):  # of the next strip, in the order of memory
                    prefetch(batch.values, later + (j + line) * REGISTER_BYTES)
                transpose(batch.values, start + j, batch.row_step, strip, j * PARTS + part)
        return n_rows
    for j in range(batch.n_features):
        first = first_row * batch.row_step + j * batch.feature_step
        if n_rows < lanes:
            for lane in range(lanes):
                strip[j, lane] = batch.values[first + min(lane, n_rows - 1) * batch.row_step]
        elif batch.row_step == 1:  # as a constant, it makes the gather a plain load
            store(strip, j, gather(batch.values, first, 1, strip))
        else:
            store(strip, j, gather(batch.values, first, batch.row_step, strip))
    return n_rows


class Strips(NamedTuple):
    """The rows of a pass: packed already, or else a batch to be read a tile at a time."""

    packed: Array  # (strips, D or more, lanes); or room for each thread's tile
    batch: Batch
    tile_step: int  # from one thread's tile to the next


def as_strips(rows: Array | Batch, dtype: DType, schedule: Schedule, tile_strips: int) -> Strips:
    if not isinstance(rows, Batch):
        return Strips(rows, no_rows(dtype), 0)
    shape = (tile_strips, strip_height(rows.n_features), strip_rows(dtype))
    tiles = schedule.scratch(shape, dtype)
    return Strips(tiles.reshape(-1, *shape[1:]), rows, tiles.shape[1])


@inlined
def fetch(strips: Strips, s: int, slot: int, slab: Slab) -> int:
    """Where strip `s` is in `strips.packed`. If need be, it is read into a `slot` of the tile."""
    if strips.batch.n_rows == 0:
        return s
    place = slab.thread * strips.tile_step + slot
    read_strip(strips.batch, s * strips.packed.shape[2], strips.packed[place])
    return place


@inlined
def write_column(vector: Vector, buffer: Array, out: Array) -> None:
    """Copy the first lanes to `out`, of any dtype, by way of buffer (1 or more, lanes)."""
    if len(out) == lanes_in(buffer) and out.strides[0] == out.itemsize:
        scatter(out, 0, 1, vector)
        return
    store(buffer, 0, vector)
    for lane in range(len(out)):
        out[lane] = buffer[0, lane]


@inlined
def write_table(table: Array, out: Array) -> None:
    """Transpose table (K, lanes) into out (rows, K)."""
    if len(out) == lanes_in(table) and out.shape[1] < 16:  # short rows would be all loop
        for k in range(out.shape[1]):
            scatter(out, k, out.shape[1], load(table, k))
        return
    for lane in range(len(out)):
        for k in range(out.shape[1]):
            out[lane, k] = table[k, lane]


@kernel
def _pack(
    slab: Slab,
    batch: Batch,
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
        for j in range(batch.n_features):
            value = batch.values[np.uintp(row * batch.row_step + j * batch.feature_step)]
            if len(shift):
                strip[j, lane] = (value - shift[j]) * scale[j]
            else:
                strip[j, lane] = value


def pack(
    batch: Batch, weights: Array, places: Array, shift: Array, scale: Array, *out: Array
) -> None:
    """Put each row and its weight at its place in `out`, unless the place is negative.

    Empty `weights` count as ones. Unless `shift` is empty, a row becomes (row − shift) · scale.
    """
    schedule = Schedule(batch.n_rows, batch.n_rows * (1 + batch.n_features) * MOVE_WORK)
    schedule.run(_pack, batch, weights, places, shift, scale, out)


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
