"""Starts for a larger Gaussian mixture, made by dividing the components of a smaller one."""

from collections.abc import Iterator

import numpy as np

from fastem._models.gaussian.components import GaussianParams, Gaussians
from fastem._models.mixture import MixtureParams
from fastem._policy import POLICY
from fastem._starts.split import natural_units
from fastem._typing import Array


def grown(
    params: GaussianParams, size: int, variance: Array, rng: np.random.RandomState
) -> Iterator[GaussianParams]:
    """A few mixtures of this size, if it is at most twice theirs. `variance` is the data's.

    The first divides the widest components. The others divide some at random, so that a choice
    that failed at one size is not made again at every later one.
    """
    n_new = size - len(params.weights)
    if not 0 < n_new <= len(params.weights):
        return
    axes, order = _longest_axes(params, variance)
    for attempt in range(min(POLICY.n_split_starts, len(order) - n_new + 1)):
        chosen = order[:n_new] if attempt == 0 else rng.permutation(order[1:])[:n_new]
        yield _divided(params, chosen, axes)


def _longest_axes(params: GaussianParams, variance: Array) -> tuple[Array, Array]:
    """Each component's longest axis in standardised features; and their order, widest first."""
    layout, covariances = params.components.layout, params.components.covariances
    units, features = natural_units(layout, variance), np.arange(len(variance))
    if layout.is_diagonal:
        variances = layout.diagonal(covariances) / units**2
        lengths = variances.max(axis=1)
        directions = features == variances.argmax(axis=1)[:, None]
    else:
        matrices = layout.matrices(covariances, len(params.weights), features)
        values, vectors = np.linalg.eigh(matrices / units / units[:, None])
        lengths, directions = values[:, -1], vectors[..., -1]
    return np.sqrt(lengths)[:, None] * directions * units, np.argsort(-params.weights * lengths)


def _divided(params: GaussianParams, chosen: Array, axes: Array) -> GaussianParams:
    """Each chosen component becomes two, half a deviation either way along its axis."""
    gaussians, parents = params.components, np.r_[: len(params.weights), chosen]
    weights, means = params.weights.copy(), gaussians.means.copy()
    weights[chosen] /= 2
    means[chosen] -= axes[chosen] / 2
    means = np.concatenate([means, means[chosen] + axes[chosen]])
    own = parents if len(gaussians.layout.pool(weights[parents])) > 1 else slice(None)
    found = Gaussians(gaussians.layout, means, gaussians.factors[own], gaussians.covariances[own])
    return MixtureParams(weights[parents], found)
