"""Keeping covariances from collapsing: `reg_covar`, rounding, and the limits of each precision.

A component that shrinks onto repeated values has a likelihood that only the floor limits. So an
automatic floor is part of the objective. Adding R to a covariance Σ is the M-step for the expected
log density of x + ε, where ε ~ N(0, R), which is the usual one less ½ tr(Σ⁻¹R). Scored that way, a
spike gains nothing. For a column on a grid of step h, R = h² / 12 is the variance of its rounding.

R is added, and charged for, only in directions where a component is narrow: in full where it is
flat, and not at all from `POLICY.rounding_reach` times R. So a component of ordinary width is
fitted by plain maximum likelihood. That taper is fastem's own.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastem._data.dataset import Dataset
from fastem._errors import NeedsFloat64
from fastem._models.gaussian.components import Gaussians, Raise
from fastem._models.gaussian.layout import Layout
from fastem._policy import POLICY
from fastem._typing import FLOAT32, FLOAT64, Array, DType

# A feature's variance over its variance given all the others. Rounding errors in a covariance
# are magnified this many times, so beyond these limits its thinnest direction is mostly noise.
_MOST_INFLATION = {FLOAT32: 1e4, FLOAT64: 1e13}
LEAST_RAISE = 1e-12


class SingularError(ValueError):
    """A covariance cannot be factored with the floor that the user chose."""


def _is_too_thin(layout: Layout, covariances: Array, factors: Array, dtype: DType) -> bool:
    inflation = layout.diagonal(covariances) * layout.precision_diagonal(factors)
    return not inflation.max() <= _MOST_INFLATION[dtype]


def fits_float32(gaussians: Gaussians) -> bool:
    layout, means, factors = gaussians.layout, gaussians.means, gaussians.factors
    precisions = layout.precision_diagonal(factors)
    rounding = (means - means.astype(np.float32)) ** 2 * precisions  # in variances
    is_in_range = precisions.max() < 1e30 and rounding.max() < 1e-5
    return is_in_range and not _is_too_thin(layout, gaussians.covariances, factors, FLOAT32)


def rounding_variance(data: Dataset, layout: Layout) -> Array:
    """For each entry of the layout's `diagonal`. A handful of rows says nothing of a grid."""
    _, variance, step = data.statistics.scale
    is_known = data.total_weight >= POLICY.least_grid_rows * data.row_weight
    return layout.finest(step**2 / 12 * is_known, variance > 0)


@dataclass(frozen=True)
class Floor:
    layout: Layout
    dtype: DType  # in which the components will score rows
    value: Array | float  # added to every variance
    may_rise: bool = False  # where a covariance still cannot be factored
    rounding: Array | None = None  # R. With none, the floor is scikit-learn's, and costs nothing.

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

    def apply(
        self,
        means: Array,
        covariances: Array,
        earlier: Gaussians | None,
        fractions: Array | None = None,
        is_kept: Array | None = None,
    ) -> Gaussians:
        """Components with the floor, or each one's fraction of it, and any `earlier` raise.

        Where `is_kept`, the earlier covariance stays as it is.
        """
        layout, raised = self.layout, earlier.raised if earlier else Raise()
        covariances = covariances.copy()
        variances = layout.diagonal(covariances)
        variances += self.value if fractions is None else self.value * fractions[:, None]
        variances += raised.added
        fractions = np.ones(len(variances)) if fractions is None else fractions
        if earlier is not None and is_kept is not None:
            layout.stack(covariances)[is_kept] = layout.stack(earlier.covariances)[is_kept]
            fractions = fractions * ~is_kept
        factors = self.factor(covariances)
        if self.rounding is not None:
            fractions = fractions if factors is None else fractions * self._narrow(factors)
            if fractions.any():
                self._widen(covariances, fractions)
                factors = self.factor(covariances)
        if factors is not None:
            found = Gaussians(layout, means, factors, covariances, raised)
            if self.dtype == FLOAT64 or fits_float32(found):
                return self.charged(found)
        if self.dtype == FLOAT32:
            raise NeedsFloat64
        if not self.may_rise:
            raise SingularError(
                "Fitting the mixture model failed because some components have ill-defined "
                "empirical covariance (for instance caused by singleton or collapsed samples). "
                "Try to decrease the number of components, increase reg_covar, or scale the input "
                'data. reg_covar="auto" finds a floor that works.'
            )
        return self.charged(self._raised(means, covariances, raised))

    def charged(self, gaussians: Gaussians) -> Gaussians:
        """With what each row's score pays for the floor, in each covariance."""
        if self.rounding is None:
            return gaussians
        layout, reach = self.layout, POLICY.rounding_reach
        precisions = layout.precision_diagonal(gaussians.factors).reshape(-1, len(self.rounding))
        charges = np.maximum((precisions * self.value).sum(axis=1) - POLICY.free_floor, 0)
        if (is_narrow := self._narrow(gaussians.factors)).any():
            factors = layout.stack(gaussians.factors)[is_narrow]
            ratios = np.maximum(layout.relative_precisions(factors, reach * self.rounding), 1)
            charges[is_narrow] += (ratios - 1 - np.log(ratios)).sum(axis=1) / (reach - 1)
        if not charges.any():
            return gaussians
        repeats = layout.wishart_terms(gaussians.n_features)[1]
        return replace(gaussians, charges=repeats / 2 * charges)

    def _narrow(self, factors: Array) -> Array:
        """Which covariances might be within the taper. The others surely are not."""
        precisions = self.layout.precision_diagonal(factors)
        return np.atleast_1d(precisions @ self.rounding > 1 / POLICY.rounding_reach)

    def _widen(self, covariances: Array, fractions: Array) -> None:
        """Add each one's fraction of the tapered R. That is the exact M-step for `charged`."""
        assert self.rounding is not None
        stack, reach, chosen = self.layout.stack(covariances), POLICY.rounding_reach, fractions > 0
        shortfalls = self.layout.shortfalls(stack[chosen], reach * self.rounding)
        stack[chosen] += (shortfalls.T * (fractions / (reach - 1 + fractions))[chosen]).T

    def factor(self, covariances: Array) -> Array | None:
        """The precisions' factors, or None if the covariances are too near to singular."""
        try:
            factors = self.layout.factor(covariances)
        except np.linalg.LinAlgError:
            return None
        if self.may_rise and _is_too_thin(self.layout, covariances, factors, self.dtype):
            return None
        return factors

    def _raised(self, means: Array, covariances: Array, earlier: Raise) -> Gaussians:
        """Only matrices get here, since a floor makes any variance positive. It changes them."""
        matrices = self.layout.stack(covariances)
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
        raise ValueError("A covariance overflowed. Rescale X or sample_weight.")
