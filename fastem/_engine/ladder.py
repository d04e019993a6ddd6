"""Fitting a large table on samples, so that few passes over all of it are needed.

Samples that grow fourfold are each fitted to their own sampling error. The nearest source is Neal
and Hinton (1998), "A view of the EM algorithm that justifies incremental, sparse, and other
variants". The largest is then fitted again after each whole pass, with its statistics corrected by
how they differed from the whole's. That is fastem's own. The last rung is all the rows: in float32,
where a pass takes half as long, and with shortlists if the components are many. A rung only ever
proposes a point: it is kept if it raises the bound of all the rows, in a whole and exact pass.
"""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Self

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.thinning import thinned
from fastem._engine.charts import StatisticsChart
from fastem._engine.evaluation import INVALID, Evaluator, Finished, Point
from fastem._engine.momentum import Momentum, momentum_steps
from fastem._engine.plain import squarem_steps
from fastem._engine.protocol import Blocks, Fittable
from fastem._engine.quasi_newton import (
    Curvature,
    Located,
    Surface,
    leap,
    quasi_newton_steps,
    within_reach,
)
from fastem._policy import POLICY
from fastem._typing import Array, T


@dataclass(frozen=True)
class Ladder:
    data: Dataset
    sizes: list[int]  # of the samples, falling
    n_parameters: int
    is_corrected: bool  # whether the largest is to stand in for all the rows
    is_narrowed: bool  # whether all the rows are to be fitted in float32
    is_shortlisted: bool  # and whether with shortlists

    @classmethod
    def of(cls, model: Fittable[Any], data: Dataset, params: Any) -> Self | None:
        """None if no rung would help."""
        n_parameters = model.count_parameters(params)
        least = max(POLICY.least_sample_rows, POLICY.rows_per_parameter * n_parameters)
        enough = max(least, POLICY.corrected_rows_per_parameter * n_parameters)
        size = data.n_weighted // POLICY.ladder_ratio
        # The largest sample is passed over many times, so it is halved if that leaves enough.
        size = min(size, max(size // 2, enough))
        if not isinstance(data, InMemory):  # a reading is so dear that any correction pays
            size, enough = min(size, POLICY.chunked_sample_cells // data.n_features), least
        if not (_is_large(data) and model.takes_samples):
            return None
        is_shortlisted = _takes_shortlists(model, data, params)
        if (chart := model.chart(params, data.total_weight)) is None:
            return cls(data, [], n_parameters, False, False, True) if is_shortlisted else None
        is_corrected, sizes = size >= enough and isinstance(chart, StatisticsChart), []
        while size >= least:
            sizes.append(size)
            size //= POLICY.ladder_ratio
        is_narrowed = isinstance(data, InMemory) and _narrowed(model, data, params) is not data
        return cls(data, sizes, n_parameters, is_corrected, is_narrowed, is_shortlisted)

    @property
    def spares_passes(self) -> bool:
        """Whether so few passes should be left to the whole that packing it would not pay."""
        is_helped = self.is_corrected or self.is_narrowed or self.is_shortlisted
        return is_helped and not self.data.has_missing

    def steps(
        self, whole: Surface, first: Located, curvature: Curvature, tol: float
    ) -> Generator[Located, None, Located]:
        """Yield the points after `first` while the rungs help, and return the next one."""
        model, proposal, largest = whole.evaluate.model, first, None
        if self.is_shortlisted and not self.sizes:
            return (yield from _checked_steps(whole, self.data, first, curvature, tol))
        nats = self.n_parameters * model.nat(first.point.after)
        with contextlib.suppress(*INVALID):  # a sample may be singular where the whole is not
            for sample in self._samples(model, first.point.after):
                noise = POLICY.sample_tol * nats / sample.n_rows
                rung = _Rung(sample, whole, curvature, max(tol, noise))
                proposal = next(rung.ends(proposal, POLICY.sample_steps), proposal)
                largest = rung.surface
        has_risen = False
        if proposal is not first:
            here, has_risen = whole.attempt(proposal.target, first)
        if not has_risen:
            curvature.forget()
            here = whole.em_step(first, tol)
        if largest is not None and self.is_corrected:
            here = yield from _corrected_steps(whole, largest, here, curvature, tol)
        has_rung = self.is_narrowed or self.is_shortlisted
        if has_rung and POLICY.plain_horizon * here.em_gain() > tol:
            yield here
            here = yield from _checked_steps(whole, self.data, here, curvature, tol)
        return here

    def chartless_steps(
        self, whole: Evaluator, point: Point, tol: float
    ) -> Generator[Point, None, Point]:
        """Shortlists for a model that takes SQUAREM. It returns the last point that it yielded."""

        def climb(last: Point) -> Iterator[Point]:
            assert isinstance(self.data, InMemory)
            evaluate = Evaluator(whole.model, whole.model.shortlisted(self.data, last.after))
            return squarem_steps(evaluate, evaluate(last.after), tol)

        with contextlib.suppress(*INVALID):
            for end in _renewed_ends(climb, point, lambda each: each.remaining < tol):
                found = whole.attempt(lambda: end.after, point.bound + tol)  # noqa: B023
                if found is None:
                    break
                yield (point := found)
                if end.remaining < tol:
                    break
        return point

    def _samples(self, model: Fittable[Any], params: Any) -> list[InMemory]:
        """The smallest comes first. Each is drawn from the next, so the source is read once."""
        dtype, found = _narrowed(model, self.data, params).dtype, list[InMemory]()
        rarity = functools.partial(model.rarity, params, dtype=dtype)
        for size in self.sizes:
            found.append(thinned(found[-1] if found else self.data, size, rarity))
        return found[::-1]


def _narrowed(model: Fittable[Any], data: Dataset, params: Any) -> Dataset:
    return data.narrowed() if model.suits_float32(params) else data


def _is_large(data: Dataset) -> bool:
    return data.n_weighted >= POLICY.ladder_ratio * POLICY.least_sample_rows


def _takes_shortlists(model: Fittable[Any], data: Dataset, params: Any) -> bool:
    """They need rows that can be sorted."""
    is_many = model.count_components(params) >= POLICY.least_shortlisted_components
    return is_many and isinstance(data, InMemory) and _is_large(data)


@dataclass
class _Rung:
    rows: Dataset
    whole: Surface
    curvature: Curvature
    tol: float
    surface: Surface | None = None  # that of the rows, as they were last arranged

    def ends(self, here: Located, n_steps: int) -> Iterator[Located]:
        """Climb from the point that follows `here`, and yield one after about every `n_steps`."""
        model, params = self.whole.evaluate.model, here.point.after
        self.rows = _narrowed(model, self.rows, params)
        if _takes_shortlists(model, self.rows, params):
            climb = functools.partial(
                self._listed_climb, Momentum.for_size(model.count_components(params))
            )
            yield from _renewed_ends(climb, here, lambda end: end.point.remaining < self.tol)
            return
        steps = _climb(
            *self._onto(model.arrange(self.rows, params), here), self.curvature, self.tol
        )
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


def _renewed_ends(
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


def _checked_steps(
    whole: Surface, rows: Dataset, here: Located, curvature: Curvature, tol: float
) -> Generator[Located, None, Located]:
    """The last rung. Yield the points after `here` that all the rows accept; return the next."""
    with contextlib.suppress(*INVALID):
        for end in _Rung(rows, whole, curvature, tol).ends(here, POLICY.float32_steps):
            before, (here, has_risen) = here, whole.attempt(end.target, here)
            if not has_risen:
                break
            remaining = max(end.point.remaining, POLICY.plain_horizon * abs(here.em_gain()))
            yield here._replace(point=here.point._replace(remaining=remaining))
            model, gain = whole.evaluate.model, here.point.bound - before.point.bound
            if _takes_shortlists(model, rows, here.point.after):
                if gain <= tol:
                    break
            elif not model.suits_float32(here.point.after):
                break
    return whole.em_step(here, tol)


def _climb(surface: Surface, here: Located, curvature: Curvature, tol: float) -> Iterator[Located]:
    with contextlib.suppress(Finished):
        for each in quasi_newton_steps(surface, here, curvature, tol):
            yield each
            if each.point.remaining < tol:
                return


@dataclass
class _Corrected(Surface):
    """A sample, plus fixed statistics. Its bound gains η · `difference`, so EM still raises it."""

    chart: StatisticsChart[Any]
    difference: Array

    def locate(self, point: Point, position: Array) -> Located:
        own, natural = self.chart.flatten(point.statistics), self.chart.natural(point.params)
        target = own + within_reach(self, own, self.difference, point.after)
        after = self.chart.params_at(target, point.after)
        point = point._replace(bound=point.bound + natural @ self.difference, after=after)
        return Located(point, position, target, self.chart.natural(after) - natural)

    def attempt(self, position: Array, here: Located) -> tuple[Located, bool]:
        point = self._visit(position, here, -math.inf)
        found = point and self.locate(point, position)
        return (found, True) if found and found.point.bound >= here.point.bound else (here, False)


def _corrected_steps(
    whole: Surface, sample: Surface, here: Located, curvature: Curvature, tol: float
) -> Generator[Located, None, Located]:
    """Where the bound is nearly flat, the sample's curvature misleads, and this soon gives up."""
    n_letdowns = 0
    while n_letdowns < POLICY.most_letdowns:
        try:
            end, hoped = _propose(sample, here, curvature, tol / 2)
        except INVALID:
            break
        remaining = max(hoped, abs(here.em_gain()), end.point.remaining)
        yield here._replace(point=here.point._replace(remaining=remaining))

        found, has_risen = leap(whole, here, end.target - here.target)
        if not has_risen:
            return whole.em_step(here, tol)
        n_letdowns += found.point.bound - here.point.bound < POLICY.retry_fraction * hoped
        curvature.learn(here, found)
        here = found
    return here


def _propose(
    sample: Surface, here: Located, curvature: Curvature, tol: float
) -> tuple[Located, float]:
    """Where the sample leads once it is corrected to agree with the whole `here`; and its gain."""
    chart, own = sample.chart, sample.evaluate(here.point.params)
    assert isinstance(chart, StatisticsChart)
    surface = _Corrected(sample.evaluate, chart, here.target - chart.flatten(own.statistics))
    start = surface.locate(own, here.position)
    for end in itertools.islice(_climb(surface, start, curvature, tol), POLICY.corrected_steps):
        hoped = end.point.bound - start.point.bound
        is_near_enough = hoped > tol and end.point.remaining < hoped
        if is_near_enough or hoped > POLICY.corrected_reach * here.em_gain():
            break
    return end, hoped
