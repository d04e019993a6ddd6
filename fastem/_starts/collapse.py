"""What it means for a Gaussian component to collapse, and how a start guards against it.

A component that shrinks onto a few rows, or onto rounded values, has a likelihood that is limited
only by the floor, and means nothing. It has collapsed if it is *starved*, with too few rows to span
its dimensions, or *flat*, with little variance but the floor's in a direction where the data as a
whole have more. These rules are fastem's own.
"""

import numpy as np

from fastem._data.dataset import Dataset
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.moments import Moments
from fastem._policy import POLICY
from fastem._typing import Array


def is_starved(layout: Layout, n_features: int, n_rows: Array, n_flat_anyway: int = 0) -> Array:
    """For each covariance that has this many rows behind it."""
    return n_rows < layout.wishart_terms(n_features)[0] - n_flat_anyway + POLICY.spare_rows


def with_pseudo_rows(moments: Moments, n_rows: Array, data: Dataset) -> Moments:
    """Give each component this many pseudo-rows with the data's variance, so that it can grow."""
    layout, counts = moments.layout, data.weight_unit * n_rows
    spread = np.broadcast_to(np.sqrt(data.statistics.scale.variance), moments.means.shape)
    scatter = np.zeros_like(moments.scatter)
    layout.diagonal(scatter)[...] = layout.diagonal(layout.outer(counts, spread))
    return moments + Moments(layout, counts, moments.means, scatter)


def broadened(moments: Moments, data: Dataset) -> Moments:
    """For a first batch, whose cells may have too few rows to show their components' spread.

    Each cell is made up to half of the rows that stepwise EM will remember of it.
    """
    wanted = POLICY.surviving_rows * moments.layout.n_spanned(data.n_features) / 2
    return with_pseudo_rows(moments, (wanted - moments.counts / data.weight_unit).clip(0), data)
