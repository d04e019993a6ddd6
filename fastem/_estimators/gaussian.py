"""What the Gaussian mixtures share: the course of a fit, and scoring from public attributes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.mixture._base import BaseMixture
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.validation import check_is_fitted

from fastem._data.arrays import float_type
from fastem._data.dataset import Dataset
from fastem._data.validation import check_parameter
from fastem._engine.loop import Loop, Result, gain_below
from fastem._estimators.base import (
    REFINE_CONSTRAINT,
    check_same_columns,
    fitting_rows,
    scoring_table,
)
from fastem._estimators.blockwise import by_blocks
from fastem._estimators.checkpoints import Callback, watcher
from fastem._estimators.conditioning import Conditioning
from fastem._estimators.density import MixtureMethods
from fastem._estimators.mixture_stepwise import take_step
from fastem._estimators.sklearn_private import (
    InheritedSteps,
    own_steps,
    refuse_with_own_steps,
    unless_overridden,
)
from fastem._estimators.stepwise import Instalment, remember_rows
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.family import Mixture, draw, overall_moments, weighted_gaussians
from fastem._models.gaussian.floor import NeedsFloat64, Regulariser, fits_float32
from fastem._models.gaussian.layout import SHAPES, Layout
from fastem._typing import FLOAT64, Array, DType, Seed

CONSTRAINTS = {
    "reg_covar": [*BaseMixture._parameter_constraints["reg_covar"], StrOptions({"auto"})],
    "init_params": [*BaseMixture._parameter_constraints["init_params"], "array-like"],
    "refine": REFINE_CONSTRAINT,
}


# A smaller gain a row is lost in float32's rounding, and stopping would be left to luck.
_LEAST_FLOAT32_TOL = 1e-6


class Plan(NamedTuple):
    """A fit whose arguments have been checked."""

    build_model: Callable[[Dataset, Regulariser], Any]
    is_random: bool  # whether restarts would differ
    bound_unit: float = 1.0  # the weight for which `tol` and `lower_bound_` are stated


class KernelMixture(MixtureMethods, Conditioning, InheritedSteps, ABC):
    """Goes before one of scikit-learn's mixtures among a class's bases."""

    # Set by scikit-learn's constructor.
    covariance_type: str
    tol: float
    reg_covar: float | str
    n_init: int
    warm_start: bool
    verbose: int
    verbose_interval: int

    _takes_missing = True

    @abstractmethod
    def _plan(self, rows: Dataset) -> Plan: ...

    @abstractmethod
    def _keep_fit(self, model: Any, params: Any, dtype: DType) -> None: ...

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        callback: Callback = None,
    ) -> Self:
        """Fit by EM. A row of weight w counts as w copies of the row; `y` is ignored.

        After each iteration, `callback` gets a fitted copy of the estimator, and may return True
        to stop.
        """
        if own_steps(self):
            self._fit_by_steps(X, sample_weight=sample_weight, callback=callback)
            return self
        rows = fitting_rows(
            self, X, sample_weight, min_rows=1 if getattr(self, "prior", None) else 2
        )
        plan, rng = self._checked_plan(rows), check_random_state(self.random_state)
        rows = rows.in_safe_precision()
        dtype = rows.dtype
        if 0 < self.tol / plan.bound_unit < _LEAST_FLOAT32_TOL:
            rows = rows.widened()
        rng_state = rng.get_state() if rows.dtype == np.float32 else None
        try:
            model, result = self._run(plan, rows, rng, callback)
        except NeedsFloat64:
            result = None
        if result is None:  # outside the handler, whose traceback holds the float32 copy
            rng.set_state(rng_state)
            rows, dtype = rows.widened(), FLOAT64
            model, result = self._run(plan, rows, rng, callback)
        model.regulariser.warn_if_raised(stacklevel=2)
        self._finish(plan, rows, model, result, dtype)
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        step_size: float | None = None,
        total_weight: float | None = None,
    ) -> Self:
        """One step of stepwise EM on a batch of rows.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`. The first batch gives the start, so it must be like the whole.
        step_size : float, optional
            The batch's share in the running statistics. By default it shrinks as rows are seen.
        total_weight : float, optional
            The weight of the whole data, against which a prior is weighed. By default that of
            all rows so far, which is too much if rows come more than once.
        """
        refuse_with_own_steps(self, partial_fit=True)
        batch = Instalment.of(self, X, sample_weight, step_size, "means_")
        take_step(self, batch, total_weight)
        return self

    @by_blocks
    @unless_overridden
    def predict(self, X: Any) -> Array:
        """The most probable component for each row."""
        table, dtype = self._scoring_input(X)
        return self._classifier().labels(table, dtype)

    @by_blocks
    @unless_overridden
    def predict_proba(self, X: Any) -> Array:
        """Each component's posterior probability for each row."""
        table, dtype = self._scoring_input(X)
        return self._classifier().responsibilities(table, dtype)

    @by_blocks
    @unless_overridden
    def score_samples(self, X: Any) -> Array:
        """The log density of each row."""
        table, dtype = self._scoring_input(X)
        return self._density().log_density(table, dtype)

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> tuple[Array, Array]:
        """Rows in random order, and their components. The seed defaults to the estimator's."""
        check_is_fitted(self, "means_")
        rng = self._sampler(n_samples, random_state)
        weights, means, covariances = self._attributes("covariances_")
        if self._shape.diagonal(covariances).min() < 0:
            raise ValueError("covariances_ has a negative variance.")
        roots = self._shape.roots(covariances, means.shape)
        return draw(weights, means, *roots, int(n_samples), rng)

    def __sklearn_tags__(self) -> Any:
        # Skip scikit-learn's mixture, which only claims support for other array libraries.
        tags = BaseMixture.__sklearn_tags__(self)
        tags.input_tags.allow_nan = True
        return tags

    @property
    def _width(self) -> int:
        check_is_fitted(self, "means_")
        return len(self.means_[0])

    @property
    def _shape(self) -> Layout:
        return SHAPES[self.covariance_type]

    def _size(self, rows: Dataset) -> tuple[int, int]:
        return int(self.n_components), rows.n_features

    def _is_warm(self) -> bool:
        return self.warm_start and hasattr(self, "precisions_cholesky_")

    def _check_warm_size(self, rows: Dataset) -> None:
        if np.shape(self.means_) != self._size(rows):
            raise ValueError(
                "warm_start needs the (n_components, n_features) of the current model, "
                f"{np.shape(self.means_)}, but got {self._size(rows)}."
            )

    def _checked_plan(self, rows: Dataset) -> Plan:
        self._shape.check_size(*self._size(rows))
        if self._is_warm():
            check_same_columns(self, rows)
        return self._plan(rows)

    def _run(
        self, plan: Plan, rows: Dataset, rng: np.random.RandomState, callback: Callback
    ) -> tuple[Any, Result[Any]]:
        model = plan.build_model(rows, Regulariser.for_rows(rows, self._shape, self.reg_covar))
        has_converged = gain_below(self.tol / plan.bound_unit)
        # In float64, so that a fit that is resumed loses nothing.
        watch = watcher(
            self, callback, lambda twin, result: twin._finish(plan, rows, model, result, FLOAT64)
        )
        loop = Loop(self.max_iter, has_converged, self.verbose and self.verbose_interval, watch)
        if self._is_warm():
            bound = getattr(self, "lower_bound_", -math.inf) / plan.bound_unit
            return model, loop.climb(model, rows, model.initialize(rows, rng), bound)
        return model, loop.fit(model, rows, self.n_init if plan.is_random else 1, rng)

    def _finish(
        self, plan: Plan, rows: Dataset, model: Any, result: Result[Any], dtype: DType
    ) -> None:
        remember_rows(self, rows)
        self._keep_fit(model, result.params, dtype)
        self._record(result, plan.bound_unit)

    def _feature_moments(self) -> tuple[Array, Array]:
        weights, means, covariances = self._attributes("covariances_")
        return overall_moments(weights, means, self._shape.diagonal(covariances))

    def _keep(self, params: Mixture, dtype: DType) -> None:
        if dtype == np.float32 and not fits_float32(
            params.shape, params.means, params.covariances, params.factors
        ):
            dtype = FLOAT64
        arrays = params.weights, params.means, params.covariances, params.factors
        self.weights_, self.means_, self.covariances_, self.precisions_cholesky_ = (
            array.astype(dtype, order="C") for array in arrays
        )
        self.precisions_ = params.shape.precisions(params.factors).astype(dtype)

    def _attributes(self, spreads: str) -> tuple[Array, Array, Array]:
        """Weights, means and the attribute named, checked because users may have assigned them."""
        means = check_parameter(self.means_, "means_", (len(self.means_), len(self.means_[0])))
        weights = check_parameter(self.weights_, "weights_", means.shape[:1])
        if weights.min() < 0 or not weights.any():
            raise ValueError("weights_ must be positive or zero, and not all zero.")
        dimensions = self._shape.dimensions(*means.shape)
        return weights, means, check_parameter(getattr(self, spreads), spreads, dimensions)

    def _factored_attributes(self) -> tuple[Array, Array, Array]:
        weights, means, factors = self._attributes("precisions_cholesky_")
        return weights, means, self._shape.canonical(factors)

    def _scoring_input(self, X: Any) -> tuple[Array, DType]:
        table = scoring_table(self, X, "means_")
        return table, float_type(table, np.asarray(self.means_))

    def _as_mixture(self, features: Array | None = None) -> Mixture:
        weights, means, factors = self._factored_attributes()
        whole = Mixture(self._shape, weights, means, self._attributes("covariances_")[2], factors)
        return whole if features is None else whole.marginal(features)

    def _density(self) -> Gaussians:
        return weighted_gaussians(self._shape, *self._factored_attributes())

    def _classifier(self) -> Gaussians:
        """The scores whose softmax is the responsibilities."""
        return self._density()

    @unless_overridden
    def _estimate_weighted_log_prob(self, X: Any, xp: Any = None) -> Array:
        table, dtype = self._scoring_input(X)
        return self._classifier().log_joint(table, dtype)
