"""The candidates of a `MixtureSelector` that is given an estimator: copies of that."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone

from fastem._data.dataset import Dataset
from fastem._engine.driver import Fit
from fastem._engine.protocol import given
from fastem._estimators.base import Attributes
from fastem._estimators.density import DensityEstimator
from fastem._estimators.sklearn_private import check_arguments
from fastem._models.gaussian.floor import SingularError
from fastem._selection.standings import Candidate


def check_mixture(estimator: object, subject: str) -> DensityEstimator:
    if isinstance(estimator, DensityEstimator):
        check_arguments(estimator)
        if estimator._n_labels():
            return estimator
    raise TypeError(f"{subject} must be one of fastem's mixtures, not {estimator!r}.")


def chosen(covariance_type: str | None, n_components: int) -> Attributes:
    """The arguments that make an estimator this candidate."""
    found = {"n_components": n_components, "covariance_type": covariance_type}
    return {name: value for name, value in found.items() if value is not None}


@dataclass(frozen=True)
class Copies:
    """Each is fitted as it would be by itself."""

    template: DensityEstimator
    data: Dataset
    columns: Attributes
    rng: np.random.RandomState

    def run(self, names: Sequence[str | None], sizes: Sequence[int]) -> Iterator[Candidate]:
        for size in sizes:
            for name in names:
                model = clone(self.template).set_params(**chosen(name, size))
                if fit := self._fit(model):
                    model._adopt(self.columns | model._describe(fit))
                yield Candidate(name, size, model._n_parameters() if fit else 0, fit)

    def refit(self, candidate: Candidate) -> Fit[Any] | None:
        """Go on from a fit to other rows."""
        assert candidate.fit is not None
        model = clone(self.template).set_params(**chosen(*candidate[:2]))
        return self._fit(model, starts=[given(candidate.fit.result.params)])

    def _fit(self, model: DensityEstimator, **changes: Any) -> Fit[Any] | None:
        model._check(self.data)
        plan = replace(model._plan(self.data, self.columns, None, self.rng), **changes)
        with contextlib.suppress(SingularError):
            return model._carry_out(plan, self.data, self.rng)
        return None
