"""A hard split of the rows among a mixture's components.

Distances are measured in each feature's own spread, so the columns' units do not matter.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.thinning import merged
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.layout import LAYOUTS, Layout
from fastem._models.gaussian.moments import Moments, take_moments
from fastem._models.kmeans import lloyd, lloyd_loop
from fastem._models.mixture import MixtureParams
from fastem._policy import POLICY
from fastem._starts.centres import CentreStart
from fastem._starts.pseudo_rows import with_pseudo_rows
from fastem._starts.samples import starting_rows
from fastem._starts.seeds import plus_plus_centres, plus_plus_seeds, random_seeds
from fastem._typing import Array

# The extra that holds each row's cell: the component that it starts in.
CELL = "init_params"

D = TypeVar("D", bound=Dataset)


class Cells(NamedTuple):
    moments: Moments  # from which the first M-step works
    sorted_rows: Dataset | None  # as they were packed to find those


@dataclass(frozen=True)
class Split:
    n_components: int
    method: str | Array  # one of scikit-learn's `init_params`, or a label for each row
    means: Array | None = None  # if given, each row goes to the nearest, whatever the method
    refine: bool = False  # the centres of k-means, by the local search
    units: Array | None = None  # in which to measure each feature, if not `natural_units`
    is_guessed: bool = False  # whether a label for each row is another start's, and not the user's

    @property
    def has_labels(self) -> bool:
        return not isinstance(self.method, str)

    @property
    def is_random(self) -> bool:
        return not self.has_labels and self.means is None and not self._is_trivial

    @property
    def is_searched(self) -> bool:
        return self.refine and self.is_random and self.n_components > 1

    @property
    def _is_trivial(self) -> bool:
        return self.n_components == 1 and isinstance(self.method, str) and self.method == "kmeans"

    def attach(self, data: D) -> D:
        """The data with the user's labels, if any, which then follow it into chunks and samples."""
        return data if isinstance(self.method, str) else data.with_extra(CELL, self.method)

    def rows(self, data: Dataset, rng: np.random.RandomState) -> InMemory:
        """Those to split. Few are merged, so that weights and copies give the same start."""
        size = self.n_components
        if self.has_labels:
            return self.attach(data).sample(size, rng)
        return merged(starting_rows(data, size, rng), max(2, size))

    def labels(
        self, rows: InMemory, layout: Layout, rng: np.random.RandomState
    ) -> tuple[Array, Array | None]:
        """A label for each row, and the means to start from if they are not those of the cells."""
        if self.has_labels:
            return rows.extras[CELL], self.means
        if self._is_trivial:
            return np.zeros(rows.n_rows, np.intp), self.means
        units = (
            natural_units(layout, rows.statistics.scale.variance)
            if self.units is None
            else self.units
        )
        if self.means is not None:
            return nearest(rows, self.means, units), self.means
        scaled = rows.rescaled(units)
        if self.method == "kmeans":
            centres = CentreStart(self.n_components, plus_plus_centres, self.refine).centres(
                scaled, rng
            )
            loop = lloyd_loop(scaled, POLICY.split_steps, POLICY.split_tol)
            return lloyd(scaled, centres, loop).labels(), None
        draw = plus_plus_seeds if self.method == "k-means++" else random_seeds
        seeds = rows.take(draw(scaled, self.n_components, rng))
        # "random" takes these cells too. Random responsibilities would put every mean on the data's
        # own, where EM stalls.
        return nearest(rows, seeds, units), None if self.method == "random" else seeds

    def cells(self, rows: InMemory, layout: Layout, rng: np.random.RandomState) -> Cells:
        labels, seeds = self.labels(rows, layout, rng)
        moments, sorted_rows = cell_moments(rows, layout, labels, self.n_components)
        return Cells(viable(moments, seeds, rows), sorted_rows)


def cell_moments(rows: InMemory, layout: Layout, labels: Array, n_components: int) -> Cells:
    rows = rows.with_extra(CELL, labels).packed(labels)
    block = rows.one_block()
    # Any member is near enough to take sums about. Sorting has put each label in one run.
    firsts = np.searchsorted(block.extras[CELL].ravel()[: rows.n_weighted], range(n_components))
    members = block.rows_at(np.minimum(firsts, rows.n_weighted - 1))
    return Cells(take_moments(block, layout, block.extras[CELL], members), rows)


def viable(moments: Moments, seeds: Array | None, data: Dataset) -> Moments:
    """The cells' moments, centred on any `seeds`, and such that each component can grow.

    An empty cell gets a pseudo-row. So does a seed's cell that is too small to have a covariance,
    since seeds, unlike the centres of k-means, have not been moved to where the rows are.
    """
    n_rows = moments.counts / data.row_weight
    n_spanned = moments.layout.wishart_terms(data.n_features)[0]
    is_weak = n_rows <= 0 if seeds is None else n_rows < n_spanned + POLICY.spare_rows
    if is_weak.any():
        moments = with_pseudo_rows(moments, is_weak, data)
    return moments if seeds is None else replace(moments, means=seeds)


def natural_units(layout: Layout, variance: Array) -> Array:
    spread = np.sqrt(layout.natural_variance(variance))
    return np.where(spread > 0, spread, 1)


def nearest(rows: InMemory, means: Array, units: Array) -> Array:
    """The nearest of the means to each row, when features are measured in these units."""
    gaussians = Gaussians(LAYOUTS["diag"], means, np.broadcast_to(1 / units, means.shape))
    return MixtureParams(np.ones(len(means)), gaussians).rough_labels(rows.X, rows.dtype)
