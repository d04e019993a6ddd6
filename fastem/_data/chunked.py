"""Rows that are too many to hold, and are read again for every pass."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fastem._data.block import WEIGHTS
from fastem._data.cells import Cells
from fastem._data.coding import Coder, Coding
from fastem._data.dataset import Dataset, Labeller
from fastem._data.in_memory import InMemory
from fastem._data.sources import Reader, Source, joined
from fastem._data.statistics import ColumnStatistics, RowTotals, add
from fastem._data.validation import check_sample_weight
from fastem._policy import POLICY, pilot_size
from fastem._typing import FLOAT32, FLOAT64, Array, DType, T


@dataclass(frozen=True)
class Scan:
    """What one reading of a source found. `value` is a sum over the chunks that have weight."""

    totals: RowTotals
    value: Any = None
    has_missing: bool = False
    dtype: DType = FLOAT32
    is_short: bool = True

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.totals + other.totals,
            add(self.value, other.value),
            self.has_missing or other.has_missing,
            np.promote_types(self.dtype, other.dtype),
            self.is_short and other.is_short,
        )


def _scan_chunk(function: Callable[[InMemory], Any], chunk: InMemory) -> Scan:
    if not chunk.n_weighted:
        return Scan(chunk.totals)
    return Scan(chunk.totals, function(chunk), chunk.has_missing, chunk.dtype, chunk.is_short)


def scan(source: Source, reader: Reader, function: Callable[[InMemory], Any]) -> Scan:
    """Read a source for the first time: check and count its rows, and sum `function` over them."""
    found = source.reduce(functools.partial(_scan_chunk, function), reader)
    if found is None:
        raise ValueError("X has no rows.")
    check_sample_weight(found.totals.weight / max(1, found.totals.n_weighted), 1)
    return found


@dataclass(frozen=True)
class _Surveyor(Reader):
    """In place of a chunk's rows, it gives only their `coding`."""

    coder: Coder = field(kw_only=True)

    def _checked(self, X: Any, extras: Mapping[str, Any], first_row: int) -> InMemory:
        cells = Cells(X)
        if (len(cells.names),) != self.row_shape:
            raise ValueError(f"Rows have {len(cells.names)} features, not {self.row_shape[0]}.")
        weights = check_sample_weight(extras.get(WEIGHTS), len(X), is_part=True)
        return InMemory.of(np.empty((0, 0)), coding=self.coder.survey(cells, weights))


def survey(source: Source, coder: Coder) -> Coding:
    """Read a source for the kinds of its columns, and their categories."""
    usual = source.reader()
    reader = _Surveyor(usual.row_shape, usual.names, is_table=False, coder=coder)
    if (found := source.reduce(operator.attrgetter("coding"), reader)) is None:
        raise ValueError("X has no rows.")
    return found


