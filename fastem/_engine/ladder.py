"""Fitting a large table on samples, so that few passes over all of it are needed.

Samples that grow fourfold are each fitted to their own sampling error. The nearest source is Neal
and Hinton (1998), "A view of the EM algorithm that justifies incremental, sparse, and other
variants". The largest is then fitted again after each whole pass, with its statistics corrected by
how they differed from the whole's. That is fastem's own. Samples only ever propose a point: it is
kept if it raises the bound of all the rows.
"""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, Self

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.thinning import thinned
from fastem._engine.charts import StatisticsChart
from fastem._engine.evaluation import INVALID, Evaluator, Finished, Point
from fastem._engine.protocol import Fittable
from fastem._engine.quasi_newton import (
    Curvature,
    Located,
    Surface,
    leap,
    quasi_newton_steps,
    within_reach,
)
from fastem._policy import POLICY
from fastem._typing import Array


@dataclass(frozen=True)
class Ladder:
    data: Dataset
    sizes: list[int]  # of the samples, falling
    n_parameters: int
    is_corrected: bool  # whether the largest is to stand in for all the rows

    @classmethod
    def of(cls, model: Fittable[Any], data: Dataset, params: Any) -> Self | None:
        """None if samples would not help."""
        n_parameters = model.count_parameters(params)
        least = max(POLICY.least_sample_rows, POLICY.rows_per_parameter * n_parameters)
        enough = max(least, POLICY.corrected_rows_per_parameter * n_parameters)
        size = data.n_weighted // POLICY.ladder_ratio
        # The largest sample is passed over many times, so it is halved if that leaves enough.
        size = min(size, max(size // 2, enough))
        if not isinstance(data, InMemory):  # a reading is so dear that any correction pays
            size, enough = min(size, POLICY.chunked_sample_cells // data.n_features), least
        if size < least or not model.takes_samples:
            return None
        if (chart := model.chart(params, data.total_weight)) is None:
            return None
        sizes = [size]
        while sizes[-1] // POLICY.ladder_ratio >= least:
            sizes.append(sizes[-1] // POLICY.ladder_ratio)
        return cls(data, sizes, n_parameters, size >= enough and isinstance(chart, StatisticsChart))

    def steps(
        self, whole: Surface, first: Located, curvature: Curvature, tol: float
    ) -> Generator[Located, None, Located]:
        """Yield the points after `first` while samples help, and return the next one."""
        model, proposal, largest = whole.evaluate.model, first, None
        nats = self.n_parameters * model.nat(first.point.after)
        with contextlib.suppress(*INVALID):  # a sample may be singular where the whole is not
            for sample in self._samples(model, first.point.after):
                blocks = model.arrange(sample, proposal.point.after)
                largest = Surface(Evaluator(model, blocks), whole.chart)
                start = largest.locate(largest.evaluate(proposal.point.after), proposal.target)
                noise = POLICY.sample_tol * nats / sample.n_rows
                steps = _climb(largest, start, curvature, max(tol, noise))
                proposal = deque(itertools.islice(steps, POLICY.sample_steps), maxlen=1).pop()
        here = None
        if proposal is not first:
            here = whole.attempt(proposal.target, first.point.after, first.point.bound)
        if here is None:
            curvature.triples.clear()
            here = whole.em_step(first, tol)
        if largest is None or not self.is_corrected:
            return here
        return (yield from _corrected_steps(whole, largest, here, curvature, tol))

    def _samples(self, model: Fittable[Any], params: Any) -> list[InMemory]:
        """The smallest comes first. Each is drawn from the next, so the source is read once."""
        rarity = functools.partial(model.rarity, params, dtype=self.data.dtype)
        found = [thinned(self.data, self.sizes[0], rarity)]
        for size in self.sizes[1:]:
            found.append(thinned(found[-1], size, rarity))
        return found[::-1]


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
        target = own + within_reach(self.chart, own, self.difference, point.after)
        after = self.chart.params_at(target, point.after)
        point = point._replace(bound=point.bound + natural @ self.difference, after=after)
        return Located(point, position, target, self.chart.natural(after) - natural)

    def attempt(self, position: Array, near: Any, least: float) -> Located | None:
        found = super().attempt(position, near, -math.inf)
        return found if found and found.point.bound >= least else None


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
        remaining = max(hoped, abs(here.em_gain), end.point.remaining)
        yield here._replace(point=here.point._replace(remaining=remaining))

        found = leap(whole, here, end.target - here.target)
        if found is None:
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
        if is_near_enough or hoped > POLICY.corrected_reach * here.em_gain:
            break
    return end, hoped
