"""A model's density, and those of its sources."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from scipy import ndimage, stats

from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.linear import LinearEstimator
from fastem._estimators.scoring import without
from fastem._models.gaussian.background import BackgroundParams
from fastem._models.linear.sources import IndependentSources
from fastem._typing import Array
from fastem.plot._canvas import labelled, or_current, scatter, styled
from fastem.plot._subjects import (
    MOST_POINTS,
    Features,
    columns_of,
    draw_histogram,
    gaussian_marginal,
    some_rows,
    ticks_over,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    it is estimated from samples.

    Parameters
    ----------
    model : estimator
        A fitted model, or a `MixtureSelector` for its best one.
    X : array or data frame, optional
        Rows to draw beneath the model. Of very many, a random part is drawn.
    features : int, str or sequence, optional
        One or two columns, by number or by name. By default the first two.
    masses : sequence of float, default=(0.25, 0.5, 0.75, 0.9, 0.98)
        The probability that each contour encloses.
    ax : Axes, optional
        Where to draw. By default the current Axes.
    **style : dict
        Passed to `Axes.contour`, or for one feature to `Axes.plot`.
    """
    model = getattr(model, "best_estimator_", model)
    columns = columns_of(model, features)
    if set(getattr(model, "kinds_", {}).values()) - {"gaussian"}:
        raise ValueError("Categories and counts have no density to draw. Use profiles.")
    points = None if X is None else some_rows(model, X)[1][:, columns]
    mixture = gaussian_marginal(model, columns)
    if mixture is not None and mixture.background and len(columns) == 2:
        # No contour encloses any part of a constant density, so these are the Gaussians' alone.
        mixture = GaussianMixture._of(cast(BackgroundParams, mixture._as_gaussians()).plain)
    if mixture is not None:
        reach = mixture.sample(MOST_POINTS, random_state=0)[0]
    elif points is not None and len(columns) == model.n_features_in_:
        reach = points
    else:
        reach = _samples(model, columns, 1)
    ticks, bins = ticks_over(reach, mixture is not None)
    heights = _heights(model, mixture, columns, ticks)

    ax = labelled(ax, model, columns)
    if len(columns) == 1:
        if points is not None:
            draw_histogram(ax, points, bins)
        ax.plot(ticks[0], heights, **style)
        ax.set_ylabel("density")
        return ax
    if points is not None:
        scatter(ax, points, color="0.7")
    order = np.argsort(-heights, axis=None)
    falling, areas = heights.flat[order], np.outer(*np.gradient(ticks, axis=1)).flat[order]
    enclosed = np.cumsum(falling * areas) / (falling @ areas)
    levels = np.unique(falling[np.searchsorted(enclosed[:-1], masses)])
    style.setdefault("colors", None if "cmap" in style else "C0")
    ax.contour(*ticks, heights.T, levels, **style)
    return ax


def sources(model: LinearEstimator, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """The density of each source of a linear model.

    Parameters
    ----------
    model : estimator
        A fitted linear model, such as `IndependentFactorAnalysis`.
    ax : Axes, optional
        Where to draw. By default the current Axes.
    **style : dict
        Passed to `Axes.plot`.
    """
    if not isinstance(model, LinearEstimator):
        raise TypeError(f"{type(model).__name__} has no sources.")
    found = model._params().sources
    if isinstance(found, IndependentSources):
        weights, means, variances = found.weights, found.means, found.variances
    else:
        means = np.concatenate(found.means).T
        variances = np.einsum("kii->ik", np.concatenate(found.covariances))
        weights = np.broadcast_to(found.weights.ravel(), means.shape)
    ax = or_current(ax)
    for i, (weight, mean, spread) in enumerate(
        zip(weights, means, np.sqrt(variances), strict=True)
    ):
        # Each state has points of its own, so that a narrow one is not stepped over.
        values = np.unique(
            (mean + np.linspace(-4, 4, 81)[:, None] * spread)[:, weight > 1e-3 * weight.max()]
        )
        heights = stats.norm.pdf(values[:, None], mean, spread) @ weight
        ax.plot(values, heights, **styled(style, label=f"source {i}"))
    ax.set(xlabel="source", ylabel="density")
    if len(weights) <= 10:
        ax.legend()
    return ax


def _samples(model: Any, columns: Array, n_batches: int) -> Array:
    model = without(model, "frame_library_")
    drawn = (model.sample(MOST_POINTS, random_state=seed) for seed in range(n_batches))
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
