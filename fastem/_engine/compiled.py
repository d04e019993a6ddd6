"""EM's loop for a small model, which is compiled with it so that no iteration returns to Python.

Such a model has `evaluate(params) -> Point`, whose bound is NaN wherever the general loop would
have to do more, or raise an error. That loop then takes the whole run. The model may
`note` each iteration's statistics, for a callback to see afterwards.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastem._engine.protocol import Stop
from fastem._engine.quasi_newton import advance, no_curvature, set_course
from fastem._kernels.runtime.routines import jitable
from fastem._typing import Array


class Climb(NamedTuple):
    params: Any
    statistics: Any  # those that gave the parameters
    bounds: Array  # the last is NaN if the run failed
    has_stopped: bool  # by its rule, and not for want of iterations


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
    """The model's `surface(params)` has the methods of a `Surface`."""
    bounds, point = np.zeros(stop.max_iter), model.evaluate(params)
    has_stopped = _record(model, point, math.inf, bounds, 0, stop)
    if has_stopped or stop.max_iter == 1:
        return Climb(point.after, point.statistics, bounds[:1], has_stopped)
    surface, plateau_move = model.surface(point.after), bounds[:0]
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
    model.note(count, point.statistics)
    bounds[count] = bound = point.bound
    gain = bound - bounds[count - 1] if count else math.inf
    return bound != bound or stop.is_met(count + 1, bound, gain, remaining)
