"""`BayesianGaussianMixture`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn import mixture

from fastem._data.dataset import Dataset
from fastem._data.validation import check_parameter
from fastem._engine.driver import Fit, Plan
from fastem._engine.protocol import Start
from fastem._estimators.base import Attributes
from fastem._estimators.conditionals import cdf, ppf
from fastem._estimators.density import RECORD_ATTRIBUTES
from fastem._estimators.gaussian import GaussianEstimator
from fastem._estimators.gaussian_mixture import conditional, marginal
from fastem._estimators.remembering import remembered
from fastem._estimators.sklearn_private import (
    as_for_mixtures,
    constrained,
    constraints_of,
    with_mixture_steps,
)
from fastem._models.gaussian.bayesian import Posterior, variational_bayes
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.covariance_types import unconstrained
from fastem._models.gaussian.predictive import predictive_mixture
from fastem._models.gaussian.priors import ConjugatePrior, PartialPrior, check_prior
from fastem._models.mixture import Mixture, MixtureParams
from fastem._models.weights import Dirichlet, StickBreaking
from fastem._starts.gaussian import GaussianStart
from fastem._starts.pruning import pruned
from fastem._typing import Array, DType, Seed

# In the order of the fields of `ConjugatePrior`.
_PRIOR_NAMES = (
    "mean_prior",
    "mean_precision_prior",
    "degrees_of_freedom_prior",
    "covariance_prior",
    "weight_concentration_prior",
)


@with_mixture_steps
@constrained(
    **constraints_of(mixture.BayesianGaussianMixture)
    | as_for_mixtures("reg_covar", "init_params", "refine", "tol", "accelerate", "covariance_type")
)
class BayesianGaussianMixture(GaussianEstimator, mixture.BayesianGaussianMixture):
    """A mixture of Gaussians, fitted by variational Bayes. Surplus components switch off.

    A subclass of `sklearn.mixture.BayesianGaussianMixture` with all of its arguments, attributes
    and methods.

    Parameters
    ----------
    n_components : int, default=1
        The most components that may be used.
    tol : float or "auto", default="auto"
        "auto" converges: it goes on until more steps would gain next to nothing. A number stops the
        fit when the whole bound, not its mean over rows, changes by less than that.
    reg_covar : float or "auto", default="auto"
        Added to the variances of each component's rows. "auto" adds no floor unless there is no
        `covariance_prior` and the data's covariance is singular. See `GaussianMixture`.
    weight_concentration_prior_type : {"dirichlet_process", "dirichlet_distribution"}
        The prior on the weights: stick-breaking, or a symmetric Dirichlet.
    weight_concentration_prior : float, default=1 / n_components
        The concentration of that prior. Smaller values favour fewer components.
    mean_precision_prior : float, default=1
        How many rows `mean_prior` is worth. If neither is given, it is less for data that has far
        values or far groups.
    mean_prior : array of shape (n_features,), default: the data's mean
        The mean of the Gaussian prior on each component's mean.
    degrees_of_freedom_prior : float, default=n_features
        The degrees of freedom of the Wishart prior on each precision.
    covariance_prior : float or array, default: the data's covariance, without far values
        The inverse of the Wishart's scale, shaped like one component's covariance.
    refine : "auto" or bool, default="auto"
        Search for a start as `GaussianMixture` does; and if `tol` is "auto", switch off components
        for as long as that raises the bound.
    covariance_type, max_iter, n_init, init_params, random_state, warm_start, verbose, \
verbose_interval, accelerate
        As for `GaussianMixture`.

    Attributes
    ----------
    weights_, means_, precisions_ : array
        Posterior means. `covariances_` and `precisions_cholesky_` go with `precisions_`.
    weight_concentration_, mean_precision_, degrees_of_freedom_ : array
        The rest of the posterior. For a Dirichlet process the first is a pair of arrays.
    weight_concentration_prior_, mean_precision_prior_, mean_prior_, degrees_of_freedom_prior_, \
