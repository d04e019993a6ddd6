"""Everything that depends on scikit-learn's private names or imitates its output.

A new release of scikit-learn may change any of this, and should then need changes only here.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from numbers import Integral, Real
from typing import Any, TypeVar, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.cluster import KMeans
from sklearn.mixture import BayesianGaussianMixture
from sklearn.mixture._base import BaseMixture
from sklearn.utils import _safe_indexing
from sklearn.utils._param_validation import Interval, StrOptions, make_constraint
from sklearn.utils.metadata_routing import MetadataRequest

from fastem._data.validation import check_sample_weight, check_table
from fastem._engine.protocol import Step
from fastem._errors import warn
from fastem._models.gaussian.covariance_types import COVARIANCE_TYPES, FAMILIES
from fastem._models.gaussian.layout import LAYOUTS
from fastem._policy import POLICY
from fastem._typing import Array

Class = TypeVar("Class", bound=type)

take_rows = _safe_indexing

# What arguments may be. Each constraint is a list, of which any one entry must hold.


def one_of(*options: str) -> list[Any]:
    return [StrOptions(set(options))]


def integers(least: int, most: int | None = None) -> list[Any]:
    return [Interval(Integral, least, most, closed="left" if most is None else "both")]


def between(low: float, high: float | None) -> list[Any]:
    return [Interval(Real, low, high, closed="neither")]


def constraints_of(kind: Any, *names: str) -> dict[str, list[Any]]:
    """A class's constraints on these arguments, or on all."""
    known = kind._parameter_constraints
    return {name: known[name] for name in names or known}


def constrained(**constraints: list[Any]) -> Callable[[Class], Class]:
    """Give an estimator's class the constraints that `check_arguments` applies."""

    def decorate(kind: Any) -> Any:
        kind._parameter_constraints = constraints
        return kind

    return decorate


def check_arguments(estimator: BaseEstimator) -> None:
    """scikit-learn's check takes as long as a small fit, so it only gets to explain a refusal."""
    values, kind = vars(estimator), cast(Hashable, type(estimator))
    for name, default, rules in _rules(kind):
        value = values.get(name, _UNSET)
        if value is not default and not any(rule.is_satisfied_by(value) for rule in rules):
            estimator._validate_params()
            return


_UNSET = object()


@functools.lru_cache(maxsize=64)
def _rules(kind: Any) -> list[tuple[str, Any, list[Any]]]:
    """Each constrained argument, its default if that is allowed, and what else it may be."""
    found, arguments = [], inspect.signature(kind).parameters
    for name, constraints in kind._parameter_constraints.items():
        if name in arguments and constraints != "no_validation":
            rules, default = [*map(make_constraint, constraints)], arguments[name].default
            is_allowed = any(rule.is_satisfied_by(default) for rule in rules)
            found.append((name, default if is_allowed else object(), rules))
    return found


MIXTURE = constraints_of(BaseMixture)
MIXTURE |= {
    "reg_covar": [*MIXTURE["reg_covar"], *one_of("auto")],
    "init_params": [*MIXTURE["init_params"], "array-like"],
    "covariance_type": one_of(*COVARIANCE_TYPES),
    "refine": [*one_of("auto"), "boolean"],
    "tol": [*MIXTURE["tol"], *one_of("auto")],
    "accelerate": [*one_of("auto"), "boolean"],
}


def as_for_mixtures(*names: str) -> dict[str, list[Any]]:
    return {name: MIXTURE[name] for name in names}


# Subclasses that override scikit-learn's private steps


def overridden_steps(kind: type) -> list[str]:
    """The private methods of scikit-learn's model that a user's subclass replaces."""
    if kind.__module__.startswith("fastem."):
        return []
    packages = [(base.__module__.partition(".")[0], base) for base in kind.__mro__]
    known = "sklearn", "fastem", "abc", "builtins"
    users = {name for package, base in packages if package not in known for name in vars(base)}
    if not users:
        return []
    theirs = {
        name
        for package, base in packages
        for name, value in vars(base).items()
        if package == "sklearn"
        and callable(value)
        and name.startswith("_")
        and not name.endswith("__")
    }
    return sorted((theirs & users) - {*dir(BaseEstimator), "_n_parameters"})


