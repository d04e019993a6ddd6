"""Where a mixture starts. Distances are in each feature's own spread, so units do not matter."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import Rows
from fastem._engine.loop import Loop
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.layout import SHAPES, Layout
from fastem._models.gaussian.moments import Moments, take_moments
from fastem._models.kmeans import labels_or_centres_still, lloyd
from fastem._starts.centres import CentreStart, plus_plus_centres, plus_plus_seeds, random_seeds
from fastem._typing import Array


class Start(Protocol):
    @property
    def n_components(self) -> int: ...

    def moments(self, rows: Any, shape: Layout, rng: np.random.RandomState) -> Moments:
        """What the first M-step works from. The rows are left packed in an order to suit."""


@dataclass(frozen=True)
class Split:
    """A start from a hard split of the rows among the components."""

    n_components: int
    method: str | Array  # one of scikit-learn's `init_params`, or a label for each row
    means: Array | None = None  # if given, each row goes to the nearest, whatever the method
    search: bool = False  # improve the centres of k-means
    units: Array | None = None  # in which to measure each feature, if not `natural_units`
    most_steps: int = 300  # of k-means

    @property
    def is_random(self) -> bool:
        return isinstance(self.method, str) and self.means is None and not self._is_trivial

    @property
    def _is_trivial(self) -> bool:
        return self.n_components == 1 and isinstance(self.method, str) and self.method == "kmeans"

    def moments(self, rows: Rows, shape: Layout, rng: np.random.RandomState) -> Moments:
        labels, seeds = self.labels(rows, shape, rng)
        return self.completed(self.cells(rows, shape, labels), seeds, rows)

    def cells(self, rows: Rows, shape: Layout, labels: Array) -> Moments:
        block = rows.pack(labels)
        block_labels = block.lay_out(labels)
        # Any member is near enough to take sums about. Sorting has put each label in one run.
        firsts = np.searchsorted(block_labels.ravel()[: rows.n_weighted], range(self.n_components))
        members = block.rows_at(np.minimum(firsts, rows.n_weighted - 1))
        return take_moments(block, shape, block_labels, members)

    def completed(self, moments: Moments, seeds: Array | None, rows: Dataset) -> Moments:
        # Nothing made the seeds' cells large enough to have a covariance.
        fewest = 0 if seeds is None else moments.shape.wishart_terms(rows.n_features)[0] + 0.5
        if (starved := moments.counts <= fewest * rows.weight_unit).any():
            moments += vague_rows(starved, moments, rows)
        return moments if seeds is None else replace(moments, means=seeds)

    def labels(
        self, rows: Rows, shape: Layout, rng: np.random.RandomState
    ) -> tuple[Array, Array | None]:
        """A label for each row, and the means to start from if they are not those of the labels."""
        if not isinstance(self.method, str):
            return self.method[rows.indices], self.means
        if self._is_trivial:
            return np.zeros(len(rows.X), np.intp), self.means
        units = natural_units(shape, rows.summary.variance) if self.units is None else self.units
        if self.means is not None:
            return nearest(self.means, units).rough_labels(rows.X, rows.dtype), self.means
        if self.method == "kmeans":
            start = CentreStart(self.n_components, plus_plus_centres, self.search)
            scaled = rows.rescaled(units)
            loop = Loop(self.most_steps, labels_or_centres_still(scaled, 1e-4))
            return lloyd(scaled, start.centres(scaled, rng), loop).labels, None
        draw = plus_plus_seeds if self.method == "k-means++" else random_seeds
        seeds = rows.take(draw(rows.rescaled(units), self.n_components, rng))
        # Random responsibilities would put every mean on the data's own, where EM stalls.
        labels = nearest(seeds, units).rough_labels(rows.X, rows.dtype)
        return labels, None if self.method == "random" else seeds


def natural_units(shape: Layout, variance: Array) -> Array:
    spread = np.sqrt(shape.natural_variance(variance))
    return np.where(spread > 0, spread, 1)


def vague_rows(n_rows: Array, moments: Moments, rows: Dataset) -> Moments:
    """For each component, this many rows' weight with the whole data's variance: a chance."""
    shape, counts = moments.shape, rows.weight_unit * n_rows
    spread = np.broadcast_to(np.sqrt(rows.summary.variance), moments.means.shape)
    scatter = np.zeros_like(moments.scatter)
    shape.diagonal(scatter)[...] = shape.diagonal(shape.outer(counts, spread))
    return Moments(shape, counts, moments.means, scatter)


def nearest(means: Array, units: Array) -> Gaussians:
    """Gaussians whose labels are the nearest of these means."""
    return Gaussians(
        SHAPES["diag"], np.zeros(len(means)), means, np.broadcast_to(1 / units, means.shape)
    )
