"""`MixtureSelector`."""

import contextlib
import copy
import functools
from collections.abc import Iterable
from itertools import islice
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, DensityMixin
from tqdm.auto import tqdm

from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._engine.driver import Interrupted
from fastem._engine.loop import Loop
from fastem._errors import warn
from fastem._estimators.base import Attributes, Callback, Estimator
from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.randomness import seeded
from fastem._estimators.sklearn_private import (
    as_for_mixtures,
    between,
    constrained,
    integers,
    one_of,
)
from fastem._kernels.runtime.threads import fitting
from fastem._models.gaussian.layout import LAYOUTS
from fastem._selection import Candidate, Grid, Standings, hold_out
from fastem._typing import Array, Seed

_MOST_CANDIDATES = 10_000
_AS_MIXTURE = "tol", "accelerate", "reg_covar", "random_state"


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Integral | str):
        return [given]
    return list(islice(given, _MOST_CANDIDATES + 1))


def _of_best(name: str) -> Any:
    @functools.wraps(getattr(GaussianMixture, name))
    def method(self: "MixtureSelector", *arguments: Any, **options: Any) -> Any:
        self._check_is_fitted()
        return getattr(self.best_estimator_, name)(*arguments, **options)

    return method


@constrained(
    **as_for_mixtures(*_AS_MIXTURE),
    n_components=[Integral, Iterable],
    covariance_type=[Iterable],
    criterion=one_of("bic", "icl", "aic", "heldout"),
    validation_fraction=between(0, 1),
    max_iter=integers(1),
    verbose=["verbose", *one_of("auto")],
)
class MixtureSelector(Estimator, DensityMixin, BaseEstimator):
    """Choose a Gaussian mixture's number of components and covariance type.

    After `fit` it has the methods of the best `GaussianMixture`.

    Parameters
    ----------
    n_components : int or iterable of int, default=(1, …, 9)
        The sizes to try. Those with more components than there are rows are left out.
    covariance_type : str or iterable of str, default: all four
    criterion : {"bic", "icl", "aic", "heldout"}, default="bic"
        "heldout" is the mean log-likelihood of rows kept out of the search. The winner is then
        fitted to all rows.
    validation_fraction : float, default=0.25
        The fraction of rows held out. Weights that are all whole numbers are split as copies.
    max_iter : int, default=5000
        For each stage of each fit.
    tol, accelerate, reg_covar, random_state
        As for `GaussianMixture`.
    verbose : "auto" or bool, default="auto"
        Show a progress bar. "auto" shows one once the search has taken five seconds.

    Attributes
    ----------
    best_estimator_ : GaussianMixture
    best_params_ : dict
        Its `n_components` and `covariance_type`.
    best_index_ : int
        Its row of `results_`.
    results_ : dict of arrays
        A table with a row for each candidate: `covariance_type`, `n_components`, `n_parameters`,
        `log_likelihood`, `bic`, `icl`, `aic`, `heldout` if that is the criterion, `n_iter`,
        `converged` and `collapsed`.
    n_iter_ : int
        The iterations that the best fit took.
    n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    best_estimator_: GaussianMixture

    _parameter_attributes = ("best_estimator_",)
    _other_attributes = "best_params_", "best_index_", "results_", "n_iter_"
    _takes_missing = _always_float64 = True

    def __init__(
        self,
        n_components: int | Iterable[int] = tuple(range(1, 10)),
        covariance_type: str | Iterable[str] = tuple(LAYOUTS),
        criterion: str = "bic",
        *,
        validation_fraction: float = 0.25,
        tol: float | str = "auto",
        max_iter: int = 5000,
        reg_covar: float | str = "auto",
        random_state: Seed = None,
        verbose: str | bool = "auto",
        accelerate: str | bool = "auto",
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.criterion = criterion
        self.validation_fraction = validation_fraction
        self.tol = tol
        self.max_iter = max_iter
        self.reg_covar = reg_covar
        self.random_state = random_state
        self.verbose = verbose
        self.accelerate = accelerate

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        callback: Callback = None,
    ) -> Self:
        """Fit every candidate. A row of weight w counts as w copies of the row; `y` is ignored.

        After each candidate, once there is one to choose, `callback` gets a fitted copy of the
        selector, and may return True to stop. Ctrl-C raises `fastem.em.Interrupted`, whose
        `estimator` is such a copy.
        """
        data, columns = self._training_data(X, sample_weight, callback)
        with seeded(self.random_state) as rng:
            return self._search(data, columns, callback, rng)

    def _search(
        self, data: Dataset, columns: Attributes, callback: Callback, rng: np.random.RandomState
    ) -> Self:
        training, held_out = data, None
        if self.criterion == "heldout":
            assert isinstance(data, InMemory)
            training, held_out = hold_out(data, self.validation_fraction, rng)
        (sizes, types), standings = self._choices(training), Standings(self.criterion, held_out)

        def present(index: int, best: Candidate) -> MixtureSelector:
            return copy.copy(self)._adopt(self._chosen(standings, index, best, columns))

        try:
            with fitting(), self._progress_bar(len(sizes) * len(types)) as bar:
                for _ in standings.fill(self._grid(training, rng), types, sizes):
                    if bar is not None:
                        bar.update()
                    if callback and (leader := standings.leader()) and callback(present(*leader)):
                        break
                index, best = self._winner(standings, data, rng)
        except KeyboardInterrupt as interrupt:
            if (leader := standings.leader()) is None:
                raise KeyboardInterrupt from interrupt  # there is nothing to keep yet
            raise Interrupted(leader[1].result, [], present(*leader)) from interrupt
        self._adopt(self._chosen(standings, index, best, columns))
        self.best_estimator_._warn_of_fit(best)
        size = self.best_estimator_.n_components
        if len(sizes) > 1 and size in (sizes[0], sizes[-1]) and size > 1:
            warn(
                f"The best n_components, {size}, is at the edge of those tried. A wider range may "
                "hold a better one."
            )
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Array:
        """`fit`, then `predict` on the same rows."""
        return self.fit(X, y, sample_weight).predict(X)

    predict, predict_proba = _of_best("predict"), _of_best("predict_proba")
    score, score_samples, sample = _of_best("score"), _of_best("score_samples"), _of_best("sample")
    bic, icl, aic = _of_best("bic"), _of_best("icl"), _of_best("aic")
    impute, marginal = _of_best("impute"), _of_best("marginal")
    conditional = _of_best("conditional")

    def _has_partial_fit(self) -> bool:
        return False  # a choice of size needs whole fits

    def _min_rows(self) -> int:
        return 2

    def _check(self, data: Dataset) -> None:
        if self.criterion == "heldout" and not isinstance(data, InMemory):
            raise ValueError('criterion="heldout" needs X in memory. On this many rows, use "bic".')
        if self.criterion != "heldout" and data.total_weight < 1.5:
            raise ValueError(
                f"sample_weight adds up to {data.total_weight:.3g}, and {self.criterion} counts "
                "weights as rows. Scale it to add up to the number of rows that it stands for."
            )

    def _choices(self, data: Dataset) -> tuple[list[int], list[str]]:
        sizes, types = _listed(self.n_components), _listed(self.covariance_type)
        if not 0 < len(sizes) <= _MOST_CANDIDATES or not all(
            isinstance(size, Integral) and int(size) > 0 for size in sizes
        ):
            raise ValueError(
                f"n_components must be from 1 to {_MOST_CANDIDATES:,} positive integers."
            )
        if not types or not set(types) <= set(LAYOUTS):
            raise ValueError(f"covariance_type must be some of {list(LAYOUTS)}, not {types}.")
        possible = sorted({int(size) for size in sizes if size <= data.n_weighted})
        if not possible:
            raise ValueError(f"n_samples={data.describe_count()} is fewer than any n_components.")
        for name in types:
            LAYOUTS[name].check_size(possible[-1], data.n_features)
        return possible, [str(name) for name in dict.fromkeys(types)]

    def _grid(self, data: Dataset, rng: np.random.RandomState) -> Grid:
        loop = Loop(int(self.max_iter), self.tol, accelerate=self.accelerate)
        return Grid(data, self.reg_covar, loop, rng)

    def _winner(
        self, standings: Standings, data: Dataset, rng: np.random.RandomState
    ) -> tuple[int, Candidate]:
        """If rows were held out, the leader is fitted to all rows."""
        for index, leader in standings.ranked():
            if standings.held_out is None:
                return index, leader
            if best := self._grid(data, rng).polish(leader.result):
                return index, best
        raise ValueError(
            "Every candidate collapsed onto repeated values or too few rows. Try fewer "
            'components, or reg_covar="auto".'
        )

    def _chosen(
        self, standings: Standings, index: int, best: Candidate, columns: Attributes
    ) -> Attributes:
        row, shared = standings.table[index], (*_AS_MIXTURE, "max_iter")
        chosen = {name: row[name] for name in ("n_components", "covariance_type")}
        model = GaussianMixture(**chosen, **{name: getattr(self, name) for name in shared})
        return columns | {
            "best_estimator_": model._adopt(columns | model._describe(best)),
            "best_params_": chosen,
            "best_index_": index,
            "results_": {name: np.array([each[name] for each in standings.table]) for name in row},
            "n_iter_": len(best.result.bounds),
        }

    def _progress_bar(self, total: int) -> contextlib.AbstractContextManager[Any]:
        if not self.verbose:
            return contextlib.nullcontext()
        return tqdm(total=total, desc="Mixtures", delay=5 if self.verbose == "auto" else 0)
