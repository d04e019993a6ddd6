"""Each feature's statistics, in a form that adds over chunks and batches."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from fastem._data.arrays import per_count
from fastem._data.dataset import Summary, check_reach
from fastem._data.in_memory import Rows
from fastem._typing import Array


@dataclass(frozen=True)
class Census:
    counts: Array  # the weight of the rows in which each feature was seen
    mean: Array
    scatter: Array
    low: Array  # these two are right to a factor of two in their distance from the mean
    high: Array
    lightest: float = np.inf
    dtype: DTypeLike = np.float64
    has_missing: bool = False

    @classmethod
    def of(cls, rows: Rows) -> Self:
        (mean, variance, reach), counts = rows.summarise()
        low, high = (np.where(counts > 0, mean + side * reach, -side * np.inf) for side in (-1, 1))
        lightest = rows.lightest * rows.weight_unit
        return cls(
            counts, mean, variance * counts, low, high, lightest, rows.dtype, rows.has_missing
        )

    @classmethod
    def from_moments(cls, weight: float, mean: Array, variance: Array) -> Self:
        spread = np.sqrt(variance)
        return cls(
            np.full(len(mean), weight), mean, weight * variance, mean - spread, mean + spread
        )

    def __add__(self, other: Self) -> Self:
        counts = self.counts + other.counts
        share = per_count(other.counts, counts)
        gap = np.where(self.counts * share > 0, other.mean - self.mean, 0)
        with np.errstate(over="ignore"):  # `summary` will refuse it
            scatter = self.scatter + other.scatter + self.counts * share * gap**2
        return type(self)(
            counts,
            np.where(self.counts > 0, self.mean + share * gap, other.mean),
            scatter,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            min(self.lightest, other.lightest),
            np.promote_types(self.dtype, other.dtype),
            self.has_missing or other.has_missing,
        )

    def summary(self) -> Summary:
        reach = check_reach(np.where(self.counts > 0, self.high - self.low, 0) / 2)
        return Summary(self.mean, per_count(self.scatter, self.counts), reach)
