"""Each feature's scale within clusters, which no far value and no distance between clusters moves.

A column's values are cut wherever a gap is many times wider than the groups that this leaves. The
variance is pooled within those groups. So on most columns it is simply the variance. This estimate
is fastem's own.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fastem._kernels.passes.spacings import read_spacings
from fastem._policy import POLICY
from fastem._typing import Array

_FRACTIONS = np.random.default_rng(0).random(POLICY.most_scale_rows)


class Scale(NamedTuple):
    centre: Array  # a point among the values
    variance: Array  # 0 only for a constant
    step: Array  # of the grid that the values lie on, or 0


@dataclass(frozen=True)
class Glimpse:
    """A few of the rows, from which the scale is found if it is ever needed."""

    X: Array
    weights: Array | None

    @classmethod
    def of(cls, X: Array, weights: Array | None, is_rough: bool = False) -> Self:
        """The draw is fixed, so that a fit from a given start needs no seed."""
        size = max(POLICY.least_scale_rows, 0 if is_rough else POLICY.scale_cells // X.shape[1])
        size, n_rows = min(size, POLICY.most_scale_rows), len(X)
        if weights is not None and np.count_nonzero(weights) <= size:
            return cls(X[weights > 0], weights[weights > 0])
        if n_rows <= size:
            return cls(X.copy(), None)
        if weights is None:  # one row from each of `size` equal runs
            edges = np.arange(size + 1) * n_rows // size
            places = edges[:-1] + (_FRACTIONS[:size] * (edges[1:] - edges[:-1])).astype(np.intp)
            return cls(X[places], None)
        # Half of the draws ignore the weights, so that a few heavy rows cannot hide all the others.
        chances = size / 2 * (weights / weights.sum() + (weights > 0) / np.count_nonzero(weights))
        kept = np.flatnonzero(np.random.default_rng(n_rows).random(n_rows) < chances)
        return cls(X[kept], weights[kept] / np.minimum(chances[kept], 1))

    def scale(self) -> Scale:
        columns = self.X.T.astype(np.float64, order="C")
        if self.weights is None:
            weights = np.ones(columns.shape)
        else:
            weights = self.weights[columns.argsort(axis=1)]
        columns.sort(axis=1)
        found = np.zeros((3, len(columns)))
        rules = float(POLICY.far_gap), POLICY.grouped_fraction, POLICY.grouped_spare_values
        read_spacings(columns, weights, *rules, found)
        return Scale(*found)
