"""A classifier's y: the classes, and each row's number among them."""

from numbers import Number
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from fastem._typing import Array


def read_classes(y: Any, n_rows: int, weights: Array | None) -> tuple[Array, Array]:
    """The sorted classes that have weight, and each row's place among them or −1.

    A row is unlabelled if it is masked, has −1, or has a null in a series or among text. Only where
    −1 and 1 are all that there is are they two classes.
    """
    if y is None:
        raise ValueError("MixtureClassifier requires y to be passed, but the target y is None.")
    values = column_or_1d(np.array(y, object) if _has_text_and_nulls(y) else y, warn=True)
    if len(values) != n_rows:
        raise ValueError(f"y has {len(values)} labels, but X has {n_rows} rows.")
    is_unknown = np.zeros(n_rows, bool)
    if np.ma.is_masked(y):
        is_unknown |= np.ma.getmaskarray(y).ravel()
    elif nw.dependencies.is_into_series(y):
        is_unknown |= (series := nw.from_native(y, series_only=True)).is_null().to_numpy()
        if is_unknown.any():  # the nulls would have made integers into floats
            present = series.drop_nulls().to_numpy()
            values = np.zeros(n_rows, present.dtype)
            values[~is_unknown] = present
    if values.dtype.kind in "OUT":
        is_unknown |= [*map(_is_unlabelled, values)]
    elif values.dtype.kind in "if" and set(np.unique(values[~is_unknown]).tolist()) != {-1, 1}:
        is_unknown |= values == -1
    is_used = ~is_unknown if weights is None else ~is_unknown & (weights > 0)
    if not is_used.any():
        raise ValueError("y has no class: every row that has weight is unlabelled.")
    known = values[is_used]
    if known.dtype == object and not all(isinstance(each, str) for each in known):
        if any(isinstance(each, str) for each in known):
            raise ValueError("y mixes text and numbers. Make all its labels one or the other.")
        known = np.array(known.tolist()) if is_unknown.any() else known
    assert_all_finite(known, input_name="y")
    check_classification_targets(known)
    (classes, places), found = np.unique(known, return_inverse=True), np.full(n_rows, -1, np.int32)
    found[is_used] = places
    return classes, found


def _is_unlabelled(label: Any) -> bool:
    """Each library has a null of its own. Only NaN is a number, and none is text."""
    return not isinstance(label, str | Number | np.bool_) or label in (-1, "-1") or label != label


def _has_text_and_nulls(y: Any) -> bool:
    """NumPy would turn a list's NaN into the text "nan"."""
    return isinstance(y, list | tuple) and {str, float} <= set(map(type, y))
