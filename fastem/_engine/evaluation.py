"""One E-step and one M-step at some parameters, whether those are sure to be valid or not."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastem._engine.nested import has_nan
from fastem._engine.protocol import Blocks, Fittable, Step, StopReason
from fastem._errors import NaNError, NeedsFloat64
from fastem._kernels.runtime.references import by_reference

# How a model may say that it was handed parameters or statistics that make no sense.
INVALID = ArithmeticError, AssertionError, NeedsFloat64, RuntimeError, ValueError, Warning


@by_reference
class Point(NamedTuple):
    """Parameters, with what EM finds there."""

    params: Any
    statistics: Any
    bound: float  # per unit of weight
    after: Any  # the M-step's result
    remaining: float = math.inf  # an estimate of what more steps would gain


class Finished(Exception):
    """No step from the last point raises the bound."""

    def __init__(self, stop_reason: StopReason) -> None:
        self.stop_reason = stop_reason


@dataclass
class Evaluator:
    model: Fittable[Any]
    blocks: Blocks
    last: Step[Any] | None = None  # only so that an error can say where NaN came from

    def __call__(self, params: Any, temperature: float = 1) -> Point:
        statistics, bound = self._e_step(params, temperature)
        return Point(params, statistics, bound, self.model.m_step(params, statistics))

    def attempt(self, make_params: Callable[[], Any], least: float) -> Point | None:
        """None if the parameters are invalid, or their bound is under `least`."""
        try:
            with np.errstate(all="ignore"):
                params = make_params()
                statistics, bound = self._e_step(params, 1)
                if not least <= bound < math.inf:
                    return None
                return Point(params, statistics, bound, self.model.m_step(params, statistics))
        except INVALID:
            return None

    def _e_step(self, params: Any, temperature: float) -> tuple[Any, float]:
        heat = {} if temperature == 1 else {"temperature": temperature}
        try:
            statistics = self.blocks.reduce(functools.partial(self.model.e_step, params, **heat))
        except ValueError as error:  # many functions refuse NaN, but cannot say where it came from
            if has_nan(params):
                raise _blame(params, self.last, math.nan) from error
            raise
        objective = float(statistics.objective)
        bound = (objective - float(self.model.penalty(params))) / self.blocks.total_weight
        if math.isnan(bound):
            raise _blame(params, self.last, objective)
        return statistics, bound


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
