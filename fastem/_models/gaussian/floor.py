"""Keeping covariances fit to factor: `reg_covar`, and the limits of each precision."""

import warnings
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fastem._data.dataset import Dataset
from fastem._models.gaussian.layout import Layout
from fastem._typing import FLOAT32, FLOAT64, Array, DType

# A feature's variance over its variance given all the others. Rounding errors in a covariance
# are magnified this many times, so beyond these limits its thinnest direction is mostly noise.
_MOST_INFLATION = {FLOAT32: 1e4, FLOAT64: 1e13}
_LEAST_RAISE = 1e-12


class NeedsFloat64(Exception):
    """float32 cannot hold this model. The fit should be run again on widened rows."""


class SingularError(ValueError):
    """A covariance cannot be factored with the floor that the user chose."""


def _is_too_thin(shape: Layout, covariances: Array, factors: Array, dtype: DType) -> bool:
    inflation = shape.diagonal(covariances) * shape.precision_diagonal(factors)
    return not inflation.max() <= _MOST_INFLATION[dtype]


def fits_float32(shape: Layout, means: Array, covariances: Array, factors: Array) -> bool:
    precisions = shape.precision_diagonal(factors)
    rounding = (means - means.astype(np.float32)) ** 2 * precisions  # in variances
    is_in_range = precisions.max() < 1e30 and rounding.max() < 1e-5
    return is_in_range and not _is_too_thin(shape, covariances, factors, FLOAT32)


@dataclass
class Regulariser:
    shape: Layout
    dtype: DType
    floor: Array | float  # added to every variance
    may_raise_floor: bool
    largest_raise: float = field(default=0.0, init=False)  # as a share of the variance
    # What has been added to each variance. It stays: a floor that jumped about would stop EM
    # from converging.
    _raised: Array | float = field(default=0.0, init=False)

    @classmethod
    def for_rows(cls, rows: Dataset, shape: Layout, reg_covar: Array | float | str) -> Self:
        if isinstance(reg_covar, str):
            return cls(shape, rows.dtype, shape.auto_floor(rows.summary.variance), True)
        return cls(shape, rows.dtype, np.float64(reg_covar), False)

    def apply(self, covariances: Array, means: Array, shares: Array | None = None) -> Array:
        """Add the floor, or each one's share of it, to `covariances` in place. Return factors."""
        variances = self.shape.diagonal(covariances)
        variances += self.floor if shares is None else self.floor * shares[:, None]
        variances += self._raised
        factors = self.factor(covariances)
        if self.dtype == np.float32 and (
            factors is None or not fits_float32(self.shape, means, covariances, factors)
        ):
            raise NeedsFloat64
        if factors is not None:
            return factors
        if not self.may_raise_floor:
            raise SingularError(
                "Fitting the mixture model failed because some components have ill-defined "
                "empirical covariance (for instance caused by singleton or collapsed samples). "
                "Try to decrease the number of components, increase reg_covar, or scale the input "
                'data. reg_covar="auto" finds a floor that works.'
            )
        # Only matrices get here: with a floor, variances are always positive.
        matrices = covariances.reshape(-1, *covariances.shape[-2:])
        before = self.shape.diagonal(covariances).copy()
        if 2 * sum(self.factor(matrix) is None for matrix in matrices) > len(matrices):
            # The columns themselves are redundant. Unequal floors would then be all that the
            # components competed on, so every one gets the same, with room to grow.
            self.shape.diagonal(covariances)[...] += _LEAST_RAISE * np.median(before, axis=0)
            self.largest_raise = max(self.largest_raise, _LEAST_RAISE)
        factors = np.reshape([self._raise_floor(matrix) for matrix in matrices], covariances.shape)
        self._raised = self._raised + (self.shape.diagonal(covariances) - before)
        return factors

    def warn_if_raised(self, stacklevel: int) -> None:
        if self.largest_raise:
            warnings.warn(
                "A covariance was singular, so reg_covar was raised by up to "
                f"{self.largest_raise:.0e} of each variance. Some columns may be "
                "redundant, or a component may have fewer rows than there are features.",
                RuntimeWarning,
                stacklevel=stacklevel + 1,
            )

    def restart(self) -> None:
        """Forget the raised floors, which belong to the last start's components."""
        self._raised = 0.0

    def factor(self, covariances: Array) -> Array | None:
        """The precisions' factors, or None if the covariances are too near to singular."""
        try:
            factors = self.shape.factor(covariances)
        except np.linalg.LinAlgError:
            return None
        if self.may_raise_floor and _is_too_thin(self.shape, covariances, factors, self.dtype):
            return None
        return factors

    def _raise_floor(self, matrix: Array) -> Array:
        diagonal = self.shape.diagonal(matrix)
        variances = diagonal.copy()
        for share in (0, *_LEAST_RAISE * np.logspace(0, 12, 13)):
            diagonal[:] = variances * (1 + share)
            if (factor := self.factor(matrix)) is not None:
                self.largest_raise = max(self.largest_raise, share)
                return factor
        raise ValueError("A covariance overflowed. Rescale X or sample_weight.")
