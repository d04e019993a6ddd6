"""What the linear models share: the course of a fit, and scoring from public attributes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.mixture._base import BaseMixture
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from fastem._data.arrays import float_type
from fastem._data.dataset import Dataset
from fastem._data.in_memory import Rows
from fastem._data.missing import incomplete_parts
from fastem._data.validation import check_parameter, check_table
from fastem._engine.loop import Loop, Result, gain_below
from fastem._engine.stepwise import batch_statistics, surviving_memory
from fastem._estimators import gaussian as mixture
from fastem._estimators.base import (
    check_same_columns,
    fitting_rows,
    table_for_model,
)
from fastem._estimators.blockwise import by_blocks
from fastem._estimators.checkpoints import Callback, watcher
from fastem._estimators.conditioning import Conditioning
from fastem._estimators.density import DensityMethods, InformationCriteria, MixtureMethods
from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.stepwise import Instalment, remember_rows
from fastem._kernels.runtime.threads import fitting
from fastem._models.gaussian.components import LEAST_COUNT
from fastem._models.gaussian.family import Mixture, overall_moments
from fastem._models.gaussian.layout import MOST_ENTRIES
from fastem._models.linear.model import LinearModel, Noise
from fastem._models.linear.params import Linear
from fastem._models.linear.sources import SharedSources, Sources
from fastem._models.linear.tables import affine
from fastem._typing import Array, Seed

COUNT = [Interval(Integral, 1, None, closed="left")]
_AS_MIXTURES = "tol", "max_iter", "random_state", "warm_start", "verbose"
CONSTRAINTS = {
    **{name: BaseMixture._parameter_constraints[name] for name in _AS_MIXTURES},
    "noise": [StrOptions({"isotropic", "diagonal"})],
}
SPLIT_CONSTRAINTS = {
    **CONSTRAINTS,
    "n_components": COUNT,
    "n_init": COUNT,
    **{name: mixture.CONSTRAINTS[name] for name in ("init_params", "refine")},
}

LinearStart = Callable[[Rows, Noise, np.random.RandomState], Linear]


class LinearEstimator(
    DensityMethods,
    InformationCriteria,
    Conditioning,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
    BaseEstimator,
    ABC,
):
    """x = mean + A s + noise. Subclasses say what the sources s are drawn from."""

    # Set by the constructor.
    noise: str
    tol: float
    n_init: int
    warm_start: bool
    verbose: int

    _takes_missing = True
    _leading_axes = 0  # 1 if each component has a mixing matrix, mean and noise of its own

    @abstractmethod
    def _size(self) -> tuple[int | None, int]:
        """The numbers of sources and of components that the arguments ask for."""

    @abstractmethod
    def _resize(self, n_sources: int, n_components: int) -> None: ...

    @abstractmethod
    def _start(self, rows: Dataset, n_sources: int) -> LinearStart:
        """Check what is particular to the model, and say how it starts."""

    @abstractmethod
    def _sources(self, n_sources: int) -> Sources:
        """From the public attributes, checked because users may have assigned them."""

    @abstractmethod
    def _keep_sources(self, sources: Any) -> None: ...

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        callback: Callback = None,
    ) -> Self:
        """Fit by EM. A row of weight w counts as w copies of the row; `y` is ignored.

        After each iteration of EM, `callback` gets a fitted copy of the estimator, and may return
        True to stop.
        """
        rows = fitting_rows(self, X, sample_weight, min_rows=2).widened()
        start = self._start(rows, self._count_sources(rows))
        current = self._current(rows) if self.warm_start and hasattr(self, "mixing_") else None
        watch = watcher(self, callback, lambda twin, result: twin._finish(rows, result))
        self._finish(rows, self._run(rows, start, current, watch))
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        step_size: float | None = None,
    ) -> Self:
        """One step of stepwise EM. `step_size` is as for `GaussianMixture.partial_fit`."""
        batch = Instalment.of(self, X, sample_weight, step_size, "mean_")
        rows, rng = batch.rows.widened(), check_random_state(self.random_state)
        start = self._start(rows, self._count_sources(rows)) if batch.is_first else None
        with fitting():
            model = self._model(rows, start or (lambda *_: self._current(rows)))
            params = model.initialize(rows, rng)
            new = batch_statistics(model, params, rows)
            if new is None:  # the batch is all gaps
                return self
            shares = params.sources.weights.ravel()
            step = batch.pace.step(max(params.mixing.size, surviving_memory(shares)))
            old = params.implied_sums().scaled((1 - step) * rows.total_weight)
            params = model.m_step(params, old + new.scaled(step))
        batch.remember(self)
        self._keep(params)
        self._record_step(new.objective / rows.total_weight, batch.is_first)
        return self

    def score_samples(self, X: Any) -> Array:
        """The log density of each row."""
        return self._infer(X, wanted="evidence")

    def transform(self, X: Any) -> Array:
        """The sources' posterior mean for each row, E[s | x]."""
        return self._infer(X, wanted="sources")

    def inverse_transform(self, X: Any) -> Array:
        """The mean of x given the sources, mean + A s."""
        params = self._params()
        weights = params.sources.states.weights[:, 0] if self._leading_axes else np.ones(1)
        mixing = np.tensordot(weights, params.mixing, 1)
        return affine(self._checked_sources(X), 0, mixing.T, weights @ params.means)

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Any:
        """Rows in random order, and their labels. The seed defaults to the estimator's."""
        params, rng = self._params(), self._sampler(n_samples, random_state)
        return params.draw(int(n_samples), rng)

    def to_mixture(self) -> GaussianMixture:
        """The same density as a `GaussianMixture`, with a full covariance for each joint state."""
        return self.marginal(range(self._width))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.estimator_type = "density_estimator"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return np.shape(self.mixing_)[-1]

    @property
    def _width(self) -> int:
        return self._params().means.shape[1]

    def _as_mixture(self, features: Array | None = None) -> Mixture:
        return self._params().marginal(np.arange(self._width) if features is None else features)

    def _fill(self, X: Array, deviations: Array | None, rng: np.random.Generator | None) -> None:
        params = self._params()
        n_subspaces, n_features, n_sources = params.mixing.shape
        is_square = n_features == n_sources and params.sources.label_shape == (1, 1)
        if n_subspaces > 1 or is_square or deviations is not None or rng is not None:
            return super()._fill(X, deviations, rng)
        # Means need only the sources, and no D × D matrix.
        for indices, rows, _ in incomplete_parts(X):
            means = params.infer(rows, "sources") @ params.mixing[0].T + params.means
            X[indices] = np.where(np.isnan(rows), means, X[indices])

    def _feature_moments(self) -> tuple[Array, Array]:
        """Exact if the sources are standardised, as they are after any fit."""
        params = self._params()
        weights = params.sources.weights.sum(axis=1)[: len(params.means)]
        return overall_moments(weights, params.means, params.noise * (1 + params.signal()))

    def _count_sources(self, rows: Dataset) -> int:
        n_sources = int(self._size()[0] or rows.n_features)
        if n_sources > rows.n_features:
            raise ValueError(
                f"{n_sources} sources are too many for n_features = {rows.n_features}."
            )
        n_subspaces = self._size()[1] if self._leading_axes else 1
        if n_subspaces * rows.n_features * n_sources > MOST_ENTRIES:
            raise ValueError(
                f"{n_sources} sources for {rows.n_features} features are over the limit of 2**28 "
                "numbers in mixing_. Ask for fewer sources."
            )
        return n_sources

    def _model(self, rows: Dataset, start: LinearStart) -> LinearModel:
        noise = Noise(self.noise == "diagonal", rows.summary.variance)
        has_labels = not isinstance(getattr(self, "init_params", ""), str)
        least_count = LEAST_COUNT * rows.weight_unit
        return LinearModel(noise, least_count, start, int(self._size()[1]), has_labels)

    def _run(
        self, rows: Dataset, start: LinearStart, current: Linear | None, watch: Any
    ) -> Result[Linear]:
        model, is_exact = self._model(rows, start), getattr(start, "is_exact", True)
        loop = Loop(
            self.max_iter,
            gain_below(self.tol),
            bool(self.verbose),
            watch,
            undoes_falls=not is_exact,
        )
        if current is not None:
            current.sort(rows)
            return loop.climb(model, rows, current)
        return loop.fit(model, rows, self.n_init, check_random_state(self.random_state))

    def _finish(self, rows: Dataset, result: Result[Linear]) -> None:
        remember_rows(self, rows)
        self._keep(result.params)
        self._record(result)

    def _current(self, rows: Dataset) -> Linear:
        params = self._params()
        check_same_columns(self, rows)
        size = (*params.mixing.shape[1:], params.sources.label_shape[1])
        if size != (wanted := (rows.n_features, self._count_sources(rows), self._size()[1])):
            raise ValueError(
                "A warm start needs the (n_features, n_sources, n_components) of the current "
                f"model, {size}, but got {wanted}."
            )
        return params.with_noise_for_missing() if rows.has_missing else params

    def _keep(self, params: Linear) -> None:
        own = slice(None) if self._leading_axes else 0
        self.mixing_: Array = params.mixing[own].copy()
        self.mean_: Array = params.means[own].copy()
        noise = params.noise if self.noise == "diagonal" else params.noise[:, 0]
        self.noise_variance_: Any = noise[own].copy()
        self._keep_sources(params.sources)

    def _params(self) -> Linear:
        check_is_fitted(self, "mixing_")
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
        return Linear(mixing, means, noise, self._sources(size[-1]))

    def _adopt(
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
        self._validate_params()
        self._keep(params)
        self.n_features_in_ = params.means.shape[1]
        return self

    @by_blocks
    def _infer(self, X: Any, *, wanted: str) -> Array:
        params = self._params()
        table = table_for_model(self, X, params.means.shape[1])
        return params.infer(table, wanted, float_type(table))

    def _checked_sources(self, X: Any) -> Array:
        sources = check_table(X)
        if sources.shape[1] != self._n_features_out:
            raise ValueError(
                f"X has {sources.shape[1]} columns, but there are {self._n_features_out} sources."
            )
        return sources

    def _n_parameters(self) -> int:
        """Less those that a change of the sources' coordinates would undo."""
        params = self._params()
        (n_subspaces, n_features, n_sources), sources = params.mixing.shape, params.sources
        n_noises = n_features if self.noise == "diagonal" else 1
        each = n_features * (1 + n_sources) + n_noises
        if not isinstance(sources, SharedSources) and sources.weights.shape[1] > 1:
            return each + 3 * n_sources * (sources.weights.shape[1] - 1)
        n_states = sources.weights.shape[1]
        each += n_states * _gaussian_size(n_sources) - n_sources * (1 + n_sources)
        return n_subspaces * (min(each, n_states * _gaussian_size(n_features)) + n_states) - 1


class LabelledLinear(MixtureMethods, LinearEstimator):
    """A linear model whose rows belong to components."""

    n_sources: int | None

    def predict(self, X: Any) -> Array:
        """The most probable component for each row."""
        return self._infer(X, wanted="labels")[:, 0]

    def predict_proba(self, X: Any) -> Array:
        """Each component's posterior probability for each row."""
        return self._infer(X, wanted="probabilities")

    def _size(self) -> tuple[int | None, int]:
        return self.n_sources, self.n_components

    def _resize(self, n_sources: int, n_components: int) -> None:
        self.n_sources, self.n_components = n_sources, n_components


def _gaussian_size(n_dimensions: int) -> int:
    return n_dimensions + math.comb(n_dimensions + 1, 2)
