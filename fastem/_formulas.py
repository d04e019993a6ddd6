"""Closed forms that several layers share: for the conjugate families, and for choosing a model."""

import math

import numpy as np
from scipy.special import digamma, gammaln

from fastem._typing import Array

Values = Array | float


def log_beta(concentration: Array) -> Array:
    """The log normaliser of a Dirichlet over the last axis."""
    return gammaln(concentration).sum(axis=-1) - gammaln(concentration.sum(axis=-1))


def expected_log_shares(concentration: Array) -> Array:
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
    return log_beta(p) - log_beta(q) + ((q - p) * expected_log_shares(q)).sum(axis=-1)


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


def aic(log_likelihood: float, n_parameters: int) -> float:
    return 2 * (n_parameters - log_likelihood)