@dataclass(frozen=True, eq=False)
class Chunked(Dataset):
    source: Source
    reader: Reader
    first_scan: Scan  # whose value is the `ColumnStatistics`, if the rows make a table
    prepare: Callable[[InMemory], InMemory] | None = None  # as `prepared` was given

    @classmethod
    def of(cls, source: Source, reader: Reader) -> Self:
        """This reads the source once."""
        found = scan(source, reader, lambda chunk: chunk.statistics if reader.is_table else None)
        if source.is_repeatable and not found.has_missing:
            reader = replace(reader, checks_cells=False)
        dtype = found.dtype if reader.is_table else FLOAT64
        return cls(
            source, reader, found, dtype=dtype, has_missing=found.has_missing, coding=reader.coding
        )

    @property
    def n_features(self) -> int:
        return self.reader.row_shape[0]

    @functools.cached_property
    def totals(self) -> RowTotals:
        return self.first_scan.totals

    @functools.cached_property
    def statistics(self) -> ColumnStatistics:
        return self.first_scan.value

    @property
    def is_short(self) -> bool:
        return self.first_scan.is_short

    @property
    def has_known_labels(self) -> bool:
        return self.reader.n_labels > 0

    def unlabelled(self) -> Self:
        return self._changed(reader=replace(self.reader, n_labels=0))

    def reduce_chunks(self, function: Callable[[InMemory], T]) -> T:
        # This function may be sent to other processes, so it must not refer to `self`.
        on_part = functools.partial(_as_part, function, self.statistics, self.dtype, self.prepare)
        found = self.source.reduce(functools.partial(_scan_chunk, on_part), self.reader)
        counts = self.n_rows, self.n_weighted
        if found is None or (found.totals.n_rows, found.totals.n_weighted) != counts:
            raise ValueError(
                "X gave different rows when it was read again. EM needs the same in every "
                "iteration; give batches that come only once to partial_fit."
            )
        return found.value

    def label(self, function: Labeller, n_values: int) -> Any:
        example = functools.partial(function, self.statistics.mean[None].astype(self.dtype))
        return self.source.gathered(self.source.map(function, self.reader, example), n_values)

    def with_extra(self, name: str, values: Array) -> Self:
        return self._changed(source=self.source.with_extra(name, values))

    def prepared(self, function: Callable[[InMemory], InMemory]) -> Self:
        return self._changed(prepare=function)

    def ordered_by(self, labeller: Labeller | None) -> Self:
        return self  # the rows stay in the order in which they are stored

    def seen_as(self, make_block: Callable[[InMemory], Any]) -> "_OwnBlocks":
        return _OwnBlocks(self, make_block)

    def sample(self, n_clusters: int, rng: np.random.RandomState) -> InMemory:
        """Rows from all over, drawn in proportion to their weights; or all, if they are few."""
        affordable = POLICY.chunked_sample_cells // max(1, math.prod(self.reader.row_shape))
        size = max(pilot_size(n_clusters), min(POLICY.chunked_sample_rows, affordable))
        is_few = self.n_rows <= size
        rate, seed = (np.inf, 0) if is_few else (size / self.total_weight, rng.randint(2**31))
        rows = joined(self.reduce_chunks(functools.partial(_draw_by_weight, rate, seed)))
        if rows.n_weighted < n_clusters:
            raise ValueError(
                "A few rows hold so much of the weight that no start can be drawn. Give one."
            )
        rows = replace(rows, dtype=self.dtype, has_missing=self.has_missing)
        return rows.with_statistics(self.statistics)


@dataclass(frozen=True)
class _OwnBlocks:
    data: Chunked
    make_block: Callable[[InMemory], Any]

    @property
    def total_weight(self) -> float:
        return self.data.total_weight

    def reduce(self, function: Callable[[Any], T]) -> T:
        return self.data.reduce_chunks(functools.partial(_on_block, function, self.make_block))


def _on_block(
    function: Callable[[Any], T], make_block: Callable[[InMemory], Any], chunk: InMemory
) -> T:
    return function(make_block(chunk))


def _as_part(
    function: Callable[[InMemory], T],
    statistics: ColumnStatistics,
    dtype: DType,
    prepare: Callable[[InMemory], InMemory] | None,
    chunk: InMemory,
) -> T:
    """Apply `function` to a chunk that has been given the whole's statistics and precision."""
    chunk = chunk.with_statistics(statistics)
    chunk = chunk.widened() if dtype == FLOAT64 else chunk.narrowed()
    return function(prepare(chunk) if prepare else chunk)


def _draw_by_weight(rate: float, seed: int, chunk: InMemory) -> list[InMemory]:
    """Keep each row with the chance rate × its weight, and weight it to stand for those left."""
    rng, n_rows = np.random.default_rng([seed, chunk.first_row]), chunk.n_rows
    if rate == np.inf:
        return [chunk.subset(np.arange(n_rows), chunk.weights)]
    if WEIGHTS in chunk.extras:
        kept = np.flatnonzero(rng.random(n_rows) < rate * chunk.weights)
    else:
        kept = np.sort(rng.choice(n_rows, rng.binomial(n_rows, min(rate, 1)), replace=False))
    return [chunk.subset(kept, np.maximum(1 / rate, chunk.weights[kept]))]
