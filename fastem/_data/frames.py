"""Data frames of any library, through narwhals: their names and numbers, and results like them."""

from collections.abc import Iterable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fastem._data.views import float_type
from fastem._typing import Array


def as_frame(X: Any) -> Any:
    """A narwhals frame, or None if X is not a frame."""
    if isinstance(X, np.ndarray) or not nw.dependencies.is_into_dataframe(X):
        return None
    return nw.from_native(X, eager_only=True)


def arrow_batch_as_table(X: Any) -> Any:
    """A record batch is the one kind of frame that narwhals and scikit-learn do not read."""
    arrow = nw.dependencies.get_pyarrow()
    return arrow.table(X) if arrow and isinstance(X, arrow.RecordBatch) else X


def column_names(X: Any) -> list[Any] | None:
    frame = as_frame(X)
    return None if frame is None else frame.columns


def frame_values(frame: Any) -> Array:
    """A frame's numbers, with NaN for its nulls. An error names any column that has others."""
    if all(dtype.is_numeric() or dtype == nw.Boolean for dtype in set(frame.schema.values())):
        table = frame.to_numpy()
        if table.dtype.kind in "biuf" or table.size == 0:
            return table
    return np.array([_column_values(column) for column in frame.iter_columns()]).T


def _column_values(column: Any) -> Array:
    present = column.drop_nulls()
    is_text = present.dtype == nw.Enum and isinstance(present.first(), str)
    if len(present) and (is_text or present.dtype.is_temporal() or present.dtype == nw.String):
        raise ValueError(
            f"Column {column.name!r} holds {present.dtype}, not numbers. Convert or drop it."
        )
    found = present.to_numpy()
    try:
        found = found if found.dtype.kind in "biuf" else found.astype(object).astype(np.float64)
        values = np.full(len(column), np.nan, float_type(found))
        values[~column.is_null().to_numpy()] = found
    except (TypeError, ValueError) as error:
        raise ValueError(f"Column {column.name!r} does not hold numbers: {error}") from None
    return values


def with_values(X: Any, values: Array, columns: Iterable[int]) -> Any:
    """A copy of a frame in which these columns are those of `values`. For an array, `values`.

    Columns of floats keep their dtype, and others become float64.
    """
    frame = as_frame(X)
    if frame is None:
        return values
    names, replaced = frame.columns, []
    for j in columns:
        old, column = frame.get_column(names[j]), values[:, j].astype(np.float64)
        new = nw.new_series(old.name, column, backend=frame.implementation)
        if old.dtype.is_float():  # a cast would lose a pandas column's way of storing nulls
            new = old.scatter(np.arange(len(old)), new.cast(old.dtype))
        replaced.append(new)
    return frame.clone().with_columns(*replaced).to_native()


def in_order(values: Any, names: Array) -> Any:
    """The entries of a pandas Series under these names. Anything else is taken to be in order."""
    return values.reindex(names) if nw.dependencies.is_pandas_like_series(values) else values
