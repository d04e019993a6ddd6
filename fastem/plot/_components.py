"""A mixture's components, over rows in their colours."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import stats

from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._typing import Array
from fastem.plot._canvas import (
    LEGEND_ROWS,
    MOST_IN_LEGEND,
    add_legend,
    colours,
    labelled,
    scatter,
    styled,
)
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
    from matplotlib.figure import Figure

_USUAL_PAIRED, _MOST_PAIRED = 5, 13
_LONG_LEGEND = 10
_BACKGROUND = {"color": "0.3", "marker": "x"}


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

    For one feature, each is a curve over a histogram, and a black line is their sum.

    Parameters
    ----------
    model : estimator
        A fitted model, or a `MixtureSelector` for its best one.
    X : array or data frame, optional
        Rows to draw beneath the model. Of very many, a random part is drawn.
    features : int, str or sequence, optional
        One or two columns, by number or by name. By default the first two.
    deviations : float, default=2
        The radius of each ellipse, in standard deviations.
    ax : Axes, optional
        Where to draw. By default the current Axes.
    **style : dict
        Passed to `Axes.plot`.
    """
    model = getattr(model, "best_estimator_", model)
    columns = columns_of(model, features)
    mixture = _gaussians(model, columns)
    scene, ax = _Scene.of(model, mixture, X, columns), labelled(ax, model, columns)
    scene.draw(ax, mixture, np.arange(len(columns)), deviations, style)
    if len(columns) == 1:
        ax.set_ylabel("density")
        scene = replace(scene, labels=scene.labels[:0])  # no row is drawn as background
    scene.add_legend(ax)
    return ax


def pairs(
    model: Any,
    X: Any = None,
    *,
    features: Features = None,
    deviations: float = 2,
    figure: "Figure | None" = None,
    **style: Any,
) -> Array:
    """`components` for each pair of features, with each feature alone on the diagonal.

    It returns the square array of Axes.

    Parameters
    ----------
    model : estimator
        A fitted model, or a `MixtureSelector` for its best one.
    X : array or data frame, optional
        Rows to draw beneath the model. Of very many, a random part is drawn.
    features : int, str or sequence, optional
        The columns, by number or by name. By default the first five.
    deviations : float, default=2
        The radius of each ellipse, in standard deviations.
    figure : Figure, optional
        The figure to fill. By default a new one.
    **style : dict
        Passed to `Axes.plot`.
    """
    model = getattr(model, "best_estimator_", model)
    columns = columns_of(model, features, _USUAL_PAIRED, _MOST_PAIRED)
    mixture = _gaussians(model, columns)
    scene, size = _Scene.of(model, mixture, X, columns), len(columns)
    if figure is None:
        from matplotlib import pyplot

        side = 1 + min(1.8 * size + 1, 14)
        figure = pyplot.figure(figsize=(side + 1, side))
    figure.set_layout_engine("constrained")
    axes = figure.subplots(size, size, sharex="col", squeeze=False)
    for i, j in itertools.product(range(size), repeat=2):
        ax = labelled(axes[i, j], model, columns[[j, i]])
        scene.draw(ax, mixture, np.array([j] if i == j else [j, i]), deviations, style)
    limits = [ax.get_xlim() for ax in axes[0]]
    for (i, j), ax in np.ndenumerate(axes):
        # A density's own scale would pass for the feature's, beside whose name it stands.
        ax.set(yticks=[]) if i == j else ax.set(ylim=limits[i])
        ax.label_outer()
    axes[0, -1].tick_params(axis="y", left=False, right=True, labelright=True)
    scene.add_legend(figure, loc="outside right upper")
    return axes


