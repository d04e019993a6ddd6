"""The four layouts of covariances: their storage and linear algebra, as scikit-learn has them.

A precision is factored as U Uᵀ with U upper triangular, or is the square of U for variances.
`blocks.py` has some of the same algebra, one covariance at a time, for compiled code. These forms
take whole arrays as users give them, and need no compiling.
"""

import contextlib
import math
from abc import ABC, abstractmethod

import numpy as np
from scipy.linalg.lapack import dtrtri

from fastem._kernels.micro import moments, scores
from fastem._kernels.runtime.vectors import dense
from fastem._models.gaussian.blocks import add_outers
from fastem._models.gaussian.constraints import CONSTRAINTS, count_free, likeliest_under
from fastem._policy import POLICY
from fastem._typing import Array

# 2 GiB in float64. A fit holds several arrays of this size at once.
MOST_ENTRIES = 2**28


class Layout(ABC):
    """One of the four, with the `code` of the covariance family that is to be fitted in it."""

    name: str
    requirement: str  # what a covariance or precision must be
    moment_kind: int  # which second moments the mixture pass must sum
    score_form: int  # how kernels read `kernel_factors`
    is_diagonal = False

    def __init__(self, code: str) -> None:
        self.code, self.constraint = code, CONSTRAINTS.get(code)

    @abstractmethod
    def dimensions(self, n_components: int, n_features: int) -> tuple[int, ...]: ...

    @abstractmethod
    def support(self, counts: Array) -> Array:
        """The weight behind each covariance, ready to broadcast against it."""

    @abstractmethod
    def diagonal(self, array: Array) -> Array:
        """A view of the variances: (covariances, features), either of which may be just 1."""

    @abstractmethod
    def factor(self, covariances: Array) -> Array:
        """U for these covariances. Raises `LinAlgError` unless they are positive definite."""

    @abstractmethod
    def factor_precisions(self, precisions: Array) -> Array:
        """U for these precisions, likewise."""

    @abstractmethod
    def precisions(self, factors: Array) -> Array: ...

    @abstractmethod
    def covariances(self, factors: Array) -> Array: ...

    @abstractmethod
    def is_symmetric(self, array: Array) -> bool: ...

    @abstractmethod
    def kernel_factors(self, factors: Array) -> Array:
        """Uᵀ as `GaussianTables.factors`."""

    @abstractmethod
    def wishart_terms(self, n_features: int) -> tuple[int, int, int]:
        """A precision as independent Wishart matrices down a diagonal.

        Returns their size, how many times each is repeated, and how many different ones there are.
        """

    @abstractmethod
    def roots(self, covariances: Array, size: tuple[int, ...]) -> tuple[Array, Array]:
        """Deviations and loadings, as `draw_gaussians` takes them, for means of this size."""

    def n_parameters(self, n_components: int, n_features: int) -> int:
        return count_free(self.code, n_components, n_features)

    def from_second_moments(self, second: Array) -> Array:
        """What the mixture pass returns for `moment_kind`, in this layout."""
        return second

    def canonical(self, factors: Array) -> Array:
        """The U described above, from any square root of the same precisions."""
        return self.factor_precisions(self.precisions(factors))

    def blocks(self, array: Array) -> Array:
        """A stack, as in `blocks.py`. It is a view, if routines can take the array as it lies."""
        return dense(array).reshape(self.block_shape(array.shape))

    def block_shape(self, dimensions: tuple[int, ...]) -> tuple[int, ...]:
        return (*dimensions, 1, 1)[:3] if self.is_diagonal else (1, *dimensions)[-3:]

    def outer(self, counts: Array, vectors: Array) -> Array:
        """The scatter of counts[k] copies of vectors[k] about zero."""
        found = np.zeros(self.dimensions(*vectors.shape))
        add_outers(self.blocks(found), dense(counts), dense(vectors), 1.0)
        return found

    def matrices(self, covariances: Array, n_components: int, features: Array) -> Array:
        """The covariances of some features, as (K, features, features)."""
        found = self.select(covariances, features)
        return np.broadcast_to(found, (n_components, len(features), len(features)))

    def select(self, covariances: Array, features: Array) -> Array:
        """The covariances of some features, in this layout."""
        return covariances[..., features[:, None], features]

    def one_component(self, n_features: int) -> tuple[int, ...]:
        """The dimensions of a single covariance."""
        return self.dimensions(1, n_features)[1:]

    def n_spanned(self, n_features: int) -> int:
        """The dimensions that one component's own rows must span."""
        return 1

    def pool(self, counts: Array) -> Array:
        """The weight behind each covariance: (K,), or (1,) if there is only one."""
        return np.ravel(self.support(counts))

    def check_size(self, n_components: int, n_features: int) -> None:
        dimensions = self.dimensions(n_components, n_features)
        if math.prod(dimensions) > MOST_ENTRIES:
            raise ValueError(
                f"Covariances of shape {dimensions} are over the limit of 2**28 numbers. Use fewer "
                'features or components, or a cheaper covariance_type: "diag" or "spherical".'
            )

    def check(self, array: Array, name: str) -> None:
        """Raise a ValueError unless the array could be covariances or precisions."""
        with contextlib.suppress(np.linalg.LinAlgError):
            self.factor_precisions(array)
            if self.is_symmetric(array):
                return
        raise ValueError(f"'{self.name} {name}' should be {self.requirement}")

    def meets_constraint(self, covariances: Array) -> bool:
        """To about three digits, since the covariances may have been copied from a printout."""
        if self.constraint is None:
            return True
        stack = self.blocks(covariances)
        found = likeliest_under(self.constraint, stack, np.ones(len(stack)), stack)
        size = np.sqrt(self.diagonal(covariances))[..., None]
        limits = 1e-3 * size * (size if self.is_diagonal else size.mT)
        return bool((np.abs(found - stack) <= limits).all())

    def precision_diagonal(self, factors: Array) -> Array:
        return self.diagonal(factors) ** 2

    def log_determinants(self, factors: Array, n_features: int) -> Array:
        """log det U, which is half that of the precision."""
        diagonal = self.diagonal(factors)
        return np.log(diagonal).sum(axis=-1) * (n_features / diagonal.shape[-1])

    def natural_variance(self, variance: Array) -> Array:
        """The squared unit in which to measure each feature, given its variance."""
        return variance

    def finest(self, values: Array, is_varying: Array) -> Array:
        """For each entry of `diagonal`, the least value among those of its features that vary."""
        return values

    def auto_floor(self, variance: Array) -> Array:
        """`reg_covar="auto"` for features of this variance, ready to add to `diagonal`."""
        return POLICY.variance_floor * np.where(variance > 0, np.minimum(variance, 1), 1)


