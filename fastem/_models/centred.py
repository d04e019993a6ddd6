"""Families that have means and variances, and other parameters beside them.

Their moments are taken about each component's own mean, as a Gaussian's are, and the rest of their
statistics are plain sums. From a few methods, such a family gets its E-step, `partial_fit`, the
quasi-Newton method and compiled runs.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastem._data.block import Block
from fastem._data.validation import check_parameter
from fastem._engine.charts import StatisticsChart
from fastem._engine.stepwise import Arrays
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, routine
from fastem._kernels.runtime.vectors import add_to
from fastem._models.family import C, ComponentFamily
from fastem._models.gaussian.chart import joined, moments_at, position_of, too_far
from fastem._models.gaussian.moments import Statistics, recentre
from fastem._policy import POLICY
from fastem._typing import Array


@by_reference
class Values(NamedTuple):
    """A family's components as routines take them. They need not have one mean each."""

    means: Array
    covariances: Array  # a stack
    factors: Array
    charges: Array
    others: Array  # (K, n): the other parameters, in any form. NaN says that an M-step failed.


@by_reference
class CentredSums(NamedTuple):
    objective: float
    counts: Array  # (K,)
    sums: Array  # (K, n)
    moments: Statistics  # with counts of their own, one for each mean

    def __add__(self, other: "CentredSums") -> "CentredSums":  # type: ignore[override]
        plain = self.objective + other.objective, self.counts + other.counts, self.sums + other.sums
        return CentredSums(*plain, self.moments.plus(other.moments))

    def scaled(self, factor: float) -> "CentredSums":
        (objective, counts, sums, (behind, means, scatter)) = self
        moments = Statistics(behind * factor, means, scatter * factor)
        return CentredSums(objective * factor, counts * factor, sums * factor, moments)

    @property
    def weight(self) -> float:
        return float(self.counts.sum())

    def arrays(self) -> Arrays:
        return {"counts": self.counts, "sums": self.sums, "moments": self.moments._asdict()}


@routine
def recentred(
    found: CentredSums, origins: Array, hidden: Array, eps: float
) -> tuple[CentredSums, bool]:
    """From first and second moments about the `origins`. The rest is as for `recentre`."""
    raw, means = found.moments, origins.copy()
    is_accurate = recentre(raw.counts, raw.means, means, raw.scatter, hidden, eps)
    moments = Statistics(raw.counts, means, raw.scatter)
    return CentredSums(found.objective, found.counts, found.sums, moments), is_accurate


class CentredFamily(ComponentFamily[C]):
    """Its `rules` are a `by_reference` tuple, with methods that compiled code can call too.

    - `hidden(moments)` is as for `recentre`.
    - `natural(values, log_weights, origins)` is as for `StatisticsChart`, in the order of `locate`.
    - `update(earlier, statistics)` is the M-step on `Values`.
    - `sums_about(kernel, rows, values, log_weights, cutoff, origins)` is as the method here, for
      rows that are `Packed`.
    """

    rules: Any
    implies_statistics = True

    @abstractmethod
    def values(self, components: C) -> Values: ...

    @abstractmethod
    def components(self, values: Values) -> C:
        """The inverse of `values`."""

    @abstractmethod
    def sums_about(
        self, components: C, log_weights: Array, cutoffs: Array, block: Block, origins: Array
    ) -> CentredSums:
        """One pass. In place of means and scatter, it gives first and second moments."""

    @abstractmethod
    def kernel(self, components: C, n_components: int) -> tuple[Any, Any]:
        """For `rules.sums_about`; and any scratch, which must be kept while that is in use."""

    def e_step(
        self, components: C, log_weights: Array, cutoffs: Array, block: Block
    ) -> CentredSums:
        def sums_about(origins: Array) -> CentredSums:
            return self.sums_about(components, log_weights, cutoffs, block, origins)

        return self.centred(sums_about, self.values(components).means, block)

    def centred(self, sums_about: Any, guess: Array, block: Block) -> CentredSums:
        """The sums are taken again if the `guess` at the means was so far off as to lose digits."""
        for _ in range(2):
            origins = guess.astype(block.dtype).astype(np.float64)
            raw, eps = sums_about(origins), float(np.finfo(block.dtype).eps)
            found, is_accurate = recentred(raw, origins, self.rules.hidden(raw.moments), eps)
            if is_accurate:
                break
            guess = found.moments.means
        return found._replace(objective=found.objective + block.row_terms).scaled(block.weight_unit)

    def chart(self, model: Any, params: Any, total_weight: float) -> "CentredChart":
        return CentredChart(model, self.values(params.components).means, float(total_weight))

    def restore(self, components: C, n_components: int, arrays: Arrays) -> CentredSums:
        def checked(array: Any, shape: tuple[int, ...]) -> Array:
            return check_parameter(array, "running_statistics_", shape)

        like = self.values(components)
        shapes = like.means.shape[:1], like.means.shape, like.covariances.shape
        moments = map(checked, map(arrays["moments"].__getitem__, Statistics._fields), shapes)
        counts = checked(arrays["counts"], (n_components,))
        sums = checked(arrays["sums"], like.others.shape)
        return CentredSums(0.0, counts, sums, Statistics(*moments))