covariance_prior_ : float or array
        The prior that was used, with its defaults filled in.
    lower_bound_ : float
        The whole lower bound on the log evidence, at the start of the last iteration.
    lower_bounds_, converged_, n_iter_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    _parameter_attributes = "means_", "weights_", "precisions_cholesky_"
    _other_attributes = (
        *("covariances_", "precisions_", *RECORD_ATTRIBUTES),
        *("weight_concentration_", "mean_precision_", "degrees_of_freedom_"),
        *(f"{name}_" for name in _PRIOR_NAMES),
    )
    _has_criteria = False  # the bound itself compares models

    def __init__(
        self,
        *,
        n_components: int = 1,
        covariance_type: str = "full",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        max_iter: int = 2000,
        n_init: int = 1,
        init_params: str | ArrayLike = "kmeans",
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: ArrayLike | None = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: ArrayLike | None = None,
        random_state: Seed = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        refine: str | bool = "auto",
        accelerate: str | bool = "auto",
    ) -> None:
        super().__init__(
            n_components=n_components,
            covariance_type=covariance_type,
            tol=tol,
            reg_covar=reg_covar,
            max_iter=max_iter,
            n_init=n_init,
            init_params=init_params,
            weight_concentration_prior_type=weight_concentration_prior_type,
            weight_concentration_prior=weight_concentration_prior,
            mean_precision_prior=mean_precision_prior,
            mean_prior=mean_prior,
            degrees_of_freedom_prior=degrees_of_freedom_prior,
            covariance_prior=covariance_prior,
            random_state=random_state,
            warm_start=warm_start,
            verbose=verbose,
            verbose_interval=verbose_interval,
        )
        self.refine = refine
        self.accelerate = accelerate

    def score_samples(self, X: Any, *, predictive: bool = False) -> Array:
        """The log density of each row under the mixture that `sample` draws from.

        With `predictive`, it is averaged over the posterior instead: a mixture of Student-t's.
        """
        return self._by_chunk(_predictive, X) if predictive else super().score_samples(X)

    marginal, conditional, cdf, ppf = marginal, conditional, cdf, ppf

    @property
    def _is_process(self) -> bool:
        return self.weight_concentration_prior_type == "dirichlet_process"

    def _check(self, data: Dataset) -> None:
        unconstrained(self.covariance_type, "Variational Bayes")
        super()._check(data)
        self._prior(data)

    def _mixture(self, data: Dataset, covariance: Callable[[], Array]) -> Mixture[Gaussians]:
        return variational_bayes(data, self._prior(data), covariance, self.reg_covar)

    def _starts(self, data: Dataset, rng: np.random.RandomState) -> Sequence[Start]:
        split = self._split(data)
        return self._restarts(GaussianStart(split), split)

    def _carry_out(self, plan: Plan[Any], data: Dataset, rng: np.random.RandomState) -> Fit[Any]:
        # Pruning reorders the components, which known labels have named.
        is_free = not (self._is_warm() or data.has_known_labels)
        is_pruned = self.refine and plan.loop.is_auto and is_free
        return super()._carry_out(replace(plan, revise=pruned if is_pruned else None), data, rng)

    def _bound_unit(self, total_weight: float) -> float:
        return total_weight

    def _prior(self, data: Dataset) -> PartialPrior:
        if self.mean_prior is not None:
            check_parameter(self.mean_prior, "mean_prior", (data.n_features,))
        if self.covariance_prior is not None:
            single = self._layout.one_component(data.n_features)
            check_parameter(self.covariance_prior, "covariance_prior", single)
        stated = ConjugatePrior(*(getattr(self, name) for name in _PRIOR_NAMES))
        usual = {
            "mean_precision": 1,
            "degrees_of_freedom": data.n_features,
            "weight_concentration": 1 / self.n_components,
        }
        prior = check_prior(stated, usual, self._layout, self._size(data), 1, _PRIOR_NAMES)
        return prior.breaking_sticks() if self._is_process else prior

    def _export(self, model: Any, params: Any, dtype: DType) -> Attributes:
        found, is_tied = super()._export(model, params, dtype), self._layout.name == "tied"
        posterior, prior = params.components.distribution, model.family.prior
        concentration, dtype = params.proportions.concentration, found["means_"].dtype
        if self._is_process:
            concentration = tuple(concentration.T.copy())
        return found | {
            "weight_concentration_": concentration,
            "mean_precision_": posterior.mean_precision,
            "degrees_of_freedom_": posterior.dof[0] if is_tied else posterior.dof,
            "weight_concentration_prior_": float(model.weights.prior.concentration.flat[-1]),
            "mean_precision_prior_": float(prior.mean_precision[0]),
            "degrees_of_freedom_prior_": float(prior.dof[0]),
            "mean_prior_": prior.means[0].astype(dtype),
            "covariance_prior_": (prior.scale if is_tied else prior.scale[0]).astype(dtype),
        }

    @remembered(
        "covariance_type",
        "covariances_",
        "weight_concentration_prior_type",
        "weight_concentration_",
        "mean_precision_",
        "degrees_of_freedom_",
    )
    def _params(self) -> MixtureParams[Posterior]:
        expected = self._as_gaussians()
        size, n_covariances = expected.weights.shape, self._layout.pool(expected.weights).shape
        pair = (2,) if self._is_process else ()
        concentration = check_parameter(
            self.weight_concentration_, "weight_concentration_", (*pair, *size)
        )
        mean_precision = check_parameter(self.mean_precision_, "mean_precision_", size)
        dof = check_parameter(
            np.ravel(self.degrees_of_freedom_), "degrees_of_freedom_", n_covariances
        )
        proportions = (StickBreaking if self._is_process else Dirichlet)(concentration.T)
        return MixtureParams(
            proportions, Posterior.around(expected.components, mean_precision, dof)
        )


def _predictive(model: BayesianGaussianMixture, X: Any) -> Array:
    table = model._checked_table(X)[0]
    return predictive_mixture(model._params()).infer(table, "evidence")
