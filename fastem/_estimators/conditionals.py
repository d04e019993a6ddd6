"""What a Gaussian density says of some features: `cdf`, `ppf`, and `conditional` for many rows."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastem._data.frames import as_frame, column_names
from fastem._data.validation import as_table
from fastem._estimators.randomness import generator
from fastem._models.gaussian import quantiles
from fastem._models.gaussian.components import GaussianParams
from fastem._models.gaussian.regression import Mixtures
from fastem._typing import Array, Seed


class GaussianDensity(Protocol):
    """An estimator whose density is a mixture of Gaussians. Such functions are methods of each."""

    def _check_is_fitted(self) -> None: ...

    def _width(self) -> int: ...

    def _as_gaussians(self, features: Array | None = None) -> GaussianParams: ...


def cdf(self: GaussianDensity, x: ArrayLike) -> Array:
    """The probability of a value of at most x, for a model of one feature.

    The result is shaped like x, except that a table of one column gives one number a row.
    """
    self._check_is_fitted()
    return _cdf(_only_mixture(self), x, np.array(0))


def ppf(self: GaussianDensity, q: ArrayLike) -> Array:
    """The quantiles of a model of one feature: the inverse of `cdf`."""
    self._check_is_fitted()
    return _ppf(_only_mixture(self), q, np.array(0))


def _only_mixture(model: GaussianDensity) -> Mixtures:
    _check_is_narrow(model._width(), "Take marginal(feature) first.")
    return Mixtures.of(model._as_gaussians())


def _check_is_narrow(n_features: int, advice: str) -> None:
    if n_features != 1:
        raise ValueError(f"cdf and ppf are for one feature, and there are {n_features}. {advice}")


def _matched(values: ArrayLike, rows: Array) -> Sequence[Array]:
    found = np.ma.asarray(values, np.float64).filled(np.nan)
    found = found[:, 0] if found.shape[1:] == (1,) else found
    if rows.ndim and found.shape not in ((), rows.shape):
        raise ValueError(f"Give one number, or one for each of the {len(rows)} rows.")
    return np.broadcast_arrays(found, rows)


def _cdf(mixtures: Mixtures, x: ArrayLike, rows: Array) -> Array:
    return quantiles.cdf(mixtures, *_matched(x, rows))[()]


def _ppf(mixtures: Mixtures, q: ArrayLike, rows: Array) -> Array:
    levels, rows = _matched(q, rows)
    if ((levels < 0) | (levels > 1)).any():
        raise ValueError("q must be probabilities, from 0 to 1.")
    return quantiles.ppf(mixtures, levels, rows)[()]


def is_table_of(values: Any, width: int, names: Array | None) -> bool:
    """Whether they are many rows of this width. A longer row may have a single feature by name."""
    if np.ndim(values) != 1:
        return np.ndim(values) > 1
    is_named = names is not None and names[0] in getattr(values, "keys", tuple)()
    is_column = len(values) != 1 or (names is not None and getattr(values, "name", 0) == names[0])
    return width == 1 and is_column and not is_named


def in_columns(table: Any, names: Array | None, width: int, subject: str) -> Array:
    """Finite numbers (N, width). A frame's columns are picked by any `names`."""
    if names is not None and (own := column_names(table)) is not None:
        if absent := [name for name in names if name not in own]:
            raise ValueError(f"{subject} has no column {absent[0]!r}.")
        table = as_frame(table).select(*names).to_native()
    found = as_table(np.asanyarray(table)[:, None] if np.ndim(table) == 1 else table)
    if found.shape[1] != width:
        raise ValueError(f"{subject} must have {width} columns, not {found.shape[1]}.")
    if not np.isfinite(found).all():
        raise ValueError(f"{subject} contains NaN or infinity. For rows with gaps, use impute.")
    return found.astype(np.float64)


class Conditionals:
    """What `conditional` gives for many rows: a mixture of the other features for each.

    It is a sequence of `GaussianMixture` models, and its methods work on all of them at once.

    Attributes
    ----------
    weights_ : array of shape (n_rows, n_components)
        Each row's mixing proportions. A background's are in one more column.
    means_ : array of shape (n_rows, n_components, n_features)
        Each component's conditional mean, for each row.
    covariances_ : array
        As for `GaussianMixture`. They are the same for every row.
    feature_names_in_ : array of str, or None
        The names of the features that were not given, if the model has names.
    """

    def __init__(self, mixtures: Mixtures, names: Array | None, wrap: Callable[..., Any]) -> None:
        self._mixtures, self._wrap, self.feature_names_in_ = mixtures, wrap, names
        self.weights_, self.means_ = mixtures.weights, mixtures.means
        self.covariances_ = mixtures.covariances

    def __len__(self) -> int:
        return len(self.means_)

    def __getitem__(self, index: int) -> Any:
        return self._wrap(self._mixtures.row(operator.index(index)), self.feature_names_in_)

    def __repr__(self) -> str:
        return "<Conditionals: {} rows, {} components, {} features>".format(*self.means_.shape)

    def mean(self) -> Array:
        """Each row's mean, (n_rows, n_features). That is the regression's prediction."""
        return self._mixtures.moments()[0]

    def std(self) -> Array:
        """Each row's standard deviations, (n_rows, n_features)."""
        return np.sqrt(self._mixtures.moments()[1])

    def score_samples(self, Y: Any) -> Array:
        """The log density of each row of Y, under that row's mixture."""
        table = in_columns(Y, self.feature_names_in_, self.means_.shape[2], "Y")
        if len(table) != len(self):
            raise ValueError(f"Y must have {len(self)} rows, not {len(table)}.")
        return self._mixtures.log_densities(table)

    def sample(self, random_state: Seed = None) -> tuple[Array, Array]:
        """One row from each mixture, and its component."""
        return self._mixtures.draw(generator(random_state))

    def cdf(self, y: ArrayLike) -> Array:
        """For one feature: each row's probability of at most y, or of at most its own y."""
        return _cdf(self._mixtures, y, self._rows_of_one_feature())

    def ppf(self, q: ArrayLike) -> Array:
        """For one feature: each row's quantile q."""
        return _ppf(self._mixtures, q, self._rows_of_one_feature())

    def _rows_of_one_feature(self) -> Array:
        _check_is_narrow(self.means_.shape[2], "Take the marginal of the features you need first.")
        return np.arange(len(self))
