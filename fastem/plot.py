"""Pictures of fitted models. Each function draws on `ax`, or the current Axes, and returns it.

They need matplotlib, which the `plot` extra installs. `features` are one or two columns, by number
or by name, and the other columns are integrated out.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import ndimage, stats
from sklearn.utils.validation import check_is_fitted

from fastem._data.validation import check_features
from fastem._estimators.base import without
from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.inputs import table_to_score
from fastem._estimators.linear import LinearEstimator
from fastem._estimators.sklearn_private import take_rows
from fastem._models.gaussian.layout import COVARIANCE_TYPES
from fastem._models.linear.sources import IndependentSources
from fastem._typing import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["bound", "components", "density", "selection", "sources"]

Features = Sequence[int | str] | int | str | None

_GRID = 240
_MOST_POINTS = 20_000  # more would only be drawn over one another


def density(
    model: Any,
    X: Any = None,
    *,
    features: Features = None,
    masses: Sequence[float] = (0.25, 0.5, 0.75, 0.9, 0.98),
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Contours that enclose these `masses` of probability, over some rows of X if it is given.

    For one feature it is a curve, over a histogram. Where a model's marginal has no closed form,
    it is estimated from samples. `style` goes to `Axes.contour` or `Axes.plot`.
    """
    model = getattr(model, "best_estimator_", model)
    columns = _columns(model, features)
    points = None if X is None else _some_rows(model, X)[1][:, columns]
    mixture = _marginal(model, columns)
    if mixture is not None:
        reach = mixture.sample(_MOST_POINTS, random_state=0)[0]
    elif points is not None and len(columns) == model.n_features_in_:
        reach = points
    else:
        reach = _samples(model, columns, 1)
    low, high = np.nanquantile(reach, [1e-3, 1 - 1e-3], axis=0)
    margin = np.where(high > low, 0.2 * (high - low), 1)
    ticks = np.linspace(low - margin, high + margin, _GRID).T
    bins = list(ticks[0, ::3])
    if mixture is not None:  # points where the mass is, so that no narrow component is stepped over
        crowded = np.quantile(reach, np.linspace(1e-3, 1 - 1e-3, _GRID), axis=0).T
        ticks = np.sort(np.hstack([ticks, crowded]))
    heights = _heights(model, mixture, columns, ticks)

    ax = _labelled(ax, model, columns)
    if len(columns) == 1:
        if points is not None:
            ax.hist(points[np.isfinite(points)], bins, density=True, color="0.85")
        ax.plot(ticks[0], heights, **style)
        ax.set_ylabel("density")
        return ax
    if points is not None:
        _scatter(ax, points, color="0.7")
    order = np.argsort(-heights, axis=None)
    falling, areas = heights.flat[order], np.outer(*np.gradient(ticks, axis=1)).flat[order]
    enclosed = np.cumsum(falling * areas) / (falling @ areas)
    levels = np.unique(falling[np.searchsorted(enclosed[:-1], masses)])
    style.setdefault("colors", None if "cmap" in style else "C0")
    ax.contour(*ticks, heights.T, levels, **style)
    return ax


