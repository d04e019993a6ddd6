"""Climbing on one rung of the ladder: some rows, perhaps in float32, perhaps with shortlists."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._engine.evaluation import INVALID, Evaluator, Finished
from fastem._engine.momentum import Momentum, momentum_steps
from fastem._engine.protocol import Blocks, Fittable
from fastem._engine.quasi_newton import Curvature, Located, Surface, quasi_newton_steps
from fastem._policy import POLICY
from fastem._typing import T


def narrowed_for(model: Fittable[Any], data: Dataset, params: Any) -> Dataset:
    return data.narrowed() if model.suits_float32(params) else data


def is_large(data: Dataset) -> bool:
    return data.n_weighted >= POLICY.ladder_ratio * POLICY.least_sample_rows


def takes_shortlists(model: Fittable[Any], data: Dataset, params: Any) -> bool:
    """They need rows that can be sorted, all as one."""
    is_many = model.count_components(params) >= POLICY.least_shortlisted_components
    return is_many and isinstance(data, InMemory) and is_large(data) and not data.has_known_labels


@dataclass
class Rung:
    rows: Dataset
    whole: Surface
    curvature: Curvature
    tol: float
    surface: Surface | None = None  # that of the rows, as they were last arranged

    def ends(self, here: Located, n_steps: int) -> Iterator[Located]:
        """Climb from the point that follows `here`, and yield one after about every `n_steps`."""
        model, params = self.whole.evaluate.model, here.point.after
        self.rows = narrowed_for(model, self.rows, params)
        if takes_shortlists(model, self.rows, params):
            momentum = Momentum.for_size(model.count_components(params))
            climb = functools.partial(self._listed_climb, momentum)
            yield from renewed_ends(climb, here, lambda end: end.point.remaining < self.tol)
            return
        surface, start = self._onto(model.arrange(self.rows, params), here)
        steps = quasi_newton_to(surface, start, self.curvature, self.tol)
        while last := deque(itertools.islice(steps, n_steps), maxlen=1):
            yield last.pop()

    def _listed_climb(self, momentum: Momentum, here: Located) -> Iterator[Located]:
        assert isinstance(self.rows, InMemory)
        self.rows, self.surface = self.rows.unlisted(), None  # one packed copy at a time
        self.rows = self.whole.evaluate.model.shortlisted(self.rows, here.point.after)
        return momentum_steps(*self._onto(self.rows, here), momentum, self.tol)

    def _onto(self, blocks: Blocks, here: Located) -> tuple[Surface, Located]:
        evaluate = Evaluator(self.whole.evaluate.model, blocks)
        self.surface = Surface(evaluate, self.whole.chart)
        return self.surface, self.surface.locate(evaluate(here.point.after), here.target)


def renewed_ends(
    climb: Callable[[T], Iterator[T]], end: T, has_converged: Callable[[T], bool]
) -> Iterator[T]:
    """Each `climb` makes new shortlists. Yield the ends of those that converge, or are longest."""
    n_steps = POLICY.first_listed_steps
    while True:
        steps = climb(end)
        for _ in range(n_steps):
            if has_converged(end := next(steps)):
                break
        del steps  # with the rows that it holds
        if has_converged(end) or n_steps == POLICY.most_listed_steps:
            yield end
        n_steps = min(2 * n_steps, POLICY.most_listed_steps)


def checked_steps(
    whole: Surface, rows: Dataset, here: Located, curvature: Curvature, tol: float
) -> Generator[Located, None, Located]:
    """The last rung. Yield the points after `here` that all the rows accept; return the next."""
    with contextlib.suppress(*INVALID):
        for end in Rung(rows, whole, curvature, tol).ends(here, POLICY.float32_steps):
            before, (here, has_risen) = here, whole.attempt(end.target, here)
            if not has_risen:
                break
            remaining = max(end.point.remaining, POLICY.plain_horizon * abs(here.em_gain()))
            yield here._replace(point=here.point._replace(remaining=remaining))
            model, gain = whole.evaluate.model, here.point.bound - before.point.bound
            if takes_shortlists(model, rows, here.point.after):
                if gain <= tol:
                    break
            elif not model.suits_float32(here.point.after):
                break
    return whole.em_step(here, tol)


def quasi_newton_to(
    surface: Surface, here: Located, curvature: Curvature, tol: float
) -> Iterator[Located]:
    """The steps until less than `tol` remains."""
    with contextlib.suppress(Finished):
        for each in quasi_newton_steps(surface, here, curvature, tol):
            yield each
            if each.point.remaining < tol:
                return
