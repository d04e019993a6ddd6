"""`MixtureSelector`."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterable
from itertools import islice
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

from fastem import _formulas
from fastem._data.arrays import weighted_sum
from fastem._data.dataset import Dataset
from fastem._data.in_memory import Rows
from fastem._data.missing import first_seen
from fastem._estimators.base import fitting_rows, remember_columns
from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.stepwise import remember_rows
from fastem._kernels.runtime.threads import fitting
from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.layout import SHAPES
from fastem._starts.size_search import Candidate, Search
from fastem._typing import FLOAT64, Array, Seed

_MOST_CANDIDATES = 10_000
_AS_MIXTURE = "tol", "reg_covar", "random_state"


def _totals(gaussians: Gaussians, rows: Rows) -> Array:
    methods = gaussians.log_density, gaussians.surprise
    return np.array([weighted_sum(method(rows.X, FLOAT64), rows.weights) for method in methods])


def _listed(given: Any) -> list[Any]:
    return (
        [given] if isinstance(given, Integral | str) else list(islice(given, _MOST_CANDIDATES + 1))
    )


def _of_best(name: str) -> Any:
    @functools.wraps(getattr(GaussianMixture, name))
    def method(self: "MixtureSelector", *arguments: Any, **options: Any) -> Any:
        check_is_fitted(self, "best_estimator_")
        return getattr(self.best_estimator_, name)(*arguments, **options)

    return method


class MixtureSelector(DensityMixin, BaseEstimator):
    """Choose a Gaussian mixture's number of components and covariance shape.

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
        The share of rows held out. Weights that are all whole numbers are split as copies.
    tol : float, default=1e-6
        As for `GaussianMixture`, whose default would stop too soon for fits to be compared.
    max_iter : int, default=5000
        For each stage of each fit.
    reg_covar, random_state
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

    _parameter_constraints = {
        **{name: GaussianMixture._parameter_constraints[name] for name in _AS_MIXTURE},
        "n_components": [Integral, Iterable],
        "covariance_type": [Iterable],
        "criterion": [StrOptions({"bic", "icl", "aic", "heldout"})],
        "validation_fraction": [Interval(Real, 0, 1, closed="neither")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "verbose": ["verbose", StrOptions({"auto"})],
    }
    _takes_missing = True

    def __init__(
        self,
        n_components: int | Iterable[int] = tuple(range(1, 10)),
        covariance_type: str | Iterable[str] = tuple(SHAPES),
        criterion: str = "bic",
        *,
        validation_fraction: float = 0.25,
        tol: float = 1e-6,
        max_iter: int = 5000,
        reg_covar: float | str = "auto",
        random_state: Seed = None,
        verbose: str | bool = "auto",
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

    def fit(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit every candidate. A row of weight w counts as w copies of the row; `y` is ignored."""
        rows = fitting_rows(self, X, sample_weight, min_rows=2).widened()
        rng = check_random_state(self.random_state)
        if self.criterion != "heldout" and rows.total_weight < 1.5:
            raise ValueError(
                f"sample_weight adds up to {rows.total_weight:.3g}, and {self.criterion} counts "
                "weights as rows. Scale it to add up to the number of rows that it stands for."
            )
        training, held_out = self._hold_out(rows, rng)
        sizes, shapes = self._grid(training)
        candidates, table = [], []
        with fitting(), self._progress_bar(len(sizes) * len(shapes)) as bar:
            for name in shapes:
                for size, candidate in zip(
                    sizes, self._search(training, name, rng).run(sizes), strict=True
                ):
                    candidates.append(candidate)
                    table.append(self._describe(name, size, candidate, training, held_out))
                    if bar is not None:
                        bar.update()
        results = {column: np.array([row[column] for row in table]) for column in table[0]}
        losses = -results["heldout"] if held_out is not None else results[self.criterion]
        for index in np.argsort(losses, kind="stable"):
            best = None if results["collapsed"][index] else candidates[index]
            if best is not None and held_out is not None:
                search = self._search(rows, results["covariance_type"][index], rng)
                best = search.polish(best.result, self.tol)
            if best is not None and not best.is_collapsed:
                break
        else:
            raise ValueError(
                "Every candidate collapsed onto repeated values or too few rows. Try fewer "
                'components, or GaussianMixture(prior="auto").'
            )

        model = GaussianMixture._of(best.result.params)
        model.set_params(**{name: getattr(self, name) for name in (*_AS_MIXTURE, "max_iter")})
        remember_columns(self, rows)
        remember_rows(model, rows)
        self.best_estimator_, self.best_index_, self.results_ = model, int(index), results
        self.best_params_ = {
            name: getattr(model, name) for name in ("n_components", "covariance_type")
        }
        self.n_iter_ = len(best.result.bounds)
        model._record(best.result)
        if (
            len(sizes) > 1
            and model.n_components in (sizes[0], sizes[-1])
            and model.n_components > 1
        ):
            warnings.warn(
                f"The best n_components, {model.n_components}, is at the edge of those tried. A "
                "wider range may hold a better one.",
                stacklevel=2,
            )
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Array:
        """`fit`, then `predict` on the same rows."""
        return self.fit(X, y, sample_weight).predict(X)

    predict, predict_proba = _of_best("predict"), _of_best("predict_proba")
    score, score_samples, sample = _of_best("score"), _of_best("score_samples"), _of_best("sample")
    bic, icl, aic = _of_best("bic"), _of_best("icl"), _of_best("aic")
    impute = _of_best("impute")
    marginal = _of_best("marginal")
    conditional = _of_best("conditional")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _grid(self, rows: Dataset) -> tuple[list[int], list[str]]:
        sizes, shapes = _listed(self.n_components), _listed(self.covariance_type)
        if not 0 < len(sizes) <= _MOST_CANDIDATES or not all(
            isinstance(size, Integral) and int(size) > 0 for size in sizes
        ):
            raise ValueError(
                f"n_components must be from 1 to {_MOST_CANDIDATES:,} positive integers."
            )
        if not shapes or not set(shapes) <= set(SHAPES):
            raise ValueError(f"covariance_type must be some of {list(SHAPES)}, not {shapes}.")
        possible = sorted({int(size) for size in sizes if size <= rows.n_weighted})
        if not possible:
            raise ValueError(f"n_samples={rows.describe_count()} is fewer than any n_components.")
        for name in shapes:
            SHAPES[name].check_size(possible[-1], rows.n_features)
        return possible, [str(name) for name in dict.fromkeys(shapes)]

    def _hold_out(self, rows: Dataset, rng: np.random.RandomState) -> tuple[Dataset, Rows | None]:
        if self.criterion != "heldout":
            return rows, None
        if not isinstance(rows, Rows):
            raise ValueError('criterion="heldout" needs X in memory. On this many rows, use "bic".')
        weights, share = rows.weights, self.validation_fraction
        order, held = rng.permutation(np.flatnonzero(weights)), np.zeros(len(weights))
        counts = np.round(weights)
        if np.allclose(weights, counts, rtol=1e-9, atol=0) and 1 < counts.max() < 2**53:
            held += np.random.default_rng(rng.randint(2**31)).binomial(
                counts.astype(np.int64), share
            )
            weights = counts
        if not held.any():
            chosen = order[: math.ceil(share * rows.n_weighted)]
            held[chosen] = weights[chosen]
        parts = weights - held, held
        if np.isnan(first_seen(rows.X, parts[0])).any():
            raise ValueError(
                "Too few rows or observed values are left to fit. Lower validation_fraction."
            )
        training, held_out = (
            type(rows)(rows.X[part > 0], part[part > 0], FLOAT64) for part in parts
        )
        return training, held_out

    def _search(self, rows: Dataset, name: str, rng: np.random.RandomState) -> Search:
        return Search(rows, SHAPES[name], self.reg_covar, self.tol, int(self.max_iter), rng)

    def _describe(
        self,
        name: str,
        size: int,
        candidate: Candidate | None,
        rows: Dataset,
        held_out: Rows | None,
    ) -> dict[str, Any]:
        n_weights_and_means = size - 1 + size * rows.n_features
        n_parameters = n_weights_and_means + SHAPES[name].n_parameters(size, rows.n_features)
        fit = surprise = heldout = math.nan
        if candidate is not None:
            gaussians = candidate.result.params.gaussians()
            fit, surprise = rows.sum(functools.partial(_totals, gaussians))
            if held_out is not None:
                densities = gaussians.log_density(held_out.X, FLOAT64)
                heldout = weighted_sum(densities, held_out.weights) / held_out.total_weight
        bic = _formulas.bic(fit, n_parameters, rows.total_weight)
        return {
            "covariance_type": name,
            "n_components": size,
            "n_parameters": n_parameters,
            "log_likelihood": fit,
            "bic": bic,
            "icl": bic + 2 * surprise,
            "aic": _formulas.aic(fit, n_parameters),
            **({} if held_out is None else {"heldout": heldout}),
            "n_iter": len(candidate.result.bounds) if candidate else 0,
            "converged": bool(candidate and candidate.result.converged),
            "collapsed": not candidate or candidate.is_collapsed,
        }

    def _progress_bar(self, total: int) -> contextlib.AbstractContextManager[Any]:
        if not self.verbose:
            return contextlib.nullcontext()
        return tqdm(total=total, desc="Mixtures", delay=5 if self.verbose == "auto" else 0)
