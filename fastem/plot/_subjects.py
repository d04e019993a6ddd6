"""What is to be drawn: a model's columns and their marginal, and some of the rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastem._data.validation import check_features
from fastem._estimators.gaussian import GaussianEstimator
from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.inputs import table_to_score
from fastem._estimators.linear import LinearEstimator
from fastem._estimators.sklearn_private import take_rows
from fastem._models.gaussian.covariance_types import COVARIANCE_TYPES
from fastem._typing import Array

Features = Sequence[int | str] | int | str | None

GRID = 240
MOST_POINTS = 20_000  # more would only be drawn over one another


def columns_of(model: Any, features: Features, usual: int = 2, most: int = 2) -> Array:
    check_is_fitted(model)
    if features is None:
        return np.arange(min(usual, model.n_features_in_))
    columns = check_features(features, model.n_features_in_, model)
    if len(columns) > most:
        allowed = "one or two" if most == 2 else f"at most {most}"
        raise ValueError(f"features must be {allowed} columns, not {len(columns)}.")
    return columns


def some_rows(model: Any, X: Any) -> tuple[Any, Array]:
    """A random part of X, as it was given and as a checked array."""
    if len(X) > MOST_POINTS:
        X = take_rows(X, np.sort(np.random.default_rng(0).choice(len(X), MOST_POINTS, False)))
    coding = getattr(model, "_coding", lambda: None)()
    return X, table_to_score(model, X, model.n_features_in_, True, coding)[0].astype(float)


def gaussian_marginal(model: Any, columns: Array) -> GaussianMixture | None:
    """These columns' density, if it is a mixture of Gaussians that are few enough to list."""
    if isinstance(model, LinearEstimator):
        is_exact = getattr(model, "exact_", True)
        return GaussianMixture._of(model._as_gaussians(columns)) if is_exact else None
    if isinstance(model, GaussianEstimator):
        return GaussianMixture._of(model._as_gaussians(columns))
    if hasattr(model, "covariances_"):  # it is scikit-learn's
        weights = model.weights_
        means = np.asarray(model.means_)
        layout = COVARIANCE_TYPES[model.covariance_type]
        covariances = layout.matrices(np.asarray(model.covariances_), len(means), columns)
    elif hasattr(model, "cluster_centers_"):  # k-means is a mixture of equal, round components
        means = model.cluster_centers_
        weights = np.full(len(means), 1 / len(means))
        # After `partial_fit`, the inertia is that of the last batch.
        mean_weight = getattr(model, "weight_seen_", 1) / getattr(model, "n_samples_seen_", 1)
        within = model.inertia_ / mean_weight / len(model.labels_) / model.n_features_in_ or 1e-12
        variance = 1 / (2 * model.beta_) if hasattr(model, "beta_") else within
        covariances = np.tile(variance * np.eye(len(columns)), (len(means), 1, 1))
    else:
        return None
    return GaussianMixture.from_parameters(weights, means[:, columns], covariances)


def ticks_over(reach: Array, is_crowded: bool) -> tuple[Array, list[float]]:
    """For each column, the places at which to find a density; and a histogram's bins for the first.

    If `is_crowded`, there are more where the rows are, so that no narrow component is stepped over.
    """
    low, high = np.nanquantile(reach, [1e-3, 1 - 1e-3], axis=0)
    margin = np.where(high > low, 0.2 * (high - low), 1)
    ticks = np.linspace(low - margin, high + margin, GRID).T
    crowded = np.nanquantile(reach, np.linspace(1e-3, 1 - 1e-3, GRID), axis=0).T
    return np.sort(np.hstack([ticks, crowded])) if is_crowded else ticks, list(ticks[0])


def draw_histogram(ax: Any, values: Array, ticks: list[float]) -> None:
    """Fewer rows get fewer bins."""
    values = values[np.isfinite(values)]
    step = int(np.clip(len(ticks) / (4 * max(1, len(values)) ** 0.4), 3, 12))
    ax.hist(values, ticks[::step], density=True, color="0.85")
