"""Expectation-maximisation for mixture models, compiled with Numba for multicore CPUs."""

from fastem import contracts, em, plot
from fastem._estimators.bayesian_mixture import BayesianGaussianMixture
from fastem._estimators.family_mixture import FamilyMixture
from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.independent_factor_analysis import IndependentFactorAnalysis
from fastem._estimators.kmeans import KMeans
from fastem._estimators.mixture_source_ppca import MixtureSourcePPCA
from fastem._estimators.ppca import PPCA, MixtureOfPPCA
from fastem._estimators.selector import MixtureSelector
from fastem._estimators.soft_kmeans import SoftKMeans
from fastem._models.families.user import Family
from fastem._models.gaussian.priors import ConjugatePrior
from fastem.compat import patch_sklearn, to_sklearn
from fastem.divergence import NormalWishart, kl_divergence
from fastem.steps import decompose_bound, responsibilities, weighted_moments
from fastem.storage import load, save

__all__ = [
    "PPCA",
    "BayesianGaussianMixture",
    "ConjugatePrior",
    "Family",
    "FamilyMixture",
    "GaussianMixture",
    "IndependentFactorAnalysis",
    "KMeans",
    "MixtureOfPPCA",
    "MixtureSelector",
    "MixtureSourcePPCA",
    "NormalWishart",
    "SoftKMeans",
    "contracts",
    "decompose_bound",
    "em",
    "kl_divergence",
    "load",
    "patch_sklearn",
    "plot",
    "responsibilities",
    "save",
    "to_sklearn",
    "weighted_moments",
]
__version__ = "0.4.0"

# Pickles name a class by its module, and only this one is sure to last.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
