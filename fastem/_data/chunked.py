"""The rows of a fit, when they are too many to hold: sums over chunks, and a sample."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import issparse

from fastem._data.arrays import float_type
from fastem._data.dataset import Dataset, Summary
from fastem._data.in_memory import Rows
from fastem._data.missing import rows_of
from fastem._data.sources import Batches, Chunk, Chunks, Reader, Slices, add
from fastem._data.statistics import Census
from fastem._data.validation import check_sample_weight
from fastem._typing import FLOAT64, Array, DType, T

# A smaller memmap is fitted as any array is, which is faster. joblib makes them of its own accord.
_LEAST_MEMMAP_BYTES = 2**26
_SAMPLE_ROWS, _SAMPLE_SIZE = 2**17, 2**23

_SPENT = (
    "X gave different rows when it was read again. EM needs the same in every iteration; give "
    "batches that come only once to partial_fit."
)


def as_chunks(X: Any, weights: Any = None, is_table: bool = True) -> Chunks | None:
    """None for data that is in memory. Unless rows form a table, a list of like arrays is too."""
    if isinstance(X, np.ndarray):
        is_large = isinstance(X, np.memmap) and X.nbytes > _LEAST_MEMMAP_BYTES
        return Slices(X, weights) if is_large else None
    if hasattr(X, "to_delayed"):
        from fastem._data.dask_source import DaskChunks  # Dask is optional

        return DaskChunks(X, weights)
    if type(X).__module__.partition(".")[0] in ("h5py", "zarr") and hasattr(X, "shape"):
        return Slices(X, weights)
    if isinstance(X, list | tuple):
        first = X[0] if X else None
        rows = first[0] if isinstance(first, tuple) and first else first
        is_batch = len(getattr(rows, "shape", ())) == 2
        if is_batch and not is_table:
            is_batch = rows is not first or len({np.shape(each) for each in X}) > 1
        return Batches(X, weights) if is_batch else None
    if (
        hasattr(X, "__array__")
        or issparse(X)
        or isinstance(X, str | bytes | range | memoryview | Mapping)
    ):
        return None
    return Batches(X, weights) if isinstance(X, Iterable) or callable(X) else None


@dataclass(frozen=True)
class Tally:
    n_rows: int
    n_weighted: int
    total_weight: float

    @classmethod
    def of(cls, chunk: Chunk) -> Self:
        if chunk.weights is None:
            return cls(len(chunk.X), len(chunk.X), float(len(chunk.X)))
        return cls(len(chunk.X), int(np.count_nonzero(chunk.weights)), float(chunk.weights.sum()))

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.n_rows + other.n_rows,
            self.n_weighted + other.n_weighted,
            self.total_weight + other.total_weight,
        )


@dataclass(frozen=True)
class _Counted:
    tally: Tally
    value: Any

    def __add__(self, other: Self) -> Self:
        return type(self)(self.tally + other.tally, add(self.value, other.value))


def _counted(function: Callable[[Chunk], Any], chunk: Chunk) -> _Counted:
    tally = Tally.of(chunk)
    return _Counted(tally, function(chunk) if tally.n_weighted else None)


def survey(chunks: Chunks, reader: Reader, function: Callable[[Chunk], T]) -> tuple[Tally, T]:
    """Count the rows, and sum `function` over the chunks that have any weight."""
    found = chunks.sum(functools.partial(_counted, function), reader)
    if found is None:
        raise ValueError("X has no rows.")
    check_sample_weight(found.tally.total_weight / max(1, found.tally.n_weighted), 1)
    return found.tally, found.value


class Sample(NamedTuple):
    X: Array
    weights: Array  # each stands for this much of the whole
    indices: Array


@dataclass(frozen=True)
class Stream:
    """Chunks of any kind of row, counted once."""

    chunks: Chunks
    reader: Reader
    tally: Tally

    def sum(self, function: Callable[[Chunk], T]) -> T:
        found = self.chunks.sum(functools.partial(_counted, function), self.reader)
        if found is None or (found.tally.n_rows, found.tally.n_weighted) != (
            self.tally.n_rows,
            self.tally.n_weighted,
        ):
            raise ValueError(_SPENT)
        return found.value

    def sample(self, least_rows: int, rng: np.random.RandomState) -> Sample:
        """Rows from all over, drawn in proportion to their weights; or all, if they are few."""
        size = max(
            least_rows,
            min(_SAMPLE_ROWS, _SAMPLE_SIZE // max(1, np.prod(self.reader.row_shape, dtype=int))),
        )
        is_few = self.tally.n_rows <= size
        rate, seed = (np.inf, 0) if is_few else (size / self.tally.total_weight, rng.randint(2**31))
        parts = self.sum(functools.partial(_draw, rate, seed))
        return Sample(*map(np.concatenate, zip(*parts, strict=True)))


def _draw(rate: float, seed: int, chunk: Chunk) -> list[Sample]:
    rng, n_rows = np.random.default_rng([seed, chunk.start]), len(chunk.X)
    if rate == np.inf:
        weights = np.ones(n_rows) if chunk.weights is None else chunk.weights
        return [Sample(np.array(chunk.X), weights, chunk.start + np.arange(n_rows))]
    if chunk.weights is None:
        kept = np.sort(rng.choice(n_rows, rng.binomial(n_rows, min(rate, 1)), replace=False))
        weights = np.full(len(kept), max(1 / rate, 1))
    else:
        kept = np.flatnonzero(rng.random(n_rows) < rate * chunk.weights)
        weights = np.maximum(1 / rate, chunk.weights[kept])
    return [Sample(chunk.X[kept], weights, chunk.start + kept)]


def _census(chunk: Chunk) -> Census:
    return Census.of(rows_of(chunk.X, chunk.weights, chunk.has_missing))


@dataclass(frozen=True)
class _OnRows:
    """A function of `Rows`, as a function of chunks. It is sent to workers, so it holds no data."""

    function: Callable[[Rows], Any]
    summary: Summary
    dtype: DType

    def __call__(self, chunk: Chunk) -> Any:
        dtype = np.promote_types(self.dtype, float_type(chunk.X))
        rows = rows_of(chunk.X, chunk.weights, chunk.has_missing, dtype)
        rows.summary, rows.indices = self.summary, slice(chunk.start, chunk.start + len(chunk.X))
        return self.function(rows)


def _over_blocks(
    function: Callable[[Any], Any], view: Callable[[Rows], Iterable[Any]], rows: Rows
) -> Any:
    return add(*map(function, view(rows)))


class StreamedRows(Dataset):
    """A table that is read anew for every pass. Making one reads it once, to check it."""

    def __init__(self, chunks: Chunks, takes_missing: bool) -> None:
        reader = chunks.reader(takes_missing=takes_missing)
        tally, census = survey(chunks, reader, _census)
        if chunks.is_steady and not census.has_missing:
            reader = replace(reader, reads_cells=False)
        self.stream = Stream(chunks, reader, tally)
        self._view: Callable[[Rows], Iterable[Any]] = Rows.passing_blocks
        self.head, self.n_features = chunks.head, len(census.mean)
        self.n_rows, self.n_weighted = tally.n_rows, tally.n_weighted
        self.total_weight = tally.total_weight
        self.dtype, self.has_missing = np.dtype(census.dtype), census.has_missing
        self.is_unseen = census.counts == 0
        self.lightest = census.lightest / self.weight_unit
        self.summary = census.summary()

    def widened(self) -> Self:
        other = copy.copy(self)
        other.dtype = FLOAT64
        return other

    def viewed(self, view: Callable[[Rows], Iterable[Any]]) -> Self:
        """The same rows, of whose chunks a model sees what `view` makes."""
        other = copy.copy(self)
        other._view = view
        return other

    def sum(self, function: Callable[[Rows], T]) -> T:
        return self.stream.sum(_OnRows(function, self.summary, self.dtype))

    def add_up(self, function: Callable[[Any], T]) -> T:
        """The sum of `function` over the blocks that a model is given."""
        return self.sum(functools.partial(_over_blocks, function, self._view))

    def map(self, function: Callable[[Array], Array]) -> Any:
        example = functools.partial(function, self.summary.mean[None].astype(self.dtype))
        return self.stream.chunks.map(function, self.stream.reader, example)

    def sort_by(self, labels: Callable[[Array], Array]) -> None:
        """Rows stay in the order in which they are stored."""

    def sample(self, n_clusters: int, rng: np.random.RandomState) -> Rows:
        X, weights, indices = self.stream.sample(32 * n_clusters, rng)
        if np.count_nonzero(weights) < n_clusters:
            raise ValueError(
                "A few rows hold so much of the weight that no start can be drawn. Give one."
            )
        rows = rows_of(X, weights, self.has_missing, self.dtype)
        rows.summary, rows.indices = self.summary, indices
        return rows
