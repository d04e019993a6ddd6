"""Calls that between them reach all the compiled code that users' calls can.

Code is compiled for each precision, and apart for small problems, for large ones, for many
components, and for missing values. It does not otherwise depend on any size.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import clone

from fastem import steps
from fastem._estimators.bayesian_mixture import BayesianGaussianMixture
from fastem._estimators.classifier import MixtureClassifier
from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.independent_factor_analysis import IndependentFactorAnalysis
from fastem._estimators.kmeans import KMeans
from fastem._estimators.latent_class_mixture import LatentClassMixture
from fastem._estimators.mixture_source_ppca import MixtureSourcePPCA
from fastem._estimators.ppca import PPCA, MixtureOfPPCA
from fastem._estimators.selector import MixtureSelector
from fastem._estimators.soft_kmeans import SoftKMeans
from fastem._estimators.student_mixture import StudentMixture
from fastem._kernels.runtime.threads import always_pooled
from fastem._models.gaussian.layout import LAYOUTS
from fastem._policy import POLICY
from fastem._typing import FLOAT32, FLOAT64, Array, DType
from fastem.resampling import bootstrap, bootstrap_test

_FEW_ROWS, _MANY_ROWS, _MANY_FEATURES = 200, 120_000, 120
_LISTED_ROWS = 16_384  # enough for shortlists
_PRECISIONS = FLOAT64, FLOAT32
_ROW_METHODS = "predict", "predict_proba", "score_samples", "transform", "score", "icl", "impute"
# Each leads a fit another way, in the estimators that have all of its arguments.
_OPTIONS: list[dict[str, Any]] = [
    {"tol": 1e-2},
    {"refine": False},
    {"init_params": "k-means++"},
    {"init": "random", "n_init": 1},
    {"metric": "cosine"},
    {"background": True},
    {"prior": "auto"},
    {"weight_concentration_prior_type": "dirichlet_distribution"},
]


def rehearse(name: str, part: int) -> None:
    always_pooled.set(True)
    with warnings.catch_warnings(action="ignore"):
        REHEARSALS[name][part]()


def _rows(n_rows: int, dtype: DType, distance: float = 4, n_features: int = 5) -> Array:
    rng = np.random.default_rng(0)
    centres = distance * rng.standard_normal((3, n_features))
    return (centres[np.arange(n_rows) % 3] + rng.standard_t(5, (n_rows, n_features))).astype(dtype)


def _with_gaps(X: Array) -> Array:
    return np.where(np.random.default_rng(0).random(X.shape) < 0.02, np.nan, X)


def _estimator(template: Any, dtype: DType) -> None:
    def new(**options: Any) -> Any:
        return clone(template).set_params(random_state=0, **options)

    takes_missing = template.__sklearn_tags__().input_tags.allow_nan
    forms: list[Any] = [np.asarray, _with_gaps] if takes_missing else [np.asarray]
    few, many = _rows(_FEW_ROWS, dtype), _rows(_MANY_ROWS, dtype)
    for form in forms:
        X = form(few)
        for options in _OPTIONS:
            is_refused = (
                "prior" in options and template.get_params().get("covariance_type") == "VVE"
            )
            if options.keys() <= template.get_params().keys() and not is_refused:
                new(**options).fit(X)
        if template._n_labels():
            new().fit(X, labels=np.arange(len(X)) % 4 - 1)
        model = new().fit(X)
        for other, other_form in itertools.product(_PRECISIONS, forms):
            _use(model, other_form(few.astype(other)))
        if hasattr(model, "partial_fit"):
            new().partial_fit(X).partial_fit(X.astype(FLOAT64)).partial_fit(X)
            model.partial_fit(X)
        new(max_iter=8).fit(np.tile(X, (30, 1)))  # repeats are merged
        new(max_iter=8).fit(form(many), sample_weight=np.arange(len(many)) % 4)
        for distance in (0.5, 1, 2):  # a search takes other turns where clusters overlap
            new().fit(np.array_split(form(_rows(_FEW_ROWS, dtype, distance)), 2))
    new(max_iter=8).fit(many)
    new(max_iter=2).fit([many, many[:_LISTED_ROWS]])  # which are more than a start looks at
    _use(model, many.astype(np.float16))
    _use(new(max_iter=8).fit(wide := _rows(8000, dtype, 1, _MANY_FEATURES)), wide[:1])


def _use(model: Any, X: Array) -> None:
    for name in _ROW_METHODS:
        if hasattr(model, name):
            getattr(model, name)(X)
    if isinstance(model, BayesianGaussianMixture):
        model.score_samples(X, predictive=True)
    if hasattr(model, "inverse_transform"):
        model.inverse_transform(model.transform(X))
    if hasattr(model, "sample"):
        model.sample(_FEW_ROWS)
        model.impute(X, return_std=True, draw=True)
    if hasattr(model, "conditional"):
        others = model.conditional([0], [0.0])
        others.predict(others.sample(_FEW_ROWS)[0])


def _many_centres(kind: Any) -> None:
    for dtype in _PRECISIONS:
        X = _rows(_FEW_ROWS, dtype, 1, _MANY_FEATURES)
        _use(kind(len(X) - 1, init=X[1:]).fit(X), X[:1])


def _codebooks() -> None:
    """Every mixture's start may be one. The screen takes bytes only for the wider rows."""
    for X in (_rows(_LISTED_ROWS, each, 1, width) for each in _PRECISIONS for width in (20, 128)):
        model = KMeans(200, tol=1, random_state=0, metric="cosine").fit(X)
        model.nearest(X, 2)
        model.fit(np.array_split(X, 2))
        model.set_params(metric="euclidean", tol=0, max_iter=3, init=X[:200]).fit(X)


