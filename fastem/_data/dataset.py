"""What models, starts and the engine know of their rows, whether those are in memory or not."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastem._data.block import Block
from fastem._data.coding import Coding
from fastem._data.statistics import ColumnStatistics, RowTotals, add
from fastem._typing import FLOAT32, FLOAT64, Array, DType, T

Labeller = Callable[[Array], Array]  # gives an integer for each row of a table


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset(ABC):
    """Checked rows with their extras, such as weights. It never changes: methods give new ones.

    A dataset is made of *chunks*, each of which is an `InMemory` dataset.
    """

    dtype: DType  # the precision in which the rows are worked on
    has_missing: bool = False
    coding: Coding | None = None  # what the numbers stand for, if not for themselves

    @property
    @abstractmethod
    def n_features(self) -> int: ...

    @functools.cached_property
    @abstractmethod
    def totals(self) -> RowTotals: ...

    @functools.cached_property
    @abstractmethod
    def statistics(self) -> ColumnStatistics:
        """A chunk or a sample has those of the whole that it came from."""

    @property
    @abstractmethod
    def is_short(self) -> bool:
        """Whether the rows are stored as float16 or bytes."""

    @property
    @abstractmethod
    def has_known_labels(self) -> bool:
        """Whether the rows have the extra `KNOWN`, by which they are parted into blocks."""

    @abstractmethod
    def unlabelled(self) -> Self:
        """The same rows without that."""

    @abstractmethod
    def reduce_chunks(self, function: Callable[[Any], T]) -> T:
        """The sum of `function` over the chunks that have any weight, in a fixed order."""

    @abstractmethod
    def label(self, function: Labeller, n_values: int) -> Any:
        """One array of every row's label. It holds no reference to the rows."""

    @abstractmethod
    def sample(self, n_clusters: int, rng: np.random.RandomState) -> Any:
        """An `InMemory` dataset from which to start: all the rows, if they are in memory."""

    @abstractmethod
    def with_extra(self, name: str, values: Array) -> Self:
        """With a value for each row, which then follows it into chunks, samples and blocks."""

    @abstractmethod
    def prepared(self, function: Callable[[Any], Any]) -> Self:
        """The same rows, in the form that `function` gives to each chunk."""

    @abstractmethod
    def ordered_by(self, labeller: Labeller | None) -> Self:
        """The same rows, made ready for many passes.

        Rows that share a label lie together if they can, so that a pass can skip the components
        that have no responsibility for a whole strip.
        """

    @abstractmethod
    def seen_as(self, make_block: Callable[[Any], Any]) -> Any:
        """For a model with blocks of its own kind: something to `reduce` over, with one a chunk.

        A block must itself have `total_weight` and `reduce`. If the rows are in memory, there is
        only one, which lasts from pass to pass.
        """

    def reduce(self, function: Callable[[Block], T]) -> T:
        """The sum of `function` over the blocks, or None if the rows hold no values at all."""
        return self.reduce_chunks(functools.partial(_over_blocks, function))

    @property
    def n_rows(self) -> int:
        return self.totals.n_rows

    @property
    def n_weighted(self) -> int:
        return self.totals.n_weighted

    @property
    def total_weight(self) -> float:
        return self.totals.weight

    @property
    def weight_unit(self) -> float:
        """The mean of the positive weights: the weight of "one row"."""
        return self.totals.weight / self.totals.n_weighted

    @property
    def row_weight(self) -> float:
        """What a single observation weighs: 1 if the weights seem to be counts."""
        return 1.0 if self.totals.lightest.is_integer() else self.weight_unit

    def describe_count(self) -> str:
        left_out = "" if self.n_weighted == self.n_rows else " (not counting rows of weight zero)"
        return f"{self.n_weighted}{left_out}"

    def widened(self) -> Self:
        """The same rows, to be worked on in float64."""
        return self if self.dtype == FLOAT64 else self._changed(dtype=FLOAT64)

    def narrowed(self) -> Self:
        """The same rows, to be worked on in float32 if that is safe and would be faster."""
        if self.dtype == FLOAT32 or self.has_missing:
            return self
        narrow = self._changed(dtype=FLOAT32)
        return narrow if narrow.in_safe_precision() is narrow else self

    def in_safe_precision(self) -> Self:
        """The same rows, in float64 if their squares or weights would not fit in float32."""
        if self.dtype == FLOAT64:
            return self
        is_light = self.totals.lightest < 1e-15 * self.weight_unit
        return self.widened() if self.statistics.are_beyond(FLOAT32).any() or is_light else self

    def with_coding(self, coding: Coding | None) -> Self:
        return self if coding is self.coding else self._changed(coding=coding)

    def with_statistics(self, statistics: ColumnStatistics) -> Self:
        """The same rows, as a part of others that have these statistics."""
        return self._changed(statistics=statistics)

    def _changed(self, **values: Any) -> Self:
        """Like `dataclasses.replace`, but it keeps what was computed, and can set that too."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), **values)
        return other


def _over_blocks(function: Callable[[Block], T], chunk: Any) -> T:
    return add(*map(function, chunk.blocks()))
