"""What every estimator does with its input."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from fastem._data.gaps import IncompleteRows, first_seen
from fastem._data.rows import Rows, weighted_sum
from fastem._data.validation import as_table, check_cells, check_sample_weight, check_table
from fastem._typing import Array

REFINE_CONSTRAINT = [StrOptions({"auto"}), "boolean"]


def fitting_rows(estimator: Any, X: Any, sample_weight: ArrayLike | None, min_rows: int) -> Rows:
    """Check the estimator's arguments and the data, and change nothing: a fit may yet fail."""
    estimator._validate_params()
    table = as_table(X, estimator, min_rows)
    has_gaps = check_cells(table, estimator)
    remember_columns(BaseEstimator(), X, table)  # some column names are refused
    weights = check_sample_weight(sample_weight, len(table))
    if not has_gaps:
        return Rows(table, weights)
    if (is_empty := np.isnan(first_seen(table, weights))).any():
        name = list(getattr(X, "columns", range(table.shape[1])))[is_empty.argmax()]
        where = "" if weights is None else " in any row that has weight"
        raise ValueError(f"Column {name!r} of X has no observed value{where}. Drop it.")
    return IncompleteRows(table, weights)


def remember_columns(estimator: Any, X: Any, table: Array) -> None:
    """Set `n_features_in_` and `feature_names_in_`."""
    validate_data(estimator, X if hasattr(X, "columns") else table, skip_check_array=True)


def scoring_table(estimator: Any, X: Any, locations: str) -> Array:
    """Check X against the columns seen in the fit, and the width of the attribute `locations`."""
    check_is_fitted(estimator, locations)
    return checked_table(estimator, X, len(getattr(estimator, locations)[0]))


def checked_table(estimator: Any, X: Any, n_features: int) -> Array:
    if has_names := hasattr(X, "columns"):
        validate_data(estimator, X, reset=False, skip_check_array=True)
    table = check_table(X, estimator)
    if not has_names and hasattr(estimator, "feature_names_in_"):
        validate_data(estimator, table, reset=False, skip_check_array=True)
    if table.shape[1] != n_features:
        raise ValueError(
            f"X has {table.shape[1]} features, but {type(estimator).__name__} is expecting "
            f"{n_features} features as input."
        )
    return table


def weighted_total(values: Array, sample_weight: ArrayLike | None) -> tuple[float, float]:
    """The weighted sum of one value for each row, and the sum of the weights."""
    weights = check_sample_weight(sample_weight, len(values))
    return weighted_sum(values, weights), len(values) if weights is None else float(weights.sum())
