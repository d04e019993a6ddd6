"""Users' X, checked and made into a dataset or a table; and the names of its columns."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from fastem._data.block import KNOWN
from fastem._data.cells import Cells
from fastem._data.chunked import Chunked, survey
from fastem._data.coding import Coder, Coding
from fastem._data.dataset import Dataset
from fastem._data.frames import as_frame, column_names
from fastem._data.in_memory import InMemory
from fastem._data.missing import first_observed
from fastem._data.sources import Source
from fastem._data.validation import (
    as_table,
    check_cells,
    check_known_labels,
    check_sample_weight,
    check_width,
)
from fastem._typing import Array

COLUMN_ATTRIBUTES = "n_features_in_", "feature_names_in_", "column_labels_"


class Demands(NamedTuple):
    """What an estimator asks of the rows that it is fitted to."""

    name: str  # the estimator's, for errors
    takes_missing: bool
    min_rows: int
    coder: Coder | None  # with none, it takes only numbers


def column_attributes(X: Any) -> dict[str, Any]:
    """`n_features_in_`; and for a frame `feature_names_in_`, or else `column_labels_` as text."""
    if isinstance(X, np.ndarray) and X.ndim == 2:  # the general way is slow
        return {"n_features_in_": X.shape[1]}
    blank = BaseEstimator()
    validate_data(blank, X, skip_check_array=True)
    if not hasattr(blank, "feature_names_in_") and (labels := column_names(X)) is not None:
        blank.column_labels_ = list(map(str, labels))
    return vars(blank)


def _check_column_labels(wanted: list[str], X: Any) -> None:
    """scikit-learn checks only names that are strings. pandas' own 0, 1, … name nothing."""
    found = list(map(str, column_names(X) or wanted))
    is_numbered = list(map(str, range(len(wanted)))) in (found, wanted)
    if found != wanted and (not is_numbered or sorted(found) == sorted(wanted)):
        raise ValueError(f"The columns are {found}, but those of the fit were {wanted}.")


def check_names(estimator: BaseEstimator, X: Any) -> None:
    """scikit-learn's check of X's columns, which would not say which one is out of order."""
    if hasattr(estimator, "column_labels_"):
        _check_column_labels(estimator.column_labels_, X)
    try:
        validate_data(estimator, X, reset=False, skip_check_array=True)
    except ValueError as error:
        names = column_names(X) or (), getattr(estimator, "feature_names_in_", ())
        for place, (found, wanted) in enumerate(zip(*names, strict=False)):
            if found != wanted:
                raise ValueError(f"{error}Column {place} is {found!r}, not {wanted!r}.") from None
        raise


def rows_to_fit(X: Any, sample_weight: ArrayLike | None, demands: Demands) -> tuple[InMemory, Any]:
    """The dataset, and a frame or an array from which to read its columns' names and number."""
    frame = as_frame(X)
    rows = _rows(X if frame is None else frame, sample_weight, demands)
    if rows.has_missing:
        is_unobserved = np.isnan(first_observed(rows.X, rows.relative_weights))
        refuse_unobserved(is_unobserved, column_names(frame), rows)
    return rows, rows.X if frame is None else X


def later_rows(
    estimator: BaseEstimator, X: Any, sample_weight: ArrayLike | None, demands: Demands, width: int
) -> InMemory:
    """A batch for a model that is already fitted."""
    X = _with_checked_names(estimator, X)
    rows = _rows(X, sample_weight, demands)
    _check_array(estimator, X, rows.X, width)
    return rows


def _rows(X: Any, sample_weight: ArrayLike | None, demands: Demands) -> InMemory:
    name, takes_missing, min_rows, coder = demands
    if coder is None:
        table, coding = as_table(X, name, min_rows), None
        weights = check_sample_weight(sample_weight, len(table))
    else:
        cells = Cells(X, name)
        weights = check_sample_weight(sample_weight, cells.n_rows)
        coding = coder.survey(cells, weights).settled(coder.earlier)
        table = as_table(coding.table(cells), name, min_rows)
    return InMemory.of(table, weights, None, check_cells(table, takes_missing), coding)


def with_labels(rows: InMemory, labels: Any, n_labels: int) -> InMemory:
    """Labels that are all unknown are none."""
    if labels is None:
        return rows
    known = check_known_labels(labels, n_labels, rows.n_rows)
    return rows.with_extra(KNOWN, known) if known.max() >= 0 else rows


def chunks_to_fit(
    source: Source, demands: Demands, gives_directions: bool, n_labels: int
) -> tuple[Chunked, Any]:
    """`rows_to_fit` for a source, which is read once; or twice, to find its categories first."""
    shape, (_, takes_missing, min_rows, coder) = np.shape(source.head), demands
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(f"Expected 2D chunks of rows, but a row has shape {shape[1:]}.")
    column_attributes(source.head)  # some names are refused, which need not wait for the reading
    reader = source.reader(
        takes_missing=takes_missing,
        gives_directions=gives_directions,
        n_labels=n_labels,
        coding=coder and survey(source, coder).settled(coder.earlier),
    )
    data = Chunked.of(source, reader)
    if data.n_rows < min_rows:
        raise ValueError(f"X has {data.n_rows} sample, and a minimum of {min_rows} is required.")
    refuse_unobserved(data.statistics.counts == 0, column_names(source.head), data)
    return data, source.head


def refuse_unobserved(
    is_unobserved: Array, names: Any, data: Dataset, advice: str = "Drop it."
) -> None:
    if is_unobserved.any():
        name = (range(data.n_features) if names is None else names)[is_unobserved.argmax()]
        where = "" if data.n_weighted == data.n_rows else " in any row that has weight"
        raise ValueError(f"Column {name!r} of X has no observed value{where}. {advice}")


def table_to_score(
    estimator: BaseEstimator, X: Any, width: int, takes_missing: bool, coding: Coding | None = None
) -> tuple[Array, bool]:
    """X for a fitted model, and whether it has missing values. A `width` of 0 is unknown."""
    X = _with_checked_names(estimator, X)
    name = type(estimator).__name__
    table = as_table(X, name) if coding is None else coding.table(Cells(X, name))
    has_missing = check_cells(table, takes_missing)
    _check_array(estimator, X, table, width)
    return table, has_missing


def check_columns(estimator: BaseEstimator, X: Any, table: Array, width: int) -> None:
    """Refuse other columns than a fitted model's. X has already been read into `table`."""
    _check_array(estimator, _with_checked_names(estimator, X), table, width)


def _with_checked_names(estimator: BaseEstimator, X: Any) -> Any:
    """X, or if it is a frame then `as_frame` of it."""
    if (frame := as_frame(X)) is None:
        return X
    if frame.columns != list(getattr(estimator, "feature_names_in_", [None])):
        check_names(estimator, X)  # which takes as long as scoring a few thousand rows
    return frame


def _check_array(estimator: BaseEstimator, X: Any, table: Array, width: int) -> None:
    if hasattr(estimator, "feature_names_in_") and column_names(X) is None:
        check_names(estimator, table)
    if width:
        check_width(table.shape[1], width, type(estimator).__name__)


def check_same_size(names: str, current: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if current != wanted:
        raise ValueError(
            f"A warm_start or partial_fit needs the ({names}) of the current model, {current}, but "
            f"got {wanted}."
        )
