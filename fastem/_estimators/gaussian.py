"""What the two Gaussian mixtures share: scikit-learn's attributes, and the floor's warning."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.validation import check_parameter
from fastem._data.views import float_type
from fastem._engine.loop import Loop
from fastem._engine.protocol import Start
from fastem._engine.stepwise import State
from fastem._errors import warn
from fastem._estimators.base import Attributes
from fastem._estimators.density import DensityEstimator
from fastem._estimators.remembering import remembered
from fastem._formulas import mixture_moments
from fastem._models.gaussian.components import GaussianParams, Gaussians
from fastem._models.gaussian.covariance_types import COVARIANCE_TYPES, FAMILIES
from fastem._models.gaussian.floor import fits_float32
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.priors import running_covariance
from fastem._models.gaussian.regression import marginal
from fastem._models.mixture import Mixture, MixtureParams
from fastem._starts.gaussian import GaussianStart, overall_covariance
from fastem._typing import FLOAT32, FLOAT64, Array, DType


def warn_of_raise(gaussians: Gaussians) -> None:
    if largest := gaussians.raised.largest:
        warn(
            f"A covariance was singular, so reg_covar was raised by up to {largest:.0e} of "
            "each variance. Some columns may be redundant, or a component may have fewer rows "
            "than there are features.",
            RuntimeWarning,
        )


class GaussianEstimator(DensityEstimator):
    """Goes before one of scikit-learn's mixtures among a class's bases."""

    covariance_type: str
    reg_covar: float | str
    verbose_interval: int
    weights_: Array
    means_: Array
    covariances_: Array

    _takes_missing = True

    def _mixture(self, data: Dataset, covariance: Callable[[], Array]) -> Mixture[Gaussians]:
        """The model. An automatic prior follows `covariance`, which gives that of all the rows."""
        raise NotImplementedError

    @property
    def _layout(self) -> Layout:
        return COVARIANCE_TYPES[self.covariance_type]

    def _size(self, data: Dataset) -> tuple[int, int]:
        return int(self.n_components), data.n_features

    # Fitting

    def _covariance_types(self) -> Sequence[str]:
        return [code for code, layout in FAMILIES.items() if layout.constraint is None]

    def _min_rows(self) -> int:
        return 2

    def _check(self, data: Dataset) -> None:
        self._layout.check_size(*self._size(data))

    def _model(self, data: Dataset) -> Mixture[Gaussians]:
        return self._mixture(data, functools.partial(overall_covariance, data, self._layout))

    def _stepwise_model(
        self, batch: Dataset, params: Any, state: State, total: float
    ) -> Mixture[Gaussians]:
        if params is None:
            return self._model(batch)
        return self._mixture(batch, functools.partial(running_covariance, params, state, total))

    def _first_batch_start(self, batch: Dataset, rng: np.random.RandomState) -> Start:
        start = self._starts(batch, rng)[0]
        assert isinstance(start, GaussianStart)
        return replace(start, is_first_batch=True)

    def _loop(self, data: Dataset) -> Loop:
        tol = (
            self.tol
            if isinstance(self.tol, str)
            else self.tol / self._bound_unit(data.total_weight)
        )
        interval = self.verbose and self.verbose_interval
        return replace(super()._loop(data), tol=tol, progress_interval=interval)

    def _bound_so_far(self, data: Dataset) -> float:
        """As in scikit-learn, a warm start's first iteration is compared with the last fit's."""
        bound = getattr(self, "lower_bound_", -math.inf) if self._is_warm() else -math.inf
        return bound / self._bound_unit(data.total_weight)

    def _warn_of_params(self, params: GaussianParams) -> None:
        warn_of_raise(params.components)

    # Attributes

    def _export(self, model: Any, params: GaussianParams, dtype: DType) -> Attributes:
        gaussians = params.components
        dtype = FLOAT32 if dtype == FLOAT32 and fits_float32(gaussians) else FLOAT64
        arrays = {
            "weights_": params.weights,
            "means_": gaussians.means,
            "covariances_": gaussians.covariances,
            "precisions_cholesky_": gaussians.factors,
            "precisions_": gaussians.layout.precisions(gaussians.factors),
        }
        return {name: array.astype(dtype, order="C") for name, array in arrays.items()}

    @remembered("covariance_type", "background_weight_", "background_box_")
    def _density(self) -> GaussianParams:
        """As in scikit-learn, scores do not depend on `covariances_`."""
        weights, means, factors = self._checked("precisions_cholesky_")
        gaussians = Gaussians(self._layout, means, self._layout.canonical(factors))
        return self._with_background(MixtureParams(weights, gaussians))

    def _with_background(self, params: GaussianParams) -> GaussianParams:
        return params

    def _as_gaussians(self, features: Array | None = None) -> GaussianParams:
        """The density of these features or of all, with its covariances."""
        density = self._density()
        gaussians = replace(density.components, known_covariances=self._checked("covariances_")[2])
        found = replace(density, components=gaussians)
        return found if features is None else marginal(found, features)

    def _checked(self, spreads: str) -> tuple[Array, Array, Array]:
        """The weights, the means and the attribute that is named."""
        means = check_parameter(self.means_, "means_", (len(self.means_), len(self.means_[0])))
        weights = check_parameter(self.weights_, "weights_", means.shape[:1])
        if weights.min() < 0 or not weights.any():
            raise ValueError("weights_ must be positive or zero, and not all zero.")
        dimensions = self._layout.dimensions(*means.shape)
        return weights, means, check_parameter(getattr(self, spreads), spreads, dimensions)

    def _precision(self, table: Array) -> DType:
        return float_type(table, np.asarray(self.means_))

    def _draw(self, n_rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """As in scikit-learn, samples do not depend on the precisions."""
        weights, means, covariances = self._checked("covariances_")
        if self._layout.diagonal(covariances).min() < 0:
            raise ValueError("covariances_ has a negative variance.")
        unread = covariances  # in place of the factors
        gaussians = Gaussians(self._layout, means, unread, covariances)
        return self._with_background(MixtureParams(weights, gaussians)).draw(n_rows, rng)

    def _feature_moments(self) -> tuple[Array, Array]:
        weights, means, covariances = self._checked("covariances_")
        return mixture_moments(weights, means, self._layout.diagonal(covariances))

    # Reporting

    def _kind(self) -> Attributes:
        return super()._kind() | {"covariance type": self.covariance_type}

    def _profile(self) -> dict[str, Array]:
        weights, means, _ = self._checked("precisions_cholesky_")
        return {"weights": weights, "means": means}

    def _estimates(self) -> tuple[dict[str, Array], dict[str, Array]]:
        spreads = {"covariances": self._checked("covariances_")[2]}
        is_shared = self._layout.name == "tied"
        return (self._profile(), spreads) if is_shared else (self._profile() | spreads, {})
