"""Keeping covariances from collapsing: `reg_covar`, and the limits of each precision."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastem._data.dataset import Dataset
from fastem._errors import NeedsFloat64
from fastem._kernels.runtime.routines import routine
from fastem._kernels.runtime.vectors import dense
from fastem._models.gaussian.borrowing import lend
from fastem._models.gaussian.components import NO_RAISE, Gaussians, Raise
from fastem._models.gaussian.constrained_floor import floored_within
from fastem._models.gaussian.constraints import Constraint
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.moments import Statistics
from fastem._models.gaussian.taper import Limits, add_floor, charges, factor_within
from fastem._policy import POLICY
from fastem._typing import FLOAT32, FLOAT64, Array, DType

# A feature's variance over its variance given all the others. Rounding errors in a covariance
# are magnified this many times, so beyond these limits its thinnest direction is mostly noise.
_MOST_INFLATION = {FLOAT32: 1e4, FLOAT64: 1e13}
LEAST_RAISE = 1e-12
_NONE = np.empty(0)
_OVERFLOW = "A covariance overflowed. Rescale X or sample_weight."


class SingularError(ValueError):
    """A covariance cannot be factored with the floor that the user chose."""


def fits_float32(gaussians: Gaussians) -> bool:
    layout, means, factors = gaussians.layout, gaussians.means, gaussians.factors
    precisions = layout.precision_diagonal(factors)
    rounding = (means - means.astype(np.float32)) ** 2 * precisions  # in variances
    is_in_range = precisions.max() < 1e30 and rounding.max() < 1e-5
    inflation = layout.diagonal(gaussians.covariances) * precisions
    return is_in_range and inflation.max() <= _MOST_INFLATION[FLOAT32]


def rounding_variance(data: Dataset, layout: Layout) -> Array:
    """For each entry of the layout's `diagonal`. A handful of rows says nothing of a grid."""
    _, variance, step = data.statistics.scale
    is_known = data.total_weight >= POLICY.least_grid_rows * data.row_weight
    return layout.finest(step**2 / 12 * is_known, variance > 0)


@routine
def floored(
    constraint: Constraint | None,
    limits: Limits,
    found: Statistics,
    row_weight: float,
    earlier: Array,
    fractions: Array,
) -> tuple[Array, Array, bool]:
    """Finish the covariances that are in place of the scatter, each with its fraction of the floor.

    With no `fractions`, all get the whole. Given a `row_weight`, weak ones keep their `earlier`
    covariances, or else borrow. Return the factors, the charges, and whether all are regular.
    Code for a constraint is compiled only if there is one.
    """
    if constraint is not None:
        return floored_within(constraint, limits, found, row_weight, earlier)
    stack = found.scatter
    if limits.is_charged and row_weight > 0:
        are_strong = lend(stack, found.counts, row_weight, limits, earlier, stack.shape[2])
        # A kept covariance has had its floor, but a loan has not.
        fractions = are_strong if len(earlier) else fractions
    factors, are_regular = add_floor(limits, stack, fractions)
    regular = factors[: len(factors) * are_regular]
    return factors, charges(limits, regular, found.means.shape[1]), are_regular


