"""Dask arrays and data frames: functions go to the chunks, and sums come back in a tree."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import dask
import dask.array
import numpy as np

from fastem._data.in_memory import InMemory
from fastem._data.sources import Reader, Source, check_length
from fastem._data.statistics import add
from fastem._kernels.runtime.threads import serial_kernels
from fastem._typing import Array, DType, T

_FAN_IN = 16


class DaskSource(Source):
    def __init__(self, X: Any) -> None:
        self._lengths: list[Any]  # NaN where they are not yet known
        if isinstance(X, dask.array.Array):
            if X.npartitions > X.numblocks[0]:
                X = X.rechunk(dict.fromkeys(range(1, X.ndim), -1))
            self.head, self._lengths = np.empty((0, *X.shape[1:]), X.dtype), list(X.chunks[0])
        else:
            self.head, self._lengths = X._meta, [math.nan] * X.npartitions
        self._chunks = np.ravel(X.to_delayed()).tolist()

    def reduce(self, function: Callable[[InMemory], T], reader: Reader) -> T | None:
        job, starts = _sent_once(_Job(function, reader)), self._edges()
        terms = [
            job(
                X,
                {name: parts[number] for name, parts in self._extras.items()},
                number,
                starts[number],
            )
            for number, X in enumerate(self._chunks)
        ]
        while len(terms) > 1:
            terms = [
                dask.delayed(add)(*terms[i : i + _FAN_IN]) for i in range(0, len(terms), _FAN_IN)
            ]
        return terms[0].compute(optimize_graph=False)

    def map(
        self, function: Callable[[Array], Array], reader: Reader, example: Callable[[], Array]
    ) -> Any:
        empty = example()[:0]
        job = _sent_once(_Job(functools.partial(_on_rows, function, empty.dtype), reader, empty))
        parts = [
            dask.array.from_delayed(job(X, {}, number, -1), (length, *empty.shape[1:]), meta=empty)
            for number, (X, length) in enumerate(zip(self._chunks, self._lengths, strict=True))
        ]
        return dask.array.concatenate(parts)

    def _edges(self) -> list[int]:
        """The number of each chunk's first row, and then of all the rows."""
        if any(map(math.isnan, self._lengths)):
            self._lengths = list(dask.compute(*map(dask.delayed(len), self._chunks)))
        return list(itertools.accumulate(self._lengths, initial=0))

    def _divisible(self, name: str, values: Any) -> list[Any]:
        edges = self._edges()
        if hasattr(values, "to_dask_array"):
            values = values.to_dask_array(lengths=True)
        if not isinstance(values, dask.array.Array):
            if np.ndim(values) == 0:
                return [values] * len(self._chunks)
            values = dask.array.from_array(np.asarray(values), chunks=-1, name=False)
        if math.isnan(values.shape[0]):
            values = values.copy().compute_chunk_sizes()
        check_length(name, values, edges[-1])
        return [values[start:stop] for start, stop in itertools.pairwise(edges)]


class _Job:
    def __init__(
        self, function: Callable[[InMemory], Any], reader: Reader, empty: Any = None
    ) -> None:
        self.function, self.reader, self.empty = function, reader, empty

    def __call__(self, X: Any, extras: dict[str, Any], number: int, first_row: int) -> Any:
        with serial_kernels():  # Dask gives each task one thread
            chunk = self.reader(X, extras, number, first_row)
            return self.empty if chunk is None else self.function(chunk)


def _on_rows(function: Callable[[Array], Array], dtype: DType, chunk: InMemory) -> Array:
    return function(chunk.X).astype(dtype, copy=False)


def _sent_once(job: _Job) -> Callable[..., Any]:
    """As an argument, a job is one node of the graph. As the function, it is in every task."""
    return functools.partial(dask.delayed(operator.call), dask.delayed(job))
