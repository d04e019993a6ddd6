"""`MixtureSelector`."""

import contextlib
import copy
import functools
import math
from collections.abc import Iterable, Iterator
from itertools import islice
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, DensityMixin, clone
from sklearn.utils.metaestimators import available_if
from tqdm.auto import tqdm

from fastem._data.block import KNOWN
from fastem._data.coding import Coder
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._engine.driver import Fit, Interrupted
from fastem._engine.loop import Loop
from fastem._errors import warn
from fastem._estimators.base import Attributes, Callback, Estimator
from fastem._estimators.copies import Copies, check_mixture, chosen
from fastem._estimators.density import DensityEstimator, fit_predict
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
from fastem._models.gaussian.covariance_types import COVARIANCE_TYPES
from fastem._selection.grid import Grid
from fastem._selection.holding_out import hold_out
from fastem._selection.standings import Standings
from fastem._typing import Array, Seed

_MOST_CANDIDATES = 10_000
_AS_MIXTURE = "tol", "accelerate", "reg_covar", "random_state"


class EdgeWarning(UserWarning):
    """The best size is the first or the last that was tried."""


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Integral | str):
        return [given]
    return list(islice(given, _MOST_CANDIDATES + 1))


def _of_best(name: str) -> Any:
    """A method that calls the best mixture's method of this name."""

    @available_if(lambda self: self.estimator is None or hasattr(self.estimator, name))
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
    estimator=[BaseEstimator, None],
)
class MixtureSelector(Estimator, DensityMixin, BaseEstimator):
    """Choose a mixture's number of components and covariance type.

    After `fit` it has the methods of the best mixture.

    Parameters
    ----------
    n_components : int or iterable of int, default=(1, …, 9)
        The sizes to try. Those with more components than there are rows are left out.
    covariance_type : str or iterable of str, default="all"
        "all" is mclust's 14 families, or as many of them as the `estimator` has.
    criterion : {"bic", "icl", "aic", "heldout"}, default="bic"
        What the candidates are ranked by. "heldout" is the mean log-likelihood of rows kept out of
        the search, after which the winner is fitted to all rows.
    validation_fraction : float, default=0.25
        The fraction of rows held out. Weights that are all whole numbers are split as copies.
    max_iter : int, default=5000
        The most iterations in each run of EM. A candidate may take several runs.
    tol, accelerate, reg_covar, random_state
        As for `GaussianMixture`.
    verbose : "auto" or bool, default="auto"
        Show a progress bar. "auto" shows one once the search has taken five seconds.
    estimator : any of fastem's mixtures, optional
        The candidates are copies of it, with its own `tol`, `max_iter` and other arguments. By
        default they are `GaussianMixture` models.

    Attributes
    ----------
    best_estimator_ : GaussianMixture, or a copy of `estimator`
        The fitted mixture that has the best criterion.
    best_params_ : dict
        The best mixture's `n_components` and `covariance_type`.
    best_index_ : int
        The best mixture's row of `results_`.
    results_ : dict of arrays
        A table with a row for each candidate: `covariance_type`, `n_components`, `n_parameters`,
        `log_likelihood`, `bic`, `icl`, `aic`, `heldout` if that is the criterion, `n_iter`,
        `converged` and `collapsed`.
    n_iter_ : int
        The iterations that the best fit took.
    n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    best_estimator_: DensityEstimator
    results_: dict[str, Array]

    _parameter_attributes = ("best_estimator_",)
    _other_attributes = "best_params_", "best_index_", "results_", "n_iter_"
    _always_float64 = True

    def __init__(
        self,
        n_components: int | Iterable[int] = tuple(range(1, 10)),
        covariance_type: str | Iterable[str] = "all",
        criterion: str = "bic",
        *,
        validation_fraction: float = 0.25,
        tol: float | str = "auto",
        max_iter: int = 5000,
        reg_covar: float | str = "auto",
        random_state: Seed = None,
        verbose: str | bool = "auto",
        accelerate: str | bool = "auto",
        estimator: BaseEstimator | None = None,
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
        self.estimator = estimator

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        labels: Any = None,
        callback: Callback = None,
    ) -> Self:
        """Fit every candidate. A row of weight w counts as w copies of the row; `y` is ignored.

        Known `labels` are held, as in any mixture, and sizes too small for them are left out.

        After each candidate, once there is one to choose, `callback` gets a fitted copy of the
        selector, and may return True to stop. Ctrl-C raises `fastem.em.Interrupted`, whose
        `estimator` is such a copy.
        """
        return self._fit_to(*self._training_data(X, sample_weight, callback, labels), callback)

    def _fit_to(self, data: Dataset, columns: Attributes, callback: Callback = None) -> Self:
        with seeded(self._seed) as rng, fitting():
            least = _least_size(data)
            sizes = self._search(data, least, columns, callback, rng)
        size = self.best_estimator_.n_components
        if len(sizes) > 1 and size in (sizes[0], sizes[-1]) and size > least:
            warn(
                f"The best n_components, {size}, is at the edge of those tried. A wider range may "
                "hold a better one.",
                EdgeWarning,
            )
        return self

    def _search(
        self,
        data: Dataset,
        least: int,
        columns: Attributes,
        callback: Callback,
        rng: np.random.RandomState,
    ) -> list[int]:
        """Take on the winner's attributes, and return the sizes tried, from `least` upwards."""
        training, held_out = data, None
        if self.criterion == "heldout":
            assert isinstance(data, InMemory)
            training, held_out = hold_out(data, self.validation_fraction, rng)
        sizes, names = self._sizes(training, least), self._names()
        for name in filter(None, names):
            COVARIANCE_TYPES[name].check_size(sizes[-1], data.n_features)
        standings = Standings(self.criterion, names, training, held_out)

        def present(index: int, best: Fit[Any]) -> MixtureSelector:
            return copy.copy(self)._adopt(self._chosen(standings, index, best, columns))

        try:
            with self._progress_bar(len(sizes) * len(names)) as bar:
                for candidate in self._fitter(training, columns, rng).run(names, sizes):
                    standings.add(candidate)
                    if bar is not None:
                        bar.update()
                    if callback and (leader := standings.leader()) and callback(present(*leader)):
                        break
            index, best = _winner(standings, self._fitter(data, columns, rng))
        except KeyboardInterrupt as interrupt:
            if (leader := standings.leader()) is None:
                raise KeyboardInterrupt from interrupt  # there is nothing to keep yet
            raise Interrupted(leader[1].result, [], present(*leader)) from interrupt
        self._adopt(self._chosen(standings, index, best, columns))
        self.best_estimator_._warn_of_fit(best)
        return sizes

    def fit_predict(
        self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None, *, labels: Any = None
    ) -> Array:
        """`fit`, then `predict` on the same rows. Those with known `labels` keep them."""
        return fit_predict(self, X, sample_weight, labels)

    predict, predict_proba = _of_best("predict"), _of_best("predict_proba")
    score, score_samples, sample = _of_best("score"), _of_best("score_samples"), _of_best("sample")
    bic, icl, aic = _of_best("bic"), _of_best("icl"), _of_best("aic")
    impute, marginal = _of_best("impute"), _of_best("marginal")
    conditional, cdf, ppf = _of_best("conditional"), _of_best("cdf"), _of_best("ppf")

    @property
    def _takes_missing(self) -> bool:
        return getattr(self.estimator, "_takes_missing", True)

    @property
    def _seed(self) -> Seed:
        is_unset = self.random_state is None
        return getattr(self.estimator, "random_state", None) if is_unset else self.random_state

    def _template(self) -> DensityEstimator:
        if self.estimator is not None:
            return check_mixture(self.estimator, "estimator")
        return GaussianMixture(**{name: getattr(self, name) for name in (*_AS_MIXTURE, "max_iter")})

    def _coder(self, is_going_on: bool) -> Coder | None:
        return None if self.estimator is None else self._template()._coder(False)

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

    def _n_labels(self) -> int:
        if isinstance(self.n_components, Iterator):  # it must be left for the search to read
            return np.iinfo(np.int32).max
        return self._asked_sizes()[-1]

    def _asked_sizes(self) -> list[int]:
        sizes = _listed(self.n_components)
        if not 0 < len(sizes) <= _MOST_CANDIDATES or not all(
            isinstance(size, Integral) and int(size) > 0 for size in sizes
        ):
            raise ValueError(
                f"n_components must be from 1 to {_MOST_CANDIDATES:,} positive integers."
            )
        return sorted(set(map(int, sizes)))

    def _sizes(self, data: Dataset, least: int) -> list[int]:
        if found := [size for size in self._asked_sizes() if least <= size <= data.n_weighted]:
            return found
        raise ValueError(f"n_samples={data.describe_count()} is fewer than any n_components.")

    def _names(self) -> list[str | None]:
        """The covariance types to try; or just None, if the estimator has no such argument."""
        names, template = _listed(self.covariance_type), self._template()
        if names == ["all"]:
            return [*template._covariance_types()] or [None]
        if not template._covariance_types():
            raise ValueError(f"{type(template).__name__} has no covariance_type to choose.")
        if not names or not set(names) <= set(COVARIANCE_TYPES):
            raise ValueError(
                f'covariance_type must be "all" or some of {list(COVARIANCE_TYPES)}, not {names}.'
            )
        return [str(name) for name in dict.fromkeys(names)]

    def _fitter(
        self, data: Dataset, columns: Attributes, rng: np.random.RandomState
    ) -> Grid | Copies:
        if self.estimator is not None or data.has_known_labels:
            return Copies(self._template(), data, columns, rng)
        loop = Loop(int(self.max_iter), self.tol, accelerate=self.accelerate)
        price = 2 if self.criterion in ("aic", "heldout") else math.log(data.total_weight)
        return Grid(data, self.reg_covar, loop, rng, price)

    def _chosen(
        self, standings: Standings, index: int, best: Fit[Any], columns: Attributes
    ) -> Attributes:
        arguments, table = chosen(*standings.candidates[index][:2]), standings.table
        model = clone(self._template()).set_params(**arguments, random_state=self._seed)
        return columns | {
            "best_estimator_": model._adopt(columns | model._describe(best)),
            "best_params_": arguments,
            "best_index_": index,
            "results_": {name: np.array([row[name] for row in table]) for name in table[index]},
            "n_iter_": len(best.result.bounds),
        }

    def _facts(self, X: Any, sample_weight: ArrayLike | None) -> Attributes:
        how = f"{self.criterion}, among {len(self.results_['bic'])} models"
        return {"chosen by": how} | self.best_estimator_._facts(X, sample_weight)

    def _profile(self) -> dict[str, Array]:
        return self.best_estimator_._profile()

    def _progress_bar(self, total: int) -> contextlib.AbstractContextManager[Any]:
        if not self.verbose:
            return contextlib.nullcontext()
        return tqdm(total=total, desc="Mixtures", delay=5 if self.verbose == "auto" else 0)


def _least_size(data: Dataset) -> int:
    """The fewest components that hold every known label."""
    if not data.has_known_labels:
        return 1
    return max(1, *data.reduce_chunks(lambda rows: [int(rows.extras[KNOWN].max()) + 1]))


def _winner(standings: Standings, fitter: Grid | Copies) -> tuple[int, Fit[Any]]:
    """If rows were held out, the leader is fitted to all rows."""
    for index, leader in standings.ranked():
        if standings.held_out is None:
            return index, leader
        if best := fitter.refit(standings.candidates[index]):
            return index, best
    raise ValueError(
        "Every candidate collapsed onto repeated values or too few rows. Try fewer "
        'components, or reg_covar="auto".'
    )
