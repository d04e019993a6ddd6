"""`KMeans`."""

import copy
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn import cluster
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from fastem._data.in_memory import Rows
from fastem._data.validation import check_sample_weight
from fastem._engine.loop import Loop, Step
from fastem._estimators.base import (
    REFINE_CONSTRAINT,
    fitting_rows,
)
from fastem._estimators.blockwise import weighted_total
from fastem._estimators.centres import (
    finish_step,
    measure,
    prepare,
    start_step,
    warn_if_unoccupied,
)
from fastem._estimators.sklearn_private import own_steps, refuse_with_own_steps
from fastem._estimators.stepwise import Instalment, forget_rows, remember_rows
from fastem._models.kmeans import all_labels, labels_or_centres_still, lloyd, neighbours
from fastem._models.partition import Partition
from fastem._typing import Array, Seed


class KMeans(cluster.KMeans):
    """k-means clustering.

    A subclass of `sklearn.cluster.KMeans` with all of its arguments, attributes and methods. From
    the same centres, in float64, it takes the same steps, unless rounding decides a tie. Data that
    is very sparse is left to the parent class.

    Parameters
    ----------
    n_clusters : int, default=8
    init : {"k-means++", "random"}, callable or array of shape (n_clusters, n_features)
        A callable is called as `init(X, n_clusters, random_state=rng)`.
    n_init : int or "auto", default="auto"
        The number of starts; the lowest inertia is kept. "auto" is 10 for "random" and for a
        callable, and otherwise 1.
    max_iter : int, default=300
    tol : float, default=1e-4
        Stop when the centres' squared movement is at most this times the features' mean variance,
        or when no row changes cluster.
    verbose : int, default=0
        Print each iteration's inertia.
    random_state : int or RandomState, optional
    copy_x, algorithm
        Accepted, with no effect: X is never changed, and pruning is always on and exact.
    refine : "auto" or bool, default="auto"
        Improve each start by a local search, which finds clusters that the start missed.
        "auto" does so unless `init` is an array or a callable.

    Attributes
    ----------
    cluster_centers_ : array of shape (n_clusters, n_features)
    labels_ : array of shape (n_samples,)
        The nearest of `cluster_centers_` to each row.
    inertia_ : float
        The weighted sum of squared distances to those centres.
    n_iter_ : int
    n_features_in_ : int
    feature_names_in_ : array of str
        Only after fitting a data frame.
    """

    _parameter_constraints = {**cluster.KMeans._parameter_constraints, "refine": REFINE_CONSTRAINT}
    _n_threads = 1  # the parent's sparse methods read it; its own fit sets it

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Seed = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        refine: str | bool = "auto",
    ) -> None:
        super().__init__(
            n_clusters,
            init=init,
            n_init=n_init,
            max_iter=max_iter,
            tol=tol,
            verbose=verbose,
            random_state=random_state,
            copy_x=copy_x,
            algorithm=algorithm,
        )
        self.refine = refine

    def fit(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Cluster the rows. A row of weight w counts as w copies of the row; `y` is ignored."""
        X = _dense_if_cheap(X)
        if issparse(X) or own_steps(self):
            weights = check_sample_weight(sample_weight, np.shape(X)[0])
            twin = copy.copy(self)  # so that a fit that fails changes nothing
            self.__dict__ = vars(super(KMeans, twin).fit(X, y, weights))
            forget_rows(self)
            return self
        rows = fitting_rows(self, X, sample_weight, min_rows=1)
        start, n_init = prepare(self, rows)
        rows, rng = rows.in_safe_precision(), check_random_state(self.random_state)
        if self.algorithm == "elkan" and start.n_clusters == 1:
            message = "algorithm='elkan' doesn't make sense for a single cluster."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        has_converged = labels_or_centres_still(rows, self.tol)
        report = functools.partial(_report, has_converged) if self.verbose else None
        loop = Loop(self.max_iter, has_converged, callback=report)
        runs = (lloyd(rows, start.centres(rows, rng), loop) for _ in range(n_init))
        best = min(runs, key=lambda run: run.inertia)
        labels = best.labels
        if not isinstance(rows, Rows):
            labels = all_labels(rows, best.centres)
        elif rows.relative_weights is not None and rows.n_weighted < rows.n_rows:
            weightless = rows.relative_weights == 0
            found = neighbours(rows.subset(weightless, None), best.centres, "labels")
            labels[weightless] = found.labels

        remember_rows(self, rows)
        self.cluster_centers_, self.labels_ = best.centres.astype(rows.dtype), labels
        self.inertia_, self.n_iter_ = best.inertia, best.n_iter
        self._n_features_out, self._n_init = start.n_clusters, n_init
        warn_if_unoccupied(best.n_occupied, start.n_clusters)
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        step_size: float | None = None,
    ) -> Self:
        """Move the centres towards a batch's means. `labels_` and `inertia_` are then the batch's.

        `step_size` is as for `GaussianMixture.partial_fit`.
        """
        refuse_with_own_steps(self, partial_fit=True)
        batch = Instalment.of(
            self, _dense_if_cheap(X), sample_weight, step_size, "cluster_centers_"
        )
        centres, rows = start_step(self, batch)
        clusters = Partition(rows, len(centres), may_sort=False).assign(centres)
        finish_step(self, batch, rows, centres, clusters)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Array:
        """`fit`, then `transform` on the same rows."""
        return self.fit(X, y, sample_weight).transform(X)

    def predict(self, X: Any) -> Array:
        """The nearest centre to each row; the first, if several are equally near."""
        X = _dense_if_cheap(X)
        if issparse(X):
            return super().predict(self._like_centres(X))
        return measure(self, X, wanted="labels")

    def transform(self, X: Any) -> Array:
        """The distance from each row to each centre."""
        X = _dense_if_cheap(X)
        if issparse(X) or own_steps(self):
            return super().transform(X)
        return measure(self, X, wanted="distances")

    def score(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Minus the inertia of these rows."""
        X = _dense_if_cheap(X)
        if issparse(X):
            weights = check_sample_weight(sample_weight, X.shape[0])
            return super().score(self._like_centres(X), y, weights)
        errors = functools.partial(measure, wanted="errors")
        return -weighted_total(self, errors, X, sample_weight)[0]

    def _like_centres(self, X: Any) -> Any:
        check_is_fitted(self)
        return X.astype(np.asarray(self.cluster_centers_).dtype, copy=False)


def _dense_if_cheap(X: Any) -> Any:
    """Dense rows are faster, unless nearly all of their cells are zero."""
    return X.toarray() if issparse(X) and math.prod(X.shape) <= 4 * X.nnz else X


def _report(has_converged: Callable[[Step[Array]], bool], step: Step[Array]) -> None:
    """In the words that programs look for in scikit-learn's output."""
    if step.iteration == 1:
        print("Initialization complete")
    print(f"Iteration {step.iteration - 1}, inertia {-step.statistics.objective}.")
    if has_converged(step):
        shift = ((step.after - step.before) ** 2).sum()
        reason = f"center shift {shift} within tolerance" if shift else "strict convergence"
        print(f"Converged at iteration {step.iteration - 1}: {reason}.")
