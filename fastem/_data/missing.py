"""Rows in which NaN marks a missing value."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np

from fastem._data.arrays import batches, float_type
from fastem._data.block import Packed
from fastem._data.in_memory import Rows
from fastem._kernels.passes import inspection
from fastem._typing import FLOAT64, Array, DType


def pattern_keys(X: Array) -> Array:
    """A number for each row's pattern of gaps: 0 for none, and larger for more."""
    keys = np.empty(len(X), np.int64)
    for rows, batch in batches(X, float_type(X)):
        inspection.find_patterns(batch, keys[rows])
    return keys


def missing_counts(keys: Array) -> Array:
    return keys >> inspection.PATTERN_BITS


def incomplete_parts(X: Array, n_columns: int = 0) -> Iterator[tuple[Array, Array, int]]:
    """The rows with gaps, a few at a time and like with like: indices, rows and the most gaps."""
    keys = pattern_keys(X)
    order = np.flatnonzero(keys)
    order = order[np.argsort(keys[order], kind="stable")]
    step = max(256, 2**20 // max(X.shape[1], n_columns))
    for start in range(0, len(order), step):
        indices = order[start : start + step]
        yield indices, X[indices].astype(np.float64), int(missing_counts(keys[indices[-1]]))


def first_seen(X: Array, weights: Array | None) -> Array:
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


class IncompleteRows(Rows):
    """Complete rows are packed as ever. The rest, in float64, make a block of their own."""

    has_missing = True

    def __init__(self, X: Array, weights: Array | None = None, dtype: DType | None = None) -> None:
        super().__init__(X, weights, dtype)
        self._parts: tuple[Rows | None, Packed | None] | None = None

    def blocks(self) -> Iterator[Packed]:
        complete, incomplete = self._split()
        if complete is not None:
            block = next(complete.blocks())
            yield (
                replace(block, is_most=False)
                if 2 * block.total_weight < self.total_weight
                else block
            )
        if incomplete is not None:
            yield incomplete

    def sort(self, labels: Array) -> None:
        if (complete := self._split()[0]) is not None:
            complete.sort(labels)

    def mean_filled(self) -> Rows:
        """A copy with each gap at its column's mean."""
        self._parts = None  # so that only one copy exists
        return self.completed(
            np.where(np.isnan(self.X), self.summary.mean.astype(self.dtype), self.X)
        )

    def completed(self, X: Array) -> Rows:
        filled = Rows(X, self.weights, self.dtype)
        filled.summary, filled.indices = self.summary, self.indices
        return filled

    def _origin(self) -> Array:
        return first_seen(self.X, self.relative_weights)

    def _unpacked_twin(self) -> Self:
        self._parts = None
        return super()._unpacked_twin()

    @functools.cached_property
    def _keys(self) -> Array:
        return pattern_keys(self.X)

    def _split(self) -> tuple[Rows | None, Packed | None]:
        """Rows with nothing in them are in neither part: they say nothing of the parameters."""
        if self._parts is None:
            counts, incomplete = missing_counts(self._keys), None
            is_used = (counts > 0) & (counts < self.n_features)
            if (rows := self._part(is_used, FLOAT64)) is not None:
                patterns = np.zeros(len(counts), np.int32)
                patterns[is_used] = np.unique(self._keys[is_used], return_inverse=True)[1]
                incomplete = replace(
                    rows.pack(patterns), most_missing=int(counts[is_used].max()), is_most=False
                )
            self._parts = self._part(counts == 0, self.dtype), incomplete
        return self._parts

    def _part(self, is_kept: Array, dtype: DType) -> Rows | None:
        weights = self.weights * is_kept
        if not weights.any():
            return None
        part = Rows(self.X, weights, dtype)
        part.summary = self.summary
        return part


def rows_of(X: Array, weights: Array | None, has_missing: bool, dtype: DType | None = None) -> Rows:
    return (IncompleteRows if has_missing else Rows)(X, weights, dtype)
