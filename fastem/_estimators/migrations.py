"""How an estimator's saved state is brought up to date, whether it came from `save` or a pickle."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

FORMAT = 5

State = dict[str, Any]


def _add_fixed(state: State) -> None:
    """Release 0.1.0's `GaussianMixture`, which is the one class with a `prior`, had no `fixed`."""
    if "prior" in state:
        state.setdefault("fixed", ())


def _has_unnamed_statistics(state: State) -> bool:
    """A subclass's own `__getstate__` may leave out the format, though its state is up to date."""
    return not isinstance(state.get("running_statistics_", {}), dict)


def _name_kmeans_statistics(state: State) -> None:
    """They were each cluster's weight and its centre in float64."""
    if "cluster_centers_" in state and _has_unnamed_statistics(state):
        counts, centres = state["running_statistics_"]
        sums = {"counts": counts, "means": centres}
        dtype = np.asarray(state["cluster_centers_"]).dtype
        parameters = {"cluster_centers_": centres.astype(dtype)}
        state["running_statistics_"] = {"recent": sums, "average": sums, "parameters": parameters}


def _name_mixture_statistics(state: State) -> None:
    """They were pairs of counts, means and scatter, and a CRC of the attributes that they gave."""
    if "means_" in state and _has_unnamed_statistics(state):
        *pairs, crc = state["running_statistics_"]
        recent, average = (
            dict(zip(("counts", "means", "scatter"), each, strict=True))
            for each in zip(*pairs, strict=True)
        )
        parameters = {
            name: np.array(state[name]) for name in ("weights_", "means_", "precisions_cholesky_")
        }
        numbers = np.concatenate(list(parameters.values()), axis=None).astype("<f8")
        parameters = parameters if zlib.crc32(numbers.tobytes()) == crc else {}
        state["running_statistics_"] = {
            "recent": recent,
            "average": average,
            "parameters": parameters,
        }


def _add_accelerate(state: State) -> None:
    """Every estimator but `KMeans` has it. With a number for `tol`, as all had, it is off."""
    if "tol" in state and "algorithm" not in state:
        state.setdefault("accelerate", "auto")


def _add_metric(state: State) -> None:
    """`KMeans` is the one class with an `algorithm`."""
    if "algorithm" in state:
        state.setdefault("metric", "euclidean")


def _add_background(state: State) -> None:
    if "prior" in state:
        state.setdefault("background", False)


def _add_estimator(state: State) -> None:
    """`MixtureSelector` is the one class with a `criterion`."""
    if "criterion" in state:
        state.setdefault("estimator", None)


# For each format, the steps that turn its state into the next one's.
_MIGRATIONS: dict[int, list[Callable[[State], None]]] = {
    1: [_add_fixed, _add_accelerate, _name_kmeans_statistics, _name_mixture_statistics],
    2: [],  # all that format 3 adds may be absent
    3: [_add_metric],
    4: [_add_background, _add_estimator],
}


class Refusal(ValueError):
    """What was saved is whole, but cannot be opened as asked."""


def check_format(saved_format: int) -> None:
    if saved_format > FORMAT:
        raise Refusal(
            f"It has format {saved_format}, from a newer fastem, and this one reads up to "
            f"{FORMAT}. Upgrade fastem."
        )


def migrated(state: State, saved_format: int) -> State:
    check_format(saved_format)
    state = dict(state)
    for number in range(saved_format, FORMAT):
        for step in _MIGRATIONS[number]:
            step(state)
    return state
