"""Closed forms that several layers share: conjugate families, criteria, and moments."""

import math

import numpy as np
from scipy.special import digamma, gammaln

from fastem._typing import Array

Values = Array | float


def log_beta(concentration: Array) -> Array:
    """The log normaliser of a Dirichlet over the last axis."""
    return gammaln(concentration).sum(axis=-1) - gammaln(concentration.sum(axis=-1))


def expected_log_weights(concentration: Array) -> Array:
    """E log π under a Dirichlet over the last axis."""
    return digamma(concentration) - digamma(concentration.sum(axis=-1, keepdims=True))


def _halves(size: int, dof: Values) -> Array:
    return np.subtract.outer(dof, np.arange(size)) / 2


def log_multigamma(size: int, dof: Values) -> Array:
    """log Γ_size(dof / 2)."""
    return gammaln(_halves(size, dof)).sum(axis=-1) + size * (size - 1) / 4 * np.log(np.pi)


def multidigamma(size: int, dof: Values) -> Array:
    """The derivative of log Γ_size at dof / 2."""
    return digamma(_halves(size, dof)).sum(axis=-1)


def kl_dirichlet(q: Array, p: Array) -> Array:
    return log_beta(p) - log_beta(q) + ((q - p) * expected_log_weights(q)).sum(axis=-1)


def kl_gaussian(size: int, trace: Values, log_det: Values, distance: Values) -> Array:
    """From the trace and log-determinant of Σ_p⁻¹ Σ_q, and the means' squared distance in Σ_p."""
    return np.asarray(trace - size - log_det + distance) / 2


def kl_wishart(size: int, q_dof: Values, p_dof: Values, trace: Values, log_det: Values) -> Array:
    """From the trace and log-determinant of W_p⁻¹ W_q, where W is the scale."""
    of_scales = q_dof * (trace - size) - p_dof * log_det
    of_dofs = log_multigamma(size, p_dof) - log_multigamma(size, q_dof)
    return (of_scales + (q_dof - p_dof) * multidigamma(size, q_dof)) / 2 + of_dofs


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


def pool_means(
    counts: Array, means: Array, other_counts: Array, other_means: Array
) -> tuple[Array, Array, Array]:
    """The means of two groups together, and the d and n for which their scatter gains n d dᵀ.

    Chan, Golub and LeVeque (1983), "Algorithms for computing the sample variance". Means may have
    one axis more than counts. Where neither group has any weight, the first one's mean stays.
    """
    total, difference = counts + other_counts, other_means - means
    # Moving from the heavier group's mean loses no digits, however far away the lighter one is.
    is_lighter = counts < other_counts
    step = per_count(np.where(is_lighter, -counts, other_counts), total) * difference.T
    pooled = (np.where(is_lighter, other_means.T, means.T) + step).T
    return pooled, difference, counts * per_count(other_counts, total)


def mixture_moments(weights: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """The mean and variance of a mixture, whose components lie along the first axis."""
    mean = np.average(means, axis=0, weights=weights)
    return mean, np.average(variances + (means - mean) ** 2, axis=0, weights=weights)
