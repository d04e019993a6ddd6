"""Dask arrays and data frames: functions go to the chunks, and sums come back in a tree."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, Self

import dask
import dask.array
import numpy as np

from fastem._data.in_memory import InMemory
from fastem._data.sources import Reader, Source, check_length
from fastem._data.statistics import add
from fastem._kernels.runtime.threads import serial_kernels
from fastem._typing import Array, DType, T

_FAN_IN = 16
_EXTRA = "fastem extra: "  # begins the name of a column that carries an extra with a frame's rows


class DaskSource(Source):
    def __init__(self, X: Any) -> None:
        self._lengths: list[Any]  # NaN where they are not yet known
        if isinstance(X, dask.array.Array):
            if X.npartitions > X.numblocks[0]:
                X = X.rechunk(dict.fromkeys(range(1, X.ndim), -1))
            self.head, self._lengths = np.empty((0, *X.shape[1:]), X.dtype), list(X.chunks[0])
        else:
            self.head, self._lengths = _without_extras(X._meta)[0], [math.nan] * X.npartitions
        # This also keeps alive any rows that were persisted, which the chunks alone would not.
        self._X = X

    @functools.cached_property
    def _chunks(self) -> list[Any]:
        return np.ravel(self._X.to_delayed()).tolist()

    def with_extra(self, name: str, values: Any) -> Self:
        """A column of the same frame joins the rows, as two computations may order them apart."""
        if not _are_columns_of_one_frame(self._X, values):
            return super().with_extra(name, values)
        other = type(self)(self._X.assign(**{_EXTRA + name: values}))
        other._extras = self._extras
        return other

    def reduce(self, function: Callable[[InMemory], T], reader: Reader) -> T | None:
        # As an argument, a job is one node of the graph. As the function, it is in every task.
        job, starts = dask.delayed(_Job(function, reader)), self._edges()
        terms = [
            dask.delayed(operator.call)(
                job,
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
        empty, X = example()[:0], self._X
        job = dask.delayed(_Job(functools.partial(_on_rows, function, empty.dtype), reader, empty))
        if not isinstance(X, dask.array.Array):
            return X.map_partitions(_on_partition, job, meta=empty, enforce_metadata=False)
        axes = {"drop_axis": range(1, X.ndim), "new_axis": range(1, empty.ndim)}
        chunks = X.chunks[0], *((length,) for length in empty.shape[1:])
        return X.map_blocks(
            _on_block,
            job,
            chunks=chunks,
            meta=empty,
            **{key: [*each] for key, each in axes.items()},
        )

    def gathered(self, labels: Any, n_values: int) -> Any:
        """They stay a Dask array, but one that needs neither the rows nor the cluster."""
        found = labels.astype(np.min_scalar_type(n_values - 1)).compute()
        chunks = (tuple(np.diff(self._edges()).tolist()),)
        return dask.array.from_array(found, chunks, name=False).astype(labels.dtype)

    def _edges(self) -> list[int]:
        """The number of each chunk's first row, and then of all the rows."""
        if any(map(math.isnan, self._lengths)):
            self._lengths = list(dask.compute(*map(dask.delayed(len), self._chunks)))
        return list(itertools.accumulate(self._lengths, initial=0))

    def _divisible(self, name: str, values: Any) -> list[Any]:
        if not dask.is_dask_collection(values) and np.ndim(values) == 0:
            return [values] * len(self._chunks)
        if _is_shuffled(self._X) or _is_shuffled(values):
            raise ValueError(
                f"X or {name} comes from a shuffle or a merge, whose rows are in a new order each "
                "time. Pass columns of one Dask frame, or persist that frame first."
            )
        edges = self._edges()
        if hasattr(values, "to_dask_array"):
            values = values.to_dask_array(lengths=True)
        if not isinstance(values, dask.array.Array):
            values = dask.array.from_array(np.asarray(values), chunks=-1, name=False)
        if math.isnan(values.shape[0]):
            values = values.copy().compute_chunk_sizes()
        check_length(name, values, edges[-1])
        return [values[start:stop] for start, stop in itertools.pairwise(edges)]


def _are_columns_of_one_frame(X: Any, values: Any) -> bool:
    if not (hasattr(X, "assign") and hasattr(values, "expr") and getattr(values, "ndim", 0) == 1):
        return False
    from dask.dataframe.dask_expr._expr import are_co_aligned  # arrays need no pandas

    return are_co_aligned(X.expr, values.expr)


def _is_shuffled(values: Any) -> bool:
    if not dask.is_dask_collection(values):
        return False
    graph = (values.optimize() if hasattr(values, "expr") else values).__dask_graph__()
    kinds = {dask.utils.key_split(key).lower() for key in graph}
    return any("shuffle" in kind or "hashjoin" in kind.replace("-", "") for kind in kinds)


def _without_extras(X: Any) -> tuple[Any, dict[str, Any]]:
    names = [name for name in getattr(X, "columns", ()) if str(name).startswith(_EXTRA)]
    extras = {name.removeprefix(_EXTRA): X[name].to_numpy(float, na_value=np.nan) for name in names}
    return X.drop(columns=names) if names else X, extras


class _Job:
    def __init__(
        self, function: Callable[[InMemory], Any], reader: Reader, empty: Any = None
    ) -> None:
        self.function, self.reader, self.empty = function, reader, empty

    def __call__(self, X: Any, extras: dict[str, Any], number: int, first_row: int) -> Any:
        X, carried = _without_extras(X)
        with serial_kernels():  # Dask gives each task one thread
            chunk = self.reader(X, extras | carried, number, first_row)
            return self.empty if chunk is None else self.function(chunk)


def _on_block(X: Array, job: _Job, block_id: tuple[int, ...] = (0,)) -> Array:
    return job(X, {}, block_id[0], -1)


def _on_partition(X: Any, job: _Job, partition_info: dict[str, Any] | None = None) -> Array:
    return job(X, {}, partition_info["number"] if partition_info else 0, -1)


def _on_rows(function: Callable[[Array], Array], dtype: DType, chunk: InMemory) -> Array:
    return function(chunk.X).astype(dtype, copy=False)
