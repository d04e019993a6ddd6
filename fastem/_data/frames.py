"""Results in the kind of frame that the user gave."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastem._typing import Array


def with_values(X: Any, values: Array, columns: Iterable[int]) -> Any:
    """A copy of a pandas or polars frame with these columns replaced. For an array, `values`."""
    if hasattr(X, "isetitem"):
        frame = X.copy()
        for j in columns:
            dtype = X.dtypes.iloc[j]
            is_float = getattr(dtype, "kind", "") == "f"
            frame.isetitem(
                j,
                type(X.iloc[:, j])(values[:, j], X.index)
                .astype(dtype if is_float else np.float64)
                .array,
            )
        return frame
    if hasattr(X, "with_columns"):
        old = [X.to_series(j) for j in columns]
        return X.with_columns(
            type(each)(
                each.name,
                values[:, X.get_column_index(each.name)].astype(np.float64),
                each.dtype if each.dtype.is_float() else None,
            )
            for each in old
        )
    return values
