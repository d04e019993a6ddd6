"""scikit-learn's private steps, which programs call and subclasses override."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.mixture._base import BaseMixture

from fastem._data.validation import check_table
from fastem._models.gaussian.layout import SHAPES


def own_steps(estimator: Any) -> list[str]:
    """The private methods of scikit-learn's model that a user's subclass replaces.

    A fused pass would skip them, so such a class is left to scikit-learn's loop.
    """
    if type(estimator).__module__ == "fastem":
        return []
    theirs, users = set(), set()
    for base in type(estimator).__mro__:
        package = base.__module__.partition(".")[0]
        if package == "sklearn":
            theirs |= {name for name, value in vars(base).items() if callable(value)}
        elif package != "fastem":
            users |= set(vars(base))
    replaced = (theirs & users) - {*dir(BaseEstimator), "_n_parameters", "__call__"}
    return sorted(name for name in replaced if name.startswith("_"))


def refuse_with_own_steps(estimator: Any, **features: Any) -> None:
    steps = own_steps(estimator)
    for name, value in features.items():
        if steps and value is not None:
            raise TypeError(
                f"{type(estimator).__name__} overrides {steps[0]}, so it runs on scikit-learn's "
                f"loop, which has no {name}. Write a model for fastem.em.fit instead."
            )


def unless_overridden(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a mixture's scoring methods: a subclass with steps of its own gets scikit-learn's."""

    @functools.wraps(method)
    def wrapper(self: Any, X: Any, **options: Any) -> Any:
        if own_steps(self):
            return getattr(BaseMixture, method.__name__)(self, X, **options)
        return method(self, X, **options)

    return wrapper


class InheritedSteps:
    """Goes before one of scikit-learn's mixtures, whose steps need `reg_covar` to be a number."""

    # From the estimator.
    reg_covar: float | str
    init_params: Any
    _validate_params: Any

    def _initialize(self, X: Any, resp: Any, **options: Any) -> None:
        with self._numeric_floor(X):
            super()._initialize(X, resp, **options)  # type: ignore[misc]

    def _m_step(self, X: Any, log_resp: Any, **options: Any) -> None:
        with self._numeric_floor(X):
            super()._m_step(X, log_resp, **options)  # type: ignore[misc]

    def _fit_by_steps(self, X: Any, **features: Any) -> None:
        labels = None if isinstance(self.init_params, str) else self.init_params
        extras = {name: getattr(self, name, None) or None for name in ("prior", "fixed")}
        refuse_with_own_steps(self, **features, **extras, starting_labels=labels)
        self._validate_params()
        with self._numeric_floor(check_table(X)):
            BaseMixture.fit_predict(self, X)

    @contextlib.contextmanager
    def _numeric_floor(self, X: Any) -> Iterator[None]:
        given = self.reg_covar
        if isinstance(given, str):
            self.reg_covar = float(SHAPES["diag"].auto_floor(np.var(X, 0, float)).min())
        try:
            yield
        finally:
            self.reg_covar = given
