"""Where a mixture of any family starts: at what its `Builder` makes of a split of the rows."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.thinning import without_repeats
from fastem._engine.protocol import Initial
from fastem._models.family import SummedFamily, WeightedSums
from fastem._models.mixture import Mixture, MixtureParams
from fastem._policy import POLICY
from fastem._starts.builder import Builder
from fastem._starts.search import search
from fastem._starts.split import CELL, Split
from fastem._starts.trials import Sample
from fastem._typing import Array


@dataclass(frozen=True)
class FamilyStart:
    split: Split
    builder: Callable[[Mixture[Any], InMemory, bool], Builder]  # as `FamilyBuilder.of`

    def __call__(self, model: Mixture[Any], data: Dataset, rng: np.random.RandomState) -> Initial:
        split = self.split
        # Rows of categories repeat often, so a random split is given each distinct one only once.
        distinct = without_repeats(data) if data.coding and split.is_random else data
        rows = split.rows(distinct if distinct.n_weighted >= split.n_components else data, rng)
        rows = rows.widened() if model.family.by_row else rows
        builder = self.builder(model, rows, split.is_random or split.is_guessed)
        if split.is_searched:
            return Initial(search(builder, split, rows, rng))
        points = builder.points(rows, rng) if split.is_random else rows
        return builder.build(rows, split.labels(points, builder.layout, rng)[0], split.n_components)


@dataclass(frozen=True)
class FamilyBuilder(Builder):
    model: Mixture[Any]
    # A value that a cell lacks would get a probability of zero, which EM never leaves. So a soft
    # start adds one average row to each cell.
    is_soft: bool

    is_built_in = has_peaks = False

    @classmethod
    def of(cls, model: Mixture[Any], rows: InMemory, is_soft: bool) -> Self:
        return cls(model, is_soft)

    def other_labels(
        self, split: Split, sample: Sample, rng: np.random.RandomState
    ) -> Iterator[Array]:
        for _ in range(POLICY.random_splits):
            yield rng.permutation(len(sample.X)) % split.n_components

    def build(self, rows: InMemory, labels: Array, size: int) -> Initial:
        family, labels, weights = self.model.family, labels.astype(np.intp), rows.weights
        assert isinstance(family, SummedFamily)
        used = slice(None) if weights.all() else weights > 0
        components = family.guess(rows.X[used], labels[used], size)
        if components is None:
            cells = self.model.readable(None, rows.with_extra(CELL, labels))
            sums = cells.reduce(functools.partial(family.sum_by_label, CELL, size))
            if self.is_soft:
                sums = WeightedSums(0.0, *with_average_row(sums, rows.row_weight))
            components = family.update(None, sums)
        family.check(components, size, rows.X[weights.argmax()])
        proportions = self.model.weights.update(None, np.bincount(labels, weights, size))
        return Initial(MixtureParams(proportions, components))

    def component_size(self, n_features: int) -> int:
        return 2 * n_features


def with_average_row(statistics: Any, weight: float) -> tuple[Array, Array]:
    """The counts and the sums."""
    average = statistics.sums.sum(axis=0) / statistics.weight
    return statistics.counts + weight, statistics.sums + weight * average
