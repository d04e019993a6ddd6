"""`MixtureSourcePPCA` and `IndependentFactorAnalysis`: linear models whose sources are mixtures."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils._param_validation import StrOptions

from fastem._data.dataset import Dataset
from fastem._data.validation import check_mixing_weights, check_parameter
from fastem._estimators.blockwise import by_blocks
from fastem._estimators.linear import (
    CONSTRAINTS,
    COUNT,
    SPLIT_CONSTRAINTS,
    LabelledLinear,
    LinearStart,
)
from fastem._models.gaussian.layout import SHAPES
from fastem._models.linear.sources import (
    MOST_STATES_BY_DEFAULT,
    IndependentSources,
    SharedSources,
    check_state_count,
)
from fastem._starts.linear import IndependentStart, SharedStart
from fastem._starts.short_runs import Audition
from fastem._starts.split import Split
from fastem._typing import Array, Seed


class MixtureSourcePPCA(LabelledLinear):
    """x = mean + A s + noise, where s comes from one Gaussian mixture: clusters in a subspace.

    Parameters
    ----------
    n_sources : int, optional
        By default, as many as there are features.
    n_components : int, default=2
    noise : {"isotropic", "diagonal"}, default="isotropic"
    tol : float, default=1e-5
    max_iter : int, default=1000
    n_init, init_params, random_state, warm_start, verbose, refine
        As for `GaussianMixture`. Rows are first split by their principal components.

    Attributes
    ----------
    mixing_ : array of shape (n_features, n_sources)
        A. After a fit the sources have mean 0 and covariance I, which fixes A up to a rotation.
    mean_ : array of shape (n_features,)
    noise_variance_ : float, or array of shape (n_features,)
    weights_ : array of shape (n_components,)
    source_means_ : array of shape (n_components, n_sources)
    source_covariances_ : array of shape (n_components, n_sources, n_sources)
    converged_, n_iter_, lower_bound_, lower_bounds_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    _parameter_constraints = {**SPLIT_CONSTRAINTS, "n_sources": [*COUNT, None]}

    def __init__(
        self,
        n_sources: int | None = None,
        n_components: int = 2,
        *,
        noise: str = "isotropic",
        tol: float = 1e-5,
        max_iter: int = 1000,
        n_init: int = 1,
        init_params: str | ArrayLike = "kmeans",
        random_state: Seed = None,
        warm_start: bool = False,
        verbose: int = 0,
        refine: str | bool = "auto",
    ) -> None:
        self.n_sources = n_sources
        self.n_components = n_components
        self.noise = noise
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.refine = refine

    @classmethod
    def from_parameters(
        cls,
        mixing: ArrayLike,
        noise_variance: ArrayLike,
        weights: ArrayLike,
        source_means: ArrayLike,
        source_covariances: ArrayLike,
        mean: ArrayLike | None = None,
    ) -> Self:
        """A model that can score and sample without a fit. Shapes are those of the attributes."""
        sources = {"source_means": source_means, "source_covariances": source_covariances}
        return cls()._adopt(mixing, noise_variance, mean, weights=weights, **sources)

    def _start(self, rows: Dataset, n_sources: int) -> LinearStart:
        self._check_row_count(rows)
        size, method = int(self.n_components), self._split_method(rows)
        SHAPES["full"].check_size(size, n_sources)
        is_refined = isinstance(method, str) and self.refine
        return SharedStart(
            n_sources, Audition(size, str(method)) if is_refined else Split(size, method)
        )

    def _sources(self, n_sources: int) -> SharedSources:
        weights = check_mixing_weights(self.weights_, np.size(self.weights_))
        means = check_parameter(self.source_means_, "source_means", (len(weights), n_sources))
        covariances = check_parameter(
            self.source_covariances_, "source_covariances", (*means.shape, n_sources)
        )
        SHAPES["full"].check(covariances, "source_covariances")
        return SharedSources(weights[None], means[None], covariances[None])

    def _keep_sources(self, sources: SharedSources) -> None:
        self.weights_: Array = sources.weights[0]
        self.source_means_: Array = sources.means[0]
        self.source_covariances_: Array = sources.covariances[0]


