"""Telling what kind of data a user has passed."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import issparse

from fastem._data.block import WEIGHTS
from fastem._data.sources import Batches, Slices, Source, Weighted, is_plain_pair

# A smaller memmap is fitted as any array is, which is faster.
_LEAST_MEMMAP_BYTES = 2**26


def open_source(X: Any, weights: Any = None, is_table: bool = True) -> Source | None:
    """None for data that is in memory. Unless rows form a table, a list of like arrays is too."""
    source = _source_of(X, is_table)
    return source and source.with_extra(WEIGHTS, weights)


def refuse_chunks(X: Any, subject: str) -> None:
    """For what cannot work a chunk at a time. It reads a memmap in place, as it does any array."""
    if not isinstance(X, np.ndarray) and open_source(X) is not None:
        raise ValueError(f"{subject} needs X in memory, as one array or data frame.")


def _source_of(X: Any, is_table: bool) -> Source | None:
    if isinstance(X, np.ndarray):
        is_large = isinstance(X, np.memmap) and X.nbytes > _LEAST_MEMMAP_BYTES
        # joblib makes memmaps of its own accord, out of arrays that did fit in memory.
        is_a_file = is_large and "joblib_memmapping_folder" not in str(getattr(X, "filename", ""))
        return Slices(X) if is_a_file else None
    if isinstance(X, str | os.PathLike):
        raise ValueError(
            f"X is a path, {X!r}, and not rows. Pass numpy.load(X, mmap_mode='r') for a .npy file, "
            "or pyarrow.dataset.dataset(X) for Parquet."
        )
    if nw.dependencies.is_polars_lazyframe(X):
        raise ValueError("X is a LazyFrame. Pass X.collect(), or X.collect_batches to stream it.")
    if type(X).__module__.startswith("pyarrow._dataset") and hasattr(X, "to_batches"):
        return Batches(X.to_batches)
    if hasattr(X, "to_delayed"):
        from fastem._data.dask_source import DaskSource  # Dask is optional

        return DaskSource(X)
    if type(X).__module__.partition(".")[0] in ("h5py", "zarr") and hasattr(X, "shape"):
        return Slices(X)
    if isinstance(X, list | tuple):
        first: Any = X[0] if X else None
        rows = first[0] if isinstance(first, Weighted) or is_plain_pair(first) else first
        is_batch = len(getattr(rows, "shape", ())) == 2
        if is_batch and not is_table:
            is_batch = rows is not first or len({np.shape(each) for each in X}) > 1
        return Batches(X) if is_batch else None
    is_whole = isinstance(X, bytes | range | memoryview | Mapping)
    if is_whole or hasattr(X, "__array__") or issparse(X):
        return None
    return Batches(X) if isinstance(X, Iterable) or callable(X) else None