class Full(Layout):
    name, moment_kind, score_form = "full", moments.PRODUCTS, scores.TRIANGULAR
    requirement = "symmetric, positive-definite"

    def dimensions(self, n_components: int, n_features: int) -> tuple[int, ...]:
        return n_components, n_features, n_features

    def n_spanned(self, n_features: int) -> int:
        return n_features

    def support(self, counts: Array) -> Array:
        return counts[:, None, None]

    def diagonal(self, array: Array) -> Array:
        return np.einsum("kii->ki", array if array.ndim == 3 else array[None])

    def factor(self, covariances: Array) -> Array:
        return _invert_upper(np.linalg.cholesky(covariances).mT)

    def factor_precisions(self, precisions: Array) -> Array:
        # With the features reversed, Cholesky's lower factor is the upper one that is wanted.
        return np.linalg.cholesky(precisions[..., ::-1, ::-1])[..., ::-1, ::-1]

    def precisions(self, factors: Array) -> Array:
        return factors @ factors.mT

    def covariances(self, factors: Array) -> Array:
        inverse = _invert_upper(factors)
        return inverse.mT @ inverse

    def precision_diagonal(self, factors: Array) -> Array:
        return np.einsum("...ij,...ij->...i", factors, factors)

    def is_symmetric(self, array: Array) -> bool:
        size = np.sqrt(np.abs(self.diagonal(array)))
        return bool((np.abs(array - array.mT) <= 1e-5 * size[..., None] * size[..., None, :]).all())

    def canonical(self, factors: Array) -> Array:
        below = np.tri(factors.shape[-1], k=-1, dtype=bool)
        if factors.any(where=below) or self.diagonal(factors).min() <= 0:
            return super().canonical(factors)
        return factors

    def kernel_factors(self, factors: Array) -> Array:
        return factors.mT.reshape(-1, *factors.shape[-2:])

    def wishart_terms(self, n_features: int) -> tuple[int, int, int]:
        return n_features, 1, 1

    def roots(self, covariances: Array, size: tuple[int, ...]) -> tuple[Array, Array]:
        return np.empty((size[0], 0)), square_root(covariances.reshape(-1, size[1], size[1]))


