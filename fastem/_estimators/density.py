"""What every estimator of a density has: scores, labels, samples, criteria and imputation."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if

from fastem import _formulas
from fastem._data import decoding
from fastem._data.dataset import Dataset
from fastem._data.frames import as_frame, with_values
from fastem._data.in_memory import InMemory
from fastem._data.opening import refuse_chunks
from fastem._data.validation import check_known_labels, check_starting_labels
from fastem._data.views import float_type
from fastem._engine.driver import Fit
from fastem._engine.loop import Loop
from fastem._engine.nested import numbers_in
from fastem._engine.protocol import Start
from fastem._engine.stepwise import Update
from fastem._errors import warn
from fastem._estimators.base import Attributes, Callback, Estimator
from fastem._estimators.inputs import check_same_size
from fastem._estimators.randomness import generator
from fastem._estimators.stepping import learn_from_batch
from fastem._estimators.summary import size_facts
from fastem._formulas import aic, bic
from fastem._starts.split import Split
from fastem._typing import FLOAT64, Array, DType, Seed

_PROGRESS = "converged_", "n_iter_", "lower_bound_", "lower_bounds_"
# The last is the log-likelihood behind a converged fit's bound, which `summary` shows.
RECORD_ATTRIBUTES = *_PROGRESS, "_last_likelihood"

_if_labelled = available_if(lambda self: self._has_components)
_if_likelihood = available_if(lambda self: self._has_criteria)


class DensityEstimator(Estimator):
    """Its `_params` can `infer` and `draw`, as `MixtureParams` can."""

    # Every subclass has these arguments. The last three are only for those that call `_split`.
    tol: float | str
    accelerate: str | bool
    max_iter: int
    warm_start: bool
    verbose: int
    n_components: Any
    init_params: str | ArrayLike
    n_init: int
    refine: str | bool

    lower_bound_: float
    weight_seen_: float

    _other_attributes: ClassVar[tuple[str, ...]] = RECORD_ATTRIBUTES
    _has_components: ClassVar[bool] = True
    _has_criteria: ClassVar[bool] = True
    _imputes: ClassVar[bool] = True  # if it takes missing values at all

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        labels: Any = None,
        callback: Callback = None,
    ) -> Self:
        """Fit the model to the rows of X by EM.

        Ctrl-C leaves the estimator as it was, and raises `fastem.em.Interrupted`, whose `estimator`
        is a copy that has the fit so far.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            The rows. They may also be on disk, in Dask, or in a list of batches.
        y : None
            Ignored.
        sample_weight : array of shape (n_samples,), optional
            A row of weight w counts as w copies of the row.
        labels : array of shape (n_samples,), optional
            For a mixture: each row's component, or −1 where that is unknown. Known labels are held
            fixed, and the likelihood is that of the rows and those labels together.
        callback : callable, optional
            Called with a fitted copy of the estimator after each iteration. True stops the fit.
        """
        return self._fit_to(*self._training_data(X, sample_weight, callback, labels), callback)

    @available_if(lambda self: self._has_partial_fit())
    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        labels: Any = None,
        step_size: float | None = None,
        total_weight: float | None = None,
    ) -> Self:
        """One step of stepwise EM on a batch of rows.

        Parameters
        ----------
        X, y, sample_weight, labels
            As for `fit`. The first batch gives the start, so it should be typical of the data.
        step_size : float, optional
            The batch's weight in the running statistics. By default it shrinks as rows are seen.
        total_weight : float, optional
            The weight of the whole data, against which a prior is weighed. By default that of
            all rows so far, which is too much if rows come more than once.
        """
        learn_from_batch(self, X, sample_weight, labels, step_size, total_weight)
        return self

    def score_samples(self, X: Any) -> Array:
        """The log density of each row."""
        return self._infer(X, "evidence")

    def score(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """The weighted mean log density."""
        log_likelihood, total_weight = self._log_likelihood(X, sample_weight)
        return log_likelihood / total_weight

    @_if_labelled
    def predict(self, X: Any) -> Array:
        """The most probable component for each row."""
        return self._infer(X, "labels")

    @_if_labelled
    def predict_proba(self, X: Any) -> Array:
        """Each component's posterior probability for each row."""
        return self._infer(X, "responsibilities")

    @_if_labelled
    def fit_predict(
        self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None, *, labels: Any = None
    ) -> Array:
        """`fit`, then `predict` on the same rows. Those with known `labels` keep them."""
        return fit_predict(self, X, sample_weight, labels)

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Any:
        """Rows in random order, and their components. The seed defaults to the estimator's."""
        self._check_is_fitted()
        rng = self._generator(n_samples, random_state)
        found, coding = self._draw(int(n_samples), rng), self._coding()
        return found if coding is None else (coding.rows(found[0]), found[1])

    @_if_likelihood
    def bic(self, X: Any, sample_weight: ArrayLike | None = None) -> float:
        """The Bayesian information criterion; lower is better. Weights count as rows."""
        log_likelihood, total_weight = self._log_likelihood(X, sample_weight)
        return bic(log_likelihood, self._n_parameters(), total_weight)

    @_if_likelihood
    def aic(self, X: Any, sample_weight: ArrayLike | None = None) -> float:
        """Akaike's information criterion; lower is better. Weights count as rows."""
        return aic(self._log_likelihood(X, sample_weight)[0], self._n_parameters())

    @available_if(lambda self: self._takes_missing and self._imputes)
    def impute(
        self, X: Any, *, return_std: bool = False, draw: bool = False, random_state: Seed = None
    ) -> Any:
        """A copy of X with each missing value at its mean given the rest of its row.

        Parameters
        ----------
        X : array or data frame
            A frame comes back as the same kind of frame, in which only the columns that had missing
            values change dtype.
        return_std : bool, default=False
            Also return the conditional standard deviations, like X and 0 where it has a value.
        draw : bool, default=False
            Fill each row with a joint draw from its conditional distribution instead.
        random_state : int or RandomState, optional
            The seed of the draws. By default the estimator's.
        """
        if not hasattr(X, "shape"):  # one array on disk or in Dask is read whole
            refuse_chunks(X, "impute")
        table, density = self._checked_table(X)[0], self._density()
        filled, coding = np.array(table, order="C"), self._coding()
        deviations = np.zeros(table.shape, float_type(table)) if return_std else None
        if draw and return_std:
            density.impute(filled.copy(), deviations, None)
        rng = self._generator(1, random_state) if draw else None
        density.impute(filled, None if draw else deviations, rng)
        if coding is not None:
            found = decoding.filled(X, filled, np.isnan(table), coding.categories_in(filled))
        else:
            found = filled if as_frame(X) is None else with_values(X, filled, np.isnan(table))
        return found if deviations is None else (found, with_values(X, deviations))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "density_estimator"
        return tags

    # Scoring

    def _density(self) -> Any:
        """The parameters that give the density, if not the same as give the labels."""
        return self._params()

    def _precision(self, table: Array) -> DType:
        """In which to score these rows."""
        return FLOAT64

    def _infer(self, X: Any, wanted: str) -> Array:
        return self._by_chunk(functools.partial(_infer_rows, wanted=wanted), X)

    def _infer_table(self, table: Array, wanted: str) -> Array:
        params = self._density() if wanted == "evidence" else self._params()
        return params.infer(table, wanted, self._precision(table))

    def _log_likelihood(self, X: Any, sample_weight: ArrayLike | None) -> tuple[float, float]:
        return self._weighted_total(lambda twin, rows: twin.score_samples(rows), X, sample_weight)

    def _n_parameters(self) -> int:
        return self._params().n_parameters

    def _draw(self, n_rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
        return self._density().draw(n_rows, rng)

    def _generator(self, n_samples: int, random_state: Seed) -> np.random.Generator:
        if not isinstance(n_samples, Integral) or n_samples < 1:
            raise ValueError(
                f"Invalid value for 'n_samples': {n_samples}. "
                "The sampling requires at least one sample, counted by an integer."
            )
        return generator(self.random_state if random_state is None else random_state)

    # Reporting

    def _facts(self, X: Any, sample_weight: ArrayLike | None) -> Attributes:
        facts = self._kind() | size_facts(self)
        if not self._has_criteria:
            return facts | ({"lower bound": self.lower_bound_} if "converged" in facts else {})
        facts["parameters"] = n_parameters = self._n_parameters()
        last, suffix = getattr(self, "_last_likelihood", None), ""
        if X is not None:
            log_likelihood, weight = self._log_likelihood(X, sample_weight)
        elif last and last["checksum"] == self._checksum(vars(self)):
            log_likelihood, weight = last["value"], self.weight_seen_
            suffix = ", with labels" * last["has_labels"]
        else:
            return facts | {"log-likelihood": "pass X to summary for it"}
        facts[f"log-likelihood{suffix}"] = log_likelihood
        facts[f"BIC{suffix}"] = bic(log_likelihood, n_parameters, weight)
        facts[f"AIC{suffix}"] = aic(log_likelihood, n_parameters)
        has_icl = X is not None and hasattr(self, "icl")
        return facts | ({"ICL": cast(Any, self).icl(X, sample_weight)} if has_icl else {})

    def _kind(self) -> Attributes:
        """The facts that say which model this is."""
        return {"components": len(self._profile()["weights"])}

    def _profile(self) -> dict[str, Array]:
        return {"weights": self._params().weights}

    def _estimates(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """What `bootstrap` reports: arrays with an entry for each component, and the others."""
        return self._profile(), {}

    # Fitting

    def _has_partial_fit(self) -> bool:
        return True

    def _n_labels(self) -> int:
        return int(self.n_components) if self._has_components else 0

    def _covariance_types(self) -> Sequence[str]:
        """Those among which `MixtureSelector` chooses by default."""
        return ()

    def _is_warm(self) -> bool:
        return self.warm_start and all(hasattr(self, name) for name in self._parameter_attributes)

    def _resume(self, data: Dataset) -> Any:
        params, n_features = self._params(), data.n_features
        current = len(params.weights), params.n_features or n_features
        check_same_size("n_components, n_features", current, (int(self.n_components), n_features))
        return params

    def _loop(self, data: Dataset) -> Loop:
        return Loop(
            self.max_iter,
            self.tol,
            accelerate=self.accelerate,
            progress_interval=bool(self.verbose),
        )

    def _is_start_automatic(self) -> bool:
        return isinstance(getattr(self, "init_params", "kmeans"), str)

    def _start_size(self, n_features: int) -> int:
        return int(self.n_components)

    def _check_row_count(self, data: Dataset) -> None:
        if data.n_weighted < self.n_components:
            raise ValueError(
                f"Expected n_samples >= n_components but got n_components = {self.n_components}, "
                f"n_samples = {data.describe_count()}"
            )

    def _split(self, data: Dataset, means: Array | None = None) -> Split:
        """The split of the rows that `n_components`, `init_params` and `refine` ask for."""
        self._check_row_count(data)
        size, method = int(self.n_components), self.init_params
        if not isinstance(method, str):
            weights = data.relative_weights if isinstance(data, InMemory) else None
            method = check_starting_labels(method, size, data.n_rows, weights)
        return Split(size, method, means, bool(self.refine) and self.max_iter > 0)

    def _restarts(self, start: Start, split: Split) -> Sequence[Start]:
        """`n_init` times, unless every run would be the same."""
        return [start] * (int(self.n_init) if not split.has_labels and split.means is None else 1)

    def _bound_unit(self, total_weight: float) -> float:
        """The weight for which `tol` and `lower_bound_` are stated."""
        return 1.0

    def _record(self, fit: Fit[Any]) -> Attributes:
        result, unit = fit.result, self._bound_unit(fit.data.total_weight)
        bounds = [bound * unit for bound in result.bounds]
        values = result.converged, len(bounds), result.bound * unit, bounds
        return dict(zip(_PROGRESS, values, strict=True))

    def _describe(self, fit: Fit[Any]) -> Attributes:
        found = super()._describe(fit)
        if fit.result.converged and self._has_criteria:
            found["_last_likelihood"] = {
                "value": self._likelihood_behind(fit),
                "has_labels": fit.data.has_known_labels,
                "checksum": self._checksum(found),
            }
        return found

    def _checksum(self, attributes: Mapping[str, Any]) -> int:
        """It shows whether a user has since assigned other parameters."""
        arrays = numbers_in(tuple(attributes.get(name) for name in self._parameter_attributes))
        return zlib.crc32(b"".join(np.asarray(each).tobytes() for each in arrays))

    def _likelihood_behind(self, fit: Fit[Any]) -> float:
        return float(fit.result.bound * fit.data.total_weight)

    def _record_step(
        self, update: Update, batch: Dataset, total: float, is_first: bool
    ) -> Attributes:
        bounds = [] if is_first else getattr(self, "lower_bounds_", [])
        bounds.append(update.bound * self._bound_unit(total))
        return dict(zip(_PROGRESS, (False, len(bounds), bounds[-1], bounds), strict=True))

    def _warn_of_fit(self, fit: Fit[Any]) -> None:
        if fit.result.stop_reason == "max_iter" and self.max_iter > 0:
            warn(
                "Best performing initialization did not converge. Try different init parameters, "
                "or increase max_iter, tol, or check for degenerate data.",
                ConvergenceWarning,
            )
        if fit.result.stop_reason == "stalled":
            warn(
                "Mean field's steps no longer raise its bound, however they are shortened. "
                'inference="exact" has no such limit.',
                ConvergenceWarning,
            )


def icl(self: DensityEstimator, X: Any, sample_weight: ArrayLike | None = None) -> float:
    """The integrated completed likelihood: `bic`, less twice the labels' log probability.

    Lower is better. It favours components that are well apart.
    """
    surprise = self._weighted_total(_surprise, X, sample_weight)[0]
    return _formulas.icl(self.bic(X, sample_weight), surprise)


def _surprise(model: DensityEstimator, X: Any) -> Array:
    table = model._checked_table(X)[0]
    return model._params().surprise(table, model._precision(table))


def _infer_rows(estimator: DensityEstimator, X: Any, wanted: str) -> Array:
    return estimator._infer_table(estimator._checked_table(X)[0], wanted)


def fit_predict(estimator: Estimator, X: Any, sample_weight: ArrayLike | None, labels: Any) -> Any:
    model: Any = estimator
    if labels is None:  # a user's subclass may have a `fit` that takes none
        return model.fit(X, None, sample_weight).predict(X)
    found = np.asarray(model.fit(X, None, sample_weight, labels=labels).predict(X))
    known = check_known_labels(labels, estimator._n_labels(), len(found))
    return np.where(known < 0, found, known)