def _many_components(template: Any, dtype: DType) -> None:
    size = "n_clusters" if hasattr(template, "n_clusters") else "n_components"
    arguments = {size: POLICY.least_shortlisted_components, "refine": False, "max_iter": 3}
    X = _rows(_LISTED_ROWS, dtype) + 1e6 * (dtype == FLOAT64)  # so that it is not narrowed
    clone(template).set_params(random_state=0, **arguments).fit(X)


def _functions() -> None:
    for dtype in _PRECISIONS:
        X = _rows(_FEW_ROWS, dtype)
        for out in (np.empty_like(X, order="F"), np.empty_like(X)[::-1], None):
            table = steps.responsibilities(X, out=out)[0]
        for name in LAYOUTS:
            steps.weighted_moments(X, table, name)


def _resampling() -> None:
    for name in (*LAYOUTS, "VVE"):
        model, X = GaussianMixture(3, covariance_type=name), _rows(_FEW_ROWS, FLOAT64)
        bootstrap(model.fit(X), X, 2)
        bootstrap_test(model, X, 2)


def _classifier() -> None:
    for X in (_rows(_FEW_ROWS, dtype) for dtype in _PRECISIONS):
        MixtureClassifier().fit(X, np.arange(len(X)) % 3 - 1).predict(X)


def _parts(*templates: Any) -> list[Callable[[], None]]:
    return [
        functools.partial(_estimator, each, dtype) for each in templates for dtype in _PRECISIONS
    ]


def _mixture_parts(*templates: Any) -> list[Callable[[], None]]:
    pairs = itertools.product(templates, _PRECISIONS)
    many = [functools.partial(_many_components, *pair) for pair in pairs]
    return [*_parts(*templates), *many, _codebooks]


def _in_each_layout(kind: Any) -> list[Any]:
    return [kind(n_components=3, covariance_type=name) for name in LAYOUTS]


_NOISES = "isotropic", "diagonal"
_SELECTIONS = _parts(
    *(MixtureSelector((2, 3), names, verbose=False) for names in (*LAYOUTS, ("EEI", "VVE")))
)
REHEARSALS: dict[str, list[Callable[[], None]]] = {
    # The families that have a constraint all share their code.
    "GaussianMixture": _mixture_parts(
        *_in_each_layout(GaussianMixture), GaussianMixture(3, covariance_type="VVE")
    ),
    "BayesianGaussianMixture": _mixture_parts(*_in_each_layout(BayesianGaussianMixture)),
    "StudentMixture": _mixture_parts(*_in_each_layout(StudentMixture), StudentMixture(3, "VVE")),
    "LatentClassMixture": _mixture_parts(LatentClassMixture(3)),
    "MixtureSelector": _SELECTIONS,
    "MixtureClassifier": [*_SELECTIONS, _classifier],
    "KMeans": [*_parts(KMeans(3)), functools.partial(_many_centres, KMeans), _codebooks],
    "SoftKMeans": [*_mixture_parts(SoftKMeans(3)), functools.partial(_many_centres, SoftKMeans)],
    "PPCA": _parts(*(PPCA(2, noise) for noise in _NOISES)),
    "MixtureOfPPCA": _mixture_parts(MixtureOfPPCA(3, 2)),
    "MixtureSourcePPCA": [*_parts(MixtureSourcePPCA(2, 3)), _codebooks],
    "IndependentFactorAnalysis": _parts(
        *(IndependentFactorAnalysis(2, 2, inference=each) for each in ("exact", "mean_field"))
    ),
    "functions": [_functions, _resampling],
}
