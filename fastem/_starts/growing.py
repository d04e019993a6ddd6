"""Starts for a Gaussian mixture, made from one that is nested in it."""

from dataclasses import replace

import numpy as np

from fastem._models.gaussian.components import GaussianParams, Gaussians
from fastem._models.gaussian.layout import Layout
from fastem._models.mixture import MixtureParams
from fastem._starts.split import natural_units
from fastem._typing import Array


def in_layout(params: GaussianParams, layout: Layout) -> GaussianParams:
    """The same mixture, in a layout that can hold its covariances."""
    old, (size, n_features) = params.components, params.components.means.shape
    if layout.is_diagonal:
        found = np.broadcast_to(old.layout.diagonal(old.covariances), (size, n_features))
    else:
        found = old.layout.matrices(old.covariances, size, np.arange(n_features))
    gaussians = Gaussians.of(layout, old.means, layout.from_second_moments(found).copy())
    return MixtureParams(params.weights, replace(gaussians, charges=old.charges))


def grown(params: GaussianParams, size: int, variance: Array, step: float) -> GaussianParams:
    """The widest components are each divided in two, `step` deviations either way."""
    while n_new := min(size - len(params.weights), len(params.weights)):
        axes, order = _longest_axes(params, variance)
        params = _divided(params, order[:n_new], step * axes)
    return params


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
    """Each chosen component becomes two, either way along its axis."""
    gaussians, parents = params.components, np.r_[: len(params.weights), chosen]
    weights, means = params.weights.copy(), gaussians.means.copy()
    weights[chosen] /= 2
    means[chosen] -= axes[chosen]
    means = np.concatenate([means, means[chosen] + 2 * axes[chosen]])
    own = parents if len(gaussians.layout.pool(weights[parents])) > 1 else slice(None)
    found = Gaussians(gaussians.layout, means, gaussians.factors[own], gaussians.covariances[own])
    return MixtureParams(weights[parents], found)
