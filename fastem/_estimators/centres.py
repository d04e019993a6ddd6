"""What hard and soft k-means share: their starting arguments, and distances from centres."""

import functools
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.validation import check_parameter, is_finite_table
from fastem._data.views import float_type, unit_rows
from fastem._engine.driver import Fit
from fastem._errors import warn
from fastem._estimators.base import Attributes, Estimator
from fastem._estimators.inputs import check_same_size
from fastem._estimators.sklearn_private import kmeans_scratch
from fastem._estimators.stepping import learn_from_batch
from fastem._estimators.summary import size_facts
from fastem._models.kmeans import Clustering
from fastem._models.neighbours import measure
from fastem._policy import POLICY
from fastem._starts.centres import SEEDERS, CentreStart
from fastem._typing import FLOAT32, FLOAT64, Array, DType


class CentreEstimator(
    Estimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator
):
    n_clusters: int
    init: Any
    n_init: int | str
    max_iter: int
    tol: float
    verbose: int
    refine: str | bool
    cluster_centers_: Array

    _parameter_attributes = ("cluster_centers_",)
    _steps_in_float32 = True
    _keeps_scale = False

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        step_size: float | None = None,
        total_weight: float | None = None,
    ) -> Self:
        """One step on a batch of rows. The arguments are as for `GaussianMixture.partial_fit`."""
        learn_from_batch(self, X, sample_weight, None, step_size, total_weight)
        return self

    def predict(self, X: Any) -> Array:
        """The nearest centre to each row; the first, if several are equally near."""
        return self._measure(X, "labels")

    def transform(self, X: Any) -> Array:
        """The distance from each row to each centre."""
        return self._measure(X, "distances")

    def fit_transform(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Array:
        """`fit`, then `transform` on the same rows."""
        return self.fit(X, y, sample_weight).transform(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _measure(self, X: Any, wanted: str) -> Array:
        return self._by_chunk(functools.partial(measure_rows, wanted=wanted), X)

    def _facts(self, X: Any, sample_weight: ArrayLike | None) -> Attributes:
        facts = {"clusters": len(self.cluster_centers_)} | size_facts(self)
        if X is not None:
            return facts | {"score": cast(Any, self).score(X, sample_weight=sample_weight)}
        return facts | ({"inertia": self.inertia_} if hasattr(self, "inertia_") else {})

    def _profile(self) -> dict[str, Array]:
        """The labels of a Dask array are not read."""
        centres, labels = np.asarray(self.cluster_centers_), getattr(self, "labels_", None)
        if not isinstance(labels, np.ndarray):
            return {"means": centres}
        return {"rows": np.bincount(labels, minlength=len(centres)), "means": centres}

    def _centre_starts(self, data: Dataset) -> list[CentreStart]:
        n_clusters, init = int(self.n_clusters), self.init
        if data.n_weighted < n_clusters:
            raise ValueError(
                f"n_samples={data.describe_count()} should be >= n_clusters={n_clusters}."
            )
        seeds: Any
        if isinstance(init, str):
            seeds = SEEDERS[init]
        elif callable(init):
            seeds = functools.partial(_call_init, init, self._fits_directions())
        else:
            seeds = _check_centres(init, n_clusters, data.n_features)
            seeds = unit_centres(seeds, "init") if self._fits_directions() else seeds
            if self.n_init not in ("auto", 1):
                warn(
                    "Explicit initial center position passed: performing only one init in "
                    f"{type(self).__name__} instead of n_init={self.n_init}.",
                    RuntimeWarning,
                )
        refine = isinstance(init, str) if self.refine == "auto" else bool(self.refine)
        start = CentreStart(n_clusters, seeds, refine, self._fits_directions())
        # One search finds more than ten plain starts would.
        is_one = self.n_init == "auto" and refine and isinstance(init, str)
        return [start] * (1 if is_one else self._count_starts())

    def _has_partial_fit(self) -> bool:
        return True

    def _is_start_automatic(self) -> bool:
        return isinstance(self.init, str)

    def _start_size(self, n_features: int) -> int:
        return int(self.n_clusters)

    def _count_starts(self) -> int:
        """As scikit-learn reads `n_init`."""
        if not (isinstance(self.init, str) or callable(self.init)):
            return 1
        usual = 1 if self.init == "k-means++" else 10
        return usual if self.n_init == "auto" else int(self.n_init)

    def _resume(self, data: Dataset) -> Any:
        wanted = int(self.n_clusters), data.n_features
        check_same_size("n_clusters, n_features", np.shape(self.cluster_centers_), wanted)
        return self._params()

    def _centres(self) -> Array:
        centres = self.cluster_centers_
        return check_parameter(centres, "cluster_centers_", (len(centres), self._width()))

    def _precision(self, table: Array) -> DType:
        return float_type(table, np.asarray(self.cluster_centers_))

    def _describe_clusters(self, fit: Fit[Any], centres: Array) -> Attributes:
        n_iter = len(fit.result.bounds)
        if not (fit.is_final or isinstance(fit.data, InMemory)):
            return {"n_iter_": n_iter} | kmeans_scratch(len(centres))
        return self._clustered(fit.conclusion or Clustering.of(fit.data, centres), n_iter)

    def _clustered(self, found: Clustering, n_iter: int) -> Attributes:
        attributes = {"labels_": found.labels(), "inertia_": found.inertia, "n_iter_": n_iter}
        return attributes | kmeans_scratch(len(found.centres), self._count_starts())

    def _count_steps(self, is_first: bool) -> int:
        """How many steps `partial_fit` has taken, counting this one."""
        return 1 if is_first else 1 + getattr(self, "n_iter_", 0)


def rows_and_centres(estimator: CentreEstimator, X: Any, wanted: str) -> tuple[InMemory, Array]:
    """Both checked, and in the form in which they are compared."""
    table = estimator._checked_table(X)[0]
    centres = estimator.cluster_centers_
    if not is_finite_table(centres):  # the usual ones are read where they lie
        centres = estimator._centres()
    rows = InMemory.of(table, dtype=estimator._precision(table))
    if estimator._fits_directions():
        rows = rows.directions(may_copy=False)
        if not np.allclose(np.vecdot(centres, centres), 1):  # they were assigned
            centres = unit_centres(centres, "cluster_centers_")
    if wanted == "labels" and is_short_and_large(rows) and _are_float32(centres):
        return replace(rows, dtype=FLOAT32), centres
    return rows, centres


def is_short_and_large(data: Dataset) -> bool:
    """Whether the rows are float16 or bytes, and so many that float32 would save time."""
    return data.is_short and data.n_rows * data.n_features >= POLICY.least_narrowed_cells


def _are_float32(centres: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(centres.astype(FLOAT32), centres)


def unit_centres(centres: Array, name: str) -> Array:
    if not (are_nonzero := centres.any(axis=1)).all():
        raise ValueError(
            f"Row {are_nonzero.argmin()} of {name} is all zeros, so it has no direction for "
            'metric="cosine" to compare.'
        )
    return unit_rows(centres, FLOAT64)


def measure_rows(estimator: CentreEstimator, X: Any, wanted: str) -> Array:
    found = measure(*rows_and_centres(estimator, X, wanted), wanted)
    if wanted == "distances" and estimator._fits_directions():
        return np.multiply(np.square(found, out=found), 0.5, out=found)  # which is 1 − cos
    return found


def _call_init(
    init: Any, is_spherical: bool, rows: InMemory, n_clusters: int, rng: np.random.RandomState
) -> Array:
    # The function gets a copy, which it may change, without the rows that must have no say.
    X = rows.subset(rows.weights > 0, None).X.astype(rows.dtype, copy=False)
    centres = _check_centres(init(X, n_clusters, random_state=rng), n_clusters, rows.n_features)
    return unit_centres(centres, "init") if is_spherical else centres


def _check_centres(centres: ArrayLike, n_clusters: int, n_features: int) -> Array:
    shape = np.shape(centres)
    if len(shape) == 2 and shape != (n_clusters, n_features):
        wanted = f"features of the data {n_features}"
        if shape[0] != n_clusters:
            wanted = f"clusters {n_clusters}"
        raise ValueError(
            f"The shape of the initial centers {shape} does not match the number of {wanted}."
        )
    return check_parameter(centres, "init", (n_clusters, n_features))
