"""Expectation-maximisation for mixture models, compiled with Numba for multicore CPUs."""

import copyreg as _copyreg
from functools import partial as _partial
from pkgutil import resolve_name as _resolve_name
from typing import Any as _Any

from fastem import contracts, em, plot
from fastem._data.sources import Weighted
from fastem._estimators.bayesian_mixture import BayesianGaussianMixture
from fastem._estimators.classifier import MixtureClassifier
from fastem._estimators.conditionals import Conditionals
from fastem._estimators.family_mixture import FamilyMixture
from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.independent_factor_analysis import IndependentFactorAnalysis
from fastem._estimators.kmeans import KMeans
from fastem._estimators.latent_class_mixture import LatentClassMixture
from fastem._estimators.mixture_source_ppca import MixtureSourcePPCA
from fastem._estimators.ppca import PPCA, MixtureOfPPCA
from fastem._estimators.selector import EdgeWarning, MixtureSelector
from fastem._estimators.soft_kmeans import SoftKMeans
from fastem._estimators.student_mixture import StudentMixture
from fastem._models.families.user import Family
from fastem._models.gaussian.priors import ConjugatePrior
from fastem.compat import patch_sklearn, to_sklearn
from fastem.deployment import precompile
from fastem.divergence import NormalWishart, kl_divergence
from fastem.many import fit_many
from fastem.resampling import Bootstrap, bootstrap, bootstrap_test
from fastem.steps import decompose_bound, responsibilities, weighted_moments
from fastem.storage import load, save

__all__ = [
    "PPCA",
    "BayesianGaussianMixture",
    "Bootstrap",
    "Conditionals",
    "ConjugatePrior",
    "EdgeWarning",
    "Family",
    "FamilyMixture",
    "GaussianMixture",
    "IndependentFactorAnalysis",
    "KMeans",
    "LatentClassMixture",
    "MixtureClassifier",
    "MixtureOfPPCA",
    "MixtureSelector",
    "MixtureSourcePPCA",
    "NormalWishart",
    "SoftKMeans",
    "StudentMixture",
    "Weighted",
    "bootstrap",
    "bootstrap_test",
    "contracts",
    "decompose_bound",
    "em",
    "fit_many",
    "kl_divergence",
    "load",
    "patch_sklearn",
    "plot",
    "precompile",
    "responsibilities",
    "save",
    "to_sklearn",
    "weighted_moments",
]
__version__ = "0.9.0"


def _rebuild(name: str, is_called: bool, *arguments: _Any) -> _Any:
    """Pickles name this function, so it must never move or change."""
    kind = _resolve_name(name)
    return kind(*arguments) if is_called else kind.__new__(kind, *arguments)


def _reduce(name: str, value: _Any) -> tuple[_Any, ...]:
    """A pickle would name the class's own module, and only its public name is sure to last."""
    make, arguments, *rest = value.__reduce_ex__(2)
    is_called = make is type(value)
    return _rebuild, (name, is_called, *arguments[not is_called :]), *rest


for _module, _names in (("fastem", __all__), ("fastem.em", em.__all__)):
    for _name in (f"{_module}:{each}" for each in _names):
        if isinstance(_resolve_name(_name), type):
            _copyreg.pickle(_resolve_name(_name), _partial(_reduce, _name))
