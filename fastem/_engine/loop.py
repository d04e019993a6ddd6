"""The one EM iteration, when to stop repeating it, and what a falling bound means."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from fastem._engine.protocol import Blocks, Fittable, Params, Result, Step
from fastem._errors import NaNError, warn
from fastem._kernels.runtime.threads import fitting
from fastem._typing import DType


class FallingBoundWarning(RuntimeWarning):
    """An iteration lowered the bound, which a right E-step and M-step never do."""


def usual_fall_tol(dtype: DType) -> float:
    """The most that rounding could lower the bound of rows in this dtype, as `Loop.fall_tol`."""
    return 1e-5 if dtype == np.float32 else 1e-9


@dataclass(frozen=True)
class Loop:
    """When to stop iterating, and what to do meanwhile."""

    max_iter: int
    tol: float = 0.0  # stop when the bound, per unit of weight, changes by less than this
    _: KW_ONLY
    has_converged: Callable[[Step[Any]], bool] | None = None  # a rule in place of `tol`
    progress_interval: int = 0  # iterations between updates of the progress bar; 0 for no bar
    callback: Callable[[Step[Any]], Any] | None = None  # returns True to stop
    temperatures: Sequence[float] = ()  # an iteration at each, before `max_iter` at 1
    # A fall of more than this, relative to 1 + the bound's size, gets a warning. That is for steps
    # that users wrote. Our own may fall a little by design, since they add a floor to variances.
    fall_tol: float = math.inf
    undoes_falls: bool = False  # for inexact steps: end at the last one that raised the bound

    def run(
        self, model: Fittable[Params], blocks: Blocks, params: Params, bound: float = -math.inf
    ) -> Result[Params]:
        """Iterate from `params`. Give the `bound` of the iteration before to resume a fit."""
        bounds: list[float] = []
        schedule = itertools.chain(self.temperatures, itertools.repeat(1.0, int(self.max_iter)))
        last: Step[Params] | None = None
        has_warned = False
        with fitting(), self._progress_bar() as bar:
            for iteration, temperature in enumerate(schedule, 1):
                if temperature != (last.temperature if last else 1):
                    bound = -math.inf  # bounds at two temperatures cannot be compared
                statistics, found = _evaluate(model, blocks, params, temperature, last)
                if self.undoes_falls and found < bound:
                    return Result(last.before if last else params, bounds, "converged")
                if found - bound < -self.fall_tol * (1 + abs(bound)) and not has_warned:
                    has_warned = True
                    _warn_of_fall(bound - found, iteration - 1)
                after = model.m_step(params, statistics)
                last = Step(params, statistics, after, found, found - bound, iteration, temperature)
                params, bound = after, found
                bounds.append(bound)
                if bar is not None:
                    bar.set_postfix(bound=f"{bound:.6g}", refresh=False)
                    bar.update()
                if self.callback and self.callback(last):
                    return Result(params, bounds, "callback")
                if iteration > len(self.temperatures) and self.is_done(last):
                    return Result(params, bounds, "converged")
        return Result(params, bounds, "max_iter")

    def is_done(self, step: Step[Any]) -> bool:
        return self.has_converged(step) if self.has_converged else abs(step.gain) < self.tol

    def _progress_bar(self) -> contextlib.AbstractContextManager[Any]:
        if not self.progress_interval:  # even a disabled bar starts a thread
            return contextlib.nullcontext()
        total = len(self.temperatures) + self.max_iter
        return tqdm(total=total, desc="EM", miniters=self.progress_interval)


def _evaluate(
    model: Fittable[Params],
    blocks: Blocks,
    params: Params,
    temperature: float,
    last: Step[Params] | None,
) -> tuple[Any, float]:
    """The E-step over all blocks, and the bound per unit of weight."""
    heat = {} if temperature == 1 else {"temperature": temperature}
    try:
        statistics = blocks.reduce(functools.partial(model.e_step, params, **heat))
    except ValueError as error:  # many functions refuse NaN, but cannot say where it came from
        if has_nan(params):
            raise _blame(params, last, math.nan) from error
        raise
    objective = float(statistics.objective)
    bound = (objective - float(model.penalty(params))) / blocks.total_weight
    if math.isnan(bound):
        raise _blame(params, last, objective)
    return statistics, bound


def _warn_of_fall(fall: float, iteration: int) -> None:
    warn(
        f"The bound fell by {fall:.3g} after the m_step of iteration {iteration}. Either that step "
        "made it worse, or e_step's objective is not the one that m_step improves.",
        FallingBoundWarning,
    )


def _blame(params: Any, last: Step[Any] | None, objective: float) -> NaNError:
    """The error for a bound of NaN, which names the step where NaN first appeared."""
    n_done = last.iteration if last else 0
    if not has_nan(params):
        source = "e_step" if math.isnan(objective) else "penalty"
        return NaNError(f"The bound is NaN, because {source} gave NaN in iteration {n_done + 1}.")
    if last and has_nan(last.statistics):
        return NaNError(f"The bound is NaN, because e_step gave NaN in iteration {n_done}.")
    source = f"m_step in iteration {n_done}" if last else "the start"
    return NaNError(f"The bound is NaN, because {source} gave parameters with NaN in them.")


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
