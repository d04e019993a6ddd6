"""Where a mixture starts if some rows' components are known, which fixes which is which.

Many known rows are a better guide than any search, and a few are a worse one. So both are tried.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from fastem._data.block import KNOWN
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.thinning import thinned
from fastem._engine.protocol import Initial, Start
from fastem._policy import POLICY
from fastem._starts.samples import sample_size
from fastem._starts.trials import best_run
from fastem._typing import Array


def holding_labels(start: Start, data: Dataset) -> Start:
    return _KnownStart(start) if data.has_known_labels else start


@dataclass(frozen=True)
class _KnownStart:
    blind: Any  # any mixture's own start: a dataclass with a `split`

    def __call__(self, model: Any, data: Dataset, rng: np.random.RandomState) -> Initial:
        initial, split = self.blind(model, data.unlabelled(), rng), self.blind.split
        if split is None or not split.is_random:
            return initial._replace(sorted_data=None)
        rows = _sample(model, initial.params, data, split.n_components)

        def from_cells(cells: Array) -> Initial:
            kept = np.flatnonzero((cells >= 0) & (rows.weights > 0))
            some = rows.unlabelled().subset(kept, rows.weights[kept])
            start = replace(self.blind, split=replace(split, method=cells[kept], is_guessed=True))
            return Initial(start(model, some, rng).params)

        choices = _cells(initial.params.rough_labels(rows.X), rows, split.n_components)
        return Initial(best_run(model, rows, from_cells, choices))


def _sample(model: Any, params: Any, data: Dataset, n_components: int) -> InMemory:
    size = sample_size(data.n_weighted, n_components, POLICY.known_rows_per_component)
    if size == data.n_weighted and isinstance(data, InMemory):
        return data
    return thinned(data, size, functools.partial(model.rarity, params, dtype=data.dtype))


def _cells(guessed: Array, rows: InMemory, size: int) -> Iterator[Array]:
    """Labels from which to start, with −1 for rows to leave out.

    First come those that were `guessed`, renamed to agree with the known ones as well as they can.
    Then come the known ones alone, with guesses only for the components that have none.
    """
    known = rows.extras[KNOWN]
    is_known = (known >= 0) & (rows.weights > 0)
    agreement = np.zeros((size + 1, size))  # its last row is for the background
    np.add.at(agreement, (guessed[is_known], known[is_known]), rows.weights[is_known])
    names = np.append(linear_sum_assignment(agreement[:size], maximize=True)[1], -1)
    cells = np.where(is_known, known, names[guessed])
    yield cells
    if is_known.any():
        yield np.where(is_known | ~np.isin(cells, known[is_known]), cells, -1)
