"""`SoftKMeans`."""

import warnings
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions

from fastem._data.dataset import Dataset
from fastem._engine.loop import Loop
from fastem._engine.stepwise import batch_statistics
from fastem._estimators.base import fitting_rows
from fastem._estimators.blockwise import by_blocks, weighted_total
from fastem._estimators.centres import finish_step, measure, prepare, scoring_input, start_step
from fastem._estimators.kmeans import KMeans
from fastem._estimators.stepwise import Instalment, remember_rows
from fastem._models.kmeans import all_labels, centres_still, inertia, labels_or_centres_still, lloyd
from fastem._models.soft_kmeans import (
    SoftKMeansModel,
    anneal,
    free_energy,
    matching_beta,
    soft_gaussians,
)
from fastem._typing import Array, Seed

_AS_KMEANS = "n_clusters", "init", "n_init", "max_iter", "tol", "verbose", "random_state", "refine"


class SoftKMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """k-means in which each row belongs to each centre m in proportion to exp(−β ‖x − m‖²).

    EM lowers the free energy, −Σ w log Σₖ exp(−β ‖x − mₖ‖²) / β, which tends to the inertia of
    k-means as β grows. Centres merge where β is too small to tell their clusters apart.

    Parameters
    ----------
    n_clusters : int, default=8
    beta : float or "auto", default="auto"
        The stiffness. "auto" is 1 / (2 σ²), where σ² is the variance per feature within the
        clusters that k-means finds from the first start.
    anneal : int, default=0
        First fit at β / 2^anneal, then at twice that, and so on, which can undo a poor start.
        The result is kept only if it beats a direct fit.
    init, n_init, max_iter, random_state, refine
        As for `KMeans`. The start with the lowest free energy is kept.
    verbose : int, default=0
        Show a progress bar for each start.
    tol : float, default=1e-4
        Stop when the centres' squared movement is at most this times the features' mean variance.

    Attributes
    ----------
    cluster_centers_ : array of shape (n_clusters, n_features)
    beta_ : float
    labels_ : array of shape (n_samples,)
        The nearest centre to each row.
    inertia_ : float
        The weighted sum of squared distances to those centres.
    free_energies_ : list of float
        The free energy at the start of each iteration at `beta_`.
    n_iter_ : int
    converged_ : bool
    n_features_in_ : int
    feature_names_in_ : array of str
        Only after fitting a data frame.
    """

    _parameter_constraints = {
        **{name: KMeans._parameter_constraints[name] for name in _AS_KMEANS},
        "beta": [Interval(Real, 0, None, closed="neither"), StrOptions({"auto"})],
        "anneal": [Interval(Integral, 0, 1000, closed="both")],
    }

    def __init__(
        self,
        n_clusters: int = 8,
        beta: float | str = "auto",
        *,
        anneal: int = 0,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Seed = None,
        refine: str | bool = "auto",
    ) -> None:
        self.n_clusters = n_clusters
        self.beta = beta
        self.anneal = anneal
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.refine = refine

    def fit(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Cluster the rows. A row of weight w counts as w copies of the row; `y` is ignored."""
        rows = fitting_rows(self, X, sample_weight, min_rows=1)
        start, n_init = prepare(self, rows)
        rows, rng = rows.in_safe_precision(), check_random_state(self.random_state)
        starts = [start.centres(rows, rng) for _ in range(n_init)]
        beta = self._choose_beta(rows, starts[0])
        rows = _precise_enough(rows, starts, beta)
        loop = Loop(self.max_iter, centres_still(rows, self.tol), bool(self.verbose))
        runs = (anneal(rows, centres, beta, self.anneal, loop, rng) for centres in starts)
        best = max(runs, key=lambda run: run.bound)
        found = all_labels(rows, best.params), inertia(rows, best.params)

        remember_rows(self, rows)
        self.cluster_centers_, self.beta_ = best.params.astype(rows.dtype), beta
        self.labels_, self.inertia_ = found
        self.free_energies_ = [-bound * rows.total_weight for bound in best.bounds]
        self.n_iter_, self.converged_ = len(best.bounds), best.converged
        self._n_features_out = start.n_clusters
        if not best.converged:
            message = (
                f"The centres still moved after {self.max_iter} iterations. Raise max_iter or tol."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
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
        batch = Instalment.of(self, X, sample_weight, step_size, "cluster_centers_")
        centres, rows = start_step(self, batch)
        beta = self._choose_beta(rows, centres) if batch.is_first else self.beta_
        model, rows = SoftKMeansModel(centres, beta), _precise_enough(rows, [centres], beta)
        moments = batch_statistics(model, centres, rows)
        finish_step(self, batch, rows, centres, moments)
        self.beta_, self.converged_, self.free_energies_ = beta, False, [-moments.objective]
        return self

    def predict(self, X: Any) -> Array:
        """The nearest centre to each row."""
        return measure(self, X, wanted="labels")

    @by_blocks
    def predict_proba(self, X: Any) -> Array:
        """Each centre's responsibility for each row."""
        table, centres, dtype = scoring_input(self, X)
        return soft_gaussians(centres, self.beta_).responsibilities(table, dtype)

    def transform(self, X: Any) -> Array:
        """The distance from each row to each centre."""
        return measure(self, X, wanted="distances")

    def score(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Minus the free energy of these rows."""
        totals = weighted_total(self, _log_density, X, sample_weight)
        return -free_energy(*totals, np.asarray(self.cluster_centers_), self.beta_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _choose_beta(self, rows: Dataset, centres: Array) -> float:
        if not isinstance(self.beta, str):
            return float(self.beta)
        hard = lloyd(rows, centres, Loop(self.max_iter, labels_or_centres_still(rows, self.tol)))
        return matching_beta(rows, hard.inertia)


def _log_density(model: SoftKMeans, X: Any) -> Array:
    table, centres, dtype = scoring_input(model, X)
    return soft_gaussians(centres, model.beta_).log_density(table, dtype)


def _precise_enough(rows: Dataset, starts: list[Array], beta: float) -> Any:
    """The rows, in float64 if β times a squared distance could overflow float32."""
    spans = 2 * rows.summary.reach + np.abs(np.concatenate(starts) - rows.summary.mean).max(axis=0)
    with np.errstate(over="ignore"):
        largest = beta * max(1, (spans**2).sum())
    if largest > 1e300:
        raise ValueError(f"beta={beta:.1e} overflows at the scale of X. Use KMeans instead.")
    return rows.widened() if largest > 1e30 or beta < 1e-30 else rows
