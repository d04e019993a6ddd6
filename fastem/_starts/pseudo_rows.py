"""Made-up rows for cells that are too small, so that their components can grow."""

import numpy as np

from fastem._data.dataset import Dataset
from fastem._models.gaussian.moments import Moments
from fastem._policy import POLICY
from fastem._typing import Array


def with_pseudo_rows(moments: Moments, n_rows: Array, data: Dataset) -> Moments:
    """Give each component this many pseudo-rows with the data's variance, so that it can grow."""
    layout, counts = moments.layout, data.row_weight * n_rows
    spread = np.broadcast_to(np.sqrt(data.statistics.scale.variance), moments.means.shape)
    scatter = np.zeros_like(moments.scatter)
    layout.diagonal(scatter)[...] = layout.diagonal(layout.outer(counts, spread))
    return moments + Moments(layout, counts, moments.means, scatter)


def broadened(moments: Moments, data: Dataset) -> Moments:
    """For a first batch, whose cells may have too few rows to show their components' spread.

    Each cell is made up to half of the rows that stepwise EM will remember of it.
    """
    wanted = POLICY.surviving_rows * moments.layout.n_spanned(data.n_features) / 2
    return with_pseudo_rows(moments, (wanted - moments.counts / data.row_weight).clip(0), data)
