"""Finding the missing values in a table, where NaN marks them."""

from collections.abc import Iterator

import numpy as np

from fastem._data.views import float_type, taken, views
from fastem._kernels.passes import inspection
from fastem._typing import Array


def pattern_keys(X: Array) -> Array:
    """A number for each row's pattern of missing values: 0 for none, and larger for more."""
    keys = np.empty(len(X), np.int64)
    for rows, view in views(X, float_type(X)):
        inspection.find_patterns(view, keys[rows])
    return keys


def missing_counts(keys: Array) -> Array:
    return keys >> inspection.PATTERN_BITS


def incomplete_parts(
    X: Array, n_outputs: int = 0, least_rows: int = 256
) -> Iterator[tuple[Array, Array, int]]:
    """The incomplete rows, a few at a time and sorted by pattern.

    Yields their indices, a float64 copy of them, and the most values that any of them lacks.
    """
    keys = pattern_keys(X)
    order = np.flatnonzero(keys)
    order = order[np.argsort(keys[order], kind="stable")]
    step = max(least_rows, 2**20 // max(X.shape[1], n_outputs))
    for start in range(0, len(order), step):
        indices = order[start : start + step]
        rows = taken(X, indices).astype(np.float64, copy=False)
        yield indices, rows, int(missing_counts(keys[indices[-1]]))


def first_observed(X: Array, weights: Array | None) -> Array:
    """Each column's first value in a row that has weight, or NaN if it has none."""
    found, start, step = np.full(X.shape[1], np.nan), 0, 64
    while start < len(X) and np.isnan(found).any():
        columns = np.flatnonzero(np.isnan(found))
        part = X[start : start + step, columns].astype(np.float64)
        if weights is not None:
            part[weights[start : start + step] == 0] = np.nan
        found[columns] = part[np.isnan(part).argmin(axis=0), range(len(columns))]
        start, step = start + step, min(2 * step, max(64, 2**20 // len(columns)))
    return found
