"""`PPCA` and `MixtureOfPPCA`: linear models whose sources are standard normal."""

import contextlib
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastem._data.arrays import float_type
from fastem._data.dataset import Dataset, Summary
from fastem._data.validation import check_mixing_weights
from fastem._engine.loop import Result
from fastem._estimators.base import table_and_gaps, table_for_model
from fastem._estimators.blockwise import by_blocks
from fastem._estimators.linear import (
    CONSTRAINTS,
    COUNT,
    SPLIT_CONSTRAINTS,
    LabelledLinear,
    LinearEstimator,
    LinearStart,
)
from fastem._kernels.runtime.threads import fitting
from fastem._models.linear.closed_form import factor_analysis, has_spread, ppca, spread_of
from fastem._models.linear.params import Linear
from fastem._models.linear.sources import SharedSources
from fastem._models.linear.tables import affine
from fastem._starts.linear import GaussianStart, SubspacesStart
from fastem._starts.split import Split
from fastem._typing import FLOAT64, Array, Seed

# Within these, a whole covariance scores rows sooner than the subspace does, and as accurately.
_MOST_DENSE_FEATURES, _MOST_DENSE_SIGNAL = 8, 1e3


class PPCA(LinearEstimator):
    """Probabilistic PCA and factor analysis: x = mean + A s + noise, with s ~ N(0, I).

    Complete rows are read once. Isotropic noise then has a closed form, and diagonal noise is
    found from the covariance alone. Rows with gaps, marked by NaN, take EM.

    Parameters
    ----------
    n_components : int, optional
        The number of sources. By default, as many as there are features.
    noise : {"isotropic", "diagonal"}, default="isotropic"
        One variance for all features, or one for each, which is factor analysis.
    tol : float, default=1e-5
        EM stops when the mean log-likelihood changes by less than this. Factor analysis of
        complete rows stops when its slope in every log variance is below this.
    max_iter : int, default=1000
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
        A. With isotropic noise its columns are the principal axes, longest first, each scaled to
        the square root of its variance less the noise.
    mean_ : array of shape (n_features,)
    noise_variance_ : float, or array of shape (n_features,)
    converged_, n_iter_, lower_bound_, lower_bounds_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    _parameter_constraints = {**CONSTRAINTS, "n_components": [*COUNT, None]}
    n_init = 1

    def __init__(
        self,
        n_components: int | None = None,
        noise: str = "isotropic",
        *,
        tol: float = 1e-5,
        max_iter: int = 1000,
        random_state: Seed = None,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.noise = noise
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose

    @classmethod
    def from_parameters(
        cls, mixing: ArrayLike, noise_variance: ArrayLike, mean: ArrayLike | None = None
    ) -> Self:
        """A model that can score and sample without a fit. Shapes are those of the attributes."""
        return cls()._adopt(mixing, noise_variance, mean)

    @by_blocks
    def transform(self, X: Any) -> Array:
        """The sources' posterior mean for each row, E[s | x]."""
        params = self._params()
        table, has_missing = table_and_gaps(self, X, params.means.shape[1])
        if has_missing:
            return params.infer(table, "sources", float_type(table))
        return affine(table, params.means[0], params.gain(), 0)

    @by_blocks
    def score_samples(self, X: Any) -> Array:
        """The log density of each row."""
        params = self._params()
        n_features = params.means.shape[1]
        table = table_for_model(self, X, n_features)
        if n_features > _MOST_DENSE_FEATURES or params.signal().max() > _MOST_DENSE_SIGNAL:
            return params.infer(table, "evidence", float_type(table))
        whole = params.marginal(np.arange(n_features)).gaussians()
        return whole.log_density(table, FLOAT64).astype(float_type(table), copy=False)

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Rows drawn from the model. The seed defaults to the estimator's."""
        return super().sample(n_samples, random_state)[0]

    def _size(self) -> tuple[int | None, int]:
        return self.n_components, 1

    def _resize(self, n_sources: int, n_components: int) -> None:
        self.n_components = n_sources

    def _start(self, rows: Dataset, n_sources: int) -> GaussianStart:
        return GaussianStart(n_sources)

    def _run(self, rows: Dataset, start: Any, current: Linear | None, watch: Any) -> Result[Linear]:
        if not has_spread(rows) or (self.noise == "diagonal" and current is not None):
            return super()._run(rows, start, current, watch)
        # BLAS's threads only slow the decomposition of a small matrix.
        with fitting() if rows.n_features <= 256 else contextlib.nullcontext():
            spread = spread_of(rows)
            rows.summary = Summary(spread.mean, spread.variance, np.sqrt(spread.variance))
            if self.noise == "isotropic":
                return ppca(spread, start.n_sources)
            return factor_analysis(spread, start.n_sources, self.max_iter, self.tol)

    def _sources(self, n_sources: int) -> SharedSources:
        return SharedSources.standard(np.ones(1), n_sources)

    def _keep_sources(self, sources: SharedSources) -> None:
        pass


