"""Soft k-means: a spherical mixture whose weights are equal and whose variance is 1/(2β)."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._engine.loop import Loop, Model, Result
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.layout import SHAPES
from fastem._models.gaussian.moments import Moments
from fastem._typing import Array


@dataclass(frozen=True)
class SoftKMeansModel(Model[Array]):
    """The parameters are the centres. The bound is minus the free energy."""

    centres: Array  # to start from
    beta: float

    def initialize(self, data: Dataset, rng: np.random.RandomState) -> Array:
        return self.centres

    def e_step(self, params: Array, block: Block) -> Moments:
        moments = soft_gaussians(params, self.beta).moments(block, floor=np.inf)
        energy = free_energy(moments.objective, block.total_weight, params, self.beta)
        return replace(moments, objective=-energy)

    def m_step(self, params: Array, statistics: Moments) -> Array:
        return statistics.means


def soft_gaussians(centres: Array, beta: float) -> Gaussians:
    ones = np.ones(len(centres))
    return Gaussians(
        SHAPES["spherical"], ones * -math.log(len(ones)), centres, ones * math.sqrt(2 * beta)
    )


def free_energy(log_likelihood: float, total_weight: float, centres: Array, beta: float) -> float:
    """−Σ w log Σₖ exp(−β ‖x − mₖ‖²) / β, from the log-likelihood under `soft_gaussians`."""
    n_clusters, n_features = centres.shape
    normaliser = n_features / 2 * math.log(beta / math.pi) - math.log(n_clusters)
    return (total_weight * normaliser - log_likelihood) / beta


def matching_beta(rows: Dataset, inertia: float) -> float:
    """The β whose variance is that within clusters of this inertia."""
    variance = inertia / rows.total_weight / rows.n_features
    # If every row is on a centre, any β that keeps the centres apart will do.
    return 1 / (2 * (variance or 1e-12 * rows.summary.variance.mean() or 1))


def anneal(
    rows: Dataset,
    centres: Array,
    beta: float,
    n_halvings: int,
    loop: Loop,
    rng: np.random.RandomState,
) -> Result[Array]:
    """Fit at β / 2^n_halvings, then at twice that, and so on up to β.

    Merged centres can part in the wrong numbers, so a direct fit is kept if it is better.
    """
    direct = loop.climb(SoftKMeansModel(centres, beta), rows, centres)
    if n_halvings == 0:
        return direct
    for halvings in range(n_halvings, 0, -1):
        softer = math.ldexp(beta, -halvings)
        if softer * (rows.summary.reach**2).sum() < 1e-3:  # too soft to tell any rows apart
            continue
        centres = loop.climb(SoftKMeansModel(centres, softer), rows, centres).params
        # Centres that have merged would never part again unless nudged.
        nudge = np.sqrt(np.minimum(1 / (2 * softer), rows.summary.variance))
        centres = centres + 0.1 * nudge * rng.standard_normal(centres.shape)
    annealed = loop.climb(SoftKMeansModel(centres, beta), rows, centres)
    return max(direct, annealed, key=lambda result: result.bound)
