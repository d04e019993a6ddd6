"""Stepwise EM, behind every `partial_fit`: the M-step gets a running mean of batches' statistics.

Cappé and Moulines (2009), "On-line expectation-maximization algorithm for latent data models". A
step size that goes by rows, however they are cut into batches, is fastem's own.
"""

import functools
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from fastem._data.dataset import Dataset
from fastem._data.statistics import ColumnStatistics
from fastem._engine.protocol import Fittable
from fastem._policy import POLICY
from fastem._typing import Array, Params

Arrays = dict[str, Any]  # statistics as plain data, which can be saved


class Stepwise(Fittable[Params]):
    """A model whose statistics also have a `weight`, `scaled(factor)` and `arrays()`."""

    # Whether the parameters come from a second, slower average, as in Polyak and Juditsky (1992).
    is_averaged = False
    # False if statistics are in coordinates that each M-step changes, and so cannot be kept.
    keeps_statistics = True
    # True if statistics do not depend on the parameters, so that none need ever be forgotten.
    adds_exactly = False

    @property
    def implies_statistics(self) -> bool:
        """Whether the M-step can be inverted."""
        return True

    @property
    def needs_fit_statistics(self) -> bool:
        """Whether to go on from a fit's own statistics, since implied ones would differ."""
        return not self.implies_statistics

    @abstractmethod
    def implied_statistics(self, params: Params) -> Any:
        """Statistics whose M-step gives these parameters."""

    @abstractmethod
    def least_memory(self, params: Params, statistics: Any) -> float:
        """How many rows the running statistics must remember for this model to stay sound."""

    def restore(self, params: Params, arrays: Arrays) -> Any:
        """The inverse of the statistics' `arrays()`. It checks them, as they come from a file."""
        raise NotImplementedError


def surviving_memory(weights: Array, n_dimensions: int = 1) -> float:
    """Rows enough that the smallest component, unless it is all but dead, does not collapse."""
    smallest = max(weights.min() / weights.sum(), POLICY.dead_fraction / len(weights))
    return POLICY.surviving_rows * n_dimensions / smallest


@dataclass(frozen=True)
class State:
    """All that is remembered of the rows so far, besides the parameters."""

    n_rows: int = 0
    weight: float = 0.0
    columns: ColumnStatistics | None = None
    # The "recent" running statistics and their "average", if they led to the current parameters;
    # and the "opening" of the stream, while that is still too short to have given a sure start.
    running: dict[str, Arrays] = field(default_factory=dict)

    def including(self, batch: Dataset, columns: ColumnStatistics) -> Self:
        columns = columns if self.columns is None else self.columns + columns
        n_rows, weight = self.n_rows + batch.n_weighted, self.weight + batch.total_weight
        return replace(self, n_rows=n_rows, weight=weight, columns=columns)

    def with_running(self, **statistics: Any) -> Self:
        """Any that are None are dropped."""
        found = self.running | {key: each and each.arrays() for key, each in statistics.items()}
        return replace(self, running={key: each for key, each in found.items() if each})


class Update(NamedTuple):
    params: Any
    state: State
    bound: float  # of the batch before the step, per unit of weight


def take_step(
    model: Stepwise[Params],
    params: Params,
    state: State,
    batch: Dataset,
    total_weight: float,
    step_size: float | None,
    is_new: bool,
) -> Update | None:
    """One E-step on the batch and one M-step; or None, if the batch has no values in it.

    `state` already counts the batch. If a start has just given the `params`, then `is_new`. The
    M-step sees the statistics as if they came from rows of `total_weight`, which matters only
    against a prior.

    The E-step follows statistics with a short memory, which leave a poor start quickly. An averaged
    model reports the parameters of their average, which is steadier.
    """

    def blend(old: Any, new: Any, fraction: float) -> Any:
        kept = old.scaled((1 - fraction) * total_weight / old.weight)
        return kept + new.scaled(fraction * total_weight / new.weight)

    is_kept = model.keeps_statistics and (model.adds_exactly or not is_new)
    if is_kept and "recent" in state.running:
        recent = model.restore(params, state.running["recent"])
        average = model.restore(params, state.running["average"]) if model.is_averaged else recent
        if not model.adds_exactly:
            params = model.m_step(params, recent.scaled(total_weight / recent.weight))
    else:
        recent = average = model.implied_statistics(params) if model.implies_statistics else None
    new = model.arrange(batch, params, is_once=True).reduce(functools.partial(model.e_step, params))
    if new is None:
        return None
    bound = new.objective / batch.total_weight - model.penalty(params) / total_weight

    fraction_of_all = batch.total_weight / state.weight
    step = step_size
    if not step and model.adds_exactly:
        # A model that was made by hand has seen no rows, so it counts for as much as the batch.
        step = fraction_of_all if is_new or fraction_of_all < 1 else 0.5
    elif not step:
        least_memory = max(model.least_memory(params, average or new), POLICY.least_memory)
        if batch.has_known_labels and not is_new:
            # An empty component asks for a long memory, but known labels must be able to fill it.
            least_memory = min(least_memory, state.n_rows)
        step = _default_step(fraction_of_all, state.n_rows, least_memory, model.is_averaged)
    if recent is None:
        if step_size != 1 and not is_new:
            raise ValueError(
                "This model has no running statistics, since its attributes were assigned or its "
                "fit kept none. Refit it with warm_start=True, or give one large batch with "
                "step_size=1."
            )
        recent = average = new
    recent = blend(recent, new, step)
    if model.is_averaged and not step_size:
        average = blend(average, recent, 1 - max(0, 1 - fraction_of_all) ** POLICY.averaging_power)
    else:
        average = recent
    kept = recent if model.keeps_statistics else None
    state = state.with_running(recent=kept, average=average if model.is_averaged else None)
    return Update(model.m_step(params, average), state, bound)


def _default_step(
    fraction_of_all: float, n_rows: int, least_memory: float, is_averaged: bool
) -> float:
    """The batch's weight in statistics whose memory starts at `least_memory` rows, and grows."""
    power = POLICY.averaged_memory_power if is_averaged else POLICY.memory_power
    memory = least_memory * max(1, n_rows / least_memory) ** power
    return min(1, fraction_of_all * n_rows / memory)
