"""The rows of a fit: as the user holds them, and in at most one packed copy."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastem._kernels import packing
from fastem._kernels.mixture import RawMoments, mixture_pass
from fastem._kernels.moments import PRODUCTS
from fastem._kernels.packing import Batch
from fastem._kernels.processor import aligned, strip_height, strip_rows
from fastem._typing import Array, DType, T

# Numbers to a batch. Ctrl-C acts between batches; those that need converting stay in cache.
_VIEW_SIZE, _COPY_SIZE = 2**24, 2**18

# With fewer rows, sorting them costs more than pruning saves.
_LEAST_ROWS_TO_SORT = 4096

# Sorting by value is slow, and a start's luck matters most on few rows.
_MOST_ROWS_TO_MERGE, _SORT_KEYS = 500, 8

# Spreads whose squares, and the reciprocals of those, are far from overflow.
_SPREAD_RANGE = {np.dtype(np.float32): (1e-10, 1e10), np.dtype(np.float64): (1e-140, 1e140)}


def float_type(*arrays: Array) -> DType:
    """float32 if all of the arrays are, and otherwise float64."""
    narrow = all(array.dtype.kind == "f" and array.itemsize == 4 for array in arrays)
    return np.dtype(np.float32 if narrow else np.float64)


def weighted_sum(values: Array, weights: Array | None) -> float:
    """In float64. A row of weight zero adds nothing, even if its value is infinite."""
    if weights is not None:
        values = np.where(weights > 0, values, 0) * weights
    return float(values.sum(dtype=np.float64))


def batches(
    X: Array, dtype: DType, convert: Callable[[Array], Array] | None = None
) -> Iterator[tuple[slice, Batch]]:
    """X in the form that kernels read: in place if possible, or else converted piece by piece."""
    n_rows, n_features = X.shape
    in_place = convert is None and X.dtype == dtype and X.flags.aligned and X.flags.forc
    step = max(256, (_VIEW_SIZE if in_place else _COPY_SIZE) // n_features)
    for start in range(0, n_rows, step):
        rows = slice(start, min(start + step, n_rows))
        source, offset = X, start
        if not in_place:
            source, offset = (convert(X[rows]) if convert else X[rows]).astype(dtype, order="K"), 0
        yield rows, as_batch(source, offset, rows.stop - start)


def as_batch(X: Array, start: int = 0, n_rows: int | None = None) -> Batch:
    """Rows of an aligned array of floats in C or Fortran order."""
    steps = (X.shape[1], 1) if X.flags.c_contiguous else (1, len(X))
    values = X.ravel(order="K")[start * steps[0] :]
    values.flags.writeable = False
    return Batch(values, n_rows or len(X), X.shape[1], *steps)


class Summary(NamedTuple):
    """Weighted statistics of each feature. The variance of a constant one is exactly 0."""

    mean: Array
    variance: Array
    reach: Array  # the furthest that any row lies from the first


@dataclass(frozen=True)
class Block:
    """Rows as a pass takes them. None has weight zero, but for those that pad the last strip."""

    strips: Array | Batch  # (strips, D or more, lanes), or rows to be read where they lie
    weights: Array  # (strips, lanes), in units of `weight_unit`
    weight_unit: float  # the mean weight, so that any scale of weights suits float32
    total_weight: float
    centre: Array  # (D,): some point in the midst of the data
    _: KW_ONLY
    most_gaps: int = 0  # in any one row
    is_most: bool = True  # whether the block holds most of the data

    @property
    def dtype(self) -> DType:
        return self.weights.dtype

    @functools.cached_property
    def whole_moments(self) -> RawMoments:
        """The moments of all rows as one component, about the centre rounded to their dtype."""
        origin = self.centre[None].astype(self.dtype)
        return mixture_pass(
            self.strips, self.weights, np.zeros_like(self.weights), origin, PRODUCTS
        )


@dataclass(frozen=True)
class Packed(Block):
    """A copy of the rows in strips, in any order."""

    strips: Array
    places: Array  # (N,): where each of the user's rows went, or −1

    def lay_out(self, values: Array) -> Array:
        """One value for each of the user's rows, arranged like the weights."""
        n_places = self.weights.size
        flat = aligned((n_places + 1,), self.weights.dtype)
        flat[n_places - self.weights.shape[1] :] = 0
        flat[self.places] = values  # rows left out land in the spare last place
        return flat[:n_places].reshape(self.weights.shape)

    def in_user_order(self, values: Array) -> Array:
        """The inverse of `lay_out`. Rows that were left out get an arbitrary row's value."""
        return values.ravel()[self.places]

    def rows_at(self, places: Array) -> Array:
        strip, lane = np.divmod(places, self.strips.shape[2])
        return self.strips[strip, : len(self.centre), lane].astype(np.float64)


class Dataset(ABC):
    """A validated table, its weights, and the precision in which it is worked on."""

    head: Any  # anything with its columns
    n_rows: int
    n_features: int
    n_weighted: int  # rows of positive weight
    total_weight: float
    lightest: float  # the least positive weight, in units of `weight_unit`
    dtype: DType
    summary: Summary
    has_gaps = False

    @abstractmethod
    def widened(self) -> Self:
        """The same rows, to be worked on in float64."""

    @abstractmethod
    def sum(self, function: Callable[["Rows"], T]) -> T:
        """The sum of `function` over parts that are in memory, and have the whole's summary."""

    @abstractmethod
    def map(self, function: Callable[[Array], Array]) -> Any:
        """The results for every row, which are lazy if the rows are."""

    @abstractmethod
    def sample(self, n_clusters: int, rng: np.random.RandomState) -> "Rows":
        """Rows in memory from which to start."""

    @abstractmethod
    def sort_by(self, labels: Callable[[Array], Array]) -> None:
        """Put rows with the same label together, if that would let passes skip enough."""

    @property
    def weight_unit(self) -> float:
        return self.total_weight / self.n_weighted

    def describe_count(self) -> str:
        left_out = "" if self.n_weighted == self.n_rows else " (not counting rows of weight zero)"
        return f"{self.n_weighted}{left_out}"

    def in_safe_precision(self) -> Self:
        """These rows, in float64 if their squares or weights would not fit in float32."""
        is_extreme = _outside_range(self.summary.reach, self.dtype).any() or self.lightest < 1e-15
        return self.widened() if is_extreme else self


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
            sums = packing.summarise(batch, self._weights_of(rows), origin)
            linear, square, counts = linear + sums[0], square + sums[1], counts + sums[3]
            reach = np.maximum(reach, sums[2])
        check_reach(reach)
        offset, second = (each / np.where(counts > 0, counts, 1) for each in (linear, square))
        summary = Summary(np.nan_to_num(origin) + offset, np.maximum(second - offset**2, 0), reach)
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
        other.dtype = np.dtype(np.float64)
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

    def converted_batches(self) -> Iterator[tuple[slice, Batch]]:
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
        return np.median(self.X[some].astype(np.float64), axis=0)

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
        blocks = self.blocks() if self.has_gaps else self.unpacked_blocks(self.summary.mean)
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


def check_reach(reach: Array) -> Array:
    if (outside := _outside_range(reach, np.dtype(np.float64))).any():
        column = outside.argmax()
        raise ValueError(
            f"Column {column} of X spans {reach[column]:.1e}, which is too large or too small "
            "to be squared in float64. Rescale it."
        )
    return reach


def _outside_range(reach: Array, dtype: DType) -> Array:
    low, high = _SPREAD_RANGE[dtype]
    return (reach > high) | ((reach > 0) & (reach < low))
