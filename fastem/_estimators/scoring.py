"""Applying a fitted estimator to rows from any source. These functions are methods of each."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastem._data.chunked import scan
from fastem._data.coding import Coding
from fastem._data.opening import open_source
from fastem._data.sources import Reader, Source
from fastem._data.statistics import weighted_sum
from fastem._data.validation import check_sample_weight
from fastem._data.views import float_type
from fastem._estimators import inputs
from fastem._typing import Array, T

Method = Callable[[Any, Any], Array]  # of an estimator and some rows, with a result for each row


class Fitted(Protocol):
    @property
    def _takes_missing(self) -> bool: ...

    def _check_is_fitted(self) -> None: ...

    def _width(self) -> int: ...

    def _coding(self) -> Coding | None: ...

    def _fits_directions(self) -> bool: ...


def checked_table(self: Fitted, X: Any) -> tuple[Array, bool]:
    """X as numbers, and whether it has missing values."""
    self._check_is_fitted()
    coding = None if "_is_given_codes" in vars(self) else self._coding()
    return inputs.table_to_score(self, X, self._width(), self._takes_missing, coding)


def by_chunk(self: Fitted, method: Method, X: Any) -> Any:
    """The results for every row. For Dask, they are lazy."""
    source = None if isinstance(X, np.ndarray) else open_source(X)  # a memmap is read in place
    if source is None:
        return method(self, X)
    twin, reader = _for_chunks(self, source)
    function = functools.partial(method, twin)
    # One row, which nearly any density can score, tells Dask the result's shape and type.
    example = np.full((1, *reader.row_shape), 0.5, float_type(np.asarray(source.head)))
    return source.map(function, reader, functools.partial(function, example))


def weighted_total(
    self: Fitted, method: Method, X: Any, sample_weight: ArrayLike | None
) -> tuple[float, float]:
    """The weighted sum of those results, and the sum of the weights."""
    source = open_source(X, sample_weight)
    if source is None:
        values = method(self, X)
        weights = check_sample_weight(sample_weight, len(values))
        total = len(values) if weights is None else float(weights.sum())
        return weighted_sum(values, weights), total
    twin, reader = _for_chunks(self, source)
    found = scan(source, reader, lambda chunk: weighted_sum(method(twin, chunk.X), chunk.weights))
    return found.value, found.totals.weight


def _for_chunks(self: Fitted, source: Source) -> tuple[Fitted, Reader]:
    """A reader; and a copy that takes what that gives, is light to send and will not change."""
    self._check_is_fitted()
    inputs.check_names(self, source.head)
    twin = without(self, "feature_names_in_", "labels_", "init_params", "running_statistics_")
    vars(twin)["_is_given_codes"] = True
    reader = source.reader(
        takes_missing=self._takes_missing,
        gives_directions=self._fits_directions(),
        coding=self._coding(),
    )
    return copy.deepcopy(twin), reader


def without(estimator: T, *names: str) -> T:
    """A shallow copy that lacks these attributes."""
    twin = copy.copy(estimator)
    for name in names:
        vars(twin).pop(name, None)
    return twin
