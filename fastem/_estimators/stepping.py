"""`partial_fit`: a batch is checked, the engine takes one step, and the attributes are replaced."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state, check_scalar

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.statistics import ColumnStatistics
from fastem._data.views import float_type
from fastem._engine import driver
from fastem._engine.stepwise import State, Update, take_step
from fastem._estimators import inputs
from fastem._estimators.base import Attributes, Estimator
from fastem._estimators.sklearn_private import check_arguments
from fastem._estimators.state import write_state
from fastem._starts.known import holding_labels
from fastem._starts.opening import Opening
from fastem._typing import FLOAT64


def learn_from_batch(
    estimator: Estimator,
    X: Any,
    sample_weight: ArrayLike | None,
    labels: Any,
    step_size: float | None,
    total_weight: float | None,
) -> None:
    _check_step(step_size, total_weight)
    is_first = not hasattr(estimator, estimator._parameter_attributes[0])
    batch, columns = _checked_batch(estimator, X, sample_weight, is_first)
    state = estimator._state_before(batch)
    if state.columns is None and not is_first and (moments := estimator._feature_moments()):
        # A model that was made by hand has seen no rows, so its own moments stand in for theirs.
        implied = ColumnStatistics.from_moments(batch.total_weight, *moments, 0)
        state = replace(state, columns=implied)
    batch = inputs.with_labels(batch, labels, estimator._count_labels(labels))
    own = estimator._kept_statistics(batch)
    state, starting = _starting_rows(estimator, state, batch, is_first, step_size is None)
    state = state.including(batch, own)
    assert state.columns is not None
    total, statistics = float(total_weight or state.weight), state.columns
    rng = check_random_state(estimator.random_state) if starting else None  # seeding is slow

    def attempt(batch: Dataset) -> tuple[Any, Update | None, Dataset]:
        rows = batch if estimator._steps_in_float32 else batch.widened()
        if starting is None or rng is None:
            params = estimator._resume(rows)
        else:
            first = starting.widened() if rows.dtype == FLOAT64 else starting
            first = first.with_coding(rows.coding)
            start = holding_labels(estimator._first_batch_start(first, rng), first)
            params = start(estimator._model(first), first, rng).params
        model = estimator._stepwise_model(rows, None if is_first else params, state, total)
        size = step_size and float(step_size)
        return model, take_step(model, params, state, rows, total, size, bool(starting)), batch

    model, update, rows = driver.in_enough_precision(
        attempt, batch.with_statistics(statistics), rng
    )
    if update is None:  # every value in the batch was missing
        return
    found = estimator._export(model, update.params, rows.dtype)
    found |= write_state(update.state, found, estimator._parameter_attributes)
    estimator._adopt(columns | found | estimator._record_step(update, rows, total, is_first))
    estimator._warn_of_params(update.params)


def _check_step(step_size: float | None, total_weight: float | None) -> None:
    if step_size is not None:
        check_scalar(step_size, "step_size", Real, max_val=1)
        if not step_size > 0:
            raise ValueError(f"step_size == {step_size}, must be > 0.")
    if total_weight is not None and not 1e-100 < total_weight < 1e100:
        raise ValueError(f"total_weight must be a positive number, not {total_weight}.")


def _checked_batch(
    estimator: Estimator, X: Any, sample_weight: ArrayLike | None, is_first: bool
) -> tuple[InMemory, Attributes]:
    """The batch as a dataset, and the attributes that describe its columns."""
    check_arguments(estimator)
    demands = estimator._demands(min_rows=1, is_going_on=not is_first)
    if is_first:
        batch, head = inputs.rows_to_fit(X, sample_weight, demands)
        columns = inputs.column_attributes(head)
    else:
        batch = inputs.later_rows(estimator, X, sample_weight, demands, estimator._width())
        current = np.asarray(getattr(estimator, estimator._parameter_attributes[0]))
        batch = batch if float_type(batch.X, current) == batch.dtype else batch.widened()
        known = vars(estimator)
        columns = {name: known[name] for name in known if name in inputs.COLUMN_ATTRIBUTES}
    batch = batch.directions() if estimator._fits_directions() else batch
    estimator._check(batch)
    return batch, columns


def _starting_rows(
    estimator: Estimator, state: State, batch: InMemory, is_first: bool, may_restart: bool
) -> tuple[State, InMemory | None]:
    """The state with the stream's `Opening`; and the rows from which to start, if it must now."""
    if is_first and (batch.has_known_labels or not estimator._is_start_automatic()):
        return state, batch
    if is_first:
        opening = Opening.of(batch, estimator._start_size(batch.n_features))
        return state.with_running(opening=opening), batch
    is_open = may_restart and "opening" in state.running and not batch.has_known_labels
    if not is_open or state.columns is None:
        return state.with_running(opening=None), None
    opening = Opening.restore(state.running["opening"], batch.n_features)
    opening, rows = opening.including(batch, estimator._start_size(batch.n_features), state.columns)
    return state.with_running(opening=opening), rows
