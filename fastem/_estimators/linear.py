"""What the linear models share: their attributes, and the methods that concern sources."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin

from fastem._data.dataset import Dataset
from fastem._data.thinning import with_merged_statistics
from fastem._data.validation import check_parameter, check_table
from fastem._data.views import float_type
from fastem._engine.driver import Fit
from fastem._errors import warn
from fastem._estimators.base import Attributes
from fastem._estimators.conditionals import cdf, ppf
from fastem._estimators.density import DensityEstimator
from fastem._estimators.gaussian_mixture import GaussianMixture, conditional, marginal
from fastem._estimators.inputs import check_same_size
from fastem._estimators.remembering import remembered
from fastem._estimators.sklearn_private import as_for_mixtures, check_arguments, one_of
from fastem._models.gaussian.components import GaussianParams
from fastem._models.gaussian.layout import MOST_ENTRIES
from fastem._models.linear.model import LinearModel
from fastem._models.linear.params import LinearParams
from fastem._models.linear.sources import IndependentSources, Sources
from fastem._policy import POLICY
from fastem._typing import FLOAT64, Array, DType

CONSTRAINTS = {
    **as_for_mixtures("tol", "accelerate", "max_iter", "random_state", "warm_start", "verbose"),
    "noise": one_of("isotropic", "diagonal"),
}
SPLIT_CONSTRAINTS = CONSTRAINTS | as_for_mixtures("n_components", "n_init", "init_params", "refine")
LINEAR_ATTRIBUTES = "mean_", "mixing_", "noise_variance_"


class LinearEstimator(
    DensityEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator
):
    """x = mean + A s + noise. Subclasses say what the sources s are drawn from."""

    noise: str
    n_sources: int | None
    mixing_: Array
    mean_: Array
    noise_variance_: Any

    _takes_missing = True
    _always_float64 = True  # the noise is a small difference of large sums
    _leading_axes: ClassVar[int] = 0  # 1 if each component has its own mixing, mean and noise

    def transform(self, X: Any) -> Array:
        """The sources' posterior mean for each row, E[s | x]."""
        return self._infer(X, "sources")

    def inverse_transform(self, X: Any) -> Array:
        """The mean of x given the sources, mean + A s."""
        return self._params().rebuild(self._checked_sources(X))

    def to_mixture(self) -> GaussianMixture:
        """The same density as a `GaussianMixture`, with a full covariance for each joint state."""
        return self.marginal(range(self._params().n_features))

    marginal, conditional, cdf, ppf = marginal, conditional, cdf, ppf

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    # For subclasses

    def _sources(self, n_sources: int) -> Sources:
        """The sources' part of `_params`."""
        raise NotImplementedError

    def _export_sources(self, sources: Any) -> Attributes:
        raise NotImplementedError

    def _size(self) -> tuple[int | None, int]:
        """The numbers of sources and of components that the arguments ask for."""
        return self.n_sources, self.n_components

    def _resize(self, n_sources: int, n_components: int) -> None:
        self.n_sources, self.n_components = n_sources, n_components

    # Fitting

    def _min_rows(self) -> int:
        return 2

    def _training_data(self, *arguments: Any) -> tuple[Dataset, Attributes]:
        """Mixtures have optima so flat that rounding could part weights from copies."""
        data, columns = super()._training_data(*arguments)
        # Too few rows are about to be refused, before any kernel runs.
        is_mixture = self._has_components and data.n_weighted >= self._size()[1]
        return with_merged_statistics(data) if is_mixture else data, columns

    def _count_sources(self, data: Dataset) -> int:
        return int(self._size()[0] or data.n_features)

    def _count_subspaces(self) -> int:
        return int(self._size()[1]) if self._leading_axes else 1

    def _check(self, data: Dataset) -> None:
        n_sources, n_features = self._count_sources(data), data.n_features
        if n_sources > n_features:
            raise ValueError(f"{n_sources} sources are too many for n_features = {n_features}.")
        if self._count_subspaces() * n_features * n_sources > MOST_ENTRIES:
            raise ValueError(
                f"{n_sources} sources for {n_features} features are over the limit of 2**28 "
                "numbers in mixing_. Ask for fewer sources."
            )

    def _start_size(self, n_features: int) -> int:
        n_sources, n_components = self._size()
        return int(n_sources or n_features) * self._count_subspaces() + int(n_components)

    def _model(self, data: Dataset) -> LinearModel:
        return LinearModel.for_data(data, self.noise == "diagonal", self._count_subspaces())

    def _resume(self, data: Dataset) -> LinearParams:
        params = self._params()
        current = (*params.mixing.shape[1:], params.sources.label_shape[1])
        wanted = data.n_features, self._count_sources(data), self._size()[1]
        check_same_size("n_features, n_sources, n_components", current, wanted)
        return params.with_noise_for_missing() if data.has_missing else params

    def _warn_of_fit(self, fit: Fit[LinearParams]) -> None:
        super()._warn_of_fit(fit)
        columns = fit.data.statistics
        resolution = POLICY.source_variance_floor if self._has_components else np.spacing(1.0)
        is_lost = columns.variance * resolution > columns.scale.variance
        if self._count_subspaces() == 1 and is_lost.any():
            warn(
                f"Column {is_lost.argmax()} of X has values so far from the rest that one subspace "
                "cannot resolve the others. Make fill values NaN, or use MixtureOfPPCA."
            )

    def _feature_moments(self) -> tuple[Array, Array]:
        return self._params().feature_moments()

    # Attributes

    def _export(self, model: Any, params: LinearParams, dtype: DType) -> Attributes:
        own = slice(None) if self._leading_axes else 0
        noise = params.noise if self.noise == "diagonal" else params.noise[:, 0]
        arrays = (array[own].copy() for array in (params.means, params.mixing, noise))
        found = dict(zip(LINEAR_ATTRIBUTES, arrays, strict=True))
        return found | self._export_sources(params.sources)

    @remembered("inference")
    def _params(self) -> LinearParams:
        self._check_is_fitted()
        size = np.shape(self.mixing_)
        if len(size) != 2 + self._leading_axes or not 0 < size[-1] <= size[-2] or 0 in size:
            axes = "n_components, " * self._leading_axes + "n_features, n_sources"
            raise ValueError(
                f"mixing must be ({axes}), with no more sources than features, not {size}."
            )
        mixing = check_parameter(self.mixing_, "mixing", size).reshape(-1, *size[-2:])
        means = check_parameter(self.mean_, "mean", size[:-1]).reshape(mixing.shape[:2])
        is_diagonal = np.ndim(self.noise_variance_) > self._leading_axes
        noise = check_parameter(
            self.noise_variance_, "noise_variance", size[: -1 if is_diagonal else -2]
        )
        if noise.min() < 1e-300:
            raise ValueError("noise_variance must be positive.")
        noise = np.broadcast_to(noise.reshape(len(mixing), -1), means.shape)
        return LinearParams(mixing, means, noise, self._sources(size[-1]))

    def _with_parameters(
        self,
        mixing: ArrayLike,
        noise_variance: ArrayLike,
        mean: ArrayLike | None,
        **sources: ArrayLike,
    ) -> Self:
        """The end of `from_parameters`."""
        self.mixing_ = np.asarray(mixing)
        self.mean_ = np.zeros(self.mixing_.shape[:-1]) if mean is None else np.asarray(mean)
        is_shared = self._leading_axes and np.ndim(noise_variance) == 0
        self.noise_variance_ = (
            np.full(len(self.mixing_), noise_variance) if is_shared else noise_variance
        )
        for name, value in sources.items():
            setattr(self, f"{name}_", value)
        params = self._params()
        self.noise = "diagonal" if np.ndim(noise_variance) > self._leading_axes else "isotropic"
        self._resize(params.mixing.shape[2], params.sources.label_shape[1])
        check_arguments(self)
        found = self._export(None, params, FLOAT64)
        return self._adopt(found | {"n_features_in_": params.n_features})

    # Reporting

    def _kind(self) -> Attributes:
        found = {"sources": self._n_features_out, "noise": self.noise}
        size = self._params().sources.label_shape[1]
        return ({"components": size} if self._has_components else {}) | found

    def _profile(self) -> dict[str, Array]:
        """Independent sources have too many joint states to list, so they count as one."""
        params = self._params()
        if isinstance(params.sources, IndependentSources):
            mean = params.means + params.mixing @ params.sources.overall()[0]
            return {"weights": np.ones(1), "means": mean}
        means = params.means[:, None] + params.sources.means @ params.mixing.mT
        return {"weights": params.sources.weights.ravel(), "means": np.concatenate(means)}

    # Scoring

    @property
    def _n_features_out(self) -> int:
        """What scikit-learn's `ClassNamePrefixFeaturesOutMixin` asks for."""
        return np.shape(self.mixing_)[-1]

    def _infer_table(self, table: Array, wanted: str) -> Array:
        return self._by_label(self._params().infer(table, wanted, float_type(table)), wanted)

    def _by_label(self, found: Array, wanted: str) -> Array:
        """The passes allow for several labels to a row, but most models have one."""
        return found[:, 0] if wanted == "labels" else found

    def _as_gaussians(self, features: Array | None = None) -> GaussianParams:
        return self._params().marginal(features)

    def _n_parameters(self) -> int:
        return self._params().count_parameters(self.noise == "diagonal")

    def _checked_sources(self, X: Any) -> Array:
        sources = check_table(X)
        if sources.shape[1] != self._n_features_out:
            raise ValueError(
                f"X has {sources.shape[1]} columns, but there are {self._n_features_out} sources."
            )
        return sources
