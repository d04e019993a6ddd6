"""Scoring data that is read a block at a time, by scoring each block as an array."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from fastem._data.arrays import float_type, weighted_sum
from fastem._data.chunked import as_chunks, survey
from fastem._data.sources import Chunks, Reader
from fastem._data.validation import check_sample_weight, takes_missing
from fastem._estimators.base import check_names
from fastem._typing import Array


def by_blocks(method: Callable[..., Array]) -> Callable[..., Any]:
    """Let a method with a result for each row take any source. For Dask, the result is lazy."""

    @functools.wraps(method)
    def wrapper(self: Any, X: Any, **options: Any) -> Any:
        chunks = None if isinstance(X, np.ndarray) else as_chunks(X)  # a memmap is read in place
        if chunks is None:
            return method(self, X, **options)
        twin, reader = _for_blocks(self, chunks)
        function = functools.partial(method, twin, **options)
        # One row, which nearly any density can score, tells Dask the result's shape and type.
        example = np.full((1, *reader.row_shape), 0.5, float_type(np.asarray(chunks.head)))
        return chunks.map(function, reader, functools.partial(function, example))

    return wrapper


def weighted_total(
    estimator: Any, values: Callable[[Any, Any], Array], X: Any, sample_weight: ArrayLike | None
) -> tuple[float, float]:
    """The weighted sum of `values(estimator, rows)`, and the sum of the weights."""
    chunks = as_chunks(X, sample_weight)
    if chunks is None:
        found = values(estimator, X)
        weights = check_sample_weight(sample_weight, len(found))
        return weighted_sum(found, weights), len(found) if weights is None else float(weights.sum())
    twin, reader = _for_blocks(estimator, chunks)
    tally, total = survey(
        chunks, reader, lambda chunk: weighted_sum(values(twin, chunk.X), chunk.weights)
    )
    return total, tally.total_weight


def _for_blocks(estimator: Any, chunks: Chunks) -> tuple[Any, Reader]:
    """A copy that expects no names, is light to send and will not change; and its reader."""
    check_is_fitted(estimator)
    check_names(estimator, chunks.head)
    twin = copy.copy(estimator)
    for name in ("feature_names_in_", "labels_", "init_params"):
        vars(twin).pop(name, None)
    return copy.deepcopy(twin), chunks.reader(takes_missing=takes_missing(estimator))
