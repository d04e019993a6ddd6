"""The bootstrap: a mixture's standard errors, and a test of its number of components."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.utils import check_random_state, check_scalar

from fastem._data.in_memory import InMemory
from fastem._data.opening import refuse_chunks
from fastem._engine import driver
from fastem._engine.loop import Loop
from fastem._engine.protocol import Result, given
from fastem._errors import collected_warnings, warn
from fastem._estimators.base import Attributes
from fastem._estimators.copies import check_mixture
from fastem._estimators.density import DensityEstimator
from fastem._estimators.inputs import check_columns
from fastem._estimators.randomness import generator
from fastem._estimators.summary import Summary, table_rows
from fastem._models.gaussian.floor import SingularError
from fastem._models.gaussian.layout import MOST_ENTRIES
from fastem._policy import POLICY
from fastem._selection.resamples import (
    Estimates,
    are_counts,
    check_failures,
    in_batches,
    match_components,
    resampled_weights,
)
from fastem._selection.small_resamples import SmallResamples
from fastem._typing import FLOAT64, Array, Seed

# Whatever stopped the user's own fit, one that stopped early here would seem to vary too little.
_LOOP = Loop(2000, "auto")
_MOST_RESAMPLES = 10**6


@dataclass(frozen=True, repr=False)
class Bootstrap:
    """What `bootstrap` finds. It prints as a table of estimates with their standard errors.

    Its dictionaries have "weights" and "means"; and "covariances" for Gaussians, or "scales" and
    "df" for Student-t's. For latent classes they have each row of the model's `summary`.

    Attributes
    ----------
    estimates : dict of arrays
        The fitted model's own estimates.
    standard_errors : dict of arrays
        The standard deviation of each estimate over the resamples.
    resamples : dict of arrays
        Each has a first axis for the resamples, in which the components are in the model's order.
    """

    estimates: Estimates
    resamples: Estimates
    _shown: Callable[[Estimates], list[tuple[str, Any]]]

    @functools.cached_property
    def standard_errors(self) -> Estimates:
        return {name: each.std(axis=0, ddof=1) for name, each in self.resamples.items()}

    def intervals(self, level: float = 0.95) -> dict[str, tuple[Array, Array]]:
        """The lower and upper ends of each estimate's percentile interval."""
        check_scalar(level, "level", Real, min_val=0, max_val=1, include_boundaries="neither")
        ends = (1 - level) / 2, (1 + level) / 2
        return {
            name: tuple(np.quantile(each, ends, axis=0, method="weibull"))
            for name, each in self.resamples.items()
        }

    def summary(self) -> Summary:
        """A table of the weights and means, each with its standard error beneath it."""
        rows = []
        for (name, values), (_, errors) in zip(
            self._shown(self.estimates), self._shown(self.standard_errors), strict=True
        ):
            rows += [(name, values), ("  standard error", errors)]
        facts = {"resamples": len(self.resamples["weights"])}
        return Summary("Bootstrap", facts, range(len(rows[0][1])), rows)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


class BootstrapTest(NamedTuple):
    """What `bootstrap_test` finds."""

    statistic: float  # twice what the extra component adds to the log-likelihood
    pvalue: float
    null_distribution: Array  # the same for each table that was drawn

    def __repr__(self) -> str:
        return f"BootstrapTest(statistic={self.statistic:.2f}, pvalue={self.pvalue:.3g})"


