"""Checks on what users pass. Kernels check nothing, so everything comes through here first."""

from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from fastem._data.frames import as_frame, frame_values, refuse_text_and_lists
from fastem._data.views import exact_type, float_type, views
from fastem._kernels.passes.inspection import FINITE, INFINITE, MISSING, worst_cell
from fastem._typing import FLOAT32, FLOAT64, Array


def check_table(X: Any) -> Array:
    """X as a two-dimensional array of finite numbers, in its own dtype and layout."""
    table = as_table(X)
    check_cells(table, takes_missing=False)
    return table


def as_table(X: Any, estimator_name: str | None = None, min_rows: int = 1) -> Array:
    """`check_table`, without reading the cells. Masked and null ones become NaN."""
    if (frame := as_frame(X)) is not None:
        X = frame_values(frame)
    is_table = type(X) is np.ndarray and X.ndim == 2 and X.size and len(X) >= min_rows
    if is_table and X.dtype.kind in "biuf":
        return X  # the general check would take as long as scoring it
    if isinstance(X, list | tuple) and np.ma.MaskedArray in set(map(type, X)):
        X = np.ma.stack(X)
    if hasattr(X, "to_numpy") or getattr(X, "dtype", None) == np.dtype(object):
        refuse_text_and_lists(np.asarray(X), "Input X")
    if np.ma.is_masked(X) and X.dtype.kind in "biuf":
        X = X.astype(float_type(X)).filled(np.nan)
    options = {"ensure_all_finite": False, "estimator": estimator_name, "input_name": "X"}
    table = check_array(X, ensure_min_samples=min_rows, **options)
    if table.dtype == object:  # a list that NumPy could not type
        refuse_text_and_lists(table, "Input X")
        table = check_array(table, dtype=np.float64, **options)
    if table.dtype.kind not in "biuf":
        raise ValueError(f"Input X holds {table.dtype}, not numbers.")
    return table


def check_width(found: int, wanted: int, estimator_name: str | None) -> None:
    if found != wanted:
        raise ValueError(
            f"X has {found} features, but {estimator_name or 'the model'} is expecting {wanted} "
            "features as input."
        )


def is_finite_table(value: Any) -> bool:
    """Whether kernels could read it as it lies, and would find only finite numbers."""
    is_table = type(value) is np.ndarray and value.ndim == 2 and value.size > 0
    is_ready = is_table and value.dtype in (FLOAT32, FLOAT64) and value.flags.carray
    return is_ready and _worst_cell(value) == FINITE


def _worst_cell(table: Array) -> int:
    is_small = table.size < 50_000 and table.itemsize <= 8
    if table.dtype.kind != "f" or (is_small and np.isfinite(table).all()):
        return FINITE
    with np.errstate(over="ignore"):
        return max(worst_cell(view) for _, view in views(table, exact_type(table)))


def check_cells(table: Array, takes_missing: bool) -> bool:
    """Refuse infinities, and NaN too unless it is taken as missing. Say whether there is any."""
    worst = _worst_cell(table)
    if worst == INFINITE:
        raise ValueError("Input X contains infinity or a value too large for float64.")
    if worst == MISSING and not takes_missing:
        raise ValueError(
            "Input X contains NaN, or null or masked cells. GaussianMixture and the linear models "
            "take those as missing values, and their impute method fills them in."
        )
    return worst == MISSING


