"""Micro-kernels that move numbers between the user's rows and strips."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastem._kernels.runtime.compiler import inlined
from fastem._kernels.runtime.processor import PARTS, REGISTER_BYTES, strip_height, strip_rows
from fastem._kernels.runtime.scratch import Room
from fastem._kernels.runtime.simd import gather, lanes_in, load, prefetch, scatter, store, transpose
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array, DType, Vector

# Moving a number to or from a strided place takes about as long as this many multiply-adds.
MOVE_WORK = 20


class View(NamedTuple):
    """Rows where they lie. C and Fortran order share this one type, and so one compiled kernel."""

    values: Array  # flat and read-only
    n_rows: int
    n_features: int
    row_step: int
    feature_step: int


@functools.cache
def no_rows(dtype: DType) -> View:
    return View(np.frombuffer(b"", dtype), 0, 0, 0, 0)


@inlined
def read_strip(view: View, first_row: int, strip: Array) -> int:
    """Transpose rows into strip (D, lanes), and return how many. The last fills spare lanes."""
    lanes, width = lanes_in(strip), lanes_in(strip) // PARTS
    n_rows = min(lanes, view.n_rows - first_row)
    if n_rows == lanes and view.feature_step == 1 and view.n_features >= width:
        for part in range(PARTS):
            start = (first_row + part * width) * view.row_step
            later = (start + lanes * view.row_step) * view.values.itemsize
            for next_feature in range(0, view.n_features, width):
                j = min(next_feature, view.n_features - width)  # the last square may overlap
                for line in range(width):  # of the next strip, in the order of memory
                    prefetch(view.values, later + (j + line) * REGISTER_BYTES)
                transpose(view.values, start + j, view.row_step, strip, j * PARTS + part)
        return n_rows
    for j in range(view.n_features):
        first = first_row * view.row_step + j * view.feature_step
        if n_rows < lanes:
            for lane in range(lanes):
                strip[j, lane] = view.values[first + min(lane, n_rows - 1) * view.row_step]
        elif view.row_step == 1:  # as a constant, it makes the gather a plain load
            store(strip, j, gather(view.values, first, 1, strip))
        else:
            store(strip, j, gather(view.values, first, view.row_step, strip))
    return n_rows


class Strips(NamedTuple):
    """The rows of a pass: packed already, or else a view to be read a tile at a time."""

    packed: Array  # (strips, D or more, lanes); or room for each thread's tile
    unpacked: View  # with no rows, if they are packed
    tile_step: int  # from one thread's tile to the next


def count_strips(rows: Array | View, dtype: DTypeLike) -> int:
    return -(-rows.n_rows // strip_rows(dtype)) if isinstance(rows, View) else len(rows)


def as_strips(
    rows: Array | View, dtype: DType, schedule: Schedule, tile: int, by_row: bool = False
) -> Strips:
    """For `fetch`, or if `by_row` for `fetch_rows`. A `tile` of strips can be held at once."""
    if not isinstance(rows, View):
        return Strips(rows, no_rows(dtype), 0)
    lanes = strip_rows(dtype)
    shape = (lanes, rows.n_features) if by_row else (strip_height(rows.n_features), lanes)
    tiles = schedule.scratch(Room((tile, *shape), dtype))
    return Strips(tiles.reshape(-1, *shape), rows, tiles.shape[1])


@inlined
def fetch(strips: Strips, s: int, slot: int, slab: Slab) -> int:
    """Where strip `s` is in `strips.packed`. If need be, it is read into a `slot` of the tile."""
    if strips.unpacked.n_rows == 0:
        return s
    place = slab.thread * strips.tile_step + slot
    read_strip(strips.unpacked, s * strips.packed.shape[2], strips.packed[place])
    return place


@inlined
def fetch_rows(strips: Strips, s: int, slot: int, slab: Slab) -> int:
    """`fetch` without the transpose, from a view of any dtype. The last row fills spare lanes."""
    view, place = strips.unpacked, slab.thread * strips.tile_step + slot
    rows = strips.packed[place]
    for lane in range(len(rows)):
        row = rows[lane]
        source = view.values[min(s * len(rows) + lane, view.n_rows - 1) * view.row_step :]
        if view.feature_step == 1:  # apart, so that this loop is vectorised
            for j in range(len(row)):
                row[j] = source[j]
        else:
            for j in range(len(row)):
                row[j] = source[j * view.feature_step]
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
    is_dense = out.strides[1] == out.itemsize and out.strides[0] == out.shape[1] * out.itemsize
    if is_dense and len(out) == lanes_in(table) and out.shape[1] < 16:  # short rows are all loop
        for k in range(out.shape[1]):
            scatter(out, k, out.shape[1], load(table, k))
        return
    for lane in range(len(out)):
        for k in range(out.shape[1]):
            out[lane, k] = table[k, lane]