def bootstrap(
    model: BaseEstimator,
    X: Any,
    n_resamples: int = 999,
    *,
    sample_weight: ArrayLike | None = None,
    labels: Any = None,
    random_state: Seed = None,
) -> Bootstrap:
    """Standard errors and intervals for a fitted mixture, from fits to resamples of its rows.

    Each fit starts from the model, and its components are then matched with the model's. See
    O'Hagan, Murphy, Scrucca and Gormley (2019), "Investigation of parameter uncertainty in
    clustering using a Gaussian mixture model via jackknife, bootstrap and weighted likelihood
    bootstrap".

    Parameters
    ----------
    model : a fitted mixture, or a `MixtureSelector` for its best one
        The model whose estimates are to get standard errors.
    X, sample_weight, labels
        What it was fitted to, in memory. Weights that are whole numbers are resampled as copies.
    n_resamples : int, default=999
        The number of resamples to fit.
    random_state : int or RandomState, optional
        The seed of the resamples. By default it is the model's.
    """
    mixture = check_mixture(getattr(model, "best_estimator_", model), "model")
    rng = generator(mixture.random_state if random_state is None else random_state)
    mixture._check_is_fitted()
    own, shared = mixture._estimates()
    estimates = {name: np.array(each, np.float64) for name, each in (own | shared).items()}
    rows, columns = _checked_rows(mixture, X, sample_weight, labels, n_resamples)
    check_columns(mixture, X, rows.X, mixture._width())
    if rows.coding and (coding := mixture._coding()):
        for name in rows.coding.unlisted_in(coding) | coding.unlisted_in(rows.coding):
            raise ValueError(f"Column {name!r} has other categories than the model was fitted to.")
    if n_resamples * sum(each.size for each in estimates.values()) > MOST_ENTRIES:
        raise ValueError("The resamples' estimates would be over the limit of 2**28 numbers.")

    fitted, params = mixture._model(rows), mixture._resume(rows)
    _check_is_at_optimum(fitted, rows, params)
    small = SmallResamples.of(fitted, rows, params, _LOOP)

    def one_by_one(weights: Array) -> Estimates:
        some = rows.subset(np.flatnonzero(weights), weights[weights > 0])
        with contextlib.suppress(SingularError):
            found, twin = _go_on(fitted, some, params).params, clone(mixture)
            own, shared = twin._adopt(columns | twin._export(fitted, found, FLOAT64))._estimates()
            return own | shared
        return {name: each * np.nan for name, each in estimates.items()}

    def batch(size: int, seed: int) -> Estimates:
        weights = resampled_weights(rows, size, np.random.default_rng(seed))
        blank = {name: np.full((size, *each.shape), np.nan) for name, each in estimates.items()}
        found = small.reweighted(weights) if small else blank
        for index in np.flatnonzero(np.isnan(found["weights"][:, 0])):
            for name, value in one_by_one(weights[index]).items():
                found[name][index] = value
        return found

    parts = in_batches(batch, n_resamples, rows, rng, small is not None)
    resamples = {name: np.concatenate([each[name] for each in parts]) for name in estimates}
    are_sound = check_failures(resamples["weights"][:, 0])
    resamples = {name: each[are_sound] for name, each in resamples.items()}
    if not rows.has_known_labels:
        match_components({name: resamples[name] for name in own}, estimates)
    names = BaseEstimator()
    vars(names).update(columns)
    return Bootstrap(estimates, resamples, functools.partial(_shown, names, [*mixture._profile()]))


