"""EM's loop for a small model, which is compiled with it so that no iteration returns to Python.

Such a model is a `by_reference` tuple, which has:

- `evaluate(params) -> Point`, whose bound is NaN wherever the general loop would have to do more,
  or raise an error. That loop then takes the whole run.
- `trace`, a table that gets `as_row(statistics)` for each iteration, so that a callback can see
  them afterwards. It has no rows if nobody is to see them.
- For the quasi-Newton method, the four methods of a `StatisticsChart`, each of which first takes
  the `chart_origins(params)`; and `has_failed(params)`, for what an M-step gave.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastem._engine.evaluation import Point
from fastem._engine.protocol import Outcome, Result, Step, Stop, replayed
from fastem._engine.quasi_newton import Located, advance, no_curvature, set_course
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable
from fastem._kernels.runtime.vectors import add_to
from fastem._typing import Array


class Climb(NamedTuple):
    params: Any
    statistics: Any  # those that gave the parameters
    bounds: Array  # the last is NaN if the run failed
    has_stopped: bool  # by its rule, and not for want of iterations


def compiled_outcome(
    climb: Callable[[Array], Climb],
    start: Any,
    convert: Callable[[Climb], tuple[Any, Any]],
    row_length: int,
    redo_step: Callable[[Array, Any], tuple[Any, Any]],
) -> Outcome | None:
    """The run that `climb(trace)` makes from the `start`; or None, if it failed.

    `convert` gives the last statistics and parameters in the general loop's types.
    `redo_step(row, before)` gives those of any iteration, from its row of the trace.
    """

    def replay() -> Iterator[Step[Any]]:
        climb(trace := np.zeros((len(bounds), row_length)))
        return replayed(start, bounds, lambda index, before: redo_step(trace[index], before))

    found = climb(np.empty((0, 0)))
    bounds = found.bounds.tolist()
    if math.isnan(bounds[-1]):
        return None
    statistics, params = convert(found)
    result = Result(params, bounds, "converged" if found.has_stopped else "max_iter")
    return Outcome(result, statistics, lambda: (bounds[-1], None), replay)


@jitable
def plain_climb(model: Any, params: Any, stop: Stop) -> Climb:
    bounds, point = np.zeros(stop.max_iter), model.evaluate(params)
    count = 0
    while True:
        has_stopped = _record(model, point, math.inf, bounds, count, stop)
        count += 1
        if has_stopped or count == stop.max_iter:
            return Climb(point.after, point.statistics, bounds[:count], has_stopped)
        point = model.evaluate(point.after)


@jitable
def quasi_newton_climb(model: Any, params: Any, stop: Stop) -> Climb:
    bounds, point = np.zeros(stop.max_iter), model.evaluate(params)
    has_stopped = _record(model, point, math.inf, bounds, 0, stop)
    if has_stopped or stop.max_iter == 1:
        return Climb(point.after, point.statistics, bounds[:1], has_stopped)
    surface, plateau_move = SmallSurface(model, model.chart_origins(point.after)), bounds[:0]
    here = surface.em_step(surface.locate(point, plateau_move), stop.tol)
    curvature, earlier, count = no_curvature(len(here.target)), math.inf, 1
    while True:
        course, point = set_course(here, curvature, stop.tol, earlier, plateau_move), here.point
        has_stopped = _record(model, point, course.remaining, bounds, count, stop)
        count += 1
        if has_stopped or count == stop.max_iter:
            return Climb(point.after, point.statistics, bounds[:count], has_stopped)
        here, plateau_move, is_top = advance(surface, here, course, curvature, stop.tol)
        if is_top:
            return Climb(point.params, point.statistics, bounds[:count], True)
        earlier = course.estimate


@jitable
def _record(
    model: Any, point: Any, remaining: float, bounds: Array, count: int, stop: Stop
) -> bool:
    """Note the bound after `count` others, and say whether to stop."""
    if count < len(model.trace):
        add_to(model.trace[count], 1.0, model.as_row(point.statistics))
    bounds[count] = bound = point.bound
    gain = bound - bounds[count - 1] if count else math.inf
    return bound != bound or stop.is_met(count + 1, bound, gain, remaining)


@by_reference
class SmallSurface(NamedTuple):
    """The `Surface` of a small model."""

    model: Any
    origins: Array

    @jitable
    def is_float32(self) -> bool:
        return False

    @jitable
    def is_too_far(self, position: Array, target: Array, after: Any) -> Array:
        return self.model.is_too_far(self.origins, position, target, after)

    @jitable
    def locate(self, point: Point, position: Array) -> Located:
        gradient = self.model.natural(self.origins, point.after)
        add_to(gradient, -1.0, self.model.natural(self.origins, point.params))
        target = self.model.flatten(self.origins, point.statistics)
        return Located(point, position, target, gradient)

    @jitable
    def attempt(self, position: Array, here: Located) -> tuple[Located, bool]:
        params = self.model.params_at(self.origins, position, here.point.after)
        if not self.model.has_failed(params):
            point = self.model.evaluate(params)
            if point.bound >= here.point.bound:
                return self.locate(point, position), True
        return here, False

    @jitable
    def em_step(self, here: Located, tol: float) -> Located:
        return self.locate(self.model.evaluate(here.point.after), here.target)
