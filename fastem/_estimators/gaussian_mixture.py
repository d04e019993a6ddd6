"""`GaussianMixture`, which is also what any Gaussian density's marginals and conditionals are."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import mixture

from fastem._data.dataset import Dataset
from fastem._data.frames import in_order
from fastem._data.in_memory import InMemory
from fastem._data.validation import check_features, check_mixing_weights, check_parameter
from fastem._engine.driver import Fit
from fastem._engine.protocol import Start
from fastem._engine.stepwise import State
from fastem._estimators.base import Attributes
from fastem._estimators.conditionals import (
    Conditionals,
    GaussianDensity,
    cdf,
    in_columns,
    is_table_of,
    ppf,
)
from fastem._estimators.density import RECORD_ATTRIBUTES, icl
from fastem._estimators.gaussian import GaussianEstimator
from fastem._estimators.sklearn_private import (
    as_for_mixtures,
    between,
    check_arguments,
    constrained,
    constraints_of,
    one_of,
    with_mixture_steps,
)
from fastem._models.gaussian.background import BackgroundMixture, BackgroundParams
from fastem._models.gaussian.bayesian import posterior_mode
from fastem._models.gaussian.box import Box
from fastem._models.gaussian.components import GaussianParams, Gaussians, count_parameters
from fastem._models.gaussian.covariance_types import COVARIANCE_TYPES, FAMILIES, unconstrained
from fastem._models.gaussian.family import maximum_likelihood
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.priors import ConjugatePrior, PartialPrior, check_map_prior
from fastem._models.gaussian.regression import conditionals
from fastem._models.mixture import Mixture, MixtureParams
from fastem._starts.background import BackgroundStart
from fastem._starts.gaussian import GaussianStart
from fastem._typing import FLOAT64, Array, DType, Seed

_BACKGROUND = "background_weight_", "background_box_"


def marginal(self: GaussianDensity, features: Any) -> "GaussianMixture":
    """The mixture of these columns alone, given by number or name, and in this order."""
    self._check_is_fitted()
    names = getattr(self, "feature_names_in_", None)
    chosen = check_features(features, self._width(), self)
    return GaussianMixture._of(self._as_gaussians(chosen), None if names is None else names[chosen])


def conditional(self: GaussianDensity, features: Any, values: Any) -> Any:
    """The mixture of the other columns, given that these have these values.

    `values` may be a table with a column for each feature, or many values of a single one. The
    result is then a `Conditionals`, with a mixture for each row. A frame's columns, or the entries
    of a pandas Series of one row, are matched to the features by name.
    """
    self._check_is_fitted()
    names, width = getattr(self, "feature_names_in_", None), self._width()
    given = check_features(features, width, self)
    if len(given) == width:
        raise ValueError("features names every column, which leaves none to describe.")
    own, others = (None, None) if names is None else (names[given], np.delete(names, given))
    is_many = is_table_of(values, len(given), own)
    if is_many:
        table = in_columns(values, own, len(given), "values")
    else:
        row = values if own is None else in_order(values, own)
        table = check_parameter(np.atleast_1d(row), "values", given.shape)[None]
    found = Conditionals(
        conditionals(self._as_gaussians(), given, table), others, GaussianMixture._of
    )
    return found if is_many else found[0]


@with_mixture_steps
@constrained(
    **constraints_of(mixture.GaussianMixture)
    | as_for_mixtures("reg_covar", "init_params", "refine", "tol", "accelerate", "covariance_type"),
    prior=[None, *one_of("auto"), ConjugatePrior],
    fixed=[str, Collection, None],
    background=["boolean", *between(0, None)],
)
class GaussianMixture(GaussianEstimator, mixture.GaussianMixture):
    """A mixture of Gaussians, fitted by maximum likelihood or, with a prior, by MAP-EM.

    A subclass of `sklearn.mixture.GaussianMixture` with all of its arguments, attributes and
    methods. From the same start, and with numbers for `tol` and `reg_covar`, the two agree to
    rounding. NaN in X is a missing value.

    Parameters
    ----------
    n_components : int, default=1
        The number of mixture components.
    covariance_type : str, default="full"
        "full", "tied", "diag" or "spherical"; or one of mclust's 14 families, from "EII" to "VVV".
        Their letters say whether the components' volumes, shapes and orientations are Equal, Vary,
        or are the Identity's. The first four are "VVV", "EEE", "VVI" and "VII".
    tol : float or "auto", default="auto"
        "auto" converges: it goes on until more steps would gain next to nothing. A number stops the
        fit when the weighted mean log-likelihood changes by less than that.
    reg_covar : float or "auto", default="auto"
        Added to every variance. "auto" is 1e-6 × min(1, the feature's variance within clusters), or
        1e-6 for a constant feature, and is raised with a warning where a covariance cannot be
        factored. It also keeps components from collapsing onto rounded values or a few rows.
    max_iter : int, default=2000
        The most iterations of EM. Steps on samples, and accelerated steps that were rejected, do
        not count.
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
        The seed of the random starts, and the default seed of `sample`.
    warm_start : bool, default=False
        Go on from the current attributes when `fit` is called again.
    verbose : int, default=0
        Show a progress bar for each start.
    verbose_interval : int, default=10
        Iterations between updates of the bar.
    refine : "auto" or bool, default="auto"
        Search for a good start by short runs and by split and merge, unless the start was given as
        labels or `means_init`.
    prior : "auto" or ConjugatePrior, optional
        Find the posterior's mode, where no component can collapse. "auto" is a weak prior that
        follows the data's location and scale. With a prior, `reg_covar="auto"` adds no
        floor unless the data's own covariance is singular.
    fixed : str or collection of str, default=()
        Any of "weights", "means" and "covariances", to be held at their starting values. `bic`
        and `aic` do not count them.
    accelerate : "auto" or bool, default="auto"
        Extrapolate EM's steps, and fit a large table on samples first. "auto" does so if `tol` is
        "auto". Without it, every iteration is one plain step.
    background : bool or float, default=False
        Add a component of constant density, which takes the outliers. With True, that density is 1
        over the volume of the rows' bounding box. Its label is −1, and it has a last column in
        `predict_proba`.

    Attributes
    ----------
    weights_ : array of shape (n_components,)
        Each component's mixing proportion.
    means_ : array of shape (n_components, n_features)
        Each component's mean.
    covariances_, precisions_, precisions_cholesky_ : array
        The covariances, their inverses, and the Cholesky factors of those. With K components and D
        features they are (K, D, D) for "full", (D, D) for "tied", (K, D) for "diag" and (K,) for
        "spherical". One of mclust's families has the smallest of those shapes that holds it. All
        are float32 for float32 data, unless the model needs float64.
    background_weight_ : float
        The background's mixing proportion, if there is one. It and `weights_` add up to 1.
    background_box_ : array of shape (2, n_features)
        The corners of the box whose volume gives the background's density.
    converged_ : bool
        Whether the best run met `tol` within `max_iter` iterations.
    n_iter_ : int
        The number of iterations that the best run took.
    lower_bound_ : float
        The mean log-likelihood at the start of the last iteration. With a prior, the
        log-likelihood plus the log prior density, divided by the total weight. It includes a
        penalty for any component that is as narrow as the floor that `reg_covar="auto"` sets.
    lower_bounds_ : list of float
        The value of `lower_bound_` at every iteration.
    n_features_in_ : int
        The number of features seen during `fit`.
    feature_names_in_ : array of str
        The columns' names. It is set only after fitting a data frame.
    n_samples_seen_ : int
        The number of rows of positive weight that `fit` and `partial_fit` have seen.
    weight_seen_ : float
        The total weight of those rows.
    feature_means_, feature_variances_ : array of shape (n_features,)
        Each feature's mean and variance over those rows.
    feature_scales_ : dict of arrays
        Each feature's centre, variance within clusters and rounding step, for `reg_covar="auto"`.
    running_statistics_ : dict
        The sufficient statistics that `partial_fit` updates. `fit` sets it only with a prior.
    """

    _parameter_attributes = "means_", "weights_", "precisions_cholesky_"
    _other_attributes = "covariances_", "precisions_", *_BACKGROUND, *RECORD_ATTRIBUTES

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        max_iter: int = 2000,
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
        prior: str | ConjugatePrior | None = None,
        fixed: str | Collection[str] = (),
        accelerate: str | bool = "auto",
        background: bool | float = False,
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
        self.prior = prior
        self.fixed = fixed
        self.accelerate = accelerate
        self.background = background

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
        check_arguments(cls(n_components, covariance_type=covariance_type))
        layout = COVARIANCE_TYPES[covariance_type]
        weights = check_mixing_weights(weights, n_components)
        means = check_parameter(means, "means", (n_components, n_features))
        covariances = _check_spreads(covariances, "covariance", layout, n_components, n_features)
        if not layout.meets_constraint(covariances):
            raise ValueError(
                f"The covariances are not {covariance_type}. For any of this shape, pass "
                f"covariance_type={layout.name!r}."
            )
        found = cls._of(MixtureParams(weights, Gaussians.of(layout, means, covariances)))
        found.covariance_type = covariance_type
        return found

    icl, marginal, conditional, cdf, ppf = icl, marginal, conditional, cdf, ppf

    @classmethod
    def _of(cls, params: GaussianParams, names: Array | None = None) -> Self:
        kind, has_background = params.components.layout.name, isinstance(params, BackgroundParams)
        model = cls(len(params.weights), covariance_type=kind, background=has_background)
        attributes = model._export(None, params, FLOAT64) | {"n_features_in_": params.n_features}
        return model._adopt(attributes | ({} if names is None else {"feature_names_in_": names}))

    def _covariance_types(self) -> Sequence[str]:
        return list(FAMILIES) if self.prior is None else super()._covariance_types()

    def _min_rows(self) -> int:
        return 2 if self.prior is None else 1

    def _check(self, data: Dataset) -> None:
        super()._check(data)
        self._fixed()
        self._prior(data)

    def _mixture(self, data: Dataset, covariance: Callable[[], Array]) -> Mixture[Gaussians]:
        if (prior := self._prior(data)) is None:
            return maximum_likelihood(data, self._layout, self.reg_covar, self._fixed())
        return posterior_mode(data, prior, covariance, self.reg_covar, self._fixed())

    def _model(self, data: Dataset) -> Mixture[Gaussians]:
        plain = super()._model(data)
        if not self.background:
            return plain
        box = Box.around(data, self._layout, self.reg_covar)
        box = box if self._has_own_box else box.with_density(self.background)
        return BackgroundMixture(plain.family, plain.weights, box)

    def _stepwise_model(
        self, batch: Dataset, params: Any, state: State, total: float
    ) -> Mixture[Gaussians]:
        found = super()._stepwise_model(batch, params, state, total)
        if not isinstance(params, BackgroundParams):
            return found
        assert isinstance(batch, InMemory)
        box = params.box + Box.bounding(batch) if self._has_own_box else params.box
        return BackgroundMixture(found.family, found.weights, box)

    @property
    def _has_own_box(self) -> bool:
        """Whether the background's density comes from the rows, and was not given."""
        return isinstance(self.background, bool | np.bool_)

    def _resume(self, data: Dataset) -> GaussianParams:
        params = super()._resume(data)
        if isinstance(params, BackgroundParams) != bool(self.background):
            raise ValueError("A warm_start or partial_fit cannot add or remove a background.")
        return params

    def _starts(self, data: Dataset, rng: np.random.RandomState) -> Sequence[Start]:
        prior, (weights, means, factors) = self._prior(data), self._given_values(data)
        start = BackgroundStart if self.background else GaussianStart
        # A prior for each component fixes which is which, so the start must agree with it.
        if prior is not None and prior.has_own_means and isinstance(self.init_params, str):
            return [start(None, weights, means, factors)]
        split = self._split(data, means)
        return self._restarts(start(split, weights, means, factors), split)

    def _is_start_automatic(self) -> bool:
        has_means = self.means_init is not None or getattr(self.prior, "mean", None) is not None
        return super()._is_start_automatic() and not has_means

    def _given_values(self, data: Dataset) -> tuple[Array | None, Array | None, Array | None]:
        """The starting weights, means and precisions' factors that the arguments give."""
        size, weights, means, factors = self._size(data), None, None, None
        if self.weights_init is not None:
            weights = check_mixing_weights(self.weights_init, size[0])
        if self.means_init is not None:
            means = check_parameter(self.means_init, "means", size)
        if self.precisions_init is not None:
            precisions = _check_spreads(self.precisions_init, "precision", self._layout, *size)
            factors = self._layout.factor_precisions(precisions)
        return weights, means, factors

    def _prior(self, data: Dataset) -> PartialPrior | None:
        if self.prior is None:
            return None
        stated = ConjugatePrior() if isinstance(self.prior, str) else self.prior
        layout = unconstrained(self.covariance_type, "A prior")
        return check_map_prior(stated, layout, self._size(data))

    def _fixed(self) -> frozenset[str]:
        given = () if self.fixed is None else self.fixed
        names = frozenset([given] if isinstance(given, str) else given)
        if unknown := names - {"weights", "means", "covariances"}:
            raise ValueError(
                f'fixed takes "weights", "means" and "covariances", not {set(unknown)}.'
            )
        return names

    def _export(self, model: Any, params: GaussianParams, dtype: DType) -> Attributes:
        found = super()._export(model, params, dtype)
        if isinstance(params, BackgroundParams):
            found["weights_"] *= 1 - params.background
            found["background_weight_"] = params.background
            found["background_box_"] = np.array([params.box.low, params.box.high])
        return found

    def _with_background(self, params: GaussianParams) -> GaussianParams:
        if not hasattr(self, "background_weight_"):
            return params
        weight = check_parameter(self.background_weight_, "background_weight_", ())
        box = Box(*check_parameter(self.background_box_, "background_box_", (2, params.n_features)))
        if not (0 <= weight <= 1 and box.widths.min() > 0):
            raise ValueError(
                "background_weight_ must be from 0 to 1, and background_box_ must have a width."
            )
        own = MixtureParams(params.weights / params.weights.sum(), params.components)
        return BackgroundParams.beside(own, float(weight), box)

    def _params(self) -> GaussianParams:
        return self._density()

    def _n_parameters(self) -> int:
        """A background has its weight, and as in mclust its volume, if that was estimated."""
        n_components, n_features = np.shape(self.means_)
        extra = (1 + self._has_own_box) * hasattr(self, "background_weight_")
        return count_parameters(self._layout, n_components, n_features, self._fixed()) + extra

    def _likelihood_behind(self, fit: Fit[Any]) -> float:
        """The bound includes the prior and the variance floor's penalty, which are taken out."""
        params = fit.result.params
        charged = np.sum(fit.statistics.counts * params.components.charges)
        return float(super()._likelihood_behind(fit) + fit.model.penalty(params) + charged)

    def _kind(self) -> Attributes:
        weight = getattr(self, "background_weight_", None)
        return super()._kind() | ({} if weight is None else {"background weight": weight})

    def _estimates(self) -> tuple[dict[str, Array], dict[str, Array]]:
        own, shared = super()._estimates()
        if hasattr(self, "background_weight_"):
            shared["background_weight"] = np.asarray(self.background_weight_)
        return own, shared


def _check_spreads(
    value: ArrayLike, name: str, layout: Layout, n_components: int, n_features: int
) -> Array:
    dimensions = layout.dimensions(n_components, n_features)
    array = check_parameter(value, f"{layout.name} {name}", dimensions)
    layout.check(array, name)
    return array