def components(
    model: Any,
    X: Any = None,
    *,
    features: Features = None,
    deviations: float = 2,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Each component's ellipse, over some rows of X in their component's colour.

    `style` goes to `Axes.plot`.
    """
    model = getattr(model, "best_estimator_", model)
    columns = _columns(model, features)
    mixture = _marginal(model, columns)
    if mixture is None or len(columns) != 2:
        raise ValueError("Ellipses need two features, and a model with Gaussian components.")
    rows, table = (None, None) if X is None else _some_rows(model, X)
    ax = _labelled(ax, model, columns)
    if table is not None:
        labels = model.predict(rows) if hasattr(model, "predict") else np.zeros(len(table), int)
        if labels.ndim == 2:  # one for each source
            labels = np.ravel_multi_index(labels.T, [model.n_components] * len(labels.T))
        _scatter(ax, table[:, columns], c=[f"C{label % 10}" for label in labels])
    angles = np.linspace(0, 2 * np.pi, 100)
    circle = deviations * np.array([np.cos(angles), np.sin(angles)])
    for k in np.flatnonzero(_own_rows(model, mixture)):
        outline = mixture.means_[k, :, None] + np.linalg.cholesky(mixture.covariances_[k]) @ circle
        ax.plot(*outline, **_styled(style, color=f"C{k % 10}"))
    return ax


def bound(fit: Any, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """The bound at each iteration, of an estimator or of a `Result` from `em.fit`."""
    names = {"lower_bounds_": "bound", "bounds": "bound", "free_energies_": "free energy"}
    name = next((name for name in names if hasattr(fit, name)), None)
    if name is None:
        raise ValueError(f"This {type(fit).__name__} has no history of its bound. Is it fitted?")
    ax, history = _or_current(ax), getattr(fit, name)
    ax.plot(range(1, len(history) + 1), history, **_styled(style, marker="."))
    ax.set(xlabel="iteration", ylabel=names[name])
    ax.locator_params(axis="x", integer=True)
    return ax


def sources(model: LinearEstimator, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """The density of each source of a linear model."""
    if not isinstance(model, LinearEstimator):
        raise TypeError(f"{type(model).__name__} has no sources.")
    found = model._params().sources
    if isinstance(found, IndependentSources):
        weights, means, variances = found.weights, found.means, found.variances
    else:
        means = np.concatenate(found.means).T
        variances = np.einsum("kii->ik", np.concatenate(found.covariances))
        weights = np.broadcast_to(found.weights.ravel(), means.shape)
    ax = _or_current(ax)
    for i, (weight, mean, spread) in enumerate(
        zip(weights, means, np.sqrt(variances), strict=True)
    ):
        # Each state has points of its own, so that a narrow one is not stepped over.
        values = np.unique(
            (mean + np.linspace(-4, 4, 81)[:, None] * spread)[:, weight > 1e-3 * weight.max()]
        )
        heights = stats.norm.pdf(values[:, None], mean, spread) @ weight
        ax.plot(values, heights, **_styled(style, label=f"source {i}"))
    ax.set(xlabel="source", ylabel="density")
    if len(weights) <= 10:
        ax.legend()
    return ax


def selection(selector: Any, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """A `MixtureSelector`'s criterion for each size and type. Collapsed fits are left out."""
    check_is_fitted(selector, "results_")
    ax, results, criterion = _or_current(ax), selector.results_, selector.criterion
    values = np.where(results["collapsed"], np.nan, results[criterion])
    for name in dict.fromkeys(results["covariance_type"]):
        own = results["covariance_type"] == name
        ax.plot(results["n_components"][own], values[own], **_styled(style, marker=".", label=name))
    best = results["n_components"][selector.best_index_], values[selector.best_index_]
    ax.plot(*best, "ko", markersize=11, fillstyle="none", label="chosen")
    ax.set(
        xlabel="components",
        ylabel="held-out log-likelihood a row" if criterion == "heldout" else criterion.upper(),
    )
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax


def _own_rows(model: Any, mixture: GaussianMixture) -> Array:
    """Which components do. A variational fit switches off the others, but leaves them a weight."""
    if not hasattr(model, "mean_precision_"):
        return mixture.weights_ > 1e-12
    return np.asarray(model.mean_precision_) - getattr(model, "mean_precision_prior_", 0) > 0.5


def _styled(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    from matplotlib import cbook, lines

    return defaults | cbook.normalize_kwargs(style, lines.Line2D)


def _or_current(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.gca()


def _columns(model: Any, features: Features) -> Array:
    check_is_fitted(model)
    if features is None:
        return np.arange(min(2, model.n_features_in_))
    columns = check_features(features, model.n_features_in_, model)
    if len(columns) > 2:
        raise ValueError(f"features must be one or two columns, not {len(columns)}.")
    return columns


def _labelled(ax: "Axes | None", model: Any, columns: Array) -> "Axes":
    ax, names = _or_current(ax), getattr(model, "feature_names_in_", None)
    for column, axis in zip(columns, (ax.xaxis, ax.yaxis), strict=False):
        axis.set_label_text(
            f"feature {column}" if names is None else names[column], parse_math=False, usetex=False
        )
    return ax


def _some_rows(model: Any, X: Any) -> tuple[Any, Array]:
    """A random part of X, as it was given and as a checked array."""
    if len(X) > _MOST_POINTS:
        X = take_rows(X, np.sort(np.random.default_rng(0).choice(len(X), _MOST_POINTS, False)))
    return X, table_to_score(model, X, model.n_features_in_, takes_missing=True)[0].astype(float)


def _scatter(ax: "Axes", points: Array, **style: Any) -> None:
    size = np.clip(2e4 / len(points), 2, 16)
    ax.scatter(
        points[:, 0], points[:, 1], s=size, linewidths=0, alpha=0.5, rasterized=True, **style
    )


def _marginal(model: Any, columns: Array) -> GaussianMixture | None:
    """These columns' density, if it is a mixture of Gaussians that are few enough to list."""
    if isinstance(model, LinearEstimator):
        is_exact = getattr(model, "exact_", True)
        return GaussianMixture._of(model._as_gaussians(columns)) if is_exact else None
    if hasattr(model, "covariances_"):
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


def _samples(model: Any, columns: Array, n_batches: int) -> Array:
    drawn = (model.sample(_MOST_POINTS, random_state=seed) for seed in range(n_batches))
    return np.concatenate(
        [(each[0] if isinstance(each, tuple) else each)[:, columns] for each in drawn]
    )


def _heights(model: Any, mixture: GaussianMixture | None, columns: Array, ticks: Array) -> Array:
    """The density on a grid, with an axis for each column."""
    grid = np.stack(np.meshgrid(*ticks, indexing="ij"), axis=-1)
    rows = grid.reshape(-1, len(columns))
    if mixture is not None:
        return np.exp(mixture.score_samples(rows)).reshape(grid.shape[:-1])
    if len(columns) == model.n_features_in_:
        nameless = without(model, "feature_names_in_")
        return np.exp(nameless.score_samples(rows[:, np.argsort(columns)])).reshape(grid.shape[:-1])
    steps = ticks[:, 1:2] - ticks[:, :1]
    edges = np.hstack([ticks - steps / 2, ticks[:, -1:] + steps / 2])
    counts = np.histogramdd(_samples(model, columns, 25), list(edges), density=True)[0]
    return ndimage.gaussian_filter(counts, 3)
