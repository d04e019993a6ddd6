"""`FamilyMixture`."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.mixture._base import BaseMixture
from sklearn.utils.validation import check_is_fitted

from fastem import em
from fastem._data.dataset import Dataset
from fastem._data.in_memory import Rows
from fastem._data.validation import check_table
from fastem._estimators.base import check_names, fitting_rows, remember_columns
from fastem._estimators.blockwise import by_blocks
from fastem._estimators.checkpoints import Callback, watcher
from fastem._estimators.density import InformationCriteria, MixtureMethods
from fastem._estimators.gaussian import CONSTRAINTS
from fastem._models.families.user import (
    Family,
    FamilyModel,
    FamilyParams,
    compiled,
    count,
    readable,
)
from fastem._starts.split import Split
from fastem._typing import Array, Seed
from fastem.steps import responsibilities

_AS_MIXTURES = "n_components", "tol", "max_iter", "n_init", "random_state", "warm_start", "verbose"
_BATCH_SIZE = 2**19  # scores at a time


class FamilyMixture(MixtureMethods, InformationCriteria, DensityMixin, BaseEstimator):
    """A mixture of components from a `Family` of your own, on a fused, parallel pass.

    Parameters
    ----------
    family : Family
    n_components, tol, max_iter, n_init, init_params, random_state, warm_start, verbose
        As for `GaussianMixture`.
    refine : "auto" or bool, default="auto"
        Improve a "kmeans" start by the local search of `KMeans`.

    Attributes
    ----------
    weights_ : array of shape (n_components,)
    params_
        What the family's `m_step` last returned.
    converged_, n_iter_, lower_bound_, lower_bounds_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    _parameter_constraints = {
        "family": [Family],
        **{name: BaseMixture._parameter_constraints[name] for name in _AS_MIXTURES},
        **{name: CONSTRAINTS[name] for name in ("init_params", "refine")},
    }

    def __init__(
        self,
        family: Family,
        n_components: int = 1,
        *,
        tol: float = 1e-3,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str | ArrayLike = "kmeans",
        random_state: Seed = None,
        warm_start: bool = False,
        verbose: int = 0,
        refine: str | bool = "auto",
    ) -> None:
        self.family = family
        self.n_components = n_components
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.refine = refine

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        callback: Callback = None,
    ) -> Self:
        """Fit by EM. The arguments are as for `GaussianMixture.fit`."""
        rows: Any = fitting_rows(self, X, sample_weight, min_rows=1)
        is_in_memory = isinstance(rows, Rows)
        self._check_row_count(rows)
        method, start = self._split_method(rows), None
        if self.warm_start and hasattr(self, "params_"):
            check_names(self, rows.head)
            if len(self.weights_) != self.n_components:
                raise ValueError("warm_start needs the n_components of the current model.")
            start = FamilyParams(self.weights_, self.params_)
        result = em.fit(
            FamilyModel(
                self.family, Split(int(self.n_components), method, search=bool(self.refine))
            ),
            readable(rows.X) if is_in_memory else rows.stream,
            sample_weight,
            start=start,
            n_init=self.n_init if isinstance(method, str) else 1,
            max_iter=self.max_iter,
            tol=self.tol,
            callback=watcher(self, callback, lambda twin, result: twin._finish(rows, result)),
            verbose=bool(self.verbose),
            random_state=self.random_state,
        )
        self._finish(rows, result)
        return self

    @by_blocks
    def predict(self, X: Any) -> Array:
        """The most probable component for each row."""
        return self._by_batch(X, lambda joint: _possible(joint).argmax(axis=1))

    @by_blocks
    def predict_proba(self, X: Any) -> Array:
        """Each component's posterior probability for each row."""
        return self._by_batch(X, lambda joint: responsibilities(_possible(joint), out=joint)[0])

    @by_blocks
    def score_samples(self, X: Any) -> Array:
        """The log density of each row."""
        return self._by_batch(X, lambda joint: responsibilities(joint, out=joint)[1])

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> tuple[Array, Array]:
        """Rows in random order, and their components. The family must have a `draw`."""
        check_is_fitted(self, "params_")
        if self.family.draw is None:
            raise ValueError("To sample, give the Family a draw function.")
        rng = self._sampler(n_samples, random_state)
        counts = rng.multinomial(int(n_samples), self.weights_ / self.weights_.sum())
        drawn = [self.family.draw(k, self.params_, int(n), rng) for k, n in enumerate(counts) if n]
        order = rng.permutation(int(n_samples))
        return np.concatenate(drawn)[order], np.repeat(np.arange(len(counts)), counts)[order]

    def _finish(self, rows: Dataset, result: em.Result[FamilyParams]) -> None:
        remember_columns(self, rows)
        self.weights_: Array = result.params.weights
        self.params_: Any = result.params.components
        self._record(result)

    def _table(self, X: Any) -> Array:
        check_is_fitted(self, "params_")
        table = check_table(X, self)
        check_names(self, X if hasattr(X, "columns") else table)
        return table

    def _by_batch(self, X: Any, reduce: Callable[[Array], Array]) -> Array:
        table, log_weights, out = self._table(X), np.log(self.weights_), None
        step = max(256, _BATCH_SIZE // len(log_weights))
        for start in range(0, len(table), step):
            rows = readable(table[start : start + step])
            joint = compiled(self.family, rows).log_joint(rows, self.params_, log_weights)
            if not joint.max() < np.inf:
                raise ValueError("log_density gives NaN or +inf for some row of X.")
            part = reduce(joint)
            out = np.empty((len(table), *part.shape[1:]), part.dtype) if out is None else out
            out[start : start + step] = part
        return np.asarray(out)

    def _n_parameters(self) -> int:
        stated = self.family.n_parameters
        each = count(self.family.n_statistics if stated is None else stated, self.n_features_in_)
        return len(self.weights_) * (each + 1) - 1


def _possible(joint: Array) -> Array:
    if joint.min() == -np.inf and np.isneginf(joint).all(axis=1).any():
        raise ValueError("Some row of X has no density under any component.")
    return joint
