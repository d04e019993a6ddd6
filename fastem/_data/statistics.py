"""What is known of the rows as a whole. It adds over chunks and batches."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastem._data.missing import first_observed
from fastem._data.views import float_type, views
from fastem._formulas import per_count, pool_means
from fastem._kernels.passes import inspection
from fastem._typing import FLOAT32, FLOAT64, Array, DType

# Spreads whose squares, and the reciprocals of those, are far from overflow.
_SPREAD_RANGE = {FLOAT32: (1e-10, 1e10), FLOAT64: (1e-140, 1e140)}


def add(*terms: Any) -> Any:
    """The sum of the terms that are not None; or None, if they all are."""
    found = [term for term in terms if term is not None]
    return sum(found[1:], found[0]) if found else None


def weighted_sum(values: Array, weights: Array | None) -> float:
    """In float64. A row of weight zero adds nothing, even if its value is infinite."""
    if weights is not None:
        values = np.where(weights > 0, values, 0) * weights
    return float(values.sum(dtype=np.float64))


@dataclass(frozen=True)
class RowTotals:
    n_rows: int
    n_weighted: int  # the rows of positive weight
    weight: float
    lightest: float  # the least positive weight

    @classmethod
    def of(cls, n_rows: int, weights: Array | None) -> Self:
        if weights is None:
            return cls(n_rows, n_rows, float(n_rows), 1.0)
        lightest = float(weights.min(where=weights > 0, initial=np.inf))
        return cls(n_rows, int(np.count_nonzero(weights)), float(weights.sum()), lightest)

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.n_rows + other.n_rows,
            self.n_weighted + other.n_weighted,
            self.weight + other.weight,
            min(self.lightest, other.lightest),
        )


@dataclass(frozen=True)
class ColumnStatistics:
    """Each feature's weighted statistics: all that floors, priors and starts know of its scale."""

    counts: Array  # the weight of the rows in which it was observed
    mean: Array
    variance: Array  # exactly 0 for a constant
    reach: Array  # roughly how far values lie from the mean; 0 only for a constant

    def __post_init__(self) -> None:
        if (outside := self.are_beyond(FLOAT64)).any():
            column = outside.argmax()
            raise ValueError(
                f"Column {column} of X spans {self.reach[column]:.1e}, which is too large or too "
                "small to be squared in float64. Rescale it."
            )

    @classmethod
    def of(cls, X: Array, weights: Array | None, unit: float, has_missing: bool) -> Self:
        """For rows whose weights are `weights * unit`. Sums are taken about one of the rows."""
        heaviest = 0 if weights is None else weights.argmax()
        origin = first_observed(X, weights) if has_missing else X[heaviest].astype(np.float64)
        linear, square, reach, counts = np.zeros((4, X.shape[1]))
        for rows, view in views(X, float_type(X)):
            own = np.empty(0) if weights is None else weights[rows]
            sums = inspection.summarise(view, own, origin)
            linear, square, counts = linear + sums[0], square + sums[1], counts + sums[3]
            reach = np.maximum(reach, sums[2])
        with np.errstate(over="ignore", invalid="ignore"):  # such a column is about to be refused
            offset = per_count(linear, counts)
            variance = np.maximum(per_count(square, counts) - offset**2, 0)
        return cls(counts * unit, np.where(counts > 0, origin + offset, 0), variance, reach)

    @classmethod
    def from_moments(cls, weight: float, mean: Array, variance: Array) -> Self:
        return cls(np.full(len(mean), weight), mean, variance, np.sqrt(variance))

    def __add__(self, other: Self) -> Self:
        counts = self.counts + other.counts
        mean, difference, between = pool_means(self.counts, self.mean, other.counts, other.mean)
        difference = np.where(between > 0, difference, 0)  # an unobserved column has no mean
        with np.errstate(over="ignore"):  # such a column is about to be refused
            variance = sum(
                per_count(weight, counts) * spread
                for weight, spread in [
                    (self.counts, self.variance),
                    (other.counts, other.variance),
                    (between, difference**2),
                ]
            )
        reach = np.maximum(np.maximum(self.reach, other.reach), np.abs(difference))
        return type(self)(counts, mean, np.asarray(variance), reach)

    def in_units(self, units: Array) -> Self:
        """Those of (x − mean) / units."""
        return type(self)(self.counts, self.mean * 0, self.variance / units**2, self.reach / units)

    def are_beyond(self, dtype: DType) -> Array:
        """Which features spread too much or too little to be squared in this precision."""
        low, high = _SPREAD_RANGE[dtype]
        return (self.reach > high) | ((self.reach > 0) & (self.reach < low))
