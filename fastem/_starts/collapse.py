"""What it means for a Gaussian component to collapse, and how a start guards against it.

A component that shrinks onto a few rows, or onto rounded values, has a likelihood that is limited
only by the floor, and means nothing. It has collapsed if it is *starved*, with too few rows to span
its dimensions, or *flat*, with little variance but the floor's in a direction where the data as a
whole have more. These rules are fastem's own.
"""

from dataclasses import replace

import numpy as np

from fastem._data.dataset import Dataset
from fastem._models.gaussian.components import GaussianParams, Gaussians
from fastem._models.gaussian.floor import LEAST_RAISE
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.moments import Moments
from fastem._policy import POLICY
from fastem._typing import Array


def is_starved(layout: Layout, n_features: int, n_rows: Array, n_flat_anyway: int = 0) -> Array:
    """For each covariance that has this many rows behind it."""
    return n_rows < layout.wishart_terms(n_features)[0] - n_flat_anyway + POLICY.spare_rows


def count_flat(gaussians: Gaussians, floor: Array | float) -> Array:
    """For each covariance, the number of directions in which it is flat."""
    layout = gaussians.layout
    variances = layout.diagonal(gaussians.covariances)
    floor = floor + 2 * max(gaussians.raised.largest, LEAST_RAISE) * variances
    if layout.is_diagonal:
        fractions = floor / variances
    else:
        fractions = (
            np.linalg.svd(np.sqrt(floor)[..., None] * gaussians.factors, compute_uv=False) ** 2
        )
    return (fractions > POLICY.flat_fraction).sum(axis=-1)


def has_collapsed(
    params: GaussianParams, data: Dataset, floor: Array | float, n_flat_anyway: int
) -> bool:
    """Whether any component has. One Gaussian would be flat in `n_flat_anyway` directions."""
    gaussians = params.components
    n_rows = gaussians.layout.pool(params.weights) * data.n_weighted
    starved = is_starved(gaussians.layout, data.n_features, n_rows, n_flat_anyway)
    is_flat = count_flat(gaussians, floor) > n_flat_anyway
    return bool((len(params.weights) > 1 and starved.any()) or is_flat.any())


def collapse_penalty(params: GaussianParams, data: Dataset, floor: Array | float) -> float:
    """More log-likelihood than small components have gained by starting to go flat.

    A short run ends before a collapse is complete, so this looks for an earlier sign than
    `count_flat` does: features whose variance, given all the others, is nearing the floor.
    """
    layout = params.components.layout
    is_suspect = (
        layout.precision_diagonal(params.components.factors) * floor > POLICY.suspect_fraction
    )
    n_suspect = data.n_features * np.atleast_2d(is_suspect).mean(axis=1)
    n_rows = layout.pool(params.weights * data.n_weighted)
    # What is flat in every component is flat in the data, and is no sign of collapse.
    excess = (n_suspect - n_suspect.min()) * n_rows
    return float(POLICY.collapse_penalty * np.sum(excess, where=n_rows < POLICY.point_mass_rows))


def with_pseudo_rows(moments: Moments, n_rows: Array, data: Dataset) -> Moments:
    """Give each component this many pseudo-rows with the data's variance, so that it can grow."""
    layout, counts = moments.layout, data.weight_unit * n_rows
    spread = np.broadcast_to(np.sqrt(data.statistics.variance), moments.means.shape)
    scatter = np.zeros_like(moments.scatter)
    layout.diagonal(scatter)[...] = layout.diagonal(layout.outer(counts, spread))
    return moments + Moments(layout, counts, moments.means, scatter)


def broadened(moments: Moments, data: Dataset) -> Moments:
    """For a first batch, whose cells may have too few rows to show their components' spread.

    Each cell is made up to half of the rows that stepwise EM will remember of it.
    """
    wanted = POLICY.surviving_rows * moments.layout.n_spanned(data.n_features) / 2
    return with_pseudo_rows(moments, (wanted - moments.counts / data.weight_unit).clip(0), data)


def afresh(params: GaussianParams) -> GaussianParams:
    """The same mixture as the start of a new run, which forgets how far the floor was raised."""
    gaussians = params.components
    return replace(
        params,
        components=Gaussians(
            gaussians.layout, gaussians.means, gaussians.factors, gaussians.covariances
        ),
    )
