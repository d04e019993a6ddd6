"""Keeping covariances fit to factor: `reg_covar`, and the limits of each precision."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fastem._data.dataset import Dataset
from fastem._errors import NeedsFloat64
from fastem._models.gaussian.components import Gaussians, Raise
from fastem._models.gaussian.layout import Layout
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


@dataclass(frozen=True)
class Floor:
    layout: Layout
    dtype: DType  # in which the components will score rows
    value: Array | float  # added to every variance
    may_rise: bool = False  # where a covariance still cannot be factored

    @classmethod
    def for_data(cls, data: Dataset, layout: Layout, reg_covar: Array | float | str) -> Self:
        if isinstance(reg_covar, str):
            return cls(layout, data.dtype, layout.auto_floor(data.statistics.variance), True)
        return cls(layout, data.dtype, np.float64(reg_covar))

    def apply(
        self,
        means: Array,
        covariances: Array,
        earlier: Gaussians | None,
        fractions: Array | None = None,
    ) -> Gaussians:
        """Components with the floor, or each one's fraction of it, and any `earlier` raise."""
        covariances, raised = covariances.copy(), earlier.raised if earlier else Raise()
        variances = self.layout.diagonal(covariances)
        variances += self.value if fractions is None else self.value * fractions[:, None]
        variances += raised.added
        if (factors := self.factor(covariances)) is not None:
            found = Gaussians(self.layout, means, factors, covariances, raised)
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
        return self._raised(means, covariances, raised)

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
        matrices = covariances.reshape(-1, *covariances.shape[-2:])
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
