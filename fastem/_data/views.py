"""Arrays as users hold them, in the precision and form that kernels read."""

from collections.abc import Callable, Iterator

import numpy as np

from fastem._kernels.micro.rows import as_rows, is_stored_by_row
from fastem._kernels.micro.strips import View
from fastem._kernels.passes.packing import copy_rows
from fastem._typing import FLOAT32, FLOAT64, Array, DType

# The numbers in one view. Ctrl-C acts between views, and those that are converted stay in cache.
_VIEW_SIZE, _COPY_SIZE = 2**24, 2**18


def float_type(*arrays: Array) -> DType:
    """float32 if all of the arrays are, and otherwise float64."""
    narrow = all(array.dtype.kind == "f" and array.itemsize == 4 for array in arrays)
    return FLOAT32 if narrow else FLOAT64


def exact_type(X: Array) -> DType:
    """The narrower of the two precisions, if it holds X's numbers exactly."""
    return FLOAT32 if is_short(X) else float_type(X)


def is_short(X: Array) -> bool:
    """Whether its numbers are float16 or bytes, all of which float32 holds exactly."""
    return X.dtype.char in "ebB"


def readable_type(X: Array) -> DType:
    """X's own dtype if Numba can read it, and otherwise float64."""
    return X.dtype if X.dtype.isnative and X.dtype.char not in "eg" else FLOAT64


def views(
    X: Array, dtype: DType, convert: Callable[[Array], Array] | None = None
) -> Iterator[tuple[slice, View]]:
    """X in the form that kernels read: in place if possible, or else converted piece by piece."""
    n_rows, n_features = X.shape
    in_place = convert is None and X.dtype == dtype and X.flags.aligned and X.flags.forc
    # NumPy converts on one thread, and float16 slowly.
    is_quick = not in_place and convert is None and X.size >= _COPY_SIZE and is_short(X)
    is_quick = is_quick and is_stored_by_row(X) and dtype in (FLOAT32, FLOAT64)
    step = max(256, (_VIEW_SIZE if in_place else _COPY_SIZE * (1 + 3 * is_quick)) // n_features)
    for start in range(0, n_rows, step):
        rows = slice(start, min(start + step, n_rows))
        source, offset = X, start
        if is_quick:
            source, offset = copy_rows(as_rows(X[rows]), dtype), 0
        elif not in_place:
            part = convert(X[rows]) if convert else X[rows]
            source, offset = part.astype(dtype, order="K", copy=convert is None), 0
        yield rows, as_view(source, offset, rows.stop - start)


def pieces(X: Array, size: int = 8 * _COPY_SIZE) -> list[slice]:
    """Runs of rows that have about `size` numbers each."""
    step = max(16, size // X.shape[1])
    return [slice(start, start + step) for start in range(0, X.shape[0], step)]


def as_view(X: Array, start: int = 0, n_rows: int | None = None) -> View:
    """Rows of an aligned array in C or Fortran order."""
    steps = (X.shape[1], 1) if X.flags.c_contiguous else (1, len(X))
    values = X.ravel(order="K")[start * steps[0] :]
    values.flags.writeable = False
    return View(values, n_rows or len(X), X.shape[1], *steps)


def in_row_order(X: Array, dtype: DType, convert: Callable[[Array], Array] | None = None) -> Array:
    """X in a form that `as_rows` takes. If that needs a copy, it is in `dtype`."""
    if convert is None and is_stored_by_row(X):
        return X
    found = np.empty(X.shape, dtype)
    for part in pieces(X, _COPY_SIZE // 4):  # in one piece, a transpose would miss the cache
        found[part] = convert(X[part]) if convert else X[part]
    return found


def taken(X: Array, indices: Array) -> Array:
    """X[indices]. For short rows in C order, `take` is several times faster."""
    return X.take(indices, 0) if X.flags.c_contiguous and indices.dtype != bool else X[indices]


def unit_rows(X: Array, dtype: DType) -> Array:
    """A copy in which each row has length 1, unless it is all zeros."""
    return copy_rows(as_rows(in_row_order(X, dtype), is_unit=True), dtype)
