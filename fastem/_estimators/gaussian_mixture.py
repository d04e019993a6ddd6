"""`GaussianMixture`."""

import math
import warnings
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.validation import check_is_fitted

from fastem._data.rows import Rows, float_type
from fastem._data.validation import (
    check_labels,
    check_mixing_weights,
    check_parameter,
)
from fastem._estimators.base import (
    REFINE_CONSTRAINT,
    fitting_rows,
    remember_columns,
    scoring_table,
    weighted_total,
)
from fastem._models.audition import Audition
from fastem._models.covariance import SHAPES, Shape
from fastem._models.gaussian_mixture import Mixture, MixtureModel, draw, weighted_gaussians
from fastem._models.gaussians import LEAST_COUNT, Gaussians
from fastem._models.regularisation import NeedsFloat64, Regulariser
from fastem._models.starts import Split, Start
from fastem._typing import Array, DType, Seed
from fastem.em import Loop, Result, gain_below

_PARENT_CONSTRAINTS = mixture.GaussianMixture._parameter_constraints

# 2 GiB in float64. A fit holds several arrays of this size at once.
_MOST_COVARIANCE_ENTRIES = 2**28


class GaussianMixture(mixture.GaussianMixture):
    """A mixture of Gaussians, fitted by maximum likelihood.

    A subclass of `sklearn.mixture.GaussianMixture` with all of its arguments, attributes and
    methods. From the same start and `reg_covar` the two agree to rounding.

    Parameters
    ----------
    n_components : int, default=1
    covariance_type : {"full", "tied", "diag", "spherical"}, default="full"
    tol : float, default=1e-3
        Stop when the weighted mean log-likelihood changes by less than this.
    reg_covar : float or "auto", default="auto"
        Added to every variance. "auto" is 1e-6 × min(1, the feature's variance), or 1e-6 for a
        constant feature, and is raised with a warning where a covariance cannot be factored.
    max_iter : int, default=100
    n_init : int, default=1
        The number of random starts. The fit with the highest likelihood is kept.
    init_params : str or array of shape (n_samples,), default="kmeans"
        How rows are first split among the components: by "kmeans"; by the nearest of seeds drawn
        by "k-means++" or "random_from_data", which become the means; by "random" cells; or by an
        array of labels from 0 to n_components − 1. Distances are in standardised features.
    weights_init, means_init, precisions_init : array, optional
        Starting values. Any that are left out come from the split, which is by the nearest of
        `means_init` if there are no labels.
    random_state : int or RandomState, optional
    warm_start : bool, default=False
        Go on from the current attributes when `fit` is called again.
    verbose : int, default=0
        Show a progress bar for each start.
    verbose_interval : int, default=10
        Iterations between updates of the bar.
    refine : "auto" or bool, default="auto"
        Try several starts on a sample and keep the likeliest, unless the start was given as
        labels or `means_init`.

    Attributes
    ----------
    weights_ : array of shape (n_components,)
    means_ : array of shape (n_components, n_features)
    covariances_, precisions_, precisions_cholesky_ : array
        (K, D, D) for "full", (D, D) for "tied", (K, D) for "diag" and (K,) for "spherical".
        All are float32 for float32 data, unless the model needs float64.
    converged_ : bool
    n_iter_ : int
    lower_bound_ : float
        The mean log-likelihood at the start of the last iteration.
    lower_bounds_ : list of float
        The same for every iteration.
    n_features_in_ : int
    feature_names_in_ : array of str
        Only after fitting a data frame.
    """

    _parameter_constraints = {
        **_PARENT_CONSTRAINTS,
        "reg_covar": [*_PARENT_CONSTRAINTS["reg_covar"], StrOptions({"auto"})],
        "init_params": [*_PARENT_CONSTRAINTS["init_params"], "array-like"],
        "refine": REFINE_CONSTRAINT,
    }

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float | str = "auto",
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str | ArrayLike = "kmeans",
        weights_init: ArrayLike | None = None,
        means_init: ArrayLike | None = None,
        precisions_init: ArrayLike | None = None,
        random_state: Seed = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        refine: str | bool = "auto",
    ) -> None:
        super().__init__(
            n_components,
            covariance_type=covariance_type,
            tol=tol,
            reg_covar=reg_covar,
            max_iter=max_iter,
            n_init=n_init,
            init_params=init_params,
            weights_init=weights_init,
            means_init=means_init,
            precisions_init=precisions_init,
            random_state=random_state,
            warm_start=warm_start,
            verbose=verbose,
            verbose_interval=verbose_interval,
        )
        self.refine = refine

    @classmethod
    def from_parameters(
        cls,
        weights: ArrayLike,
        means: ArrayLike,
        covariances: ArrayLike,
        covariance_type: str = "full",
    ) -> Self:
        """A model that can score and sample without a fit. Shapes are those of the attributes."""
        if np.ndim(means) != 2 or np.size(means) == 0:
            raise ValueError(f"means must be (n_components, n_features), not {np.shape(means)}.")
        n_components, n_features = np.shape(means)
        model = cls(n_components, covariance_type=covariance_type)
        model._validate_params()
        shape = SHAPES[covariance_type]
        weights = check_mixing_weights(weights, n_components)
        means = check_parameter(means, "means", (n_components, n_features))
        covariances = _check_spreads(covariances, "covariance", shape, n_components, n_features)
        params = Mixture(shape, weights, means, covariances, shape.factor(covariances))
        model._keep(params, np.dtype(np.float64))
        model.n_features_in_ = n_features
        return model

    def fit(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit by EM. A row of weight w counts as w copies of the row; `y` is ignored."""
        rows = fitting_rows(self, X, sample_weight, min_rows=2)
        self._check_size(rows)
        start, given = self._given_start(rows)
        rng = check_random_state(self.random_state)
        rows = rows.in_safe_precision()
        rng_state = rng.get_state() if rows.dtype == np.float32 else None
        try:
            result, regulariser = self._run(rows, start, given, rng)
        except NeedsFloat64:
            result = None
        if result is None:  # outside the handler, whose traceback holds the float32 copy
            rng.set_state(rng_state)
            rows = rows.widened()
            result, regulariser = self._run(rows, start, given, rng)

        remember_columns(self, X, rows.X)
        self._keep(result.params, rows.dtype)
        self.converged_, self.n_iter_ = result.converged, len(result.bounds)
        self.lower_bound_, self.lower_bounds_ = result.bound, result.bounds
        if regulariser.largest_raise:
            warnings.warn(
                "A covariance was singular, so reg_covar was raised by up to "
                f"{regulariser.largest_raise:.0e} of each variance. Some columns may be redundant, "
                "or a component may have fewer rows than there are features.",
                RuntimeWarning,
                stacklevel=2,
            )
        if not result.converged and self.max_iter > 0:
            warnings.warn(
                f"Best performing initialization did not converge in {self.max_iter} iterations. "
                "Raise max_iter or tol, or try another start.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Array:
        """`fit`, then `predict` on the same rows."""
        return self.fit(X, y, sample_weight).predict(X)

    def predict(self, X: Any) -> Array:
        """The most probable component for each row."""
        gaussians, table, dtype = self._scoring(X)
        return gaussians.labels(table, dtype)

    def predict_proba(self, X: Any) -> Array:
        """Each component's posterior probability for each row."""
        gaussians, table, dtype = self._scoring(X)
        return gaussians.responsibilities(table, dtype)

    def score_samples(self, X: Any) -> Array:
        """The log density of each row."""
        gaussians, table, dtype = self._scoring(X)
        return gaussians.log_density(table, dtype)

    def score(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """The weighted mean log density."""
        log_likelihood, total_weight = weighted_total(self.score_samples(X), sample_weight)
        return log_likelihood / total_weight

    def bic(self, X: Any, sample_weight: ArrayLike | None = None) -> float:
        """The Bayesian information criterion; lower is better. Weights count as rows."""
        log_likelihood, total_weight = weighted_total(self.score_samples(X), sample_weight)
        return -2 * log_likelihood + self._n_parameters() * math.log(total_weight)

    def aic(self, X: Any, sample_weight: ArrayLike | None = None) -> float:
        """Akaike's information criterion; lower is better. Weights count as rows."""
        return (
            -2 * weighted_total(self.score_samples(X), sample_weight)[0] + 2 * self._n_parameters()
        )

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> tuple[Array, Array]:
        """Rows in random order, and their components. The seed defaults to the estimator's."""
        check_is_fitted(self, "means_")
        if not isinstance(n_samples, Integral) or n_samples < 1:
            raise ValueError(
                f"Invalid value for 'n_samples': {n_samples}. "
                "The sampling requires at least one sample."
            )
        seed = check_random_state(self.random_state if random_state is None else random_state)
        rng = np.random.default_rng(seed.randint(2**32, size=4, dtype=np.uint32))
        return draw(SHAPES[self.covariance_type], *self._attributes("covariances_"), n_samples, rng)

    def __sklearn_tags__(self) -> Any:
        # Skip the parent, which only claims support for other array libraries.
        return super(mixture.GaussianMixture, self).__sklearn_tags__()

    def _check_size(self, rows: Rows) -> None:
        if rows.n_weighted < self.n_components:
            raise ValueError(
                f"Expected n_samples >= n_components but got n_components = {self.n_components}, "
                f"n_samples = {rows.describe_count()}"
            )
        dimensions = SHAPES[self.covariance_type].dimensions(self.n_components, rows.n_features)
        if math.prod(map(int, dimensions)) > _MOST_COVARIANCE_ENTRIES:
            raise ValueError(
                f"Covariances of shape {dimensions} are over the limit of 2**28 numbers. Use fewer "
                'features or components, or a cheaper covariance_type: "diag" or "spherical".'
            )

    def _given_start(self, rows: Rows) -> tuple[Start, dict[str, Array]]:
        """The checked starting arguments, or the current attributes for a warm start."""
        shape, size = SHAPES[self.covariance_type], (self.n_components, rows.n_features)
        if self._is_warm():
            weights, means, factors = self._factored_attributes()
            if means.shape != size:
                raise ValueError(
                    f"warm_start needs the (n_components, n_features) of the current model, "
                    f"{means.shape}, but got {size}."
                )
            return Split(size[0], "kmeans"), {
                "weights": weights,
                "means": means,
                "factors": factors,
            }
        method, given = self.init_params, {}
        if not isinstance(method, str):
            method = check_labels(method, size[0], len(rows.X), rows.relative_weights)
        if self.weights_init is not None:
            given["weights"] = check_mixing_weights(self.weights_init, size[0])
        if self.means_init is not None:
            given["means"] = check_parameter(self.means_init, "means", size)
        if self.precisions_init is not None:
            precisions = _check_spreads(self.precisions_init, "precision", shape, *size)
            given["factors"] = shape.factor_precisions(precisions)
        if self.refine and self._is_random() and self.max_iter > 0:
            return Audition(size[0], str(method)), given
        return Split(size[0], method, given.get("means")), given

    def _is_random(self) -> bool:
        return isinstance(self.init_params, str) and self.means_init is None

    def _is_warm(self) -> bool:
        return self.warm_start and hasattr(self, "precisions_cholesky_")

    def _run(
        self, rows: Rows, start: Start, given: dict[str, Array], rng: np.random.RandomState
    ) -> tuple[Result[Mixture], Regulariser]:
        shape = SHAPES[self.covariance_type]
        regulariser = Regulariser.for_rows(rows, shape, self.reg_covar)
        model = MixtureModel(shape, regulariser, LEAST_COUNT * rows.weight_unit, start, **given)
        loop = Loop(self.max_iter, gain_below(self.tol), self.verbose and self.verbose_interval)
        if self._is_warm():
            bound = getattr(self, "lower_bound_", -math.inf)
            return loop.climb(model, rows, model.initialize(rows, rng), bound), regulariser
        return loop.fit(model, rows, self.n_init if self._is_random() else 1, rng), regulariser

    def _keep(self, params: Mixture, dtype: DType) -> None:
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
        dimensions = SHAPES[self.covariance_type].dimensions(*means.shape)
        return weights, means, check_parameter(getattr(self, spreads), spreads, dimensions)

    def _factored_attributes(self) -> tuple[Array, Array, Array]:
        weights, means, factors = self._attributes("precisions_cholesky_")
        return weights, means, SHAPES[self.covariance_type].canonical(factors)

    def _scoring(self, X: Any) -> tuple[Gaussians, Array, DType]:
        table = scoring_table(self, X, "means_")
        gaussians = weighted_gaussians(SHAPES[self.covariance_type], *self._factored_attributes())
        return gaussians, table, float_type(table, np.asarray(self.means_))

    def _estimate_weighted_log_prob(self, X: Any, xp: Any = None) -> Array:
        gaussians, table, dtype = self._scoring(X)
        return gaussians.log_joint(table, dtype)

    def _n_parameters(self) -> int:
        n_components, n_features = np.shape(self.means_)
        spreads = SHAPES[self.covariance_type].n_parameters(n_components, n_features)
        return spreads + n_components * (n_features + 1) - 1


def _check_spreads(
    value: ArrayLike, name: str, shape: Shape, n_components: int, n_features: int
) -> Array:
    array = check_parameter(
        value, f"{shape.name} {name}", shape.dimensions(n_components, n_features)
    )
    shape.check(array, name)
    return array
