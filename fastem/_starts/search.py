"""A mixture's refined start: the best of a few splits, which is then improved by moves."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fastem._data.in_memory import InMemory
from fastem._engine.evaluation import INVALID
from fastem._policy import POLICY
from fastem._starts.moves import split_and_merge
from fastem._starts.samples import representatives
from fastem._starts.split import Split, natural_units
from fastem._starts.trials import Builder, Trials
from fastem._starts.whitening import whitened
from fastem._typing import Array

# In multiply-adds: for one row and component, and for the Python around one step.
_SOFTMAX_WORK, _STEP_WORK = 20, 1.2e7


def search(builder: Builder, split: Split, rows: InMemory, rng: np.random.RandomState) -> Any:
    """The best parameters that were found on a sample of these complete rows."""
    size, component_size = split.n_components, builder.component_size(rows.n_features)
    rows_each = min(POLICY.rows_per_parameter * component_size, POLICY.move_cells // size**2)
    rows_each = max(rows_each, POLICY.search_rows_per_component, 2 * component_size)
    standardised = rows.rescaled(natural_units(builder.layout, rows.statistics.scale.variance))
    chosen = representatives(standardised, size, rows_each, rng)
    sample = rows if chosen is None else rows.subset(chosen[0], chosen[1] * rows.weight_unit)
    sample = sample.widened() if rows.statistics.are_remote() else sample
    row_work = size * (component_size + _SOFTMAX_WORK)
    budget = POLICY.search_passes * rows.n_weighted * row_work + POLICY.free_work
    step_work = sample.n_rows * row_work + _STEP_WORK
    build_steps = 2 + size * builder.extra_work(rows.n_features) / step_work
    trials = Trials(builder, size, rows, sample, budget / step_work, build_steps)

    labels = split.labels(sample, builder.layout, rng)[0]
    best = trials.run(trials.build(labels))
    with contextlib.suppress(*INVALID):  # only the plain split may decide that a fit fails
        for other in _other_labels(builder, split, sample, labels, rng):
            best = trials.better(best, other) or best
    if sample.n_rows * size <= 4 * POLICY.move_cells:
        best = split_and_merge(trials, best, np.random.default_rng(rng.randint(2**31)))
    return best.params


def _other_labels(
    builder: Builder, split: Split, sample: InMemory, labels: Array, rng: np.random.RandomState
) -> Iterator[Array]:
    """A split depends on the units, so it is made again in those of the first one's own cells."""
    if POLICY.whitened_split and sample.n_features > 1 and builder.layout.name != "spherical":
        Z = InMemory.of(whitened(sample.X, sample.weights, builder.layout, labels), sample.weights)
        yield replace(split, units=np.ones(Z.n_features)).labels(Z, builder.layout, rng)[0]
    for _ in range(0 if builder.is_built_in else POLICY.random_splits):
        yield rng.permutation(sample.n_rows) % split.n_components
