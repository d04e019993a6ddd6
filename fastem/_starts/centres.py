"""Where the centres of k-means start."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import Rows
from fastem._kernels.passes.seeding import greedy_seeds
from fastem._models.partition import Partition
from fastem._starts.kmeans_search import improve
from fastem._typing import Array

# Takes rows, a number of centres and randomness; returns centres.
Seeder = Callable[[Rows, int, np.random.RandomState], Array]


@dataclass(frozen=True)
class CentreStart:
    n_clusters: int
    seeder: Seeder
    refine: bool
    is_given: bool = False  # so that the seeder reads no rows

    def centres(self, data: Dataset, rng: np.random.RandomState) -> Array:
        rows: Any = data if self.is_given and not self.refine else data.sample(self.n_clusters, rng)
        if self.seeder in (plus_plus_centres, random_centres):
            rows = rows.distinct(self.n_clusters)
        if not self.refine or self.n_clusters == 1:
            return self._seeds(rows, rng)
        chosen = representatives(rows, self.n_clusters, 128, rng)
        sample = rows if chosen is None else rows.subset(*chosen)
        return improve(sample, self._seeds(sample, rng), rng)

    def _seeds(self, rows: Rows, rng: np.random.RandomState) -> Array:
        centres = self.seeder(rows, self.n_clusters, rng)
        if np.abs(centres - rows.summary.mean).max() > math.sqrt(np.finfo(rows.dtype).max) / 1e3:
            raise ValueError(f"A starting centre is too far from X for {rows.dtype} distances.")
        return centres


def sample_size(n_rows: int, n_clusters: int, rows_per_cluster: int) -> int:
    size = max(4096, rows_per_cluster * n_clusters)
    return size if n_rows > 2 * size else n_rows


def representatives(
    rows: Rows, n_clusters: int, rows_per_cluster: int, rng: np.random.RandomState
) -> tuple[Array, Array] | None:
    """Indices and weights of rows on which any centres have about the same error as on all.

    Rows are kept more often, with less weight, where a rough clustering has a small cluster or a
    large error. A uniform sample would miss the rare, remote groups that dominate the inertia.
    Returns None if every row should be used.
    """
    weights = np.ones(len(rows.X)) if rows.relative_weights is None else rows.relative_weights
    size = sample_size(rows.n_weighted, n_clusters, rows_per_cluster)
    if size == rows.n_weighted:
        kept = np.flatnonzero(weights)
        return None if size == len(rows.X) else (kept, weights[kept])
    pilot = rows.subset(draw_rows(rows, max(1024, 32 * n_clusters), rng), None)
    partition = Partition(rows, n_clusters)
    counts = partition.assign(plus_plus_centres(pilot, n_clusters, rng)).counts / rows.weight_unit
    errors = weights * partition.errors()
    chances = weights * (size / 2 / n_clusters / np.maximum(counts, 1e-300))[partition.labels()]
    chances += errors * (size / 2 / (errors.sum() or 1))
    kept = np.flatnonzero(np.random.default_rng(rng.randint(2**31)).random(len(chances)) < chances)
    if len(kept) < n_clusters:  # a few rows hold nearly all of the weight
        kept = np.argpartition(chances, -n_clusters)[-n_clusters:]
    kept_weights = weights[kept] / np.minimum(chances[kept], 1)
    return kept, kept_weights


def draw_rows(rows: Rows, n_rows: int, rng: np.random.RandomState, replace: bool = True) -> Array:
    """The indices of rows drawn in proportion to their weights."""
    weights = rows.relative_weights
    chances = None if weights is None else weights / weights.sum()
    return rng.choice(len(rows.X), n_rows, replace, chances)


def random_seeds(rows: Rows, n_seeds: int, rng: np.random.RandomState) -> Array:
    return draw_rows(rows, n_seeds, rng, replace=False)


def plus_plus_seeds(rows: Rows, n_seeds: int, rng: np.random.RandomState) -> Array:
    """The indices of rows chosen by weighted, greedy k-means++."""
    block = next(rows.blocks())
    first = block.places[draw_rows(rows, 1, rng)[0]]
    uniforms = rng.random_sample((n_seeds, 3 + int(math.log(n_seeds))))
    places = greedy_seeds(block.strips, block.weights, rows.n_features, first, uniforms)
    row_at = np.empty(block.weights.size + 1, np.intp)
    row_at[block.places] = np.arange(len(block.places))
    return row_at[places]


def random_centres(rows: Rows, n_centres: int, rng: np.random.RandomState) -> Array:
    return rows.take(random_seeds(rows, n_centres, rng))


def plus_plus_centres(rows: Rows, n_centres: int, rng: np.random.RandomState) -> Array:
    return rows.take(plus_plus_seeds(rows, n_centres, rng))
