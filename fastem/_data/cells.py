"""A frame or an array whose columns may hold categories, read one column at a time."""

from collections.abc import Sequence
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from fastem._data.frames import as_frame, frame_values
from fastem._data.validation import as_table
from fastem._typing import Array

_LISTED, _UNTYPED = (nw.Categorical, nw.Enum), (nw.Object, nw.Unknown)


class Factors(NamedTuple):
    codes: Array  # for each row, its place among the values; or −1 for a null
    values: list[Any]  # as `category_of` gives them, so some may be None
    declared: tuple[Any, ...] = ()  # every category that the dtype lists, in its order


def name_of(label: Any) -> Any:
    """A column's label as a file can hold it. A date, for one, goes by its text."""
    if isinstance(label, tuple):
        return tuple(map(name_of, label))
    return label if type(label) in (str, int) or label is None else category_of(label)


def category_of(value: Any) -> Any:
    """Text, a number or a boolean, whatever dtype it came in; or None for any library's null.

    Anything else, such as a date or an interval, goes by its text, so that a file can hold it.
    """
    if type(value) in (str, int, bool) or value is None:
        return value
    if isinstance(value, Enum):
        return category_of(value.value)
    if isinstance(value, np.bool_ | np.integer):
        return value.item()
    if isinstance(value, float | np.floating | Decimal):
        number = float(value)
        if number.is_integer() or number != number:  # nulls make floats of integers
            return int(value) if number == number else None
        # float32's 0.1 is another number than float64's, but has the same digits.
        return float(str(np.float32(number))) if float(np.float32(number)) == number else number
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return None if text in ("<NA>", "NaT") and not isinstance(value, str | bytes) else text


class Cells:
    def __init__(self, X: Any, estimator_name: str | None = None) -> None:
        self.estimator_name, self._factors = estimator_name, dict[int, Factors]()
        self._frame, self._is_boolean, self.library = as_frame(X), False, None
        if self._frame is not None and all(self._frame.shape):
            self.names = [*map(name_of, self._frame.columns)]
            self.library = str(self._frame.implementation)
            self._series = [self._frame.get_column(name) for name in self._frame.columns]
            self.n_rows = len(self._frame)
            return
        self._frame, given = None, np.asarray(X)
        if given.size and given.ndim and given.dtype.kind in "OUST":
            as_table(np.broadcast_to(0.0, given.shape), estimator_name)  # which checks the shape
            # NumPy would make text of a list's numbers, if some of its cells are text.
            self.array = given if hasattr(X, "dtype") else np.array(X, object)
            if np.ma.is_masked(X):
                self.array = np.where(X.mask, np.array(None), given.astype(object))
        else:
            self.array, self._is_boolean = as_table(X, estimator_name), given.dtype == bool
        self.n_rows, self.names = len(self.array), list(range(self.array.shape[1]))

    def is_categorical(self, j: int) -> bool | None:
        """Whether it has text, declared categories or booleans; or None, if it has only nulls."""
        if self._frame is None and self.array.dtype != object:
            return self._is_boolean or self.array.dtype.kind in "UST"
        if self._frame is not None and not _holds_objects(series := self._series[j]):
            if series.dtype in (nw.String, nw.Boolean, nw.Binary, *_LISTED):
                return True
            return None if series.null_count() == self.n_rows else False
        cells = self.array[:, j] if self._frame is None else np.asarray(series.to_native(), object)
        if any(issubclass(kind, str | bytes | Enum) for kind in set(map(type, cells))):
            return True
        present = (type(each) is bool for each in map(category_of, cells) if each is not None)
        first = next(present, None)
        return first and all(present)

    def factors(self, j: int) -> Factors:
        if j not in self._factors:
            try:
                codes, values, declared = self._factorise(j)
            except (TypeError, NotImplementedError) as error:
                raise ValueError(
                    f"Column {self.names[j]!r} does not hold categories: {error}"
                ) from None
            if self._is_boolean:  # a mask has made them numbers
                values = [bool(each) if each == each else None for each in values]
            self._factors[j] = Factors(
                codes, [*map(category_of, values)], (*map(category_of, declared),)
            )
        return self._factors[j]

    def _factorise(self, j: int) -> tuple[Array, list[Any], Sequence[Any]]:
        if self._frame is None and self.array.dtype != object:
            values, codes = np.unique(self.array[:, j], return_inverse=True)
            return codes, values.tolist(), ()
        if self._frame is None:
            places: dict[Any, int] = {}
            found = [places.setdefault(category_of(each), len(places)) for each in self.array[:, j]]
            return np.array(found), list(places), ()
        series = self._series[j]
        if series.implementation.is_pandas_like():
            array = series.to_native().array
            if hasattr(array, "categories"):
                declared = array.categories.tolist()
                return array.codes.astype(np.intp), declared, declared
            codes, values = array.factorize()
            return codes, values.tolist(), ()
        if series.dtype.is_nested():
            raise TypeError("its cells are lists or records.")
        if series.null_count() == self.n_rows:
            return np.full(self.n_rows, -1), [], ()
        declared = series.dtype.categories if series.dtype == nw.Enum else ()
        series = series.cast(nw.String) if series.dtype in _LISTED else series
        series = series.cast(nw.Float64) if series.dtype == nw.Decimal else series
        distinct = series.drop_nulls().unique().to_list()
        codes = series.replace_strict(distinct, [*range(len(distinct))], return_dtype=nw.Int64)
        return codes.fill_null(-1).to_numpy(), distinct, declared

    def numbers(self, skipped: Array) -> Array:
        """A table of the other columns' numbers. Any that are `skipped` are left to be written."""
        if not len(skipped) and self._frame is None and self.array.dtype.kind in "biuf":
            return self.array
        chosen = np.delete(np.arange(len(self.names)), skipped).tolist()
        found = np.empty((self.n_rows, len(self.names)), order="F")
        if self._frame is not None and chosen:
            found[:, chosen] = frame_values(self._frame[:, chosen])
        for j in chosen if self._frame is None else ():
            cells = self.array[:, j]
            if cells.dtype == object:  # NumPy does not know every library's null
                cells = np.where([category_of(each) is None for each in cells], np.nan, cells)
            try:
                found[:, j] = as_table(cells[:, None])[:, 0]
            except ValueError as error:
                raise ValueError(f"Column {j}: {error}") from None
        return found


def _holds_objects(series: Any) -> bool:
    """Narwhals would judge such a pandas column by its first few cells."""
    stored = getattr(series.to_native(), "dtype", None)
    return (isinstance(stored, np.dtype) and stored.kind == "O") or series.dtype in _UNTYPED
