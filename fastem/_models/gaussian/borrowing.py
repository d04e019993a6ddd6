"""Covariances for components that have too few rows for one of their own.

Such a component is *weak*. Left alone it shrinks onto its rows, which then seem the likeliest of
all, though they are usually strays. So it starts with a covariance that it borrows from the other
components, and EM changes only its weight and mean. That still raises the bound. A flat component
with many rows is a real point mass, and is not weak. These rules are fastem's own.
"""

import math
from typing import NamedTuple

import numpy as np

from fastem._kernels.runtime.lapack import eigenvalues
from fastem._kernels.runtime.routines import jitable, routine
from fastem._models.gaussian.blocks import (
    add_variance,
    blend,
    copy_block,
    diagonal,
    is_positive,
    owner,
    pooled,
)
from fastem._models.gaussian.layout import Layout
from fastem._models.gaussian.taper import Limits
from fastem._policy import POLICY
from fastem._typing import Array

# With this many times the others' covariance, a row at its mean is as likely as their usual row.
_LENT = math.e
_ROUNDING = 1e-10  # as a fraction of a variance


class Loan(NamedTuple):
    is_weak: Array  # for each covariance
    covariances: Array  # in which the weak ones have been replaced


def borrow(layout: Layout, covariances: Array, n_rows: Array) -> Loan | None:
    """None if no component is weak."""
    stack = layout.blocks(covariances).copy()
    zeros = np.zeros(stack.shape[1])
    limits = Limits(zeros, zeros, False, math.inf)
    fractions = lend(stack, n_rows, 1.0, limits, stack[:0], stack.shape[2])
    return None if fractions.all() else Loan(fractions == 0, stack.reshape(covariances.shape))


@jitable
def may_be_weak(n_rows: float, size: int) -> bool:
    """For a component whose blocks are this wide."""
    return n_rows < POLICY.small_rows * (size + 1)


@routine
def lend(
    covariances: Array, counts: Array, row_weight: float, limits: Limits, earlier: Array, size: int
) -> Array:
    """Replace a stack's weak covariances: by the `earlier` ones if there are any, or by a loan.

    Each is yet to get its floor, and its rows must span `size` dimensions. The result is 0 for the
    weak, and 1 for the others.
    """
    behind = pooled(counts, covariances)
    is_strong, n_free, n_small = np.zeros(len(behind)), np.zeros(len(behind)), 0
    for k in range(len(counts)):
        n_free[owner(covariances, k)] += max(counts[k] / row_weight - 1, 0.0)
    for c in range(len(behind)):
        is_strong[c] = 1
        n_small += may_be_weak(behind[c] / row_weight, size)
    if n_small == 0:
        return is_strong

    usual, weight, n_lent = np.zeros(covariances.shape[1:]), 0.0, 0.0
    for c in range(len(behind)):
        if behind[c] > 0 and (
            n_small == len(behind) or not may_be_weak(behind[c] / row_weight, size)
        ):
            weight, n_lent = weight + behind[c], n_lent + n_free[c]
            blend(usual, 1 - behind[c] / weight, covariances[c], behind[c] / weight)
    for i in range(size if n_lent < size else 0):  # it is singular too
        for j in range(size):
            usual[i, j] *= 1 if i == j else 0.5

    rank = -1
    for c in range(len(behind)):
        own = covariances[c]
        if not may_be_weak(behind[c] / row_weight, size):
            continue
        if not _is_thin(own, usual, n_free[c], size, limits):
            continue
        if size > 1:  # its rows need span only what the others' do
            rank = _rank(usual) if rank < 0 else rank
            if not _is_thin(own, usual, n_free[c], rank, limits):
                continue
        is_strong[c] = 0
        if len(earlier):
            copy_block(earlier[c], own)
        else:
            blend(own, 0.5, usual, _LENT + (0.5 - _LENT) * _spread(own, usual))
    return is_strong


@jitable
def _is_thin(own: Array, usual: Array, n_free: float, n_spanned: int, limits: Limits) -> bool:
    """The more rows a component has to spare, the less likely it is to be thin by chance."""
    margin, n_spare = own.copy(), n_free - math.floor(POLICY.rows_per_dimension * n_spanned)
    blend(margin, 1.0, usual, -min(0.5, max(n_spare + 1, 1.0) ** -float(POLICY.thinness_power)))
    for i in range(len(own)):
        add_variance(margin, i, limits.value[i] + limits.rounding[i] + _ROUNDING * diagonal(own, i))
    return not is_positive(margin)


@jitable
def _spread(own: Array, usual: Array) -> float:
    """From 0 to 1. The less spread a component has of its own, the more it is lent."""
    ratios, n_varying = 0.0, 0
    for i in range(len(own)):
        is_varying = diagonal(usual, i) > 0
        ratios += diagonal(own, i) / (diagonal(usual, i) if is_varying else 1.0)
        n_varying += is_varying
    return min(1.0, ratios / max(1, n_varying))


@jitable
def _rank(covariance: Array) -> int:
    correlation, rank = covariance.copy(), 0
    for i in range(len(covariance)):
        unit = math.sqrt(covariance[i, i]) if covariance[i, i] > 0 else 1.0
        for j in range(len(covariance)):
            correlation[i, j] /= unit
            correlation[j, i] /= unit
    values = eigenvalues(correlation, False)
    for i in range(len(values)):
        rank += values[i] > _ROUNDING
    return rank
