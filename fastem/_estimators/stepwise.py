"""What every `partial_fit` does with its batch, and remembers of the rows so far."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_scalar

from fastem._data.dataset import Dataset
from fastem._data.in_memory import Rows
from fastem._data.missing import rows_of
from fastem._data.statistics import Census
from fastem._data.validation import check_parameter, check_sample_weight
from fastem._engine.stepwise import Pace
from fastem._estimators.base import remember_columns, rows_in_memory, table_and_gaps

_REMEMBERED = "n_samples_seen_", "weight_seen_", "feature_means_", "feature_variances_"


@dataclass(frozen=True)
class Instalment:
    """A checked batch. The summary of its rows is that of all rows so far."""

    rows: Rows
    pace: Pace
    seen_weight: float  # with this batch
    is_first: bool

    @classmethod
    def of(
        cls,
        estimator: Any,
        X: Any,
        sample_weight: ArrayLike | None,
        chosen_step: float | None,
        locations: str,
    ) -> "Instalment":
        """`locations` is an attribute of any fitted model, with the features on its last axis."""
        estimator._validate_params()
        if chosen_step is not None:
            check_scalar(chosen_step, "step_size", Real, max_val=1)
            if not chosen_step > 0:
                raise ValueError(f"step_size == {chosen_step}, must be > 0.")
        if is_first := not hasattr(estimator, locations):
            rows = rows_in_memory(estimator, X, sample_weight, min_rows=1)
        else:
            n_features = np.shape(getattr(estimator, locations))[-1]
            table, has_missing = table_and_gaps(estimator, X, n_features)
            rows = rows_of(table, check_sample_weight(sample_weight, len(table)), has_missing)
        if seen := float(getattr(estimator, "weight_seen_", 0)):
            mean, variance = (
                check_parameter(getattr(estimator, name), name, (rows.n_features,))
                for name in ("feature_means_", "feature_variances_")
            )
            rows.summary = (Census.from_moments(seen, mean, variance) + Census.of(rows)).summary()
        elif not is_first and hasattr(estimator, "_feature_moments"):  # a model made by hand
            earlier = Census.from_moments(rows.total_weight, *estimator._feature_moments())
            rows.summary = (earlier + Census.of(rows)).summary()
        seen, n_seen = seen + rows.total_weight, getattr(estimator, "n_samples_seen_", 0)
        n_seen += rows.n_weighted
        pace = Pace(rows.total_weight / seen * n_seen, n_seen, chosen_step and float(chosen_step))
        return cls(rows, pace, seen, is_first)

    def remember(self, estimator: Any) -> None:
        if self.is_first:
            remember_columns(estimator, self.rows)
        _remember_seen(estimator, self.pace.n_seen, self.seen_weight, self.rows)


def forget_rows(estimator: Any) -> None:
    for name in ("running_statistics_", *_REMEMBERED):
        vars(estimator).pop(name, None)


def remember_rows(estimator: Any, rows: Dataset) -> None:
    """Record a fit's columns, and what `partial_fit` would go on from."""
    forget_rows(estimator)
    remember_columns(estimator, rows)
    _remember_seen(estimator, rows.n_weighted, rows.total_weight, rows)


def _remember_seen(estimator: Any, n_rows: float, weight: float, rows: Dataset) -> None:
    found = n_rows, weight, rows.summary.mean, rows.summary.variance
    vars(estimator).update(zip(_REMEMBERED, found, strict=True))
