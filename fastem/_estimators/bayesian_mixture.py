"""`BayesianGaussianMixture`."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn import mixture

from fastem._data.dataset import Dataset
from fastem._data.validation import check_parameter
from fastem._estimators.blockwise import by_blocks
from fastem._estimators.gaussian import CONSTRAINTS, KernelMixture, Plan
from fastem._estimators.sklearn_private import refuse_with_own_steps
from fastem._models.gaussian.bayesian import Posterior, VariationalModel
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.conjugate import NormalInverseWishart
from fastem._models.gaussian.floor import Regulariser
from fastem._models.gaussian.priors import ConjugatePrior, PartialPrior, check_prior
from fastem._models.weights import Dirichlet, StickBreaking
from fastem._starts.filling import OnAnyRows
from fastem._starts.split import Split, Start
from fastem._typing import Array, DType, Seed

_PRIOR_NAMES = (
    "mean_prior",
    "mean_precision_prior",
    "degrees_of_freedom_prior",
    "covariance_prior",
    "weight_concentration_prior",
)


class BayesianGaussianMixture(KernelMixture, mixture.BayesianGaussianMixture):
    """A mixture of Gaussians, fitted by variational Bayes. Surplus components switch off.

    A subclass of `sklearn.mixture.BayesianGaussianMixture` with all of its arguments, attributes
    and methods.

    Parameters
    ----------
    n_components : int, default=1
        The most that may be used.
    tol : float, default=1e-3
        Stop when the whole bound, not its mean over rows, changes by less than this.
    reg_covar : float or "auto", default="auto"
        Added to the variances of each component's rows. "auto" adds nothing unless there is no
        `covariance_prior` and the data's covariance is singular. See `GaussianMixture`.
    weight_concentration_prior_type : {"dirichlet_process", "dirichlet_distribution"}
    weight_concentration_prior : float, default=1 / n_components
        Smaller values favour fewer components.
    mean_precision_prior : float, default=1
        How many rows `mean_prior` is worth.
    mean_prior : array of shape (n_features,), default: the data's mean
    degrees_of_freedom_prior : float, default=n_features
    covariance_prior : float or array, default: the data's covariance
        The inverse of the Wishart's scale, shaped like one component's covariance.
    refine : "auto" or bool, default="auto"
        Improve a "kmeans" start by the local search of `KMeans`.
    covariance_type, max_iter, n_init, init_params, random_state, warm_start, verbose, \
verbose_interval
        As for `GaussianMixture`.

    Attributes
    ----------
    weights_, means_, precisions_ : array
        Posterior means. `covariances_` and `precisions_cholesky_` go with `precisions_`.
    weight_concentration_, mean_precision_, degrees_of_freedom_
        The rest of the posterior. For a Dirichlet process the first is a pair of arrays.
    weight_concentration_prior_, mean_precision_prior_, mean_prior_, degrees_of_freedom_prior_, \
covariance_prior_
        The prior that was used.
    lower_bound_ : float
        The whole lower bound on the log evidence, at the start of the last iteration.
    lower_bounds_, converged_, n_iter_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    _parameter_constraints = {
        **mixture.BayesianGaussianMixture._parameter_constraints,
        **CONSTRAINTS,
    }

    def __init__(
        self,
        *,
        n_components: int = 1,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float | str = "auto",
        max_iter: int = 100,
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

    @by_blocks
    def score_samples(self, X: Any, *, predictive: bool = False) -> Array:
        """The log density of each row under the mixture that `sample` draws from.

        With `predictive`, it is averaged over the posterior instead: a mixture of Student-t's.
        """
        if not predictive:
            return super().score_samples(X)
        refuse_with_own_steps(self, predictive=True)
        table, _ = self._scoring_input(X)
        posterior = self._posterior()
        terms = posterior.belief.predictive(posterior.factors)
        return self._density().student_log_density(table, *terms)

    def _plan(self, rows: Dataset) -> Plan:
        prior, start = self._checked_prior(rows), self._start(rows)

        def build_model(rows: Dataset, regulariser: Regulariser) -> VariationalModel:
            return VariationalModel(*prior.complete(rows, regulariser), start)

        is_random = isinstance(self.init_params, str)
        return Plan(build_model, is_random, bound_unit=rows.total_weight)

    def _start(self, rows: Dataset) -> Start | Posterior:
        if not self._is_warm():
            self._check_row_count(rows)
            split = Split(
                int(self.n_components), self._split_method(rows), search=bool(self.refine)
            )
            return OnAnyRows(split)
        self._check_warm_size(rows)
        return self._posterior()

    def _checked_prior(self, rows: Dataset) -> PartialPrior:
        if self.mean_prior is not None:
            check_parameter(self.mean_prior, "mean_prior", (rows.n_features,))
        if self.covariance_prior is not None:
            single = self._shape.one_component(rows.n_features)
            check_parameter(self.covariance_prior, "covariance_prior", single)
        stated = ConjugatePrior(
            self.mean_prior,
            self.mean_precision_prior or 1,
            self.degrees_of_freedom_prior or rows.n_features,
            self.covariance_prior,
            self.weight_concentration_prior or 1 / self.n_components,
        )
        prior = check_prior(stated, self._shape, self._size(rows), 1, _PRIOR_NAMES)
        if self.weight_concentration_prior_type == "dirichlet_distribution":
            return prior
        concentration = prior.weights.concentration
        sticks = StickBreaking(np.stack([np.ones_like(concentration), concentration], axis=1))
        return replace(prior, weights=sticks)

    def _keep_fit(self, model: VariationalModel, params: Posterior, dtype: DType) -> None:
        self._keep(params.plug_in(), dtype)
        belief, prior, is_tied = params.belief, model.prior, self.covariance_type == "tied"
        concentration = belief.weights.concentration
        is_process = isinstance(belief.weights, StickBreaking)
        self.weight_concentration_ = tuple(concentration.T.copy()) if is_process else concentration
        self.mean_precision_ = belief.mean_precision
        self.degrees_of_freedom_ = belief.dof[0] if is_tied else belief.dof
        self.weight_concentration_prior_ = float(prior.weights.concentration.flat[-1])
        self.mean_precision_prior_ = float(prior.mean_precision[0])
        self.degrees_of_freedom_prior_ = float(prior.dof[0])
        self.mean_prior_ = prior.means[0].astype(self.means_.dtype)
        self.covariance_prior_ = (prior.scale if is_tied else prior.scale[0]).astype(
            self.means_.dtype
        )

    def _posterior(self) -> Posterior:
        """From the public attributes, checked because users may have assigned them."""
        shape, (weights, means, factors) = self._shape, self._factored_attributes()
        is_process = self.weight_concentration_prior_type == "dirichlet_process"
        pair = (2,) if is_process else ()
        concentration = check_parameter(
            self.weight_concentration_, "weight_concentration_", (*pair, len(means))
        )
        mean_precision = check_parameter(self.mean_precision_, "mean_precision_", weights.shape)
        dof = check_parameter(
            np.ravel(self.degrees_of_freedom_), "degrees_of_freedom_", shape.pool(weights).shape
        )
        proportions = (StickBreaking if is_process else Dirichlet)(concentration.T)
        scale = self._attributes("covariances_")[2] * shape.support(dof)
        return Posterior(
            NormalInverseWishart(shape, proportions, mean_precision, means, dof, scale), factors
        )

    def _classifier(self) -> Gaussians:
        posterior = self._posterior()
        return posterior.belief.expected_gaussians(posterior.factors)
