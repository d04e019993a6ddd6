"""Where hard and soft k-means start."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastem._data.dataset import Dataset
from fastem._data.few_rows import as_arrays
from fastem._data.in_memory import InMemory
from fastem._data.thinning import merged
from fastem._engine.driver import run
from fastem._engine.loop import Loop
from fastem._engine.protocol import Initial
from fastem._kernels.micro.draws import draws_from
from fastem._kernels.passes.transfers import N_CANDIDATES
from fastem._models.kmeans import KMeansModel, centres_still, directions_of, lloyd_loop
from fastem._models.lloyd import is_wide
from fastem._models.small_kmeans import is_small
from fastem._models.soft_kmeans import SoftCentres, SoftKMeansModel
from fastem._policy import POLICY
from fastem._starts.codebook import CodebookSearch
from fastem._starts.kmeans_search import ManyRows, search_locally
from fastem._starts.samples import representatives, sample_size, starting_rows
from fastem._starts.seeds import plus_plus_centres, random_centres
from fastem._starts.small_kmeans import small_centres
from fastem._typing import Array

# Takes rows, a number of centres and randomness, and returns centres.
Seeder = Callable[[InMemory, int, np.random.RandomState], Array]
SEEDERS: dict[str, Seeder] = {"k-means++": plus_plus_centres, "random": random_centres}


@dataclass(frozen=True)
class CentreStart:
    n_clusters: int
    seeds: Seeder | Array
    refine: bool  # by a search
    is_spherical: bool = False
    tol: float = POLICY.split_tol  # that of the fit, which a search need not outdo
    report: Callable[[str], None] = lambda text: None  # gets a line at each stage

    def __call__(self, model: Any, data: Dataset, rng: np.random.RandomState) -> Initial:
        return Initial(self.centres(data, rng))

    def centres(self, data: Dataset, rng: np.random.RandomState) -> Array:
        if isinstance(self.seeds, np.ndarray) and not self.refine:
            return _within_range(self.seeds, data)
        size, rows = self.n_clusters, starting_rows(data, self.n_clusters, rng)
        rows = merged(rows, size) if self._is_seeded_here else rows
        if not self.refine or size == 1:
            return self._as_centres(self._on_sample(rows, False, rng))
        is_codebook, sample = _is_codebook(rows, size), rows
        # A codebook's search is quick on many rows, and a sample of them would be a copy.
        if not is_codebook or rows.n_weighted > POLICY.most_codebook_rows_each * size:
            chosen = representatives(rows, size, POLICY.sample_rows_per_cluster, rng)
            sample = rows.subset(*chosen) if chosen else rows
        self.report(f"searching {sample.n_weighted} rows")
        if is_codebook:
            is_drawn = self._is_seeded_here
            seeds = random_centres(sample, size, rng) if is_drawn else self._seeds(sample, rng)
            centres = self._search(data)(sample, self._as_centres(seeds), rng)
        else:
            centres = self._as_centres(self._on_sample(sample, True, rng))
        is_settled = is_codebook and sample.n_weighted == rows.n_weighted
        if not isinstance(data, InMemory) and rows.n_weighted < data.n_weighted:
            centres = centres if is_settled else self._settled(rows, centres, True)
            return self._settled(data, centres, False)
        return centres if is_settled else self._settled(rows, centres, False)

    def _search(self, data: Dataset) -> CodebookSearch:
        return CodebookSearch(self.is_spherical, centres_still(data, self.tol).limit, self.report)

    def _settled(self, rows: Dataset, centres: Array, spares_readings: bool) -> Array:
        """The centres on more rows than the search saw, where that makes the fit itself cheaper."""
        size = self.n_clusters
        if is_wide(rows, size) and size >= N_CANDIDATES:
            self.report(f"settling {rows.n_weighted} rows")
            return self._search(rows)(rows, centres, None)
        if not spares_readings:
            return centres
        loop = lloyd_loop(rows, POLICY.split_steps, self.tol)
        return run(KMeansModel(size, self.is_spherical), rows, Initial(centres), loop).params

    @property
    def _is_seeded_here(self) -> bool:
        return any(self.seeds is seeder for seeder in SEEDERS.values())

    def _as_centres(self, centres: Array) -> Array:
        return directions_of(centres, np.eye(1, centres.shape[1])) if self.is_spherical else centres

    def _on_sample(self, rows: InMemory, refine: bool, rng: np.random.RandomState) -> Array:
        """Seeds, after the local search if they are to be refined."""
        size, is_drawn = self.n_clusters, self.seeds is plus_plus_centres
        n_passes = POLICY.search_rounds * POLICY.search_steps
        if (refine or is_drawn) and is_small(rows, size, n_passes):
            seeds = np.empty((0, rows.n_features)) if is_drawn else self._seeds(rows, rng)
            return small_centres(*as_arrays(rows), seeds, size, refine, draws_from(rng))
        if not refine:
            return self._seeds(rows, rng)
        many = ManyRows(rows.packed(), rows.weights / rows.weight_unit, self.report)
        return search_locally(many, self._seeds(many.rows, rng), draws_from(rng))

    def _seeds(self, rows: InMemory, rng: np.random.RandomState) -> Array:
        seeds = self.seeds
        return _within_range(
            seeds if isinstance(seeds, np.ndarray) else seeds(rows, self.n_clusters, rng), rows
        )


def _is_codebook(rows: InMemory, n_clusters: int) -> bool:
    """Whether the local search would take too long."""
    n_rows = sample_size(rows.n_weighted, n_clusters, POLICY.sample_rows_per_cluster)
    work = n_rows * n_clusters * (rows.n_features + 4)
    return work > POLICY.codebook_work and n_clusters >= N_CANDIDATES


def _within_range(centres: Array, data: Dataset) -> Array:
    if np.abs(centres - data.statistics.mean).max() > math.sqrt(np.finfo(data.dtype).max) / 1e3:
        raise ValueError(f"A starting centre is too far from X for {data.dtype} distances.")
    return centres


@dataclass(frozen=True)
class AnnealedStart:
    """Soft k-means fitted at β / 2^n_halvings, then at twice that, and so on up to β / 2.

    Rose, Gurewitz and Fox (1990), "Statistical mechanics and phase transitions in clustering".
    """

    params: SoftCentres
    n_halvings: int
    loop: Loop

    def __call__(
        self, model: SoftKMeansModel, data: Dataset, rng: np.random.RandomState
    ) -> Initial:
        centres, columns = self.params.centres, data.statistics
        for halvings in range(self.n_halvings, 0, -1):
            beta = math.ldexp(self.params.beta, -halvings)
            if beta * (columns.reach**2).sum() < POLICY.least_stiffness:
                continue
            centres = run(
                model, data, Initial(SoftCentres(centres, beta)), self.loop
            ).params.centres
            deviations = np.sqrt(np.minimum(1 / (2 * beta), columns.scale.variance))
            centres = centres + POLICY.annealing_jitter * deviations * rng.standard_normal(
                centres.shape
            )
        return Initial(SoftCentres(centres, self.params.beta))
