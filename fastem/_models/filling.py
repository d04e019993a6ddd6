"""Starts for rows with gaps. Starts need distances, so they get a copy with the gaps filled."""

from dataclasses import dataclass

import numpy as np

from fastem._data.gaps import IncompleteRows
from fastem._data.rows import Rows
from fastem._loop import Loop, gain_below
from fastem._models.covariance import SHAPES, Shape
from fastem._models.gaussian_mixture import plain_model
from fastem._models.moments import Moments
from fastem._models.seeding import draw_rows, sample_size
from fastem._models.starts import Split, Start, natural_units, nearest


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
class Filling:
    """Any start, on filled rows. One that is not random gets column means, to stay so."""

    start: Start
    n_clusters: int

    def moments(self, rows: Rows, shape: Shape, rng: np.random.RandomState) -> Moments:
        found = self.start.moments(filled(rows, self.n_clusters, rng), shape, rng)
        rows.sort(nearest(rows, found.means, natural_units(shape, rows.summary.variance)))
        return found


def for_rows(start: Start, rows: Rows, n_components: int, is_random: bool) -> Start:
    return Filling(start, n_components if is_random else 1) if rows.has_gaps else start
