"""Where a mixture with a background starts: from the rows that have neighbours.

Clutter has further neighbours than clusters do (Byers and Raftery 1998, "Nearest-neighbor clutter
removal for estimating features in spatial point processes"). How much of it there is cannot be told
from that alone, so several amounts are left out in turn, and the likelihood chooses. A few strays
are always left out, since a Gaussian that began with them would keep them.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._engine.evaluation import INVALID
from fastem._engine.protocol import Initial
from fastem._models.gaussian.background import BackgroundParams
from fastem._models.neighbours import measure_nearest
from fastem._policy import POLICY
from fastem._starts.filling import filled
from fastem._starts.gaussian import GaussianStart
from fastem._starts.samples import standing_for
from fastem._starts.split import natural_units
from fastem._starts.trials import best_run
from fastem._typing import Array


@dataclass(frozen=True)
class BackgroundStart(GaussianStart):
    def __call__(self, model: Any, data: Dataset, rng: np.random.RandomState) -> Initial:
        """`model` is a `BackgroundMixture`. A start that was given is taken as it is."""
        split = self.split
        if split is None or split.has_labels or split.means is not None:
            return self._from(model, data, 0, rng)
        size, rows = split.n_components, split.rows(data, rng)
        units = natural_units(model.family.layout, data.statistics.scale.variance)
        # Rare clusters are drawn more often than others, so they do not pass for strays.
        rows = standing_for(rows, units, size, POLICY.search_rows_per_component, rng)
        complete = filled(rows, size, rng)
        if not (trimmings := [*_trimmings(complete, units, size)]):
            return self._from(model, data, 0, rng)
        # Starts are judged without the strays, or one would gain by spending a Gaussian on them.
        judges = rows.subset(trimmings[0], rows.weights[trimmings[0]])

        def from_kept(kept: Array) -> Initial:
            some = InMemory.of(complete.X[kept], rows.weights[kept], rows.dtype)
            return self._from(model, some, 1 - some.total_weight / judges.total_weight, rng)

        with contextlib.suppress(*INVALID):  # what is left may be singular every time
            best = best_run(model, judges, from_kept, trimmings)
            return Initial(self._with_given(best, judges.total_weight / rows.total_weight))
        return self._from(model, data, 0, rng)

    def _from(self, model: Any, rows: Dataset, left: float, rng: np.random.RandomState) -> Initial:
        """From these rows, which have `left` a fraction of the weight to the background."""
        params = super().__call__(model.plain, rows, rng).params
        weight = max(left, POLICY.least_background)
        return Initial(BackgroundParams.beside(params, weight, model.box))

    def _with_given(self, found: BackgroundParams, share: float) -> BackgroundParams:
        """What was `found` for a `share` of the rows, with the user's values where they were."""
        gaussians = found.components
        if self.factors is not None:
            gaussians = replace(gaussians, factors=self.factors, known_covariances=None)
        weights = found.proportions if self.weights is None else self.weights
        background = max(1 - share * (1 - found.background), POLICY.least_background)
        return BackgroundParams(weights, gaussians, background, found.box)


def _trimmings(rows: InMemory, units: Array, size: int) -> Iterator[Array]:
    """The indices of the rows to start from, for each amount of clutter that leaves enough.

    The first leaves out only the strays.
    """
    Z, places = np.unique(rows.rescaled(units).take(slice(None)), axis=0, return_inverse=True)
    wanted = min(POLICY.neighbours_per_dimension * (rows.n_features + 1), POLICY.most_neighbours)
    if (n := min(wanted, len(Z) // (2 * size))) == 0:
        return
    neighbours, squares = measure_nearest(InMemory.of(Z), Z, n + 1)  # the first is the row itself
    reaches, spacings = np.sqrt(squares[:, [n, 1 + n // 4]].T)
    is_stray = reaches > POLICY.stray_ratio * np.median(reaches[neighbours[:, 1:]], axis=1)
    # Strays that lie together are each other's neighbours, but sparser than a small cluster is.
    is_stray |= spacings > POLICY.stray_ratio * reaches[neighbours[:, n]]
    # A point mass is one distinct row, but no stray.
    copies = np.bincount(places.ravel(), rows.weights) / rows.row_weight
    is_stray &= (copies <= n) | (copies < POLICY.least_cluster * copies.sum() / size / n)
    order = np.argsort(-reaches[places.ravel()], kind="stable")
    fractions = np.cumsum(rows.weights[order]) / rows.total_weight
    is_kept = ~is_stray[places.ravel()]
    n_before = rows.n_rows + 1
    for fraction in POLICY.trimmed_fractions:
        is_kept[order[fractions <= fraction]] = False
        if size * n <= is_kept.sum() < n_before:
            n_before = is_kept.sum()
            yield np.flatnonzero(is_kept)