class Tied(Full):
    name, moment_kind = "tied", moments.POOLED_PRODUCTS

    def dimensions(self, n_components: int, n_features: int) -> tuple[int, ...]:
        return n_features, n_features

    def one_component(self, n_features: int) -> tuple[int, ...]:
        return n_features, n_features

    def n_spanned(self, n_features: int) -> int:
        return 1  # the covariance comes from the rows of all components

    def from_second_moments(self, second: Array) -> Array:
        return second[0]

    def support(self, counts: Array) -> Array:
        return counts.sum()


class Diagonal(Layout):
    name, moment_kind, score_form = "diag", moments.SQUARES, scores.DIAGONAL
    requirement, is_diagonal = "positive", True

    def dimensions(self, n_components: int, n_features: int) -> tuple[int, ...]:
        return n_components, n_features

    def support(self, counts: Array) -> Array:
        return counts[:, None]

    def diagonal(self, array: Array) -> Array:
        return array.reshape(len(array), -1)

    def factor(self, covariances: Array) -> Array:
        return 1 / self.factor_precisions(covariances)

    def factor_precisions(self, precisions: Array) -> Array:
        if not (precisions > 0).all():
            raise np.linalg.LinAlgError("A variance is not positive.")
        return np.sqrt(precisions)

    def precisions(self, factors: Array) -> Array:
        return factors**2

    def covariances(self, factors: Array) -> Array:
        return factors**-2

    def is_symmetric(self, array: Array) -> bool:
        return True

    def kernel_factors(self, factors: Array) -> Array:
        return self.diagonal(factors)[:, None]

    def wishart_terms(self, n_features: int) -> tuple[int, int, int]:
        return 1, 1, n_features

    def roots(self, covariances: Array, size: tuple[int, ...]) -> tuple[Array, Array]:
        return np.full(size, np.sqrt(self.diagonal(covariances))), np.empty((1, 0, size[1]))

    def matrices(self, covariances: Array, n_components: int, features: Array) -> Array:
        return self.diagonal(self.select(covariances, features))[..., None] * np.eye(len(features))

    def select(self, covariances: Array, features: Array) -> Array:
        return covariances[:, features]


class Spherical(Diagonal):
    name, score_form = "spherical", scores.ISOTROPIC

    def dimensions(self, n_components: int, n_features: int) -> tuple[int, ...]:
        return (n_components,)

    def from_second_moments(self, second: Array) -> Array:
        return second.mean(axis=1)

    def support(self, counts: Array) -> Array:
        return counts

    def wishart_terms(self, n_features: int) -> tuple[int, int, int]:
        return 1, n_features, 1

    def select(self, covariances: Array, features: Array) -> Array:
        return covariances

    def natural_variance(self, variance: Array) -> Array:
        return np.full_like(variance, variance.mean())  # this model itself compares the features

    def finest(self, values: Array, is_varying: Array) -> Array:
        return (values[is_varying] if is_varying.any() else values).min(keepdims=True)

    def auto_floor(self, variance: Array) -> Array:
        # A constant feature's floor has no unit, and would swamp features in small ones.
        varying = variance[variance > 0] if variance.any() else variance
        return super().auto_floor(varying).mean(keepdims=True)


LAYOUTS: dict[str, Layout] = {
    layout.name: layout for layout in (Full("VVV"), Tied("EEE"), Diagonal("VVI"), Spherical("VII"))
}


def _invert_upper(matrices: Array) -> Array:
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    return np.array([dtrtri(matrix)[0] for matrix in stack]).reshape(matrices.shape)


def square_root(covariance: Array) -> Array:
    """R with Rᵀ R = covariance, which may be singular and in any mix of units."""
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(covariance).mT
    variances = np.diagonal(covariance, axis1=-2, axis2=-1)[..., None, :]
    units = np.sqrt(np.maximum(variances, np.finfo(float).tiny))
    values, vectors = np.linalg.eigh(covariance / units / units.mT)
    return np.sqrt(np.maximum(values, 0))[..., None] * vectors.mT * units
