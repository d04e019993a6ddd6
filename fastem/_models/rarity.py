"""Which rows a sample must not lose: those of small components, and those far from any."""

from collections.abc import Callable

import numpy as np

from fastem._policy import POLICY
from fastem._typing import Array


def rarity(evidence: Array, n_features: int, weights: Array, labels: Callable[[], Array]) -> Array:
    """How many times likelier than usual each row should be drawn. For most that is exactly 1.

    `evidence` is each row's log density, which is overwritten. This rule is fastem's own.
    """
    some = np.sort(evidence[:: 1 + len(evidence) // 255])
    # A usual row's log density is within about D / 2 of the median.
    found = np.subtract(max(some[len(some) // 2], -1e30), evidence, out=evidence)
    np.clip(found * (1 / (n_features + 4)), 1, 1e6, out=found)
    found *= found
    boosts = POLICY.least_sampled_fraction / len(weights) / np.maximum(weights, 1e-12)
    return np.maximum(found, boosts[labels()], out=found) if boosts.max() > 2 else found
