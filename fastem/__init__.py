"""Expectation-maximisation for mixture models, compiled with Numba for multicore CPUs."""

from fastem._estimators.bayesian_mixture import BayesianGaussianMixture
from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.kmeans import KMeans
from fastem._estimators.soft_kmeans import SoftKMeans
from fastem._models.priors import ConjugatePrior
from fastem.divergence import NormalWishart, kl_divergence

__all__ = [
    "BayesianGaussianMixture",
    "ConjugatePrior",
    "GaussianMixture",
    "KMeans",
    "NormalWishart",
    "SoftKMeans",
    "kl_divergence",
]
__version__ = "0.1.0"

# Pickles name a class by its module, and only this one is sure to last.
for _name in __all__:
    globals()[_name].__module__ = __name__
