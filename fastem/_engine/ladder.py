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
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, Self

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.thinning import thinned
from fastem._engine.charts import StatisticsChart
from fastem._engine.evaluation import INVALID, Evaluator, Point
from fastem._engine.plain import squarem_steps
from fastem._engine.protocol import Fittable
from fastem._engine.quasi_newton import Curvature, Located, Surface, leap, within_reach
from fastem._engine.rungs import (
    Rung,
    checked_steps,
    is_large,
    narrowed_for,
    quasi_newton_to,
    renewed_ends,
    takes_shortlists,
)
from fastem._policy import POLICY
from fastem._typing import Array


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
        if not (is_large(data) and model.takes_samples):
            return None
        is_shortlisted = takes_shortlists(model, data, params)
        if (chart := model.chart(params, data.total_weight)) is None:
            return cls(data, [], n_parameters, False, False, True) if is_shortlisted else None
        is_corrected, sizes = size >= enough and isinstance(chart, StatisticsChart), []
        while size >= least:
            sizes.append(size)
            size //= POLICY.ladder_ratio
        is_narrowed = isinstance(data, InMemory) and narrowed_for(model, data, params) is not data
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
            return (yield from checked_steps(whole, self.data, first, curvature, tol))
        nats = self.n_parameters * model.nat(first.point.after)
        with contextlib.suppress(*INVALID):  # a sample may be singular where the whole is not
            for sample in self._samples(model, first.point.after):
                noise = POLICY.sample_tol * nats / sample.n_rows
                rung = Rung(sample, whole, curvature, max(tol, noise))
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
            here = yield from checked_steps(whole, self.data, here, curvature, tol)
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
            for end in renewed_ends(climb, point, lambda each: each.remaining < tol):
                found = whole.attempt(lambda: end.after, point.bound + tol)  # noqa: B023
                if found is None:
                    break
                yield (point := found)
                if end.remaining < tol:
                    break
        return point

    def _samples(self, model: Fittable[Any], params: Any) -> list[InMemory]:
        """The smallest comes first. Each is drawn from the next, so the source is read once."""
        dtype, found = narrowed_for(model, self.data, params).dtype, list[InMemory]()
        rarity = functools.partial(model.rarity, params, dtype=dtype)
        for size in self.sizes:
            found.append(thinned(found[-1] if found else self.data, size, rarity))
        return found[::-1]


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
        # A rare statistic may be too far out to correct, and then the sample hopes for too little.
        hoped = max(hoped, here.em_gain() / 2)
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
    for end in itertools.islice(
        quasi_newton_to(surface, start, curvature, tol), POLICY.corrected_steps
    ):
        hoped = end.point.bound - start.point.bound
        is_near_enough = hoped > tol and end.point.remaining < hoped
        if is_near_enough or hoped > POLICY.corrected_reach * here.em_gain():
            break
    return end, hoped
