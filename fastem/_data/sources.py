"""Data that is read a block at a time: arrays on disk, and sources of batches."""

import contextlib
import copy
import importlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastem._data.validation import as_table, check_cells, check_sample_weight
from fastem._kernels.runtime.threads import serial_kernels
from fastem._typing import Array, T

# Numbers to a chunk: enough that Python's share of the time is small.
_SLICE_SIZE, _LEAST_SIZE = 2**22, 2**20
_MOST_ROWS = 2**20
_PAGE_BYTES = 4096


class Chunk(NamedTuple):
    X: Array
    weights: Array | None
    start: int  # the number of its first row
    has_missing: bool


def column_names(X: Any) -> list[Any] | None:
    names = getattr(X, "column_names", getattr(X, "columns", None))  # Arrow's, or a frame's
    return None if names is None else list(names)


@contextlib.contextmanager
def blaming(where: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In {where}: {error}") from error


@dataclass(frozen=True)
class Reader:
    """Checks each block as it is read, and that it is like the first."""

    row_shape: tuple[int, ...]
    names: list[Any] | None
    is_table: bool = True  # or else rows may be anything, as in `em.fit`
    reads_cells: bool = True
    takes_missing: bool = False

    def __call__(self, X: Any, weights: Any, number: int, start: int) -> Chunk | None:
        """None if the block is empty."""
        if len(X) == 0:
            return None
        with blaming(f"block {number}" + (f", from row {start}" if start >= 0 else "")):
            if self.names is not None and column_names(X) != self.names:
                raise ValueError(f"The columns are {column_names(X)}, not {self.names}.")
            rows = as_table(X) if self.is_table else np.asarray(X)
            if rows.shape[1:] != self.row_shape:
                raise ValueError(
                    f"Rows have {_width(rows.shape[1:])}, not {_width(self.row_shape)}."
                )
            has_missing = (
                self.is_table and self.reads_cells and check_cells(rows, self.takes_missing)
            )
            return Chunk(
                rows, check_sample_weight(weights, len(rows), is_part=True), start, has_missing
            )


def _width(shape: tuple[int, ...]) -> str:
    return f"{shape[0]} features" if len(shape) == 1 else f"shape {shape}"


class Chunks(ABC):
    """Rows, and their weights, that can be read again and again."""

    head: Any  # a few rows or none, with the columns' names if there are any
    is_steady = True  # whether every reading gives the same numbers

    @abstractmethod
    def sum(self, function: Callable[[Chunk], T], reader: Reader) -> T | None:
        """The sum, in a fixed order, of whatever is not None."""

    @abstractmethod
    def map(
        self, function: Callable[[Array], Array], reader: Reader, example: Callable[[], Array]
    ) -> Any:
        """One array of the results for every row. `example` gives such an array, of any length."""

    def reader(self, **options: bool) -> Reader:
        return Reader(np.shape(self.head)[1:], column_names(self.head), **options)


def add(*terms: Any) -> Any:
    """The sum of those that are not None."""
    found = [term for term in terms if term is not None]
    return sum(found[1:], found[0]) if found else None


class _Local(Chunks):
    @abstractmethod
    def _read(self, reader: Reader) -> Iterator[Chunk]: ...

    def sum(self, function: Callable[[Chunk], T], reader: Reader) -> T | None:
        total = None
        with contextlib.closing(_read_ahead(self._read(reader))) as chunks:
            for chunk in chunks:
                total = add(total, function(chunk))
        return total

    def map(
        self, function: Callable[[Array], Array], reader: Reader, example: Callable[[], Array]
    ) -> Array:
        parts = self.sum(lambda chunk: [function(chunk.X)], reader)
        if parts is None:
            raise ValueError("X has no rows.")
        return np.concatenate(parts)


def _read_ahead(chunks: Iterator[Chunk]) -> Any:
    """Yield each chunk while another thread reads the next."""

    def read() -> Chunk | None:
        with serial_kernels():  # the pool is for the pass
            return next(chunks, None)

    with ThreadPoolExecutor(1, "fastem-reader") as pool:
        coming = pool.submit(read)
        while (chunk := coming.result()) is not None:
            coming = pool.submit(read)
            yield chunk


def _sliceable(weights: Any) -> Any:
    is_lazy = hasattr(weights, "shape") and hasattr(weights, "chunks")
    return weights if weights is None or is_lazy else np.asanyarray(weights)


def _part(weights: Any, start: int, stop: int) -> Any:
    return weights[start:stop] if getattr(weights, "shape", ()) else weights


def check_length(weights: Any, n_rows: int) -> None:
    if getattr(weights, "shape", ()) not in ((), (n_rows,)):
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {(n_rows,)}!")


class Slices(_Local):
    """A memmap, or an HDF5 or Zarr array."""

    def __init__(self, X: Any, weights: Any) -> None:
        self._X, self._weights = X, _sliceable(weights)
        self.head = np.empty((0, *X.shape[1:]), X.dtype)
        check_length(self._weights, X.shape[0])
        step = min(_MOST_ROWS, max(1, _SLICE_SIZE // max(1, math.prod(X.shape[1:]))))
        stored = (getattr(X, "chunks", None) or [1])[0]  # so that none is decompressed twice
        self._step = step // stored * stored if stored <= step else min(stored, 4 * step)

    def _read(self, reader: Reader) -> Iterator[Chunk]:
        for number, start in enumerate(range(0, self._X.shape[0], self._step)):
            rows = self._X[start : start + self._step]
            if isinstance(rows, np.memmap):
                rows = np.asarray(rows)
                _touch_pages(rows)
            if chunk := reader(
                rows, _part(self._weights, start, start + self._step), number, start
            ):
                yield chunk


def _touch_pages(rows: Array) -> None:
    """A slice of a memmap reads nothing by itself, but a copy of one number from each page does."""
    rows[
        tuple(slice(None, None, max(1, _PAGE_BYTES // (abs(step) or 1))) for step in rows.strides)
    ].copy()


class Batches(_Local):
    """An iterable of batches, or a function that gives one. Each is rows, or (rows, weights)."""

    is_steady = False

    def __init__(self, source: Iterable[Any] | Callable[[], Iterable[Any]], weights: Any) -> None:
        if isinstance(source, Iterator):
            raise TypeError(
                "X is an iterator, which can be read only once, and EM reads it in every "
                "iteration. Pass the function that makes it, or give each batch to partial_fit."
            )
        self._source, self._weights = source, _sliceable(weights)
        # The first reading goes on from here, so that a one-shot source loses no batch.
        batches, self.head, taken = self._batches(), None, []
        for batch in batches:
            taken.append(batch)
            if len(batch[0]):
                self.head = batch[0]
                break
        self._begun: Iterator[tuple[Any, Any]] | None = itertools.chain(taken, batches)
        if self.head is None:
            raise ValueError("X has no rows.")
        if type(self.head).__name__ == "RecordBatch":  # scikit-learn reads only a table's names
            self.head = importlib.import_module("pyarrow").table(self.head)

    def _batches(self) -> Iterator[tuple[Any, Any]]:
        for batch in self._source if isinstance(self._source, Iterable) else self._source():
            is_pair = isinstance(batch, tuple) and len(batch) == 2
            if is_pair and self._weights is not None:
                raise ValueError("The batches bring their own weights, so leave out sample_weight.")
            yield batch if is_pair else (batch, None)

    def _read(self, reader: Reader) -> Iterator[Chunk]:
        """Small batches are joined. All are copied, since a source may reuse its buffer."""
        start, size, waiting = 0, 0, []
        batches, self._begun = self._begun or self._batches(), None
        for number, (rows, weights) in enumerate(batches):
            given = _part(self._weights, start, start + len(rows)) if weights is None else weights
            if chunk := reader(rows, given, number, start):
                waiting.append(
                    chunk._replace(X=chunk.X.copy("K"), weights=copy.copy(chunk.weights))
                )
                start, size = start + len(rows), size + chunk.X.size
            if size >= _LEAST_SIZE:
                yield _joined(waiting)
                size, waiting = 0, []
        check_length(self._weights, start)
        if waiting:
            yield _joined(waiting)


def _joined(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    weights = None
    if any(chunk.weights is not None for chunk in chunks):
        weights = np.concatenate([np.ones(len(X)) if own is None else own for X, own, *_ in chunks])
    X = np.concatenate([chunk.X for chunk in chunks])
    return Chunk(X, weights, chunks[0].start, any(chunk.has_missing for chunk in chunks))
