"""Latent classes: within one, the columns are independent categories, counts or Gaussians.

Lazarsfeld and Henry (1968), "Latent Structure Analysis"; Goodman (1974), "Exploratory latent
structure analysis using both identifiable and unidentifiable models". A missing value drops out of
its row's product, so each column has counts of its own.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import gammaln

from fastem._data.block import Block
from fastem._data.coding import CATEGORICAL, GAUSSIAN, POISSON, Coding
from fastem._data.dataset import Dataset
from fastem._data.views import pieces
from fastem._engine.protocol import Outcome, Stop
from fastem._formulas import mixture_moments
from fastem._kernels.micro.columns import WIDTH, ColumnSums, add_columns, score_columns
from fastem._kernels.micro.stages import Accumulator, RawSums, Scorer, flush_nothing
from fastem._kernels.passes.mixture import mixture_closure, mixture_pass
from fastem._kernels.runtime.scratch import Room
from fastem._models.centred import CentredFamily, CentredSums, Values
from fastem._models.families.class_rules import ClassRules, Columns
from fastem._models.family import Components
from fastem._models.gaussian.floor import Floor
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.gaussian.moments import Statistics
from fastem._models.gaussian.taper import Limits, charges
from fastem._models.mixture import draw_labels, responsibilities_in_parts
from fastem._models.small_centred import run_centred
from fastem._policy import POLICY
from fastem._typing import Array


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
                picks = draw_labels(shares, rng)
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
    mean, variance = mixture_moments(shares.T, own[:, :1], own[:, -1:])
    return mean if kind == GAUSSIAN else mean.round(), np.sqrt(variance)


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

        scorer = components.scorer(log_weights, cutoffs)
        size, columns = len(cutoffs), self.rules.columns
        shapes = (size,), scorer.tables.logs.shape, (size, len(columns.numeric), 3, WIDTH)
        adding = scorer.tables, columns.by_class(origins, size)
        sums, unused = ColumnSums(*map(Room, shapes)), Room((1,))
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

    def implied_statistics(self, components: LatentClasses, weights: Array) -> CentredSums:
        (_, _, n_categories, n_gaussian), values = self.rules.columns, components.values
        means = np.exp(values.others)  # each probability; and then 1 and the rate, for each count
        means[:, n_categories::2] = 1
        behind, floors = np.tile(weights, n_gaussian), self.rules.limits.value.repeat(len(weights))
        variances = np.maximum(values.covariances.ravel() - floors, 0)  # the M-step adds them again
        moments = Statistics(behind, values.means, (behind * variances).reshape(-1, 1, 1))
        return CentredSums(0.0, weights, weights[:, None] * means, moments)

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
