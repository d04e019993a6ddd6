"""Two groups' means, pooled without loss of digits."""

import numpy as np

from fastem._kernels.runtime.routines import routine
from fastem._typing import Array


@routine
def pool_means(
    counts: Array, means: Array, other_counts: Array, other_means: Array
) -> tuple[Array, Array, Array]:
    """The means of two groups together, and the d and n for which their scatter gains n d dᵀ.

    Chan, Golub and LeVeque (1983), "Algorithms for computing the sample variance". There is a row
    of means for each count. Where neither group has any weight, the first one's mean stays.
    """
    pooled, differences, between = np.zeros(means.shape), np.zeros(means.shape), counts.copy()
    for k in range(len(counts)):
        total = counts[k] + other_counts[k]
        total = total if total > 0 else 1.0
        between[k] *= other_counts[k] / total
        for j in range(means.shape[1]):
            differences[k, j] = other_means[k, j] - means[k, j]
            # Moving from the heavier group's mean loses no digits, however far the lighter one is.
            if counts[k] < other_counts[k]:
                pooled[k, j] = other_means[k, j] - counts[k] / total * differences[k, j]
            else:
                pooled[k, j] = means[k, j] + other_counts[k] / total * differences[k, j]
    return pooled, differences, between
