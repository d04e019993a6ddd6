"""Loans and the floor, for covariances that must meet a constraint.

Both change the components' own covariances, and the constraint is applied last. So it always holds.
"""

import numpy as np

from fastem._kernels.runtime.routines import jitable
from fastem._kernels.runtime.vectors import sum_of
from fastem._models.gaussian.blocks import blend, copy_block, log_determinant, precision
from fastem._models.gaussian.borrowing import lend, may_be_weak
from fastem._models.gaussian.constraints import (
    EVERYTHING,
    NO_AXES,
    VOLUME,
    Constraint,
    likeliest_under,
)
from fastem._models.gaussian.moments import Statistics
from fastem._models.gaussian.taper import (
    Limits,
    add_values,
    charges,
    factor_within,
    find_narrowness,
    fraction_at,
    shortfall,
)
from fastem._policy import POLICY
from fastem._typing import Array


@jitable
def floored_within(
    constraint: Constraint, limits: Limits, found: Statistics, row_weight: float, earlier: Array
) -> tuple[Array, Array, bool]:
    """As `floored`, for maximum likelihood."""
    stack, counts, n_features = found.scatter, found.counts, found.means.shape[1]
    own, fractions = stack.copy(), counts[:0]
    if limits.is_charged and row_weight > 0:
        are_strong = _lend(constraint, stack, counts, row_weight, limits, earlier)
        fractions = are_strong if len(earlier) else fractions
    add_values(limits, stack, fractions)
    result, factors, are_regular = _widened(constraint, limits, stack, fractions, counts, earlier)
    costs = charges(limits, factors[: len(factors) * are_regular], n_features)
    # What a weak or a narrow component shares with others moves without regard to its rows. So the
    # step could lower the bound, and EM could go round in circles.
    is_inexact = sum_of(fractions) < len(fractions) or sum_of(costs) > 0
    if is_inexact and are_regular and len(earlier):
        before, were_regular = _factors(limits, earlier)
        gain = _expected(own, counts, factors, costs, n_features)
        if were_regular:
            gain -= _expected(own, counts, before, charges(limits, before, n_features), n_features)
        if were_regular and gain < 0:
            # A start need not meet the constraint.
            result = likeliest_under(constraint, earlier, counts, earlier)
            factors, are_regular = _factors(limits, result)
            costs = charges(limits, factors[: len(factors) * are_regular], n_features)
    for k in range(len(stack)):
        copy_block(result[k], stack[k])
    return factors, costs, are_regular


@jitable
def _lend(
    constraint: Constraint,
    covariances: Array,
    counts: Array,
    row_weight: float,
    limits: Limits,
    earlier: Array,
) -> Array:
    """`lend`. What is shared can collapse only if all the rows together are too few."""
    size, is_any_small = covariances.shape[2], False
    n_free = sum_of(counts) / row_weight - len(counts)
    is_shape_weak = size > 1 and n_free <= POLICY.rows_per_dimension * size
    if constraint.axes != NO_AXES or constraint.shared == VOLUME or is_shape_weak:
        return lend(covariances, counts, row_weight, limits, earlier, size)
    for k in range(len(counts)):
        is_any_small |= may_be_weak(counts[k] / row_weight, 1)
    if constraint.shared == EVERYTHING or not is_any_small:
        return counts[:0]
    # Only the volume is its own, which a few rows are enough to give.
    judged = covariances.copy()
    add_values(limits, judged, counts[:0])
    judged = likeliest_under(constraint, judged, counts, earlier)
    are_strong = lend(judged, counts, row_weight, limits, earlier, 1)
    for k in range(len(counts)):
        blend(covariances[k], are_strong[k], judged[k], 1 - are_strong[k])
    return are_strong


@jitable
def _widened(
    constraint: Constraint,
    limits: Limits,
    own: Array,
    fractions: Array,
    counts: Array,
    earlier: Array,
) -> tuple[Array, Array, bool]:
    """The constrained covariances, their factors, and whether all have one.

    The M-step for `charges` has no closed form here. So each component's own covariance gets what
    would be exact without a constraint, but for the directions in which the constraint leaves it
    narrow, and the constraint is applied again.
    """
    found = likeliest_under(constraint, own, counts, earlier)
    (factors, are_regular), are_wide = _factors(limits, found), True
    for k in range(len(own) * limits.is_charged):
        if not are_regular or len(find_narrowness(limits, factors[k])):
            lacking, are_wide = shortfall(limits, found[k] if are_regular else own[k]), False
            blend(own[k], 1.0, lacking, fraction_at(fractions, k) / POLICY.rounding_reach)
    if not are_wide:
        found = likeliest_under(constraint, own, counts, found if are_regular else earlier)
        factors, are_regular = _factors(limits, found)
    return found, factors, are_regular


@jitable
def _factors(limits: Limits, covariances: Array) -> tuple[Array, bool]:
    factors, are_regular = np.zeros(covariances.shape), True
    for k in range(len(factors)):
        are_regular &= factor_within(limits, covariances[k], factors[k])
    return factors, are_regular


@jitable
def _expected(own: Array, counts: Array, factors: Array, costs: Array, n_features: int) -> float:
    """What an M-step is to raise, for components whose rows have their `own` covariances."""
    found, (_, height, width) = 0.0, own.shape
    for k in range(len(own)):
        inverse, trace = precision(factors[k]), 0.0
        for i in range(height):
            for j in range(width):
                trace += own[k, i, j] * inverse[i, j] * (n_features / height)
        found += counts[k] * (log_determinant(factors[k], n_features) - trace / 2 - costs[k])
    return found
