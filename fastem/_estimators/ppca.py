"""`PPCA` and `MixtureOfPPCA`: linear models whose sources are standard normal."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastem._data.dataset import Dataset
from fastem._data.validation import check_mixing_weights
from fastem._data.views import float_type
from fastem._engine.driver import Fit, Plan
from fastem._engine.protocol import Start
from fastem._engine.stepwise import State, Stepwise
from fastem._estimators.base import Attributes
from fastem._estimators.linear import (
    CONSTRAINTS,
    LINEAR_ATTRIBUTES,
    SPLIT_CONSTRAINTS,
    LinearEstimator,
)
from fastem._estimators.sklearn_private import constrained, integers
from fastem._models.linear.closed_form import (
    MOST_FEATURES,
    Solver,
    factor_analysis,
    fit_complete,
    has_spread,
    ppca,
)
from fastem._models.linear.exact_stream import ExactStream
from fastem._models.linear.params import LinearParams
from fastem._models.linear.sources import SharedSources
from fastem._policy import POLICY
from fastem._starts.linear import PrincipalStart, SubspacesStart
from fastem._typing import Array, Seed


@constrained(**CONSTRAINTS, n_components=[*integers(1), None])
class PPCA(LinearEstimator):
    """Probabilistic PCA and factor analysis: x = mean + A s + noise, with s ~ N(0, I).

    Complete rows are read once. Isotropic noise then has a closed form, and diagonal noise is
    found from the covariance alone. Missing values, marked by NaN, take EM.

    Parameters
    ----------
    n_components : int, optional
        The number of sources. By default, as many as there are features.
    noise : {"isotropic", "diagonal"}, default="isotropic"
        One variance for all features, or one for each, which is factor analysis.
    tol : float or "auto", default="auto"
        As for `GaussianMixture`. Factor analysis of complete rows stops when its slope in every log
        variance is below this, or below 1e-5.
    max_iter, accelerate
        As for `GaussianMixture`.
    random_state : int or RandomState, optional
        The default seed of `sample`.
    warm_start : bool, default=False
        Go on from the current attributes by EM when `fit` is called again, unless the closed form
        applies.
    verbose : int, default=0
        Show a progress bar for EM.

    Attributes
    ----------
    mixing_ : array of shape (n_features, n_components)
        The loading matrix A. With isotropic noise its columns are the principal axes, longest
        first, each scaled to the square root of its variance less the noise.
    mean_ : array of shape (n_features,)
        The mean of the rows.
    noise_variance_ : float, or array of shape (n_features,)
        The variance of the noise: one number, or one for each feature if `noise` is "diagonal".
    converged_, n_iter_, lower_bound_, lower_bounds_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    _parameter_attributes = LINEAR_ATTRIBUTES
    _has_components = False

    def __init__(
        self,
        n_components: int | None = None,
        noise: str = "isotropic",
        *,
        tol: float | str = "auto",
        max_iter: int = 2000,
        random_state: Seed = None,
        warm_start: bool = False,
        verbose: int = 0,
        accelerate: str | bool = "auto",
    ) -> None:
        self.n_components = n_components
        self.noise = noise
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.accelerate = accelerate

    @classmethod
    def from_parameters(
        cls, mixing: ArrayLike, noise_variance: ArrayLike, mean: ArrayLike | None = None
    ) -> Self:
        """A model that can score and sample without a fit. Shapes are those of the attributes."""
        return cls()._with_parameters(mixing, noise_variance, mean)

    def transform(self, X: Any) -> Array:
        """The sources' posterior mean for each row, E[s | x]."""
        return self._by_chunk(_project, X)

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Rows drawn from the model. The seed defaults to the estimator's."""
        return super().sample(n_samples, random_state)[0]

    def _size(self) -> tuple[int | None, int]:
        return self.n_components, 1

    def _resize(self, n_sources: int, n_components: int) -> None:
        self.n_components = n_sources

    def _starts(self, data: Dataset, rng: np.random.RandomState) -> Sequence[Start]:
        return [PrincipalStart(self._count_sources(data))]

    def _carry_out(
        self, plan: Plan[LinearParams], data: Dataset, rng: np.random.RandomState
    ) -> Fit[LinearParams]:
        """Complete rows need no EM. A callback then sees only the finished model."""
        if not has_spread(data) or (self.noise == "diagonal" and self._is_warm()):
            return super()._carry_out(plan, data, rng)
        result, columns = fit_complete(data, self._solver(data))
        fit = Fit(None, data.with_statistics(columns), result)
        if plan.callback:
            plan.callback(plan.present(fit))
        return fit

    def _solver(self, data: Dataset) -> Solver:
        n_sources = self._count_sources(data)
        if self.noise != "diagonal":
            return functools.partial(ppca, n_sources=n_sources)
        tol = POLICY.factor_slope if isinstance(self.tol, str) else self.tol
        return functools.partial(
            factor_analysis, n_sources=n_sources, max_iter=self.max_iter, tol=tol
        )

    def _stepwise_model(
        self, batch: Dataset, params: Any, state: State, total: float
    ) -> Stepwise[LinearParams]:
        if batch.has_missing or batch.n_features > MOST_FEATURES:
            return self._model(batch)
        return ExactStream(self._solver(batch), batch.statistics)

    def _sources(self, n_sources: int) -> SharedSources:
        return SharedSources.standard(np.ones(1), n_sources)

    def _export_sources(self, sources: SharedSources) -> Attributes:
        return {}