# The chart. A position has the counts, the sums, and then the moments as a Gaussian's has them.


@jitable
def as_position(counts: Array, sums: Array, of_moments: Array, divisor: float) -> Array:
    """The first two are divided, and `of_moments` is taken as it is."""
    head = joined(counts, sums, np.zeros((0, 0, 0)), divisor)
    found = np.zeros(len(head) + len(of_moments))
    add_to(found[: len(head)], 1.0, head)
    add_to(found[len(head) :], 1.0, of_moments)
    return found


@routine
def locate(origins: Array, statistics: CentredSums, weight: float) -> Array:
    """For statistics of this total weight."""
    of_moments = position_of(origins, statistics.moments, weight)
    return as_position(statistics.counts, statistics.sums, of_moments, weight)


@routine
def statistics_at(origins: Array, position: Array, like: Values, weight: float) -> CentredSums:
    """The inverse of `locate`."""
    size, width = like.others.shape
    counts, sums = np.zeros(size), np.zeros((size, width))
    add_to(counts, weight, position)
    for k in range(size):
        add_to(sums[k], weight, position[size + k * width :])
    moments = moments_at(origins, position[size * (1 + width) :], like.covariances.shape, weight)
    return CentredSums(0.0, counts, sums, moments)


@routine
def beyond_reach(origins: Array, position: Array, target: Array, after: Values) -> Array:
    """`Chart.is_too_far`. Any sum might be a count, so none may come much nearer to zero."""
    split, found = len(after.others) + after.others.size, np.zeros(len(position), np.bool_)
    for i in range(split):
        found[i] = (position[i] - POLICY.least_kept * target[i]) * target[i] <= 0
    of_moments = too_far(origins, position[split:], target[split:], after.covariances)
    for i in range(len(of_moments)):
        found[split + i] = of_moments[i]
    return found


@dataclass(frozen=True)
class CentredChart(StatisticsChart[Any]):
    model: Any
    origins: Array
    total_weight: float

    def flatten(self, statistics: CentredSums) -> Array:
        return locate(self.origins, statistics, self.total_weight)

    def natural(self, params: Any) -> Array:
        family = self.model.family
        values = family.values(params.components)
        return family.rules.natural(values, params.log_weights, self.origins)

    def params_at(self, position: Array, near: Any) -> Any:
        like = self.model.family.values(near.components)
        found = statistics_at(self.origins, position, like, self.total_weight)
        return self.model.m_step(near, found)

    def is_too_far(self, position: Array, target: Array, after: Any) -> Array:
        values = self.model.family.values(after.components)
        return beyond_reach(self.origins, position, target, values)
