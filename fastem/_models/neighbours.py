"""The centres that are nearest to each row, found by whichever pass suits the sizes."""

import operator

import numpy as np

from fastem._data.in_memory import InMemory
from fastem._kernels.micro.rows import is_stored_by_row
from fastem._kernels.passes.nearest import Neighbours, lone_distances, nearest_pass
from fastem._kernels.passes.screening import Nearest, ScreeningPass
from fastem._typing import FLOAT32, FLOAT64, Array, DType

# So few rows leave most of a strip empty, which matters if the centres have this many numbers.
_MOST_LONE_ROWS, _LEAST_LONE_WORK = 6, 2**14
# A screen pays only for so many rows and features, and for centres that take so many bytes.
# Rows that must first be copied need four times as many.
_LEAST_SCREENED = 256, 48, 2**17


def _screen(rows: InMemory, centres: Array, n: int) -> ScreeningPass:
    _, first_piece = next(rows.parts_by_row())
    return ScreeningPass(centres, rows.dtype, first_piece, n)


def _screen_if_quicker(rows: InMemory, centres: Array, n: int) -> ScreeningPass | None:
    """None if measuring every centre would be quicker."""
    n_bytes = centres.size * rows.dtype.itemsize // (1 if is_stored_by_row(rows.X) else 4)
    sizes = rows.n_rows, rows.n_features, n_bytes
    if len(centres) < 2 or any(map(operator.lt, sizes, _LEAST_SCREENED)):
        return None
    screen = _screen(rows, centres, n)
    return None if screen.is_blunt else screen


def _screened(rows: InMemory, screen: ScreeningPass, n: int) -> Nearest:
    out = Nearest.allocate(rows.n_rows, n, rows.dtype)
    for part, own in rows.parts_by_row():
        screen(own, Nearest(*(array[part] for array in out)))
    return out


def neighbours(rows: InMemory, centres: Array, *wanted: str) -> Neighbours:
    """The fields of `Neighbours` that are `wanted`."""
    n = 1 + ("runner_up" in wanted)
    if "distances" in wanted or not (screen := _screen_if_quicker(rows, centres, n)):
        return measure_all(rows, centres, *wanted)
    labels, errors, _ = _screened(rows, screen, n)
    runner_up = errors[:, -1].copy() if n > 1 else errors[:0, 0]
    return Neighbours(labels[:, 0].copy(), errors[:, 0].copy(), runner_up, errors[:0])


def measure_all(rows: InMemory, centres: Array, *wanted: str) -> Neighbours:
    """The same, with no screen."""
    out = Neighbours.allocate(rows.n_rows, len(centres), rows.dtype, *wanted)
    centres = centres.astype(rows.dtype, order="C", copy=False)
    nearest_pass(rows.views(), centres, out)
    return out


def _lone_squares(rows: InMemory, centres: Array) -> Array | None:
    """Squared distances (N, K) in float64, if the rows are too few for any pass."""
    if rows.n_rows > _MOST_LONE_ROWS or centres.size < _LEAST_LONE_WORK:
        return None
    return lone_distances(rows.take(slice(None)), centres)


def _narrowed(values: Array, dtype: DType) -> Array:
    return values.astype(dtype) if values.max() < np.finfo(dtype).max else values


def measure(rows: InMemory, centres: Array, wanted: str) -> Array:
    """One field of `Neighbours`. It is found again in float64 if a square overflowed float32."""
    if (squares := _lone_squares(rows, centres)) is not None:
        if wanted == "labels":
            return squares.argmin(axis=1).astype(np.int32)
        found = squares.min(axis=1) if wanted == "errors" else np.sqrt(squares)
        return _narrowed(found, rows.dtype)
    found = getattr(neighbours(rows, centres, wanted), wanted)
    if rows.dtype == FLOAT32 and wanted != "labels" and found.max() == np.inf:
        return measure(rows.widened(), centres, wanted)
    return found


def measure_nearest(rows: InMemory, centres: Array, n: int) -> tuple[Array, Array]:
    """Likewise, the numbers of the n nearest centres and their squared distances, nearest first."""
    if (squares := _lone_squares(rows, centres)) is not None:
        order = squares.argsort(axis=1, kind="stable")[:, :n]
        return order.astype(np.int32), _narrowed(np.take_along_axis(squares, order, 1), rows.dtype)
    screen = _screen(rows, centres, n)
    labels, errors, _ = _screened(rows, screen, n)
    if rows.dtype != FLOAT64 and errors.max() == np.inf:
        return measure_nearest(rows.widened(), centres, n)
    # Near ties are ordered in float64, which their rounded squares must not contradict.
    return labels, np.maximum.accumulate(errors, axis=1, out=errors)
