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

from fastem._data.sources import Chunk, Chunks, Reader, add, check_length
from fastem._kernels.runtime.threads import serial_kernels
from fastem._typing import Array, DType, T

_FAN_IN = 16


class DaskChunks(Chunks):
    def __init__(self, X: Any, weights: Any) -> None:
        self._lengths: list[Any]
        if isinstance(X, dask.array.Array):
            if X.npartitions > X.numblocks[0]:
                X = X.rechunk(dict.fromkeys(range(1, X.ndim), -1))
            self.head, self._lengths = np.empty((0, *X.shape[1:]), X.dtype), list(X.chunks[0])
        else:
            self.head, self._lengths = X._meta, [math.nan] * X.npartitions
        self._blocks, self._given_weights = np.ravel(X.to_delayed()).tolist(), weights
        self._parts: list[tuple[Any, Any, int]] = []

    def sum(self, function: Callable[[Chunk], T], reader: Reader) -> T | None:
        job = _sent_once(_Job(function, reader))
        terms = [
            job(X, weights, number, start)
            for number, (X, weights, start) in enumerate(self._located())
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
            dask.array.from_delayed(
                job(X, None, number, -1), (length, *empty.shape[1:]), meta=empty
            )
            for number, (X, length) in enumerate(zip(self._blocks, self._lengths, strict=True))
        ]
        return dask.array.concatenate(parts)

    def _located(self) -> list[tuple[Any, Any, int]]:
        """Each block, its weights, and the number of its first row."""
        if not self._parts:
            if any(map(math.isnan, self._lengths)):
                self._lengths = list(dask.compute(*map(dask.delayed(len), self._blocks)))
            starts = itertools.accumulate(self._lengths, initial=0)
            self._parts = list(zip(self._blocks, self._weights(), starts, strict=False))
        return self._parts

    def _weights(self) -> list[Any]:
        weights = self._given_weights
        if hasattr(weights, "to_dask_array"):
            weights = weights.to_dask_array(lengths=True)
        if not isinstance(weights, dask.array.Array):
            if np.ndim(weights) == 0:
                return [weights] * len(self._blocks)
            weights = dask.array.from_array(np.asarray(weights), chunks=-1, name=False)
        if math.isnan(weights.shape[0]):
            weights = weights.copy().compute_chunk_sizes()
        check_length(weights, sum(self._lengths))
        stops = list(itertools.accumulate(self._lengths))
        return [
            weights[stop - length : stop] for length, stop in zip(self._lengths, stops, strict=True)
        ]


class _Job:
    def __init__(self, function: Callable[[Chunk], Any], reader: Reader, empty: Any = None) -> None:
        self.function, self.reader, self.empty = function, reader, empty

    def __call__(self, X: Any, weights: Any, number: int, start: int) -> Any:
        with serial_kernels():  # Dask gives each task one thread
            chunk = self.reader(X, weights, number, start)
            return self.empty if chunk is None else self.function(chunk)


def _on_rows(function: Callable[[Array], Array], dtype: DType, chunk: Chunk) -> Array:
    return function(chunk.X).astype(dtype, copy=False)


def _sent_once(job: _Job) -> Callable[..., Any]:
    """As an argument, a job is one node of the graph. As the function, it is in every task."""
    return functools.partial(dask.delayed(operator.call), dask.delayed(job))
