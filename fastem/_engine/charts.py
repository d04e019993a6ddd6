"""Coordinates in which a model's EM steps can be extrapolated."""

from abc import ABC, abstractmethod
from typing import Any, Generic

from fastem._policy import POLICY
from fastem._typing import Array, Params


class Chart(ABC, Generic[Params]):
    """Parameters as a flat vector, their *position*. A chart is made for one run of one model."""

    @abstractmethod
    def read(self, params: Params, statistics: Any, after: Params) -> tuple[Array, Array]:
        """The position of `after`, which is the M-step's result; and the gradient at `params`.

        The gradient is that of the bound per unit of weight. It need only be right to first order
        in the distance between the two.
        """

    def target(self, params: Params, statistics: Any, after: Params) -> Array:
        """That position alone."""
        return self.read(params, statistics, after)[0]

    @abstractmethod
    def params_at(self, position: Array, near: Params) -> Params:
        """It may raise an error where there are no such parameters."""

    @abstractmethod
    def is_too_far(self, position: Array, target: Array, after: Params) -> Array:
        """For each entry, whether it is too far from the EM step's `target` to be worth trying."""


class ParameterChart(Chart[Params]):
    """The position is the parameters themselves, on scales where they are free."""

    @abstractmethod
    def locate(self, params: Params) -> Array: ...


class StatisticsChart(Chart[Params]):
    """The position is the mean statistics s, and the parameters there are the M-step's, M(s).

    So the M-step keeps every constraint. EM is then a map F from s to the next statistics, F(s) − s
    is the natural gradient of the bound, and η(F(s)) − η(s) is about its plain gradient.
    """

    @abstractmethod
    def flatten(self, statistics: Any) -> Array:
        """The statistics per unit of weight, in a form that is linear in the responsibilities."""

    @abstractmethod
    def natural(self, params: Params) -> Array:
        """η, for which η · t is the expected complete log-likelihood of any flat statistics t."""

    def read(self, params: Params, statistics: Any, after: Params) -> tuple[Array, Array]:
        return self.flatten(statistics), self.natural(after) - self.natural(params)

    def target(self, params: Params, statistics: Any, after: Params) -> Array:
        return self.flatten(statistics)

    def is_too_far(self, position: Array, target: Array, after: Params) -> Array:
        """Any statistic might be a count, so none may come much nearer to zero than EM takes it."""
        return (position - POLICY.least_kept * target) * target <= 0
