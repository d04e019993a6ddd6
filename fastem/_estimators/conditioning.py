"""Filling gaps, and the mixtures of some columns."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fastem._data.arrays import float_type
from fastem._data.frames import with_values
from fastem._data.validation import check_features, check_parameter
from fastem._estimators.base import table_for_model
from fastem._models.gaussian.family import Mixture
from fastem._typing import Array, Seed

if TYPE_CHECKING:
    from fastem._estimators.gaussian_mixture import GaussianMixture


class Conditioning:
    """For any model whose density is a mixture of Gaussians."""

    # From the estimator.
    _sampler: Any

    @property
    def _width(self) -> int:
        raise NotImplementedError

    def _as_mixture(self, features: Array | None = None) -> Mixture:
        """The density of these features, or of all."""
        raise NotImplementedError

    def impute(
        self, X: Any, *, return_std: bool = False, draw: bool = False, random_state: Seed = None
    ) -> Any:
        """A copy of X with each gap at its mean given the rest of its row.

        Parameters
        ----------
        X : array or data frame
            A frame comes back as the same kind of frame, and only columns with gaps change dtype.
        return_std : bool, default=False
            Also return the conditional standard deviations, like X and 0 where it has a value.
        draw : bool, default=False
            Fill each row with a joint draw from its conditional distribution instead.
        random_state : int or RandomState, optional
            The seed of the draws. By default the estimator's.
        """
        table = table_for_model(self, X, self._width)
        filled = np.array(table, table.dtype if table.dtype.kind == "f" else None, order="C")
        deviations = np.zeros(table.shape, float_type(table)) if return_std else None
        if draw and return_std:
            self._fill(filled.copy(), deviations, None)
        rng = self._sampler(1, random_state) if draw else None
        self._fill(filled, None if draw else deviations, rng)
        # Lazy, since only a frame needs to know.
        changed = (j for j, column in enumerate(table.T) if np.isnan(column).any())
        found = with_values(X, filled, changed)
        if deviations is None:
            return found
        return found, with_values(X, deviations, range(self._width))

    def marginal(self, features: Any) -> "GaussianMixture":
        """The mixture of these columns alone, given by number or name, and in this order."""
        chosen = self._positions(features)
        return self._of_columns(self._as_mixture(chosen), chosen)

    def conditional(self, features: Any, values: ArrayLike) -> "GaussianMixture":
        """The mixture of the other columns, given that these have these values.

        A pandas Series of values is matched to the features by name.
        """
        given = self._positions(features)
        if hasattr(values, "loc") and hasattr(self, "feature_names_in_"):
            values = values.reindex(self.feature_names_in_[given])  # type: ignore[union-attr]
        if len(given) == self._width:
            raise ValueError("features names every column, which leaves none to describe.")
        row = np.full(self._width, np.nan)
        row[given] = check_parameter(np.atleast_1d(values), "values", given.shape)
        return self._of_columns(self._as_mixture().given(row), np.flatnonzero(np.isnan(row)))

    def _fill(self, X: Array, deviations: Array | None, rng: np.random.Generator | None) -> None:
        self._as_mixture().gaussians().conditioner().impute(X, deviations, rng)

    def _positions(self, features: Any) -> Array:
        return check_features(features, self._width, getattr(self, "feature_names_in_", None))

    def _of_columns(self, params: Mixture, columns: Array) -> "GaussianMixture":
        from fastem._estimators.gaussian_mixture import GaussianMixture  # which is a subclass

        model = GaussianMixture._of(params)
        if hasattr(self, "feature_names_in_"):
            model.feature_names_in_ = self.feature_names_in_[columns]
        return model
