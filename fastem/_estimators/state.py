"""What stepwise EM remembers, as an estimator's attributes. They hold only plain data."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastem._data.scale import Scale
from fastem._data.statistics import ColumnStatistics
from fastem._data.validation import check_parameter
from fastem._engine.nested import numbers_in
from fastem._engine.stepwise import State

_MOMENTS = "feature_means_", "feature_variances_"
_TOTALS = "n_samples_seen_", "weight_seen_", *_MOMENTS
STATE_ATTRIBUTES = *_TOTALS, "feature_scales_", "running_statistics_"


def write_state(
    state: State, attributes: Mapping[str, Any], names: Sequence[str]
) -> dict[str, Any]:
    """Running statistics are kept with a copy of what they gave: the attributes in `names`."""
    assert state.columns is not None
    values = state.n_rows, state.weight, state.columns.mean, state.columns.variance
    found: dict[str, Any] = dict(zip(_TOTALS, values, strict=True))
    if state.columns.estimate is not None:
        found["feature_scales_"] = state.columns.scale._asdict()
    if state.running:
        parameters = {name: attributes[name] for name in names}
        found["running_statistics_"] = copy.deepcopy(state.running | {"parameters": parameters})
    return found


def read_state(attributes: Mapping[str, Any], n_features: int) -> State:
    """The running statistics are left out if a user has since assigned other parameters."""
    running = dict(attributes.get("running_statistics_", {}))
    parameters = running.pop("parameters", {})
    if not parameters or not all(
        _equal(attributes.get(name), parameters[name]) for name in parameters
    ):
        running = {}
    n_rows, weight = attributes.get("n_samples_seen_", 0), float(attributes.get("weight_seen_", 0))
    if not weight:
        return State(n_rows, weight, None, running)
    size, scale = (n_features,), None
    mean, variance = (check_parameter(attributes[name], name, size) for name in _MOMENTS)
    if arrays := attributes.get("feature_scales_"):
        scale = Scale(
            *(check_parameter(arrays[key], "feature_scales_", size) for key in Scale._fields)
        )
    columns = ColumnStatistics.from_moments(weight, mean, variance, n_rows, scale)
    return State(n_rows, weight, columns, running)


def _equal(first: Any, second: Any) -> bool:
    firsts, seconds = list(numbers_in(first)), list(numbers_in(second))
    return len(firsts) == len(seconds) and all(map(np.array_equal, firsts, seconds))
