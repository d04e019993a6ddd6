"""`GaussianMixture`, which is also what any Gaussian density's marginals and conditionals are."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import mixture

from fastem import _formulas
from fastem._data.dataset import Dataset
from fastem._data.frames import in_order
from fastem._data.validation import check_features, check_mixing_weights, check_parameter
from fastem._engine.protocol import Start
from fastem._estimators.density import RECORD_ATTRIBUTES
from fastem._estimators.gaussian import GaussianEstimator
from fastem._estimators.sklearn_private import (
    as_for_mixtures,
    check_arguments,
    constrained,
    constraints_of,
    one_of,
    with_mixture_steps,
)
from fastem._models.gaussian import components
from fastem._models.gaussian.bayesian import posterior_mode
from fastem._models.gaussian.components import GaussianParams, Gaussians, count_parameters
from fastem._models.gaussian.family import maximum_likelihood
from fastem._models.gaussian.layout import LAYOUTS, Layout
from fastem._models.gaussian.priors import ConjugatePrior, PartialPrior, check_map_prior
from fastem._models.mixture import Mixture, MixtureParams
from fastem._starts.gaussian import GaussianStart
from fastem._typing import FLOAT64, Array, Seed


class _GaussianDensity(Protocol):
    """An estimator whose density is a mixture of Gaussians. The next two are methods of each."""

    def _check_is_fitted(self) -> None: ...

    def _width(self) -> int: ...

    def _as_gaussians(self, features: Array | None = None) -> GaussianParams: ...


def marginal(self: _GaussianDensity, features: Any) -> "GaussianMixture":
    """The mixture of these columns alone, given by number or name, and in this order."""
    self._check_is_fitted()
    names = getattr(self, "feature_names_in_", None)
    chosen = check_features(features, self._width(), self)
    return GaussianMixture._of(self._as_gaussians(chosen), None if names is None else names[chosen])


def conditional(self: _GaussianDensity, features: Any, values: ArrayLike) -> "GaussianMixture":
    """The mixture of the other columns, given that these have these values.

    A pandas Series of values is matched to the features by name.
    """
    self._check_is_fitted()
    names, row = getattr(self, "feature_names_in_", None), np.full(self._width(), np.nan)
    given = check_features(features, len(row), self)
    if len(given) == len(row):
        raise ValueError("features names every column, which leaves none to describe.")
    values = values if names is None else in_order(values, names[given])
    row[given] = check_parameter(np.atleast_1d(values), "values", given.shape)
    found = components.conditional(self._as_gaussians(), row)
    return GaussianMixture._of(found, None if names is None else names[np.isnan(row)])


@with_mixture_steps
@constrained(
    **constraints_of(mixture.GaussianMixture)
    | as_for_mixtures("reg_covar", "init_params", "refine", "tol", "accelerate"),
    prior=[None, *one_of("auto"), ConjugatePrior],
    fixed=[str, Collection, None],
)
class GaussianMixture(GaussianEstimator, mixture.GaussianMixture):
    """A mixture of Gaussians, fitted by maximum likelihood or, with a prior, by MAP-EM.

    A subclass of `sklearn.mixture.GaussianMixture` with all of its arguments, attributes and
    methods. From the same start, and with numbers for `tol` and `reg_covar`, the two agree to
    rounding. NaN in X is a missing value.

    Parameters
    ----------
    n_components : int, default=1
    covariance_type : {"full", "tied", "diag", "spherical"}, default="full"
    tol : float or "auto", default="auto"
        "auto" converges: it goes on until more steps would gain next to nothing. A number stops the
        fit when the weighted mean log-likelihood changes by less than that.
    reg_covar : float or "auto", default="auto"
        Added to every variance. "auto" is 1e-6 × min(1, the feature's variance within clusters), or
        1e-6 for a constant feature, and is raised with a warning where a covariance cannot be
        factored. It also keeps components from collapsing onto rounded values or a few rows.
    max_iter : int, default=2000
        The most iterations. One is a step on all the rows that was kept.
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
        The mean log-likelihood at the start of the last iteration. With a prior, the
        log-likelihood plus the log prior density, divided by the total weight. A component
        that is as narrow as the automatic floor is charged for it.
    lower_bounds_ : list of float
        The same for every iteration.
    n_features_in_ : int
    feature_names_in_ : array of str
        Only after fitting a data frame.
    n_samples_seen_, weight_seen_, feature_means_, feature_variances_, feature_scales_, \
running_statistics_
        What `partial_fit` goes on from. Without a prior, only it sets the last.
    """

    _parameter_attributes = "means_", "weights_", "precisions_cholesky_"
    _other_attributes = "covariances_", "precisions_", *RECORD_ATTRIBUTES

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
        layout = LAYOUTS[covariance_type]
        weights = check_mixing_weights(weights, n_components)
        means = check_parameter(means, "means", (n_components, n_features))
        covariances = _check_spreads(covariances, "covariance", layout, n_components, n_features)
        return cls._of(MixtureParams(weights, Gaussians.of(layout, means, covariances)))

    def icl(self, X: Any, sample_weight: ArrayLike | None = None) -> float:
        """The integrated completed likelihood: `bic`, less twice the labels' log probability.

        Lower is better. It favours components that are well apart.
        """
        surprise = self._weighted_total(_surprise, X, sample_weight)[0]
        return _formulas.icl(self.bic(X, sample_weight), surprise)

    marginal = marginal
    conditional = conditional

    @classmethod
    def _of(cls, params: GaussianParams, names: Array | None = None) -> Self:
        model = cls(len(params.weights), covariance_type=params.components.layout.name)
        attributes = model._export(None, params, FLOAT64) | {"n_features_in_": params.n_features}
        return model._adopt(attributes | ({} if names is None else {"feature_names_in_": names}))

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

    def _starts(self, data: Dataset, rng: np.random.RandomState) -> Sequence[Start]:
        prior, (weights, means, factors) = self._prior(data), self._given_values(data)
        # A prior for each component fixes which is which, so the start must agree with it.
        if prior is not None and prior.has_own_means and isinstance(self.init_params, str):
            return [GaussianStart(None, weights, means, factors)]
        split = self._split(data, means)
        return self._restarts(GaussianStart(split, weights, means, factors), split)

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
        return check_map_prior(stated, self._layout, self._size(data))

    def _fixed(self) -> frozenset[str]:
        given = () if self.fixed is None else self.fixed
        names = frozenset([given] if isinstance(given, str) else given)
        if unknown := names - {"weights", "means", "covariances"}:
            raise ValueError(
                f'fixed takes "weights", "means" and "covariances", not {set(unknown)}.'
            )
        return names

    def _params(self) -> GaussianParams:
        return self._density()

    def _n_parameters(self) -> int:
        n_components, n_features = np.shape(self.means_)
        return count_parameters(self._layout, n_components, n_features, self._fixed())


def _surprise(model: GaussianMixture, X: Any) -> Array:
    table = model._checked_table(X)[0]
    return model._params().surprise(table, model._precision(table))


def _check_spreads(
    value: ArrayLike, name: str, layout: Layout, n_components: int, n_features: int
) -> Array:
    dimensions = layout.dimensions(n_components, n_features)
    array = check_parameter(value, f"{layout.name} {name}", dimensions)
    layout.check(array, name)
    return array
