"""Micro-kernels that take one row at a time where it lies. A vector's lanes are its features."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastem._kernels.micro.shortlists import listed_at
from fastem._kernels.runtime.codes import load_stored
from fastem._kernels.runtime.compiler import inlined, micro_kernel
from fastem._kernels.runtime.processor import LINE_BYTES, PARTS, REGISTER_BYTES, aligned
from fastem._kernels.runtime.simd import (
    fill,
    fma,
    fold,
    lanes_in,
    load,
    load_part,
    prefetch,
    store,
    total,
)
from fastem._typing import Array

# What rows may be stored as. One compiled kernel reads them all.
STORED_TYPES = tuple(map(np.dtype, ("f4", "f8", "f2", "u1", "i1")))


class Rows(NamedTuple):
    data: Array  # their bytes
    stored_type: int  # its place in `STORED_TYPES`
    n_rows: int
    n_features: int
    row_bytes: int
    is_unit: bool  # whether each stands for its direction, and is read with length 1
    chosen: Array  # the numbers in `data` of the rows that are meant; or empty, for all

    def only(self, chosen: Array) -> "Rows":
        own = self.chosen[chosen] if len(self.chosen) else chosen
        return self._replace(n_rows=len(own), chosen=own)


def is_stored_by_row(X: Array) -> bool:
    return X.dtype in STORED_TYPES and X.flags.c_contiguous


def as_rows(X: Array, is_unit: bool = False) -> Rows:
    """For an array that `is_stored_by_row`."""
    data, kind = X.reshape(-1).view(np.uint8), STORED_TYPES.index(X.dtype)
    data.flags.writeable = False
    n_rows, width = X.shape
    return Rows(data, kind, n_rows, width, width * X.itemsize, is_unit, np.empty(0, np.intp))


def padded_width(n_features: int, dtype: DTypeLike) -> int:
    lanes = REGISTER_BYTES // np.dtype(dtype).itemsize
    return -(-n_features // lanes) * lanes


def padded(points: Array, dtype: DTypeLike) -> Array:
    """A copy whose rows fill whole registers, with zeros after the features."""
    n_points, n_features = points.shape
    found = aligned((n_points, padded_width(n_features, dtype)), dtype)
    found[:, :n_features], found[:, n_features:] = points, 0
    return found


@inlined
def count_registers(row: Array) -> int:
    return int(np.intp(np.uintp(len(row)) // np.uintp(lanes_in(row) // PARTS)))


@inlined
def _number(rows: Rows, i: int) -> int:
    return rows.chosen[np.uintp(i)] if len(rows.chosen) else i


@inlined
def _copy(rows: Rows, stored: Any, i: int, out: Array) -> None:
    lanes, start = lanes_in(out) // PARTS, _number(rows, i) * rows.n_features
    n_whole = rows.n_features // lanes
    for v in range(n_whole):
        store(out, v, load_stored(rows.data, stored, start + v * lanes, None, out))
    n_left = rows.n_features - n_whole * lanes
    if n_left:
        store(out, n_whole, load_stored(rows.data, stored, start + n_whole * lanes, n_left, out))


@micro_kernel
def _copy_short(rows: Rows, i: int, out: Array) -> None:
    if rows.stored_type == 2:
        _copy(rows, np.uint16(0), i, out)
    elif rows.stored_type == 3:
        _copy(rows, np.uint8(0), i, out)
    else:
        _copy(rows, np.int8(0), i, out)


@inlined
def read_row(rows: Rows, i: int, out: Array) -> None:
    """Copy row i to `out`, which is `padded`."""
    if rows.stored_type == 0:
        _copy(rows, np.float32(0), i, out)
    elif rows.stored_type == 1:
        _copy(rows, np.float64(0), i, out)
    else:
        _copy_short(rows, i, out)
    if rows.is_unit:
        _normalise(out)


@inlined
def first_byte(rows: Rows, i: int) -> int:
    """Where row i starts; or the last row, if i is past it."""
    return _number(rows, min(i, rows.n_rows - 1)) * rows.row_bytes


@inlined
def prefetch_later(rows: Rows, listed: Array | None, at: int, stop: int) -> None:
    """Start to fetch a row some way after the one `at` this place, in a list or among them all."""
    later = min(at + (4 if rows.row_bytes > 4 * LINE_BYTES else 16), stop - 1)
    start = first_byte(rows, listed_at(listed, later))
    for byte in range(0, rows.row_bytes, LINE_BYTES):
        prefetch(rows.data, start + byte)


@micro_kernel
def _normalise(row: Array) -> None:
    """A row of zeros stays as it is."""
    square = squared_distance(row, None)
    if not 1e-30 < square < 1e30:  # squares may have left the precision's range
        peak = 0.0
        for j in range(len(row)):
            peak = max(peak, abs(row[j]))
        for j in range(len(row) if peak else 0):
            row[j] /= peak
        square = max(squared_distance(row, None), 1.0)
    for v in range(count_registers(row)):
        store(row, v, load_part(row, v) * (1 / math.sqrt(square)))


@inlined
def squared_distance(row: Array, point: Array | None) -> float:
    """Between two that are `padded`, or from the origin."""
    n_registers, wide = count_registers(row), fill(row, 0)
    for v in range(n_registers // PARTS):  # several registers at once, to hide the sums' latency
        errors = load(row, v)
        if point is not None:
            errors -= load(point, v)
        wide = fma(errors, errors, wide)
    squares = fold(wide)
    for v in range(n_registers // PARTS * PARTS, n_registers):
        error = load_part(row, v)
        if point is not None:
            error -= load_part(point, v)
        squares = fma(error, error, squares)
    return total(squares)


@inlined
def move_towards(point: Array, row: Array, fraction: float) -> None:
    for v in range(count_registers(row)):
        start = load_part(point, v)
        store(point, v, fma(load_part(row, v) - start, fraction, start))
