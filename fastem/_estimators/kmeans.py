"""`KMeans`."""

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.cluster import KMeans as Parent
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_scalar

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.validation import check_sample_weight
from fastem._data.views import pieces
from fastem._engine.driver import Fit, Plan
from fastem._engine.loop import Loop
from fastem._engine.protocol import Start
from fastem._engine.stepwise import Update
from fastem._errors import warn
from fastem._estimators.base import Attributes, Callback
from fastem._estimators.centres import (
    CentreEstimator,
    is_short_and_large,
    measure_rows,
    rows_and_centres,
)
from fastem._estimators.sklearn_private import (
    as_for_mixtures,
    constrained,
    constraints_of,
    fit_kmeans,
    one_of,
    print_kmeans_step,
    warn_of_algorithm,
    with_kmeans_steps,
)
from fastem._models.kmeans import Clustering, KMeansModel, lloyd_loop
from fastem._models.lloyd import is_fitted_in_place
from fastem._models.neighbours import measure_nearest
from fastem._typing import FLOAT32, Array, DType, Seed

_DENSE_CELLS = 2**24  # of a sparse batch at a time


@with_kmeans_steps
@constrained(
    **constraints_of(Parent), **as_for_mixtures("refine"), metric=one_of("euclidean", "cosine")
)
class KMeans(CentreEstimator, Parent):
    """k-means clustering.

    A subclass of `sklearn.cluster.KMeans` with all of its arguments, attributes and methods. From
    the same centres, in float64, it takes the same steps, unless rounding decides a tie. Data that
    is very sparse is left to the parent class.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    init : {"k-means++", "random"}, callable or array of shape (n_clusters, n_features)
        How the starting centres are chosen, or the centres themselves. A callable is called as
        `init(X, n_clusters, random_state=rng)`.
    n_init : int or "auto", default="auto"
        The number of starts; the lowest inertia is kept. "auto" is 1, except that it is 10 for a
        callable, and for "random" with `refine=False`.
    max_iter : int, default=300
        The most iterations of Lloyd's algorithm in one run.
    tol : float, default=1e-4
        Stop when the centres' squared movement is at most this times the features' mean variance,
        or when no row changes cluster. Unless you give the start, far values and the distances
        between far groups are left out of that variance.
    verbose : int, default=0
        Print the start's progress, and each iteration's inertia.
    random_state : int or RandomState, optional
        The seed of the starting centres.
    copy_x, algorithm : bool, str
        Accepted, with no effect: X is never changed, and pruning is always on and exact.
    refine : "auto" or bool, default="auto"
        Improve each start by a local search, which finds clusters that the start missed.
        "auto" does so unless `init` is an array or a callable.
    metric : {"euclidean", "cosine"}, default="euclidean"
        "cosine" is spherical k-means: rows count by their directions alone, and the centres have
        length 1. `transform` and `nearest` then give 1 − cos. No row may be all zeros, and `fit`
        needs dense ones.

    Attributes
    ----------
    cluster_centers_ : array of shape (n_clusters, n_features)
        The centre of each cluster.
    labels_ : array of shape (n_samples,)
        The nearest of `cluster_centers_` to each row.
    inertia_ : float
        The weighted sum of squared Euclidean distances to those centres. Under the cosine they
        are from the rows scaled to length 1, so each is 2 (1 − cos).
    n_iter_ : int
        The number of iterations that the best run took.
    n_features_in_ : int
        The number of features seen during `fit`.
    feature_names_in_ : array of str
        The columns' names. It is set only after fitting a data frame.
    """

    _other_attributes = "labels_", "inertia_", "n_iter_"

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
        metric: str = "euclidean",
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
        self.metric = metric

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        callback: Callback = None,
    ) -> Self:
        """Cluster the rows. The arguments are as for `GaussianMixture.fit`."""
        X = _dense_if_cheap(X)
        if issparse(X) and self._fits_directions():
            raise TypeError(
                'To fit, metric="cosine" needs dense rows. Pass X.toarray(), or use partial_fit.'
            )
        if issparse(X):
            return fit_kmeans(self, X, y, sample_weight, callback=callback)
        return super().fit(X, y, sample_weight, callback=callback)

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        step_size: float | None = None,
        total_weight: float | None = None,
    ) -> Self:
        """As for `GaussianMixture`. A sparse batch is made dense, a large one in several steps."""
        if not issparse(X):
            steps = {"step_size": step_size, "total_weight": total_weight}
            return super().partial_fit(X, y, sample_weight, **steps)
        X, twin = X.tocsr(), copy.copy(self)
        checked = check_sample_weight(sample_weight, X.shape[0])
        weights = np.ones(X.shape[0]) if checked is None else checked
        used, n_rows = np.flatnonzero(weights), max(self.n_clusters, _DENSE_CELLS // X.shape[1])
        parts = np.array_split(used, max(1, len(used) // n_rows))
        # So that together the steps leave as much of the old statistics as one would.
        step_size = step_size and 1 - (1 - step_size) ** (1 / len(parts))
        for rows in parts:
            twin.partial_fit(
                X[rows].toarray(),
                None,
                weights[rows],
                step_size=step_size,
                total_weight=total_weight,
            )
        twin.labels_, twin.inertia_ = twin.predict(X), -twin.score(X, None, weights)
        self.__dict__.update(vars(twin))
        return self

    def predict(self, X: Any) -> Array:
        """The nearest centre to each row; the first, if several are equally near."""
        X = self._dense_or_left_to_parent(X)
        return Parent.predict(self, self._like_centres(X)) if issparse(X) else super().predict(X)

    def transform(self, X: Any) -> Array:
        """The distance from each row to each centre."""
        X = self._dense_or_left_to_parent(X)
        return Parent.transform(self, X) if issparse(X) else self._measure(X, "distances")

    def score(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Minus the inertia of these rows."""
        X = self._dense_or_left_to_parent(X)
        if issparse(X):
            weights = check_sample_weight(sample_weight, X.shape[0])
            return Parent.score(self, self._like_centres(X), y, weights)
        errors = functools.partial(measure_rows, wanted="errors")
        return -self._weighted_total(errors, X, sample_weight)[0]

    def nearest(self, X: Any, n: int) -> tuple[Array, Array]:
        """The `n` nearest centres to each row, with no table of all the distances.

        Returns
        -------
        indices : array of shape (n_samples, n)
            Nearest first. Of centres that are equally near, the lowest number comes first.
        distances : array of shape (n_samples, n)
            The distances to those centres, as `transform` gives them.
        """
        self._check_is_fitted()
        check_scalar(n, "n", Integral, min_val=1, max_val=len(self.cluster_centers_))
        found = self._by_chunk(functools.partial(_nearest_rows, n=int(n)), _in_dense_batches(X))
        return found["index"].copy(), found["distance"].copy()

    def _fits_directions(self) -> bool:
        return self.metric == "cosine"

    def _dense_or_left_to_parent(self, X: Any) -> Any:
        X = _dense_if_cheap(X)
        return _in_dense_batches(X) if self._fits_directions() else X

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = not self._fits_directions()
        return tags

    def _like_centres(self, X: Any) -> Any:
        self._check_is_fitted()
        return X.astype(np.asarray(self.cluster_centers_).dtype, copy=False)

    def _model(self, data: Dataset) -> KMeansModel:
        return KMeansModel(int(self.n_clusters), self._fits_directions())

    def _starts(self, data: Dataset, rng: np.random.RandomState) -> Sequence[Start]:
        starts = [replace(start, tol=float(self.tol)) for start in self._centre_starts(data)]
        return [replace(start, report=_print_start) for start in starts] if self.verbose else starts

    def _carry_out(
        self, plan: Plan[Array], data: Dataset, rng: np.random.RandomState
    ) -> Fit[Array]:
        rows = data.narrowed() if is_short_and_large(data) else data
        if isinstance(rows, InMemory) and is_fitted_in_place(rows, int(self.n_clusters)):
            rows = rows.in_row_order()  # once, for the start and for the fit
        fit = super()._carry_out(plan, rows, rng)
        if fit.dtype == data.dtype or data.dtype == FLOAT32:
            return fit
        # The centres are reported in float64, but as the labels were found from them.
        centres = fit.conclusion.centres.astype(fit.dtype).astype(data.dtype)
        return replace(fit, dtype=data.dtype, conclusion=replace(fit.conclusion, centres=centres))

    def _loop(self, data: Dataset) -> Loop:
        warn_of_algorithm(self.algorithm, self.n_clusters)
        loop = lloyd_loop(data, self.max_iter, self.tol, not self._is_start_automatic())
        assert loop.has_converged is not None
        report = functools.partial(print_kmeans_step, loop.has_converged)
        return replace(loop, callback=report if self.verbose else None)

    def _export(self, model: Any, params: Array, dtype: DType) -> Attributes:
        return {"cluster_centers_": params.astype(dtype)}

    def _params(self) -> Array:
        return self._centres()

    def _record(self, fit: Fit[Array]) -> Attributes:
        """This sets the centres again, since the last assignment may have refilled a cluster."""
        centres = fit.conclusion.centres if fit.conclusion else fit.result.params
        return self._export(None, centres, fit.dtype) | self._describe_clusters(fit, centres)

    def _record_step(
        self, update: Update, batch: Dataset, total: float, is_first: bool
    ) -> Attributes:
        return self._clustered(Clustering.of(batch, update.params), self._count_steps(is_first))

    def _warn_of_fit(self, fit: Fit[Array]) -> None:
        if n_empty := fit.conclusion.n_empty:
            warn(
                f"Number of distinct clusters ({int(self.n_clusters) - n_empty}) found smaller "
                f"than n_clusters ({self.n_clusters}). Possibly due to duplicate points in X.",
                ConvergenceWarning,
            )


def _print_start(text: str) -> None:
    print(f"Start: {text}.", flush=True)


def _nearest_rows(estimator: KMeans, X: Any, n: int) -> Array:
    """One array with two fields, which any source of rows can join."""
    indices, squares = measure_nearest(*rows_and_centres(estimator, X, "nearest"), n)
    found = np.empty(indices.shape, [("index", indices.dtype), ("distance", squares.dtype)])
    found["index"] = indices
    found["distance"] = squares / 2 if estimator._fits_directions() else np.sqrt(squares)
    return found


def _in_dense_batches(X: Any) -> Any:
    if not issparse(X):
        return X
    X = X.tocsr()
    return lambda: (X[part].toarray() for part in pieces(X))


def _dense_if_cheap(X: Any) -> Any:
    """Dense rows are faster, unless nearly all cells are zero. The parent needs 32-bit indices."""
    if not issparse(X):
        return X
    if math.prod(X.shape) <= 4 * X.nnz:
        return X.toarray()
    X = X.tocsr()
    if X.indices.dtype == np.int32 or max(X.nnz, *X.shape) >= 2**31:
        return X
    return type(X)((X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), X.shape)
