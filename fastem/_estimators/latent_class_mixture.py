"""`LatentClassMixture`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, DensityMixin

from fastem._data.coding import AUTO, CATEGORICAL, GAUSSIAN, KINDS, Coder, Coding, Column
from fastem._data.dataset import Dataset
from fastem._data.validation import check_mixing_weights, check_parameter
from fastem._engine.driver import Fit
from fastem._engine.protocol import Start
from fastem._engine.stepwise import State
from fastem._estimators.base import Attributes
from fastem._estimators.density import RECORD_ATTRIBUTES, DensityEstimator, icl
from fastem._estimators.inputs import check_same_size
from fastem._estimators.sklearn_private import MIXTURE, constrained, one_of
from fastem._estimators.summary import feature_names
from fastem._models.families.latent_classes import LatentClass, LatentClasses
from fastem._models.gaussian.layout import MOST_ENTRIES
from fastem._models.mixture import Mixture, MixtureParams
from fastem._models.weights import MaximumLikelihood
from fastem._starts.family import FamilyStart
from fastem._starts.latent_classes import ClassBuilder
from fastem._typing import Array, DType, Seed

Params = MixtureParams[LatentClasses]


@constrained(**MIXTURE, columns=[*one_of(AUTO, *KINDS), Mapping, "array-like"])
class LatentClassMixture(DensityEstimator, DensityMixin, BaseEstimator):
    """Latent class analysis: a mixture in each of whose classes the columns are independent.

    X may be a data frame or an array, with text, categories, booleans and numbers. A null is a
    missing value, and so is a category that the fit never saw. `sample` and `impute` give
    categories as they were given. A missing one is filled with the likeliest, whose standard
    deviation is NaN, and a missing count with its rounded mean.

    Parameters
    ----------
    n_components : int, default=1
        The number of latent classes.
    columns : str, dict or list, default="auto"
        Each column's kind: "categorical", "gaussian", "poisson" or "auto". Give one for all, a
        list, or a dict by name or position, which leaves the others "auto". "auto" takes text,
        category and boolean columns as categorical, and numbers as Gaussian.
    tol, max_iter, n_init, init_params, random_state, warm_start, verbose, refine, accelerate
        As for `GaussianMixture`.

    Attributes
    ----------
    weights_ : array of shape (n_components,)
        Each class's share of the rows.
    kinds_ : dict
        Each column's kind, under its name; or under its position, for an array.
    probabilities_ : dict of dicts
        `probabilities_[column][category]` has that category's probability in each class.
    means_, variances_ : dict
        For each Gaussian column, its mean or variance in each class: shape (n_components,).
    rates_ : dict
        For each Poisson column, its rate in each class: shape (n_components,).
    frame_library_ : str or None
        The library, such as "pandas", of the frame that was fitted. `sample` gives such a frame.
    converged_, n_iter_, lower_bound_, lower_bounds_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    weights_: Array
    kinds_: dict[Any, str]
    probabilities_: dict[Any, dict[Any, Array]]
    means_: dict[Any, Array]
    variances_: dict[Any, Array]
    rates_: dict[Any, Array]

    _parameter_attributes = "weights_", "kinds_", "probabilities_", "means_", "variances_", "rates_"
    _other_attributes = "frame_library_", *RECORD_ATTRIBUTES
    _takes_missing = _always_float64 = True

    def __init__(
        self,
        n_components: int = 1,
        columns: str | Mapping[Any, str] | Sequence[str] = "auto",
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
        self.n_components = n_components
        self.columns = columns
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.refine = refine
        self.accelerate = accelerate

    icl = icl

    def _coder(self, is_going_on: bool) -> Coder:
        return Coder(self.columns, self._coding() if is_going_on else None)

    def _coding(self) -> Coding:
        seen = getattr(self, "n_samples_seen_", 0)
        columns = (
            Column(
                name, kind, tuple(self.probabilities_[name]) if kind == CATEGORICAL else (), seen
            )
            for name, kind in self.kinds_.items()
        )
        return Coding(tuple(columns), getattr(self, "frame_library_", None))

    def _width(self) -> int:
        return len(self.kinds_)

    def _check(self, data: Dataset) -> None:
        assert data.coding is not None
        n_entries = sum(len(each.categories) + 2 for each in data.coding.columns)
        if self.n_components * n_entries > MOST_ENTRIES:
            raise ValueError("The classes' parameters would be over the limit of 2**28 numbers.")

    def _model(self, data: Dataset) -> Mixture[LatentClasses]:
        return Mixture(LatentClass.for_data(data), MaximumLikelihood.for_data(data))

    def _starts(self, data: Dataset, rng: np.random.RandomState) -> Sequence[Start]:
        split = self._split(data)
        return self._restarts(FamilyStart(split, ClassBuilder.of), split)

    def _resume(self, data: Dataset) -> Params:
        check_same_size("n_components", (len(self.weights_),), (int(self.n_components),))
        return self._params(data.coding)

    def _state_before(self, batch: Dataset) -> State:
        """A category that is new in this batch has had no weight in the running statistics."""
        state = super()._state_before(batch)
        if "recent" in state.running and batch.coding is not None:
            before, now = (
                [len(each.categories) for each in own.columns]
                for own in (self._coding(), batch.coding)
            )
            places = np.cumsum(before).repeat(np.subtract(now, before))
            for key in ("recent", "average"):
                sums = np.insert(state.running[key]["sums"], places, 0, axis=1)
                state.running[key] = state.running[key] | {"sums": sums}
        return state

    def _export(self, model: Any, params: Params, dtype: DType) -> Attributes:
        classes = params.components
        found: Attributes = {name: {} for name in self._parameter_attributes}
        for (name, kind, categories, *_), own in zip(
            classes.coding.columns, classes.by_column, strict=True
        ):
            found["kinds_"][name], parts = kind, own.T.copy()
            if kind == CATEGORICAL:
                found["probabilities_"][name] = dict(zip(categories, parts, strict=True))
            elif kind == GAUSSIAN:
                found["means_"][name], found["variances_"][name] = parts
            else:
                found["rates_"][name] = parts[0]
        return found | {"weights_": params.weights, "frame_library_": classes.coding.library}

    def _params(self, coding: Coding | None = None) -> Params:
        """A `coding` may have other categories than the attributes do."""
        coding, size = coding or self._coding(), np.size(self.weights_)
        pairs = zip(self.kinds_, coding.columns, strict=True)
        by_column = [self._parameters_of(name, column, size) for name, column in pairs]
        weights = check_mixing_weights(self.weights_, size)
        return MixtureParams(weights, LatentClasses.of(coding, size, by_column))

    def _parameters_of(self, name: Any, column: Column, size: int) -> Array:
        """As in `LatentClasses.by_column`."""
        if column.kind == CATEGORICAL:
            known, title = self.probabilities_[name], f"probabilities_[{name!r}]"
            whole = check_parameter([*known.values()], title, (len(known), size))
            if whole.min() < 0 or np.abs(whole.sum(axis=0) - 1).max() > 1e-3:
                raise ValueError(
                    f"{title} must be positive or zero, and add up to 1 in each class."
                )
            zeros = np.zeros(size)
            return np.array([known.get(each, zeros) for each in column.categories], float).T
        titles = ("means_", "variances_") if column.kind == GAUSSIAN else ("rates_",)
        found = np.transpose(
            [
                check_parameter(getattr(self, each)[name], f"{each}[{name!r}]", (size,))
                for each in titles
            ]
        )
        if found[:, -1].min() < 0 or (column.kind == GAUSSIAN and not found[:, 1].all()):
            raise ValueError(f"{titles[-1]}[{name!r}] must be positive.")
        return found

    def _likelihood_behind(self, fit: Fit[Any]) -> float:
        """The bound includes the variance floor's penalty, which is taken out here."""
        charges = fit.statistics.moments.counts @ fit.result.params.components.values.charges
        return super()._likelihood_behind(fit) + float(charges)

    def _profile(self) -> dict[str, Array]:
        found = {"weights": self.weights_}
        titles = feature_names(self, self._width())
        for title, (name, kind) in zip(titles, self.kinds_.items(), strict=True):
            if kind == CATEGORICAL:
                found |= {f"{title} = {key}": own for key, own in self.probabilities_[name].items()}
            elif kind == GAUSSIAN:
                found |= {
                    f"mean {title}": self.means_[name],
                    f"variance {title}": self.variances_[name],
                }
            else:
                found[f"rate {title}"] = self.rates_[name]
        return {title: np.asarray(values) for title, values in found.items()}
