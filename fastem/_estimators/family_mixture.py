"""`FamilyMixture`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, DensityMixin

from fastem._data.dataset import Dataset
from fastem._data.validation import check_parameter
from fastem._engine.loop import Loop, usual_fall_tol
from fastem._engine.protocol import Start
from fastem._estimators.base import Attributes
from fastem._estimators.density import DensityEstimator
from fastem._estimators.sklearn_private import as_for_mixtures, constrained
from fastem._models.families.user import Family, UserComponents, UserFamily, has_lasting_statistics
from fastem._models.mixture import Mixture, MixtureParams
from fastem._models.weights import MaximumLikelihood
from fastem._starts.family import FamilyBuilder, FamilyStart
from fastem._typing import FLOAT64, Array, DType, Seed


@constrained(
    family=[Family],
    **as_for_mixtures("n_components", "tol", "max_iter", "n_init", "init_params"),
    **as_for_mixtures("random_state", "warm_start", "verbose", "refine", "accelerate"),
)
class FamilyMixture(DensityEstimator, DensityMixin, BaseEstimator):
    """A mixture of components from a `Family` of your own, compiled and run on all cores.

    It has `partial_fit` unless the family's `statistics` take `params`.

    Parameters
    ----------
    family : Family
        The functions that define a component: its log density, statistics and M-step.
    n_components, tol, max_iter, n_init, init_params, random_state, warm_start, verbose, accelerate
        As for `GaussianMixture`.
    refine : "auto" or bool, default="auto"
        Search for a good start, as `GaussianMixture` does.

    Attributes
    ----------
    weights_ : array of shape (n_components,)
        Each component's mixing proportion.
    params_ : object
        What the family's `m_step` last returned.
    converged_, n_iter_, lower_bound_, lower_bounds_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    weights_: Array
    params_: Any

    _parameter_attributes = "weights_", "params_"
    _imputes = False

    def __init__(
        self,
        family: Family,
        n_components: int = 1,
        *,
        tol: float | str = "auto",
        max_iter: int = 2000,
        n_init: int = 1,
        init_params: str | ArrayLike = "kmeans",
        random_state: Seed = None,
        warm_start: bool = False,
        verbose: int = 0,
        refine: str | bool = "auto",
        accelerate: str | bool = "auto",
    ) -> None:
        self.family = family
        self.n_components = n_components
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.refine = refine
        self.accelerate = accelerate

    @property
    def _takes_missing(self) -> bool:
        return getattr(self.family, "takes_missing", False)

    def _model(self, data: Dataset) -> Mixture[UserComponents]:
        return Mixture(UserFamily(self.family, data.n_features), MaximumLikelihood.for_data(data))

    def _starts(self, data: Dataset, rng: np.random.RandomState) -> Sequence[Start]:
        split = self._split(data)
        return self._restarts(FamilyStart(split, FamilyBuilder.of), split)

    def _loop(self, data: Dataset) -> Loop:
        return replace(super()._loop(data), fall_tol=usual_fall_tol(data.dtype))

    def _has_partial_fit(self) -> bool:
        return not isinstance(self.family, Family) or has_lasting_statistics(self.family)

    def _resume(self, data: Dataset) -> MixtureParams[UserComponents]:
        super()._resume(data)
        return self._params(data.n_features)

    def _export(
        self, model: Any, params: MixtureParams[UserComponents], dtype: DType
    ) -> Attributes:
        return {"weights_": params.weights, "params_": params.components.params}

    def _params(self, n_features: int | None = None) -> MixtureParams[UserComponents]:
        weights = check_parameter(self.weights_, "weights_", (np.size(self.weights_),))
        shape = len(weights), n_features or self._width()
        return MixtureParams(weights, UserComponents(self.family, self.params_, shape))

    def _width(self) -> int:
        """A user's parameters do not show it. If they were assigned it is 0, for unknown."""
        return getattr(self, "n_features_in_", 0)

    def _n_parameters(self) -> int:
        return self._params(self.n_features_in_).n_parameters

    def _infer_table(self, table: Array, wanted: str) -> Array:
        return self._params(table.shape[1]).infer(table, wanted, FLOAT64)

    def _profile(self) -> dict[str, Array]:
        """With each part of `params_` that has an entry for each component."""
        found, params = {"weights": np.asarray(self.weights_)}, self.params_
        if hasattr(params, "_asdict"):
            parts = params._asdict()
        elif isinstance(params, tuple):
            parts = {f"params[{place}]": each for place, each in enumerate(params)}
        else:
            parts = {"params": params}
        for name, part in parts.items():
            if isinstance(part, np.ndarray) and part.shape[:1] == found["weights"].shape:
                found[f"params.{name}" if name in found else name] = part
        return found
