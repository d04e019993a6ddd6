"""Rows in coordinates where no unit and no correlation favours one direction."""

import numpy as np

from fastem._formulas import per_count
from fastem._models.gaussian.layout import Layout
from fastem._typing import Array

_RIDGE = 1e-6  # so that a flat direction is not stretched without limit


def whitened(X: Array, weights: Array, layout: Layout, labels: Array | None = None) -> Array:
    """X, centred, such that a Gaussian of this layout would be round within each label's rows."""
    weights = weights / weights.sum()
    Z = X.astype(np.float64)
    Z -= Z[weights.argmax()].copy()
    if labels is None:
        errors = Z = Z - weights @ Z
    else:
        sums = np.transpose([np.bincount(labels, weights * column) for column in Z.T])
        errors = Z - per_count(sums, np.bincount(labels, weights)[:, None])[labels]
    variance = layout.natural_variance(weights @ errors**2)
    units = np.sqrt(np.where(variance > 0, variance, np.inf))
    if layout.is_diagonal or len(X) <= X.shape[1]:
        return Z / units
    errors = errors / units
    correlation = (errors.T * weights) @ errors + _RIDGE * np.eye(len(units))
    return Z @ (layout.factor(correlation) / units[:, None])
