"""The rows of a fit: as the user holds them, and in at most one packed copy."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from fastem._data.arrays import batches, float_type, per_count
from fastem._data.block import Block, Packed
from fastem._data.dataset import Dataset, Summary, check_reach
from fastem._kernels.micro.strips import View
from fastem._kernels.passes import inspection, packing
from fastem._kernels.runtime.processor import aligned, strip_height, strip_rows
from fastem._typing import FLOAT64, Array, DType, T

# With fewer rows, sorting them costs more than pruning saves.
_LEAST_ROWS_TO_SORT = 4096

# Sorting by value is slow, and a start's luck matters most on few rows.
_MOST_ROWS_TO_MERGE, _SORT_KEYS = 500, 8


class Rows(Dataset):
    """A table in memory."""

    indices: slice | Array = slice(None)  # which of the user's rows these are
    _is_distinct = False

    def __init__(self, X: Array, weights: Array | None = None, dtype: DType | None = None) -> None:
        self.X = self.head = X
        self.n_rows, self.n_features = X.shape
        self.dtype = float_type(X) if dtype is None else dtype
        self.n_weighted = len(X) if weights is None else int(np.count_nonzero(weights))
        self.total_weight = float(len(X) if weights is None else weights.sum())
        self.relative_weights: Array | None = None  # if all are equal
        if weights is not None and weights.min() < weights.max():
            # A positive weight must not underflow to zero.
            self.relative_weights = np.maximum(weights / self.weight_unit, 1e-290 * (weights > 0))
        # Packing and `take` give (x − shift) · scale, unless these are empty.
        self._shift = self._scale = np.empty(0)
        self._block: Packed | None = None

    @property
    def weights(self) -> Array:
        relative = np.ones(len(self.X)) if self.relative_weights is None else self.relative_weights
        return relative * self.weight_unit

    @functools.cached_property
    def lightest(self) -> float:  # type: ignore[override]
        weights = self.relative_weights
        return 1.0 if weights is None else float(weights.min(where=weights > 0, initial=1))

    @functools.cached_property
    def summary(self) -> Summary:  # type: ignore[override]
        return self.summarise()[0]

    def summarise(self) -> tuple[Summary, Array]:
        """The summary of these rows alone, and the weight with which each feature was seen."""
        origin = self._origin()
        linear, square, reach, counts = np.zeros((4, self.n_features))
        for rows, batch in batches(self.X, float_type(self.X)):
            sums = inspection.summarise(batch, self._weights_of(rows), origin)
            linear, square, counts = linear + sums[0], square + sums[1], counts + sums[3]
            reach = np.maximum(reach, sums[2])
        check_reach(reach)
        offset, second = per_count(linear, counts), per_count(square, counts)
        mean = np.where(counts > 0, origin + offset, 0)
        summary = Summary(mean, np.maximum(second - offset**2, 0), reach)
        return summary, counts * self.weight_unit

    def _weights_of(self, rows: slice) -> Array:
        return np.empty(0) if self.relative_weights is None else self.relative_weights[rows]

    def _origin(self) -> Array:
        weights = self.relative_weights
        return self.X[0 if weights is None else weights.argmax()].astype(np.float64)

    def sum(self, function: Callable[["Rows"], T]) -> T:
        return function(self)

    def map(self, function: Callable[[Array], Array]) -> Array:
        return function(self.X)

    def sample(self, n_clusters: int, rng: np.random.RandomState) -> Self:
        return self

    def sort_by(self, labels: Callable[[Array], Array]) -> None:
        if self.n_weighted >= _LEAST_ROWS_TO_SORT:
            self.sort(labels(self.X))

    def widened(self) -> Self:
        other = self._unpacked_twin()
        other.dtype = FLOAT64
        return other

    def rescaled(self, units: Array) -> Self:
        """The user's rows centred, with each feature measured in its entry of `units`."""
        mean, variance, reach = self.summary
        other = self._unpacked_twin()
        other._shift, other._scale = mean, 1 / units
        other.summary = Summary(mean * 0, variance / units**2, reach / units)
        return other

    def _unpacked_twin(self) -> Self:
        self._block = None  # the twin will pack, and only one copy may exist
        return copy.copy(self)

    def take(self, indices: Array) -> Array:
        return self._convert(self.X[indices].astype(np.float64))

    def converted_batches(self) -> Iterator[tuple[slice, View]]:
        return batches(self.X, self.dtype, self._convert if len(self._shift) else None)

    def _convert(self, rows: Array) -> Array:
        return (rows - self._shift) * self._scale if len(self._shift) else rows

    def subset(self, indices: Array, weights: Array | None) -> Self:
        """Some rows with new weights, standing in for all: they keep the whole's summary."""
        other = type(self)(self.X[indices], weights, self.dtype)
        other.summary = self.summary
        other._shift, other._scale = self._shift, self._scale
        return other

    def distinct(self, least: int) -> Self:
        """A small table with its rows in order and repeats merged, if that leaves `least` rows.

        A random start from these does not depend on how the same rows were written down.
        """
        if len(self.X) > _MOST_ROWS_TO_MERGE or self._is_distinct:
            return self
        weights = self.weights
        order = np.lexsort(self.X.T[:_SORT_KEYS][::-1])
        order = order[weights[order] > 0]
        X = self.X[order]
        firsts = np.flatnonzero(np.r_[True, (X[1:] != X[:-1]).any(axis=1)])
        if len(firsts) < least:
            return self
        merged = self.subset(order[firsts], np.add.reduceat(weights[order], firsts))
        merged._is_distinct = True
        return merged

    def blocks(self) -> Iterator[Packed]:
        yield self._block or self.pack()

    def rough_centre(self) -> Array:
        """The median of a few rows, which is exact for a constant feature, and takes no pass."""
        some: Any = slice(None, None, 1 + self.n_weighted // 32)
        if self.relative_weights is not None:
            some = np.flatnonzero(self.relative_weights)[some]
        ranked = np.sort(self.X[some].astype(np.float64), axis=0)
        return ranked[len(ranked) // 2]

    def unpacked_blocks(self, centre: Array) -> Iterator[Block]:
        """For a single pass, which would not repay a packed copy."""
        lanes, unit = strip_rows(self.dtype), self.weight_unit
        for rows, batch in batches(self.X, float_type(self.X)):
            relative = None if self.relative_weights is None else self.relative_weights[rows]
            if relative is not None and not relative.all():
                if (kept := relative > 0).any():
                    part = Rows(self.X[rows][kept], relative[kept] * unit, self.dtype)
                    yield from part.unpacked_blocks(centre)
                continue
            weights = aligned((-(-batch.n_rows // lanes), lanes), self.dtype)
            weights[-1] = 0
            weights.ravel()[: batch.n_rows] = 1 if relative is None else relative
            yield Block(batch, weights, unit, unit * weights.sum(dtype=np.float64), centre)

    def passing_blocks(self) -> Iterator[Block]:
        """For one pass, as a part of more rows."""
        blocks = self.blocks() if self.has_missing else self.unpacked_blocks(self.summary.mean)
        return (replace(block, is_most=False) for block in blocks)

    def sort(self, labels: Array) -> None:
        self.pack(labels)

    def pack(self, labels: Array | None = None) -> Packed:
        """Pack the rows over any earlier copy, sorted by `labels` so that strips can be pruned."""
        places = self._places(labels)
        lanes = strip_rows(self.dtype)
        n_strips, spare = -(-self.n_weighted // lanes), -self.n_weighted % lanes
        shape = (n_strips, strip_height(self.n_features), lanes)
        if self._block:
            strips, weights = self._block.strips, self._block.weights
        else:
            strips, weights = aligned(shape, self.dtype), aligned((n_strips, lanes), self.dtype)
        for rows, batch in batches(self.X, float_type(self.X)):
            own = self._weights_of(rows)
            packing.pack(batch, own, places[rows], self._shift, self._scale, strips, weights)
        strips[-1, :, lanes - spare :] = strips[-1, :, :1]
        weights[-1, lanes - spare :] = 0
        totals = self.weight_unit, self.total_weight
        block = Packed(strips, weights, *totals, self.summary.mean, places)
        self._block = block
        return block

    def _places(self, labels: Array | None) -> Array:
        weights = self.relative_weights
        if labels is None:
            if weights is None:
                return np.arange(len(self.X))
            return np.where(weights > 0, np.cumsum(weights > 0) - 1, -1)
        places = np.zeros(len(labels), np.intp) if weights is None else np.where(weights > 0, 0, -1)
        packing.sort_places(labels, places)
        return places
