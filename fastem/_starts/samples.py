"""The rows that a start looks at, where it need not or cannot look at all of them."""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.thinning import thinned
from fastem._kernels.micro.draws import Draws, draws_from, uniform
from fastem._kernels.runtime.routines import routine
from fastem._kernels.runtime.vectors import integers
from fastem._models.gaussian.components import GaussianParams, Gaussians
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.mixture import MixtureParams
from fastem._models.neighbours import neighbours
from fastem._policy import POLICY, pilot_size
from fastem._starts.seeds import draw_rows, plus_plus_centres
from fastem._typing import Array, DType

# Components this many times narrower than the rows give nearly all of a row to the nearest.
_SHARPNESS = 100


def starting_rows(data: Dataset, n_clusters: int, rng: np.random.RandomState) -> InMemory:
    """All the rows, if they are in memory. Of chunks, a sample that keeps small, remote groups.

    That takes two readings: for a rough clustering, and for the rows that are far from it.
    """
    rows = data.sample(n_clusters, rng)
    if rows.n_rows >= data.n_weighted or n_clusters == 1:
        return rows
    variance = data.statistics.scale.variance
    units = np.sqrt(np.where(variance > 0, variance, 1))
    pilot, n_rough = _pilot(rows, n_clusters, rng)
    pilot = mean_filled(pilot)
    centres = plus_plus_centres(pilot.rescaled(units), n_rough, rng)
    centre = data.statistics.scale.centre
    sharp = np.broadcast_to(_SHARPNESS / units, centres.shape)
    rough = MixtureParams(
        np.ones(n_rough), Gaussians(LAYOUTS["diag"], centre + centres * units, sharp)
    )
    measure = functools.partial(_errors, rough, centre if data.has_missing else None, data.dtype)
    usual = float(np.mean(measure(pilot.X))) + 1e-30
    rate = rows.n_rows / data.n_weighted
    return thinned(data, rows.n_rows, functools.partial(_favour, measure, usual, rate))


def _pilot(rows: InMemory, n_clusters: int, rng: np.random.RandomState) -> tuple[InMemory, int]:
    """The rows for a rough clustering, and the number of its centres."""
    size = min(n_clusters, POLICY.most_pilot_clusters)
    return rows.subset(draw_rows(rows, pilot_size(size), rng), None), size


def _errors(rough: GaussianParams, filling: Array | None, dtype: DType, X: Array) -> Array:
    """About the squared distance from the nearest mean. A scorer reads the rows where they lie."""
    X = X if filling is None else np.where(np.isnan(X), filling, X)
    peak = np.log(rough.components.factors[0] / math.sqrt(2 * math.pi)).sum()
    return np.maximum(peak - rough.infer(X, "evidence", dtype), 0) * (2 / _SHARPNESS**2)


def _favour(measure: Callable[[Array], Array], usual: float, rate: float, X: Array) -> Array:
    """Half by weight, and half by error; but a chunk gives only a few rows more than its share."""
    errors = np.minimum(measure(X) / usual, 2 / rate)
    most = 2 * len(X) + POLICY.sample_rows_per_cluster / rate
    return (1 + errors * min(1, most / (errors.sum() or 1))) / 2


def mean_filled(rows: InMemory) -> InMemory:
    if not rows.has_missing:
        return rows
    centre = rows.statistics.scale.centre.astype(rows.dtype)
    return rows.filled_as(np.where(np.isnan(rows.X), centre, rows.X))


def sample_size(n_rows: int, n_clusters: int, rows_per_cluster: int) -> int:
    """All the rows, unless a sample would leave out over half of them."""
    size = max(POLICY.least_sample_rows, rows_per_cluster * n_clusters)
    return size if n_rows > 2 * size else n_rows


def standing_for(
    rows: InMemory,
    units: Array,
    n_clusters: int,
    rows_per_cluster: int,
    rng: np.random.RandomState,
    outline: InMemory | None = None,
) -> InMemory:
    """The `representatives` of these rows, or of any `outline`, with distances in these units."""
    points = (outline or mean_filled(rows)).rescaled(units)
    chosen = representatives(points, n_clusters, rows_per_cluster, rng)
    return rows if chosen is None else rows.subset(chosen[0], chosen[1] * rows.weight_unit)


def representatives(
    rows: InMemory, n_clusters: int, rows_per_cluster: int, rng: np.random.RandomState
) -> tuple[Array, Array] | None:
    """Indices and weights of rows on which any centres have about the same error as on all.

    Rows are kept more often, with less weight, where a rough clustering has a small cluster or a
    large error. A uniform sample would miss the rare, remote groups that dominate the inertia. This
    is the importance sample of Bachem, Lucic and Krause (2017), "Practical coreset constructions
    for machine learning". Returns None if every row should be used.
    """
    weights = np.empty(0) if rows.relative_weights is None else rows.relative_weights
    size = sample_size(rows.n_weighted, n_clusters, rows_per_cluster)
    if size == rows.n_weighted:
        return None if size == rows.n_rows else (np.flatnonzero(weights), weights[weights > 0])
    pilot, n_rough = _pilot(rows, n_clusters, rng)
    found = neighbours(rows, plus_plus_centres(pilot, n_rough, rng), "labels", "errors")
    sizes = n_rough, n_clusters, size
    return _draw_by_error(found.labels, found.errors, weights, sizes, draws_from(rng))


@routine
def _draw_by_error(
    labels: Array, errors: Array, weights: Array, sizes: tuple[int, int, int], draws: Draws
) -> tuple[Array, Array]:
    """The `representatives` for a rough clustering. Empty `weights` count as ones.

    The `sizes` are the number of its centres, and the least and the usual number of rows to draw.
    """
    n_clusters, least, size = sizes
    counts, inertia, has_weights = np.zeros(n_clusters), 0.0, len(weights) > 0
    for i in range(len(labels)):
        weight = weights[i] if has_weights else 1.0
        if weight > 0:  # a weightless row's error may be infinite
            counts[labels[i]] += weight
            inertia += weight * errors[i]
    # Half of the sample is spread evenly over the clusters, and half follows the errors.
    for k in range(n_clusters):
        counts[k] = 0.5 / n_clusters / max(counts[k], 1e-300)
    per_error, wanted = 0.5 / inertia if inertia > 0 else 0.0, float(size)
    while True:
        kept, found, count = integers(2 * size + 64), np.zeros(2 * size + 64), 0
        for i in range(len(labels)):
            weight = weights[i] if has_weights else 1.0
            chance = wanted * weight * (counts[labels[i]] + per_error * errors[i])
            if uniform(draws) < chance and count < len(kept):
                kept[count], found[count], count = i, weight / min(chance, 1.0), count + 1
        if count >= least:
            return kept[:count], found[:count]
        wanted *= 16  # a few rows hold nearly all of the weight
