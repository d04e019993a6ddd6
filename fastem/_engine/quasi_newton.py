"""L-BFGS whose first guess at the inverse Hessian is the EM step.

This is a limited-memory form of QN2 in Jamshidian and Jennrich (1997), "Acceleration of the EM
algorithm by using quasi-Newton methods". The rules for plateaus and for stopping are fastem's own.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastem._data.dataset import Dataset
from fastem._engine.charts import Chart
from fastem._engine.evaluation import Evaluator, Finished, Point
from fastem._engine.plain import ROUNDING, em_step
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, routine
from fastem._kernels.runtime.vectors import add_to, dot, integers, plus
from fastem._policy import POLICY
from fastem._typing import FLOAT32, Array


@by_reference
class Located(NamedTuple):
    """A point in a chart."""

    point: Point
    position: Array
    target: Array  # the position of `point.after`
    gradient: Array

    @jitable
    def em_step(self) -> Array:
        return plus(self.target, -1.0, self.position)

    @jitable
    def em_gain(self) -> float:
        """About what the plain step will gain."""
        return dot(self.gradient, self.em_step())


@dataclass
class Surface:
    """The bound of some rows, as a function of the position in a chart.

    The functions below need only its methods, which a compiled model has too.
    """

    evaluate: Evaluator
    chart: Chart[Any]

    def is_too_far(self, position: Array, target: Array, after: Any) -> Array:
        return self.chart.is_too_far(position, target, after)

    def is_float32(self) -> bool:
        return isinstance(self.evaluate.blocks, Dataset) and self.evaluate.blocks.dtype == FLOAT32

    def locate(self, point: Point, position: Array) -> Located:
        return Located(point, position, *self.chart.read(*point[:2], point.after))

    def attempt(self, position: Array, here: Located) -> tuple[Located, bool]:
        """The point there, if it exists and is no lower than `here`; and whether it is so."""
        point = self._visit(position, here, here.point.bound)
        return (self.locate(point, position), True) if point else (here, False)

    def _visit(self, position: Array, here: Located, least: float) -> Point | None:
        make = functools.partial(self.chart.params_at, position, here.point.after)
        return self.evaluate.attempt(make, least)

    def em_step(self, here: Located, tol: float) -> Located:
        return self.locate(em_step(self.evaluate, here.point, tol), here.target)


@by_reference
class Curvature(NamedTuple):
    """The latest moves, each with the fall that it made in the gradient and in the EM step."""

    triples: Array  # (moves, 3, the length of a position), which is used as a ring
    n_learned: Array  # one number

    @jitable
    def forget(self) -> None:
        self.n_learned[0] = 0

    @jitable
    def learn(self, before: Located, after: Located) -> bool:
        """Say whether the bound curved down along this move. Only such moves are remembered."""
        move = plus(after.position, -1.0, before.position)
        change = plus(before.gradient, -1.0, after.gradient)
        is_concave = dot(move, change) > 0
        if is_concave:
            _remember(self, (move, change, plus(before.em_step(), -1.0, after.em_step())))
        return is_concave


@jitable
def no_curvature(length: int) -> Curvature:
    n_moves = min(POLICY.remembered_moves, max(1, POLICY.remembered_numbers // (3 * length)))
    return Curvature(np.zeros((n_moves, 3, length)), integers(1))


@routine
def _remember(curvature: Curvature, triple: tuple[Array, Array, Array]) -> None:
    triples, n_learned = curvature.triples, curvature.n_learned
    for part in range(3):
        values, out = triple[part], triples[n_learned[0] % len(triples), part]
        for i in range(len(out)):
            out[i] = values[i]
    n_learned[0] += 1


@routine
def _direction(curvature: Curvature, gradient: Array, em_step: Array) -> Array:
    """The two loops of L-BFGS."""
    triples, newest = curvature.triples, curvature.n_learned[0] - 1
    n_moves = min(newest + 1, len(triples))
    slope, found, lengths = gradient.copy(), em_step.copy(), np.zeros((n_moves, 2))
    stretch = 1.0
    for age in range(n_moves):
        own = triples[(newest - age) % len(triples)]
        lengths[age, 0] = dot(own[0], own[1])
        lengths[age, 1] = dot(own[0], slope) / lengths[age, 0]
        add_to(slope, -lengths[age, 1], own[1])
        add_to(found, -lengths[age, 1], own[2])
        if age == 0:
            stretch = lengths[0, 0] / max(dot(own[1], own[2]), 1e-300)
    for i in range(len(found)):
        found[i] *= min(max(stretch, 1.0), float(POLICY.most_stretch))
    for age in range(n_moves - 1, -1, -1):
        own = triples[(newest - age) % len(triples)]
        add_to(found, lengths[age, 1] - dot(own[1], found) / lengths[age, 0], own[0])
    return found if dot(found, gradient) > 0 else em_step


class Course(NamedTuple):
    """Where to go from a point."""

    extra: Array  # beyond the EM step
    estimate: float  # of what is left to gain
    remaining: float  # the same, but one that a fit may stop on


@jitable
def set_course(
    here: Located, curvature: Curvature, tol: float, earlier: float, plateau_move: Array
) -> Course:
    """`earlier` is the last course's estimate. Off a plateau, `plateau_move` is empty."""
    step = here.em_step()
    direction, em_gain = _direction(curvature, here.gradient, step), abs(dot(here.gradient, step))
    if len(plateau_move):  # keep going, and faster
        direction, estimate = plus(direction, float(POLICY.plateau_growth), plateau_move), math.inf
    else:
        # While the bound is concave, no later plain step gains more than the next one will.
        estimate = max(POLICY.plain_horizon * em_gain, dot(direction, here.gradient))
    # A plateau's edge shows only to a move that is made once all quick gains have been had.
    remaining = max(estimate, earlier)
    if POLICY.still_horizon * em_gain < tol or em_gain <= ROUNDING * abs(here.point.bound):
        remaining = 0.0
    return Course(plus(direction, -1.0, step), estimate, remaining)


