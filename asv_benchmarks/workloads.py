"""The sizes and starts of the jobs that more than one benchmark runs."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import pairwise_distances_argmin

import fastem

from .data import shuffled_clusters

# Rows, features and components.
PASS_SIZES = [(500_000, 2, 8), (200_000, 16, 16), (100_000, 64, 8)]
SMALL_SIZES = [(150, 4, 3), (2000, 10, 4), (5000, 1, 5)]
MANY_FIT_SIZES = [(200, 1, 2), (1000, 1, 3), (500, 3, 3)]
# With the degrees of freedom, or the levels of a column.
STUDENT_SIZES = [(3000, 2, 3, 3), (10_000, 5, 4, 4), (100_000, 10, 6, 5), (500_000, 8, 5, 3)]
CLASS_SIZES = [(2000, 12, 3, 4), (20_000, 20, 5, 4), (100_000, 12, 4, 4)]


class Start(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray


class Workload(NamedTuple):
    model: str  # a covariance type, or "k-means"
    n_rows: int
    n_features: int
    n_components: int
    dtype: str = "float64"
    separation: float = 3
    file: str = ""  # the name of a real table, without its ".npz"

    def __str__(self):
        notes = ["float32"] * (self.dtype == "float32") + ["apart"] * (self.separation > 3)
        size = f"{self.model} {self.n_rows:,} x {self.n_features}, K={self.n_components}"
        return ", ".join([size, *notes, *[self.file] * bool(self.file)])

    def rows(self, folder=None):
        if self.file:
            return np.load(Path(folder, f"{self.file}.npz"))["X"].astype(self.dtype)
        return shuffled_clusters(*self[1:6])

    def start(self, X):
        """Each component is the cell of rows around one that was drawn at random."""
        some = np.random.default_rng(0).permutation(X)[:50_000].astype(float)
        seeds = np.random.default_rng(0).choice(np.unique(some, axis=0), self.n_components, False)
        if self.model == "k-means":
            return Start(None, seeds.astype(X.dtype), None)
        labels, padding = pairwise_distances_argmin(some, seeds), np.diag(some.var(axis=0)) / 20
        cells = [some[labels == k] for k in range(self.n_components)]
        covariances = np.array([np.cov(cell.T, bias=True) + padding for cell in cells])
        return Start(
            np.bincount(labels) / len(some),
            np.array([cell.mean(axis=0) for cell in cells], X.dtype),
            covariances if self.model == "full" else covariances.diagonal(0, 1, 2).copy(),
        )

    def estimator(self, start, library=fastem, **options):
        """`library` is any module that has scikit-learn's class for this model."""
        if self.model == "k-means":
            return library.KMeans(self.n_components, init=start.means, **options)
        invert = np.linalg.inv if self.model == "full" else np.reciprocal
        options |= {"weights_init": start.weights, "means_init": start.means}
        options |= {"precisions_init": invert(start.covariances), "covariance_type": self.model}
        return library.GaussianMixture(self.n_components, reg_covar=1e-6, **options)


SAME_STEPS = [
    Workload("full", 500_000, 2, 8),
    Workload("full", 80_000, 8, 32, separation=8),
    Workload("full", 200_000, 16, 16),
    Workload("full", 200_000, 16, 16, "float32"),
    Workload("full", 200_000, 16, 16, separation=15),
    Workload("full", 100_000, 64, 8),
    Workload("diag", 130_000, 39, 64),
    Workload("diag", 200_000, 32, 64, "float32"),
    Workload("k-means", 250_000, 3, 64, "float32"),
    Workload("k-means", 1_000_000, 16, 64),
    Workload("k-means", 1_000_000, 16, 64, "float32"),
    Workload("k-means", 130_000, 39, 256, "float32"),
    Workload("k-means", 100_000, 128, 1024, "float32", 15),
]

TO_THE_OPTIMUM = [
    Workload("full", 33_992, 6, 10, file="flow_hipc"),
    Workload("full", 53_940, 7, 12, file="diamonds"),
    Workload("full", 83_411, 8, 20, file="cytometry"),
    Workload("full", 83_411, 8, 256, file="cytometry"),
    Workload("diag", 128_200, 39, 64, file="fsdd_mfcc39"),
    Workload("diag", 128_200, 39, 512, "float32", file="fsdd_mfcc39"),
    Workload("full", 30_000, 6, 10),
    Workload("full", 500_000, 2, 8),
    Workload("full", 2_000_000, 5, 8),
    Workload("full", 1_000_000, 8, 12, "float32"),
    Workload("full", 1_000_000, 16, 16),
    Workload("diag", 1_000_000, 8, 8),
]
