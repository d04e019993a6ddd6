"""Methods that follow from `score_samples`, and the bookkeeping of any fitted density."""

import warnings
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from fastem._data.dataset import Dataset
from fastem._data.validation import check_labels
from fastem._engine.loop import Result
from fastem._estimators.blockwise import weighted_total
from fastem._formulas import aic, bic
from fastem._typing import Array, Seed


def _log_density(estimator: Any, X: Any) -> Array:
    return estimator.score_samples(X)


class DensityMethods:
    # From the estimator.
    max_iter: int
    random_state: Seed
    score_samples: Any

    def score(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """The weighted mean log density."""
        log_likelihood, total_weight = weighted_total(self, _log_density, X, sample_weight)
        return log_likelihood / total_weight

    def _record(self, result: Result[Any], bound_unit: float = 1.0) -> None:
        self.converged_, self.n_iter_ = result.converged, len(result.bounds)
        self.lower_bound_ = result.bound * bound_unit
        self.lower_bounds_ = [bound * bound_unit for bound in result.bounds]
        if result.stop_reason == "max_iter" and self.max_iter > 0:
            warnings.warn(
                "Best performing initialization did not converge. Try different init parameters, "
                "or increase max_iter, tol, or check for degenerate data.",
                ConvergenceWarning,
                stacklevel=4,
            )

    def _record_step(self, bound: float, is_first: bool) -> None:
        """For `partial_fit`."""
        history = [] if is_first else getattr(self, "lower_bounds_", [])
        history.append(bound)
        self.converged_, self.n_iter_ = False, len(history)
        self.lower_bound_, self.lower_bounds_ = bound, history

    def _sampler(self, n_samples: int, random_state: Seed) -> np.random.Generator:
        if not isinstance(n_samples, Integral) or n_samples < 1:
            raise ValueError(
                f"Invalid value for 'n_samples': {n_samples}. "
                "The sampling requires at least one sample, counted by an integer."
            )
        seed = check_random_state(self.random_state if random_state is None else random_state)
        return np.random.default_rng(seed.randint(2**32, size=4, dtype=np.uint32))


class MixtureMethods(DensityMethods):
    # From the estimator.
    n_components: int
    init_params: str | ArrayLike
    fit: Any
    predict: Any

    def fit_predict(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Array:
        """`fit`, then `predict` on the same rows."""
        return self.fit(X, y, sample_weight).predict(X)

    def _check_row_count(self, rows: Dataset) -> None:
        if rows.n_weighted < self.n_components:
            raise ValueError(
                f"Expected n_samples >= n_components but got n_components = {self.n_components}, "
                f"n_samples = {rows.describe_count()}"
            )

    def _split_method(self, rows: Dataset) -> str | Array:
        if isinstance(self.init_params, str):
            return self.init_params
        weights = getattr(rows, "relative_weights", None)  # a stream's are not to hand
        return check_labels(self.init_params, self.n_components, rows.n_rows, weights)


class InformationCriteria:
    # From the estimator.
    score_samples: Any
    _n_parameters: Any

    def bic(self, X: Any, sample_weight: ArrayLike | None = None) -> float:
        """The Bayesian information criterion; lower is better. Weights count as rows."""
        log_likelihood, total_weight = weighted_total(self, _log_density, X, sample_weight)
        return bic(log_likelihood, self._n_parameters(), total_weight)

    def aic(self, X: Any, sample_weight: ArrayLike | None = None) -> float:
        """Akaike's information criterion; lower is better. Weights count as rows."""
        log_likelihood, _ = weighted_total(self, _log_density, X, sample_weight)
        return aic(log_likelihood, self._n_parameters())
