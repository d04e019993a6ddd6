"""Latent classes: within one, the columns are independent categories, counts or Gaussians.

Lazarsfeld and Henry (1968), "Latent Structure Analysis"; Goodman (1974), "Exploratory latent
structure analysis using both identifiable and unidentifiable models". A missing value drops out of
its row's product, so each column has counts of its own.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from fastem._data.block import Block
from fastem._data.coding import CATEGORICAL, GAUSSIAN, POISSON, Coding
from fastem._data.dataset import Dataset
from fastem._data.few_rows import Packed
from fastem._data.views import pieces
from fastem._engine.protocol import Outcome, Stop
from fastem._kernels.micro.columns import (
    WIDTH,
    ColumnSums,
    ColumnTables,
    add_columns,
    score_columns,
)
from fastem._kernels.micro.stages import Accumulator, RawSums, Scorer, flush_nothing
from fastem._kernels.passes.mixture import mixture_closure, mixture_pass
from fastem._kernels.runtime.closures import run_closure
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, routine
from fastem._kernels.runtime.scratch import Room
from fastem._kernels.runtime.vectors import add_to, aligned_zeros, sum_of
from fastem._models.centred import CentredFamily, CentredSums, Values, as_position
from fastem._models.family import Components
from fastem._models.gaussian.blocks import divided
from fastem._models.gaussian.chart import coefficients
from fastem._models.gaussian.floor import Floor, floored
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.gaussian.moments import Statistics
from fastem._models.gaussian.taper import Limits, charges
from fastem._models.mixture import responsibilities_in_parts
from fastem._models.small_centred import run_centred
from fastem._models.weights import LEAST_COUNT
from fastem._policy import POLICY
from fastem._typing import Array

_HALF_LOG_2PI = math.log(2 * math.pi) / 2


@by_reference
class Columns(NamedTuple):
    """Where each column's parameters lie in `Values`.

    `others` has each category's log probability, and then −λ and log λ for each count. Those are
    the coefficients of the `sums`. Gaussian column j has the means and blocks from j K.
    """

    categorical: Array  # as in `ColumnTables`
    numeric: Array  # the Gaussian columns, and then the counts
    n_categories: int
    n_gaussian: int

    @staticmethod
    def of(coding: Coding) -> "Columns":
        chosen, gaussian = coding.places(CATEGORICAL), coding.places(GAUSSIAN)
        sizes = np.array([len(coding.columns[j].categories) for j in chosen], np.intp)
        categorical = np.column_stack([chosen, sizes.cumsum() - sizes, sizes])
        numeric = np.concatenate([gaussian, coding.places(POISSON)])
        return Columns(categorical, numeric, int(sizes.sum()), len(gaussian))

    @routine
    def tables(self, values: Values, log_weights: Array) -> ColumnTables:
        size, others = len(log_weights), values.others
        logs = aligned_zeros((self.n_categories + 1, -(-size // WIDTH) * WIDTH))
        terms = np.zeros((size, len(self.numeric), 4))
        for k in range(size):
            for i in range(self.n_categories):
                logs[i, k] = others[k, i]
            for j in range(self.n_gaussian):
                root = values.factors[j * size + k, 0, 0]
                terms[k, j, 0], terms[k, j, 3] = values.means[j * size + k, 0], -root * root / 2
                terms[k, j, 1] = math.log(root) - _HALF_LOG_2PI - values.charges[j * size + k]
            for j in range(self.n_gaussian, len(self.numeric)):
                at = self.n_categories + 2 * (j - self.n_gaussian)
                terms[k, j, 1], terms[k, j, 2] = others[k, at], others[k, at + 1]
        return ColumnTables(log_weights, self.categorical, logs, self.numeric, terms)

    @routine
    def by_class(self, origins: Array, size: int) -> Array:
        """The origins as the pass takes them. Those of counts are zero."""
        found = np.zeros((size, len(self.numeric)))
        for i in range(len(origins)):
            found[i % size, i // size] = origins[i, 0]
        return found

    @routine
    def collect(self, objective: float, raw: ColumnSums) -> CentredSums:
        size, n_counted = len(raw.counts), len(self.numeric) - self.n_gaussian
        sums, n_means = np.zeros((size, self.n_categories + 2 * n_counted)), self.n_gaussian * size
        moments = Statistics(np.zeros(n_means), np.zeros((n_means, 1)), np.zeros((n_means, 1, 1)))
        for k in range(size):
            for i in range(self.n_categories):
                sums[k, i] = raw.frequencies[i, k]
            for j in range(self.n_gaussian):
                own, at = raw.powers[k, j], j * size + k
                moments.counts[at], moments.means[at, 0] = sum_of(own[0]), sum_of(own[1])
                moments.scatter[at, 0, 0] = sum_of(own[2])
            for i in range(2 * n_counted):
                sums[k, self.n_categories + i] = sum_of(
                    raw.powers[k, self.n_gaussian + i // 2, i % 2]
                )
        return CentredSums(objective, raw.counts, sums, moments)


@dataclass(frozen=True)
class LatentClasses(Components):
    coding: Coding
    columns: Columns
    values: Values

    @property
    def n_features(self) -> int:
        return len(self.coding.columns)

    @property
    def n_parameters(self) -> int:
        categorical, numeric, n_categories, n_gaussian = self.columns
        each = n_categories - len(categorical) + len(numeric) + n_gaussian
        return len(self.values.others) * each

    @functools.cached_property
    def by_column(self) -> list[Array]:
        """Each one's parameters (K, n): probabilities, a rate, or a mean and a variance."""
        (categorical, numeric, n_categories, n_gaussian), values = self.columns, self.values
        found = {j: np.exp(values.others[:, at : at + size]) for j, at, size in categorical}
        pairs = np.hstack([values.means, values.covariances[:, 0]])
        found |= zip(numeric, pairs.reshape(n_gaussian, len(values.others), 2), strict=False)
        rates = -values.others[:, n_categories::2].T[..., None]
        found |= zip(numeric[n_gaussian:], rates, strict=True)
        return [found[j] for j in range(self.n_features)]

    @classmethod
    def of(cls, coding: Coding, size: int, by_column: list[Array]) -> "LatentClasses":
        """The inverse of `by_column`."""
        least, blank = POLICY.least_probability / 2, np.zeros((size, 0))
        logs = [np.log(np.maximum(by_column[j], least)) for j in coding.places(CATEGORICAL)]
        for rates in (np.maximum(by_column[j], least) for j in coding.places(POISSON)):
            logs += [-rates, np.log(rates)]
        pairs = np.vstack([np.zeros((0, 2)), *(by_column[j] for j in coding.places(GAUSSIAN))])
        means, stack = pairs[:, :1].copy(), pairs[:, 1:, None].copy()
        others = np.ascontiguousarray(np.hstack([blank, *logs]))
        values = Values(means, stack, stack**-0.5, np.zeros(len(stack)), others)
        return cls(coding, Columns.of(coding), values)

    def scorer(self, log_weights: Array, cutoffs: Array) -> Scorer:
        tables = self.columns.tables(self.values, log_weights)
        n_spare = len(tables.categorical) + WIDTH
        return Scorer(score_columns, tables, cutoffs, n_spare=n_spare, work=4 * self.n_features)

    def row_terms(self, X: Array) -> Array | None:
        """−log x! for each count."""
        if not len(counted := self.columns.numeric[self.columns.n_gaussian :]):
            return None
        parts = (gammaln(X[part, counted] + 1.0) for part in pieces(X))
        return -np.concatenate([np.nansum(each, axis=1) for each in parts])

    def draw_from(self, k: int, n_rows: int, rng: np.random.Generator) -> Array:
        labels = np.full(n_rows, k)
        return np.column_stack([self._draw(j, labels, rng) for j in range(self.n_features)])

    def _draw(self, j: int, labels: Array, rng: np.random.Generator) -> Array:
        kind, own = self.coding.columns[j].kind, self.by_column[j]
        if kind == GAUSSIAN:
            return rng.normal(own[labels, 0], np.sqrt(own[labels, 1]))
        if kind == POISSON:
            return rng.poisson(own[labels, 0]).astype(np.float64)
        # Each class's probabilities fill its own unit of one rising scale.
        edges = (own / own.sum(axis=1, keepdims=True)).cumsum()
        found = np.searchsorted(edges, labels + rng.random(len(labels))) - labels * own.shape[1]
        return found.clip(0, own.shape[1] - 1).astype(np.float64)

    def impute(
        self, mixture: Any, X: Array, deviations: Array | None, rng: np.random.Generator | None
    ) -> None:
        """A category is filled with the likeliest, and a count with its rounded mean."""
        incomplete = np.flatnonzero(np.isnan(X).any(axis=1))
        for part, shares in responsibilities_in_parts(mixture, X[incomplete]):
            indices = incomplete[part]
            if rng is not None:
                picks = (shares.cumsum(axis=1)[:, :-1] < rng.random((len(shares), 1))).sum(axis=1)
            for j, (column, own) in enumerate(
                zip(self.coding.columns, self.by_column, strict=True)
            ):
                at = np.flatnonzero(np.isnan(X[indices, j]))
                if rng is not None:
                    X[indices[at], j] = self._draw(j, picks[at], rng)
                    continue
                mean, spread = _conditional(column.kind, own, shares[at])
                X[indices[at], j] = mean
                if deviations is not None:
                    deviations[indices[at], j] = spread


