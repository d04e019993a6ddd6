"""Data that is read a chunk at a time: arrays on disk, and sources of batches."""

import contextlib
import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastem._data.block import KNOWN, WEIGHTS
from fastem._data.cells import Cells
from fastem._data.coding import Coding
from fastem._data.frames import arrow_batch_as_table, column_names
from fastem._data.in_memory import InMemory
from fastem._data.statistics import add
from fastem._data.validation import as_table, check_cells, check_known_labels, check_sample_weight
from fastem._data.views import float_type
from fastem._kernels.runtime.threads import serial_kernels
from fastem._typing import Array, T

# The numbers in a chunk: enough that Python takes only a small part of the time.
_SLICE_SIZE, _LEAST_SIZE = 2**22, 2**19
_MOST_ROWS = 2**20
_PAGE_BYTES = 4096


class Weighted(NamedTuple):
    """One batch of a source that is read in batches: its `rows`, and their sample `weights`."""

    rows: Any
    weights: Any


@dataclass(frozen=True)
class Reader:
    """Checks each chunk as it is read, and that it is like the first."""

    row_shape: tuple[int, ...]
    names: list[Any] | None
    is_table: bool = True  # or else rows may be anything, as in `em.fit`
    checks_cells: bool = True
    takes_missing: bool = False
    gives_directions: bool = False  # in place of the rows
    n_labels: int = 0  # the components that known labels may name. With none, those are dropped.
    coding: Coding | None = None  # by which columns of any kind become numbers

    def __call__(
        self, X: Any, extras: Mapping[str, Any], number: int, first_row: int
    ) -> InMemory | None:
        """None if the chunk is empty. A negative `first_row` is one that is not known."""
        if len(X) == 0:
            return None
        try:
            if self.names is not None and column_names(X) != self.names:
                raise ValueError(f"The columns are {column_names(X)}, not {self.names}.")
            return self._checked(X, extras, first_row)
        except ValueError as error:
            where = f", from row {first_row}" if first_row >= 0 else ""
            raise ValueError(f"In chunk {number}{where}: {error}") from error

    def _checked(self, X: Any, extras: Mapping[str, Any], first_row: int) -> InMemory:
        X = self.coding.table(Cells(X)) if self.coding else X
        rows = as_table(X) if self.is_table else np.asarray(X)
        if rows.shape[1:] != self.row_shape:
            raise ValueError(f"Rows have {_width(rows.shape[1:])}, not {_width(self.row_shape)}.")
        has_missing = self.is_table and self.checks_cells and check_cells(rows, self.takes_missing)
        columns: dict[str, Any] = dict(extras)
        if WEIGHTS in columns:
            columns[WEIGHTS] = check_sample_weight(columns[WEIGHTS], len(rows), is_part=True)
        if (known := columns.pop(KNOWN, None)) is not None and self.n_labels:
            columns[KNOWN] = check_known_labels(known, self.n_labels, len(rows))
        found = InMemory(rows, columns, first_row, dtype=float_type(rows), has_missing=has_missing)
        found = found.with_coding(self.coding)
        return found.directions() if self.gives_directions else found


def _width(shape: tuple[int, ...]) -> str:
    return f"{shape[0]} features" if len(shape) == 1 else f"shape {shape}"


class Source(ABC):
    """Rows, and their extras, that can be read again and again."""

    head: Any  # a few rows or none, with the columns' names if there are any
    is_repeatable = True  # whether every reading is sure to give the same numbers
    _extras: Mapping[str, Any] = {}

    @abstractmethod
    def reduce(self, function: Callable[[InMemory], T], reader: Reader) -> T | None:
        """The sum over the chunks, in a fixed order, of the results that are not None."""

    @abstractmethod
    def map(
        self, function: Callable[[Array], Array], reader: Reader, example: Callable[[], Array]
    ) -> Any:
        """One array of the results for every row. `example` gives such an array, of any length."""

    @abstractmethod
    def _divisible(self, name: str, values: Any) -> Any:
        """An extra, in a form from which each chunk's part can be taken."""

    def with_extra(self, name: str, values: Any) -> Self:
        """With one value for each row, or one for all. None adds nothing."""
        if values is None:
            return self
        other = copy.copy(self)
        other._extras = {**self._extras, name: self._divisible(name, values)}
        return other

    def gathered(self, labels: Any, n_values: int) -> Any:
        """What `map` gave, in a form that an estimator can keep."""
        return labels

    def reader(self, **options: Any) -> Reader:
        return Reader(np.shape(self.head)[1:], column_names(self.head), **options)


def check_length(name: str, values: Any, n_rows: int) -> None:
    if values.shape not in ((), (n_rows,)):
        raise ValueError(f"{name}.shape == {values.shape}, expected {(n_rows,)}!")


def joined(chunks: list[InMemory]) -> InMemory:
    """One chunk of all their rows. Only weights may be given for some of them and not others."""
    if len(chunks) == 1:
        return chunks[0]
    extras = {
        name: np.concatenate(
            [each.weights if name == WEIGHTS else each.extras[name] for each in chunks]
        )
        for name in {name for chunk in chunks for name in chunk.extras}
    }
    X = np.concatenate([each.X for each in chunks])
    has_missing = any(each.has_missing for each in chunks)
    return InMemory(X, extras, chunks[0].first_row, dtype=float_type(X), has_missing=has_missing)