def bootstrap_test(
    estimator: BaseEstimator,
    X: Any,
    n_resamples: int = 999,
    *,
    sample_weight: ArrayLike | None = None,
    random_state: Seed = None,
) -> BootstrapTest:
    """The likelihood ratio test of an estimator's `n_components` against one more.

    The ratio has no known distribution, so it is found again for tables that are drawn from the
    smaller model. A small `pvalue` speaks for the larger. See McLachlan (1987), "On bootstrapping
    the likelihood ratio test statistic for the number of components in a normal mixture".

    Parameters
    ----------
    estimator : a mixture that has a likelihood
        It need not be fitted, and is not changed.
    X, sample_weight
        Rows in memory. Weights must be whole numbers, which count as copies.
    n_resamples : int, default=999
        The number of tables to draw. The least `pvalue` is 1 / (1 + n_resamples).
    random_state : int or RandomState, optional
        The seed of the fits and of the drawn tables. By default it is the estimator's.
    """
    template = check_mixture(getattr(estimator, "best_estimator_", estimator), "estimator")
    if not template._has_criteria:
        raise TypeError(f"{type(template).__name__} has no likelihood to test. Compare its bounds.")
    starts = [value for name, value in vars(template).items() if name.endswith("_init")]
    if not isinstance(template.init_params, str) or any(map(np.ndim, starts)):
        raise ValueError("The test fits two sizes to many tables, so it cannot take a given start.")
    rng = generator(template.random_state if random_state is None else random_state)
    rows = _checked_rows(template, X, sample_weight, None, n_resamples)[0]
    if not are_counts(rows) or rows.total_weight * rows.n_features > MOST_ENTRIES:
        raise ValueError(
            "sample_weight must be whole numbers, which stand for at most 2**28 values in all."
        )

    def fitted(data: InMemory, n_more: int, rng: np.random.Generator) -> DensityEstimator:
        size, seed = template.n_components + n_more, int(rng.integers(2**31))
        model = clone(template).set_params(n_components=size, random_state=seed, verbose=0)
        return model._fit_to(data, {"n_features_in_": data.n_features})

    def gain(data: InMemory, rng: np.random.Generator) -> float:
        with collected_warnings(), contextlib.suppress(SingularError):
            fewer, more = (
                fitted(data, n, rng)._log_likelihood(data.X, data.weights) for n in (0, 1)
            )
            return more[0] - fewer[0]
        return np.nan

    null, n_rows = fitted(rows, 0, rng), round(rows.total_weight)
    small = None
    if template.refine and rows.n_weighted > template.n_components and n_rows <= 10 * rows.n_rows:
        small = SmallResamples.of(null._model(rows), rows, null._params(), _LOOP)
    gaps = np.isnan(rows.X).repeat(rows.weights.astype(int), axis=0) if rows.has_missing else None

    def batch(size: int, seed: int) -> Array:
        own = np.random.default_rng(seed)
        tables = null._draw(size * n_rows, own)[0].reshape(size, n_rows, -1)
        if small:
            return small.gains(tables, check_random_state(seed))
        tables = tables if gaps is None else np.where(gaps, np.nan, tables)
        return np.array([gain(rows.with_rows(each, {}), own) for each in tables])

    # The rows are fitted just as the drawn tables are, or the two could not be compared.
    seed = check_random_state(int(rng.integers(2**31)))
    observed = small.gains(None, seed)[0] if small else gain(rows, rng)
    if np.isnan(observed):
        raise ValueError('The larger model cannot be fitted to X. Try reg_covar="auto".')
    drawn = np.concatenate(in_batches(batch, n_resamples, rows, rng, small is not None))
    statistic, drawn = 2 * max(observed, 0.0), 2 * drawn[check_failures(drawn)].clip(0)
    return BootstrapTest(
        float(statistic), float((1 + np.sum(drawn >= statistic)) / (1 + len(drawn))), drawn
    )


def _checked_rows(
    mixture: DensityEstimator,
    X: Any,
    sample_weight: ArrayLike | None,
    labels: Any,
    n_resamples: int,
) -> tuple[InMemory, Attributes]:
    """The checked rows that have weight, in float64; and their columns' attributes."""
    check_scalar(n_resamples, "n_resamples", Integral, min_val=2, max_val=_MOST_RESAMPLES)
    X = np.asarray(X) if isinstance(X, np.memmap) else X
    refuse_chunks(X, "The bootstrap")
    rows, columns = mixture._training_data(X, sample_weight, None, labels)
    assert isinstance(rows, InMemory)
    used = np.flatnonzero(rows.weights)
    rows = rows if len(used) == rows.n_rows else rows.subset(used, rows.weights[used])
    return rows.widened(), columns


def _go_on(model: Any, rows: InMemory, params: Any) -> Result[Any]:
    """EM on these rows, from these parameters to convergence."""
    plan = driver.Plan(lambda _: model, [given(params)], _LOOP)
    return driver.fit(plan, rows, np.random.RandomState(0)).result


def _check_is_at_optimum(model: Any, rows: InMemory, params: Any) -> None:
    """Otherwise the resamples would gather about other estimates than the model's."""
    bounds = _go_on(model, rows, params).bounds
    n_copies = rows.total_weight / rows.row_weight
    gain, negligible = bounds[-1] - bounds[0], _LOOP.stop(model, params, n_copies).tol
    if gain > max(1 / n_copies, 2 * POLICY.convergence_margin * negligible):
        warn(
            f"The model is {gain * n_copies:.3g} nats from an optimum for these rows, so the "
            "resamples describe another fit. Pass the X, sample_weight and labels that it was "
            'fitted to, and fit it with tol="auto".'
        )


def _shown(columns: BaseEstimator, names: list[str], values: Estimates) -> list[tuple[str, Any]]:
    return table_rows(columns, {name: values[name] for name in names})
