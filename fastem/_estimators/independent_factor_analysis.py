"""`IndependentFactorAnalysis`."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fastem._data.dataset import Dataset
from fastem._data.validation import check_mixing_weights, check_parameter
from fastem._engine.protocol import Start
from fastem._estimators.base import Attributes
from fastem._estimators.linear import (
    CONSTRAINTS,
    LINEAR_ATTRIBUTES,
    LinearEstimator,
)
from fastem._estimators.sklearn_private import as_for_mixtures, constrained, integers, one_of
from fastem._models.linear.sources import IndependentSources, is_enumerated
from fastem._starts.linear import IndependentStart
from fastem._typing import Array, Seed

_SOURCE_ATTRIBUTES = "weights_", "source_means_", "source_variances_"
_MOST_SOURCES = 1024  # mean field holds a q × q matrix for each row of a strip


@constrained(
    **CONSTRAINTS,
    **as_for_mixtures("n_components", "n_init"),
    n_sources=[*integers(1), None],
    inference=one_of("auto", "exact", "mean_field"),
)
class IndependentFactorAnalysis(LinearEstimator):
    """x = mean + A s + noise, where each source has a Gaussian mixture of its own: noisy ICA.

    A row has one label for each source, so `predict` and `sample` give labels of shape
    (n_samples, n_sources), and `predict_proba` (n_samples, n_sources, n_components).

    Parameters
    ----------
    n_sources : int, optional
        The number of sources. By default, as many as there are features.
    n_components : int, default=3
        The number of Gaussians in each source's mixture.
    noise : {"isotropic", "diagonal"}, default="isotropic"
        Whether the noise has one variance for all features, or one for each.
    inference : {"auto", "exact", "mean_field"}, default="auto"
        "exact" sums over all n_components ** n_sources joint states, and "auto" does so while
        there are at most 256. Mean field gives a lower bound on each score.
    tol, accelerate, max_iter, n_init, random_state, warm_start, verbose
        As for `GaussianMixture`.

    Attributes
    ----------
    mixing_ : array of shape (n_features, n_sources)
        The mixing matrix A. After a fit each source has mean 0 and variance 1. Their order and
        signs are arbitrary.
    mean_ : array of shape (n_features,)
        The offset that is added to A s.
    noise_variance_ : float, or array of shape (n_features,)
        The variance of the noise: one number, or one for each feature if `noise` is "diagonal".
    weights_, source_means_, source_variances_ : array of shape (n_sources, n_components)
        The mixing proportions, means and variances of each source's mixture.
    exact_ : bool
        Whether scores are the log density itself, and not a lower bound on it.
    converged_, n_iter_, lower_bound_, lower_bounds_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    _parameter_attributes = *LINEAR_ATTRIBUTES, *_SOURCE_ATTRIBUTES

    def __init__(
        self,
        n_sources: int | None = None,
        n_components: int = 3,
        *,
        noise: str = "isotropic",
        inference: str = "auto",
        tol: float | str = "auto",
        max_iter: int = 2000,
        n_init: int = 1,
        random_state: Seed = None,
        warm_start: bool = False,
        verbose: int = 0,
        accelerate: str | bool = "auto",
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
        self.accelerate = accelerate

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
        return cls(inference=inference)._with_parameters(
            mixing, noise_variance, mean, weights=weights, **sources
        )

    @property
    def exact_(self) -> bool:
        return is_enumerated(self.inference, *np.shape(self.weights_))

    def _check(self, data: Dataset) -> None:
        super()._check(data)
        if self._count_sources(data) > _MOST_SOURCES:
            raise ValueError(f"n_sources is over the limit of {_MOST_SOURCES}. Ask for fewer.")

    def _is_exact(self, data: Dataset) -> bool:
        return is_enumerated(self.inference, self._count_sources(data), self.n_components)

    def _starts(self, data: Dataset, rng: np.random.RandomState) -> Sequence[Start]:
        self._check_row_count(data)
        size = self._count_sources(data), int(self.n_components)
        return [IndependentStart(*size, self._is_exact(data))] * int(self.n_init)

    def _by_label(self, found: Array, wanted: str) -> Array:
        return (
            found.reshape(-1, *np.shape(self.weights_)) if wanted == "responsibilities" else found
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
        return IndependentSources(weights, means, variances, is_enumerated(self.inference, *size))

    def _export_sources(self, sources: IndependentSources) -> Attributes:
        arrays = sources.weights, sources.means, sources.variances
        return dict(zip(_SOURCE_ATTRIBUTES, arrays, strict=True))

    def _n_labels(self) -> int:
        return 0  # a row has a label for each source
