"""Kernels that move numbers between the user's rows and strips."""

import functools
from typing import NamedTuple

import numpy as np

from fastem._kernels.compiler import inlined, kernel
from fastem._kernels.processor import PARTS, REGISTER_BYTES, strip_height, strip_rows
from fastem._kernels.simd import (
    fill,
    fma,
    gather,
    lanes_in,
    largest,
    load,
    maximum,
    prefetch,
    scatter,
    store,
    total,
    transpose,
    where,
)
from fastem._kernels.threads import Schedule, Slab
from fastem._typing import Array, DType, Vector

# Moving a number to or from a strided place takes about as long as this many multiply-adds.
MOVE_WORK = 20

FINITE, GAP, INFINITE = range(3)  # what `worst_cell` finds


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


@kernel
def _probe(slab: Slab, batch: Batch, flags: Array) -> None:
    """Multiplying by zero finds NaN and infinities, and the largest size tells which."""
    is_by_row = batch.feature_step == 1
    n_runs = 1 if is_by_row else batch.n_features
    length = (slab.stop - slab.start) * (batch.n_features if is_by_row else 1)
    lanes = lanes_in(batch.values)
    probe = size = fill(batch.values, 0)
    for j in range(n_runs):
        run = batch.values[slab.start * batch.row_step + j * batch.feature_step :]
        for s in range(length // lanes + length % lanes):
            is_whole = s < length // lanes
            x = load(run, s) if is_whole else fill(run, run[length - 1 + length // lanes - s])
            probe, size = fma(x, 0, probe), maximum(maximum(x, 0 - x), size)
    flags[slab.number] = INFINITE if largest(size) == np.inf else total(probe) != 0


def worst_cell(batch: Batch) -> int:
    schedule = Schedule(batch.n_rows, batch.n_rows * batch.n_features * MOVE_WORK / 2)
    flags = np.empty(schedule.n_slabs, np.intp)
    schedule.run(_probe, batch, flags)
    return int(flags.max())


PATTERN_BITS = 36  # of a key, below the number of gaps


@kernel
def _find_gaps(slab: Slab, batch: Batch, keys: Array) -> None:
    for row in range(slab.start, slab.stop):
        count = pattern = 0
        for j in range(batch.n_features):
            value = batch.values[np.uintp(row * batch.row_step + j * batch.feature_step)]
            count += value != value
            pattern = 3 * pattern + (value != value)
        keys[row] = (count << PATTERN_BITS) + (pattern & ((1 << PATTERN_BITS) - 1))


def find_gaps(batch: Batch, keys: Array) -> None:
    """Write each row's number of gaps, above a hash of where they are. A clash only costs time."""
    Schedule(batch.n_rows, batch.n_rows * batch.n_features * MOVE_WORK).run(_find_gaps, batch, keys)


@kernel
def _summarise(
    slab: Slab, batch: Batch, weights: Array, origin: Array, scratch: Array, sums: Array
) -> None:
    strip, weight = scratch[slab.thread, 4], scratch[slab.thread, 5, 0]
    linear, square = scratch[slab.thread, 0], scratch[slab.thread, 1]
    reach, counts = scratch[slab.thread, 2], scratch[slab.thread, 3]
    scratch[slab.thread, :4].fill(0)
    lanes = len(weight)
    for start in range(slab.start * lanes, slab.stop * lanes, lanes):
        n_rows = read_strip(batch, start, strip)
        for lane in range(lanes):
            weight[lane] = 0 if lane >= n_rows else weights[start + lane] if len(weights) else 1
        for j in range(batch.n_features):
            error = load(strip, j) - origin[j]
            seen = where(error == error, load(weight, 0), 0)
            error = where(seen > 0, error, 0)
            store(linear, j, fma(seen, error, load(linear, j)))
            store(square, j, fma(seen * error, error, load(square, j)))
            store(reach, j, maximum(maximum(error, 0 - error), load(reach, j)))
            store(counts, j, seen + load(counts, j))
    for kind in range(4):
        for j in range(batch.n_features):
            found = load(scratch[slab.thread, kind], j)
            sums[slab.number, kind, j] = largest(found) if kind == 2 else total(found)


def summarise(batch: Batch, weights: Array, origin: Array) -> tuple[Array, ...]:
    """Per feature, in float64, Σ w e, Σ w e², the largest |e| and Σ w, where e = x − origin.

    Empty `weights` count as ones. NaN, and rows of weight zero, are left out.
    """
    lanes = strip_rows(np.float64)
    schedule = Schedule(-(-batch.n_rows // lanes), batch.n_rows * batch.n_features * MOVE_WORK)
    scratch = schedule.scratch((6, batch.n_features, lanes), np.float64)
    sums = schedule.accumulators(4, batch.n_features)
    schedule.run(_summarise, batch, weights, origin, scratch, sums)
    linear, square, _, counts = sums.sum(axis=0)
    return linear, square, sums[:, 2].max(axis=0), counts
