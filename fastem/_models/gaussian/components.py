"""Gaussian components as values: how they score rows, draw them and fill in missing values."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fastem._kernels.micro.moments import POOLED_PRODUCTS
from fastem._kernels.micro.scores import WHITENED, GaussianTables, gaussian_scorer, pack_triangles
from fastem._kernels.micro.stages import Scorer
from fastem._kernels.passes.sampling import SamplerTables, sampling_pass
from fastem._models.family import Components
from fastem._models.gaussian.conditioning import Conditioner
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.moments import TOLERATED_LOSS
from fastem._models.mixture import MixtureParams
from fastem._typing import FLOAT64, Array


class Raise(NamedTuple):
    """How far the floor has had to rise for the covariances to be factored."""

    added: Array | float = 0.0  # to each variance
    largest: float = 0.0  # as a fraction of the variance


NO_RAISE = Raise()


@dataclass(frozen=True)
class Gaussians(Components):
    """Component k is N(means[k], (U Uᵀ)⁻¹), where U is factors[k]."""

    layout: Layout
    means: Array
    factors: Array
    known_covariances: Array | None = None
    # A raise stays for the rest of a run: a floor that jumped about would stop EM from converging.
    raised: Raise = NO_RAISE
    charges: Array | float = 0.0  # during a fit, what each row's score pays for the floor

    @classmethod
    def of(cls, layout: Layout, means: Array, covariances: Array) -> Self:
        return cls(layout, means, layout.factor(covariances), covariances)

    @functools.cached_property
    def covariances(self) -> Array:
        known = self.known_covariances
        return self.layout.covariances(self.factors) if known is None else known

    @property
    def n_features(self) -> int:
        return self.means.shape[1]

    @property
    def n_parameters(self) -> int:
        return count_parameters(self.layout, len(self.means), self.n_features, ["weights"])

    @property
    def log_bias(self) -> Array | float:
        return -self.charges

    def scorer(self, log_weights: Array, cutoffs: Array) -> Scorer:
        return gaussian_scorer(self.tables(log_weights, cutoffs))

    def tables(self, log_weights: Array, cutoffs: Array, may_whiten: bool = True) -> GaussianTables:
        """The components as kernels read them, in the precision of `cutoffs`."""
        layout, means, dtype = self.layout, self.means, cutoffs.dtype
        log_determinants = layout.log_determinants(self.factors, self.n_features)
        constants = log_weights + log_determinants - self.n_features / 2 * math.log(2 * math.pi)
        factors = layout.kernel_factors(self.factors) * math.sqrt(0.5)
        form, origin = layout.score_form, means[0]
        if may_whiten and layout.moment_kind == POOLED_PRODUCTS:
            # A shared factor can be applied once for all, if one origin is near to every mean.
            origin = ((means.min(axis=0) + means.max(axis=0)) / 2).astype(dtype)
            remoteness = (means - origin) ** 2 * layout.precision_diagonal(self.factors)
            if remoteness.max() < TOLERATED_LOSS**2:
                form, means = WHITENED, (means - origin) @ factors[0].T
        factors = factors if layout.is_diagonal else pack_triangles(factors)
        offset = float(constants.max())
        arrays = constants - offset, means, factors, origin, cutoffs
        return GaussianTables(form, offset, *(array.astype(dtype, order="C") for array in arrays))

    def conditioner(
        self, log_weights: Array, cutoffs: Array | float, weights: Array | None = None
    ) -> Conditioner:
        """For rows with missing values. One with no values at all gets the `weights`."""
        tables = self.tables(
            log_weights, np.full(len(self.means), cutoffs, FLOAT64), may_whiten=False
        )
        with np.errstate(divide="ignore"):
            log_priors = log_weights if weights is None else np.log(weights)
        return Conditioner.of(tables, self.layout.kernel_factors(self.factors), log_priors)

    def infer_incomplete(
        self, mixture: "GaussianParams", X: Array, wanted: str, cutoff: float, out: Array
    ) -> bool:
        return self.conditioner(mixture.log_weights, cutoff, mixture.weights).infer(X, wanted, out)

    def impute(
        self,
        mixture: "GaussianParams",
        X: Array,
        deviations: Array | None,
        rng: np.random.Generator | None,
    ) -> None:
        self.conditioner(mixture.log_weights, -np.inf).impute(X, deviations, rng)

    def draw(self, weights: Array, n_rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
        roots = self.layout.roots(self.covariances, self.means.shape)
        return draw_gaussians(weights, self.means, *roots, n_rows, rng)

    def only(self, k: int) -> "Gaussians":
        own = slice(None) if self.layout.name == "tied" else slice(k, k + 1)
        return Gaussians(self.layout, self.means[k : k + 1], self.factors[own])

    def marginal(self, features: Array) -> "Gaussians":
        covariances = self.layout.select(self.covariances, features)
        return Gaussians.of(self.layout, self.means[:, features], covariances)


GaussianParams = MixtureParams[Gaussians]


def count_parameters(
    layout: Layout, n_components: int, n_features: int, fixed: Collection[str] = ()
) -> int:
    """The free parameters of a Gaussian mixture."""
    sizes = {
        "weights": n_components - 1,
        "means": n_components * n_features,
        "covariances": layout.n_parameters(n_components, n_features),
    }
    return sum(size for name, size in sizes.items() if name not in fixed)


def draw_gaussians(
    weights: Array,
    means: Array,
    deviations: Array,
    loadings: Array,
    n_rows: int,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Rows, and their components, whose covariances are diag(deviations²) + loadingsᵀ loadings."""
    tables = SamplerTables.of(weights, means, deviations, loadings)
    return sampling_pass(tables, n_rows, int(rng.integers(2**63)))
