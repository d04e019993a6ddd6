"""L-BFGS whose first guess at the inverse Hessian is the EM step.

This is a limited-memory form of QN2 in Jamshidian and Jennrich (1997), "Acceleration of the EM
algorithm by using quasi-Newton methods". The rules for plateaus and for stopping are fastem's own.
"""

import functools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtrs

from fastem._data.dataset import Dataset
from fastem._engine.charts import Chart
from fastem._engine.evaluation import Evaluator, Finished, Point
from fastem._engine.plain import ROUNDING, em_step
from fastem._policy import POLICY
from fastem._typing import FLOAT32, Array


class Located(NamedTuple):
    """A point in a chart."""

    point: Point
    position: Array
    target: Array  # the position of `point.after`
    gradient: Array

    @property
    def em_step(self) -> Array:
        return self.target - self.position

    @property
    def em_gain(self) -> float:
        """About what the plain step will gain."""
        return float(self.gradient @ self.em_step)


@dataclass
class Surface:
    """The bound of some rows, as a function of the position in a chart."""

    evaluate: Evaluator
    chart: Chart[Any]

    @property
    def is_float32(self) -> bool:
        return isinstance(self.evaluate.blocks, Dataset) and self.evaluate.blocks.dtype == FLOAT32

    def locate(self, point: Point, position: Array) -> Located:
        return Located(point, position, *self.chart.read(*point[:2], point.after))

    def attempt(self, position: Array, near: Any, least: float) -> Located | None:
        """None if there are no parameters there, or their bound is under `least`."""
        make = functools.partial(self.chart.params_at, position, near)
        point = self.evaluate.attempt(make, least)
        return point and self.locate(point, position)

    def em_step(self, here: Located, tol: float) -> Located:
        return self.locate(em_step(self.evaluate, here.point, tol), here.target)


@dataclass
class Curvature:
    """The latest moves, each with the fall that it made in the gradient and in the EM step."""

    triples: deque[Array] = field(default_factory=lambda: deque(maxlen=POLICY.remembered_moves))

    def learn(self, before: Located, after: Located) -> bool:
        """Say whether the bound curved down along this move. Only such moves are remembered."""
        move, change = after.position - before.position, before.gradient - after.gradient
        if is_concave := bool(move @ change > 0):
            self.triples.append(np.array([move, change, before.em_step - after.em_step]))
        if len(self.triples) > max(1, POLICY.remembered_numbers // (3 * len(move))):
            self.triples.popleft()
        return is_concave

    def direction(self, here: Located) -> Array:
        """The two loops of L-BFGS, each as a triangular solve."""
        if not self.triples:
            return here.em_step
        moves, changes, em_changes = np.array(self.triples).swapaxes(0, 1)
        products = moves @ changes.T
        first = dtrtrs(products, moves @ here.gradient)[0]
        stretch = float(products[-1, -1]) / max(float(changes[-1] @ em_changes[-1]), 1e-300)
        found = min(max(stretch, 1), POLICY.most_stretch) * (here.em_step - first @ em_changes)
        second = dtrtrs(products, products.diagonal() * first - changes @ found, trans=1)[0]
        found += second @ moves
        return found if found @ here.gradient > 0 else here.em_step


def quasi_newton_steps(
    surface: Surface, here: Located, curvature: Curvature, tol: float
) -> Iterator[Located]:
    """`here`, and then each better point. Each says how much seems to remain."""
    earlier, plateau_move = math.inf, None
    while True:
        direction = curvature.direction(here)
        em_gain = abs(here.em_gain)
        if plateau_move is None:
            # While the bound is concave, no later plain step gains more than the next one will.
            estimate = max(POLICY.plain_horizon * em_gain, float(direction @ here.gradient))
        else:  # keep going, and faster
            direction, estimate = direction + POLICY.plateau_growth * plateau_move, math.inf
        # A plateau's edge shows only to a move that is made once all quick gains have been had.
        remaining, earlier = max(estimate, earlier), estimate
        if POLICY.still_horizon * em_gain < tol or em_gain <= ROUNDING * abs(here.point.bound):
            remaining = 0.0
        yield here._replace(point=here.point._replace(remaining=remaining))

        found = leap(surface, here, direction - here.em_step)
        if found is None:
            curvature.triples.clear()
            found = surface.em_step(here, tol)
        gain, plateau_move = found.point.bound - here.point.bound, None
        # In float32, the last gains are lost in the bound's rounding.
        horizon = 1 if surface.is_float32 else POLICY.plain_horizon
        if gain <= 0 and max(-gain, horizon * here.em_gain) < tol:
            raise Finished("converged")
        # A plain step can fall if a floor is added to variances. It then says nothing of curvature.
        if gain > 0 and not curvature.learn(here, found):
            plateau_move = found.position - here.position
        here = found


def leap(surface: Surface, here: Located, extra: Array) -> Located | None:
    """A point `extra` beyond the EM step, or a part of that way, if it raises the bound."""
    extra = within_reach(surface.chart, here.target, extra, here.point.after)
    for fraction in (1, POLICY.retry_fraction) if extra.any() else ():
        position = here.target + fraction * extra
        if found := surface.attempt(position, here.point.after, here.point.bound):
            return found
    return None


def within_reach(chart: Chart[Any], target: Array, extra: Array, after: Any) -> Array:
    """`extra`, with those entries shortened that would lead too far from `target`."""
    for _ in range(POLICY.most_halvings):
        is_far = chart.is_too_far(target + extra, target, after)
        if not is_far.any():
            return extra
        extra = np.where(is_far, extra / 2, extra)
    return np.where(is_far, 0, extra)
