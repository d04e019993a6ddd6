"""`GaussianMixture`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import mixture
from sklearn.utils._param_validation import StrOptions

from fastem._data.dataset import Dataset
from fastem._data.validation import check_mixing_weights, check_parameter
from fastem._estimators.blockwise import weighted_total
from fastem._estimators.density import InformationCriteria
from fastem._estimators.gaussian import CONSTRAINTS, KernelMixture, Plan
from fastem._models.gaussian.bayesian import MapModel, starting_mode
from fastem._models.gaussian.components import LEAST_COUNT
from fastem._models.gaussian.family import Mixture, MixtureModel
from fastem._models.gaussian.floor import Regulariser
from fastem._models.gaussian.layout import SHAPES, Layout
from fastem._models.gaussian.priors import ConjugatePrior, PartialPrior, check_prior
from fastem._starts.filling import OnAnyRows
from fastem._starts.short_runs import Audition
from fastem._starts.split import Split, Start
from fastem._typing import FLOAT64, Array, DType, Seed


class GaussianMixture(KernelMixture, InformationCriteria, mixture.GaussianMixture):
    """A mixture of Gaussians, fitted by maximum likelihood or, with a prior, by MAP-EM.

    A subclass of `sklearn.mixture.GaussianMixture` with all of its arguments, attributes and
    methods. From the same start and `reg_covar` the two agree to rounding. NaN in X is a
    missing value.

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
    prior : "auto" or ConjugatePrior, optional
        Find the posterior's mode, where no component can collapse. "auto" is a weak prior that
        follows the data's location and scale. With a prior, `reg_covar="auto"` adds nothing
        unless the data's own covariance is singular.
    fixed : str or collection of str, default=()
        Any of "weights", "means" and "covariances", to be held at their starting values. `bic`
        and `aic` do not count them.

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
        log-likelihood plus the log prior density, divided by the total weight.
    lower_bounds_ : list of float
        The same for every iteration.
    n_features_in_ : int
    feature_names_in_ : array of str
        Only after fitting a data frame.
    n_samples_seen_, weight_seen_, feature_means_, feature_variances_, running_statistics_
        What `partial_fit` goes on from. Only it sets the last.
    """

    _parameter_constraints = {
        **mixture.GaussianMixture._parameter_constraints,
        **CONSTRAINTS,
        "prior": [None, StrOptions({"auto"}), ConjugatePrior],
        "fixed": [str, Collection, None],
    }

    fixed: str | Collection[str] = ()  # so that what 0.1.0 saved still opens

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
        prior: str | ConjugatePrior | None = None,
        fixed: str | Collection[str] = (),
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
        cls(n_components, covariance_type=covariance_type)._validate_params()
        shape = SHAPES[covariance_type]
        weights = check_mixing_weights(weights, n_components)
        means = check_parameter(means, "means", (n_components, n_features))
        covariances = _check_spreads(covariances, "covariance", shape, n_components, n_features)
        return cls._of(Mixture.of(shape, weights, means, covariances))

    def icl(self, X: Any, sample_weight: ArrayLike | None = None) -> float:
        """The integrated completed likelihood: `bic`, less twice the labels' log probability.

        Lower is better. It favours components that are well apart.
        """
        return self.bic(X, sample_weight) + 2 * weighted_total(self, _surprise, X, sample_weight)[0]

    @classmethod
    def _of(cls, params: Mixture) -> Self:
        model = cls(len(params.weights), covariance_type=params.shape.name)
        model._keep(params, FLOAT64)
        model.n_features_in_ = params.means.shape[1]
        return model

    def _plan(self, rows: Dataset) -> Plan:
        prior, given = self._checked_prior(rows), self._given_start(rows)
        method = "kmeans" if self._is_warm() else self._split_method(rows)
        # A prior for each component fixes which is which, so the start must agree with it.
        has_own_means = prior is not None and prior.means is not None and prior.means.ndim == 2
        from_prior = has_own_means and isinstance(method, str)
        if not (from_prior or self._is_warm()):
            self._check_row_count(rows)
        is_random = isinstance(method, str) and "means" not in given and not from_prior
        start: Start = Split(int(self.n_components), method, given.get("means"))
        if is_random and self.n_components > 1 and self.refine and self.max_iter > 0:
            start = Audition(int(self.n_components), str(method))
        start, fixed = OnAnyRows(start), self._fixed()

        def build_model(rows: Dataset, regulariser: Regulariser) -> MixtureModel:
            least_count = LEAST_COUNT * rows.weight_unit
            if prior is None:
                return MixtureModel(
                    self._shape, regulariser, least_count, start, **given, fixed=fixed
                )
            belief, regulariser = prior.complete(rows, regulariser)
            values = starting_mode(belief) | given if from_prior else given
            return MapModel(
                self._shape, regulariser, least_count, start, **values, prior=belief, fixed=fixed
            )

        return Plan(build_model, is_random)

    def _fixed(self) -> frozenset[str]:
        given = () if self.fixed is None else self.fixed
        names = frozenset([given] if isinstance(given, str) else given)
        if unknown := names - {"weights", "means", "covariances"}:
            raise ValueError(
                f'fixed takes "weights", "means" and "covariances", not {set(unknown)}.'
            )
        return names

    def _checked_prior(self, rows: Dataset) -> PartialPrior | None:
        if self.prior is None:
            return None
        stated = ConjugatePrior() if isinstance(self.prior, str) else self.prior
        usual: dict[str, Any] = {
            "mean_precision": 0.01,
            "degrees_of_freedom": rows.n_features + 2,
            "weight_concentration": 1,
        }
        stated = replace(
            stated, **{name: usual[name] for name in usual if getattr(stated, name) is None}
        )
        scale_share = float(self.n_components) ** (-2 / rows.n_features)
        prior = check_prior(stated, self._shape, self._size(rows), scale_share)
        if prior.weights.concentration.min() < 1:
            raise ValueError("prior.weight_concentration must be at least 1, or there is no mode.")
        return prior

    def _given_start(self, rows: Dataset) -> dict[str, Array]:
        """The checked starting values, which are the current attributes for a warm start."""
        if self._is_warm():
            self._check_warm_size(rows)
            return dict(
                zip(("weights", "means", "factors"), self._factored_attributes(), strict=True)
            )
        given, size = {}, self._size(rows)
        if self.weights_init is not None:
            given["weights"] = check_mixing_weights(self.weights_init, size[0])
        if self.means_init is not None:
            given["means"] = check_parameter(self.means_init, "means", size)
        if self.precisions_init is not None:
            precisions = _check_spreads(self.precisions_init, "precision", self._shape, *size)
            given["factors"] = self._shape.factor_precisions(precisions)
        return given

    def _keep_fit(self, model: MixtureModel, params: Mixture, dtype: DType) -> None:
        self._keep(params, dtype)

    def _n_parameters(self) -> int:
        n_components, n_features = np.shape(self.means_)
        sizes = {
            "weights": n_components - 1,
            "means": n_components * n_features,
            "covariances": self._shape.n_parameters(n_components, n_features),
        }
        return sum(sizes[name] for name in sizes.keys() - self._fixed())


def _surprise(model: GaussianMixture, X: Any) -> Array:
    return model._classifier().surprise(*model._scoring_input(X))


def _check_spreads(
    value: ArrayLike, name: str, shape: Layout, n_components: int, n_features: int
) -> Array:
    array = check_parameter(
        value, f"{shape.name} {name}", shape.dimensions(n_components, n_features)
    )
    shape.check(array, name)
    return array
