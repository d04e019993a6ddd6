"""How a fit went: its bound, and a selector's criteria."""

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastem._models.gaussian.covariance_types import COVARIANCE_TYPES
from fastem._typing import Array
from fastem.plot._canvas import add_legend, or_current, styled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CLEARANCE = 18  # points: the legend's margin, the chosen marker's radius, and a gap

# By shape and orientation. The volume is shown by the line, so the 14 families need only seven.
_LOOKS = {
    "II": ("tab:gray", "o"),
    "EI": ("tab:brown", "s"),
    "VI": ("tab:purple", "D"),
    "EE": ("tab:green", "^"),
    "VE": ("tab:red", "v"),
    "EV": ("tab:orange", "P"),
    "VV": ("tab:blue", "X"),
}


def bound(fit: Any, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """The bound at each iteration, of an estimator or of a `Result` from `em.fit`.

    Parameters
    ----------
    fit : estimator or Result
        A fit that has `lower_bounds_`, `free_energies_` or `bounds`.
    ax : Axes, optional
        Where to draw. By default the current Axes.
    **style : dict
        Passed to `Axes.plot`.
    """
    names = {"lower_bounds_": "bound", "bounds": "bound", "free_energies_": "free energy"}
    name = next((name for name in names if hasattr(fit, name)), None)
    if name is None:
        raise ValueError(f"This {type(fit).__name__} has no history of its bound. Is it fitted?")
    ax, history = or_current(ax), getattr(fit, name)
    ax.plot(range(1, len(history) + 1), history, **styled(style, marker="."))
    ax.set(xlabel="iteration", ylabel=names[name])
    ax.locator_params(axis="x", integer=True)
    return ax


def selection(selector: Any, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """A `MixtureSelector`'s criterion for each size and type. Collapsed fits are left out.

    Families of equal volume are dashed. Values far behind the rest are left off the scale.

    Parameters
    ----------
    selector : MixtureSelector
        A fitted selector.
    ax : Axes, optional
        Where to draw. By default the current Axes.
    **style : dict
        Passed to `Axes.plot`.
    """
    check_is_fitted(selector, "results_")
    ax, results, criterion = or_current(ax), selector.results_, selector.criterion
    values = np.where(results["collapsed"], np.nan, results[criterion])
    types = results.get("covariance_type", np.full(len(values), "tried"))
    best, lines, names = values[selector.best_index_], [], []
    reach = _reach(np.abs(values - best), len(set(types)))
    for name in map(str, dict.fromkeys(types)):
        own, look = types == name, styled(style, label=name, **_look(name))
        lines += ax.plot(results["n_components"][own], values[own], **look)
        names.append(name if (np.abs(values[own] - best) <= reach).any() else f"{name} (off scale)")
    size = results["n_components"][selector.best_index_]
    lines += ax.plot(size, best, "ko", markersize=12, fillstyle="none", label="chosen")
    title = "held-out log-likelihood a row" if criterion == "heldout" else criterion.upper()
    ax.set(xlabel="components", ylabel=title)
    ax.locator_params(axis="x", integer=True)
    if reach == 0:
        add_legend(ax, lines, [*names, "chosen"])
        return ax
    # The legend gets a band of its own, beyond the best value.
    sign, side = (-1, "upper center") if criterion == "heldout" else (1, "lower center")
    add_legend(ax, lines, [*names, "chosen"], loc=side, ncols=4, columnspacing=1, handlelength=2.6)
    span, share = 1.03 * sign * reach, _legend_share(ax)
    ax.set_ylim(*sorted([best - span * share / (1 - share), best + span]))
    return ax


def _legend_share(ax: Any) -> float:
    """The fraction of the Axes' height that holds its legend, with room for the chosen marker."""
    height = ax.get_legend().get_window_extent().height + _CLEARANCE * ax.figure.dpi / 72
    return min(height / ax.bbox.height, 0.9)


def _reach(gaps: Array, n_curves: int) -> float:
    """How far behind the best a value may be, and still be shown."""
    most = float(np.nanmax(gaps))
    return most if n_curves <= 4 else min(most, 2 * float(np.nanmedian(gaps)) or most)


def _look(name: str) -> dict[str, Any]:
    if name not in COVARIANCE_TYPES:
        return {"marker": "."}
    code = COVARIANCE_TYPES[name].code
    (colour, marker), is_equal = _LOOKS[code[1:]], code[0] == "E"
    line = {"linestyle": "--", "markerfacecolor": "white"} if is_equal else {}
    return {"color": colour, "marker": marker, "markersize": 5, "linewidth": 1.2} | line
