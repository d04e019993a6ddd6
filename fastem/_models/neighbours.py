"""The centres that are nearest to each row, found by whichever pass suits the sizes."""

import numpy as np

from fastem._data.in_memory import InMemory
from fastem._kernels.passes.nearest import Neighbours, lone_distances, nearest_pass
from fastem._kernels.passes.screening import Nearest, ScreeningPass
from fastem._typing import FLOAT32, FLOAT64, Array, DType

# So few rows leave most of a strip empty, which matters if the centres have this many numbers.
_MOST_LONE_ROWS, _LEAST_LONE_WORK = 6, 2**14
# A screen costs each row as much as measuring it against centres that take this many bytes.
_LEAST_SCREENED_BYTES = 2**16


def is_screened(rows: InMemory, n_centres: int) -> bool:
    return n_centres * rows.n_features * rows.dtype.itemsize >= _LEAST_SCREENED_BYTES


def nearest_few(rows: InMemory, centres: Array, n: int) -> Nearest:
    out, search = Nearest.allocate(rows.n_rows, n, rows.dtype), ScreeningPass(centres, rows.dtype)
    for part, own in rows.parts_by_row():
        search(own, Nearest(*(array[part] for array in out)))
    return out


def neighbours(rows: InMemory, centres: Array, *wanted: str) -> Neighbours:
    """The fields of `Neighbours` that are `wanted`."""
    if "distances" not in wanted and is_screened(rows, len(centres)) and len(centres) > 1:
        labels, errors, _ = nearest_few(rows, centres, 1 + ("runner_up" in wanted))
        runner_up = errors[:, -1].copy() if errors.shape[1] > 1 else errors[:0, 0]
        return Neighbours(labels[:, 0].copy(), errors[:, 0].copy(), runner_up, errors[:0])
    out = Neighbours.allocate(rows.n_rows, len(centres), rows.dtype, *wanted)
    centres = centres.astype(rows.dtype, order="C", copy=False)
    for part, view in rows.views():
        nearest_pass(view, centres, Neighbours(*(array[part] for array in out)))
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
    labels, errors, _ = nearest_few(rows, centres, n)
    if rows.dtype != FLOAT64 and errors.max() == np.inf:
        return measure_nearest(rows.widened(), centres, n)
    # Near ties are ordered in float64, which their rounded squares must not contradict.
    return labels, np.maximum.accumulate(errors, axis=1, out=errors)
