"""Covariances for components that have too few rows for one of their own.

Such a component is *weak*. Left alone it shrinks onto its rows, which then seem the likeliest of
all, though they are usually strays. So it starts with a covariance that it borrows from the other
components, and EM changes only its weight and mean. That still raises the bound. A flat component
with many rows is a real point mass, and is not weak. These rules are fastem's own.
"""

import math
from typing import NamedTuple

import numpy as np

from fastem._formulas import per_count
from fastem._models.gaussian.layout import Layout
from fastem._policy import POLICY
from fastem._typing import Array

# With this many times the others' covariance, a row at its mean is as likely as their usual row.
_LENT = math.e
_ROUNDING = 1e-10  # as a fraction of a variance


class Loan(NamedTuple):
    is_weak: Array  # for each covariance
    covariances: Array  # in which the weak ones have been replaced


def borrow(
    layout: Layout, covariances: Array, n_rows: Array, n_features: int, least: Array | float
) -> Loan | None:
    """None if no component is weak. Each has `n_rows`, and will get variances of `least`."""
    size = layout.wishart_terms(n_features)[0]
    behind = layout.pool(n_rows)
    is_small = behind < POLICY.small_rows * (size + 1)
    if not is_small.any():
        return None
    own, n_free = layout.stack(covariances), behind - layout.pool(np.minimum(n_rows, 1))
    lenders = behind if is_small.all() else behind * ~is_small
    lenders = lenders / lenders.sum()
    pooled = own.T @ lenders
    is_short = n_free @ (lenders > 0) < size
    if is_short and not layout.is_diagonal:  # it is singular too
        pooled = (pooled + np.diag(np.diag(pooled))) / 2

    def are_weak(n_spanned: int) -> Array:
        """The more rows a component has to spare, the less likely it is to be thin by chance."""
        thinnest = np.minimum(0.5, np.maximum(n_free - n_spanned + 1, 1) ** -POLICY.thinness_power)
        margins = (own - np.multiply.outer(thinnest, pooled)).reshape(covariances.shape)
        layout.diagonal(margins)[...] += least + _ROUNDING * layout.diagonal(covariances)
        return is_small & ~layout.are_positive(margins)

    is_weak = are_weak(size)
    if is_weak.any() and not layout.is_diagonal:  # its rows need span only what the others' do
        is_weak = are_weak(_rank(pooled))
    if not is_weak.any():
        return None

    # The less spread a component has of its own, the more it is lent.
    variances = layout.diagonal(covariances)
    usual = lenders @ variances
    spread = np.minimum(1, per_count(variances, usual).sum(axis=1) / max(1, np.sum(usual > 0)))
    lent = own / 2 + np.multiply.outer(_LENT + (0.5 - _LENT) * spread, pooled)
    return Loan(is_weak, np.where(is_weak, lent.T, own.T).T.reshape(covariances.shape))


def _rank(covariance: Array) -> int:
    units = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), 1))
    return int(np.sum(np.linalg.eigvalsh(covariance / units / units[:, None]) > _ROUNDING))