@dataclass(frozen=True)
class Floor:
    layout: Layout
    dtype: DType  # in which the components will score rows
    value: Array | float  # added to every variance
    may_rise: bool = False  # where a covariance still cannot be factored
    rounding: Array | None = None  # as in `taper.py`. With none, the floor is scikit-learn's.

    @classmethod
    def for_data(
        cls, data: Dataset, layout: Layout, reg_covar: Array | float | str, is_guarded: bool = False
    ) -> Self:
        """A number is all that is added, unless the floor `is_guarded` against collapse anyway."""
        if not (is_guarded or isinstance(reg_covar, str)):
            return cls(layout, data.dtype, np.float64(reg_covar))
        rounding = rounding_variance(data, layout)
        if isinstance(reg_covar, str):
            value = layout.auto_floor(data.statistics.scale.variance)
            return cls(layout, data.dtype, value, True, rounding)
        may_rise = bool(np.all(reg_covar))  # only a floor of zero says that none is wanted
        return cls(layout, data.dtype, np.float64(reg_covar), may_rise, rounding)

    def limits(self, height: int, dtype: DType | None = None) -> Limits:
        """For blocks of this height."""
        zeros = np.zeros(height)
        if self.rounding is None:
            return Limits(zeros + self.value, zeros, False, math.inf)
        most = _MOST_INFLATION[self.dtype if dtype is None else dtype]
        return Limits(zeros + self.value, self.rounding, True, most)

    def apply(
        self,
        means: Array,
        covariances: Array,
        earlier: Gaussians | None,
        counts: Array = _NONE,
        row_weight: float = 0.0,
        fractions: Array = _NONE,
        raised: Raise | None = None,
    ) -> Gaussians:
        """Components with the floor and any `earlier` raise. The rest is as for `floored`."""
        layout, raised = self.layout, raised or (earlier.raised if earlier else NO_RAISE)
        own, covariances = covariances, covariances.copy()
        if raised.largest:
            layout.diagonal(covariances)[...] += raised.added
        stack = layout.blocks(covariances)
        kept = layout.blocks(earlier.covariances) if earlier and row_weight else stack[:0]
        estimates = Statistics(dense(counts), dense(means), stack)
        inputs = layout.constraint, self.limits(stack.shape[1]), estimates, float(row_weight)
        factors, costs, are_regular = floored(*inputs, kept, fractions)
        if are_regular:
            factors = factors.reshape(covariances.shape)
            found = Gaussians(layout, means, factors, covariances, raised, costs)
            if self.dtype == FLOAT64 or fits_float32(found):
                return found
        if self.dtype == FLOAT32:
            raise NeedsFloat64
        if not self.may_rise:
            raise SingularError(
                "Fitting the mixture model failed because some components have ill-defined "
                "empirical covariance (for instance caused by singleton or collapsed samples). "
                "Try to decrease the number of components, increase reg_covar, or scale the input "
                'data. reg_covar="auto" finds a floor that works.'
            )
        if layout.constraint is not None:
            higher = _next_raise(layout.diagonal(own), raised)
            return self.apply(means, own, earlier, counts, row_weight, fractions, higher)
        return self.charged(self._raised(means, covariances, raised))

    def charged(self, gaussians: Gaussians) -> Gaussians:
        """With what each row's score pays for the floor, in each covariance."""
        if self.rounding is None:
            return gaussians
        factors = self.layout.blocks(gaussians.factors)
        found = charges(self.limits(factors.shape[1]), factors, gaussians.n_features)
        return replace(gaussians, charges=found) if found.any() else gaussians

    def factor(self, covariance: Array) -> Array | None:
        """One covariance's factor, or None if it is too near to singular."""
        block = self.layout.blocks(covariance)[0]
        found = np.empty(block.shape)
        return found if factor_within(self.limits(len(block)), block, found) else None

    def _raised(self, means: Array, covariances: Array, earlier: Raise) -> Gaussians:
        """Only matrices get here, since a floor makes any variance positive. It changes them."""
        matrices = self.layout.blocks(covariances)
        variances = self.layout.diagonal(covariances)
        before, largest = variances.copy(), earlier.largest
        if 2 * sum(self.factor(matrix) is None for matrix in matrices) > len(matrices):
            # The columns themselves are redundant. Unequal floors would then be all that the
            # components competed on, so every one gets the same, with room to grow.
            variances += LEAST_RAISE * np.median(before, axis=0)
            largest = max(largest, LEAST_RAISE)
        factors, fractions = zip(*map(self._raise_until_factored, matrices), strict=True)
        raised = Raise(earlier.added + (variances - before), max(largest, *fractions))
        return Gaussians(
            self.layout, means, np.reshape(factors, covariances.shape), covariances, raised
        )

    def _raise_until_factored(self, matrix: Array) -> tuple[Array, float]:
        diagonal = self.layout.diagonal(matrix)
        variances = diagonal.copy()
        for fraction in (0, *LEAST_RAISE * np.logspace(0, 12, 13)):
            diagonal[:] = variances * (1 + fraction)
            if (factor := self.factor(matrix)) is not None:
                return factor, fraction
        raise ValueError(_OVERFLOW)


def _next_raise(variances: Array, earlier: Raise) -> Raise:
    """Under a constraint, the raise comes before that is applied, and is the same for all."""
    if earlier.largest >= 1:
        raise ValueError(_OVERFLOW)
    fraction = max(LEAST_RAISE, 10 * earlier.largest)
    return Raise(fraction * variances.max(axis=0), fraction)
