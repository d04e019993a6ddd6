"""Telling what kind of data a user has passed."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy.sparse import issparse

from fastem._data.block import WEIGHTS
from fastem._data.sources import Batches, Slices, Source

# A smaller memmap is fitted as any array is, which is faster. joblib makes them of its own accord.
_LEAST_MEMMAP_BYTES = 2**26


def open_source(X: Any, weights: Any = None, is_table: bool = True) -> Source | None:
    """None for data that is in memory. Unless rows form a table, a list of like arrays is too."""
    source = _source_of(X, is_table)
    return source and source.with_extra(WEIGHTS, weights)


def _source_of(X: Any, is_table: bool) -> Source | None:
    if isinstance(X, np.ndarray):
        is_large = isinstance(X, np.memmap) and X.nbytes > _LEAST_MEMMAP_BYTES
        return Slices(X) if is_large else None
    if hasattr(X, "to_delayed"):
        from fastem._data.dask_source import DaskSource  # Dask is optional

        return DaskSource(X)
    if type(X).__module__.partition(".")[0] in ("h5py", "zarr") and hasattr(X, "shape"):
        return Slices(X)
    if isinstance(X, list | tuple):
        first = X[0] if X else None
        rows = first[0] if isinstance(first, tuple) and first else first
        is_batch = len(getattr(rows, "shape", ())) == 2
        if is_batch and not is_table:
            is_batch = rows is not first or len({np.shape(each) for each in X}) > 1
        return Batches(X) if is_batch else None
    is_whole = isinstance(X, str | bytes | range | memoryview | Mapping)
    if is_whole or hasattr(X, "__array__") or issparse(X):
        return None
    return Batches(X) if isinstance(X, Iterable) or callable(X) else None
