"""What each latent class is like, column by column."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fastem._data.coding import CATEGORICAL, GAUSSIAN
from fastem._estimators.latent_class_mixture import LatentClassMixture
from fastem._estimators.summary import feature_names
from fastem._typing import Array
from fastem.plot._canvas import add_legend, colours, styled
from fastem.plot._subjects import Features, columns_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_USUAL_PANELS, _MOST_PANELS, _PANELS_ACROSS = 24, 60, 4
_MOST_CATEGORIES, _LONGEST_NAME = 12, 28
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def profiles(
    model: Any, *, features: Features = None, figure: "Figure | None" = None, **style: Any
) -> Array:
    """A `LatentClassMixture`'s classes, in a panel for each column.

    A categorical column shows the probabilities of its 12 commonest categories. Another shows each
    class's mean, and one deviation either way. It returns the array of Axes.

    Parameters
    ----------
    model : LatentClassMixture
        A fitted model, or a `MixtureSelector` for its best one.
    features : int, str or sequence, optional
        The columns, by number or by name. By default the first 24.
    figure : Figure, optional
        The figure to fill. By default a new one.
    **style : dict
        Passed to `Axes.plot`.
    """
    model = getattr(model, "best_estimator_", model)
    if not isinstance(model, LatentClassMixture):
        raise TypeError(f"{type(model).__name__} has no latent classes.")
    columns = columns_of(model, features, _USUAL_PANELS, _MOST_PANELS)
    params, names = model._params(), feature_names(model, model.n_features_in_)
    n_across = min(len(columns), _PANELS_ACROSS)
    n_down, shades = -(-len(columns) // n_across), colours(len(params.weights))
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(1.4 + 3.2 * n_across, 0.4 + 2 * n_down))
    figure.set_layout_engine("constrained")
    axes = np.array([figure.add_subplot(n_down, n_across, i + 1) for i in range(len(columns))])
    looks = [styled(style, color=shade, marker="o", markersize=4) for shade in shades]
    for ax, j in zip(axes, columns, strict=True):
        column, own = params.components.coding.columns[j], params.components.by_column[j]
        if column.kind == CATEGORICAL:
            lines = _draw_categories(ax, column.categories, own, params.weights, looks)
        else:
            lines = _draw_spreads(ax, own, looks)
            ax.set_xlabel("mean" if column.kind == GAUSSIAN else "rate")
        ax.set_title(_shortened(names[j]), fontsize="medium", **_AS_TEXT)
        ax.invert_yaxis()
    shares = [f"{k} ({weight:.0%})" for k, weight in enumerate(params.weights)]
    add_legend(figure, lines, shares, title="class", loc="outside right upper")
    return axes


def _draw_categories(
    ax: "Axes", categories: tuple[Any, ...], chances: Array, weights: Array, looks: list[Any]
) -> list[Any]:
    shown = np.sort(np.argsort(-(weights @ chances), kind="stable")[:_MOST_CATEGORIES])
    places = range(len(shown))
    lines = [
        ax.plot(own[shown], places, **look)[0] for own, look in zip(chances, looks, strict=True)
    ]
    ax.set_yticks(places, [_shortened(categories[i]) for i in shown], fontsize="small", **_AS_TEXT)
    ax.set(xlim=(-0.04, 1.04), ylim=(-0.5, len(shown) - 0.5), xlabel="probability")
    return lines


def _draw_spreads(ax: "Axes", parameters: Array, looks: list[Any]) -> list[Any]:
    """The first parameter is the mean, and the last is the variance. A rate is both."""
    ax.set(ylabel="class", ylim=(-0.5, len(looks) - 0.5))
    ax.locator_params(axis="y", integer=True)
    return [
        ax.plot(own[0] + own[-1] ** 0.5 * np.array([-1, 0, 1]), [k] * 3, markevery=[1], **look)[0]
        for k, (own, look) in enumerate(zip(parameters, looks, strict=True))
    ]


def _shortened(name: Any) -> str:
    text = " ".join(str(name).split())
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 1]}…"
