"""Closed forms that several layers share: criteria and moments."""

import math

import numpy as np

from fastem._typing import Array


def bic(log_likelihood: float, n_parameters: int, total_weight: float) -> float:
    return n_parameters * math.log(total_weight) - 2 * log_likelihood


def icl(bic: float, surprise: float) -> float:
    """`surprise` is minus the log probability of the likeliest labels.

    Biernacki, Celeux and Govaert (2000), "Assessing a mixture model for clustering with the
    integrated completed likelihood".
    """
    return bic + 2 * surprise


def aic(log_likelihood: float, n_parameters: int) -> float:
    return 2 * (n_parameters - log_likelihood)


def per_count(sums: Array, counts: Array) -> Array:
    """sums / counts, and 0 where nothing was counted."""
    return sums / np.where(counts > 0, counts, 1)


def mixture_moments(weights: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """The mean and variance of a mixture, whose components lie along the first axis."""
    fractions = weights / weights.sum(axis=0)
    fractions = fractions.reshape(fractions.shape + (1,) * (means.ndim - fractions.ndim))
    mean = np.einsum("k...,k...->...", fractions, means)
    return mean, np.einsum("k...,k...->...", fractions, variances + (means - mean) ** 2)