def _project(model: PPCA, X: Any) -> Array:
    table, has_missing = model._checked_table(X)
    return model._infer_table(table, "sources") if has_missing else model._params().project(table)


@constrained(**SPLIT_CONSTRAINTS, n_sources=integers(1))
class MixtureOfPPCA(LinearEstimator):
    """A mixture whose components each have a subspace: x = meanₖ + Aₖ s + noiseₖ, s ~ N(0, I).

    It is a Gaussian mixture with covariances AₖAₖᵀ + noiseₖ, at a cost linear in the features.

    Parameters
    ----------
    n_components : int, default=1
        The number of mixture components.
    n_sources : int, default=1
        The dimension of each subspace.
    noise : {"isotropic", "diagonal"}, default="isotropic"
        "diagonal" makes it a mixture of factor analysers.
    tol, accelerate, max_iter, n_init, init_params, random_state, warm_start, verbose
        As for `GaussianMixture`.
    refine : "auto" or bool, default="auto"
        Search for a good start, as `GaussianMixture` does.

    Attributes
    ----------
    weights_ : array of shape (n_components,)
        Each component's mixing proportion.
    mixing_ : array of shape (n_components, n_features, n_sources)
        Each component's loading matrix Aₖ.
    mean_ : array of shape (n_components, n_features)
        Each component's mean.
    noise_variance_ : array of shape (n_components,) or (n_components, n_features)
        Each component's noise variance, which is one for each feature if `noise` is "diagonal".
    converged_, n_iter_, lower_bound_, lower_bounds_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    weights_: Array

    _parameter_attributes = *LINEAR_ATTRIBUTES, "weights_"
    _leading_axes = 1

    def __init__(
        self,
        n_components: int = 1,
        n_sources: int = 1,
        *,
        noise: str = "isotropic",
        tol: float | str = "auto",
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
        self.n_sources = n_sources
        self.noise = noise
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.refine = refine
        self.accelerate = accelerate

    @classmethod
    def from_parameters(
        cls,
        mixing: ArrayLike,
        noise_variance: ArrayLike,
        weights: ArrayLike,
        mean: ArrayLike | None = None,
    ) -> Self:
        """A model that can score and sample without a fit. Shapes are those of the attributes."""
        return cls()._with_parameters(mixing, noise_variance, mean, weights=weights)

    def transform(self, X: Any) -> Array:
        """The sources' posterior mean in the subspace of each row's most probable component."""
        return self._by_chunk(_own_sources, X)

    def inverse_transform(self, X: Any, labels: ArrayLike | None = None) -> Array:
        """The mean of x given the sources and, if there are `labels`, each row's component.

        Sources say nothing of their component. To rebuild rows, pass `predict(X)` as the labels:
        without them, the result is averaged over the components.
        """
        if labels is None:
            return super().inverse_transform(X)
        params, sources, labels = self._params(), self._checked_sources(X), np.asarray(labels)
        if labels.shape != (len(sources),) or not np.isin(labels, range(len(params.means))).all():
            raise ValueError(
                f"labels must be one integer a row, from 0 to {len(params.means) - 1}."
            )
        return params.rebuild(sources, labels.astype(np.intp))

    def _starts(self, data: Dataset, rng: np.random.RandomState) -> Sequence[Start]:
        split = self._split(data)
        return self._restarts(SubspacesStart(self._count_sources(data), split), split)

    def _sources(self, n_sources: int) -> SharedSources:
        return SharedSources.standard(
            check_mixing_weights(self.weights_, len(self.mixing_)), n_sources
        )

    def _export_sources(self, sources: SharedSources) -> Attributes:
        return {"weights_": sources.weights[:, 0]}


def _own_sources(model: MixtureOfPPCA, X: Any) -> Array:
    table = model._checked_table(X)[0]
    return model._params().own_sources(table, float_type(table))
