"""`MixtureSourcePPCA`."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fastem._data.dataset import Dataset
from fastem._data.validation import check_mixing_weights, check_parameter
from fastem._engine.protocol import Start
from fastem._estimators.base import Attributes
from fastem._estimators.linear import (
    LINEAR_ATTRIBUTES,
    SPLIT_CONSTRAINTS,
    LinearEstimator,
)
from fastem._estimators.sklearn_private import constrained, integers
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.linear.model import LinearModel
from fastem._models.linear.sources import SharedSources
from fastem._starts.linear import SharedStart
from fastem._typing import Seed

_SOURCE_ATTRIBUTES = "weights_", "source_means_", "source_covariances_"


@constrained(**SPLIT_CONSTRAINTS, n_sources=[*integers(1), None])
class MixtureSourcePPCA(LinearEstimator):
    """x = mean + A s + noise, where s comes from one Gaussian mixture: clusters in a subspace.

    Parameters
    ----------
    n_sources : int, optional
        The number of sources. By default, as many as there are features.
    n_components : int, default=2
        The number of mixture components.
    noise : {"isotropic", "diagonal"}, default="isotropic"
        Whether the noise has one variance for all features, or one for each.
    tol, accelerate, max_iter, n_init, init_params, random_state, warm_start, verbose, refine
        As for `GaussianMixture`. Rows are first split by their principal components.

    Attributes
    ----------
    mixing_ : array of shape (n_features, n_sources)
        The mixing matrix A. After a fit the sources have mean 0 and covariance I, which fixes A up
        to a rotation.
    mean_ : array of shape (n_features,)
        The offset that is added to A s.
    noise_variance_ : float, or array of shape (n_features,)
        The variance of the noise: one number, or one for each feature if `noise` is "diagonal".
    weights_ : array of shape (n_components,)
        Each component's mixing proportion.
    source_means_ : array of shape (n_components, n_sources)
        Each component's mean, in the space of the sources.
    source_covariances_ : array of shape (n_components, n_sources, n_sources)
        Each component's covariance, in the space of the sources.
    converged_, n_iter_, lower_bound_, lower_bounds_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    _parameter_attributes = *LINEAR_ATTRIBUTES, *_SOURCE_ATTRIBUTES

    def __init__(
        self,
        n_sources: int | None = None,
        n_components: int = 2,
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
        self.accelerate = accelerate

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
        return cls()._with_parameters(mixing, noise_variance, mean, weights=weights, **sources)

    def _model(self, data: Dataset) -> LinearModel:
        return LinearModel.for_data(data, self.noise == "diagonal", 1, int(self.n_components))

    def _starts(self, data: Dataset, rng: np.random.RandomState) -> Sequence[Start]:
        split, n_sources = self._split(data), self._count_sources(data)
        LAYOUTS["full"].check_size(split.n_components, n_sources)
        return self._restarts(SharedStart(n_sources, split), split)

    def _sources(self, n_sources: int) -> SharedSources:
        weights = check_mixing_weights(self.weights_, np.size(self.weights_))
        means = check_parameter(self.source_means_, "source_means", (len(weights), n_sources))
        covariances = check_parameter(
            self.source_covariances_, "source_covariances", (*means.shape, n_sources)
        )
        LAYOUTS["full"].check(covariances, "source_covariances")
        return SharedSources(weights[None], means[None], covariances[None])

    def _export_sources(self, sources: SharedSources) -> Attributes:
        arrays = sources.weights[0], sources.means[0], sources.covariances[0]
        return dict(zip(_SOURCE_ATTRIBUTES, arrays, strict=True))
