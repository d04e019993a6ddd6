"""`StudentMixture`."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, DensityMixin

from fastem._data.dataset import Dataset
from fastem._data.validation import check_mixing_weights, check_parameter
from fastem._data.views import float_type
from fastem._engine.driver import Fit
from fastem._engine.protocol import Start
from fastem._estimators.base import Attributes
from fastem._estimators.density import DensityEstimator, icl
from fastem._estimators.gaussian import warn_of_raise
from fastem._estimators.remembering import remembered
from fastem._estimators.sklearn_private import MIXTURE, constrained, one_of
from fastem._models.families.degrees_of_freedom import kind_of
from fastem._models.families.student import Student, Students
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.covariance_types import COVARIANCE_TYPES, FAMILIES
from fastem._models.gaussian.family import maximum_likelihood
from fastem._models.gaussian.floor import fits_float32
from fastem._models.gaussian.layout import Layout
from fastem._models.mixture import Mixture, MixtureParams
from fastem._starts.family import FamilyStart
from fastem._starts.student import StudentBuilder
from fastem._typing import FLOAT32, FLOAT64, Array, DType, Seed

_DF_RANGE = 0.1, 1e12  # of those that are given


@constrained(**MIXTURE, df=[*one_of("estimate", "shared"), Real, "array-like"])
class StudentMixture(DensityEstimator, DensityMixin, BaseEstimator):
    """A mixture of multivariate Student-t's, for clusters that have heavy tails.

    NaN in X is a missing value.

    Parameters
    ----------
    n_components : int, default=1
        The number of mixture components.
    covariance_type : str, default="full"
        The form of the scale matrices: any that `GaussianMixture` takes.
    df : "estimate", "shared", float or array of shape (n_components,), default="estimate"
        The degrees of freedom: estimated for each component, estimated as one for all, or given.
        Estimates lie from 0.5 to 10,000, where a component is all but Gaussian.
    tol, reg_covar, max_iter, n_init, init_params, random_state, warm_start, verbose, refine, \
accelerate
        As for `GaussianMixture`.

    Attributes
    ----------
    weights_ : array of shape (n_components,)
        Each component's mixing proportion.
    means_ : array of shape (n_components, n_features)
        Each component's location.
    scales_ : array
        The scale matrices, shaped like `GaussianMixture.covariances_`. With over 2 degrees of
        freedom, a component's covariance is its scale times df / (df − 2).
    df_ : array of shape (n_components,)
        Each component's degrees of freedom.
    converged_, n_iter_, lower_bound_, lower_bounds_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    weights_: Array
    means_: Array
    scales_: Array
    df_: Array

    _parameter_attributes = "means_", "weights_", "scales_", "df_"
    _takes_missing = True

    def __init__(
        self,
        n_components: int = 1,
        covariance_type: str = "full",
        df: str | float | ArrayLike = "estimate",
        *,
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        max_iter: int = 2000,
        n_init: int = 1,
        init_params: str | ArrayLike = "kmeans",
        random_state: Seed = None,
        warm_start: bool = False,
        verbose: int = 0,
        refine: str | bool = "auto",
        accelerate: str | bool = "auto",
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.df = df
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.refine = refine
        self.accelerate = accelerate

    icl = icl

    @property
    def _layout(self) -> Layout:
        return COVARIANCE_TYPES[self.covariance_type]

    def _covariance_types(self) -> Sequence[str]:
        return list(FAMILIES)

    def _min_rows(self) -> int:
        return 2

    def _check(self, data: Dataset) -> None:
        self._layout.check_size(int(self.n_components), data.n_features)
        self._df()

    def _df(self) -> Array | str:
        if isinstance(self.df, str):
            return self.df
        return _check_df(self.df, "df", (int(self.n_components),)[: np.ndim(self.df)])

    def _model(self, data: Dataset) -> Mixture[Students]:
        plain: Any = maximum_likelihood(data, self._layout, self.reg_covar)
        return Mixture(Student.of(plain.family, data, self._df()), plain.weights)

    def _starts(self, data: Dataset, rng: np.random.RandomState) -> Sequence[Start]:
        split = self._split(data)
        return self._restarts(FamilyStart(split, StudentBuilder.of), split)

    def _warn_of_params(self, params: MixtureParams[Students]) -> None:
        warn_of_raise(params.components.gaussians)

    def _export(self, model: Any, params: MixtureParams[Students], dtype: DType) -> Attributes:
        found, df = params.components.gaussians, params.components.df
        dtype = FLOAT32 if dtype == FLOAT32 and fits_float32(found) else FLOAT64
        arrays = found.means, params.weights, found.covariances, df
        pairs = zip(self._parameter_attributes, arrays, strict=True)
        return {name: array.astype(dtype, order="C") for name, array in pairs}

    @remembered("covariance_type", "df")
    def _params(self) -> MixtureParams[Students]:
        size, layout = (len(self.means_), len(self.means_[0])), self._layout
        means = check_parameter(self.means_, "means_", size)
        scales = check_parameter(self.scales_, "scales_", layout.dimensions(*size))
        layout.check(scales, "scales_")
        df = _check_df(self.df_, "df_", size[:1])
        components = Students(Gaussians.of(layout, means, scales), df, kind_of(self.df))
        return MixtureParams(check_mixing_weights(self.weights_, size[0]), components)

    def _precision(self, table: Array) -> DType:
        return float_type(table, np.asarray(self.means_))

    def _likelihood_behind(self, fit: Fit[Any]) -> float:
        """The bound includes the variance floor's penalty, which is taken out here."""
        charges = fit.statistics.counts * fit.result.params.components.gaussians.charges
        return super()._likelihood_behind(fit) + float(charges.sum())

    def _kind(self) -> Attributes:
        return super()._kind() | {"covariance type": self.covariance_type}

    def _profile(self) -> dict[str, Array]:
        params = self._params()
        found = params.components
        return {"weights": params.weights, "df": found.df, "means": found.gaussians.means}

    def _estimates(self) -> tuple[dict[str, Array], dict[str, Array]]:
        scales, is_shared = {"scales": np.asarray(self.scales_)}, self._layout.name == "tied"
        return (self._profile(), scales) if is_shared else (self._profile() | scales, {})


def _check_df(value: Any, name: str, shape: tuple[int, ...]) -> Array:
    found, (least, most) = check_parameter(value, name, shape), _DF_RANGE
    if not least * (1 - 1e-6) <= found.min() <= found.max() <= most * (1 + 1e-6):
        raise ValueError(f"{name} must be from {least:g} to {most:g}.")
    return found