def _conditional(kind: str, own: Array, shares: Array) -> tuple[Array, Array | float]:
    """A column's fills and standard deviations, for rows with these responsibilities."""
    if kind == CATEGORICAL:
        parts = np.array_split(shares, 1 + len(shares) * own.shape[1] // 2**20)
        return np.concatenate([(each @ own).argmax(axis=1) for each in parts]), np.nan
    mean = shares @ own[:, 0]
    variance = (shares * (own[:, -1] + (own[:, 0] - mean[:, None]) ** 2)).sum(axis=1)
    return mean if kind == GAUSSIAN else mean.round(), np.sqrt(variance)


@by_reference
class ClassRules(NamedTuple):
    columns: Columns
    limits: Limits  # with an entry for each Gaussian column
    weight_unit: float
    row_weight: float

    @routine
    def hidden(self, moments: Statistics) -> Array:
        found, floors = np.zeros((len(moments.counts), 1)), self.limits.value
        for i in range(len(found)):
            found[i, 0] = moments.counts[i] * floors[i * len(floors) // len(found)]
        return found

    @routine
    def natural(self, values: Values, log_weights: Array, origins: Array) -> Array:
        constants, costs = log_weights.copy(), np.zeros(len(origins))
        for k in range(len(constants)):
            constants[k] = max(constants[k], -700.0)
        add_to(costs, -1.0, values.charges)
        of_moments = coefficients(origins, costs, values.means, values.factors)
        return as_position(constants, values.others, of_moments, 1.0)

    @routine
    def limits_of(self, j: int) -> Limits:
        whole = self.limits
        return Limits(whole.value[j : j + 1], whole.rounding[j : j + 1], True, math.inf)

    @routine
    def update(self, earlier: Values, statistics: CentredSums) -> Values:
        """At a start, `earlier` has no covariances."""
        moments, size = statistics.moments, len(statistics.counts)
        stack = divided(moments.scatter, moments.counts, LEAST_COUNT * self.weight_unit)
        factors, costs = np.zeros(stack.shape), np.zeros(len(stack))
        for j in range(self.columns.n_gaussian):
            start, stop = j * size, (j + 1) * size
            own = Statistics(
                moments.counts[start:stop], moments.means[start:stop], stack[start:stop]
            )
            before = earlier.covariances[start:stop]
            found = floored(None, self.limits_of(j), own, self.row_weight, before, costs[:0])
            for k in range(len(found[1])):
                factors[start + k, 0, 0], costs[start + k] = found[0][k, 0, 0], found[1][k]
        others = _log_parameters(self.columns, statistics.sums)
        return Values(moments.means, stack, factors, costs, others)

    @jitable
    def sums_about(
        self,
        closure: Array,
        rows: Packed,
        values: Values,
        log_weights: Array,
        cutoff: float,
        origins: Array,
    ) -> CentredSums:
        columns, size, cutoffs = self.columns, len(log_weights), log_weights.copy()
        for k in range(size):
            cutoffs[k] = cutoff
        tables, objective, (slab, strips) = (
            columns.tables(values, log_weights),
            np.zeros((1, 1)),
            rows.whole(),
        )
        counts, powers = (
            np.zeros((1, size)),
            aligned_zeros((1, size, len(columns.numeric), 3, WIDTH)),
        )
        frequencies = aligned_zeros((1, len(tables.logs), tables.logs.shape[1]))
        adding = (
            (tables, columns.by_class(origins, size)),
            (objective, ColumnSums(counts, frequencies, powers)),
        )
        given = rows.weights, rows.weights[:0], None, (tables, cutoffs, 0.0)
        run_closure(closure, (slab, strips, *given, *adding))
        return columns.collect(objective[0, 0], ColumnSums(counts[0], frequencies[0], powers[0]))


@jitable
def _log_parameters(columns: Columns, sums: Array) -> Array:
    """A class that has no value in some column takes the parameters of all the rows there."""
    found, pooled = np.zeros(sums.shape), np.zeros(sums.shape[1])
    for k in range(len(sums)):
        add_to(pooled, 1.0, sums[k])
    for k in range(len(sums)):
        for i in range(len(columns.categorical)):
            start = columns.categorical[i, 1]
            stop = start + columns.categorical[i, 2]
            own = sums[k] if sum_of(sums[k, start:stop]) > 1e-280 else pooled
            _log_probabilities(own[start:stop], found[k, start:stop])
        for at in range(columns.n_categories, len(pooled), 2):
            own = sums[k] if sums[k, at] > 1e-280 else pooled
            rate = max(own[at + 1] / max(own[at], 1e-300), POLICY.least_probability)
            found[k, at], found[k, at + 1] = -rate, math.log(rate)
    return found


@jitable
def _log_probabilities(counts: Array, out: Array) -> None:
    """The likeliest of those that are no less than the floor."""
    least, total = POLICY.least_probability, max(sum_of(counts), 1e-300)
    kept, n_floored = 1e-300, 0
    for i in range(len(counts)):
        is_floored = counts[i] < least * total
        kept, n_floored = kept + (0.0 if is_floored else counts[i]), n_floored + is_floored
    for i in range(len(counts)):
        out[i] = math.log(max(counts[i] / kept * (1 - least * n_floored), least))


@dataclass(frozen=True)
class LatentClass(CentredFamily[LatentClasses]):
    coding: Coding
    rules: ClassRules

    takes_nan = True

    @classmethod
    def for_data(cls, data: Dataset) -> "LatentClass":
        assert data.coding is not None
        columns = Columns.of(data.coding)
        chosen, floors = columns.numeric[: columns.n_gaussian], np.zeros((2, data.n_features))
        if len(chosen):
            floors[:] = Floor.for_data(data, LAYOUTS["diag"], "auto").limits(data.n_features)[:2]
        limits = Limits(floors[0, chosen], floors[1, chosen], True, math.inf)
        weights = float(data.weight_unit), float(data.row_weight)
        return cls(data.coding, ClassRules(columns, limits, *weights))

    def values(self, components: LatentClasses) -> Values:
        return components.values

    def components(self, values: Values) -> LatentClasses:
        return LatentClasses(self.coding, self.rules.columns, values)

    def blank(self, size: int) -> LatentClasses:
        """For a pass that is given labels, and for the M-step of a start."""
        _, numeric, n_categories, n_gaussian = self.rules.columns
        others = np.zeros((size, n_categories + 2 * (len(numeric) - n_gaussian)))
        ones = np.ones((size * n_gaussian, 1, 1))
        return self.components(Values(ones[:, 0], ones[:0], ones, ones[:, 0, 0], others))

    def _stages(
        self, components: LatentClasses, log_weights: Array, cutoffs: Array, origins: Array
    ) -> tuple[Scorer, Accumulator]:
        def collect(objective: float, sums: ColumnSums) -> RawSums:
            return RawSums(objective, sums.counts, sums)

        scorer, size, columns = (
            components.scorer(log_weights, cutoffs),
            len(cutoffs),
            self.rules.columns,
        )
        shapes = (size,), scorer.tables.logs.shape, (size, len(columns.numeric), 3, WIDTH)
        adding, sums = (
            (scorer.tables, columns.by_class(origins, size)),
            ColumnSums(*map(Room, shapes)),
        )
        unused = Room((1,))
        return scorer, Accumulator(
            add_columns, flush_nothing, 16, adding, unused, sums, collect, scorer.work
        )

    def sums_about(
        self,
        components: LatentClasses,
        log_weights: Array,
        cutoffs: Array,
        block: Block,
        origins: Array,
        labels: Array | None = None,
    ) -> CentredSums:
        stages = self._stages(components, log_weights, cutoffs, origins)
        raw = mixture_pass(block.rows, block.weights, *stages, labels, block.shortlists)
        return self.rules.columns.collect(raw.objective, ColumnSums(*raw.values))

    def update(self, components: LatentClasses | None, statistics: CentredSums) -> LatentClasses:
        earlier = components or self.blank(len(statistics.counts))
        return self.components(self.rules.update(earlier.values, statistics))

    def begin(self, components: LatentClasses) -> LatentClasses:
        values = components.values
        stacks = values.factors.reshape(self.rules.columns.n_gaussian, len(values.others), 1, 1)
        found = [charges(self.rules.limits_of(j), each, 1) for j, each in enumerate(stacks)]
        return replace(components, values=values._replace(charges=np.concatenate([[], *found])))

    def kernel(self, components: LatentClasses, n_components: int) -> tuple[Any, Any]:
        zeros = np.zeros(n_components)
        return mixture_closure(*self._stages(components, zeros, zeros, components.values.means))

    def run_compiled(
        self, model: Any, data: Dataset, params: Any, loop: Any, stop: Stop
    ) -> Outcome | None:
        return run_centred(model, data, params, loop, stop, 8 * data.n_features + 60)
