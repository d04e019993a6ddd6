"""What every picture needs: Axes, labels, colours and points."""

import colorsys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastem._estimators.summary import feature_names
from fastem._typing import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_IN_LEGEND, LEGEND_ROWS = 42, 14  # more would hide the picture, and could not be told apart


def styled(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    from matplotlib import cbook, lines

    return defaults | cbook.normalize_kwargs(style, lines.Line2D)


def or_current(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.gca()


def labelled(ax: "Axes | None", model: Any, columns: Array) -> "Axes":
    ax, names = or_current(ax), feature_names(model, model.n_features_in_)
    for column, axis in zip(columns, (ax.xaxis, ax.yaxis), strict=False):
        axis.set_label_text(names[column], parse_math=False, usetex=False)
    return ax


def scatter(ax: "Axes", points: Array, **style: Any) -> None:
    usual: dict[str, Any] = {
        "s": np.clip(2e4 / max(1, len(points)), 2, 16),
        "linewidths": 0,
        "alpha": 0.5,
    }
    usual |= {"rasterized": True} | style
    ax.scatter(points[:, 0], points[:, 1], **usual)


def colours(count: int) -> Array:
    """As RGBA, and all different: the current cycle's, if it has enough."""
    from matplotlib import colors, rcParams

    cycle = colors.to_rgba_array(rcParams["axes.prop_cycle"].by_key().get("color", []))
    if count <= len(cycle) and len(np.unique(cycle[:count], axis=0)) == count:
        return cycle[:count]
    # The golden angle keeps each hue far from the last few, and the brightness takes turns.
    shades = (0.9, 0.85), (1.0, 0.5), (0.5, 0.9)
    return colors.to_rgba_array(
        [colorsys.hsv_to_rgb((0.58 + k * 0.381966) % 1, *shades[k % 3]) for k in range(count)]
    )


def add_legend(owner: Any, handles: Sequence[Any], names: Sequence[str], **options: Any) -> None:
    """On an Axes or a Figure. The names are shown as they are, and never as mathematics."""
    if len(names) > MOST_IN_LEGEND:
        return
    usual = {"loc": "best", "fontsize": "small", "ncols": 1 + (len(names) - 1) // LEGEND_ROWS}
    legend = owner.legend(handles, [" "] * len(names), **usual | options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False, usetex=False)
