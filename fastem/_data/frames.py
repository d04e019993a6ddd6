"""Data frames of any library, through narwhals: their names and numbers, and results like them."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fastem._data.views import float_type
from fastem._typing import Array

_STACK_THEM = "Make them the rows of an array, as by numpy.stack(column.to_numpy())."


def refuse_text_and_lists(values: Array, subject: str) -> None:
    """NumPy would read text that looks like numbers, such as postcodes, as numbers."""
    kinds = set(map(type, values.flat)) if values.dtype == object else {values.dtype.type}
    if values.size and any(issubclass(kind, str | bytes) for kind in kinds):
        raise ValueError(
            f"{subject} holds text, not numbers. Convert or drop it, or have LatentClassMixture "
            "take it as categories."
        )
    if any(issubclass(kind, list | tuple | np.ndarray) for kind in kinds):
        raise ValueError(f"{subject} holds lists. {_STACK_THEM}")


def as_frame(X: Any) -> Any:
    """A narwhals frame, or None if X is not a frame. X may be one, since making one is slow."""
    if isinstance(X, nw.DataFrame):
        return X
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
    dtypes = set(frame.schema.values())
    if all(dtype.is_integer() or dtype.is_float() or dtype == nw.Boolean for dtype in dtypes):
        table = frame.to_numpy()
        if table.dtype.kind in "biuf" or table.size == 0:
            return table
    return np.array([_column_values(column) for column in frame.iter_columns()]).T


def _column_values(column: Any) -> Array:
    present = column.drop_nulls()
    if present.dtype in (nw.List, nw.Array):
        raise ValueError(f"Column {column.name!r} holds lists. {_STACK_THEM}")
    if len(present) and present.dtype.is_temporal():
        raise ValueError(
            f"Column {column.name!r} holds {present.dtype}, not numbers. Convert or drop it."
        )
    found = present.to_numpy()
    refuse_text_and_lists(found, f"Column {column.name!r}")
    try:
        found = found if found.dtype.kind in "biuf" else found.astype(object).astype(np.float64)
        values = np.full(len(column), np.nan, float_type(found))
        values[~column.is_null().to_numpy()] = found
    except (TypeError, ValueError) as error:
        raise ValueError(f"Column {column.name!r} does not hold numbers: {error}") from None
    return values


def with_values(X: Any, values: Array, is_new: Array | None = None) -> Any:
    """A copy of a frame that has these values where `is_new`, or all over. For an array, `values`.

    Columns of floats keep their dtype, and others become float64; but if that could change a cell
    that stays, the new values are rounded to the column's own dtype.
    """
    frame = as_frame(X)
    if frame is None:
        return values
    names, replaced = frame.columns, []
    if not all(isinstance(name, str) for name in names):  # only pandas allows that
        found = with_values(X.set_axis(list(map(str, range(len(names)))), axis=1), values, is_new)
        return found.set_axis(X.columns, axis=1)
    for j in range(len(names)) if is_new is None else np.flatnonzero(is_new.any(axis=0)):
        old, column = frame.get_column(names[j]), values[:, j].astype(np.float64)
        is_exact = old.dtype == nw.Decimal or (old.dtype.is_integer() and max(abs(column)) >= 2**53)
        if old.dtype.is_float() or (is_exact and is_new is not None):
            rows = np.arange(len(old)) if is_new is None else np.flatnonzero(is_new[:, j])
            new = column[rows].round() if old.dtype.is_integer() else column[rows]
            series = nw.new_series(old.name, new, backend=frame.implementation)
            replaced.append(old.scatter(rows, _like(old, series)))
        else:
            replaced.append(nw.new_series(old.name, column, backend=frame.implementation))
    return frame.clone().with_columns(*replaced).to_native()


def _like(old: Any, new: Any) -> Any:
    """In the dtype of `old`. Narwhals would lose a pandas column's way of storing nulls."""
    if not old.implementation.is_pandas_like():
        return new.cast(old.dtype)
    return nw.from_native(new.to_native().astype(old.to_native().dtype), series_only=True)


def in_order(values: Any, names: Array) -> Any:
    """The entries of a pandas Series under these names. Anything else is taken to be in order."""
    return values.reindex(names) if nw.dependencies.is_pandas_like_series(values) else values
