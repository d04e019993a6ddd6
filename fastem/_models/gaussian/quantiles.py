"""The distribution function of mixtures in one dimension, and its inverse."""

import numpy as np
from scipy.optimize.elementwise import find_root
from scipy.special import ndtr, ndtri

from fastem._models.gaussian.regression import Mixtures
from fastem._typing import Array


def cdf(mixtures: Mixtures, x: Array, rows: Array, sign: Array | int = 1) -> Array:
    """P(X ≤ x) under the mixtures of these `rows`; or P(X ≥ x) where the `sign` is −1."""
    deviations, found = np.sqrt(mixtures.variances[:, 0]), np.zeros(np.shape(x))
    for k, deviation in enumerate(deviations):
        found += mixtures.weights[rows, k] * ndtr(
            sign * (x - mixtures.means[rows, k, 0]) / deviation
        )
    if (box := mixtures.box) is not None:
        inside = np.where(sign > 0, x - box.low[0], box.high[0] - x) / box.widths[0]
        found += mixtures.weights[rows, -1] * inside.clip(0, 1)
    return np.minimum(found, 1)


def ppf(mixtures: Mixtures, q: Array, rows: Array) -> Array:
    """Each half is solved from its own end, so that both tails keep their digits."""
    is_inside = (q > 0) & (q < 1)
    inner, deviations = np.where(is_inside, q, 0.5), np.sqrt(mixtures.variances[:, 0])
    # The quantile lies among the components' own.
    low, high, normal = np.full(q.shape, np.inf), np.full(q.shape, -np.inf), ndtri(inner)
    for k, deviation in enumerate(deviations):
        own = mixtures.means[rows, k, 0] + deviation * normal
        margin = deviation + 2 * np.spacing(np.abs(own))
        low, high = np.minimum(low, own - margin), np.maximum(high, own + margin)
    if mixtures.box is not None:
        low, high = np.minimum(low, mixtures.box.low[0]), np.maximum(high, mixtures.box.high[0])

    def excess(x: Array, tail: Array, rows: Array, sign: Array) -> Array:
        return cdf(mixtures, x, rows, sign) / tail - 1

    arguments = np.minimum(inner, 1 - inner), rows, np.where(inner > 0.5, -1, 1)
    tolerances = {"xatol": np.finfo(float).eps * deviations.min()}
    with np.errstate(over="ignore"):
        found = find_root(excess, (low, high), args=arguments, tolerances=tolerances).x
    return np.where(is_inside, found, ndtri(q))
