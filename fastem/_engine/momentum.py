"""EM with momentum, for mixtures of many components.

Each small group of components has slow directions of its own, far more than L-BFGS could remember,
and momentum speeds up them all. It is that of Nesterov (1983), "A method of solving a convex
programming problem with convergence rate O(1/k²)", restarted when the bound falls as in O'Donoghue
and Candès (2015), "Adaptive restart for accelerated gradient schemes".
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from fastem._engine.evaluation import Point
from fastem._engine.quasi_newton import Located, Surface, within_reach
from fastem._policy import POLICY
from fastem._typing import Array


@dataclass
class Momentum:
    """What lasts from one surface to the next."""

    bounds: deque[float]  # the latest
    earlier: Array | None = None  # the target of the step before
    n_steps: int = 0  # since the last restart

    @classmethod
    def for_size(cls, n_components: int) -> "Momentum":
        window = max(POLICY.least_window, POLICY.window_components // n_components)
        return cls(deque(maxlen=window + 1))

    def recent_gain(self) -> float:
        is_full = len(self.bounds) == self.bounds.maxlen
        return self.bounds[-1] - self.bounds[0] if is_full else math.inf


class _Unsloped(Surface):
    """Momentum needs no gradient, which would take as long to find as the M-step."""

    def locate(self, point: Point, position: Array) -> Located:
        return Located(point, position, self.chart.target(*point[:2], point.after), position[:0])


def momentum_steps(
    surface: Surface, here: Located, momentum: Momentum, tol: float
) -> Iterator[Located]:
    """`here`, and then each better point. Once little is being gained, the steps are plain."""
    unsloped, n_plain = _Unsloped(surface.evaluate, surface.chart), 0
    while True:
        momentum.bounds.append(here.point.bound)
        remaining = math.inf
        if n_plain:  # so that the quick directions, which momentum keeps stirring, have settled
            remaining = max(momentum.recent_gain(), POLICY.plain_horizon * abs(here.em_gain()))
        yield here._replace(point=here.point._replace(remaining=remaining))
        earlier, momentum.earlier, has_risen = momentum.earlier, here.target, False
        is_slow = momentum.recent_gain() < tol and n_plain < POLICY.least_window
        n_plain, momentum.n_steps = n_plain + 1 if is_slow else 0, momentum.n_steps + 1
        if earlier is not None and not is_slow:
            kept = min(POLICY.most_momentum, momentum.n_steps / (momentum.n_steps + 3))
            extra = kept * (here.target - earlier) + POLICY.overshoot * here.em_step()
            extra = within_reach(surface, here.target, extra, here.point.after)
            here, has_risen = unsloped.attempt(here.target + extra, here)
        if not has_risen:
            here, momentum.n_steps = surface.em_step(here, tol), 0
