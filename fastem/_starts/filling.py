"""Starts need complete rows in memory. Rows with gaps, and streams, get a stand-in."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import Rows
from fastem._data.missing import IncompleteRows
from fastem._engine.loop import Loop, gain_below
from fastem._models.gaussian.family import plain_model
from fastem._models.gaussian.layout import SHAPES, Layout
from fastem._models.gaussian.moments import Moments
from fastem._starts.centres import draw_rows, sample_size
from fastem._starts.split import Split, Start, natural_units, nearest


def filled(rows: Rows, n_clusters: int, rng: np.random.RandomState) -> Rows:
    """The rows, or a copy with its gaps filled well enough to find `n_clusters` in.

    Column means would put false clusters between the true ones. So the gaps are filled from a short
    fit of a diagonal mixture with components to spare.
    """
    if not isinstance(rows, IncompleteRows):
        return rows
    n_cells = min(3 * n_clusters, rows.n_weighted // 4)
    if n_clusters == 1 or n_cells < 2:
        return rows.mean_filled()
    size = sample_size(rows.n_weighted, n_cells, 128)
    sample = rows if size == rows.n_weighted else rows.subset(draw_rows(rows, size, rng), None)
    sample = sample.widened()
    model = plain_model(
        sample, SHAPES["diag"], Split(n_cells, "k-means++"), 1e-3 * rows.summary.variance + 1e-30
    )
    start = model.initialize(sample.mean_filled(), rng)
    gaussians = Loop(20, gain_below(1e-2)).climb(model, sample, start).params.gaussians()
    copy = rows.X.astype(rows.dtype)
    if rows.relative_weights is not None:
        copy[rows.relative_weights == 0] = rows.summary.mean  # they may be anywhere
    gaussians.conditioner().impute(copy, None, None)
    return rows.completed(copy)


@dataclass(frozen=True)
class OnAnyRows:
    """A random start gets a filled sample. A given split is made of all rows, filled by means."""

    start: Start

    @property
    def n_components(self) -> int:
        return self.start.n_components

    def moments(self, rows: Dataset, shape: Layout, rng: np.random.RandomState) -> Moments:
        start: Any = self.start
        size = self.n_components
        is_given = isinstance(start, Split) and not start.is_random
        seen: Any = rows if is_given else rows.sample(size, rng).distinct(size)
        if seen is rows and isinstance(rows, Rows) and not rows.has_missing:
            return start.moments(rows, shape, rng)
        if is_given:
            cells = rows.sum(functools.partial(_cells, start, shape, rng))
            found = start.completed(cells, start.means, rows)
        else:
            found = start.moments(filled(seen, size, rng), shape, rng)
        nearest(found.means, natural_units(shape, rows.summary.variance)).sort(rows)
        return found


def _cells(split: Split, shape: Layout, rng: np.random.RandomState, rows: Rows) -> Moments:
    rows = filled(rows, 1, rng)
    return split.cells(rows, shape, split.labels(rows, shape, rng)[0])
