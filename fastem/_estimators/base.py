"""What every estimator does with its input."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from fastem._data.chunked import StreamedRows, as_chunks
from fastem._data.dataset import Dataset
from fastem._data.in_memory import Rows
from fastem._data.missing import first_seen, rows_of
from fastem._data.sources import column_names
from fastem._data.validation import (
    as_table,
    check_cells,
    check_sample_weight,
    takes_missing,
)
from fastem._typing import Array

REFINE_CONSTRAINT = [StrOptions({"auto"}), "boolean"]


def fitting_rows(estimator: Any, X: Any, sample_weight: ArrayLike | None, min_rows: int) -> Dataset:
    """Check the estimator's arguments and the data, and change nothing: a fit may yet fail."""
    estimator._validate_params()
    if (chunks := as_chunks(X, sample_weight)) is None:
        return rows_in_memory(estimator, X, sample_weight, min_rows)
    if np.ndim(chunks.head) != 2 or np.shape(chunks.head)[1] == 0:
        raise ValueError(
            f"Expected 2D blocks of rows, but a row has shape {np.shape(chunks.head)[1:]}."
        )
    validate_data(BaseEstimator(), chunks.head, skip_check_array=True)
    rows = StreamedRows(chunks, takes_missing(estimator))
    if rows.n_rows < min_rows:
        raise ValueError(f"X has {rows.n_rows} sample, and a minimum of {min_rows} is required.")
    _refuse_unseen(rows.is_unseen, chunks.head, rows)
    return rows


def rows_in_memory(estimator: Any, X: Any, sample_weight: ArrayLike | None, min_rows: int) -> Rows:
    table = as_table(X, estimator, min_rows)
    has_missing = check_cells(table, takes_missing(estimator))
    rows = rows_of(table, check_sample_weight(sample_weight, len(table)), has_missing)
    rows.head = X if hasattr(X, "columns") else table
    if rows.head is not table:
        remember_columns(BaseEstimator(), rows)  # some column names are refused
    if has_missing:
        _refuse_unseen(np.isnan(first_seen(table, rows.relative_weights)), X, rows)
    return rows


def _refuse_unseen(is_unseen: Array, X: Any, rows: Dataset) -> None:
    if is_unseen.any():
        name = (column_names(X) or range(rows.n_features))[is_unseen.argmax()]
        where = "" if rows.n_weighted == rows.n_rows else " in any row that has weight"
        raise ValueError(f"Column {name!r} of X has no observed value{where}. Drop it.")


def remember_columns(estimator: Any, rows: Dataset) -> None:
    """Set `n_features_in_` and `feature_names_in_`."""
    validate_data(estimator, rows.head, skip_check_array=True)


def check_same_columns(estimator: Any, rows: Dataset) -> None:
    """For a fit that goes on from the current attributes."""
    if hasattr(rows.head, "columns") and hasattr(estimator, "feature_names_in_"):
        check_names(estimator, rows.head)


def check_names(estimator: Any, X: Any) -> None:
    """scikit-learn's check of X's columns, which would not say which one is out of order."""
    try:
        validate_data(estimator, X, reset=False, skip_check_array=True)
    except ValueError as error:
        pairs = zip(
            column_names(X) or (), getattr(estimator, "feature_names_in_", ()), strict=False
        )
        for place, (found, wanted) in enumerate(pairs):
            if found != wanted:
                raise ValueError(f"{error}Column {place} is {found!r}, not {wanted!r}.") from None
        raise


def scoring_table(estimator: Any, X: Any, locations: str) -> Array:
    """Check X against the columns seen in the fit, and the width of the attribute `locations`."""
    check_is_fitted(estimator, locations)
    return table_for_model(estimator, X, len(getattr(estimator, locations)[0]))


def table_for_model(estimator: Any, X: Any, n_features: int) -> Array:
    return table_and_gaps(estimator, X, n_features)[0]


def table_and_gaps(estimator: Any, X: Any, n_features: int) -> tuple[Array, bool]:
    """X for a fitted model, and whether it has gaps."""
    if has_names := hasattr(X, "columns"):
        check_names(estimator, X)
    table = as_table(X, estimator)
    has_missing = check_cells(table, takes_missing(estimator))
    if not has_names and hasattr(estimator, "feature_names_in_"):
        validate_data(estimator, table, reset=False, skip_check_array=True)
    if table.shape[1] != n_features:
        raise ValueError(
            f"X has {table.shape[1]} features, but {type(estimator).__name__} is expecting "
            f"{n_features} features as input."
        )
    return table, has_missing
