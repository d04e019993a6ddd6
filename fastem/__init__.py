"""Expectation-maximisation for mixture models, compiled with Numba for multicore CPUs."""

from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.kmeans import KMeans
from fastem._estimators.soft_kmeans import SoftKMeans

__all__ = ["GaussianMixture", "KMeans", "SoftKMeans"]
__version__ = "0.1.0"
