"""What every `partial_fit` does with its batch, and remembers of the rows so far."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastem._data.census import Census
from fastem._data.gaps import rows_of
from fastem._data.rows import Dataset, Rows
from fastem._data.validation import check_cells, check_parameter, check_sample_weight, takes_gaps
from fastem._estimators.base import checked_table, rows_in_memory
from fastem._models.stepwise import step_size


@dataclass(frozen=True)
class Instalment:
    """A checked batch. The summary of its rows is that of all rows so far."""

    rows: Rows
    step: float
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
        seen = float(getattr(estimator, "n_samples_seen_", 0))
        estimator._validate_params()
        if is_first := not hasattr(estimator, locations):
            rows = rows_in_memory(estimator, X, sample_weight, min_rows=1)
        else:
            table = checked_table(estimator, X, np.shape(getattr(estimator, locations))[-1])
            has_gaps = check_cells(table, takes_gaps(estimator))
            rows = rows_of(table, check_sample_weight(sample_weight, len(table)), has_gaps)
        step = step_size(rows.total_weight, seen, chosen_step)
        if seen:
            mean, variance = (
                check_parameter(getattr(estimator, name), name, (rows.n_features,))
                for name in ("feature_means_", "feature_variances_")
            )
            rows.summary = (Census.from_moments(seen, mean, variance) + Census.of(rows)).summary()
        return cls(rows, step, seen + rows.total_weight, is_first)


def forget_rows(estimator: Any) -> None:
    for name in ("running_statistics_", "n_samples_seen_", "feature_means_", "feature_variances_"):
        vars(estimator).pop(name, None)


def remember_rows(estimator: Any, rows: Dataset, seen_weight: float | None = None) -> None:
    """Record what `partial_fit` goes on from. Without `seen_weight`, it starts anew from `rows`."""
    if seen_weight is None:
        forget_rows(estimator)
    estimator.n_samples_seen_ = seen_weight or rows.total_weight
    estimator.feature_means_, estimator.feature_variances_ = rows.summary[:2]
