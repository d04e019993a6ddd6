"""What every estimator does: arguments and rows go in, the engine runs, and attributes come out."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from fastem._data.block import KNOWN
from fastem._data.coding import Coder, Coding
from fastem._data.dataset import Dataset
from fastem._data.opening import open_source
from fastem._data.statistics import ColumnStatistics
from fastem._engine import driver
from fastem._engine.driver import Fit, Interrupted, Plan
from fastem._engine.loop import Loop
from fastem._engine.protocol import Start, given
from fastem._engine.stepwise import State, Stepwise, Update
from fastem._estimators import inputs
from fastem._estimators.migrations import FORMAT, migrated
from fastem._estimators.randomness import seeded
from fastem._estimators.scoring import by_chunk, checked_table, weighted_total
from fastem._estimators.sklearn_private import check_arguments
from fastem._estimators.state import STATE_ATTRIBUTES, read_state, write_state
from fastem._estimators.summary import Summary, summarise
from fastem._models.lloyd import is_fitted_in_place
from fastem._starts.known import holding_labels
from fastem._typing import Array, DType, Seed

Attributes = dict[str, Any]
Callback = Callable[[Any], Any] | None


class Estimator(BaseEstimator):
    """The one `fit`. A subclass writes the methods under "For subclasses"."""

    random_state: Seed

    # The attributes that `_params` reads. The first is the one that shows that a model is fitted.
    _parameter_attributes: ClassVar[tuple[str, ...]]
    _other_attributes: ClassVar[tuple[str, ...]]  # that `_export` and `_record` give

    @property
    def _takes_missing(self) -> bool:
        return False

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        callback: Callback = None,
    ) -> Self:
        """Fit the model to the rows of X. The arguments are as for `GaussianMixture.fit`."""
        return self._fit_to(*self._training_data(X, sample_weight, callback), callback)

    def _fit_to(self, data: Dataset, columns: Attributes, callback: Callback = None) -> Self:
        """`fit`, for `data` that has passed `_check`. `columns` are its columns' attributes."""
        with seeded(self.random_state) as rng:
            plan = self._plan(data, columns, callback, rng)
            fit = self._carry_out(plan, data, rng)
        try:
            self._adopt(columns | self._describe(fit))
        except KeyboardInterrupt as interrupt:  # k-means may still be labelling the rows
            kept = plan.present(replace(fit, is_final=False))
            raise Interrupted(fit.result, [], kept) from interrupt
        self._warn_of_params(fit.result.params)
        self._warn_of_fit(fit)
        return self

    def _plan(
        self, data: Dataset, columns: Attributes, callback: Callback, rng: np.random.RandomState
    ) -> Plan[Any]:
        if self._is_warm():
            starts = [given(self._resume(data))]
        else:
            starts = [holding_labels(start, data) for start in self._starts(data, rng)]

        def present(fit: Fit[Any]) -> "Estimator":
            return copy.copy(self)._adopt(columns | self._describe(fit))

        bound = self._bound_so_far(data)
        return Plan(self._model, starts, self._loop(data), bound, present, callback)

    def summary(self, X: Any = None, sample_weight: ArrayLike | None = None) -> Summary:
        """What a paper would report, as a table to print or to show in a notebook.

        The likelihood and criteria are those of a converged fit's last iteration; or, if X is
        given, those of its rows.
        """
        self._check_is_fitted()
        return summarise(self, self._facts(X, sample_weight), self._profile())

    # For subclasses

    def _check(self, data: Dataset) -> None:
        """Refuse arguments that do not suit this data, before any kernel runs."""

    def _model(self, data: Dataset) -> Stepwise[Any]:
        raise NotImplementedError

    def _starts(self, data: Dataset, rng: np.random.RandomState) -> Sequence[Start]:
        raise NotImplementedError

    def _loop(self, data: Dataset) -> Loop:
        raise NotImplementedError

    def _export(self, model: Any, params: Any, dtype: DType) -> Attributes:
        """The attributes that hold these parameters."""
        raise NotImplementedError

    def _params(self) -> Any:
        """The reverse of `_export`. It checks the attributes, which users may have assigned."""
        raise NotImplementedError

    def _resume(self, data: Dataset) -> Any:
        """`_params`, for a fit that goes on from them on this data."""
        raise NotImplementedError

    def _record(self, fit: Fit[Any]) -> Attributes:
        """The attributes that say how a fit went."""
        raise NotImplementedError

    def _facts(self, X: Any, sample_weight: ArrayLike | None) -> Attributes:
        """The head of `summary`: numbers and text under their titles."""
        raise NotImplementedError

    def _profile(self) -> dict[str, Array]:
        """Its table: arrays of shape (K,) or (K, D), such as "weights" and "means"."""
        raise NotImplementedError

    # For the few subclasses that differ

    _always_float64: ClassVar[bool] = False
    _keeps_scale: ClassVar[bool] = True  # False if `partial_fit` has no floor or prior to follow it

    def _min_rows(self) -> int:
        return 1

    def _fits_directions(self) -> bool:
        """Whether each row stands for itself over its length."""
        return False

    def _coder(self, is_going_on: bool) -> Coder | None:
        """How categories become numbers, if it takes any. One that is going on keeps its codes."""
        return None

    def _coding(self) -> Coding | None:
        """The kinds and categories of the columns that it was fitted to, if it has a `_coder`."""
        return None

    def _n_labels(self) -> int:
        """How many components known labels may name."""
        return 0

    def _is_warm(self) -> bool:
        return False

    def _bound_so_far(self, data: Dataset) -> float:
        return -math.inf

    def _carry_out(self, plan: Plan[Any], data: Dataset, rng: np.random.RandomState) -> Fit[Any]:
        return driver.fit(plan, data, rng)

    def _warn_of_params(self, params: Any) -> None: ...

    def _warn_of_fit(self, fit: Fit[Any]) -> None: ...

    def _width(self) -> int:
        """The number of features that the current parameters are for."""
        return np.shape(getattr(self, self._parameter_attributes[0]))[-1]

    # For subclasses whose `partial_fit` calls `stepping.learn_from_batch`

    # False where a small step would be lost in float32's rounding of a variance.
    _steps_in_float32: ClassVar[bool] = False

    def _has_partial_fit(self) -> bool:
        return False

    def _record_step(
        self, update: Update, batch: Dataset, total: float, is_first: bool
    ) -> Attributes:
        """`_record` for one step. It is called last, when nothing can fail any more."""
        raise NotImplementedError

    def _first_batch_start(self, batch: Dataset, rng: np.random.RandomState) -> Start:
        return self._starts(batch, rng)[0]

    def _is_start_automatic(self) -> bool:
        """Whether it comes from the rows alone, and not from values that the user gave."""
        return True

    def _start_size(self, n_features: int) -> int:
        """The least number of distinct rows that a start needs."""
        raise NotImplementedError

    def _stepwise_model(
        self, batch: Dataset, params: Any, state: State, total: float
    ) -> Stepwise[Any]:
        """`params` are None for the first batch."""
        return self._model(batch)

    def _feature_moments(self) -> tuple[Array, Array] | None:
        """Each feature's mean and variance under a model that was made by hand."""
        return None

    def _state_before(self, batch: Dataset) -> State:
        """What the attributes remember of the rows that came before this batch."""
        return read_state(vars(self), batch.n_features)

    # Rows in

    def _training_data(
        self, X: Any, sample_weight: ArrayLike | None, callback: Callback, labels: Any = None
    ) -> tuple[Dataset, Attributes]:
        """Check the arguments and the data, and change nothing: the fit may yet fail."""
        check_arguments(self)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of one fitted model, not {callback!r}.")
        data: Dataset
        demands = self._demands(self._min_rows(), self._is_warm())
        n_labels = self._count_labels(labels)
        if (source := open_source(X, sample_weight)) is None:
            data, head = inputs.rows_to_fit(X, sample_weight, demands)
            data = inputs.with_labels(data, labels, n_labels)
            if self._fits_directions():
                is_in_place = is_fitted_in_place(data, self._start_size(data.n_features))
                data = data.directions(may_copy=not is_in_place)
        else:
            source = source.with_extra(KNOWN, labels)
            data, head = inputs.chunks_to_fit(source, demands, self._fits_directions(), n_labels)
        columns = inputs.column_attributes(head)
        if self._is_warm() and columns.keys() & vars(self).keys() - {"n_features_in_"}:
            inputs.check_names(self, head)
        self._check(data)
        return data.widened() if self._always_float64 else data, columns

    def _demands(self, min_rows: int, is_going_on: bool = False) -> inputs.Demands:
        name, coder = type(self).__name__, self._coder(is_going_on)
        return inputs.Demands(name, self._takes_missing, min_rows, coder)

    def _count_labels(self, labels: Any) -> int:
        if labels is None:
            return 0
        if not self._n_labels():
            raise ValueError(f"{type(self).__name__} has no one component for a label to name.")
        if not hasattr(labels, "shape") and np.ndim(labels) == 0:
            raise ValueError(f"labels must have an entry for each row, and not be {labels!r}.")
        return self._n_labels()

    def _check_is_fitted(self) -> None:
        if not hasattr(self, self._parameter_attributes[0]):  # the general check is slow
            check_is_fitted(self, self._parameter_attributes[0])

    _checked_table, _by_chunk, _weighted_total = checked_table, by_chunk, weighted_total

    # Attributes out

    @classmethod
    def _attribute_names(cls) -> tuple[str, ...]:
        """All that a fit may set. These are what `save` writes."""
        return (
            *cls._parameter_attributes,
            *cls._other_attributes,
            *inputs.COLUMN_ATTRIBUTES,
            *STATE_ATTRIBUTES,
        )

    def _describe(self, fit: Fit[Any]) -> Attributes:
        """Every attribute of a fit, but for those of the columns."""
        found, data = self._export(fit.model, fit.result.params, fit.dtype), fit.data
        state = State(data.n_weighted, data.total_weight, self._kept_statistics(data))
        if self._has_partial_fit() and fit.statistics and fit.model.needs_fit_statistics:
            state = state.with_running(recent=fit.statistics, average=fit.statistics)
        return found | write_state(state, found, self._parameter_attributes) | self._record(fit)

    def _kept_statistics(self, data: Dataset) -> ColumnStatistics:
        """As much of the columns' statistics as a later `partial_fit` needs."""
        return data.statistics if self._keeps_scale else replace(data.statistics, estimate=None)

    def _adopt(self, attributes: Attributes) -> Self:
        """Set these attributes, and drop those of any earlier fit."""
        for name in self._attribute_names():
            self.__dict__.pop(name, None)
        self.__dict__.update(attributes)
        return self

    def __getstate__(self) -> Attributes:
        return super().__getstate__() | {"_format": FORMAT}

    def __setstate__(self, state: Attributes) -> None:
        state = dict(state)
        saved_format = state.pop("_format", 1)
        super().__setstate__(migrated(state, saved_format))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._takes_missing
        return tags