class MixtureOfPPCA(LabelledLinear):
    """A mixture whose components each have a subspace: x = meanₖ + Aₖ s + noiseₖ, s ~ N(0, I).

    It is a Gaussian mixture with covariances AₖAₖᵀ + noiseₖ, at a cost linear in the features.

    Parameters
    ----------
    n_components : int, default=1
    n_sources : int, default=1
        The dimension of each subspace.
    noise : {"isotropic", "diagonal"}, default="isotropic"
        "diagonal" makes it a mixture of factor analysers.
    tol : float, default=1e-4
    max_iter : int, default=1000
    n_init, init_params, random_state, warm_start, verbose
        As for `GaussianMixture`.
    refine : "auto" or bool, default="auto"
        Improve a "kmeans" start by the local search of `KMeans`.

    Attributes
    ----------
    weights_ : array of shape (n_components,)
    mixing_ : array of shape (n_components, n_features, n_sources)
    mean_ : array of shape (n_components, n_features)
    noise_variance_ : array of shape (n_components,) or (n_components, n_features)
    converged_, n_iter_, lower_bound_, lower_bounds_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    _parameter_constraints = {**SPLIT_CONSTRAINTS, "n_sources": COUNT}
    _leading_axes = 1

    def __init__(
        self,
        n_components: int = 1,
        n_sources: int = 1,
        *,
        noise: str = "isotropic",
        tol: float = 1e-4,
        max_iter: int = 1000,
        n_init: int = 1,
        init_params: str | ArrayLike = "kmeans",
        random_state: Seed = None,
        warm_start: bool = False,
        verbose: int = 0,
        refine: str | bool = "auto",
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

    @classmethod
    def from_parameters(
        cls,
        mixing: ArrayLike,
        noise_variance: ArrayLike,
        weights: ArrayLike,
        mean: ArrayLike | None = None,
    ) -> Self:
        """A model that can score and sample without a fit. Shapes are those of the attributes."""
        return cls()._adopt(mixing, noise_variance, mean, weights=weights)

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
        rebuilt = params.means[labels.astype(np.intp)]
        for k, mixing in enumerate(params.mixing):
            rebuilt[labels == k] += sources[labels == k] @ mixing.T
        return rebuilt.astype(float_type(sources), copy=False)

    def _start(self, rows: Dataset, n_sources: int) -> LinearStart:
        self._check_row_count(rows)
        split = Split(int(self.n_components), self._split_method(rows), search=bool(self.refine))
        return SubspacesStart(n_sources, split)

    def _sources(self, n_sources: int) -> SharedSources:
        return SharedSources.standard(
            check_mixing_weights(self.weights_, len(self.mixing_)), n_sources
        )

    def _keep_sources(self, sources: SharedSources) -> None:
        self.weights_: Array = sources.weights[:, 0]
