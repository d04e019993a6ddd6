"""Where a mixture of any `SummedFamily` starts: at an M-step from a split of the rows."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._engine.protocol import Initial
from fastem._models.family import SummedFamily, WeightedSums
from fastem._models.mixture import Mixture, MixtureParams
from fastem._starts.builder import Builder
from fastem._starts.search import search
from fastem._starts.split import CELL, Split
from fastem._typing import Array


@dataclass(frozen=True)
class FamilyStart:
    split: Split

    def __call__(self, model: Mixture[Any], data: Dataset, rng: np.random.RandomState) -> Initial:
        split = self.split
        builder = FamilyBuilder(model, is_soft=split.is_random or split.is_guessed)
        rows = split.rows(data, rng)
        rows = rows.widened() if model.family.by_row else rows
        if split.is_searched:
            return Initial(search(builder, split, rows, rng))
        return builder.build(rows, split.labels(rows, builder.layout, rng)[0], split.n_components)


@dataclass(frozen=True)
class FamilyBuilder(Builder):
    model: Mixture[Any]
    # A value that a cell lacks would get a probability of zero, which EM never leaves. So a soft
    # start adds one average row to each cell.
    is_soft: bool

    is_built_in = False

    def build(self, rows: InMemory, labels: Array, size: int) -> Initial:
        family, labels, weights = self.model.family, labels.astype(np.intp), rows.weights
        assert isinstance(family, SummedFamily)
        used = slice(None) if weights.all() else weights > 0
        components = family.guess(rows.X[used], labels[used], size)
        if components is None:
            cells = rows.with_extra(CELL, labels)
            cells = cells.unconverted() if family.by_row else cells
            sums = cells.reduce(functools.partial(family.sum_by_label, CELL, size))
            if self.is_soft:
                average = np.tile(sums.sums.sum(axis=0) / sums.weight, (size, 1))
                sums += WeightedSums(0.0, np.ones(size), average).scaled(rows.row_weight)
            components = family.update(None, sums)
        family.check(components, size, rows.X[weights.argmax()])
        proportions = self.model.weights.update(None, np.bincount(labels, weights, size))
        return Initial(MixtureParams(proportions, components))

    def component_size(self, n_features: int) -> int:
        return 2 * n_features
