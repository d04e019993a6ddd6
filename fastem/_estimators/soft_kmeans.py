"""`SoftKMeans`."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from fastem._data.dataset import Dataset
from fastem._engine.driver import Fit
from fastem._engine.loop import Loop
from fastem._engine.protocol import Start, given
from fastem._engine.stepwise import Update
from fastem._errors import warn
from fastem._estimators.base import Attributes
from fastem._estimators.centres import CentreEstimator
from fastem._estimators.kmeans import KMeans
from fastem._estimators.remembering import remembered
from fastem._estimators.sklearn_private import (
    as_for_mixtures,
    between,
    constrained,
    constraints_of,
    integers,
    one_of,
)
from fastem._models.kmeans import Clustering, centres_still, lloyd, lloyd_loop
from fastem._models.soft_kmeans import SoftCentres, SoftKMeansModel, matching_beta
from fastem._policy import POLICY
from fastem._starts.centres import AnnealedStart
from fastem._typing import Array, DType, Seed

_AS_KMEANS = "n_clusters", "init", "n_init", "max_iter", "verbose", "random_state", "refine"


@constrained(
    **constraints_of(KMeans, *_AS_KMEANS),
    **as_for_mixtures("tol", "accelerate"),
    beta=[*between(0, None), *one_of("auto")],
    anneal=integers(0, 1000),
)
class SoftKMeans(CentreEstimator):
    """k-means in which each row belongs to each centre m in proportion to exp(−β ‖x − m‖²).

    EM lowers the free energy, −Σ w log Σₖ exp(−β ‖x − mₖ‖²) / β, which tends to the inertia of
    k-means as β grows. Centres merge where β is too small to tell their clusters apart.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    beta : float or "auto", default="auto"
        The stiffness. "auto" is 1 / (2 σ²), where σ² is the variance per feature within the
        clusters that k-means finds from the first start.
    anneal : int, default=0
        First fit at β / 2^anneal, then at twice that, and so on, which can undo a poor start.
        The result is kept only if it beats a direct fit.
    init, n_init, random_state, refine
        As for `KMeans`. The start with the lowest free energy is kept.
    verbose : int, default=0
        Show a progress bar for each start.
    tol : float or "auto", default="auto"
        "auto" converges. A number stops the fit when the centres' squared movement is at most that
        times the features' mean variance.
    max_iter, accelerate
        As for `GaussianMixture`.

    Attributes
    ----------
    cluster_centers_ : array of shape (n_clusters, n_features)
        The centre of each cluster.
    beta_ : float
        The stiffness β that was used.
    labels_ : array of shape (n_samples,)
        The nearest centre to each row.
    inertia_ : float
        The weighted sum of squared distances to those centres.
    free_energies_ : list of float
        The free energy at the start of each iteration at `beta_`.
    n_iter_ : int
        The number of iterations that the best run took.
    converged_ : bool
        Whether the best run met `tol` within `max_iter` iterations.
    n_features_in_ : int
        The number of features seen during `fit`.
    feature_names_in_ : array of str
        The columns' names. It is set only after fitting a data frame.
    """

    beta_: float
    tol: Any

    _other_attributes = "beta_", "labels_", "inertia_", "free_energies_", "n_iter_", "converged_"

    def __init__(
        self,
        n_clusters: int = 8,
        beta: float | str = "auto",
        *,
        anneal: int = 0,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 2000,
        tol: float | str = "auto",
        verbose: int = 0,
        random_state: Seed = None,
        refine: str | bool = "auto",
        accelerate: str | bool = "auto",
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
        self.accelerate = accelerate

    def predict_proba(self, X: Any) -> Array:
        """Each centre's responsibility for each row."""
        return self._by_chunk(functools.partial(_infer, wanted="responsibilities"), X)

    def score(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Minus the free energy of these rows."""
        totals = self._weighted_total(
            functools.partial(_infer, wanted="evidence"), X, sample_weight
        )
        return -self._params().free_energy(*totals)

    def _model(self, data: Dataset) -> SoftKMeansModel:
        return SoftKMeansModel()

    def _starts(self, data: Dataset, rng: np.random.RandomState) -> Sequence[Start]:
        """All the centres are drawn now, since every run must share the first one's β."""
        starts, rows = self._centre_starts(data), data.in_safe_precision()
        drawn = [start.centres(rows, rng) for start in starts]
        beta, found = self._beta(rows, drawn[0]), []
        for params in (SoftCentres(centres, beta) for centres in drawn):
            # Merged centres can part in the wrong numbers, so annealing must beat a direct run.
            found.append(given(params))
            if self.anneal:
                found.append(AnnealedStart(params, int(self.anneal), self._loop(data)))
        return found

    def _first_batch_start(self, batch: Dataset, rng: np.random.RandomState) -> Start:
        centres = self._centre_starts(batch)[0].centres(batch, rng)
        return given(SoftCentres(centres, self._beta(batch, centres)))

    def _beta(self, data: Dataset, centres: Array) -> float:
        if not isinstance(self.beta, str):
            return float(self.beta)
        tol = POLICY.split_tol if isinstance(self.tol, str) else self.tol
        hard = lloyd(data, centres, lloyd_loop(data, self.max_iter, tol))
        return matching_beta(data, hard.inertia)

    def _loop(self, data: Dataset) -> Loop:
        loop = Loop(
            self.max_iter, "auto", accelerate=self.accelerate, progress_interval=bool(self.verbose)
        )
        if isinstance(self.tol, str):
            return loop
        are_still = centres_still(data, self.tol, not self._is_start_automatic())
        return replace(
            loop,
            tol=0,
            has_converged=lambda step: are_still(step.before.centres, step.after.centres),
        )

    def _export(self, model: Any, params: SoftCentres, dtype: DType) -> Attributes:
        return {"cluster_centers_": params.centres.astype(dtype), "beta_": params.beta}

    @remembered("beta_")
    def _params(self) -> SoftCentres:
        return SoftCentres(self._centres(), self.beta_)

    def _record(self, fit: Fit[SoftCentres]) -> Attributes:
        result = fit.result
        found = self._describe_clusters(fit, result.params.centres)
        energies = [-bound * fit.data.total_weight for bound in result.bounds]
        return found | {"free_energies_": energies, "converged_": result.converged}

    def _record_step(
        self, update: Update, batch: Dataset, total: float, is_first: bool
    ) -> Attributes:
        clustering = Clustering.of(batch, update.params.centres)
        found = self._clustered(clustering, self._count_steps(is_first))
        return found | {"free_energies_": [-update.bound * batch.total_weight], "converged_": False}

    def _warn_of_fit(self, fit: Fit[SoftCentres]) -> None:
        if fit.result.stop_reason == "max_iter":
            message = f"The centres still moved after {self.max_iter} iterations."
            warn(f"{message} Raise max_iter or tol.", ConvergenceWarning)


def _infer(model: SoftKMeans, X: Any, wanted: str) -> Array:
    table = model._checked_table(X)[0]
    return model._params().mixture.infer(table, wanted, model._precision(table))
