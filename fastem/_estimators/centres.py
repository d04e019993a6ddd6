"""What hard and soft k-means share: their starting arguments, and distances from centres."""

import functools
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from fastem._data.arrays import float_type, weighted_sum
from fastem._data.dataset import Dataset
from fastem._data.in_memory import Rows
from fastem._data.validation import check_parameter
from fastem._engine.stepwise import move_centres, surviving_memory
from fastem._estimators.base import scoring_table
from fastem._estimators.blockwise import by_blocks
from fastem._estimators.stepwise import Instalment
from fastem._models.gaussian.moments import Moments
from fastem._models.kmeans import neighbours
from fastem._models.partition import Clusters
from fastem._starts.centres import CentreStart, Seeder, plus_plus_centres, random_centres
from fastem._typing import FLOAT64, Array, DType


def prepare(estimator: Any, rows: Dataset) -> tuple[CentreStart, int]:
    """How to start, and how many times."""
    n_clusters, init, n_init = int(estimator.n_clusters), estimator.init, estimator.n_init
    if rows.n_weighted < n_clusters:
        raise ValueError(f"n_samples={rows.describe_count()} should be >= n_clusters={n_clusters}.")
    refine = isinstance(init, str) if estimator.refine == "auto" else estimator.refine
    seeder: Seeder
    if isinstance(init, str):
        seeder = plus_plus_centres if init == "k-means++" else random_centres
        usual_n_init = 1 if init == "k-means++" else 10
    elif callable(init):
        seeder, usual_n_init = functools.partial(_call_init, init), 10
    else:
        centres = _check_centres(init, n_clusters, rows.n_features)
        if n_init not in ("auto", 1):
            warnings.warn(
                "Explicit initial center position passed: performing only one init in "
                f"{type(estimator).__name__} instead of n_init={n_init}.",
                RuntimeWarning,
                stacklevel=3,
            )
        seeder, usual_n_init, n_init = lambda *_: centres, 1, 1
    start = CentreStart(n_clusters, seeder, refine, not (isinstance(init, str) or callable(init)))
    return start, usual_n_init if n_init == "auto" else n_init


def _call_init(init: Any, rows: Rows, n_clusters: int, rng: np.random.RandomState) -> Array:
    # A copy, which the function may change, without the rows that must have no say.
    kept = slice(None) if rows.relative_weights is None else rows.relative_weights > 0
    centres = init(rows.X[kept].astype(rows.dtype), n_clusters, random_state=rng)
    return _check_centres(centres, n_clusters, rows.n_features)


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


def start_step(estimator: Any, batch: Instalment) -> tuple[Array, Rows]:
    """The centres from which `partial_fit` goes on, and its rows in a precision that suits them."""
    rows = batch.rows.in_safe_precision()
    if batch.is_first:
        rng = check_random_state(estimator.random_state)
        return prepare(estimator, rows)[0].centres(rows, rng), rows
    given = np.asarray(estimator.cluster_centers_)
    centres = check_parameter(given, "cluster_centers_", (estimator.n_clusters, rows.n_features))
    # Small steps would be lost if each were rounded to float32.
    unrounded = getattr(estimator, "running_statistics_", [centres])[-1]
    if np.array_equal(np.asarray(unrounded, given.dtype), given):
        centres = np.array(unrounded)
    reach = np.abs(centres - rows.summary.mean).max()
    is_narrow = given.dtype == np.float32 and 1e-10 < reach < 1e10
    return centres, rows if is_narrow else rows.widened()


def finish_step(
    estimator: Any, batch: Instalment, rows: Rows, centres: Array, clusters: Clusters | Moments
) -> None:
    """The end of `partial_fit`, given the clusters that the rows have about `centres`."""
    even = (np.full(len(centres), 1 / len(centres)),)
    given = getattr(estimator, "running_statistics_", even)[0]
    shares = check_parameter(given, "running_statistics_", clusters.counts.shape)
    step = batch.pace.step(surviving_memory(shares))
    centres, shares = move_centres(centres, shares, clusters.means, clusters.counts, step)
    found = neighbours(rows, centres, "labels", "errors")
    batch.remember(estimator)
    estimator.cluster_centers_ = centres.astype(rows.dtype)
    estimator.running_statistics_ = shares, centres
    estimator.labels_ = found.labels
    estimator.inertia_ = weighted_sum(found.errors, rows.relative_weights) * rows.weight_unit
    estimator.n_iter_ = 1 + (0 if batch.is_first else getattr(estimator, "n_iter_", 0))
    estimator._n_features_out = len(centres)


def warn_if_unoccupied(n_occupied: int, n_clusters: int) -> None:
    if n_occupied < n_clusters:
        warnings.warn(
            f"Number of distinct clusters ({n_occupied}) found smaller than n_clusters "
            f"({n_clusters}). Possibly due to duplicate points in X.",
            ConvergenceWarning,
            stacklevel=3,
        )


def scoring_input(estimator: Any, X: Any) -> tuple[Array, Array, DType]:
    """The checked rows, the current centres, and the precision in which to compare them."""
    table = scoring_table(estimator, X, "cluster_centers_")
    given = np.asarray(estimator.cluster_centers_)
    return table, check_parameter(given, "cluster_centers_", given.shape), float_type(table, given)


@by_blocks
def measure(estimator: Any, X: Any, *, wanted: str) -> Array:
    """One field of `Neighbours` for the estimator's centres."""
    table, centres, dtype = scoring_input(estimator, X)
    found = getattr(neighbours(Rows(table, dtype=dtype), centres, wanted), wanted)
    if dtype == np.float32 and wanted != "labels" and found.max() == np.inf:
        return getattr(neighbours(Rows(table, dtype=FLOAT64), centres, wanted), wanted)
    return found
