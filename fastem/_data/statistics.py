"""What is known of the rows as a whole. It adds over chunks and batches."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastem._data.missing import first_observed
from fastem._data.pooling import pool_means
from fastem._data.scale import Glimpse, Scale
from fastem._data.views import exact_type, views
from fastem._formulas import per_count
from fastem._kernels.passes import inspection
from fastem._kernels.runtime.vectors import dense
from fastem._policy import POLICY
from fastem._typing import FLOAT32, FLOAT64, Array, DType

# Spreads whose squares, and the reciprocals of those, are far from overflow.
_SPREAD_RANGE = {FLOAT32: (1e-10, 1e10), FLOAT64: (1e-140, 1e140)}
_MOST_FLOAT32_OFFSET = 100  # deviations from zero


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
    n_rows: int
    estimate: Scale | Glimpse | None = None  # of the scale within clusters

    def __post_init__(self) -> None:
        if (outside := self.are_beyond(FLOAT64)).any():
            column = outside.argmax()
            raise ValueError(
                f"Column {column} of X spans {self.reach[column]:.1e}, which is too large or too "
                "small to be squared in float64. Rescale it."
            )

    @classmethod
    def of(
        cls,
        X: Array,
        weights: Array | None,
        unit: float,
        has_missing: bool,
        convert: Callable[[Array], Array] | None = None,
    ) -> Self:
        """For rows whose weights are `weights * unit`. Sums are taken about one of the rows."""
        heaviest, glimpse = 0 if weights is None else weights.argmax(), Glimpse.of(X, weights)
        origin = first_observed(X, weights) if has_missing else X[heaviest].astype(np.float64)
        if convert:
            origin = convert(X[heaviest][None])[0].astype(exact_type(X)).astype(np.float64)
            glimpse = replace(glimpse, X=convert(glimpse.X))
        linear, square, reach, counts = np.zeros((4, X.shape[1]))
        for rows, view in views(X, exact_type(X), convert):
            own = np.empty(0) if weights is None else weights[rows]
            sums = inspection.summarise(view, own, origin)
            linear, square, counts = linear + sums[0], square + sums[1], counts + sums[3]
            reach = np.maximum(reach, sums[2])
        with np.errstate(over="ignore", invalid="ignore"):  # such a column is about to be refused
            offset = per_count(linear, counts)
            variance = np.maximum(per_count(square, counts) - offset**2, 0)
        mean = np.where(counts > 0, origin + offset, 0)
        return cls(counts * unit, mean, variance, reach, len(X), glimpse)

    @classmethod
    def from_moments(
        cls,
        weight: float,
        mean: Array,
        variance: Array,
        n_rows: int,
        scale: Scale | Glimpse | None = None,
    ) -> Self:
        return cls(np.full(len(mean), weight), mean, variance, np.sqrt(variance), n_rows, scale)

    @functools.cached_property
    def scale(self) -> Scale:
        """The plain mean and variance, except where far values or groups make up much of that."""
        if self.estimate is None:
            return Scale(self.mean, self.variance, np.zeros_like(self.mean))
        found = self.estimate if isinstance(self.estimate, Scale) else self.estimate.scale()
        is_split = (found.variance > 0) & (self.variance > POLICY.split_ratio * found.variance)
        centre = np.where(is_split, found.centre, self.mean)
        return Scale(centre, np.where(is_split, found.variance, self.variance), found.step)

    @property
    def is_split(self) -> Array:
        """Which features have a `scale` that is less than their variance."""
        return self.scale.variance < self.variance

    def __add__(self, other: Self) -> Self:
        counts = self.counts + other.counts
        parts = self.counts, self.mean[:, None], other.counts, other.mean[:, None]
        mean, difference, between = map(np.ravel, pool_means(*map(dense, parts)))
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
        found = type(self)(counts, mean, np.asarray(variance), reach, self.n_rows + other.n_rows)
        if self.estimate is None and other.estimate is None:
            return found
        return replace(found, estimate=self._pooled_scale(other, found))

    def _pooled_scale(self, other: Self, both: Self) -> Scale:
        """If the two parts are far apart, or either has far values, their distance is left out."""
        centres, variances, steps = np.swapaxes([self.scale, other.scale], 0, 1)
        counts = np.array([self.counts, other.counts])
        # A gap of `far_gap` deviations between two groups puts their means about twice as far.
        is_far = np.abs(self.mean - other.mean) > 2 * POLICY.far_gap * np.sqrt(variances.max(0))
        is_large = np.array([[self.n_rows], [other.n_rows]]) >= POLICY.least_grid_rows
        is_split = (is_far & is_large.any()) | self.is_split | other.is_split
        weights = per_count(counts * (variances > 0), (counts * (variances > 0)).sum(axis=0))
        has_say = is_large & (variances > 0)
        return Scale(
            np.where(self.counts > other.counts, centres[0], centres[1]),
            np.where(is_split, (weights * variances).sum(axis=0), both.variance),
            np.where(has_say.any(axis=0), steps.min(axis=0, where=has_say, initial=np.inf), 0),
        )

    def in_units(self, units: Array) -> Self:
        """Those of (x − scale.centre) / units."""
        centre, variance, step = self.scale
        moments = (self.mean - centre) / units, self.variance / units**2, self.reach / units
        scale = Scale(0 * centre, variance / units**2, step / units)
        return type(self)(self.counts, *moments, self.n_rows, scale)

    def are_remote(self) -> bool:
        """Whether a fit's last steps would be lost in float32's rounding of some mean."""
        centre, variance, _ = self.scale
        return bool(np.any((centre**2 > _MOST_FLOAT32_OFFSET**2 * variance) & (variance > 0)))

    def are_beyond(self, dtype: DType) -> Array:
        """Which features spread too much or too little to be squared in this precision."""
        low, high = _SPREAD_RANGE[dtype]
        return (self.reach > high) | ((self.reach > 0) & (self.reach < low))
