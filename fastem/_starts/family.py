"""Where a mixture of any `SummedFamily` starts: at an M-step from a split of the rows."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.thinning import merged
from fastem._engine.protocol import Initial
from fastem._models.family import SummedFamily
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.mixture import Mixture, MixtureParams
from fastem._starts.split import CELL, Split
from fastem._typing import Array


@dataclass(frozen=True)
class FamilyStart:
    split: Split

    def __call__(self, model: Mixture[Any], data: Dataset, rng: np.random.RandomState) -> Initial:
        family, size = model.family, self.split.n_components
        assert isinstance(family, SummedFamily)
        rows = self.split.attach(data).sample(size, rng)
        labels, weights = self._labels(rows, rng), rows.weights
        used = slice(None) if weights.all() else weights > 0
        components = family.guess(rows.X[used], labels[used], size)
        if components is None:
            cells = rows.with_extra(CELL, labels)
            cells = cells.unconverted() if family.by_row else cells
            sums = cells.reduce(functools.partial(family.sum_by_label, CELL, size))
            components = family.update(None, sums)
        family.check(components, size, rows.X[weights.argmax()])
        proportions = model.weights.update(None, np.bincount(labels, weights, size))
        return Initial(MixtureParams(proportions, components))

    def _labels(self, rows: InMemory, rng: np.random.RandomState) -> Array:
        split, layout = self.split, LAYOUTS["diag"]
        if not split.has_labels and (few := merged(rows, split.n_components)) is not rows:
            split = replace(split, means=split.cells(few, layout, rng).moments.means)
        return split.labels(rows, layout, rng)[0].astype(np.intp)
