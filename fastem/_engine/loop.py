"""The one EM loop, and what it asks of a model and its data."""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, TypeVar

import numpy as np
from tqdm.auto import tqdm

from fastem._kernels.runtime.threads import fitting

Params = TypeVar("Params")
StopReason = Literal["converged", "max_iter", "callback", "interrupted"]


class Data(Protocol):
    """Weighted rows, which a model sees one block at a time."""

    @property
    def total_weight(self) -> float: ...


def add_up(data: Any, function: Callable[[Any], Any]) -> Any:
    """The one reduction. Data either has `blocks()`, or knows how to `add_up` over them itself."""
    if hasattr(data, "add_up"):
        return data.add_up(function)
    return functools.reduce(operator.add, map(function, data.blocks()))


class Model(Protocol[Params]):
    """Four functions of parameters, which they must not change in place.

    The bound is `statistics.objective − penalty(params)`. The parameters may be anything, and
    include those of q if the E-step is variational.
    """

    def initialize(self, data: Any, rng: np.random.RandomState) -> Params:
        """Starting parameters."""

    def e_step(self, params: Params, block: Any) -> Any:
        """Statistics that support `+`, and whose `objective` is the block's share of the bound."""

    def m_step(self, params: Params, statistics: Any) -> Params:
        """Parameters that are no worse, though not necessarily the best."""

    def penalty(self, params: Params) -> float:
        """0 for maximum likelihood, −log prior for MAP, KL(q(θ) ‖ prior) for variational Bayes."""
        return 0.0


@dataclass(frozen=True)
class Step(Generic[Params]):
    """One finished iteration. The bound is that of `before`, per unit of weight."""

    before: Params
    statistics: Any
    after: Params
    bound: float
    gain: float  # over the iteration before; infinite for the first at each temperature
    iteration: int  # from 1
    temperature: float


@dataclass(frozen=True)
class Result(Generic[Params]):
    """A finished fit: `params`, each iteration's `bounds`, the last `bound`, and `converged`."""

    params: Params
    bounds: list[float]  # per unit of weight, at the start of each iteration
    stop_reason: StopReason

    @property
    def bound(self) -> float:
        return self.bounds[-1] if self.bounds else -math.inf

    @property
    def converged(self) -> bool:
        return self.stop_reason == "converged"


class NaNError(FloatingPointError, ValueError):
    """The bound, or the final parameters, turned NaN."""


@dataclass(frozen=True)
class Loop:
    """When to stop iterating, and what to do meanwhile."""

    max_iter: int
    has_converged: Callable[[Step[Any]], bool]
    progress_interval: int = 0  # iterations between updates of the progress bar; 0 for no bar
    callback: Callable[[Step[Any]], Any] | None = None  # returns True to stop
    temperatures: Sequence[float] = ()  # an iteration at each, before `max_iter` at 1
    undoes_falls: bool = False  # for inexact steps: end at the last one that raised the bound

    def climb(
        self,
        model: Model[Params],
        data: Data,
        params: Params,
        bound: float = -math.inf,
    ) -> Result[Params]:
        """Iterate from `params`. Give the `bound` of the iteration before to resume a fit."""
        bounds: list[float] = []
        schedule = itertools.chain(self.temperatures, itertools.repeat(1.0, int(self.max_iter)))
        last_temperature, last_statistics, last_params = 1.0, None, params
        with fitting(), self._progress_bar() as bar:
            for iteration, temperature in enumerate(schedule, 1):
                if temperature != last_temperature:  # the bounds cannot be compared
                    bound, last_temperature = -math.inf, temperature
                heat = {} if temperature == 1 else {"temperature": temperature}
                try:
                    statistics = add_up(data, functools.partial(model.e_step, params, **heat))
                except ValueError as error:  # many functions refuse NaN, but cannot say whose it is
                    if has_nan(params):
                        raise _blame(params, last_statistics, math.nan, iteration) from error
                    raise
                objective = float(statistics.objective)
                bounds.append((objective - float(model.penalty(params))) / data.total_weight)
                if math.isnan(bounds[-1]):
                    raise _blame(params, last_statistics, objective, iteration)
                if self.undoes_falls and bounds[-1] < bound:
                    return Result(last_params, bounds[:-1], "converged")
                after, gain = model.m_step(params, statistics), bounds[-1] - bound
                step = Step(params, statistics, after, bounds[-1], gain, iteration, temperature)
                last_params, last_statistics = params, statistics
                params, bound = after, step.bound
                if bar is not None:
                    bar.set_postfix(bound=f"{bound:.6g}", refresh=False)
                    bar.update()
                if self.callback and self.callback(step):
                    return Result(params, bounds, "callback")
                if iteration > len(self.temperatures) and self.has_converged(step):
                    return Result(params, bounds, "converged")
        return Result(params, bounds, "max_iter")

    def fit(
        self, model: Model[Params], data: Data, n_init: int, rng: np.random.RandomState
    ) -> Result[Params]:
        """The best of `n_init` restarts."""
        with fitting():
            results: list[Result[Params]] = []
            for _ in range(n_init):
                results.append(self.climb(model, data, model.initialize(data, rng)))
                if results[-1].stop_reason == "callback":
                    break
            return max(results, key=lambda result: result.bound)

    def _progress_bar(self) -> contextlib.AbstractContextManager[Any]:
        if not self.progress_interval:  # even a disabled bar starts a thread
            return contextlib.nullcontext()
        return tqdm(
            total=len(self.temperatures) + self.max_iter, desc="EM", miniters=self.progress_interval
        )


def gain_below(tol: float) -> Callable[[Step[Any]], bool]:
    """Stop when an iteration changes the bound by less than `tol`."""
    return lambda step: abs(step.gain) < tol


def _blame(params: Any, last_statistics: Any, objective: float, iteration: int) -> NaNError:
    if has_nan(params) and has_nan(last_statistics):
        return NaNError(f"The bound is NaN, because e_step gave NaN in iteration {iteration - 1}.")
    if has_nan(params):
        source = f"m_step in iteration {iteration - 1}" if iteration > 1 else "the start"
        return NaNError(f"The bound is NaN, because {source} gave parameters with NaN in them.")
    source = "e_step" if math.isnan(objective) else "penalty"
    return NaNError(f"The bound is NaN, because {source} gave NaN in iteration {iteration}.")


def has_nan(params: Any) -> bool:
    return any(np.any(numbers != numbers) for numbers in numbers_in(params))


def numbers_in(value: Any, depth: int = 6) -> Iterator[Any]:
    """The numbers and arrays inside containers and objects, down to a depth that ends cycles."""
    if isinstance(value, int | float | np.number | np.ndarray):
        yield value
        return
    if isinstance(value, Mapping | tuple | list):
        parts = value.values() if isinstance(value, Mapping) else value
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        parts = () if callable(value) else getattr(value, "__dict__", {}).values()
    for part in parts if depth else ():
        yield from numbers_in(part, depth - 1)
