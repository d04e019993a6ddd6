"""The floor as part of the objective: what is added to a covariance, and what that costs.

A component that shrinks onto repeated values has a likelihood that only the floor limits. Adding R
to a covariance Σ is the M-step for the expected log density of x + ε, where ε ~ N(0, R), which is
the usual one less ½ tr(Σ⁻¹R). Scored that way, a spike gains nothing. For a column on a grid of
step h, R = h² / 12 is the variance of its rounding.

R is added, and charged for, only in directions where a component is narrow: in full where it is
flat, and not at all from `POLICY.rounding_reach` times R. So a component of ordinary width is
fitted by plain maximum likelihood. That taper is fastem's own.
"""

import math
from typing import NamedTuple

import numpy as np

from fastem._kernels.runtime.compiler import inlined
from fastem._kernels.runtime.lapack import eigenvalues, product
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, routine
from fastem._models.gaussian.blocks import (
    add_variance,
    blend,
    diagonal,
    factor,
    is_positive,
    precision,
    precision_at,
)
from fastem._policy import POLICY
from fastem._typing import Array


@by_reference
class Limits(NamedTuple):
    """A `Floor`, as routines take it. Its arrays have an entry for each row of a block."""

    value: Array  # added to every variance
    rounding: Array  # R
    is_charged: bool  # if not, the floor is scikit-learn's
    most_inflation: float  # of a feature's variance over its variance given all the others


@routine
def factor_within(limits: Limits, covariance: Array, out: Array) -> bool:
    """As `factor`, but it refuses a covariance that is too near to singular."""
    is_regular = factor(covariance, out)
    for i in range(len(out)):
        is_regular &= diagonal(covariance, i) * precision_at(out, i) <= limits.most_inflation
    return is_regular


@inlined
def fraction_at(fractions: Array, c: int) -> float:
    return fractions[c] if len(fractions) else 1.0


@jitable
def add_values(limits: Limits, covariances: Array, fractions: Array) -> None:
    for c in range(len(covariances)):
        for i in range(covariances.shape[1]):
            add_variance(covariances[c], i, fraction_at(fractions, c) * limits.value[i])


@jitable
def add_floor(limits: Limits, covariances: Array, fractions: Array) -> tuple[Array, bool]:
    """Add each one's fraction of the floor. Return their factors, and whether all have one."""
    factors, are_regular = np.zeros(covariances.shape), True
    add_values(limits, covariances, fractions)
    for c in range(len(covariances)):
        covariance, root, fraction = covariances[c], factors[c], fraction_at(fractions, c)
        is_regular = factor_within(limits, covariance, root)
        may_widen = limits.is_charged and fraction > 0
        if may_widen and (not is_regular or len(find_narrowness(limits, root)) > 0):
            # This is the exact M-step for `charges`.
            share = fraction / (POLICY.rounding_reach - 1 + fraction)
            blend(covariance, 1.0, shortfall(limits, covariance), share)
            is_regular = factor_within(limits, covariance, root)
        are_regular &= is_regular
    return factors, are_regular


@routine
def charges(limits: Limits, factors: Array, n_features: int) -> Array:
    """What each row's score pays for the floor, under each covariance."""
    found = np.zeros(len(factors))
    for c in range(len(factors) * limits.is_charged):
        root, charge = factors[c], -POLICY.free_floor
        for i in range(len(root)):
            charge += precision_at(root, i) * limits.value[i]
        charge, narrowness = max(charge, 0.0), find_narrowness(limits, root)
        if len(narrowness) > 1 and root.shape[1] > 1:
            for i, value in enumerate(eigenvalues(narrowness, False)):
                narrowness[i, i] = value
        for i in range(len(narrowness)):
            ratio = max(diagonal(narrowness, i), 1.0)
            charge += (ratio - 1 - math.log(ratio)) / (POLICY.rounding_reach - 1)
        found[c] = charge / 2 * (n_features / len(root))
    return found


@jitable
def find_narrowness(limits: Limits, root: Array) -> Array:
    """The precision in units of the taper's reach; or no rows, if all of it is under 1."""
    trace = 0.0
    for i in range(len(root)):
        trace += precision_at(root, i) * limits.rounding[i]
    if not trace * POLICY.rounding_reach > 1:
        return root[:0]
    scaled = root.copy()
    for i in range(len(root)):
        for j in range(root.shape[1]):
            scaled[i, j] *= math.sqrt(POLICY.rounding_reach * limits.rounding[i])
    found = precision(scaled)
    blend(scaled, 0.0, found, -1.0)
    for i in range(len(root)):
        add_variance(scaled, i, 1.0)
    return root[:0] if is_positive(scaled) else found


@jitable
def shortfall(limits: Limits, covariance: Array) -> Array:
    """What it lacks of the taper's reach, in the directions where it has less."""
    size, reach = len(covariance), POLICY.rounding_reach
    sums, axes = covariance.copy(), np.zeros(covariance.shape)
    if covariance.shape[1] == 1:
        for i in range(size):
            axes[i, 0] = max(reach * limits.rounding[i] - covariance[i, 0], 0.0)
        return axes
    # By way of their sum, since either may be singular, and their ratio may be huge.
    roots, units = np.zeros(size), np.zeros(size)
    for i in range(size):
        sums[i, i] += reach * limits.rounding[i]
        roots[i] = math.sqrt(reach * limits.rounding[i])
        units[i] = math.sqrt(max(sums[i, i], 1e-307))
    for i in range(size):
        for j in range(size):
            sums[i, j] = sums[i, j] / units[i] / units[j] + 1e-12 * (i == j)
    if not factor(sums, axes):
        return np.zeros(covariance.shape)
    for i in range(size):
        for j in range(size):
            axes[i, j] *= roots[i] / units[i]
    axes = precision(axes)
    parts = eigenvalues(axes, True)
    for i in range(size):
        for j in range(size):
            axes[i, j] *= roots[j] * math.sqrt(2 - 1 / max(parts[i], 0.5))
    found = product(axes, axes, True, False)
    for i in range(size):
        for j in range(i):
            found[i, j] = found[j, i]
    return found
