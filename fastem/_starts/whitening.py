"""Rows in coordinates where no unit and no correlation favours one direction."""

import math

import numpy as np

from fastem._kernels.runtime.lapack import product
from fastem._kernels.runtime.routines import routine
from fastem._kernels.runtime.vectors import argmax, sum_of, sums_by_label
from fastem._models.gaussian.blocks import factor
from fastem._typing import Array

_RIDGE = 1e-6  # so that a flat direction is not stretched without limit


@routine
def whitened(X: Array, weights: Array, labels: Array, size: int, block: tuple[int, ...]) -> Array:
    """X, such that a Gaussian with blocks of this shape would be round within each label's rows.

    It is centred on the mean of one of the `size` labels.
    """
    (n_rows, n_features), heaviest, total = X.shape, argmax(weights), sum_of(weights)
    counts, means = sums_by_label(labels, weights, size), np.zeros((size, n_features))
    Z, errors, variances = np.zeros(X.shape), np.zeros(X.shape), np.zeros(n_features)
    for i in range(n_rows):
        share = weights[i] / counts[labels[i]]
        for j in range(n_features):
            Z[i, j] = X[i, j] - X[heaviest, j]
            means[labels[i], j] += share * Z[i, j]
    for i in range(n_rows):
        root = math.sqrt(weights[i] / total)
        for j in range(n_features):
            errors[i, j] = root * (Z[i, j] - means[labels[i], j])
            variances[j] += errors[i, j] * errors[i, j]
    scales, average = np.zeros(n_features), sum_of(variances) / n_features
    for j in range(n_features):
        variance = variances[j] if block[0] > 1 else average
        scales[j] = 1 / math.sqrt(variance) if variance > 0 else 0.0
    for i in range(n_rows):
        for j in range(n_features):
            Z[i, j] = (Z[i, j] - means[labels[heaviest], j]) * scales[j]
            errors[i, j] *= scales[j]
    if block[1] == 1 or n_rows <= n_features:
        return Z
    correlation = product(errors, errors, True, False)
    for j in range(n_features):
        correlation[j, j] += _RIDGE
    return product(Z, correlation, False, False) if factor(correlation, correlation) else Z
