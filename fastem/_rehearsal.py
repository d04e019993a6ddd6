"""Calls that between them reach all the compiled code that users' calls can.

Code is compiled for each precision, and apart for few rows, for many, and for missing values. It
does not depend on the number of features or of components.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import clone

from fastem import steps
from fastem._estimators.bayesian_mixture import BayesianGaussianMixture
from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.independent_factor_analysis import IndependentFactorAnalysis
from fastem._estimators.kmeans import KMeans
from fastem._estimators.mixture_source_ppca import MixtureSourcePPCA
from fastem._estimators.ppca import PPCA, MixtureOfPPCA
from fastem._estimators.selector import MixtureSelector
from fastem._estimators.soft_kmeans import SoftKMeans
from fastem._kernels.runtime.threads import always_pooled
from fastem._models.gaussian.layout import LAYOUTS
from fastem._typing import FLOAT32, FLOAT64, Array, DType

_FEW_ROWS, _MANY_ROWS = 200, 120_000
_PRECISIONS = FLOAT64, FLOAT32
_ROW_METHODS = "predict", "predict_proba", "score_samples", "transform", "score", "icl", "impute"
# Each leads a fit another way, in the estimators that have all of its arguments.
_OPTIONS: list[dict[str, Any]] = [
    {"tol": 1e-2},
    {"refine": False},
    {"init_params": "k-means++"},
    {"init": "random", "n_init": 1},
    {"prior": "auto"},
    {"weight_concentration_prior_type": "dirichlet_distribution"},
]


def rehearse(name: str, part: int) -> None:
    always_pooled.set(True)
    with warnings.catch_warnings(action="ignore"):
        REHEARSALS[name][part]()


def _rows(n_rows: int, dtype: DType, distance: float = 4) -> Array:
    rng = np.random.default_rng(0)
    centres = distance * rng.standard_normal((3, 5))
    return (centres[np.arange(n_rows) % 3] + rng.standard_t(5, (n_rows, 5))).astype(dtype)


def _with_gaps(X: Array) -> Array:
    return np.where(np.random.default_rng(0).random(X.shape) < 0.02, np.nan, X)


def _estimator(template: Any, dtype: DType) -> None:
    template, few = clone(template).set_params(random_state=0), _rows(_FEW_ROWS, dtype)
    takes_missing = template.__sklearn_tags__().input_tags.allow_nan
    forms: list[Any] = [np.asarray, _with_gaps] if takes_missing else [np.asarray]
    brief = clone(template).set_params(max_iter=8)
    for X in (form(few) for form in forms):
        for options in ({}, *_OPTIONS):
            if options.keys() <= template.get_params().keys():
                clone(template).set_params(**options).fit(X)
        model = clone(template).fit(X)
        for other in _PRECISIONS:
            _use(model, [form(few.astype(other)) for form in forms])
        if hasattr(model, "partial_fit"):
            clone(template).partial_fit(X).partial_fit(X.astype(FLOAT64)).partial_fit(X)
            model.partial_fit(X)
        clone(brief).fit(np.array_split(X, 2))
        clone(brief).fit(np.tile(X, (30, 1)))
    many = _rows(_MANY_ROWS, dtype)
    for form in forms:
        clone(brief).fit(form(many), sample_weight=np.arange(len(many)) % 4)
    clone(brief).fit(many)
    for distance in (0.5, 1, 2):  # a search takes other turns where clusters overlap
        clone(template).fit(np.array_split(_rows(_FEW_ROWS, dtype, distance), 2))
        clone(template).fit(forms[-1](_rows(_FEW_ROWS, dtype, distance)))


def _use(model: Any, tables: list[Array]) -> None:
    for X in tables:
        for name in _ROW_METHODS:
            if hasattr(model, name):
                getattr(model, name)(X)
        if isinstance(model, BayesianGaussianMixture):
            model.score_samples(X, predictive=True)
        if hasattr(model, "impute"):
            model.impute(X, return_std=True, draw=True)
        if hasattr(model, "inverse_transform"):
            with contextlib.suppress(ValueError):  # a mixture of subspaces needs labels too
                model.inverse_transform(model.transform(X))
    if hasattr(model, "sample"):
        model.sample(_FEW_ROWS)
    if hasattr(model, "conditional"):
        _use_briefly(model.conditional([0], [0.0]), tables[0][:, 1:])


def _use_briefly(model: Any, X: Array) -> None:
    model.predict(X)
    model.sample(_FEW_ROWS)


def _functions() -> None:
    for dtype in _PRECISIONS:
        X = _rows(_FEW_ROWS, dtype)
        table = steps.responsibilities(X)[0]
        for name in LAYOUTS:
            steps.weighted_moments(X, table, name)


def _parts(*templates: Any) -> list[Callable[[], None]]:
    return [
        functools.partial(_estimator, each, dtype) for each in templates for dtype in _PRECISIONS
    ]


def _in_each_layout(kind: Any) -> list[Any]:
    return [kind(n_components=3, covariance_type=name) for name in LAYOUTS]


_NOISES = "isotropic", "diagonal"
REHEARSALS: dict[str, list[Callable[[], None]]] = {
    "GaussianMixture": _parts(*_in_each_layout(GaussianMixture)),
    "BayesianGaussianMixture": _parts(*_in_each_layout(BayesianGaussianMixture)),
    "MixtureSelector": _parts(*(MixtureSelector((2, 3), name, verbose=False) for name in LAYOUTS)),
    "KMeans": _parts(KMeans(3)),
    "SoftKMeans": _parts(SoftKMeans(3)),
    "PPCA": _parts(*(PPCA(2, noise) for noise in _NOISES)),
    "MixtureOfPPCA": _parts(MixtureOfPPCA(3, 2)),
    "MixtureSourcePPCA": _parts(MixtureSourcePPCA(2, 3)),
    "IndependentFactorAnalysis": _parts(
        *(IndependentFactorAnalysis(2, 2, inference=each) for each in ("exact", "mean_field"))
    ),
    "functions": [_functions],
}
