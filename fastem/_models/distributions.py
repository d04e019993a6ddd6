"""Normalisers and divergences of the conjugate distributions, for one distribution at a time."""

import math

from scipy import special

from fastem._kernels.runtime.routines import compiled_as, jitable
from fastem._kernels.runtime.vectors import sum_of
from fastem._typing import Array

# −B₂ₙ / 2n, from Bernoulli's numbers, highest power first.
_DIGAMMA_SERIES = -1 / 12, 691 / 32760, -1 / 132, 1 / 240, -1 / 252, 1 / 120, -1 / 12


def _digamma(x: float) -> float:
    """For positive x. Abramowitz and Stegun (1964), formulas 6.3.5 and 6.3.18."""
    found = series = 0.0
    while 0 < x < 10:
        found, x = found - 1 / x, x + 1
    for term in _DIGAMMA_SERIES:
        series = (series + term) / (x * x)
    return found + math.log(x) - 0.5 / x + series


@compiled_as(_digamma)
def digamma(x: float) -> float:
    return special.digamma(x)


@jitable
def trigamma(x: float) -> float:
    """For positive x. It is the derivative of `_digamma`, term by term."""
    found = series = 0.0
    while 0 < x < 20:
        found, x = found + 1 / (x * x), x + 1
    for i, term in enumerate(_DIGAMMA_SERIES):
        series = (series - 2 * (len(_DIGAMMA_SERIES) - i) * term) / (x * x)
    return found + (1 + 0.5 / x + series) / x


@compiled_as(lambda x: math.lgamma(x))
def log_gamma(x: float) -> float:
    return special.gammaln(x)


@jitable
def log_beta(concentration: Array) -> float:
    """The log normaliser of a Dirichlet."""
    found = -log_gamma(sum_of(concentration))
    for k in range(len(concentration)):
        found += log_gamma(concentration[k])
    return found


@jitable
def log_multigamma(size: int, dof: float) -> float:
    """log Γ_size(dof / 2)."""
    found = size * (size - 1) / 4 * math.log(math.pi)
    for i in range(size):
        found += log_gamma((dof - i) / 2)
    return found


@jitable
def multidigamma(size: int, dof: float) -> float:
    """The derivative of log Γ_size at dof / 2."""
    found = 0.0
    for i in range(size):
        found += digamma((dof - i) / 2)
    return found


@jitable
def kl_dirichlet(q: Array, p: Array) -> float:
    found, whole = log_beta(p) - log_beta(q), digamma(sum_of(q))
    for k in range(len(q)):
        found += (q[k] - p[k]) * (digamma(q[k]) - whole)
    return found


@jitable
def kl_gaussian(size: int, trace: float, log_det: float, distance: float) -> float:
    """From the trace and log-determinant of Σ_p⁻¹ Σ_q, and the means' squared distance in Σ_p."""
    return (trace - size - log_det + distance) / 2


@jitable
def kl_wishart(size: int, q_dof: float, p_dof: float, trace: float, log_det: float) -> float:
    """From the trace and log-determinant of W_p⁻¹ W_q, where W is the scale."""
    of_scales = q_dof * (trace - size) - p_dof * log_det
    of_dofs = log_multigamma(size, p_dof) - log_multigamma(size, q_dof)
    return (of_scales + (q_dof - p_dof) * multidigamma(size, q_dof)) / 2 + of_dofs