@jitable
def advance(
    surface: Any, here: Located, course: Course, curvature: Curvature, tol: float
) -> tuple[Located, Array, bool]:
    """The next point; the move there, if it was on a plateau; and whether `here` was the top."""
    found, has_leapt = leap(surface, here, course.extra)
    if not has_leapt:
        curvature.forget()
        found = surface.em_step(here, tol)
    gain = found.point.bound - here.point.bound
    # In float32, the last gains are lost in the bound's rounding.
    horizon = 1.0 if surface.is_float32() else float(POLICY.plain_horizon)
    is_top = gain <= 0 and max(-gain, horizon * here.em_gain()) < tol
    # A plain step can fall if a floor is added to variances. It then says nothing of curvature.
    if gain > 0 and not curvature.learn(here, found):
        return found, plus(found.position, -1.0, here.position), is_top
    return found, here.position[:0], is_top


def quasi_newton_steps(
    surface: Surface, here: Located, curvature: Curvature, tol: float
) -> Iterator[Located]:
    """`here`, and then each better point. Each says how much seems to remain."""
    earlier, plateau_move, is_top = math.inf, np.empty(0), False
    while not is_top:
        course = set_course(here, curvature, tol, earlier, plateau_move)
        yield here._replace(point=here.point._replace(remaining=course.remaining))
        here, plateau_move, is_top = advance(surface, here, course, curvature, tol)
        earlier = course.estimate
    raise Finished("converged")


@jitable
def leap(surface: Any, here: Located, extra: Array) -> tuple[Located, bool]:
    """A point `extra` beyond the EM step, or a part of that way; and whether the bound rose."""
    extra, fraction = within_reach(surface, here.target, extra, here.point.after), 1.0
    for _ in range(2 if extra.any() else 0):
        found, has_risen = surface.attempt(plus(here.target, fraction, extra), here)
        if has_risen:
            return found, True
        fraction = POLICY.retry_fraction
    return here, False


@jitable
def within_reach(surface: Any, target: Array, extra: Array, after: Any) -> Array:
    """`extra`, with those entries shortened that would lead too far from `target`."""
    extra = extra.copy()
    for turn in range(POLICY.most_halvings):
        is_far = surface.is_too_far(plus(target, 1.0, extra), target, after)
        if not _shorten(extra, is_far, 0.5 if turn + 1 < POLICY.most_halvings else 0.0):
            break
    return extra


@routine
def _shorten(extra: Array, is_far: Array, fraction: float) -> bool:
    """Say whether any entry was too far."""
    was_any = False
    for i in range(len(extra)):
        if is_far[i]:
            extra[i], was_any = extra[i] * fraction if fraction else 0.0, True
    return was_any
