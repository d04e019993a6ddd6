"""A mixture's refined start: the best of a few splits, which is then improved by moves."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fastem._data.few_rows import as_arrays
from fastem._data.in_memory import InMemory
from fastem._engine.evaluation import INVALID
from fastem._kernels.micro.draws import draws_from
from fastem._kernels.runtime.routines import jitable
from fastem._policy import POLICY
from fastem._starts.builder import Builder, Fitter
from fastem._starts.moves import split_and_merge
from fastem._starts.samples import sample_size, standing_for
from fastem._starts.split import Split, natural_units
from fastem._starts.trials import Sample, Trial, better, run_trial
from fastem._starts.whitening import whitened
from fastem._typing import Array

# In multiply-adds: for one row and component, and for all else that one step takes.
_SOFTMAX_WORK, _STEP_WORK = 20, 1.2e7


def search(builder: Builder, split: Split, rows: InMemory, rng: np.random.RandomState) -> Any:
    """The best parameters that were found on a sample of these rows."""
    size = split.n_components
    some = _sample_of(builder, size, rows, rng)
    some = some.widened() if rows.statistics.are_remote() else some
    points = builder.points(some, rng)
    fitter, sample = Fitter(builder, rows, some), as_sample(builder, size, rows, points, rng)

    labels = split.labels(points, builder.layout, rng)[0].astype(np.intp)
    best = run_trial(fitter, sample, labels, -math.inf)
    with contextlib.suppress(*INVALID):  # only the plain split may decide that a fit fails
        for other in _other_labels(builder, split, sample, labels, rng):
            if builder.is_fitted or not _have_same_cells(labels, other, size):
                best = better(fitter, sample, best, other)[0]
    return builder.loosened(after_moves(fitter, sample, best).params, some)


def _have_same_cells(first: Array, second: Array, size: int) -> bool:
    """Nearly, and in any order. EM would then take both to one optimum."""
    both = np.bincount(first * size + second, minlength=size * size).reshape(size, size)
    larger = np.maximum(both.sum(axis=0), both.sum(axis=1)[:, None])
    return np.count_nonzero(both > POLICY.same_cell * larger) == size


def _sample_of(builder: Builder, size: int, rows: InMemory, rng: np.random.RandomState) -> InMemory:
    if _n_sampled(builder, size, rows) == rows.n_rows:
        return rows
    outline = builder.outline(rows)
    units = natural_units(builder.layout, outline.statistics.scale.variance)
    return standing_for(rows, units, size, _rows_each(builder, size, rows), rng, outline)


def _rows_each(builder: Builder, size: int, rows: InMemory) -> int:
    component_size = builder.component_size(rows.n_features)
    wanted = min(POLICY.rows_per_parameter * component_size, POLICY.move_cells // size**2)
    return max(wanted, POLICY.search_rows_per_component, 2 * component_size)


def _n_sampled(builder: Builder, size: int, rows: InMemory) -> int:
    return sample_size(rows.n_weighted, size, _rows_each(builder, size, rows))


def takes_all_rows(builder: Builder, size: int, rows: InMemory) -> bool:
    return _n_sampled(builder, size, rows) == rows.n_weighted and not rows.is_sample


def _work(builder: Builder, size: int, rows: InMemory, n_sampled: int) -> tuple[float, float]:
    """The budget, and one step's cost. Shortlists keep a fit's own passes from growing with K."""
    each = builder.component_size(rows.n_features) + _SOFTMAX_WORK
    row_work = each * min(size, POLICY.least_shortlisted_components)
    budget = POLICY.search_passes * rows.n_weighted * row_work + POLICY.free_work
    return budget, n_sampled * size * each + _STEP_WORK


def is_searched(builder: Builder, split: Split, rows: InMemory) -> bool:
    """Whether a search is asked for, and its budget would pay for two trials worth the name."""
    size = split.n_components
    budget, step_work = _work(builder, size, rows, _n_sampled(builder, size, rows))
    return split.is_searched and budget >= 2 * POLICY.least_trial_steps * step_work


def as_sample(
    builder: Builder, size: int, rows: InMemory, some: InMemory, rng: np.random.RandomState
) -> Sample:
    """The points of `some` of the rows, with a budget that follows the cost of a pass over all."""
    layout, n_features = builder.layout, rows.n_features
    budget, step_work = _work(builder, size, rows, some.n_rows)
    return Sample(
        *as_arrays(some),
        centre=some.statistics.scale.centre,
        units=natural_units(layout, some.statistics.scale.variance),
        block=layout.block_shape(layout.dimensions(1, some.n_features))[1:],
        size=size,
        is_built_in=builder.is_built_in,
        has_peaks=builder.has_peaks,
        is_fitted=builder.is_fitted,
        build_steps=2 + size * builder.extra_work(n_features) / step_work,
        steps_left=np.array([budget / step_work]),
        draws=draws_from(rng),
    )


@jitable
def whitened_for_split(sample: Sample, labels: Array) -> Array:
    """A split depends on the units, so it is made again in those of the first one's own cells.

    There are no rows if that would change nothing.
    """
    if not POLICY.whitened_split or sample.block[0] == 1:
        return sample.X[:0]
    return whitened(sample.X, sample.weights, labels, sample.size, sample.block)


@jitable
def after_moves(fitter: Any, sample: Sample, best: Trial) -> Trial:
    if len(sample.X) * sample.size > 4 * POLICY.move_cells:
        return best
    return split_and_merge(fitter, sample, best)


def _other_labels(
    builder: Builder, split: Split, sample: Sample, labels: Array, rng: np.random.RandomState
) -> Iterator[Array]:
    if len(Z := whitened_for_split(sample, labels)):
        again = replace(split, units=np.ones(Z.shape[1]))
        yield again.labels(InMemory.of(Z, sample.weights), builder.layout, rng)[0].astype(np.intp)
    yield from builder.other_labels(split, sample, rng)
