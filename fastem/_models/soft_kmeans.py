"""Soft k-means: a spherical mixture whose weights are equal and whose variance is 1/(2β).

MacKay (2003), "Information Theory, Inference, and Learning Algorithms", chapter 20.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._engine.charts import ParameterChart
from fastem._errors import NeedsFloat64
from fastem._models.gaussian.components import GaussianParams, Gaussians
from fastem._models.gaussian.family import Gaussian
from fastem._models.gaussian.floor import Floor
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.kmeans import CentreModel
from fastem._models.lloyd import Clusters
from fastem._models.mixture import MixtureParams, pruned_e_step
from fastem._models.rarity import rarity
from fastem._typing import FLOAT32, FLOAT64, Array, DType

# Only the means are wanted. Beside an infinite floor, no variance is ever worth a second pass.
_FAMILY = Gaussian(Floor(LAYOUTS["spherical"], FLOAT64, np.inf))


@dataclass(frozen=True)
class SoftCentres:
    centres: Array
    beta: float

    @functools.cached_property
    def mixture(self) -> GaussianParams:
        ones = np.ones(len(self.centres))
        gaussians = Gaussians(_FAMILY.layout, self.centres, ones * math.sqrt(2 * self.beta))
        return MixtureParams(ones / len(ones), gaussians)

    def free_energy(self, log_likelihood: float, total_weight: float) -> float:
        """−Σ w log Σₖ exp(−β ‖x − mₖ‖²) / β, from the log-likelihood under `mixture`."""
        n_clusters, n_features = self.centres.shape
        normaliser = n_features / 2 * math.log(self.beta / math.pi) - math.log(n_clusters)
        return (total_weight * normaliser - log_likelihood) / self.beta


class SoftKMeansModel(CentreModel[SoftCentres]):
    """The bound is minus the free energy."""

    takes_samples = True

    def centres(self, params: SoftCentres) -> Array:
        return params.centres

    def arrange(self, data: Dataset, params: SoftCentres, is_once: bool = False) -> Dataset:
        _check_precision(data, params)
        if is_once:
            return data
        return data.ordered_by(functools.partial(params.mixture.rough_labels, dtype=data.dtype))

    def e_step(self, params: SoftCentres, block: Block) -> Clusters:
        moments = pruned_e_step(_FAMILY, params.mixture, block)
        energy = params.free_energy(moments.objective, block.total_weight)
        return Clusters(moments.counts, moments.means, -energy)

    def m_step(self, params: SoftCentres, statistics: Clusters) -> SoftCentres:
        return replace(params, centres=statistics.means)

    def count_parameters(self, params: SoftCentres) -> int:
        return params.centres.size

    def nat(self, params: SoftCentres) -> float:
        return 1 / params.beta

    def chart(self, params: SoftCentres, total_weight: float) -> "_CentreChart":
        return _CentreChart(params.centres, total_weight)

    def count_components(self, params: SoftCentres) -> int:
        return len(params.centres)

    def shortlisted(self, data: InMemory, params: SoftCentres) -> InMemory:
        labeller = functools.partial(params.mixture.rough_labels, dtype=data.dtype)
        return data.shortlisted(labeller, params.mixture.weights)

    def rarity(self, params: SoftCentres, X: Array, dtype: DType) -> Array:
        """The weights are equal, so a small cluster shows only in the labels' own counts."""
        mixture = params.mixture
        labels = mixture.rough_labels(X, dtype)
        sizes = np.bincount(labels, minlength=len(params.centres)) / len(X)
        return rarity(mixture.infer(X, "evidence", dtype), X.shape[1], sizes, lambda: labels)


@dataclass(frozen=True)
class _CentreChart(ParameterChart[SoftCentres]):
    origins: Array
    total_weight: float

    def locate(self, params: SoftCentres) -> Array:
        return (params.centres - self.origins).ravel()

    def read(
        self, params: SoftCentres, statistics: Clusters, after: SoftCentres
    ) -> tuple[Array, Array]:
        pulls = statistics.counts[:, None] * (after.centres - params.centres)
        return self.locate(after), 2 * pulls.ravel() / self.total_weight

    def params_at(self, position: Array, near: SoftCentres) -> SoftCentres:
        return replace(near, centres=self.origins + position.reshape(self.origins.shape))

    def is_too_far(self, position: Array, target: Array, after: SoftCentres) -> Array:
        """A centre that leapt by many deviations could lose all of its rows for good."""
        return after.beta * (position - target) ** 2 > 1


def _check_precision(data: Dataset, params: SoftCentres) -> None:
    """β times a squared distance must not overflow."""
    columns, beta = data.statistics, params.beta
    spans = 2 * columns.reach + np.abs(params.centres - columns.mean).max(axis=0)
    with np.errstate(over="ignore"):
        largest = beta * max(1, (spans**2).sum())
    if largest > 1e300:
        raise ValueError(f"beta={beta:.1e} overflows at the scale of X. Use KMeans instead.")
    if data.dtype == FLOAT32 and (largest > 1e30 or beta < 1e-30):
        raise NeedsFloat64


def matching_beta(data: Dataset, inertia: float) -> float:
    """The β whose variance is that within clusters of this inertia."""
    variance = inertia / data.total_weight / data.n_features
    # If every row is on a centre, any β that keeps the centres apart will do.
    return 1 / (2 * (variance or 1e-12 * data.statistics.scale.variance.mean() or 1))