def yields_to_overrides(**fallbacks: Callable[..., Any]) -> Callable[[Class], Class]:
    """A fused pass would skip a subclass's own steps, so such a class gets these methods."""

    def guarded(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(ours)
        def method(self: BaseEstimator, *arguments: Any, **options: Any) -> Any:
            return (theirs if overridden_steps(type(self)) else ours)(self, *arguments, **options)

        return method

    def decorate(kind: Class) -> Class:
        for name, theirs in fallbacks.items():
            setattr(kind, name, guarded(getattr(kind, name), theirs))
        return kind

    return decorate


def _refuse(estimator: BaseEstimator, **features: Any) -> None:
    for name, value in features.items():
        if value is not None:
            raise TypeError(
                f"{type(estimator).__name__} overrides {overridden_steps(type(estimator))[0]}, so "
                f"it runs on scikit-learn's loop, which has no {name}. Write a model for "
                "fastem.em.fit instead."
            )


def _no_partial_fit(estimator: BaseEstimator, *arguments: Any, **options: Any) -> None:
    _refuse(estimator, partial_fit=True)


@contextlib.contextmanager
def _with_numbers(mixture: BaseMixture, X: Any) -> Iterator[None]:
    """scikit-learn's steps need `reg_covar` and `tol` to be numbers."""
    given = mixture.reg_covar, mixture.tol
    if isinstance(mixture.reg_covar, str):
        mixture.reg_covar = float(LAYOUTS["diag"].auto_floor(np.var(X, 0, float)).min())
    mixture.tol = numeric_tol(mixture)
    try:
        yield
    finally:
        mixture.reg_covar, mixture.tol = given


def numeric_tol(mixture: BaseMixture) -> float:
    """One with which scikit-learn's loop converges. Its variational bound is a total."""
    is_total = isinstance(mixture, BayesianGaussianMixture)
    return (1e-3 if is_total else POLICY.plain_tol) if isinstance(mixture.tol, str) else mixture.tol


def _fit_mixture(
    mixture: BaseMixture,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    labels: Any = None,
    callback: Any = None,
) -> BaseMixture:
    ours = {name: getattr(mixture, name, None) or None for name in ("prior", "fixed", "background")}
    ours["starting_labels"] = None if isinstance(mixture.init_params, str) else mixture.init_params
    ours["covariance family"] = mixture.covariance_type in FAMILIES or None
    _refuse(mixture, sample_weight=sample_weight, labels=labels, callback=callback, **ours)
    check_arguments(mixture)
    with _with_numbers(mixture, check_table(X)):
        BaseMixture.fit_predict(mixture, X)
    return mixture


def _score_mixture(mixture: BaseMixture, X: Any, *, predictive: bool = False) -> Array:
    _refuse(mixture, predictive=predictive or None)
    return mixture._by_chunk(BaseMixture.score_samples, X)


def with_mixture_steps(kind: Any) -> Any:
    """Keep the private methods of scikit-learn's mixtures working, since programs call them."""

    def with_floor(step: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(step)
        def method(self: BaseMixture, X: Any, *arguments: Any, **options: Any) -> None:
            with _with_numbers(self, X):
                step(self, X, *arguments, **options)

        return method

    def tags(self: BaseMixture) -> Any:
        """The parent's own tags claim other array libraries, and fail on an array of labels."""
        found = BaseMixture.__sklearn_tags__(self)
        found.input_tags.allow_nan = True
        return found

    kind.__sklearn_tags__ = tags
    kind._initialize, kind._m_step = with_floor(kind._initialize), with_floor(kind._m_step)
    kind._estimate_weighted_log_prob = lambda self, X, xp=None: self._infer(X, "scores")
    return yields_to_overrides(
        fit=_fit_mixture,
        partial_fit=_no_partial_fit,
        predict=lambda self, X: self._by_chunk(BaseMixture.predict, X),
        predict_proba=lambda self, X: self._by_chunk(BaseMixture.predict_proba, X),
        score_samples=_score_mixture,
        _estimate_weighted_log_prob=BaseMixture._estimate_weighted_log_prob,
    )(kind)


# k-means

# What scikit-learn's k-means keeps for itself. All of it can be found again, so none is saved.
KMEANS_SCRATCH = "_algorithm", "_n_features_out", "_n_init", "_n_threads", "_tol"


def kmeans_scratch(n_clusters: int, n_init: int = 1) -> dict[str, int]:
    """What scikit-learn's methods, and its tests, expect a fitted k-means to have."""
    return {"_n_features_out": n_clusters, "_n_init": n_init, "_n_threads": 1}


def fit_kmeans(
    kmeans: KMeans, X: Any, y: Any = None, sample_weight: Any = None, *, callback: Any = None
) -> KMeans:
    """scikit-learn's own fit, of a copy, so that one that fails changes nothing."""
    if callback is not None:
        raise TypeError("This fit is left to scikit-learn's loop, which has no callback.")
    _refuse(kmeans, cosine=kmeans._fits_directions() or None)
    weights = check_sample_weight(sample_weight, np.shape(X)[0])
    kmeans.__dict__ = vars(KMeans.fit(copy.copy(kmeans)._adopt({}), X, y, weights))
    return kmeans


def with_kmeans_steps(kind: Any) -> Any:
    kind._n_threads = 1  # for centres that a user has assigned
    fallbacks = {"fit": fit_kmeans, "partial_fit": _no_partial_fit, "transform": KMeans.transform}
    return yields_to_overrides(**fallbacks)(kind)


def warn_of_algorithm(algorithm: str, n_clusters: int) -> None:
    if algorithm == "elkan" and n_clusters == 1:
        warn("algorithm='elkan' doesn't make sense for a single cluster.", RuntimeWarning)


def print_kmeans_step(has_converged: Callable[[Step[Array]], bool], step: Step[Array]) -> None:
    """Report in the words that programs look for in scikit-learn's output."""
    if step.iteration == 1:
        print("Initialization complete")
    print(f"Iteration {step.iteration - 1}, inertia {-step.statistics.objective}.")
    if has_converged(step):
        shift = ((step.after - step.before) ** 2).sum()
        is_strict = step.statistics.n_moved == 0
        reason = "strict convergence" if is_strict else f"center shift {shift} within tolerance"
        print(f"Converged at iteration {step.iteration - 1}: {reason}.")


# What `set_output` and `set_fit_request` leave on an estimator, by the names that files use.

SETTINGS = {"output": "_sklearn_output_config", "requests": "_metadata_request"}


def requests_as_data(requests: MetadataRequest) -> dict[str, dict[str, Any]]:
    """For each method, the name under which it asks for each piece of metadata."""
    found = {name: getattr(each, "requests", None) for name, each in vars(requests).items()}
    return {method: aliases for method, aliases in found.items() if aliases}


def requests_from_data(methods: dict[str, dict[str, Any]]) -> MetadataRequest:
    found = MetadataRequest(owner="a loaded model")
    for method, aliases in methods.items():
        vars(found)[method].requests.update(aliases)
    return found
