"""For programs that name scikit-learn's classes, or insist on exactly them."""

import contextlib
import copy
from typing import Any

import numpy as np
from sklearn import cluster, mixture
from sklearn.decomposition import FactorAnalysis
from sklearn.pipeline import Pipeline

from fastem._estimators.base import Estimator
from fastem._estimators.bayesian_mixture import BayesianGaussianMixture
from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.kmeans import KMeans
from fastem._estimators.linear import LinearEstimator
from fastem._estimators.ppca import PPCA
from fastem._estimators.selector import MixtureSelector
from fastem._estimators.sklearn_private import (
    SETTINGS,
    kmeans_scratch,
    numeric_tol,
    requests_as_data,
    requests_from_data,
)
from fastem._estimators.soft_kmeans import SoftKMeans

_HOMES = {GaussianMixture: mixture, BayesianGaussianMixture: mixture, KMeans: cluster}
_COUNTERPARTS: dict[type, Any] = {
    GaussianMixture: mixture.GaussianMixture,
    BayesianGaussianMixture: mixture.BayesianGaussianMixture,
    KMeans: cluster.KMeans,
    SoftKMeans: cluster.KMeans,
    PPCA: FactorAnalysis,
}


def patch_sklearn() -> contextlib.ExitStack:
    """Put fastem's classes in place of those in `sklearn.mixture` and of `sklearn.cluster.KMeans`.

    Call it before importing whatever uses them. Use the result in a `with` statement, or `close`
    it, to put the old classes back.
    """
    undo = contextlib.ExitStack()
    for ours, home in _HOMES.items():
        undo.callback(setattr, home, ours.__name__, getattr(home, ours.__name__))
        setattr(home, ours.__name__, ours)
    return undo


def to_sklearn(model: Any) -> Any:
    """A copy of the model, or of a pipeline with it as a step, in scikit-learn's own classes.

    `SoftKMeans` gives a `KMeans`, `PPCA` a `FactorAnalysis`, and `MixtureSelector` its best
    mixture. Arguments that scikit-learn lacks are dropped, or get its defaults. A covariance
    family becomes the type that holds it, so the copy's `bic` counts more parameters.
    """
    if isinstance(model, Pipeline):
        pipeline = copy.copy(model)
        pipeline.steps = [(name, _step_to_sklearn(step)) for name, step in model.steps]
        return pipeline
    if isinstance(model, MixtureSelector):
        return to_sklearn(model.best_estimator_)
    if type(model) not in _COUNTERPARTS:
        has_mixture = isinstance(model, LinearEstimator)
        hint = " Its to_mixture() has the same density." if has_mixture else ""
        raise TypeError(f"scikit-learn has no counterpart of {type(model).__name__}.{hint}")
    if getattr(model, "metric", None) == "cosine":
        raise TypeError('scikit-learn has no counterpart of KMeans(metric="cosine").')
    if getattr(model, "background", False):
        raise TypeError("scikit-learn has no counterpart of a mixture with a background.")
    found, state = _COUNTERPARTS[type(model)](), copy.deepcopy(vars(model))
    for name in model.get_params(deep=False):
        value = state.pop(name, None)
        is_labels = name == "init_params" and not isinstance(value, str)
        is_automatic = name in ("reg_covar", "tol") and isinstance(value, str)
        if hasattr(found, name) and not is_labels and not is_automatic:
            setattr(found, name, value)
    if (requests := state.get(SETTINGS["requests"])) is not None:  # it names the model that owns it
        state[SETTINGS["requests"]] = requests_from_data(requests_as_data(requests))
    vars(found).update(state)
    if isinstance(model, GaussianMixture | BayesianGaussianMixture):
        found.tol, found.covariance_type = numeric_tol(model), model._layout.name
    if "cluster_centers_" in state:
        vars(found).update(kmeans_scratch(len(found.cluster_centers_)) | state)
    if "mixing_" in state:
        found.components_ = found.mixing_.T
        found.noise_variance_ = found.noise_variance_ + np.zeros_like(found.mean_)
    return found


def _step_to_sklearn(step: Any) -> Any:
    return to_sklearn(step) if isinstance(step, Pipeline | Estimator) else copy.deepcopy(step)