class IndependentFactorAnalysis(LabelledLinear):
    """x = mean + A s + noise, where each source has a Gaussian mixture of its own: noisy ICA.

    A row has one label for each source, so `predict` and `sample` give labels of shape
    (n_samples, n_sources), and `predict_proba` (n_samples, n_sources, n_components).

    Parameters
    ----------
    n_sources : int, optional
        By default, as many as there are features.
    n_components : int, default=3
        In each source's mixture.
    noise : {"isotropic", "diagonal"}, default="isotropic"
    inference : {"auto", "exact", "mean_field"}, default="auto"
        "exact" sums over all n_components ** n_sources joint states, and "auto" does so while
        there are at most 256. Mean field gives a lower bound on each score.
    tol : float, default=1e-5
    max_iter : int, default=1000
    n_init, random_state, warm_start, verbose
        As for `GaussianMixture`.

    Attributes
    ----------
    mixing_ : array of shape (n_features, n_sources)
        A. After a fit each source has mean 0 and variance 1. Their order and signs are arbitrary.
    mean_ : array of shape (n_features,)
    noise_variance_ : float, or array of shape (n_features,)
    weights_, source_means_, source_variances_ : array of shape (n_sources, n_components)
    exact_ : bool
        Whether scores are the log density itself, and not a lower bound on it.
    converged_, n_iter_, lower_bound_, lower_bounds_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    _parameter_constraints = {
        **CONSTRAINTS,
        "n_sources": [*COUNT, None],
        "n_components": COUNT,
        "n_init": COUNT,
        "inference": [StrOptions({"auto", "exact", "mean_field"})],
    }

    def __init__(
        self,
        n_sources: int | None = None,
        n_components: int = 3,
        *,
        noise: str = "isotropic",
        inference: str = "auto",
        tol: float = 1e-5,
        max_iter: int = 1000,
        n_init: int = 1,
        random_state: Seed = None,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        self.n_sources = n_sources
        self.n_components = n_components
        self.noise = noise
        self.inference = inference
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose

    @classmethod
    def from_parameters(
        cls,
        mixing: ArrayLike,
        noise_variance: ArrayLike,
        weights: ArrayLike,
        source_means: ArrayLike,
        source_variances: ArrayLike,
        mean: ArrayLike | None = None,
        inference: str = "auto",
    ) -> Self:
        """A model that can score and sample without a fit. Shapes are those of the attributes."""
        sources = {"source_means": source_means, "source_variances": source_variances}
        return cls(inference=inference)._adopt(
            mixing, noise_variance, mean, weights=weights, **sources
        )

    @property
    def exact_(self) -> bool:
        return self._is_exact(*np.shape(self.weights_))

    def predict(self, X: Any) -> Array:
        """The most probable component of each source, for each row."""
        return self._infer(X, wanted="labels")

    @by_blocks
    def predict_proba(self, X: Any) -> Array:
        """Each source's posterior over its components, for each row."""
        return super().predict_proba(X).reshape(-1, *np.shape(self.weights_))

    def _is_exact(self, n_sources: int, n_components: int) -> bool:
        if self.inference == "exact":
            check_state_count(n_sources, n_components)
        is_few = int(n_components) ** n_sources <= MOST_STATES_BY_DEFAULT
        return is_few if self.inference == "auto" else self.inference == "exact"

    def _start(self, rows: Dataset, n_sources: int) -> LinearStart:
        self._check_row_count(rows)
        return IndependentStart(
            n_sources, int(self.n_components), self._is_exact(n_sources, self.n_components)
        )

    def _sources(self, n_sources: int) -> IndependentSources:
        size = n_sources, np.size(self.weights_) // n_sources
        weights = check_parameter(self.weights_, "weights", size)
        for own in weights:
            check_mixing_weights(own, size[1])
        means = check_parameter(self.source_means_, "source_means", size)
        variances = check_parameter(self.source_variances_, "source_variances", size)
        if variances.min() <= 0:
            raise ValueError("source_variances must be positive.")
        return IndependentSources(weights, means, variances, self._is_exact(*size))

    def _keep_sources(self, sources: IndependentSources) -> None:
        self.weights_: Array = sources.weights
        self.source_means_: Array = sources.means
        self.source_variances_: Array = sources.variances
