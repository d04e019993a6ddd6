"""The one table of estimators, with what each deliberately lacks, for all shared tests."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

from sklearn.base import BaseEstimator

import fastem
from tests.saved.coins import COINS

# Each gives a result for every row.
ROW_METHODS = "predict", "predict_proba", "score_samples", "predictive", "transform", "impute"
# Each gives one number, and takes weights.
TOTALS = "score", "bic", "aic", "icl"
# Those that scikit-learn's own classes have too.
COMMON = "predict", "predict_proba", "score_samples", "transform", "score"
METHODS = *ROW_METHODS, *TOTALS, "sample", "marginal", "conditional", "partial_fit"


class Entry(NamedTuple):
    make: Callable[[int], BaseEstimator]  # from a number of components
    holes: dict[str, str]  # the methods and kinds of input that it lacks, and why


def because(reason, *names):
    return dict.fromkeys(names, reason)


_POINT = because("it has no posterior over its parameters", "predictive")
_NO_SOURCES = because("it has no sources or distances to give", "transform")
_NO_ICL = because("its size is not chosen by it", "icl")
_GAUSSIAN = _POINT | _NO_SOURCES
_VARIATIONAL = _NO_SOURCES | because("its bound compares models", "bic", "aic", "icl")
_LINEAR = _POINT | _NO_ICL
_ONE_GAUSSIAN = _LINEAR | because("it has one component", "predict", "predict_proba")
_CENTRES = because(
    "it is no density",
    *("score_samples", "predictive", "impute", "bic", "aic", "icl"),
    *("sample", "marginal", "conditional", "NaN"),
)
_HARD = _CENTRES | because("its assignments are hard", "predict_proba")
_SELECTOR = _GAUSSIAN | because("a choice of size needs whole fits", "partial_fit")
_SELECTOR |= because("criteria are compared in float64", "float32")
_FAMILY = _GAUSSIAN | _NO_ICL | because("a user's functions work in float64", "float32")
_FAMILY |= because("those take only whole rows", "NaN", "impute", "marginal", "conditional")
_BEYOND_GAUSSIAN = _GAUSSIAN | because("those are Gaussian mixtures", "marginal", "conditional")
_CLASSES = _BEYOND_GAUSSIAN | because("its table of categories is in float64", "float32")


def _student(**options):
    return Entry(functools.partial(fastem.StudentMixture, **options), _BEYOND_GAUSSIAN)


def _gaussian(**options):
    return Entry(functools.partial(fastem.GaussianMixture, **options), _GAUSSIAN)


def _variational(shape):
    kind = functools.partial(fastem.BayesianGaussianMixture, covariance_type=shape)
    return Entry(lambda size: kind(n_components=size), _VARIATIONAL)


def _independent(inference):
    kind = functools.partial(fastem.IndependentFactorAnalysis, inference=inference)
    return Entry(lambda size: kind(size - 1, size), _LINEAR)


TABLE = {
    "full": _gaussian(),
    "tied": _gaussian(covariance_type="tied"),
    "diag": _gaussian(covariance_type="diag"),
    "spherical": _gaussian(covariance_type="spherical"),
    "VEI": _gaussian(covariance_type="VEI"),
    "VVE": _gaussian(covariance_type="VVE"),
    "EEV": _gaussian(covariance_type="EEV"),
    "background": _gaussian(background=True),
    "MAP": _gaussian(prior="auto"),
    "variational": _variational("full"),
    "variational diag": _variational("diag"),
    "Student": _student(),
    "Student tied": _student(covariance_type="tied", df="shared"),
    "Student VEI": _student(covariance_type="VEI", df=5),
    "latent classes": Entry(fastem.LatentClassMixture, _CLASSES),
    "k-means": Entry(fastem.KMeans, _HARD),
    "soft k-means": Entry(fastem.SoftKMeans, _CENTRES),
    "PPCA": Entry(lambda size: fastem.PPCA(min(2, size - 1)), _ONE_GAUSSIAN),
    "factor analysis": Entry(lambda size: fastem.PPCA(1, "diagonal"), _ONE_GAUSSIAN),
    "subspaces": Entry(fastem.MixtureOfPPCA, _LINEAR),
    "shared sources": Entry(lambda size: fastem.MixtureSourcePPCA(size - 1, size), _LINEAR),
    "independent sources": _independent("exact"),
    "mean field": _independent("mean_field"),
    "selector": Entry(lambda size: fastem.MixtureSelector(size, ("diag", "full")), _SELECTOR),
    "family": Entry(functools.partial(fastem.FamilyMixture, COINS), _FAMILY),
}


def having(*features):
    """The names of the entries that lack none of these."""
    return [name for name, entry in TABLE.items() if entry.holes.keys().isdisjoint(features)]


def make(name, size=3, **options):
    """A new, seeded estimator, with those of the options that it takes."""
    model = TABLE[name].make(size)
    known = model.get_params(deep=False)
    return model.set_params(
        **{key: value for key, value in ({"random_state": 0} | options).items() if key in known}
    )


def small(name, **options):
    """The selector must be able to fall back on one component, since larger ones may collapse."""
    return (
        make(name, (1, 2), covariance_type="diag")
        if name == "selector"
        else make(name, 2, **options)
    )


# The first entry of each class, for tests that would learn nothing more from the others.
CLASSES = list({type(make(name)): name for name in reversed(TABLE)}.values())[::-1]


def method(model, name):
    """The function for one of `METHODS`, or None if the model lacks it."""
    if name != "predictive":
        return getattr(model, name, None)
    has_it = isinstance(model, fastem.BayesianGaussianMixture)
    return functools.partial(model.score_samples, predictive=True) if has_it else None


def outputs(model, X, names=(*ROW_METHODS, *TOTALS), **options):
    functions = {name: method(model, name) for name in names}
    return {name: function(X, **options) for name, function in functions.items() if function}


def fitted_state(model):
    """A copy of the fitted attributes, but for the columns' names."""
    return {
        name: fitted_state(value) if isinstance(value, BaseEstimator) else copy.deepcopy(value)
        for name, value in vars(model).items()
        if name.endswith("_") and name not in ("feature_names_in_", "column_labels_")
    }
