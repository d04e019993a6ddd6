"""Categories put back into frames and arrays, in the form that users gave them."""

import contextlib
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fastem._data.cells import Cells, category_of
from fastem._data.frames import as_frame, with_values
from fastem._typing import Array


def filled(X: Any, table: Array, is_new: Array, categories: dict[int, Array]) -> Any:
    """A copy of X, whose missing values come from the table or else from those `categories`.

    A category that is new only to the model is no missing value, and stays.
    """
    cells, is_new = Cells(X), is_new.copy()
    for j in categories:
        codes, values, _ = cells.factors(j)
        is_new[:, j] = np.array([*(each is None for each in values), True])[codes]
    if cells.library is None:
        fills = (each for j, own in categories.items() for each in own[is_new[:, j]])
        is_text = any(type(each) is str for each in fills)
        found = cells.array.astype(object if is_text else cells.array.dtype)
        for j in np.flatnonzero(is_new.any(axis=0)).tolist():
            found[is_new[:, j], j] = categories.get(j, table[:, j])[is_new[:, j]]
        return found
    is_number = ~np.isin(np.arange(len(cells.names)), list(categories))
    result = with_values(X, table, is_new & is_number)
    for j, own in categories.items():
        if is_new[:, j].any():
            result = _with_categories(result, j, is_new[:, j], own)
    return result


def _with_categories(X: Any, j: int, is_new: Array, categories: Array) -> Any:
    """X is a copy, which may be changed. The column keeps its dtype if that can hold them."""
    frame = as_frame(X)
    old, is_pandas = frame.get_column(frame.columns[j]), frame.implementation.is_pandas_like()
    native, values = old.to_native(), np.fromiter(old.to_list(), object)
    listed = [*getattr(getattr(native, "dtype", None), "categories", ())]
    own = {category_of(each): each for each in [*dict.fromkeys(values[~is_new]), *listed]}
    absent = [each for each in dict.fromkeys(categories[is_new]) if each not in own]
    own |= _as_dates(absent, old.dtype, own.values())
    values[is_new] = np.fromiter((own.get(each, each) for each in categories[is_new]), object)
    strangers = [each for each in absent if each not in own]
    is_held = bool(own) and {*map(type, strangers)} <= {*map(type, own.values()), *_plain(own)}
    if is_pandas:
        new = type(native)(values, index=native.index, dtype=object)
        dtype = native.dtype
        if hasattr(dtype, "categories"):
            added = [own.get(each, each) for each in absent]
            dtype, is_held = type(dtype)(listed + added, dtype.ordered), True
        X.isetitem(j, new.astype(dtype) if is_held else new.infer_objects())
        return X
    cells = values.tolist() if is_held else _of_one_type([*map(category_of, values)])
    if is_held and old.dtype.is_float():
        cells = [*map(float, cells)]
    new = nw.new_series(old.name, cells, backend=frame.implementation)
    is_unlisted = old.dtype == nw.Enum and not {*strangers} <= {*listed}
    return frame.with_columns(
        new.cast(old.dtype) if is_held and not is_unlisted else new
    ).to_native()


def _as_dates(categories: list[Any], dtype: Any, cells: Iterable[Any]) -> dict[str, Any]:
    """A model knows a date or a time by its text. For a column of such, this reads them back."""
    example, found = next(iter(cells), None), {}
    kinds: dict[Any, Any] = {nw.Datetime: datetime, nw.Date: date, nw.Time: time}
    kind: Any = next(
        (own for key, own in kinds.items() if dtype == key or isinstance(example, own)), None
    )
    for text in categories if kind else ():
        with contextlib.suppress(TypeError, ValueError):
            if str(value := kind.fromisoformat(text)) == text:
                found[text] = value
    return found


def _plain(cells: dict[Any, Any]) -> set[type]:
    """Beyond its cells' own types, a column of floats can hold integers."""
    return {int} if any(isinstance(each, float) for each in cells.values()) else set()


def _of_one_type(categories: list[Any]) -> list[Any]:
    """For a library whose columns cannot mix them."""
    kinds = set(map(type, categories))
    return categories if len(kinds) == 1 else [*map(str if str in kinds else float, categories)]


def table_like(names: Sequence[Any], columns: Sequence[Array], library: str | None) -> Any:
    """A frame of this library, or else an array."""
    if library is None:
        return np.column_stack(columns)
    texts = {
        str(name): each.tolist() if each.dtype == object else each
        for name, each in zip(names, columns, strict=True)
    }
    found = nw.from_dict(texts, backend=library).to_native()  # type: ignore[arg-type]
    return found if list(texts) == list(names) else found.set_axis(names, axis=1)
