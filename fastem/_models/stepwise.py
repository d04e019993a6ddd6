"""Stepwise EM: the M-step is given a running average of the batches' statistics."""

import math
from numbers import Real

import numpy as np
from sklearn.utils import check_scalar

from fastem._data.rows import Rows, Summary
from fastem._models.covariance import square_root
from fastem._models.gaussian_mixture import Mixture
from fastem._models.moments import Moments, per_count
from fastem._typing import Array

# Over ½, so that noise dies away; under 1, so that the first, poor E-steps are forgotten.
DECAY = 0.6


def step_size(batch_weight: float, seen_weight: float, chosen: float | None) -> float:
    """The new batch's share. Before any rows were seen, the start counts as one batch."""
    if chosen is None:
        return (batch_weight / (batch_weight + (seen_weight or batch_weight))) ** DECAY
    check_scalar(chosen, "step_size", Real, min_val=0, max_val=1, include_boundaries="right")
    if math.isnan(chosen):
        raise ValueError("step_size is NaN.")
    return float(chosen)


def blend(
    old: Moments, new: Moments, step: float, batch_weight: float, total_weight: float
) -> Moments:
    """The running average, as if it came from `total_weight` of rows."""
    return old.scaled((1 - step) * total_weight / old.counts.sum()) + new.scaled(
        step * total_weight / batch_weight
    )


def implied_moments(params: Mixture) -> Moments:
    """Those whose M-step would give these parameters."""
    scatter = params.covariances * params.shape.support(params.weights)
    return Moments(params.shape, params.weights, params.means, scatter)


def stand_in(moments: Moments, summary: Summary, total_weight: float) -> Rows:
    """A few rows with this summary and the moments' correlations, for priors to follow."""
    steps = np.sqrt(summary.variance)[None]
    if not moments.shape.is_diagonal:
        whole = moments.about(np.broadcast_to(summary.mean, moments.means.shape)).scatter
        root = square_root(whole.reshape(-1, *whole.shape[-2:]).sum(axis=0))
        steps = per_count(root, np.sqrt((root**2).mean(axis=0))) * steps
    X = summary.mean + np.concatenate([steps, -steps])
    rows = Rows(X, np.full(len(X), total_weight / len(X)))
    rows.summary = summary
    return rows


def move_centres(
    centres: Array, shares: Array, means: Array, counts: Array, step: float
) -> tuple[Array, Array]:
    """The same for k-means, whose statistics are each cluster's share and mean."""
    gained = step * counts / counts.sum()
    shares = (1 - step) * shares + gained
    return centres + per_count(gained, shares)[:, None] * (means - centres), shares