def uncertainty(
    model: Any, X: Any, *, features: Features = None, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """Rows in their component's colour, and larger where that is in doubt.

    A row's uncertainty is 1 less its largest responsibility. For one feature it is the height.

    Parameters
    ----------
    model : estimator
        A fitted model, or a `MixtureSelector` for its best one.
    X : array or data frame
        The rows. Of very many, a random part is drawn.
    features : int, str or sequence, optional
        One or two columns, by number or by name. By default the first two.
    ax : Axes, optional
        Where to draw. By default the current Axes.
    **style : dict
        Passed to `Axes.scatter`.
    """
    model = getattr(model, "best_estimator_", model)
    columns = columns_of(model, features)
    rows, table = some_rows(model, X)
    chances = model.predict_proba(rows) if hasattr(model, "predict_proba") else None
    if chances is None or chances.ndim != 2:
        raise ValueError(f"{type(model).__name__} gives a row no one set of responsibilities.")
    size = chances.shape[1] - hasattr(model, "background_weight_")
    doubts, labels = 1 - chances.max(axis=1), chances.argmax(axis=1)
    scene = _Scene(
        model,
        table[:, columns],
        np.where(labels < size, labels, -1),
        np.arange(size),
        colours(size),
    )
    ax, points = labelled(ax, model, columns), np.column_stack([table[:, columns], doubts])
    # The most doubtful are drawn last, so that none is hidden.
    order, scale = np.argsort(doubts), min(1, 2e3 / len(table)) ** 0.5
    sizes = scale * (6 + 200 * doubts) if len(columns) == 2 else np.full(len(doubts), 12 * scale)
    shades = np.vstack([scene.colours, [0.3, 0.3, 0.3, 1]])[scene.labels]
    usual = {"s": sizes[order], "alpha": 0.7, "color" if "color" in style else "c": shades[order]}
    scatter(ax, points[order], **usual | style)
    if len(columns) == 1:
        ax.set_ylabel("uncertainty")
    scene.add_legend(ax, "o")
    return ax


@dataclass(frozen=True)
class _Scene:
    model: Any
    table: Array | None  # some rows, with only the columns that are drawn
    labels: Array  # theirs, with −1 for the background
    shown: Array  # the components that are in use
    colours: Array  # for every component

    @classmethod
    def of(cls, model: Any, mixture: GaussianMixture, X: Any, columns: Array) -> Self:
        rows, table = (None, None) if X is None else some_rows(model, X)
        labels = np.zeros(0 if table is None else len(table), int)
        if table is not None and hasattr(model, "predict"):
            labels = model.predict(rows)
        if labels.ndim == 2:  # one for each source
            labels = np.array(np.ravel_multi_index(labels.T, [model.n_components] * len(labels.T)))
        shown = np.flatnonzero(_are_in_use(model, mixture))
        table = None if table is None else table[:, columns]
        return cls(model, table, labels, shown, colours(len(mixture.weights_)))

    def draw(
        self, ax: "Axes", mixture: GaussianMixture, columns: Array, deviations: float, style: Any
    ) -> None:
        """One panel, of one or two of the columns that the `mixture` and the table have."""
        means = mixture.means_[:, columns]
        covariances = mixture._layout.matrices(mixture.covariances_, len(means), columns)
        if len(columns) == 1:
            spreads = covariances[:, 0, 0] ** 0.5
            self._draw_curves(ax, mixture.marginal(columns), spreads, columns[0], style)
            return
        if self.table is not None:
            points, is_own = self.table[:, columns], self.labels >= 0
            scatter(ax, points[is_own], c=self.colours[self.labels[is_own]])
            if not is_own.all():
                scatter(ax, points[~is_own], linewidths=0.8, **_BACKGROUND)
        angles = np.linspace(0, 2 * np.pi, 100)
        circle = deviations * np.column_stack([np.cos(angles), np.sin(angles)])
        for k in self.shown:
            outline = means[k] + circle @ np.linalg.cholesky(covariances[k]).T
            ax.plot(*outline.T, **styled(style, color=self.colours[k]))

    def _draw_curves(
        self, ax: "Axes", mixture: GaussianMixture, spreads: Array, column: int, style: Any
    ) -> None:
        (x,), bins = ticks_over(mixture.sample(MOST_POINTS, random_state=0)[0], True)
        if self.table is not None:
            draw_histogram(ax, self.table[:, column], bins)
        for k in self.shown:
            heights = mixture.weights_[k] * stats.norm.pdf(x, mixture.means_[k, 0], spreads[k])
            ax.plot(x, heights, **styled(style, color=self.colours[k]))
        ax.plot(x, np.exp(mixture.score_samples(x[:, None])), color="black", linewidth=0.8)

    def add_legend(self, owner: Any, marker: str = "", **options: Any) -> None:
        from matplotlib.lines import Line2D

        look: dict[str, Any] = {"marker": marker, "linestyle": ""} if marker else {}
        handles = [Line2D([], [], color=self.colours[k], **look) for k in self.shown]
        names = [*map(str, getattr(self.model, "classes_", self.shown))]
        if (self.labels < 0).any():
            stray: dict[str, Any] = _BACKGROUND | {"linestyle": ""} | look
            handles, names = [*handles, Line2D([], [], **stray)], [*names, "background"]
        title = "class" if hasattr(self.model, "classes_") else "component"
        if _LONG_LEGEND < len(names) <= MOST_IN_LEGEND and not options:
            low, high = owner.get_xlim()  # it would hide some rows, so it gets room beside them
            owner.set_xlim(low, high + (high - low) * (0.25 * math.ceil(len(names) / LEGEND_ROWS)))
            options = {"loc": "center right"}
        add_legend(owner, handles, names, title=title, title_fontsize="small", **options)


def _gaussians(model: Any, columns: Array) -> GaussianMixture:
    if (mixture := gaussian_marginal(model, columns)) is None:
        raise ValueError("Ellipses and curves need a model with Gaussian components.")
    return mixture


def _are_in_use(model: Any, mixture: GaussianMixture) -> Array:
    """Which components have rows. One that a variational fit switched off still has a weight."""
    if not hasattr(model, "mean_precision_"):
        return mixture.weights_ > 1e-12
    return np.asarray(model.mean_precision_) - getattr(model, "mean_precision_prior_", 0) > 0.5