class _Local(Source):
    """A source that this process reads from beginning to end."""

    @abstractmethod
    def _read(self, reader: Reader) -> Generator[InMemory, None, None]: ...

    def reduce(self, function: Callable[[InMemory], T], reader: Reader) -> T | None:
        total = None
        with contextlib.closing(self._read(reader)) as chunks:
            for chunk in chunks:
                total = add(total, function(chunk))
        return total

    def map(
        self, function: Callable[[Array], Array], reader: Reader, example: Callable[[], Array]
    ) -> Array:
        parts = self.reduce(lambda chunk: [function(chunk.X)], reader)
        if parts is None:
            raise ValueError("X has no rows.")
        return np.concatenate(parts)

    def _divisible(self, name: str, values: Any) -> Any:
        is_on_disk = hasattr(values, "shape") and hasattr(values, "chunks")
        return values if is_on_disk else np.asanyarray(values)

    def _extras_of(self, start: int, stop: int) -> dict[str, Any]:
        return {
            name: each[start:stop] if each.shape else each for name, each in self._extras.items()
        }

    def _check_lengths(self, n_rows: int) -> None:
        for name, values in self._extras.items():
            check_length(name, values, n_rows)


def _read_ahead(chunks: Iterator[InMemory]) -> Generator[InMemory, None, None]:
    """Yield each chunk while another thread reads the next."""

    def read() -> InMemory | None:
        with serial_kernels():  # the pool is for the pass
            return next(chunks, None)

    with ThreadPoolExecutor(1, "fastem-reader") as pool:
        coming = pool.submit(read)
        while (chunk := coming.result()) is not None:
            coming = pool.submit(read)
            yield chunk


class Slices(_Local):
    """A memmap, or an HDF5 or Zarr array."""

    def __init__(self, X: Any) -> None:
        self._X, self.head = X, np.empty((0, *X.shape[1:]), X.dtype)
        step = min(_MOST_ROWS, max(1, _SLICE_SIZE // max(1, math.prod(X.shape[1:]))))
        # Slices follow the file's own chunks, so that none of those is decompressed twice.
        stored = (getattr(X, "chunks", None) or [1])[0]
        self._step = step // stored * stored if stored <= step else min(stored, 4 * step)

    def _read(self, reader: Reader) -> Generator[InMemory, None, None]:
        return _read_ahead(self._slices(reader))

    def _slices(self, reader: Reader) -> Iterator[InMemory]:
        self._check_lengths(self._X.shape[0])
        for number, start in enumerate(range(0, self._X.shape[0], self._step)):
            rows = self._X[start : start + self._step]
            if isinstance(rows, np.memmap):
                rows = np.asarray(rows)
                _touch_pages(rows)
            if chunk := reader(rows, self._extras_of(start, start + self._step), number, start):
                yield chunk


def _touch_pages(rows: Array) -> None:
    """A slice of a memmap reads nothing by itself, but a copy of one number from each page does."""
    steps = (max(1, _PAGE_BYTES // (abs(stride) or 1)) for stride in rows.strides)
    rows[tuple(slice(None, None, step) for step in steps)].copy()


def is_plain_pair(batch: Any) -> bool:
    """Data loaders give rows and labels as a tuple, or as a list."""
    if isinstance(batch, Weighted) or not isinstance(batch, tuple | list) or len(batch) != 2:
        return False
    return isinstance(batch, tuple) or len({getattr(part, "ndim", 0) for part in batch}) > 1


class Batches(_Local):
    """An iterable of batches, or a function that gives one. Each is rows, or is `Weighted`.

    It is the user's code, so it runs on the user's thread, and never during a pass.
    """

    is_repeatable = False

    def __init__(self, source: Iterable[Any] | Callable[[], Iterable[Any]]) -> None:
        if isinstance(source, Iterator):
            raise TypeError(
                "X is an iterator, which can be read only once, and EM reads it in every "
                "iteration. Pass the function that makes it, or give each batch to partial_fit."
            )
        self._source = source
        batches, taken = self._batches(), []
        for rows, weights in batches:
            taken.append((rows, weights))
            if len(rows):
                self.head = rows
                break
        else:
            raise ValueError("X has no rows.")
        # The first reading goes on from here, so that a source that can be read once loses nothing.
        self._begun = [itertools.chain(taken, batches)]

    def _batches(self) -> Iterator[tuple[Any, Any]]:
        for batch in self._source if isinstance(self._source, Iterable) else self._source():
            if is_plain_pair(batch):
                raise ValueError(
                    "A batch is a pair, whose second part could be labels or weights. Give the "
                    "rows alone, or fastem.Weighted(rows, weights)."
                )
            rows, weights = batch if isinstance(batch, Weighted) else (batch, None)
            yield arrow_batch_as_table(rows), weights

    def _read(self, reader: Reader) -> Generator[InMemory, None, None]:
        """Small batches of a table are joined, after a copy: a source may reuse its buffer."""
        start, size, waiting = 0, 0, []
        batches = self._begun.pop() if self._begun else self._batches()
        for number, (rows, weights) in enumerate(batches):
            extras = self._extras_of(start, start + len(rows))
            if weights is not None and WEIGHTS in extras:
                raise ValueError("The batches bring their own weights, so leave out sample_weight.")
            extras |= {} if weights is None else {WEIGHTS: weights}
            if chunk := reader(rows, extras, number, start):
                start, size = start + len(rows), size + chunk.X.size
                # Rows that are used before the next batch is asked for need no copy.
                X = chunk.X if reader.is_table and size >= _LEAST_SIZE else chunk.X.copy("K")
                waiting.append(replace(chunk, X=X, extras=copy.deepcopy(chunk.extras)))
            if size >= _LEAST_SIZE or (waiting and not reader.is_table):
                yield joined(waiting)
                size, waiting = 0, []
        self._check_lengths(start)
        if waiting:
            yield joined(waiting)