def check_directions(table: Array, first_row: int = 0) -> None:
    """Refuse a row of zeros. Only the few that start and end with zero need be read whole."""
    doubtful = np.flatnonzero((table[:, 0] == 0) & (table[:, -1] == 0))
    for part in np.array_split(doubtful, 1 + len(doubtful) * table.shape[1] // 2**20):
        if len(zeros := part[~table[part].any(axis=1)]):
            raise ValueError(
                f"Row {max(0, first_row) + zeros[0]} of X is all zeros, so it has no direction for "
                'metric="cosine" to compare. Drop such rows.'
            )


def check_features(features: Any, n_features: int, model: Any) -> Array:
    """The positions of some of a model's columns, given by name, by position or by a mask."""
    wanted: list[Any] = [features] if isinstance(features, str | Integral) else list(features)
    if len(wanted) == n_features and all(isinstance(each, bool | np.bool_) for each in wanted):
        wanted = np.flatnonzero(wanted).tolist()
    elif (labels := getattr(model, "column_labels_", None)) is not None:
        wanted = [_position_of(each, list(labels)) for each in wanted]
    names = getattr(model, "feature_names_in_", None)
    known = {} if names is None else {name: position for position, name in enumerate(names)}
    positions = []
    for each in wanted:
        is_position = isinstance(each, Integral) and not isinstance(each, bool)
        if not (-n_features <= each < n_features if is_position else each in known):
            also = "" if names is None else ", or a name in feature_names_in_"
            raise ValueError(
                f"There is no feature {each!r}. Give a number below {n_features}{also}."
            )
        positions.append(int(each) % n_features if is_position else known[each])
    if not positions or len(set(positions)) < len(positions):
        raise ValueError(f"features must name at least one column, and none twice; got {wanted}.")
    return np.array(positions)


def _position_of(feature: Any, labels: list[str]) -> Any:
    """Where columns are labelled by numbers, a number could mean two of them."""
    if str(feature) not in labels:
        return feature
    position = labels.index(str(feature))
    if isinstance(feature, Integral) and position != feature and int(feature) < len(labels):
        raise ValueError(
            f"Feature {feature} could be a position or a column's label. For the label, give "
            f"'{feature}'; for the position, a mask."
        )
    return position


def check_sample_weight(
    sample_weight: ArrayLike | None, n_rows: int, is_part: bool = False
) -> Array | None:
    """One float64 for each row. Those of a part of the rows may all be zero, or tiny."""
    if sample_weight is None:
        return None
    weights = np.ma.asarray(sample_weight, dtype=np.float64).filled(np.nan)
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {(n_rows,)}!")
    if weights.min() < 0:
        raise ValueError(f"sample_weight is negative in row {weights.argmin()}.")
    if not np.isfinite(weights).all():
        raise ValueError("sample_weight contains NaN, infinity or masked values.")
    if not (is_part or weights.any()):
        raise ValueError("sample_weight is zero in every row: at least one must be non-zero.")
    if not (is_part or weights.max() > 1e-100) or weights.max() >= 1e100:
        raise ValueError(f"The largest sample_weight is {weights.max():.0e}. Rescale the weights.")
    return weights


def check_parameter(value: ArrayLike, name: str, shape: tuple[int, ...]) -> Array:
    """A finite float64 copy of `value`."""
    try:
        array = np.array(value, dtype=np.float64, order="C")
    except (TypeError, ValueError):
        raise ValueError(f"The parameter '{name}' should be an array of numbers.") from None
    if array.shape != shape:
        raise ValueError(
            f"The parameter '{name}' should have the shape of {shape}, but got {array.shape}"
        )
    if not np.isfinite(array).all():
        raise ValueError(f"The parameter '{name}' contains NaN or infinity.")
    return array


def check_mixing_weights(value: ArrayLike, n_components: int) -> Array:
    weights = check_parameter(value, "weights", (n_components,))
    if weights.min() < 0 or weights.max() > 1:
        raise ValueError(
            "The parameter 'weights' should be in the range [0, 1], "
            f"but got max value {weights.max():.5f}, min value {weights.min():.5f}"
        )
    if abs(weights.sum() - 1) > 1e-6:  # loose enough for weights that were once float32
        raise ValueError(
            "The parameter 'weights' should be normalized, "
            f"but got sum(weights) = {weights.sum():.5f}"
        )
    return weights


def check_starting_labels(
    value: ArrayLike, n_components: int, n_rows: int, weights: Array | None
) -> Array:
    """Starting labels as integers, with some weight in every component."""
    labels = np.asarray(value)
    if labels.shape != (n_rows,):
        raise ValueError(f"init_params needs {n_rows} labels, one a row; got {labels.shape}.")
    if labels.dtype.kind not in "biuf" or not np.isin(labels, np.arange(n_components)).all():
        raise ValueError(f"Labels in init_params must be integers from 0 to {n_components - 1}.")
    labels = labels.astype(np.intp)
    counts = np.bincount(labels, weights, n_components)
    if not counts.all():
        raise ValueError(f"init_params gives component {counts.argmin()} no rows to start from.")
    return labels


def check_known_labels(value: ArrayLike, n_components: int, n_rows: int) -> Array:
    """Each row's component; or −1 where that is unknown, as it is for a null."""
    if np.shape(value) != (n_rows,):
        raise ValueError(f"labels must have the shape {(n_rows,)}, not {np.shape(value)}.")
    try:
        labels = as_table(_as_column(value))[:, 0]
    except ValueError as error:
        raise ValueError(
            "labels must be the components' numbers. pandas.factorize gives such numbers for "
            "text, and MixtureClassifier takes text as it is."
        ) from error
    labels = np.where(np.isnan(labels), -1, labels.astype(np.float64))
    if (is_bad := (labels < -1) | (labels >= n_components) | (labels != labels.round())).any():
        raise ValueError(
            f"labels must be integers from 0 to {n_components - 1}, or -1 where unknown, but one "
            f"is {labels[is_bad][0]:g}."
        )
    return labels.astype(np.int32)


def _as_column(values: Any) -> Any:
    """A series stays in a frame, which knows its nulls."""
    if nw.dependencies.is_into_series(values):
        return nw.from_native(values, series_only=True).alias("values").to_frame().to_native()
    return np.asanyarray(values)[:, None]
