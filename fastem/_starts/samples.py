"""The rows that a start looks at, where it need not or cannot look at all of them."""

import numpy as np

from fastem._data.in_memory import InMemory
from fastem._models.kmeans import neighbours
from fastem._policy import POLICY, pilot_size
from fastem._starts.seeds import draw_rows, plus_plus_centres
from fastem._typing import Array


def sample_size(n_rows: int, n_clusters: int, rows_per_cluster: int) -> int:
    """All the rows, unless a sample would leave out over half of them."""
    size = max(POLICY.least_sample_rows, rows_per_cluster * n_clusters)
    return size if n_rows > 2 * size else n_rows


def representatives(
    rows: InMemory, n_clusters: int, rows_per_cluster: int, rng: np.random.RandomState
) -> tuple[Array, Array] | None:
    """Indices and weights of rows on which any centres have about the same error as on all.

    Rows are kept more often, with less weight, where a rough clustering has a small cluster or a
    large error. A uniform sample would miss the rare, remote groups that dominate the inertia. This
    is the importance sample of Bachem, Lucic and Krause (2017), "Practical coreset constructions
    for machine learning". Returns None if every row should be used.
    """
    weights = np.ones(rows.n_rows) if rows.relative_weights is None else rows.relative_weights
    size = sample_size(rows.n_weighted, n_clusters, rows_per_cluster)
    if size == rows.n_weighted:
        kept = np.flatnonzero(weights)
        return None if size == rows.n_rows else (kept, weights[kept])
    pilot = rows.subset(draw_rows(rows, pilot_size(n_clusters), rng), None)
    found = neighbours(rows, plus_plus_centres(pilot, n_clusters, rng), "labels", "errors")
    counts = np.bincount(found.labels, weights, n_clusters)
    errors = weights * np.where(weights > 0, found.errors, 0)  # a weightless row's may be infinite
    # Half of the sample is spread evenly over the clusters, and half follows the errors.
    chances = weights * (size / 2 / n_clusters / np.maximum(counts, 1e-300))[found.labels]
    chances += errors * (size / 2 / (errors.sum() or 1))
    kept = np.flatnonzero(np.random.default_rng(rng.randint(2**31)).random(len(chances)) < chances)
    if len(kept) < n_clusters:  # a few rows hold nearly all of the weight
        kept = np.argpartition(chances, -n_clusters)[-n_clusters:]
    return kept, weights[kept] / np.minimum(chances[kept], 1)
